"""What every kind of target provides."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np
from torch import Tensor

from topwork.finetune.examples import Split


class Judgement(NamedTuple):
    """How good some outputs are on validation rows."""

    score: float
    loss: float

    @property
    def rank(self) -> tuple[float, float]:
        """Higher is better. The loss settles ties, which are common on few rows."""
        return self.score, -self.loss


@dataclass(frozen=True)
class Task(ABC):
    """The user's `labels` are encoded as `targets`; a network's `outputs` become `decisions`."""

    kind: ClassVar[str]
    metric: str
    classes: tuple[str, ...]

    @property
    def width(self) -> int:
        """The number of outputs."""
        return len(self.classes)

    @abstractmethod
    def encode(self, labels: np.ndarray) -> Tensor: ...

    @abstractmethod
    def strata(self, labels: np.ndarray) -> np.ndarray:
        """Whole numbers that the split keeps in proportion."""

    @abstractmethod
    def review(self, labels: np.ndarray, split: Split) -> None:
        """Give notice of what the split leaves untrained or unscored."""

    @abstractmethod
    def as_vectors(self, targets: Tensor) -> Tensor:
        """Targets in a form that can be averaged, [rows, width]."""

    @abstractmethod
    def outputs_for(self, means: Tensor) -> Tensor:
        """The outputs that predict these averages of `as_vectors`."""

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        """The loss of each training row."""

    @abstractmethod
    def calibrated(self, outputs: Tensor, targets: Tensor) -> Self:
        """This task with its decision rule fitted to one model's validation outputs."""

    @abstractmethod
    def held_out_loss(self, outputs: Tensor, targets: Tensor) -> float:
        """The mean loss after calibration, which compares fairly across models."""

    @abstractmethod
    def decide(self, outputs: Tensor) -> np.ndarray:
        """Decisions, in the same form as targets."""

    @abstractmethod
    def decode(self, outputs: Tensor, *, probabilities: bool) -> dict[str, np.ndarray]:
        """The columns of a table of predictions."""

    @abstractmethod
    def metrics(
        self, targets: np.ndarray, decisions: np.ndarray, weights: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Every metric, once for each of the weightings of the rows in [weightings, rows]."""

    @abstractmethod
    def mistakes(self, targets: np.ndarray) -> np.ndarray:
        """A wrong decision for each target. Intervals use it to doubt a perfect score."""

    def scores(self, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        evenly = np.ones((1, len(targets)))
        metrics = self.metrics(targets.numpy(), self.decide(outputs), evenly)
        return {name: float(values[0]) for name, values in metrics.items()}

    def judge(self, outputs: Tensor, targets: Tensor) -> Judgement:
        score = self.scores(outputs, targets)[self.metric]
        return Judgement(score, self.held_out_loss(outputs, targets))
