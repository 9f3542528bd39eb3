"""One class for each row."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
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
MAX_OUTPUTS_IN_FP64, OUTPUTS_IN_CACHE = 2**20, 2**17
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
        return self.blended(targets[:, None], targets.new_ones(len(targets), 1).float())

    def blended(self, targets: Tensor, weights: Tensor) -> Tensor:
        return weights.new_zeros(len(weights), self.width).scatter_add_(1, targets, weights)

    def constant_output(self, targets: Targets) -> Tensor:
        values, weights = targets.values[None], targets.weights[None].float()
        return self.outputs_for(self.blended(values, weights)[0] / weights.sum())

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

    def smoothed_loss(self, outputs: Tensor, targets: Targets) -> Callable[[float], float]:
        known = targets.values < self.width
        if not known.any():
            return lambda _: math.log(self.width)
        targets = self.class_weighted(targets.take(known))
        doubt = 2 / (len(targets.values) + 2)
        gaps = outputs[known] if outputs.numel() > MAX_OUTPUTS_IN_FP64 else outputs[known].double()
        gaps -= gaps.amax(1, keepdim=True)
        own = gaps.gather(1, targets.values[:, None])[:, 0]
        expected = ((1 - doubt) * own + doubt * gaps.mean(1)).double()
        blocks = gaps.split(OUTPUTS_IN_CACHE // self.width)

        def loss_at(temperature: float) -> float:
            # The floor keeps clear of subnormal numbers, which are slow.
            sums = [(each / temperature).clamp_(min=-80).exp_().sum(1) for each in blocks]
            return targets.mean(torch.cat(sums).double().log() - expected / temperature).item()

        return loss_at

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
        values, choices, rows = outputs.numpy(), self.choices(outputs), np.arange(len(outputs))
        true = targets.numpy()
        own = np.where(true < self.width, values[rows, true % self.width], values.min(1))
        gaps = values[rows, choices].astype(float) - own
        return severity(gaps / self.temperature, choices != true)

    def extremes(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        present, places = np.unique(targets, return_inverse=True)
        others = np.roll(present, 1) if len(present) > 1 else np.array([NO_CLASS])
        return targets, others[places]
