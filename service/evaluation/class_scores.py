"""Precision, recall and F1 of each class, from labels and predictions as users see them."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

Label = str | list[str] | None


class ClassScore(NamedTuple):
    rows: int
    precision: float
    recall: float
    f1: float


def as_set(label: Label) -> set[str]:
    return {label} if isinstance(label, str) else set(() if label is None else label)


def class_scores(
    labels: Iterable[Label], predictions: Iterable[Label], weights: Iterable[float]
) -> dict[str, ClassScore]:
    """For each class that has rows."""
    rows = defaultdict[str, int](int)
    true, said, found = (defaultdict[str, float](float) for _ in range(3))
    for label, prediction, weight in zip(labels, predictions, weights, strict=True):
        for name in as_set(label):
            rows[name] += 1
            true[name] += weight
        for name in as_set(prediction):
            said[name] += weight
            found[name] += weight * (name in as_set(label))
    return {
        name: ClassScore(
            count,
            found[name] / (said[name] or 1),
            found[name] / true[name],
            2 * found[name] / (said[name] + true[name]),
        )
        for name, count in sorted(rows.items())
    }
