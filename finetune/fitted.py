"""What a method hands back."""

from dataclasses import dataclass, field

from torch import Tensor

from topwork.finetune.encoding.inputs import Preprocessor
from topwork.finetune.network import Network
from topwork.finetune.tasks import Judgement
from topwork.finetune.training.schedule import Schedule

Choice = dict[str, int | float | str]


@dataclass(frozen=True)
class Trial:
    choice: Choice
    score: float
    loss: float


@dataclass
class Search:
    """The settings that were tried on validation rows."""

    trials: list[Trial] = field(default_factory=list)
    chosen: int = 0

    @property
    def choice(self) -> Choice:
        return self.trials[self.chosen].choice

    def add(self, choice: Choice, judgement: Judgement) -> bool:
        """Record a trial, and choose it if it is the best so far. Return whether it is."""
        self.trials.append(Trial(choice, judgement.score, judgement.loss))
        best = self.trials[self.chosen]
        if judgement.rank > Judgement(best.score, best.loss, judgement.metric).rank:
            self.chosen = len(self.trials) - 1
        return self.chosen == len(self.trials) - 1


@dataclass(frozen=True)
class Epoch:
    number: float
    """The epochs done by this check, which may end in a half."""
    train_loss: float | None
    validation_loss: float
    validation_score: float
    seconds: float


@dataclass(frozen=True)
class History:
    schedule: Schedule
    epochs: list[Epoch]
    best_epoch: float


@dataclass(frozen=True)
class Fitted:
    preprocessor: Preprocessor
    network: Network
    outputs: Tensor
    """On the validation rows."""
    search: Search | None = None
    history: History | None = None
    needs_calibration: bool = True
