"""How often the 95% intervals hold the truth, in a seeded simulation."""

from collections.abc import Callable

import numpy as np
import torch

from topwork.finetune.tasks import Classification, Regression, Targets
from topwork.service.evaluation.intervals import Predictions, paired_interval, score_intervals
from topwork.service.results import Interval

ACCURACIES = np.linspace(0.6, 0.95, 36)
CLASS_SHARES = np.array([0.4, 0.25, 0.2, 0.1, 0.05])

Trial = Callable[[np.random.Generator, int, float], tuple[Interval, float]]
"""From the rows and how good the model is, to an interval and the value that it should hold."""


def graded(is_right: np.ndarray, targets: np.ndarray | None = None) -> Predictions:
    """A model that takes each class for the next when it is wrong."""
    rows, names = np.arange(len(is_right)), "ab" if targets is None else "abcde"
    targets = rows % 2 if targets is None else targets
    truth = Targets(torch.from_numpy(targets), torch.ones(len(rows)))
    decisions = (targets + ~is_right) % len(names)
    return Predictions(Classification("accuracy", names), truth, decisions, rows)


def accuracy(rng: np.random.Generator, rows: int, level: float) -> tuple[Interval, float]:
    return score_intervals(graded(rng.random(rows) < level))["accuracy"], level


def difference(
    rng: np.random.Generator, rows: int, level: float, gap: float = 0.04
) -> tuple[Interval, float]:
    """Half the rows are as hard for one model as for the other."""
    ours = rng.random(rows)
    theirs = np.where(rng.random(rows) < 0.5, ours, rng.random(rows))
    return paired_interval(graded(ours < level), graded(theirs < level - gap)), gap


def no_difference(rng: np.random.Generator, rows: int, level: float) -> tuple[Interval, float]:
    return difference(rng, rows, level, gap=0)


def macro_f1(rng: np.random.Generator, rows: int, level: float) -> tuple[Interval, float]:
    targets = rng.choice(len(CLASS_SHARES), rows, p=CLASS_SHARES)
    said = level * CLASS_SHARES + (1 - level) * np.roll(CLASS_SHARES, 1)
    true_f1 = (2 * level * CLASS_SHARES / (CLASS_SHARES + said)).mean()
    return score_intervals(graded(rng.random(rows) < level, targets))["macro_f1"], true_f1


def r2(rng: np.random.Generator, rows: int, level: float) -> tuple[Interval, float]:
    said = rng.normal(0, level**0.5, (rows, 1))
    true = torch.from_numpy(said + rng.normal(0, (1 - level) ** 0.5, (rows, 1)))
    targets, decisions = Targets(true, torch.ones(rows)), np.stack([said] * 3, axis=1)
    predictions = Predictions(Regression("r2", "y"), targets, decisions, np.arange(rows))
    return score_intervals(predictions)["r2"], level


def share_covered(trial: Trial, rows: int, trials: int) -> float:
    rng = np.random.default_rng(0)
    found = (trial(rng, rows, level) for level in np.resize(ACCURACIES, trials))
    return float(np.mean([each.low <= truth <= each.high for each, truth in found]))


def main() -> None:
    both = [
        (trial, rows, 1_440)
        for trial in (accuracy, difference, no_difference)
        for rows in (100, 2_000)
    ]
    for trial, rows, trials in *both, (macro_f1, 2_000, 720), (r2, 2_000, 360):
        share = share_covered(trial, rows, trials)
        print(f"{trial.__name__:14}{rows:6,} rows: {share:.1%} of {trials:,}", flush=True)


if __name__ == "__main__":
    main()
