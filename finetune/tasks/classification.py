"""One class for each row."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from topwork.finetune.data.cells import is_number
from topwork.finetune.errors import InputError, counted, listed, quoted
from topwork.finetune.events import notice
from topwork.finetune.examples import Split, folded
from topwork.finetune.recipe import Recipe
from topwork.finetune.tasks.base import Task

METRICS = ("accuracy", "macro_f1")
MOST_CLASSES = 10_000
MOST_NUMBERED_CLASSES = 20
"""Beyond this many, numbers may as well be counts or prices as the names of classes."""
NO_CLASS = -1


@dataclass(frozen=True)
class Classification(Task):
    kind: ClassVar[str] = "classification"
    temperature: float = 1.0

    @classmethod
    def from_labels(cls, labels: np.ndarray, column: str, recipe: Recipe) -> Self:
        metric = (recipe.metric or METRICS[0]).lower().replace("-", "_")
        if metric not in METRICS:
            raise InputError(f"--metric cannot be {recipe.metric}. Use {' or '.join(METRICS)}.")
        counts = Counter(labels)
        classes = tuple(sorted(counts, key=_natural_order))
        _refuse_unlearnable(counts, column, insisted=recipe.task is not None)
        spellings = defaultdict(list)
        for name in classes:
            spellings[folded(name)].append(name)
        if alike := [
            " and ".join(f'"{n}"' for n in same) for same in spellings.values() if same[1:]
        ]:
            notice(
                f"Some labels differ only in case or spacing: {listed(alike)}. "
                "They are kept as separate classes; if they are one, spell them alike."
            )
        return cls(metric, classes)

    def encode(self, labels: np.ndarray) -> Tensor:
        """A label that is not a class is numbered after the classes, so it is never predicted."""
        numbers = {name: number for number, name in enumerate(self.classes)}
        return torch.tensor([numbers.setdefault(label, len(numbers)) for label in labels])

    def strata(self, labels: np.ndarray) -> np.ndarray:
        return self.encode(labels).numpy()

    def review(self, labels: np.ndarray, split: Split) -> None:
        for part, rows in ("validation", split.validation), ("test", split.test):
            if unknown := sorted(set(labels[rows]) - set(self.classes)):
                notice(f"Never trained on, so always wrong in {part}: {quoted(unknown)}.")
        validated, tested = set(labels[split.validation]), set(labels[split.test])
        if untested := [name for name in self.classes if name not in tested]:
            notice(f"Trained on but not scored, having no test rows: {quoted(untested)}.")
        if unheard := sorted(set(self.classes) & tested - validated):
            notice(f"Scored, but with no validation rows to choose by: {quoted(unheard)}.")

    def as_vectors(self, targets: Tensor) -> Tensor:
        return functional.one_hot(targets, self.width).float()

    def outputs_for(self, means: Tensor) -> Tensor:
        # A class that nobody voted for is unlikely, not impossible.
        return (means + 1e-4 / self.width).log()

    def loss(self, outputs: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        return functional.cross_entropy(
            outputs, targets, reduction="none", label_smoothing=smoothing
        )

    def calibrated(self, outputs: Tensor, targets: Tensor) -> Self:
        return replace(self, temperature=self._best_temperature(outputs, targets)[0])

    def held_out_loss(self, outputs: Tensor, targets: Tensor) -> float:
        return self._best_temperature(outputs, targets)[1]

    def _best_temperature(self, outputs: Tensor, targets: Tensor) -> tuple[float, float]:
        from scipy.optimize import minimize_scalar

        known = targets < self.width
        if not known.any():
            return 1.0, math.log(self.width)
        outputs, targets = outputs[known].double(), targets[known]
        # Platt's softened targets: a few rows that are all right do not justify certainty.
        doubt = 2 / (len(targets) + 2)

        def loss_at(log_temperature: float) -> float:
            return self.loss(outputs / math.exp(log_temperature), targets, doubt).mean().item()

        best = minimize_scalar(loss_at, bounds=(-8, 5), options={"xatol": 1e-3})
        return math.exp(best.x), float(best.fun)

    def decide(self, outputs: Tensor) -> np.ndarray:
        return outputs.argmax(1).numpy()

    def decode(self, outputs: Tensor, *, probabilities: bool) -> dict[str, np.ndarray]:
        chances = (outputs.double() / self.temperature).softmax(1).numpy()
        columns = {
            "prediction": np.array(self.classes, dtype=object)[self.decide(outputs)],
            "confidence": chances.max(1),
        }
        if probabilities:
            columns |= {f"p_{name}": chances[:, i] for i, name in enumerate(self.classes)}
        return columns

    def metrics(
        self, targets: np.ndarray, decisions: np.ndarray, weights: np.ndarray
    ) -> dict[str, np.ndarray]:
        def per_class(numbers: np.ndarray, row_weights: np.ndarray) -> np.ndarray:
            bins = max(targets.max(), decisions.max()) + 2
            counts = [np.bincount(numbers - NO_CLASS, each, bins) for each in row_weights]
            return np.stack(counts)[:, 1:]

        right = weights * (targets == decisions)
        occurrences = per_class(targets, weights) + per_class(decisions, weights)
        present = occurrences[0] > 0
        f1 = 2 * per_class(targets, right)[:, present] / occurrences[:, present]
        return {"accuracy": right.sum(1) / weights.sum(1), "macro_f1": f1.mean(1)}

    def mistakes(self, targets: np.ndarray) -> np.ndarray:
        present, places = np.unique(targets, return_inverse=True)
        return np.roll(present, 1)[places] if len(present) > 1 else np.full_like(targets, NO_CLASS)


def _natural_order(name: str) -> tuple[int, float, str]:
    return (0, float(name.replace(",", ".")), name) if is_number(name) else (1, 0, name)


def _refuse_unlearnable(counts: Counter[str], column: str, *, insisted: bool) -> None:
    if len(counts) == 1:
        raise InputError(
            f'Every training row has the same "{column}": {quoted(counts)}. '
            "Add rows of another class, or give --label another column."
        )
    if len(counts) > MOST_CLASSES:
        raise InputError(
            f'"{column}" has {len(counts):,} distinct values, over the limit of '
            f"{MOST_CLASSES:,} classes. Give --label a column of classes."
        )
    if insisted:
        return
    numbers = [name for name in counts if is_number(name)]
    are_codes = any(re.match(r"0\d", name) for name in numbers)
    if len(numbers) > max(MOST_NUMBERED_CLASSES, len(counts) / 2) and not are_codes:
        raise InputError(
            f'"{column}" holds {len(numbers):,} distinct numbers, which may be quantities, and '
            "only classes can be learnt. If they name classes, add --task classification."
        )
    if len(counts) > counts.total() / 2:
        raise InputError(
            f'"{column}" has {counted(len(counts), "distinct value")} in '
            f"{counted(counts.total(), 'row')}, too few rows for each to be a class. "
            "Add rows, give --label another column, or insist with --task classification."
        )
