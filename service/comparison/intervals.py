"""95% intervals over the sampling of test rows, for a score and for a paired difference.

Both use the Bayesian bootstrap: score the rows many times, under random weights. Half an imaginary
row is added for each extreme outcome, so that a perfect score on a few rows is still uncertain.
For accuracy, this is exactly Jeffreys' interval.
"""

from collections.abc import Callable

import numpy as np

from topwork.finetune.tasks import Task
from topwork.service.comparison.results import Interval

DRAWS = 4_000
DRAWS_AT_ONCE = 200

Statistic = Callable[[np.ndarray, np.ndarray], dict[str, np.ndarray]]
"""From outcomes, [columns, rows], and weights, [draws, rows], to each metric's draws."""


def score_intervals(task: Task, targets: np.ndarray, decisions: np.ndarray) -> dict[str, Interval]:
    def scores(outcomes: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
        return task.metrics(outcomes[0], outcomes[1], weights)

    extremes = [[targets, targets], [targets, task.mistakes(targets)]]
    return _intervals(scores, np.stack([targets, decisions]), np.hstack(extremes))


def paired_interval(
    task: Task, targets: np.ndarray, ours: np.ndarray, theirs: np.ndarray
) -> Interval:
    """Our score minus theirs, in the task's metric."""

    def difference(outcomes: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
        first, second = (task.metrics(outcomes[0], each, weights) for each in outcomes[1:])
        return {task.metric: first[task.metric] - second[task.metric]}

    wrong = task.mistakes(targets)
    extremes = np.hstack([[targets, targets, wrong], [targets, wrong, targets]])
    return _intervals(difference, np.stack([targets, ours, theirs]), extremes)[task.metric]


def _intervals(
    statistic: Statistic, observed: np.ndarray, imagined: np.ndarray
) -> dict[str, Interval]:
    """The imagined outcomes together count as one row."""
    values = statistic(observed, np.ones((1, observed.shape[1])))
    # Rows with the same outcome are weighted as one, which is exact and far quicker.
    outcomes, kind_of = np.unique(np.hstack([observed, imagined]), axis=1, return_inverse=True)
    each_counts = np.repeat([1, 1 / imagined.shape[1]], [observed.shape[1], imagined.shape[1]])
    counts = np.bincount(kind_of.ravel(), each_counts)
    centres = statistic(outcomes, counts[None])
    rng = np.random.default_rng(0)
    batches = [
        statistic(outcomes, rng.gamma(counts, size=(DRAWS_AT_ONCE, len(counts))) + 1e-300)
        for _ in range(DRAWS // DRAWS_AT_ONCE)
    ]
    intervals = {}
    for name, (value,) in values.items():
        draws = np.concatenate([batch[name] for batch in batches])
        # Reweighting biases a ratio such as F1 downwards, most of all over small classes.
        low, high = np.percentile(draws + centres[name] - draws.mean(), [2.5, 97.5])
        low, high = np.clip([low, high], draws.min().clip(max=0), max(1, draws.max()))
        intervals[name] = Interval(value=value, low=min(low, value), high=max(high, value))
    return intervals
