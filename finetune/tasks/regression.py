"""One or several quantities for each row, each with a prediction interval."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

from topwork.finetune.core.errors import InputError, counted, quoted, roughly
from topwork.finetune.core.recipe import Recipe, bounds_in
from topwork.finetune.data.cells import matrix_of
from topwork.finetune.data.examples import Examples, Roles
from topwork.finetune.data.schema.numbers import NumberParser
from topwork.finetune.tasks.base import Scores, Targets, Task, ratio

COVERAGE = 0.9
MIN_ROWS_FOR_A_SLOPE = 100
NARROWEST_SHARE = 0.8
"""No interval is narrower than this share of the mean one: errors grow more than they shrink."""
MAX_CHANGE_OVER_REACH = 0.15
"""A shortcut that changes values by this much adds about 6% to their squared error."""
HUBER_BEND = 0.5
SEVERE_REACHES = 3
SOFTPLUS_SHARPNESS = 8
"""In standard deviations, so that a bound bends only the values near it."""


@dataclass(frozen=True)
class Regression(Task):
    """Targets are standardised. Decisions are [rows, 3, quantities]: value, low and high."""

    kind: ClassVar[str] = "regression"
    ACTIVATION: ClassVar[Literal["softmax", "sigmoid"] | None] = None
    METRICS: ClassVar[tuple[str, ...]] = ("r2", "rmse", "mae", "pearson")
    OPTIONS: ClassVar[tuple[str, ...]] = ("loss", "bounds")
    centres: Sequence[float] = (0.0,)
    scales: Sequence[float] = (1.0,)
    error: str = "l2"
    low: float | None = None
    high: float | None = None
    never_negative: Sequence[bool] = (False,)
    half_widths: Sequence[Sequence[float]] = ((0.0,), (0.0,), (0.0,))
    """For each quantity: at its centre, for each further unit of the prediction, and at least."""

    @classmethod
    def label_kind(cls, columns: Sequence[str]) -> str:
        return "number"

    @classmethod
    def read(cls, examples: Examples, columns: Sequence[str], roles: Roles) -> pa.Array:
        quantities = []
        for name, label in zip(columns, roles.labels, strict=True):
            values, is_unreadable = roles.parser(label, NumberParser).read(examples, name)
            if len(rows := np.flatnonzero(is_unreadable)):
                raise InputError(
                    f"{examples.cite(name, rows[0])}, which is not a number. Correct or empty "
                    f"{counted(len(rows), 'such cell')}, or add --task classification."
                )
            quantities.append(values)
        table = np.column_stack(quantities)
        is_missing = pa.array(np.isnan(table).any(1))
        if len(columns) == 1:
            return pa.array(table[:, 0], from_pandas=True)
        return pa.FixedSizeListArray.from_arrays(table.ravel(), len(columns), mask=is_missing)

    @classmethod
    def strata(cls, labels: np.ndarray) -> np.ndarray:
        values = matrix_of(labels)[:, 0]
        shares = np.linspace(0, 1, min(10, len(values) // 10) + 1)[1:-1]
        return np.searchsorted(np.quantile(values, shares), values)

    @classmethod
    def from_labels(cls, labels: np.ndarray, columns: Sequence[str], recipe: Recipe) -> Self:
        values, error = matrix_of(labels), recipe.loss or "l2"
        low, high = bounds_in(recipe.bounds)
        check_values(values, columns, low, high, "Correct it, or widen --bounds.")
        centres, scales = values.mean(0), values.std(0)
        if error != "l2":  # The outliers that these losses are for would set the scale.
            centres = np.median(values, axis=0)
            deviations = 1.48 * np.median(np.abs(values - centres), axis=0)
            scales = np.where(deviations > 0, deviations, scales)
        return cls(
            cls.chosen_metric(recipe, "r2" if error == "l2" else "mae"),
            tuple(columns),
            centres.tolist(),
            scales.tolist(),
            error,
            low,
            high,
            (values.min(0) >= 0).tolist(),
        )

    def encode(self, labels: np.ndarray) -> Tensor:
        return torch.from_numpy(self._standardised(matrix_of(labels))).float()

    def headings(self, labels: np.ndarray) -> np.ndarray:
        values = matrix_of(labels)[:, 0]
        ends = np.quantile(values, np.linspace(0, 1, 5))
        shown = [roughly(end, np.ptp(ends)) for end in ends]
        names = [f"quarter {n}: {shown[n - 1]} to {shown[n]}" for n in range(1, 5)]
        return np.array(names, object)[np.searchsorted(ends[1:-1], values)]

    @property
    def squares_errors(self) -> bool:
        return self.error == "l2"

    @property
    def is_least_squares(self) -> bool:
        return self.error == "l2" and self.low is None and self.high is None

    def values(self, outputs: Tensor) -> Tensor:
        """What the outputs predict, standardised."""
        low, high = self._edges(outputs)
        if low is not None and high is not None:
            return low + (high - low) * (4 * outputs / (high - low)).sigmoid()
        if low is not None:
            return low + functional.softplus(outputs - low, SOFTPLUS_SHARPNESS)
        if high is not None:
            return high - functional.softplus(high - outputs, SOFTPLUS_SHARPNESS)
        return outputs

    def outputs_for(self, means: Tensor) -> Tensor:
        low, high = self._edges(means)
        if low is not None and high is not None:
            return ((means - low) / (high - low)).logit(1e-4) * (high - low) / 4
        if low is not None:
            return low + _inverse_softplus(means - low)
        return means if high is None else high - _inverse_softplus(high - means)

    def loss(self, outputs: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        values = self.values(outputs)
        if self.error == "huber":
            return functional.huber_loss(values, targets, "none", HUBER_BEND).sum(1)
        errors = values - targets
        return (errors.abs() if self.error == "l1" else errors.square() / 2).sum(1)

    def curvature(self, outputs: Tensor) -> Tensor:
        return torch.ones_like(outputs)

    def with_rule(self, outputs: Tensor, targets: Targets) -> Self:
        """Split conformal intervals, wider where the errors tend to be larger."""
        values = self.decide(outputs)[:, 0]
        errors = np.abs(values - targets.values.numpy())
        mean, spread = errors.mean(0) + 1e-12, values - values.mean(0)
        slope = ratio((spread * errors).mean(0), spread.var(0) - 1e-9)
        slope *= len(errors) >= MIN_ROWS_FOR_A_SLOPE
        shape = np.stack([mean - slope * values.mean(0), slope, NARROWEST_SHARE * mean])
        share = min(1, COVERAGE * (len(errors) + 1) / len(errors))
        ratios, weights = errors / _reach(shape, values), targets.weights.double().numpy()
        factor = np.quantile(ratios, share, axis=0, method="inverted_cdf", weights=weights)
        return replace(self, half_widths=(shape * factor).tolist())

    def decide(self, outputs: Tensor) -> np.ndarray:
        limits = [self._standardised(limit) for limit in self._limits]
        values = self.values(outputs.double()).numpy().clip(*limits)
        reach = _reach(np.array(self.half_widths), values)
        return np.stack([values, values - reach, values + reach], axis=1).clip(*limits)

    def decode(self, outputs: Tensor, *, probabilities: bool) -> dict[str, pa.Array]:
        decided = (self.decide(outputs) * self.scales + self.centres).clip(*self._limits)
        return {
            column + (f"_{name}" if self.width > 1 else ""): pa.array(decided[:, place, number])
            for number, name in enumerate(self.names)
            for place, column in enumerate(["prediction", "low", "high"])
        }

    def disagreement(self, exact: Tensor, rough: Tensor) -> str | None:
        ours, theirs = self.decide(exact), self.decide(rough)
        changes = np.sqrt(np.mean((ours[:, 0] - theirs[:, 0]) ** 2, axis=0))
        reaches = (ours[:, 2] - ours[:, 1]).mean(0) / 2
        if (share := ratio(changes, reaches).max()) > MAX_CHANGE_OVER_REACH:
            return (
                f"its values differ from fp32's by {share:.0%} of their intervals' reach, "
                f"over {MAX_CHANGE_OVER_REACH:.0%}"
            )
        return None

    @property
    def stated_rule(self) -> dict[str, object]:
        low, high = (np.broadcast_to(limit, self.width).tolist() for limit in self._limits)
        return {
            name: [each if np.isfinite(each) else None for each in limits]
            for name, limits in (("lowest", low), ("highest", high))
        }

    @property
    def has_linear_readout(self) -> bool:
        return self.ACTIVATION is not None or (self.low is None and self.high is None)

    def readout(self, outputs: Tensor) -> Tensor:
        return self.values(outputs) * outputs.new_tensor(self.scales) + outputs.new_tensor(
            self.centres
        )

    def predictions(self, decoded: pa.Table) -> np.ndarray:
        if self.width == 1:
            return np.array(decoded["prediction"].to_numpy())
        return np.column_stack([decoded[f"prediction_{name}"].to_numpy() for name in self.names])

    def misses(self, outputs: Tensor, targets: Tensor) -> np.ndarray:
        """By how many times its reach a value lies outside its interval."""
        values = self.decide(outputs)[:, 0]
        reaches = np.abs(values - targets.numpy()) / (
            _reach(np.array(self.half_widths), values) + 1e-9
        )
        return np.asarray((reaches.max(1) - 1).clip(min=0) / (SEVERE_REACHES - 1))

    def extremes(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """No error is the worst, so one that is rare on validation rows stands in."""
        reach = _reach(np.array(self.half_widths), targets)
        sides = np.where(np.arange(len(targets)) % 2, -1, 1)[:, None]
        best, worst = (
            np.stack([values, values - reach, values + reach], axis=1)
            for values in (targets, targets + sides * SEVERE_REACHES * reach)
        )
        return best, worst

    def metrics(self, targets: np.ndarray, decisions: np.ndarray, weights: np.ndarray) -> Scores:
        """Means over the quantities, and where there are several, each one's own."""
        shares = weights / weights.sum(1, keepdims=True)
        each = self.metrics_of_each(targets.astype(float), decisions, shares)
        own = {
            f"{metric}:{name}": scores[:, number]
            for number, name in enumerate(self.names)
            for metric, scores in each.items()
            if self.width > 1
        }
        return {metric: scores.mean(1) for metric, scores in each.items()} | own

    def metrics_of_each(
        self, true: np.ndarray, decisions: np.ndarray, shares: np.ndarray
    ) -> Scores:
        """[weightings, quantities]."""
        said, low, high = decisions.transpose(1, 0, 2)
        squared = shares @ (said - true) ** 2
        # Measuring from the first row makes the variance of a constant exactly zero.
        x, y = true - true[0], said - said[0]
        mean_x, mean_y = shares @ x, shares @ y
        variance, their_variance = shares @ x**2 - mean_x**2, shares @ y**2 - mean_y**2
        spreads = np.sqrt(np.abs(variance * their_variance))
        return {
            "r2": ratio(variance - squared, variance),
            "rmse": np.sqrt(squared) * self.scales,
            "mae": shares @ np.abs(said - true) * self.scales,
            "pearson": ratio(shares @ (x * y) - mean_x * mean_y, spreads),
            "coverage": shares @ ((low - 1e-6 <= true) & (true <= high + 1e-6)),
        }

    @property
    def _limits(self) -> tuple[np.ndarray, np.ndarray]:
        floors = np.where(self.never_negative, 0, -np.inf) if self.low is None else self.low
        return np.asarray(floors), np.asarray(np.inf if self.high is None else self.high)

    def _standardised(self, values: np.ndarray) -> np.ndarray:
        return np.asarray((values - np.array(self.centres)) / self.scales)

    def _edges(self, like: Tensor) -> list[Tensor | None]:
        return [
            None if edge is None else like.new_tensor(self._standardised(np.array(edge)))
            for edge in (self.low, self.high)
        ]


def check_values(
    values: np.ndarray, columns: Sequence[str], low: float | None, high: float | None, advice: str
) -> None:
    for name, column in zip(columns, values.T, strict=True):
        if column.min() == column.max():
            raise InputError(f"Every training row has the same {quoted([name])}. Add other rows.")
        if len(outside := column[column != column.clip(low, high)]):
            raise InputError(f'"{name}" holds {outside[0]:g}, which is out of range. {advice}')


def _reach(half_widths: np.ndarray, values: np.ndarray) -> np.ndarray:
    at_centre, slope, least = half_widths
    return np.asarray(np.maximum(at_centre + slope * values, least))


def _inverse_softplus(values: Tensor) -> Tensor:
    values = values.clamp(min=1e-4)
    return values + (-(-SOFTPLUS_SHARPNESS * values).expm1()).log() / SOFTPLUS_SHARPNESS
