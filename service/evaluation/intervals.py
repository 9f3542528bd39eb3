"""95% intervals over the sampling of test rows, for a score and for a paired difference.

Both use the Bayesian bootstrap: score the rows many times, with a random weight for each group.
Half an imaginary group is added for the best decision and half for the worst, so that the score
of a few rows is still uncertain. For accuracy, this is Jeffreys' interval.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from topwork.finetune.core import metrics
from topwork.finetune.data.examples import LabelledExamples, Rows
from topwork.finetune.data.splits.holdout import linked
from topwork.finetune.tasks import Targets, Task
from topwork.finetune.tasks.base import Scores
from topwork.service.results import Interval

DRAWS, MIN_DRAWS = 4_000, 1_000
MAX_WEIGHTS_DRAWN = 8_000_000
"""Many distinct rows get fewer draws."""
DRAWS_AT_ONCE = 200
MAX_IMAGINED_QUANTITIES = 200
GENERAL_METRICS = ("accuracy", "balanced_accuracy", "macro_f1")
"""Those that need no positive class."""

Outcomes = Sequence[np.ndarray]
"""For each model, its targets and its decisions."""
Statistic = Callable[[Outcomes, np.ndarray], Scores]
"""From outcomes and weights, [draws, rows], to each metric's draws."""


class Predictions(NamedTuple):
    """A model's decisions on labelled rows."""

    task: Task
    truth: Targets
    decisions: np.ndarray
    groups: np.ndarray

    @classmethod
    def of(cls, task: Task, examples: LabelledExamples, outputs: Tensor) -> Self:
        return cls(task, task.targets_of(examples), task.decide(outputs), examples.clusters)

    @property
    def targets(self) -> np.ndarray:
        return self.truth.values.numpy()

    @property
    def is_weighted(self) -> bool:
        return bool(self.truth.weights.min() < self.truth.weights.max())

    def take(self, rows: Rows) -> Predictions:
        return Predictions(
            self.task, self.truth.take(rows), self.decisions[rows], self.groups[rows]
        )

    def score(self, metric: str | None = None) -> float:
        weights = self.truth.weights.double().numpy()[None]
        scores = self.task.metrics(self.targets, self.decisions, weights)
        return float(scores[metric or self.task.metric][0])


def score_intervals(predicted: Predictions) -> dict[str, Interval]:
    def scores(outcomes: Outcomes, weights: np.ndarray) -> Scores:
        return predicted.task.metrics(outcomes[0], outcomes[1], weights)

    targets = predicted.targets[_rows_to_imagine(predicted)]
    imagined = [[targets, each] for each in predicted.task.extremes(targets)]
    return _intervals(scores, [predicted.targets, predicted.decisions], imagined, predicted)


def paired_interval(ours: Predictions, theirs: Predictions, metric: str | None = None) -> Interval:
    """How much better our score is than theirs on the same rows. Their classes may differ."""
    name = metric or ours.task.metric
    first, second = ((side.decisions.tobytes(), side.targets.tobytes()) for side in (ours, theirs))
    if first > second:  # So that either order gets the same draws.
        loss = paired_interval(theirs, ours, name)
        return Interval(value=0 - loss.value, low=0 - loss.high, high=0 - loss.low)

    def gain(outcomes: Outcomes, weights: np.ndarray) -> Scores:
        our_score = ours.task.metrics(outcomes[0], outcomes[1], weights)[name]
        their_score = theirs.task.metrics(outcomes[2], outcomes[3], weights)[name]
        return {name: metrics.sign(name) * (our_score - their_score)}

    our_targets, their_targets = (side.targets[_rows_to_imagine(ours)] for side in (ours, theirs))
    our_ends, their_ends = ours.task.extremes(our_targets), theirs.task.extremes(their_targets)
    imagined = [
        [our_targets, our_end, their_targets, their_end]
        for our_end, their_end in zip(our_ends, their_ends[::-1], strict=True)
    ]
    observed = [ours.targets, ours.decisions, theirs.targets, theirs.decisions]
    found = _intervals(gain, observed, imagined, ours)[name]
    reach = (found.high - found.low) / 2
    return (
        Interval(value=0, low=-reach, high=reach) if first == second and not found.value else found
    )


