"""Probabilities from 0 to 1, learnt by cross-entropy."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from topwork.finetune.core.recipe import Recipe
from topwork.finetune.data.cells import matrix_of
from topwork.finetune.tasks.base import Scores, Targets, best_temperature
from topwork.finetune.tasks.regression import Regression, check_values

MIN_CHANCE = 1e-3


@dataclass(frozen=True)
class Probability(Regression):
    kind: ClassVar[str] = "probability"
    ACTIVATION = "sigmoid"
    METRICS: ClassVar[tuple[str, ...]] = ("log_loss", "brier", *Regression.METRICS)
    OPTIONS: ClassVar[tuple[str, ...]] = ()
    error: str = "cross-entropy"
    temperature: float = 1.0

    @classmethod
    def from_labels(cls, labels: np.ndarray, columns: Sequence[str], recipe: Recipe) -> Self:
        advice = "A probability is from 0 to 1: correct it, or use --task regression."
        check_values(matrix_of(labels), columns, 0, 1, advice)
        zeros, ones = [0.0] * len(columns), [1.0] * len(columns)
        return cls(
            cls.chosen_metric(recipe, "log_loss"), tuple(columns), zeros, ones, low=0, high=1
        )

    def values(self, outputs: Tensor) -> Tensor:
        return (outputs / self.temperature).sigmoid()

    def calibrated(self, outputs: Tensor, targets: Targets) -> Self:
        loss_of = partial(super().held_out_loss, targets=targets)
        return replace(
            self, temperature=best_temperature(lambda t: loss_of((outputs.double() / t).float()))
        )

    def held_out_loss(self, outputs: Tensor, targets: Targets) -> float:
        return super().held_out_loss(outputs / self.temperature, targets)

    def readout(self, outputs: Tensor) -> Tensor:
        return outputs / self.temperature

    def outputs_for(self, means: Tensor) -> Tensor:
        return means.logit(MIN_CHANCE)

    def loss(self, outputs: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        """Less the targets' own entropy, so that a perfect model has none."""
        crossed = functional.binary_cross_entropy_with_logits(outputs, targets, reduction="none")
        own = torch.special.entr(targets.clamp(0, 1)) + torch.special.entr(1 - targets.clamp(0, 1))
        losses: Tensor = (crossed - own).sum(1)
        return losses

    def curvature(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid() * (-outputs).sigmoid()

    def metrics_of_each(
        self, true: np.ndarray, decisions: np.ndarray, shares: np.ndarray
    ) -> Scores:
        said = decisions[:, 0].clip(1e-15, 1 - 1e-15)
        return {
            "log_loss": shares @ -(true * np.log(said) + (1 - true) * np.log1p(-said)),
            "brier": shares @ (said - true) ** 2,
            **super().metrics_of_each(true, decisions, shares),
        }
