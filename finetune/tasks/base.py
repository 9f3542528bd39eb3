"""What every kind of target provides."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from topwork.finetune.core import metrics
from topwork.finetune.core.errors import InputError, listed
from topwork.finetune.core.recipe import Recipe
from topwork.finetune.data.examples import Examples, LabelledExamples, Roles, Rows, Split

Scores = dict[str, np.ndarray]


class Targets(NamedTuple):
    """What some rows should be given, and how much each counts."""

    values: Tensor
    weights: Tensor

    def take(self, rows: Rows | Tensor) -> Targets:
        return Targets(self.values[rows], self.weights[rows])

    def mean(self, values: Tensor) -> Tensor:
        """Of one value, or one vector, for each row."""
        weights = self.weights.to(values)
        return weights @ values / weights.sum()


class ValidationScore(NamedTuple):
    """How good some outputs are on validation rows."""

    score: float
    loss: float
    metric: str

    @property
    def rank(self) -> tuple[float, float]:
        """Higher is better. The loss settles ties, which are common on few rows."""
        return metrics.sign(self.metric) * self.score, -self.loss


@dataclass(frozen=True)
class Task(ABC):
    """The user's `labels` are encoded as `targets`; a network's `outputs` become `decisions`."""

    kind: ClassVar[str]
    METRICS: ClassVar[tuple[str, ...]]
    """Those that can choose a model."""
    OPTIONS: ClassVar[tuple[str, ...]] = ()
    """The options that only some kinds take, and this one does."""
    ACTIVATION: ClassVar[Literal["softmax", "sigmoid"] | None]
    metric: str
    names: Sequence[str]
    """What each output stands for."""

    @property
    def width(self) -> int:
        return len(self.names)

    @property
    def classes(self) -> list[str]:
        return []

    @property
    def positive_class(self) -> str | None:
        return None

    @property
    def rule(self) -> dict[str, float]:
        """The decision rule's settings that users may want to know."""
        return {}

    # From the user's cells to targets.

    @classmethod
    def label_kind(cls, columns: Sequence[str]) -> str:
        """What each label column holds, which decides its parser."""
        return "category"

    @classmethod
    @abstractmethod
    def read(cls, examples: Examples, columns: Sequence[str], roles: Roles) -> pa.Array:
        """Each row's label, or null. `columns` are what these examples call `roles.labels`."""

    @classmethod
    @abstractmethod
    def strata(cls, labels: np.ndarray) -> np.ndarray:
        """Whole numbers that the split keeps in proportion."""

    @classmethod
    @abstractmethod
    def from_labels(cls, labels: np.ndarray, columns: Sequence[str], recipe: Recipe) -> Self:
        """The task that the training labels pose."""

    @classmethod
    def chosen_metric(cls, recipe: Recipe, default: str) -> str:
        metric = metrics.name_of(recipe.metric or default)
        if metric not in cls.METRICS:
            known = listed(cls.METRICS, len(cls.METRICS))
            raise InputError(f"--metric cannot be {recipe.metric} for this target. Use {known}.")
        return metric

    @abstractmethod
    def encode(self, labels: np.ndarray) -> Tensor: ...

    def targets_of(self, examples: LabelledExamples) -> Targets:
        weights = torch.tensor(examples.weights, dtype=torch.float32)
        return Targets(self.encode(examples.labels), weights)

    def canonical(self, labels: np.ndarray) -> np.ndarray:
        """As predictions would spell them."""
        return labels

    @abstractmethod
    def headings(self, labels: np.ndarray) -> np.ndarray:
        """For each row, a name that it shares with rows of like labels."""

    def unknown(self, labels: np.ndarray) -> list[str]:
        """The labels that can never be predicted."""
        return []

    def knows(self, labels: np.ndarray) -> np.ndarray:
        """Which rows have only labels that can be predicted."""
        if not self.unknown(labels):
            return np.ones(len(labels), bool)
        return np.array([not self.unknown(labels[row : row + 1]) for row in range(len(labels))])

    def review(self, labels: np.ndarray, split: Split) -> None:  # noqa: B027 - It is optional.
        """Give notice of what the split leaves untrained or unscored."""

    # Learning.

    @property
    def is_least_squares(self) -> bool:
        """Whether the loss is half the squared distance from the outputs to `as_vectors`."""
        return False

    @property
    def squares_errors(self) -> bool:
        return False

    def constant_output(self, targets: Targets) -> Tensor:
        """The best that can be said of a row without looking at it."""
        return self.outputs_for(targets.mean(self.as_vectors(targets.values)))

    def class_weighted(self, targets: Targets) -> Targets:
        """The weights that a loss should give these rows."""
        return targets

    def as_vectors(self, targets: Tensor) -> Tensor:
        """Targets in a form that can be averaged, [rows, width]."""
        return targets

    def blended(self, targets: Tensor, weights: Tensor) -> Tensor:
        """For each row of `weights`, [rows, count], the weighted sum of its targets' vectors."""
        sums = weights.new_zeros(len(weights), self.width)
        for weight, target in zip(weights.unbind(1), targets.unbind(1), strict=True):
            sums += weight[:, None] * self.as_vectors(target)
        return sums

    @abstractmethod
    def outputs_for(self, means: Tensor) -> Tensor:
        """The outputs that predict these averages of `as_vectors`."""

    def outputs_near(self, estimates: Tensor) -> Tensor:
        """The same for rough estimates: a few votes, or least squares, which can overshoot."""
        return self.outputs_for(estimates)

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        """The loss of each training row. Only one class to a row is smoothed."""

    @abstractmethod
    def curvature(self, outputs: Tensor) -> Tensor:
        """About the loss's second derivative in each output."""

    # From one model's outputs to decisions.

    def calibrated(self, outputs: Tensor, targets: Targets) -> Self:
        """This task with its probabilities fitted to validation outputs."""
        return self

    def with_rule(self, outputs: Tensor, targets: Targets) -> Self:
        """This task with its thresholds or intervals fitted to validation outputs."""
        return self

    def held_out_loss(self, outputs: Tensor, targets: Targets) -> float:
        return self.class_weighted(targets).mean(self.loss(outputs, targets.values)).item()

    def smooth_score(self, outputs: Tensor, targets: Targets) -> float:
        """Lower is better. It compares unlike methods, and does not move in steps."""
        return self.held_out_loss(outputs, targets)

    @abstractmethod
    def decide(self, outputs: Tensor) -> np.ndarray:
        """All that the metrics need to know of each row's outputs."""

    @abstractmethod
    def decode(self, outputs: Tensor, *, probabilities: bool) -> dict[str, pa.Array]:
        """The columns of a table of predictions."""

    def predictions(self, decoded: pa.Table) -> np.ndarray:
        return np.fromiter(decoded["prediction"].to_pylist(), object, len(decoded))

    @abstractmethod
    def disagreement(self, exact: Tensor, rough: Tensor) -> str | None:
        """How a shortcut's outputs differ from the exact ones, if it is by too much."""

    @property
    def stated_rule(self) -> dict[str, object]:
        """How an export's user gets from those to `predict`'s answer."""
        return {"positive": self.positive_class, "threshold": self.rule.get("threshold")}

    @property
    def has_linear_readout(self) -> bool:
        return True

    @abstractmethod
    def readout(self, outputs: Tensor) -> Tensor:
        """What an exported model gives. After `ACTIVATION`, it is probabilities or values."""

    # Scoring.

    @abstractmethod
    def metrics(self, targets: np.ndarray, decisions: np.ndarray, weights: np.ndarray) -> Scores:
        """Every metric, once for each of the weightings of the rows in [weightings, rows]."""

    @abstractmethod
    def misses(self, outputs: Tensor, targets: Tensor) -> np.ndarray:
        """How badly each row's decision is wrong: 0 if it is right, and from 1 up, flagrantly."""

    @abstractmethod
    def extremes(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The best and the worst decision for each target."""

    def scores(self, outputs: Tensor, targets: Targets) -> dict[str, float]:
        weights = targets.weights.double().numpy()[None]
        found = self.metrics(targets.values.numpy(), self.decide(outputs), weights)
        return {name: float(values[0]) for name, values in found.items()}

    def validation_score(self, outputs: Tensor, targets: Targets) -> ValidationScore:
        """As the model would score once finished, which compares fairly across models."""
        task = self.calibrated(outputs, targets).with_rule(outputs, targets)
        score = task.scores(outputs, targets)[self.metric]
        return ValidationScore(score, task.held_out_loss(outputs, targets), self.metric)


def best_temperature(loss_of: Callable[[float], float]) -> float:
    from scipy.optimize import minimize_scalar

    def loss_at(log_temperature: float) -> float:
        return loss_of(math.exp(log_temperature))

    return math.exp(minimize_scalar(loss_at, bounds=(-8, 5), options={"xatol": 1e-3}).x)


def ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """Zero where there is nothing to divide by."""
    return np.asarray(above / np.where(below > 0, below, np.inf))
