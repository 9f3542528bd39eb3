"""How long and how fast to train."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from topwork.finetune.recipe import Recipe

WARM_UP_STEPS = 30
"""Adam's first steps move every weight by the whole rate, which can wreck a solved head."""
LEAST_GAIN = 0.05
"""Training goes on while the last third of its checks took this share off the validation loss."""
MOST_OVER_FEWEST_EPOCHS = 4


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
        """At least `steps` steps, if that is within the range of epochs. The user's choices win."""
        batch_size = min(recipe.batch_size or batch_size, rows)
        fewest = min(max(round(steps / math.ceil(rows / batch_size)), epochs[0]), epochs[1])
        return cls(
            fewest_epochs=recipe.epochs or fewest,
            most_epochs=recipe.epochs or fewest * MOST_OVER_FEWEST_EPOCHS,
            batch_size=batch_size,
            learning_rate=recipe.learning_rate or learning_rate,
        )

    def checks_halfway(self, epoch: int) -> bool:
        """Where one more epoch would be a large part of the run, it may stop after half of one."""
        return self.fewest_epochs < self.most_epochs and self.fewest_epochs <= epoch <= 4

    def describe(self, epochs_done: float) -> str:
        if self.fewest_epochs == self.most_epochs:
            return f"epoch {epochs_done:g} of {self.most_epochs}"
        return f"epoch {epochs_done:g} of {self.fewest_epochs} to {self.most_epochs}"

    def rate_at(self, step: int) -> float:
        return self.learning_rate * min(1, (step + 1) / WARM_UP_STEPS)

    def is_enough(self, epochs_done: float, losses: Sequence[float]) -> bool:
        """Whether to stop, given the validation loss at each check since training began."""
        if epochs_done < self.fewest_epochs or len(losses) < 2:
            return False
        third = math.ceil(len(losses) / 3)
        return min(losses[-third:]) > (1 - LEAST_GAIN) * min(losses[:-third])
