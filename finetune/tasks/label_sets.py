"""Any number of labels for each row."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import ClassVar, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

from topwork.finetune.core.errors import InputError, quoted
from topwork.finetune.core.recipe import Recipe
from topwork.finetune.data.examples import Examples, Roles
from topwork.finetune.data.schema.label_lists import SETS, FlagParser, LabelListParser
from topwork.finetune.tasks import thresholds
from topwork.finetune.tasks.base import Scores, Targets
from topwork.finetune.tasks.labelling import Labelling, as_classes, check_count, severity
from topwork.finetune.tasks.thresholds import Counts

MIN_CHANCE = 1e-3


@dataclass(frozen=True)
class LabelSets(Labelling):
    kind: ClassVar[str] = "multilabel"
    ACTIVATION = "sigmoid"
    METRICS: ClassVar[tuple[str, ...]] = ("macro_f1", "micro_f1", "exact_match")
    may_be_empty: bool = True
    least_logits: Sequence[float] | None = None

    @property
    def rule(self) -> dict[str, float]:
        chances = torch.tensor(self._least_logits).sigmoid().tolist()
        return {f"threshold:{name}": p for name, p in zip(self.names, chances, strict=True)}

    @property
    def stated_rule(self) -> dict[str, object]:
        return {"thresholds": list(self.rule.values()), "may_be_empty": self.may_be_empty}

    @classmethod
    def label_kind(cls, columns: Sequence[str]) -> str:
        return "flag" if columns[1:] else "label list"

    @classmethod
    def read(cls, examples: Examples, columns: Sequence[str], roles: Roles) -> pa.Array:
        if not columns[1:]:
            return roles.parser(roles.labels[0], LabelListParser).parse(examples.table[columns[0]])
        flags = [
            roles.parser(label, FlagParser).read(examples, name)
            for name, label in zip(columns, roles.labels, strict=True)
        ]
        names, rows = np.array(roles.labels, object), np.column_stack(flags)
        return pa.array([None if np.isnan(r).any() else list(names[r > 0]) for r in rows], SETS)

    @classmethod
    def strata(cls, labels: np.ndarray) -> np.ndarray:
        """By each row's rarest label."""
        counts = Counter(chain.from_iterable(labels))
        ranks = {name: rank for rank, (name, _) in enumerate(counts.most_common(), start=1)}
        return np.array([max(map(ranks.__getitem__, each), default=0) for each in labels])

    @classmethod
    def from_labels(cls, labels: np.ndarray, columns: Sequence[str], recipe: Recipe) -> Self:
        found = set(chain.from_iterable(labels))
        check_count(len(found), columns[0])
        if len(set(map(tuple, labels))) == 1:
            raise InputError(f"Every training row has the same {quoted(columns)}. Add other rows.")
        return cls(
            cls.chosen_metric(recipe, "macro_f1"),
            [name for name in columns if name in found] if columns[1:] else as_classes(found),
            may_be_empty=not all(map(len, labels)),
        )

    def encode(self, labels: np.ndarray) -> Tensor:
        """Each label that is no class gets a further column, which is never predicted."""
        numbers = {name: number for number, name in enumerate(self.names)}
        columns = [numbers.setdefault(name, len(numbers)) for each in labels for name in each]
        targets = np.zeros((len(labels), len(numbers)), bool)
        targets[np.repeat(np.arange(len(labels)), list(map(len, labels))), columns] = True
        return torch.from_numpy(targets)

    def mentioned(self, labels: np.ndarray) -> set[str]:
        return set(chain.from_iterable(labels))

    def headings(self, labels: np.ndarray) -> np.ndarray:
        return np.array([" + ".join(each) or "(none)" for each in labels], object)

    def as_vectors(self, targets: Tensor) -> Tensor:
        return targets[:, : self.width].float()

    def outputs_for(self, means: Tensor) -> Tensor:
        return means.logit(MIN_CHANCE)

    def loss(self, outputs: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        return _cross_entropy(outputs, self.as_vectors(targets))

    def curvature(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid() * (-outputs).sigmoid()

    def smoothed_loss(self, outputs: Tensor, targets: Targets) -> Callable[[float], float]:
        doubt = 2 / (len(outputs) * self.width + 2)
        softened = self.as_vectors(targets.values).double() * (1 - doubt) + doubt / 2
        return lambda t: targets.mean(_cross_entropy(outputs.double() / t, softened)).item()

    def with_rule(self, outputs: Tensor, targets: Targets) -> Self:
        """A threshold for each label where each counts the same, and else one for all."""
        logits, weights = self.logits(outputs).numpy(), targets.weights.double().numpy()
        is_true = targets.values[:, : self.width].numpy()
        objective = Counts.accuracy if self.metric == "exact_match" else Counts.f1
        shared = thresholds.best(
            logits.ravel(), is_true.ravel(), weights.repeat(self.width), objective
        )
        if self.metric != "macro_f1":
            return replace(self, least_logits=[shared] * self.width)
        labels = zip(logits.T, is_true.T, strict=True)
        return replace(
            self, least_logits=[thresholds.shrunk(*each, weights, shared) for each in labels]
        )

    def decide(self, outputs: Tensor) -> np.ndarray:
        margins = self.logits(outputs).numpy() - self._least_logits
        decisions = margins > 0
        if not self.may_be_empty:
            decisions[np.arange(len(margins)), margins.argmax(1)] = True
        return np.asarray(decisions)

    def decode(self, outputs: Tensor, *, probabilities: bool) -> dict[str, pa.Array]:
        chances, decisions = self.logits(outputs).sigmoid().numpy(), self.decide(outputs)
        offsets = np.cumulative_sum(decisions.sum(1), dtype=np.int32, include_initial=True)
        chosen = pa.array(self.names, pa.string()).take(decisions.nonzero()[1])
        columns = {
            "prediction": pa.ListArray.from_arrays(offsets, chosen),
            "confidence": pa.array(np.where(decisions, chances, 1 - chances).min(1)),
        }
        return columns | (self.chance_columns(chances) if probabilities else {})

    def metrics(self, targets: np.ndarray, decisions: np.ndarray, weights: np.ndarray) -> Scores:
        decisions = np.pad(decisions, [(0, 0), (0, targets.shape[1] - decisions.shape[1])])
        found, said, true = (weights @ each for each in (targets & decisions, decisions, targets))
        total = weights.sum(1)
        return {
            "macro_f1": Counts(found, said, true, total).f1().sum(1) / max(1, (true[0] > 0).sum()),
            "micro_f1": Counts(found.sum(1), said.sum(1), true.sum(1), total).f1(),
            "exact_match": weights @ (targets == decisions).all(1) / total,
        }

    def misses(self, outputs: Tensor, targets: Tensor) -> np.ndarray:
        """By the labels that are wrongly given. That a rare one is missed is no surprise."""
        true, said = targets[:, : self.width].numpy(), self.decide(outputs)
        against = np.where(said & ~true, self.logits(outputs).numpy(), -np.inf).max(1)
        return severity(against, (said != true).any(1))

    def extremes(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        known = targets[:, : self.width]
        return known, ~known & known.any(0)

    @property
    def _least_logits(self) -> np.ndarray:
        return np.array(self.least_logits or [0.0] * self.width)


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(1)
