"""95% intervals over the sampling of test rows, for a score and for a paired difference.

Both use the Bayesian bootstrap: score the rows many times, with a random weight for each group.
Where a decision has a best and a worst, half an imaginary group is added for each, so that a
perfect score on a few rows is still uncertain. For accuracy, this is Jeffreys' interval.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from topwork.finetune import metrics
from topwork.finetune.examples import Rows
from topwork.finetune.tasks import Task, Truth
from topwork.finetune.tasks.base import Scores
from topwork.service.comparison.results import Interval

DRAWS, FEWEST_DRAWS = 4_000, 1_000
MOST_WEIGHTS_DRAWN = 8_000_000
"""Many distinct rows get fewer draws."""
DRAWS_AT_ONCE = 200
FEWEST_GROUPS = 5
"""Fewer cannot show how groups differ, so their rows are drawn singly."""

Outcomes = Sequence[np.ndarray]
"""For each model, its targets and its decisions."""
Statistic = Callable[[Outcomes, np.ndarray], Scores]
"""From outcomes and weights, [draws, rows], to each metric's draws."""


class Graded(NamedTuple):
    """A model's decisions on labelled rows."""

    task: Task
    truth: Truth
    decisions: np.ndarray
    groups: np.ndarray

    @property
    def targets(self) -> np.ndarray:
        return self.truth.targets.numpy()

    def take(self, rows: Rows) -> Graded:
        return Graded(self.task, self.truth.take(rows), self.decisions[rows], self.groups[rows])

    def score(self, metric: str | None = None) -> float:
        weights = self.truth.weights.double().numpy()[None]
        scores = self.task.metrics(self.targets, self.decisions, weights)
        return float(scores[metric or self.task.metric][0])


def score_intervals(graded: Graded) -> dict[str, Interval]:
    def scores(outcomes: Outcomes, weights: np.ndarray) -> Scores:
        return graded.task.metrics(outcomes[0], outcomes[1], weights)

    imagined = [[graded.targets, each] for each in graded.task.extremes(graded.targets) or ()]
    return _intervals(scores, [graded.targets, graded.decisions], imagined, graded)


def paired_interval(ours: Graded, theirs: Graded, metric: str | None = None) -> Interval:
    """How much better our score is than theirs on the same rows. Their classes may differ."""
    name = metric or ours.task.metric

    def gain(outcomes: Outcomes, weights: np.ndarray) -> Scores:
        first = ours.task.metrics(outcomes[0], outcomes[1], weights)[name]
        second = theirs.task.metrics(outcomes[2], outcomes[3], weights)[name]
        return {name: metrics.sign(name) * (first - second)}

    our_ends, their_ends = (side.task.extremes(side.targets) or () for side in (ours, theirs))
    imagined = [
        [ours.targets, our_end, theirs.targets, their_end]
        for our_end, their_end in zip(our_ends, their_ends[::-1], strict=True)
    ]
    observed = [ours.targets, ours.decisions, theirs.targets, theirs.decisions]
    return _intervals(gain, observed, imagined, ours)[name]


def _intervals(
    statistic: Statistic, observed: Outcomes, imagined: Sequence[Outcomes], rows: Graded
) -> dict[str, Interval]:
    values = statistic(observed, rows.truth.weights.double().numpy()[None])
    outcomes, weights, lots, counts = _lots(observed, imagined, rows)
    centres = statistic(outcomes, (counts[lots] * weights)[None])
    rng, size = np.random.default_rng(0), (DRAWS_AT_ONCE, len(counts))
    count = min(DRAWS, max(FEWEST_DRAWS, MOST_WEIGHTS_DRAWN // len(lots)))
    batches = [
        statistic(outcomes, rng.gamma(counts, size=size)[:, lots] * weights + 1e-300)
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


def _lots(
    observed: Outcomes, imagined: Sequence[Outcomes], rows: Graded
) -> tuple[Outcomes, np.ndarray, np.ndarray, np.ndarray]:
    """Outcomes, their weights, the lot whose draw each one takes, and the groups in each lot.

    A group is one lot. So are all single rows with the same outcome, which is exact and quicker.
    """
    drawn = rows.groups if len(set(rows.groups)) >= FEWEST_GROUPS else np.arange(len(rows.groups))
    _, group_of, sizes = np.unique(drawn, return_inverse=True, return_counts=True)
    real, made_up = len(group_of), len(group_of) * len(imagined)
    own_weights = rows.truth.weights.double().numpy()
    weights = np.append(own_weights, np.full(made_up, own_weights.sum() / len(sizes)))
    groups = np.append(np.where(sizes[group_of] > 1, group_of, -1), np.full(made_up, -1))
    every = [np.concatenate(each) for each in zip(observed, *imagined, strict=True)]

    cells = np.hstack([each.reshape(len(weights), -1) for each in (*every, weights, groups)])
    keys = np.ascontiguousarray(cells).view(f"V{cells[0].nbytes}").ravel()
    _, kept, kind_of = np.unique(keys, return_index=True, return_inverse=True)
    copies = np.bincount(kind_of, np.append(np.ones(real), np.full(made_up, 1 / max(1, made_up))))
    is_single = groups[kept] < 0
    names = np.where(is_single, -1 - np.arange(len(kept)), groups[kept])
    _, first, lots = np.unique(names, return_index=True, return_inverse=True)
    weights = weights[kept] * np.where(is_single, 1, copies)
    return [each[kept] for each in every], weights, lots, np.where(is_single, copies, 1)[first]
