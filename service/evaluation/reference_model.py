"""Whether one model should replace another."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

import numpy as np
import pyarrow as pa
from torch import Tensor

from topwork.finetune.backbones.hardware import Hardware
from topwork.finetune.core.budget import UNLIMITED, Budget
from topwork.finetune.core.errors import InputError, counted, quoted
from topwork.finetune.core.events import notice, without_notices
from topwork.finetune.data.examples import Examples, LabelledExamples, Roles, Rows, folded
from topwork.finetune.data.usable import usable
from topwork.finetune.tasks import Task
from topwork.service import loading
from topwork.service.evaluation.class_scores import class_scores
from topwork.service.evaluation.intervals import Predictions, on_equal_terms, paired_interval
from topwork.service.results import Against, Contrast, Worse

MAX_LOSS_ON_SHARED_CLASSES = 0.02


@dataclass(frozen=True)
class ReferenceModel:
    """An old model's answers on those test rows that it can read and never trained on."""

    name: str
    rows: Rows
    examples: LabelledExamples
    predicted: Predictions
    answers: np.ndarray
    trained_on: int | None

    @classmethod
    def of(
        cls,
        path: Path,
        given: Examples,
        roles: Roles,
        task: Task,
        hardware: Hardware,
        headings: Sequence[str] = (),
        left_out: int = 0,
        budget: Budget = UNLIMITED,
    ) -> Self:
        """`given` lacks the `left_out` rows that the new model trained on."""
        old = loading.load_on(path, hardware)
        if old.task.kind != task.kind or (not task.classes and old.task.width != task.width):
            raise InputError(f"--against {path} predicts another kind of target: {old.task.kind}.")
        # Several labels may have been given in another order.
        named = dict(zip(map(folded, roles.labels), headings or roles.labels, strict=True))
        # Both are scored on the same labels and weights, so these are read in the new model's way.
        parsers = {n: each for n, each in roles.parsers.items() if n not in old.roles.inputs}
        own_roles = replace(old.roles, parsers={**old.roles.parsers, **parsers})
        if set(named) == set(map(folded, old.roles.labels)):
            headings = [named[folded(name)] for name in old.roles.labels]
        else:
            notice(f"{path} learnt {quoted(old.roles.labels)}, not {quoted(roles.labels)}.")
            own_roles = replace(own_roles, labels=roles.labels)
        with without_notices():
            examples = usable(given, own_roles, task.read, headings)
        examples = old.profile.seen.clustered(examples)
        is_known = old.has_seen(examples)
        if is_known.all():
            raise InputError(f"--against {path} trained on every test row. Give newer ones.")
        examples = examples.take(np.flatnonzero(~is_known))
        trained_on = left_out + int(is_known.sum()) if old.profile.seen.can_tell else None
        outputs = old.outputs(examples, budget)
        predicted = Predictions.of(old.task, examples, outputs.values)
        answers = old.task.predictions(old.tabulate(outputs, probabilities=False))
        return cls(str(path), examples.source_rows, examples, predicted, answers, trained_on)

    def compare(self, new: Predictions, outputs: Tensor) -> Against:
        """From the new model's decisions and outputs on all the given rows."""
        ours, theirs = on_equal_terms(new.take(self.rows), self.predicted)
        if self.trained_on:
            notice(
                f"The test against {self.name} leaves out {counted(self.trained_on, 'row')} "
                "that a model trained on."
            )
        whole, shared = _contrast(ours, theirs), self._on_shared_classes(ours, theirs)
        decoded = pa.table(new.task.decode(outputs[self.rows], probabilities=False))
        return Against(
            **whole.model_dump(),
            model=self.name,
            decision=_decision(whole, shared),
            metric=ours.task.metric,
            weighted=ours.is_weighted,
            shared_classes=shared,
            trained_on=self.trained_on,
            worse=self._worse(ours, new.task.predictions(decoded)),
        )

    def _on_shared_classes(self, ours: Predictions, theirs: Predictions) -> Contrast | None:
        """A model is always wrong on a class that it lacks, which hides how it does on the rest."""
        labels = self.examples.labels
        if not (ours.task.unknown(labels) or theirs.task.unknown(labels)):
            return None
        rows = np.flatnonzero(ours.task.knows(labels) & theirs.task.knows(labels))
        is_apart = len(rows) > 0 and set(ours.task.classes) != set(theirs.task.classes)
        return _contrast(ours.take(rows), theirs.take(rows)) if is_apart else None

    def _worse(self, ours: Predictions, predictions: np.ndarray) -> list[Worse]:
        if not (task := ours.task).classes:
            return []
        labels, weights = task.canonical(self.examples.labels), ours.truth.weights.tolist()
        new, old = (
            class_scores(labels, task.canonical(each), weights)
            for each in (predictions, self.answers)
        )
        worse = [
            Worse(label=name, rows=score.rows, old_f1=old[name].f1, new_f1=score.f1)
            for name, score in new.items()
            if score.f1 < old[name].f1 - 1e-9
        ]
        return sorted(worse, key=lambda each: each.new_f1 - each.old_f1)


def _contrast(ours: Predictions, theirs: Predictions) -> Contrast:
    gain = paired_interval(ours, theirs)
    return Contrast(new=ours.score(), old=theirs.score(), difference=gain, rows=len(ours.groups))


def _decision(
    whole: Contrast, shared: Contrast | None
) -> Literal["replace", "keep", "cannot tell"]:
    """Winning by more classes, at a cost to the shared ones, is a trade-off for people to weigh."""
    gain, apart = whole.difference, (shared or whole).difference
    if gain.low > 0 and apart.high >= 0 and apart.value > -MAX_LOSS_ON_SHARED_CLASSES:
        return "replace"
    if gain.high < 0 and apart.low <= 0 and apart.value < MAX_LOSS_ON_SHARED_CLASSES:
        return "keep"
    return "cannot tell"
