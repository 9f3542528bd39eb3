"""Two classes: one to find, and a threshold on its probability."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
from scipy.special import expit
from torch import Tensor

from topwork.finetune.core.errors import InputError, listed, quoted
from topwork.finetune.core.events import notice
from topwork.finetune.core.recipe import Recipe
from topwork.finetune.data.cells import ANSWERS, are_answers
from topwork.finetune.data.examples import folded
from topwork.finetune.tasks import thresholds
from topwork.finetune.tasks.base import Scores, Targets, ratio
from topwork.finetune.tasks.classification import Classification
from topwork.finetune.tasks.thresholds import SURE, Counts

IMBALANCED_UNDER = 0.3
OTHER_YESES = {"positive", "pos", "ja", "oui", "si", "sí", "sì", "sim", "wahr", "vrai", "да", "是"}
OBJECTIVES = {
    "f1": Counts.f1,
    "macro_f1": Counts.macro_f1,
    "balanced_accuracy": Counts.balanced_accuracy,
}


@dataclass(frozen=True)
class Binary(Classification):
    """A decision is a class and a margin: the positive class's log odds."""

    METRICS: ClassVar[tuple[str, ...]] = (
        *Classification.METRICS,
        *("f1", "roc_auc", "average_precision", "precision", "recall"),
    )
    OPTIONS: ClassVar[tuple[str, ...]] = ("class_weight", "positive", "min_recall", "min_precision")
    positive: int = 1
    is_imbalanced: bool = False
    min_recall: float | None = None
    min_precision: float | None = None
    least_margin: float | None = None

    @property
    def positive_class(self) -> str:
        return self.names[self.positive]

    @property
    def rule(self) -> dict[str, float]:
        return {} if self.least_margin is None else {"threshold": float(expit(self.least_margin))}

    @classmethod
    def strata(cls, labels: np.ndarray) -> np.ndarray:
        return super().strata(_respelt(labels, [name for name, _ in Counter(labels).most_common()]))

    @classmethod
    def from_labels(cls, labels: np.ndarray, columns: Sequence[str], recipe: Recipe) -> Self:
        spellings = [name for name, _ in Counter(labels).most_common()]
        labels = _respelt(labels, spellings)
        task, counts = super().from_labels(labels, columns, recipe), Counter(labels)
        if others := sorted(set(spellings) - set(counts)):
            meant = zip(others, _respelt(np.array(others, object), task.names), strict=True)
            said = listed(f'"{other}" as "{name}"' for other, name in meant)
            notice(f"Yes and no are spelt in several ways. These will count alike: {said}.")
        rarer = min(reversed(task.names), key=counts.__getitem__)
        positive = _positive(task.names, rarer, recipe.positive)
        is_imbalanced = counts[rarer] < IMBALANCED_UNDER * len(labels)
        return replace(
            task,
            metric=_metric(cls, recipe, is_imbalanced, positive == rarer),
            positive=task.names.index(positive),
            is_imbalanced=is_imbalanced,
            min_recall=recipe.min_recall,
            min_precision=recipe.min_precision,
        )

    def encode(self, labels: np.ndarray) -> Tensor:
        return super().encode(self.canonical(labels))

    def canonical(self, labels: np.ndarray) -> np.ndarray:
        return _respelt(labels, self.names)

    def with_rule(self, outputs: Tensor, targets: Targets) -> Self:
        is_true = (targets.values == self.positive).numpy()
        if is_true.all() or not is_true.any():
            return self
        rows = self._margins(outputs), is_true, targets.weights.double().numpy()
        if floor := self.min_recall or self.min_precision:
            kept = Counts.recall if self.min_recall else Counts.precision
            return replace(self, least_margin=thresholds.best_that_keeps(*rows, kept, floor))
        if self.metric in OBJECTIVES or (self.is_imbalanced and self.metric != "accuracy"):
            objective = OBJECTIVES.get(self.metric, Counts.macro_f1)
            return replace(self, least_margin=thresholds.best(*rows, objective))
        return self

    def choices(self, outputs: Tensor) -> np.ndarray:
        if self.least_margin is None:
            return super().choices(outputs)
        is_found = self._margins(outputs) > self.least_margin
        return np.where(is_found, self.positive, 1 - self.positive)

    def decide(self, outputs: Tensor) -> np.ndarray:
        return np.stack([self.choices(outputs), self._margins(outputs)], axis=1)

    def metrics(self, targets: np.ndarray, decisions: np.ndarray, weights: np.ndarray) -> Scores:
        choices, margins = decisions[:, 0].astype(int), decisions[:, 1]
        is_true, is_said = targets == self.positive, choices == self.positive
        found, said, true = (weights @ each for each in (is_true & is_said, is_said, is_true))
        counts = Counts(found, said, true, weights.sum(1))
        scores = {"f1": counts.f1(), "precision": counts.precision(), "recall": counts.recall()}
        ranking = _ranking_scores(is_true, margins, weights)
        if is_true.all() or not is_true.any():  # There is then nothing to rank.
            ranking = {name: score for name, score in ranking.items() if name == self.metric}
        return super().metrics(targets, choices, weights) | scores | ranking

    def extremes(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        best, worst = (
            np.stack([choices, np.where(choices == self.positive, SURE, -SURE)], axis=1)
            for choices in (targets, np.where(targets == 0, 1, 0))
        )
        return best, worst

    def _margins(self, outputs: Tensor) -> np.ndarray:
        logits = self.logits(outputs).numpy()
        return np.asarray(logits[:, self.positive] - logits[:, 1 - self.positive])


def _respelt(labels: np.ndarray, spellings: Sequence[str]) -> np.ndarray:
    """Where the spellings are all of yes and no, each answer takes the first that means it."""
    if not are_answers(spellings):
        return labels
    first = {ANSWERS.get(folded(name)): name for name in reversed(spellings)}
    new = {label: first.get(ANSWERS.get(folded(label)), label) for label in set(labels)}
    return np.array([new[label] for label in labels], object)


def _positive(classes: Sequence[str], rarer: str, asked: str | None) -> str:
    if asked is None:
        yeses = (n for n in classes if ANSWERS.get(folded(n)) or folded(n) in OTHER_YESES)
        return next(yeses, rarer)
    (meant,) = _respelt(np.array([asked], object), classes)
    matches = [n for n in classes if n == meant] or [
        n for n in classes if folded(n) == folded(meant)
    ]
    if not matches:
        raise InputError(f"--positive cannot be {asked}. The classes are {quoted(classes)}.")
    return matches[0]


def _metric(kind: type[Binary], recipe: Recipe, is_imbalanced: bool, seeks_rarer: bool) -> str:
    if recipe.min_recall and recipe.min_precision:
        raise InputError("One threshold cannot promise both --min-recall and --min-precision.")
    if recipe.min_recall or recipe.min_precision:
        return kind.chosen_metric(recipe, "precision" if recipe.min_recall else "recall")
    # The F1 of a class that nearly every row has is high whatever the model.
    default = ("f1" if seeks_rarer else "macro_f1") if is_imbalanced else "accuracy"
    metric = kind.chosen_metric(recipe, "balanced_accuracy" if recipe.class_weight else default)
    if metric in ("precision", "recall"):
        other = "recall" if metric == "precision" else "precision"
        raise InputError(f"--metric {metric} alone rewards a useless model. Give --min-{other}.")
    return metric


def _ranking_scores(is_true: np.ndarray, margins: np.ndarray, weights: np.ndarray) -> Scores:
    order = np.argsort(-margins)
    starts = np.flatnonzero(np.diff(margins[order], prepend=np.inf))
    # The weight at each distinct margin, highest first: [weightings, margins].
    every = np.add.reduceat(weights := weights[:, order], starts, axis=1)
    true = np.add.reduceat(weights * is_true[order], starts, axis=1)
    found, false = true.cumsum(1), every - true
    return {
        "roc_auc": ratio((false * (found - true / 2)).sum(1), found[:, -1] * false.sum(1)),
        "average_precision": ratio((true * found / every.cumsum(1)).sum(1), found[:, -1]),
    }
