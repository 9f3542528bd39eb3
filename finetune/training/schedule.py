"""The learning-rate schedule, and early stopping."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from topwork.finetune.core.recipe import Recipe

WARM_UP_STEPS = 30
"""Adam's first steps move every weight by the whole rate, which can wreck a solved head."""
MIN_GAIN = 1 / 8
"""Training goes on while, at the pace of its last third, twice as much of it would take this
share off the validation loss."""
MAX_OVER_MIN_EPOCHS = 4
LAST_HALVED_EPOCH = 4


@dataclass(frozen=True)
class Schedule:
    """The rate never decays, so the length of training need not be known when it starts."""

    fewest_epochs: int
    most_epochs: int
    batch_size: int
    learning_rate: float

    @classmethod
    def planned(
        cls,
        recipe: Recipe,
        rows: int,
        *,
        batch_size: int,
        learning_rate: float,
        steps: int,
        epochs: tuple[int, int],
    ) -> Self:
        """Stop no sooner than about `steps` steps, within these epochs. The user's choices win."""
        batch_size = min(recipe.batch_size or batch_size, rows)
        batches = math.ceil(rows / batch_size)
        to_warm_up = math.ceil(WARM_UP_STEPS / batches)
        fewest = max(min(round(steps / batches), epochs[1]), epochs[0], to_warm_up)
        return cls(
            fewest_epochs=recipe.epochs or fewest,
            most_epochs=recipe.epochs or fewest * MAX_OVER_MIN_EPOCHS,
            batch_size=batch_size,
            learning_rate=recipe.learning_rate or learning_rate,
        )

    def evaluates_halfway(self, epoch: int) -> bool:
        """Where one more epoch would be a large part of the run, it may stop after half of one."""
        return (
            self.fewest_epochs < self.most_epochs
            and self.fewest_epochs <= epoch <= LAST_HALVED_EPOCH
        )

    def rate_at(self, step: int) -> float:
        return self.learning_rate * min(1, (step + 1) / WARM_UP_STEPS)

    def is_enough(self, losses: Mapping[float, float]) -> bool:
        """Whether to stop, given the validation loss at each number of epochs checked so far."""
        return self._gains_under(MIN_GAIN, losses)

    def has_stopped_gaining(self, losses: Mapping[float, float]) -> bool:
        return self._gains_under(MIN_GAIN / 8, losses)

    def _gains_under(self, gain: float, losses: Mapping[float, float]) -> bool:
        *earlier, now = losses
        if now < self.fewest_epochs or not earlier:
            return False
        then = min(earlier, key=lambda epochs: abs(epochs - now * 2 / 3))
        lowest_then = min(losses[epochs] for epochs in earlier if epochs <= then)
        return min(losses.values()) >= lowest_then * math.pow(1 - gain, math.log2(now / then))
