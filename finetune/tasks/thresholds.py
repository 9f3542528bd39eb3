"""Where to cut a score into yes and no."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from topwork.finetune.tasks.base import ratio

SURE = 1e9
"""Log odds past any that a model gives."""
CUTS_TRIED = 128
PRIOR_ROWS, MAX_SAID_OVER_TRUE = 1, 3
"""Chosen on the development rows of GoEmotions, with 600 and 4,000 training rows."""
SOFTNESS = 0.1
"""Of the scores' spread. A row this near a cut counts partly on both sides, so that the best cut
depends on many rows, and not on the luck of the few nearest."""


class Counts(NamedTuple):
    """Weights of rows, for each of several cuts or weightings."""

    found: np.ndarray
    """Rightly called positive."""
    said: np.ndarray
    true: np.ndarray
    total: np.ndarray

    def precision(self) -> np.ndarray:
        return ratio(self.found, self.said)

    def recall(self) -> np.ndarray:
        return ratio(self.found, self.true)

    def f1(self) -> np.ndarray:
        return ratio(2 * self.found, self.said + self.true)

    def accuracy(self) -> np.ndarray:
        return ratio(self.found + self.negatives().found, self.total)

    def macro_f1(self) -> np.ndarray:
        return np.asarray((self.f1() + self.negatives().f1()) / 2)

    def balanced_accuracy(self) -> np.ndarray:
        return np.asarray((self.recall() + self.negatives().recall()) / 2)

    def negatives(self) -> Counts:
        found, said, true, total = self
        return Counts(total - said - true + found, total - said, total - true, total)


Objective = Callable[[Counts], np.ndarray]


def best(
    scores: np.ndarray, is_true: np.ndarray, weights: np.ndarray, objective: Objective
) -> float:
    """Zero, which is even odds, if the rows are all of one kind."""
    if is_true.all() or not is_true.any():
        return 0.0
    softness = SOFTNESS * scores.std() + 1e-3
    cuts = np.linspace(scores.min() - 8 * softness, scores.max() + 8 * softness, CUTS_TRIED)
    said = expit((scores - cuts[:, None]) / softness)
    counts = Counts(said @ (weights * is_true), said @ weights, weights @ is_true, weights.sum())
    return float(cuts[objective(counts).argmax()])


def shrunk(scores: np.ndarray, is_true: np.ndarray, weights: np.ndarray, shared: float) -> float:
    """One label's best cut for F1, drawn towards the `shared` one as far as its rows are few.

    Where a model knows nothing of a label, F1 is highest if every row gets it. So no cut may give
    it to many more rows than have it.
    """
    count = int(is_true.sum())
    trust = count / (count + PRIOR_ROWS)
    cut = trust * best(scores, is_true, weights, Counts.f1) + (1 - trust) * shared
    most = MAX_SAID_OVER_TRUE * max(count, 1)
    return max(cut, float(np.sort(scores)[-1 - most]) + 1e-4) if most < len(scores) else cut


def best_that_keeps(
    scores: np.ndarray, is_true: np.ndarray, weights: np.ndarray, kept: Objective, floor: float
) -> float:
    """The cut that holds precision or recall to a floor and does best by the other.

    If none holds it, one that never says yes, so that this model ranks below any that can.
    """
    levels, level_of = np.unique(scores.round(5), return_inverse=True)
    found, said = (
        np.bincount(level_of, w)[::-1].cumsum()[::-1] for w in (weights * is_true, weights)
    )
    counts = Counts(found, said, found[:1], said[:1])
    holds = kept(counts) >= floor - 1e-9
    other = counts.precision() if kept is Counts.recall else counts.recall()
    objectives = np.where(holds, other + 1e-6 * kept(counts), -1)
    cuts = np.append(levels[0] - 1, (levels[:-1] + levels[1:]) / 2)
    return float(cuts[objectives.argmax()]) if holds.any() else SURE