def on_equal_terms(ours: Predictions, theirs: Predictions) -> tuple[Predictions, Predictions]:
    """Two models' decisions on the same rows, with one metric, one weighting and one grouping.

    None of these depends on their order. Weights count if both have the same, or only one has any.
    """
    weightings = [
        each.truth.weights / each.truth.weights.mean()
        for each in (ours, theirs)
        if each.is_weighted
    ]
    is_agreed = weightings and torch.allclose(weightings[0], weightings[-1])
    weights = (weightings[0] + weightings[-1]) / 2 if is_agreed else torch.ones(len(ours.groups))
    metric, groups = (
        _shared_metric(ours.task, theirs.task),
        linked([ours.groups + 1, theirs.groups + 1]),
    )
    first, second = (
        Predictions(
            replace(each.task, metric=metric),
            Targets(each.truth.values, weights),
            each.decisions,
            groups,
        )
        for each in (ours, theirs)
    )
    return first, second


def _shared_metric(ours: Task, theirs: Task) -> str:
    """Of two, the more particular one, since that was asked for."""
    named = {ours.metric, theirs.metric}
    if ours.positive_class != theirs.positive_class and not named <= set(GENERAL_METRICS):
        return "macro_f1"
    if len(named) > 1 and named & {"precision", "recall"}:  # Either alone rewards a useless model.
        return "f1"
    return max(named, key=ours.METRICS.index)


def _rows_to_imagine(predicted: Predictions) -> slice:
    """Rows of one class share a lot, and cost nothing. A quantity costs as much as a real row."""
    step = len(predicted.groups) // MAX_IMAGINED_QUANTITIES + 1
    return slice(None, None, 1 if predicted.task.classes else step)


def _intervals(
    statistic: Statistic, observed: Outcomes, imagined: Sequence[Outcomes], rows: Predictions
) -> dict[str, Interval]:
    values = statistic(observed, rows.truth.weights.double().numpy()[None])
    outcomes, weights, lots, counts = _lots(observed, imagined, rows)
    centres = statistic(outcomes, (counts[lots] * weights)[None])
    rng, size = np.random.default_rng(0), (DRAWS_AT_ONCE, len(counts))
    count = min(DRAWS, max(MIN_DRAWS, MAX_WEIGHTS_DRAWN // len(lots)))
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
    observed: Outcomes, imagined: Sequence[Outcomes], rows: Predictions
) -> tuple[Outcomes, np.ndarray, np.ndarray, np.ndarray]:
    """Outcomes, their weights, the lot whose draw each one takes, and the groups in each lot.

    A group is one lot. So are all single rows with the same outcome, which is exact and quicker.
    """
    _, group_of, sizes = np.unique(rows.groups, return_inverse=True, return_counts=True)
    real, made_up = len(group_of), sum(len(each[0]) for each in imagined)
    own_weights = rows.truth.weights.double().numpy()
    weights = np.append(own_weights, np.full(made_up, own_weights.sum() / len(sizes)))
    groups = np.append(np.where(sizes[group_of] > 1, group_of, -1), np.full(made_up, -1))
    every = [np.concatenate(each) for each in zip(observed, *imagined, strict=True)]

    cells = np.hstack([each.reshape(len(weights), -1) for each in (*every, weights, groups)])
    keys = np.ascontiguousarray(cells).view(f"V{cells[0].nbytes}").ravel()
    _, kept, kind_of = np.unique(keys, return_index=True, return_inverse=True)
    copies = np.bincount(kind_of, np.append(np.ones(real), np.full(made_up, 1 / made_up)))
    is_single = groups[kept] < 0
    names = np.where(is_single, -1 - np.arange(len(kept)), groups[kept])
    _, first, lots = np.unique(names, return_index=True, return_inverse=True)
    weights = weights[kept] * np.where(is_single, 1, copies)
    return [each[kept] for each in every], weights, lots, np.where(is_single, copies, 1)[first]
