"""How long and how fast to train."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from topwork.finetune.recipe import Recipe

WARM_UP_SHARE = 0.1
FEWEST_WARM_UP_STEPS = 30
"""Adam's first steps move every weight by the whole rate, which can wreck a solved head."""


@dataclass(frozen=True)
class Schedule:
    epochs: int
    batch_size: int
    learning_rate: float
    patience: int | None
    """Stop after this many epochs with no new lowest validation loss."""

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
        """Enough epochs, within the range, to take about `steps` steps. The user's choices win."""
        batch_size = min(recipe.batch_size or batch_size, rows)
        fewest, most = epochs
        planned = min(max(round(steps / math.ceil(rows / batch_size)), fewest), most)
        return cls(
            epochs=recipe.epochs or planned,
            batch_size=batch_size,
            learning_rate=recipe.learning_rate or learning_rate,
            patience=None if recipe.epochs else max(3, planned // 3),
        )

    def rate_at(self, step: int, total: int) -> float:
        """A straight line up, and a straight line down to zero."""
        rising = (step + 1) / max(FEWEST_WARM_UP_STEPS, WARM_UP_SHARE * total)
        falling = (total - step) / ((1 - WARM_UP_SHARE) * total)
        return self.learning_rate * min(rising, falling, 1)

    def should_stop(self, validation_losses: Sequence[float]) -> bool:
        since_lowest = len(validation_losses) - 1 - validation_losses.index(min(validation_losses))
        return self.patience is not None and since_lowest >= self.patience
