"""Default scores on every kind of target, beside their goals."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import measure

REVIEWS = "--label rating --ignore recommended"
# The data set, its options, the score, and the goal.
GOALS = {
    "goemotions": ("goemotions", "", "macro_f1", 0.48),
    "stsb": ("stsb", "--label score", "pearson", 0.85),
    "ames_housing": ("ames_housing", "--label SalePrice", "r2", 0.87),
    "sms_spam": ("sms_spam", "", "f1", 0.97),
    "bbc_news": ("bbc_news", "", "accuracy", 0.97),
    # The first of these should be no worse than the other two.
    "reviews": ("clothing_reviews", REVIEWS, "accuracy", None),
    "reviews-text": ("clothing_reviews", f"{REVIEWS} --input title --input text", "accuracy", None),
    "reviews-table": (
        "clothing_reviews",
        f"{REVIEWS} --ignore title --ignore text",
        "accuracy",
        None,
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.targets", description=__doc__)
    parser.add_argument("data", type=Path, help="a folder of train, dev and test files for each")
    parser.add_argument("--only", nargs="+", choices=GOALS, default=list(GOALS))
    arguments = parser.parse_args()
    for name in arguments.only:
        folder, options, metric, goal = GOALS[name]
        files = {path.stem: path for path in (arguments.data / folder).iterdir()}
        held_out = [
            "--test",
            files["test"],
            *(["--validation", files["dev"]] if "dev" in files else []),
        ]
        with tempfile.TemporaryDirectory() as out:
            run = measure.topwork(
                ["compare", files["train"], *held_out, *options.split()], Path(out)
            )
            scored = measure.results_in(Path(out)).scored
        score = scored[run.method].test[metric]
        print(
            f"{name}: {metric} {score.value:.3f} ({score.low:.3f} to {score.high:.3f}) by "
            f"{run.method}, in {run.seconds:.0f} s" + (f"; the goal is {goal}" if goal else ""),
            "  " + ", ".join(f"{n} {each.test[metric].value:.3f}" for n, each in scored.items()),
            sep="\n",
            flush=True,
        )


if __name__ == "__main__":
    main()
