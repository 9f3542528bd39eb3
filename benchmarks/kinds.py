"""Training speed for each kind of target, on the same texts, and the speed of reading a CSV."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import topwork
from topwork.finetune.data.readers import sources

TEXTS, ROWS_READ = 700, 1_000_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, help="a CSV file with the columns text and label")
    texts = pd.read_csv(parser.parse_args().texts)
    with tempfile.TemporaryDirectory() as scratch:
        _time_reading(texts, Path(scratch) / "large.csv")
        _time_training(texts["text"].sample(TEXTS + 100, random_state=0), Path(scratch) / "run")


def _time_reading(texts: pd.DataFrame, file: Path) -> None:
    rng = np.random.default_rng(0)
    table = texts.sample(ROWS_READ, replace=True, random_state=0)
    table["text"] += [f" {row}" for row in range(ROWS_READ)]
    table["day"] = np.datetime64("2020-01-01") + rng.integers(2_000, size=ROWS_READ)
    table[[*"abcdefg"]] = rng.normal(size=(ROWS_READ, 7)).round(4)
    table.to_csv(file, index=False)
    for name, work in ("read", sources.read), ("read, typed and split", _plan):
        started = time.perf_counter()
        work(file)
        print(f"{ROWS_READ:,} rows of 10 columns {name}: {time.perf_counter() - started:.1f} s")


def _plan(file: Path) -> None:
    topwork.plan(file, quiet=True)


def _time_training(texts: pd.Series, out: Path) -> None:
    draws = np.random.default_rng(0).random((len(texts), 28))
    kinds = {
        "classes": (draws.argmax(1).astype(str), {"task": "classification"}),
        "two classes": (draws[:, 0] < 0.1, {}),
        "label sets": ([np.flatnonzero(row < 0.1).astype(str).tolist() for row in draws], {}),
        "quantity": (draws[:, 0], {}),
        "probability": (draws[:, 0], {"task": "probability"}),
    }
    fixed = {"method": "full", "epochs": 2, "batch_size": 64, "overwrite": True, "quiet": True}
    seconds = {}
    for name, (labels, options) in kinds.items():
        data = pd.DataFrame({"text": texts, "label": labels})
        held = data[TEXTS:]
        run = topwork.fit(data[:TEXTS], validation=held, test=held, out=out, **fixed, **options)
        seconds[name] = run.results.scored["full"].curve[-1].seconds
        print(f"{name}: {seconds['classes'] / seconds[name]:.0%} of the speed of classes")


if __name__ == "__main__":
    main()
