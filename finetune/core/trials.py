"""What was tried on validation rows. A report reads these without importing PyTorch."""

from dataclasses import dataclass

HyperParams = dict[str, int | float | str]


@dataclass(frozen=True)
class Trial:
    choice: HyperParams
    score: float
    loss: float


@dataclass(frozen=True)
class Epoch:
    number: float
    """The epochs done by this evaluation, which need not be whole."""
    train_loss: float | None
    validation_loss: float
    validation_score: float
    seconds: float
