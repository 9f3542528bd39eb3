"""Whether one model should replace another."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from safetensors.numpy import load_file, save_file
from torch import Tensor

from topwork.finetune import model_folder
from topwork.finetune.data.summary import hashes_of
from topwork.finetune.data.usable import usable
from topwork.finetune.errors import InputError, counted
from topwork.finetune.events import notice, without_notices
from topwork.finetune.examples import Examples, Roles, Rows
from topwork.finetune.hardware import Hardware
from topwork.finetune.model import Model, Outputs
from topwork.finetune.tasks import Task, Truth
from topwork.service import methods
from topwork.service.comparison import folder
from topwork.service.comparison.class_scores import class_scores
from topwork.service.comparison.intervals import Graded, paired_interval
from topwork.service.comparison.results import Against, Difference, Results, Worse


@dataclass(frozen=True)
class Rival:
    """An old model's answers on those test rows that it can read and never trained on."""

    name: str
    rows: Rows
    examples: Examples
    graded: Graded
    predictions: np.ndarray
    trained_on: int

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
        own_roles = replace(old.roles, labels=roles.labels, weight=roles.weight)
        with without_notices():
            examples = usable(given, own_roles, type(task), headings)
        is_known = old.summary.has_seen(examples)
        if is_known.all():
            raise InputError(f"--against {path} trained on every test row. Give newer ones.")
        examples = examples.take(np.flatnonzero(~is_known))
        outputs = old.outputs(examples)
        truth, decisions = old.task.truth(examples), old.task.decide(outputs.values)
        graded = Graded(old.task, truth, decisions, examples.fact("cluster"))
        predictions = old.task.predictions(old.tabulate(outputs, probabilities=False))
        return cls(str(path), examples.fact("row"), examples, graded, predictions, is_known.sum())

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
        trained_on = int(self.trained_on + len(self.rows) - len(fair))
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


def save_for_pairing(test: Examples, outputs: Tensor, out: Path) -> None:
    saved = {"outputs": outputs.numpy(), "hashes": hashes_of(test), "groups": test.fact("cluster")}
    save_file(saved, out / folder.PAIRING)
    (out / folder.PAIRING).chmod((out / folder.MODELS).stat().st_mode & 0o666)


def between_runs(
    ours: tuple[Path, Results], theirs: tuple[Path, Results]
) -> tuple[Difference, str, int] | None:
    """The best models' paired difference, its metric, and how many test rows they share."""
    (first, first_keys), (second, second_keys) = _saved(*ours), _saved(*theirs)
    if first.task.kind != second.task.kind or ours[1].task.labels[1:] != theirs[1].task.labels[1:]:
        return None
    # Rows are known by their inputs, or where the runs read other columns, by their place.
    matches = [_matched(*keys) for keys in zip(first_keys, second_keys, strict=True)]
    our_rows, their_rows = max(matches, key=lambda match: len(match[0]))
    if not len(our_rows):
        return None
    metric = shared_metric(first.task, second.task)
    gain = paired_interval(first.take(our_rows), second.take(their_rows), metric)
    named = Difference(method=ours[1].best, against=theirs[1].best, **gain.model_dump())
    return named, metric, len(our_rows)


def _saved(run: Path, results: Results) -> tuple[Graded, list[list[str]]]:
    task = model_folder.task_in(folder.best_model_of(run))
    table = folder.read_predictions(run, results.best, ["source", "place", "weight", "label"])
    saved, labels = load_file(run / folder.PAIRING), table["label"].to_numpy()
    truth = Truth(
        task.encode(labels), torch.tensor(table["weight"].to_numpy(), dtype=torch.float32)
    )
    graded = Graded(task, truth, task.decide(torch.from_numpy(saved["outputs"])), saved["groups"])
    places = [(Path(row["source"]).name, row["place"]) for row in table.to_pylist()]
    keys = [
        [f"{k} {label}" for k, label in zip(each, labels, strict=True)]
        for each in (saved["hashes"], places)
    ]
    return graded, keys


def _matched(ours: list[str], theirs: list[str]) -> tuple[Rows, Rows]:
    _, our_rows, their_rows = np.intersect1d(ours, theirs, return_indices=True)
    return our_rows, their_rows
