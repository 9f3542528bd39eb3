"""One class for each row."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor
from torch.nn import functional

from topwork.finetune.core.errors import InputError, quoted
from topwork.finetune.core.recipe import Recipe
from topwork.finetune.data.cells import tidy_column
from topwork.finetune.data.examples import Examples, Roles
from topwork.finetune.tasks.base import Scores, Targets, ratio
from topwork.finetune.tasks.labelling import Labelling, as_classes, severity

NO_CLASS = -1
ROUGHNESS = 0.1
"""Estimates of a probability under about this say little. With it, one temperature calibrates."""


@dataclass(frozen=True)
class Classification(Labelling):
    kind: ClassVar[str] = "classification"
    METRICS: ClassVar[tuple[str, ...]] = ("accuracy", "macro_f1", "balanced_accuracy")
    OPTIONS: ClassVar[tuple[str, ...]] = ("class_weight",)
    ACTIVATION = "softmax"
    is_balanced: bool = False

    @classmethod
    def read(cls, examples: Examples, columns: Sequence[str], roles: Roles) -> pa.Array:
        labels = tidy_column(examples.table[columns[0]])
        return pc.if_else(pc.equal(labels, ""), None, labels)

    @classmethod
    def strata(cls, labels: np.ndarray) -> np.ndarray:
        numbers = {name: number for number, name in enumerate(sorted(set(labels)))}
        return np.array([numbers[label] for label in labels])

    @classmethod
    def from_labels(cls, labels: np.ndarray, columns: Sequence[str], recipe: Recipe) -> Self:
        counts = Counter(labels)
        if len(counts) == 1:
            raise InputError(
                f'Every training row has the same "{columns[0]}": {quoted(counts)}. '
                "Add rows of another class, or give --label another column."
            )
        default = "balanced_accuracy" if recipe.class_weight else "accuracy"
        metric = cls.chosen_metric(recipe, default)
        return cls(metric, as_classes(counts), is_balanced=bool(recipe.class_weight))

    def encode(self, labels: np.ndarray) -> Tensor:
        """A label that is not a class is numbered after the classes, so it is never predicted."""
        numbers = {name: number for number, name in enumerate(self.names)}
        return torch.tensor([numbers.setdefault(label, len(numbers)) for label in labels])

    def mentioned(self, labels: np.ndarray) -> set[str]:
        return set(self.canonical(labels))

    def headings(self, labels: np.ndarray) -> np.ndarray:
        return self.canonical(labels)

    def class_weighted(self, targets: Targets) -> Targets:
        values, weights = targets
        return (
            Targets(values, weights / values.bincount(weights)[values])
            if self.is_balanced
            else targets
        )

    def as_vectors(self, targets: Tensor) -> Tensor:
        return functional.one_hot(targets, self.width).float()

    def outputs_for(self, means: Tensor) -> Tensor:
        # A class that nobody voted for is unlikely, not impossible.
        return (means + 1e-4 / self.width).log()

    def outputs_near(self, estimates: Tensor) -> Tensor:
        return (estimates.clamp(min=0) + ROUGHNESS).log()

    def loss(self, outputs: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        return functional.cross_entropy(
            outputs, targets, reduction="none", label_smoothing=smoothing
        )

    def curvature(self, outputs: Tensor) -> Tensor:
        chances = outputs.softmax(1)
        return chances * (1 - chances) * self.width / (self.width - 1)

    def smoothed_loss(self, logits: Tensor, targets: Targets) -> float:
        known = targets.values < self.width
        if not known.any():
            return math.log(self.width)
        targets = self.class_weighted(targets.take(known))
        doubt = 2 / (len(targets.values) + 2)
        return targets.mean(self.loss(logits[known], targets.values, doubt)).item()

    def choices(self, outputs: Tensor) -> np.ndarray:
        """Each row's class."""
        return outputs.argmax(1).numpy()

    def decide(self, outputs: Tensor) -> np.ndarray:
        return self.choices(outputs)

    def decode(self, outputs: Tensor, *, probabilities: bool) -> dict[str, pa.Array]:
        chances, choices = self.logits(outputs).softmax(1).numpy(), self.choices(outputs)
        columns = {
            "prediction": pa.array(self.names, pa.string()).take(choices),
            "confidence": pa.array(chances[np.arange(len(choices)), choices]),
        }
        return columns | (self.chance_columns(chances) if probabilities else {})

    def metrics(self, targets: np.ndarray, decisions: np.ndarray, weights: np.ndarray) -> Scores:
        def per_class(numbers: np.ndarray, row_weights: np.ndarray) -> np.ndarray:
            bins = max(targets.max(), decisions.max()) + 2
            places = np.arange(len(row_weights))[:, None] * bins + numbers - NO_CLASS
            counts = np.bincount(places.ravel(), row_weights.ravel(), bins * len(row_weights))
            return counts.reshape(-1, bins)[:, 1:]

        found = per_class(targets, weights * (targets == decisions))
        true, said = per_class(targets, weights), per_class(decisions, weights)
        return {
            "accuracy": found.sum(1) / weights.sum(1),
            "macro_f1": ratio(2 * found, true + said)[:, true[0] > 0].mean(1),
            "balanced_accuracy": ratio(found, true)[:, true[0] > 0].mean(1),
        }

    def misses(self, outputs: Tensor, targets: Tensor) -> np.ndarray:
        logits, choices, rows = (
            self.logits(outputs).numpy(),
            self.choices(outputs),
            np.arange(len(outputs)),
        )
        true = targets.numpy()
        own = np.where(true < self.width, logits[rows, true % self.width], logits.min(1))
        return severity(logits[rows, choices] - own, choices != true)

    def extremes(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        present, places = np.unique(targets, return_inverse=True)
        others = np.roll(present, 1) if len(present) > 1 else np.array([NO_CLASS])
        return targets, others[places]
