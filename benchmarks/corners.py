"""Time and memory on inputs of awkward shapes, and beside a busy process, on generated rows."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks import converted, generated, measure
from topwork.service import run_folder


def many_classes(scratch: Path) -> None:
    data = generated.write_many_classes(scratch / "classes.csv", 5_000)
    _show("5,000 classes", measure.topwork(["fit", data, "--method", "linear"], scratch / "run"))


def many_columns(scratch: Path) -> None:
    for name, options in {
        "classes": {},
        "quantity": {"is_quantity": True},
        "categories": {"categorical": 300},
    }.items():
        data = generated.write_wide_table(scratch / f"{name}.csv", 500, 3_000, **options)
        _show(f"3,000 columns, {name}", measure.topwork(["compare", data], scratch / name))


def busy_neighbour(scratch: Path) -> None:
    """Threads that spin while they wait lose far more than their share of a contended core."""
    data = converted.as_arguments(generated.write_texts(scratch / "texts", 2_000))
    generated.write_backbone("slim-minilm", scratch / "backbone")
    arguments = ["compare", *data, "--backbone", scratch / "backbone", "--epochs", "1"]
    _show("alone", measure.topwork(arguments, scratch / "alone"))
    with _busy_process():
        _show("beside a busy process", measure.topwork(arguments, scratch / "beside"))
    alone, beside = (run_folder.read_results(scratch / run).scored for run in ("alone", "beside"))
    print(f"{'seconds to fit':16}{'alone':>8}{'beside':>8}")
    for name in filter(beside.__contains__, alone):
        print(f"{name:16}{alone[name].fit_seconds:8.2f}{beside[name].fit_seconds:8.2f}")


PARTS = {"classes": many_classes, "columns": many_columns, "busy": busy_neighbour}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    for part in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[part](Path(scratch))


@contextmanager
def _busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def _show(name: str, run: measure.Measurement) -> None:
    cost = f"{run.seconds:6.1f} s{run.peak_gib:6.2f} GiB"
    print(f"{name:28}{cost}   {run.method} scores {run.accuracy:.3f}", flush=True)


if __name__ == "__main__":
    main()
