"""95% intervals over the sampling of test rows, for a score and for a paired difference.

Both use the Bayesian bootstrap: score the rows many times, under random weights. Where a decision
has a best and a worst, half an imaginary row is added for each, so that a perfect score on a few
rows is still uncertain. For accuracy, this is exactly Jeffreys' interval.
"""

from collections.abc import Callable, Sequence

import numpy as np

from topwork.finetune import metrics
from topwork.finetune.tasks import Task, Truth
from topwork.finetune.tasks.base import Scores
from topwork.service.comparison.results import Interval

DRAWS, FEWEST_DRAWS = 4_000, 1_000
MOST_WEIGHTS_DRAWN = 8_000_000
"""Many distinct rows get fewer draws."""
DRAWS_AT_ONCE = 200

Outcomes = Sequence[np.ndarray]
"""The rows' targets, and then each model's decisions."""
Statistic = Callable[[Outcomes, np.ndarray], Scores]
"""From outcomes and weights, [draws, rows], to each metric's draws."""


def score_intervals(task: Task, truth: Truth, decisions: np.ndarray) -> dict[str, Interval]:
    def scores(outcomes: Outcomes, weights: np.ndarray) -> Scores:
        return task.metrics(outcomes[0], outcomes[1], weights)

    targets = truth.targets.numpy()
    imagined = [[targets, extreme] for extreme in task.extremes(targets) or ()]
    return _intervals(scores, [targets, decisions], imagined, truth.weights.numpy())


def paired_interval(task: Task, truth: Truth, ours: np.ndarray, theirs: np.ndarray) -> Interval:
    """How much better our score is than theirs, in the task's metric."""

    def gain(outcomes: Outcomes, weights: np.ndarray) -> Scores:
        first, second = (task.metrics(outcomes[0], each, weights) for each in outcomes[1:])
        return {task.metric: metrics.sign(task.metric) * (first[task.metric] - second[task.metric])}

    targets = truth.targets.numpy()
    extremes = task.extremes(targets)
    imagined = [[targets, *extremes], [targets, *extremes[::-1]]] if extremes else []
    return _intervals(gain, [targets, ours, theirs], imagined, truth.weights.numpy())[task.metric]


def _intervals(
    statistic: Statistic, observed: Outcomes, imagined: Sequence[Outcomes], weights: np.ndarray
) -> dict[str, Interval]:
    """The imagined outcomes together count as one row."""
    values, rows = statistic(observed, weights[None].astype(float)), len(weights)
    every = [np.concatenate(each) for each in zip(observed, *imagined, strict=True)]
    weights = np.concatenate([weights, np.full(rows * len(imagined), weights.mean())])
    # Rows with the same outcome are drawn as one, which is exact and far quicker.
    cells = np.hstack([each.reshape(len(weights), -1) for each in (*every, weights)]).astype(float)
    keys = np.ascontiguousarray(cells).view(f"V{cells[0].nbytes}").ravel()
    _, kept, kind_of = np.unique(keys, return_index=True, return_inverse=True)
    shares = np.where(np.arange(len(keys)) < rows, 1, 1 / max(1, len(keys) - rows))
    outcomes, weights, counts = (
        [e[kept] for e in every],
        weights[kept],
        np.bincount(kind_of, shares),
    )
    centres = statistic(outcomes, (counts * weights)[None])
    rng, size = np.random.default_rng(0), (DRAWS_AT_ONCE, len(counts))
    count = min(DRAWS, max(FEWEST_DRAWS, MOST_WEIGHTS_DRAWN // len(counts)))
    batches = [
        statistic(outcomes, rng.gamma(counts, size=size) * weights + 1e-300)
        for _ in range(count // DRAWS_AT_ONCE)
    ]
    intervals = {}
    for name, (value,) in values.items():
        draws = np.concatenate([batch[name] for batch in batches])
        # Reweighting biases a ratio such as F1 downwards, most of all over small classes.
        low, high = np.percentile(draws + centres[name] - draws.mean(), [2.5, 97.5])
        low, high = np.clip([low, high], draws.min().clip(max=0), max(1, draws.max()))
        intervals[name] = Interval(value=value, low=min(low, value), high=max(high, value))
    return intervals
