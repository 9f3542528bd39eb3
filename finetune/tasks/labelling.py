"""What the targets that are made of named classes share."""

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
from torch import Tensor

from topwork.finetune.core.errors import InputError, listed, quoted
from topwork.finetune.core.events import notice
from topwork.finetune.data.examples import Split, folded
from topwork.finetune.tasks.base import Targets, Task, best_temperature

MAX_CLASSES = 10_000
SEVERE_ODDS = 8
MIN_AGREEMENT = 0.98


@dataclass(frozen=True)
class Labelling(Task):
    temperature: float = 1.0

    @property
    def classes(self) -> list[str]:
        return list(self.names)

    @abstractmethod
    def mentioned(self, labels: np.ndarray) -> set[str]:
        """The classes that occur in these labels."""

    @abstractmethod
    def smoothed_loss(self, outputs: Tensor, targets: Targets) -> Callable[[float], float]:
        """At any temperature, against Platt's softened targets.

        A few rows that are all right justify no certainty.
        """

    def unknown(self, labels: np.ndarray) -> list[str]:
        return sorted(self.mentioned(labels) - set(self.names))

    def review(self, labels: np.ndarray, split: Split) -> None:
        for part, rows in ("validation", split.validation), ("test", split.test):
            if unknown := self.unknown(labels[rows]):
                notice(f"Never trained on, so always wrong in {part}: {quoted(unknown)}.")
        validated, tested = (self.mentioned(labels[rows]) for rows in split[1:])
        if untested := [name for name in self.names if name not in tested]:
            notice(f"Trained on but not scored, having no test rows: {quoted(untested)}.")
        if unheard := sorted(set(self.names) & tested - validated):
            notice(f"Scored, but with no validation rows to choose by: {quoted(unheard)}.")

    def calibrated(self, outputs: Tensor, targets: Targets) -> Self:
        return replace(self, temperature=best_temperature(self.smoothed_loss(outputs, targets)))

    def logits(self, outputs: Tensor) -> Tensor:
        return outputs.double() / self.temperature

    def held_out_loss(self, outputs: Tensor, targets: Targets) -> float:
        return self.smoothed_loss(outputs, targets)(self.temperature)

    def smooth_score(self, outputs: Tensor, targets: Targets) -> float:
        """The Brier score. Log loss would be ruled by the few rows that a method is surest of."""
        is_known = (targets.values.view(len(outputs), -1) < self.width).all(1)
        logits, targets = self.logits(outputs[is_known]), targets.take(is_known)
        chances = logits.softmax(1) if self.ACTIVATION == "softmax" else logits.sigmoid()
        errors = (chances - self.as_vectors(targets.values)).square().sum(1)
        return self.class_weighted(targets).mean(errors).item() if len(errors) else 0.0

    def disagreement(self, exact: Tensor, rough: Tensor) -> str | None:
        ours, theirs = (
            self.decode(each, probabilities=False)["prediction"] for each in (exact, rough)
        )
        share = np.mean([a == b for a, b in zip(ours.to_pylist(), theirs.to_pylist(), strict=True)])
        if share < MIN_AGREEMENT:
            return f"{share:.1%} of its predictions agree with fp32's, under {MIN_AGREEMENT:.0%}"
        return None

    def readout(self, outputs: Tensor) -> Tensor:
        return outputs / self.temperature

    def chance_columns(self, chances: np.ndarray) -> dict[str, pa.Array]:
        columns = np.ascontiguousarray(chances.T)
        return {f"p_{name}": pa.array(columns[i]) for i, name in enumerate(self.names)}


def severity(log_odds: np.ndarray, is_wrong: np.ndarray) -> np.ndarray:
    """From the odds that a model gives against the label."""
    return np.where(is_wrong, np.maximum(log_odds / math.log(SEVERE_ODDS), 1e-3), 0)


def check_count(count: int, column: str) -> None:
    if count > MAX_CLASSES:
        raise InputError(
            f'"{column}" has {count:,} distinct values, over the limit of '
            f"{MAX_CLASSES:,} classes. Give --label a column of classes."
        )


def as_classes(labels: Iterable[str]) -> tuple[str, ...]:
    """In order, numbers first, with a notice of any that look like one another."""
    classes = tuple(sorted(labels, key=_natural_order))
    spellings = defaultdict(list)
    for name in classes:
        spellings[folded(name)].append(name)
    if alike := [" and ".join(f'"{n}"' for n in same) for same in spellings.values() if same[1:]]:
        notice(
            f"Some labels differ only in case or spacing: {listed(alike)}. "
            "They are kept as separate classes; if they are one, spell them alike."
        )
    return classes


def _natural_order(name: str) -> tuple[int, float, str]:
    try:
        number = float(name.replace(",", "."))
    except ValueError:
        number = math.nan
    return (0, number, name) if math.isfinite(number) else (1, 0, name)
