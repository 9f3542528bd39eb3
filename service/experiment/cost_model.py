"""The seconds that each step of a run takes, reckoned in passes of a row through the backbones."""

from dataclasses import dataclass
from typing import Self

from topwork.finetune.features.dataset import Dataset
from topwork.service.registry import Method

MIN_EPOCHS = 0.25
"""Less fine-tuning than this is not worth starting."""


@dataclass(frozen=True)
class CostModel:
    seconds_a_row: float
    train: float
    validation: int
    test: int
    has_pairs: bool

    @classmethod
    def of(cls, dataset: Dataset, seconds_a_row: float, train_share: float = 1.0) -> Self:
        train, validation, test = map(len, dataset.split)
        return cls(seconds_a_row, train_share * train, validation, test, dataset.roles.has_pairs)

    def embedding(self) -> float:
        return self.seconds_a_row * (self.train + self.validation)

    def scoring(self) -> float:
        return self.seconds_a_row * self.test

    def epochs(self, method: Method, count: float) -> float:
        """With one evaluation on the validation rows."""
        evaluated = self.validation if method.epoch_cost else 0
        return self.seconds_a_row * (count * method.epoch_cost * self.train + evaluated)

    def reads_joined(self, method: Method) -> bool:
        """If so, it cannot use the embeddings of the frozen methods."""
        return self.has_pairs and method.family == "fine-tuned"
