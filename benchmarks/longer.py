"""Whether top and full stop too soon: train them again for three times the epochs."""

import argparse
import math
import tempfile
from pathlib import Path

import topwork
from benchmarks import measure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.longer", description=__doc__)
    parser.add_argument("run", type=Path, help="a finished run")
    parser.add_argument("data", type=Path, help="its data")
    parser.add_argument("test", type=Path, help="its test rows")
    parser.add_argument("--only", nargs="+", choices=["top", "full"], default=["top", "full"])
    arguments = parser.parse_args()
    results = measure.results_in(arguments.run)
    planned = topwork.plan(arguments.data, test=arguments.test, quiet=True, **results.recipe)
    if planned.data.fingerprint != results.data.fingerprint:
        parser.error("these are not the rows that the run was made from")
    for name in arguments.only:
        usual = results.scored[name]
        epochs = math.ceil(3 * usual.history["epochs"][-1]["number"])
        options = results.recipe | {"methods": [name], "epochs": epochs}
        with tempfile.TemporaryDirectory() as out:
            run = topwork.compare(
                arguments.data, test=arguments.test, out=out, quiet=True, **options
            )
        for each in usual, run.results.scored[name]:
            print(
                f"{name}, {each.history['epochs'][-1]['number']:g} epochs: "
                f"validation {each.validation['accuracy']:.2%}, "
                f"test {each.test['accuracy'].value:.2%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
