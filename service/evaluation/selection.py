"""Model selection: which of several methods is best, by their predictions on held-out rows."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from torch import Tensor

from topwork.finetune.core import metrics
from topwork.finetune.data.examples import LabelledExamples
from topwork.finetune.tasks import Task
from topwork.service.evaluation.intervals import Predictions, paired_interval


class HeldOut(NamedTuple):
    """A method's outputs on the validation rows, and then on those of any other folds."""

    predictions: Predictions
    outputs: Tensor

    @classmethod
    def of(cls, task: Task, examples: LabelledExamples, outputs: Tensor) -> HeldOut:
        return _calibrated(Predictions.of(task, examples, outputs), outputs)

    @property
    def rows(self) -> int:
        return len(self.outputs)

    @property
    def smooth_score(self) -> float:
        return self.predictions.task.smooth_score(self.outputs, self.predictions.truth)

    def first(self, rows: int) -> HeldOut:
        if rows == self.rows:
            return self
        return _calibrated(self.predictions.take(np.arange(rows)), self.outputs[:rows])


def best(held_out: Mapping[str, HeldOut]) -> str:
    """On the rows that all have. If that one was cross-validated, on all the rows of its like."""
    shared = min(each.rows for each in held_out.values())
    name = _best_on_equal_rows({name: each.first(shared) for name, each in held_out.items()})
    folded = {name: each for name, each in held_out.items() if each.rows > shared}
    return _best_on_equal_rows(folded) if name in folded else name


def ties(held_out: Mapping[str, HeldOut]) -> list[str]:
    """Of methods on equal rows, those whose score is not clearly worse than the top one."""
    top = max(held_out.values(), key=_goodness)
    return [name for name, each in held_out.items() if not is_clearly_worse(each, top)]


def is_clearly_worse(ours: HeldOut, theirs: HeldOut) -> bool:
    """With 95% confidence, on the rows that both have."""
    shared = min(ours.rows, theirs.rows)
    sides = (each.first(shared).predictions for each in (theirs, ours))
    return ours is not theirs and paired_interval(next(sides), next(sides)).low > 0


def _best_on_equal_rows(held_out: Mapping[str, HeldOut]) -> str:
    """The top of a metric that moves in steps is much luck, so a smooth score settles ties."""
    return min(ties(held_out), key=lambda name: float(f"{held_out[name].smooth_score:.6g}"))


def _calibrated(rows: Predictions, outputs: Tensor) -> HeldOut:
    """On the very rows that judge it, which flatters every method alike."""
    task = rows.task.calibrated(outputs, rows.truth).with_rule(outputs, rows.truth)
    return HeldOut(rows._replace(task=task, decisions=task.decide(outputs)), outputs)


def _goodness(each: HeldOut) -> float:
    return metrics.sign(each.predictions.task.metric) * each.predictions.score()
