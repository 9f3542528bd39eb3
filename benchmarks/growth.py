"""How time and memory grow with ten times the rows, on generated rows and random weights."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import converted, generated, measure
from topwork.service import run_folder
from topwork.service.results import Results

KINDS = {
    "texts": (generated.write_texts, 100_000, "slim-minilm"),
    "photos": (partial(generated.write_photos, size=(200, 150)), 20_000, "slim-dinov2"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--default-backbones", action="store_true", help="not slim random ones")
    parser.add_argument("--every", type=int, default=1, help="keep one row in this many")
    arguments = parser.parse_args()
    for kind in arguments.only:
        write, most, backbone = KINDS[kind]
        with tempfile.TemporaryDirectory() as temporary:
            scratch, options = Path(temporary), ["--epochs", "1"]
            if not arguments.default_backbones:
                generated.write_backbone(backbone, scratch / backbone)
                options += ["--backbone", scratch / backbone]
            results = []
            for rows in most // arguments.every // 10, most // arguments.every:
                data, out = write(scratch / str(rows), rows), scratch / f"run-{rows}"
                run = measure.topwork(["compare", *converted.as_arguments(data), *options], out)
                print(f"{rows:,} {kind}: {run.seconds:.0f} s, {run.peak_gib:.2f} GiB", flush=True)
                results.append(run_folder.read_results(out))
            _show(*results)


def _show(small: Results, large: Results) -> None:
    print(f"{'':10}{'seconds to fit':>26}{'milliseconds a scored row':>30}")
    for name in small.scored:
        fits = [run.scored[name].fit_seconds for run in (small, large)]
        rows = [1000 * run.scored[name].predict_seconds / run.rows.test for run in (small, large)]
        cells = (f"{few:10.2f}{many:10.2f}{many / few:7.1f}x" for few, many in (fits, rows))
        print(f"{name:10}{''.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
