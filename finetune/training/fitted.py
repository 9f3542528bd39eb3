"""What a method hands back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Self

from torch import Tensor

from topwork.finetune.core.trials import Epoch, HyperParams, Trial
from topwork.finetune.encoding.rows import RowPreprocessor
from topwork.finetune.models.network import Network
from topwork.finetune.tasks import ValidationScore
from topwork.finetune.training.schedule import Schedule


@dataclass
class Search:
    """The settings that were tried on validation rows."""

    trials: list[Trial] = field(default_factory=list)
    chosen: int = 0
    is_by_loss: bool = False
    """A loss that is smooth in the setting shows the way better than a few rows' score."""
    is_cut_short: bool = False

    @classmethod
    def pooled(cls, searches: Sequence[Self], metric: str) -> Self:
        """The mean of each fold's search. One that gave up early goes on as it ended."""
        pooled = cls(
            is_by_loss=searches[0].is_by_loss,
            is_cut_short=any(search.is_cut_short for search in searches),
        )
        longest = max(searches, key=lambda search: len(search.trials))
        for place, trial in enumerate(longest.trials):
            alike = [search.trials[: place + 1][-1] for search in searches]
            score, loss = fmean(t.score for t in alike), fmean(t.loss for t in alike)
            pooled.add(trial.choice, ValidationScore(score, loss, metric))
        return pooled

    @property
    def choice(self) -> HyperParams:
        return self.trials[self.chosen].choice

    def add(self, choice: HyperParams, result: ValidationScore) -> bool:
        """Record a trial, and choose it if it is the best so far. Return whether it is."""
        self.trials.append(Trial(choice, result.score, result.loss))
        best = self.trials[self.chosen]
        is_ahead = result.rank > ValidationScore(best.score, best.loss, result.metric).rank
        if result.loss < best.loss if self.is_by_loss else is_ahead:
            self.chosen = len(self.trials) - 1
        return self.chosen == len(self.trials) - 1


@dataclass(frozen=True)
class History:
    schedule: Schedule
    epochs: list[Epoch]
    best_epoch: float
    is_cut_short: bool = False


@dataclass(frozen=True)
class Fitted:
    preprocessor: RowPreprocessor
    network: Network
    outputs: Tensor
    """On the validation rows."""
    search: Search | None = None
    history: History | None = None
    needs_calibration: bool = True
    also_chosen: HyperParams = field(default_factory=dict)

    @property
    def choice(self) -> HyperParams:
        """All that was chosen on the validation rows."""
        epochs: HyperParams = {"epochs": self.history.best_epoch} if self.history else {}
        return (self.search.choice if self.search else {}) | epochs | self.also_chosen

    @property
    def is_cut_short(self) -> bool:
        """Whether the time limit ended its search or its training."""
        return any(part.is_cut_short for part in (self.search, self.history) if part)
