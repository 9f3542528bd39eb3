"""What each time limit buys, and whether it is kept."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import measure

# The data set, the limit in seconds, and the accuracy that is aimed for.
GOALS = {
    "banking77-60": ("banking77", 60, 0.93),
    "trashnet-60": ("trashnet", 60, 0.91),
    "banking77-900": ("banking77", 900, 0.942),
    "sst2-900": ("sst2", 900, 0.91),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.limits", description=__doc__)
    parser.add_argument("data", type=Path, help="a folder of train and test files for each")
    parser.add_argument("--only", nargs="+", choices=GOALS, default=list(GOALS))
    parser.add_argument("--keep", type=Path, help="a folder for the runs")
    arguments = parser.parse_args()
    for name in arguments.only:
        folder, limit, goal = GOALS[name]
        files = {path.stem: path for path in (arguments.data / folder).iterdir()}
        command = ["compare", files["train"], "--test", files["test"], "--time-limit", str(limit)]
        with tempfile.TemporaryDirectory() as scratch:
            out = (arguments.keep or Path(scratch)) / name
            run, results = measure.topwork(command, out), measure.results_in(out)
        scores = (
            f"{method} {each.test['accuracy'].value:.1%}{' (cut short)' * each.cut_short}"
            for method, each in results.scored.items()
        )
        print(
            f"{name}: {run.accuracy:.2%} by {run.method}, in {run.seconds:.0f} s and "
            f"{run.peak_gib:.1f} GiB, with {results.setup.options}; the goal is {goal:.1%}",
            "  " + ", ".join([*scores, *results.absences]),
            sep="\n",
            flush=True,
        )


if __name__ == "__main__":
    main()
