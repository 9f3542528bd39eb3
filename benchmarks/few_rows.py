"""Ten rows of each class, drawn several times: the scores, and how well the best is chosen."""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import mean

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import measure
from topwork.finetune.data.readers import sources
from topwork.service import run_folder

ROWS_OF_A_CLASS, SPARE_ROWS_SCORED = 10, 600


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path, nargs="?", help="default: rows that were not drawn")
    parser.add_argument("--draws", type=int, default=5)
    arguments, options = parser.parse_known_args()
    table, scores = _read(arguments.train), defaultdict(list)
    for draw in range(arguments.draws):
        drawn, spare = _drawn(table, draw)
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            pq.write_table(drawn, folder / "train.parquet")
            pq.write_table(
                _read(arguments.test) if arguments.test else spare, folder / "test.parquet"
            )
            files = [folder / "train.parquet", "--test", folder / "test.parquet"]
            run = measure.topwork(["compare", *files, *options], folder / "run")
            results = run_folder.read_results(folder / "run")
        own = {n: m.test["accuracy"].value for n, m in results.scored.items()}
        for method, score in (own | {"chosen": run.accuracy}).items():
            scores[method].append(score)
        shown = ", ".join(f"{method} {score:.1%}" for method, score in own.items())
        print(f"{run.method} on {results.backbone} in {run.seconds:.0f} s: {shown}", flush=True)
    print("Means:", ", ".join(f"{method} {mean(each):.2%}" for method, each in scores.items()))


def _read(path: Path) -> pa.Table:
    table = sources.read(path).table
    return table.select([name for name in table.column_names if name != "path"])


def _drawn(table: pa.Table, seed: int) -> tuple[pa.Table, pa.Table]:
    order = np.random.default_rng(seed).permutation(len(table))
    labels = table["label"].to_numpy()[order]
    drawn = np.concatenate([order[labels == each][:ROWS_OF_A_CLASS] for each in np.unique(labels)])
    return table.take(drawn), table.take(order[~np.isin(order, drawn)][-SPARE_ROWS_SCORED:])


if __name__ == "__main__":
    main()
