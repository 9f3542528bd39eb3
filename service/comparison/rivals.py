"""Whether one model should replace another."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from torch import Tensor

from topwork.finetune import model_folder
from topwork.finetune.data.usable import usable
from topwork.finetune.errors import InputError, counted, quoted
from topwork.finetune.events import notice, without_notices
from topwork.finetune.examples import Examples, Roles, Rows, folded
from topwork.finetune.hardware import Hardware
from topwork.finetune.model import Model
from topwork.finetune.pipeline import Outputs
from topwork.finetune.tasks import Task
from topwork.service import methods
from topwork.service.comparison.class_scores import class_scores
from topwork.service.comparison.intervals import Graded, paired_interval
from topwork.service.comparison.results import Against, Worse


@dataclass(frozen=True)
class Rival:
    """An old model's answers on those test rows that it can read and never trained on."""

    name: str
    rows: Rows
    examples: Examples
    graded: Graded
    predictions: np.ndarray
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
    ) -> Self:
        old = model_folder.load(methods.model_folder_of(path), methods.BUILDERS, hardware)
        if old.task.kind != task.kind or (not task.classes and old.task.width != task.width):
            raise InputError(f"--against {path} predicts another kind of target: {old.task.kind}.")
        # Several labels may have been given in another order.
        named = dict(zip(map(folded, roles.labels), headings or roles.labels, strict=True))
        own_roles = replace(old.roles, weight=roles.weight)
        if set(named) == set(map(folded, old.roles.labels)):
            headings = [named[folded(name)] for name in old.roles.labels]
        else:
            notice(f"{path} learnt {quoted(old.roles.labels)}, not {quoted(roles.labels)}.")
            own_roles = replace(own_roles, labels=roles.labels)
        with without_notices():
            examples = usable(given, own_roles, type(task), headings)
        is_known = old.summary.has_seen(examples)
        if is_known.all():
            raise InputError(f"--against {path} trained on every test row. Give newer ones.")
        examples = examples.take(np.flatnonzero(~is_known))
        trained_on = int(is_known.sum()) if len(old.summary.hashes) else None
        outputs = old.outputs(examples)
        truth, decisions = old.task.truth(examples), old.task.decide(outputs.values)
        graded = Graded(old.task, truth, decisions, examples.fact("cluster"))
        predictions = old.task.predictions(old.tabulate(outputs, probabilities=False))
        return cls(str(path), examples.fact("row"), examples, graded, predictions, trained_on)

    def weigh(
        self, new: Graded, model: Model, outputs: Tensor, is_known: np.ndarray | None = None
    ) -> Against:
        """`is_known` marks the rows that the new model trained on."""
        fair = (
            np.arange(len(self.rows)) if is_known is None else np.flatnonzero(~is_known[self.rows])
        )
        if not len(fair):
            raise InputError("One model or the other trained on every row. Give newer rows.")
        ours, theirs = new.take(self.rows[fair]), self.graded.take(fair)
        trained_on = (
            None if self.trained_on is None else self.trained_on + len(self.rows) - len(fair)
        )
        if trained_on:
            notice(
                f"The test against {self.name} leaves out {counted(trained_on, 'row')} "
                "that a model trained on."
            )
        metric = shared_metric(ours.task, theirs.task)
        gain = paired_interval(ours, theirs, metric)
        table = model.tabulate(Outputs(outputs[self.rows[fair]], {}), probabilities=False)
        return Against(
            model=self.name,
            decision="replace" if gain.low > 0 else "keep" if gain.high < 0 else "cannot tell",
            metric=metric,
            new=ours.score(metric),
            old=theirs.score(metric),
            difference=gain,
            rows=len(fair),
            trained_on=trained_on,
            worse=self._worse(model.task, model.task.predictions(table), fair),
        )

    def _worse(self, task: Task, predictions: np.ndarray, rows: Rows) -> list[Worse]:
        if not task.classes:
            return []
        labels, weights = (self.examples.fact(name)[rows] for name in ("label", "weight"))
        new, old = (
            class_scores(task.spelt(labels), task.spelt(each), weights)
            for each in (predictions, self.predictions[rows])
        )
        worse = [
            Worse(label=name, rows=score.rows, old_f1=old[name].f1, new_f1=score.f1)
            for name, score in new.items()
            if score.f1 < old[name].f1 - 1e-9
        ]
        return sorted(worse, key=lambda each: each.new_f1 - each.old_f1)


def shared_metric(ours: Task, theirs: Task) -> str:
    """Ours, unless it is about a positive class that is not theirs."""
    is_general = ours.metric in ("accuracy", "balanced_accuracy")
    return ours.metric if is_general or ours.positive_class == theirs.positive_class else "macro_f1"
