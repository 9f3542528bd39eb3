"""What every encoding provides: a preprocessor, the encoded rows, and batches of them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topwork.finetune.core.budget import UNLIMITED, Budget
from topwork.finetune.data.examples import Rows

Batch = Any
"""An array, a sparse matrix, or a dict or named tuple of batches and plain settings."""
Array = Any
"""NumPy's in a batch as it is made, and a tensor once that is on its device."""
Settings = dict[str, Any]
"""What a part of a model keeps in model.json."""


class Augmentation(NamedTuple):
    """Asks for a training batch, varied a little so that it is harder to memorise."""

    rng: np.random.Generator
    augment: bool


class UnreadableRows(Exception):
    def __init__(self, reasons: dict[int, str]) -> None:
        self.reasons = reasons


class Inputs(ABC):
    """Encoded rows."""

    sizes: np.ndarray
    """What each row costs to compute, in tokens or their like."""
    can_pad: bool = True
    """Whether rows can share a batch and still give what they give alone."""

    @property
    def is_padded(self) -> bool:
        """Whether every row of a training batch costs as much as its longest."""
        return False

    @property
    def slots(self) -> int:
        """The number of places that a batch's `source` can point to."""
        return len(self.sizes)

    def truncated_rows(self) -> Rows:
        """Those with a text that is longer than is read."""
        return np.zeros(0, int)

    @abstractmethod
    def batch(self, rows: Rows, augmentation: Augmentation | None = None) -> Batch: ...


class Preprocessor(ABC):
    """Rows to arrays: the same object in training and in prediction."""

    kind: ClassVar[str]

    @abstractmethod
    def encode(self, table: pa.Table, budget: Budget = UNLIMITED) -> Inputs:
        """Encode the input columns, or raise UnreadableRows."""

    @abstractmethod
    def save(self, folder: Path) -> Settings: ...

    @classmethod
    @abstractmethod
    def load(cls, folder: Path, settings: Settings) -> Self: ...


@dataclass
class DenseInputs(Inputs):
    """One dense vector for each row."""

    values: np.ndarray

    def __post_init__(self) -> None:
        self.sizes = np.ones(len(self.values), int)

    def batch(self, rows: Rows, augmentation: Augmentation | None = None) -> np.ndarray:
        return np.asarray(self.values[rows])


def longer_than(characters: int, texts: pa.Table) -> np.ndarray:
    lengths = [pc.utf8_length(column).to_numpy() for column in texts.columns]
    return np.asarray(np.max(lengths, axis=0) > characters)


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Where each run starts when runs of these lengths lie end to end, and where the last ends."""
    return np.concatenate([[0], np.cumsum(lengths)])


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges start, ..., start + length - 1, end to end."""
    return np.repeat(starts - offsets_of(lengths)[:-1], lengths) + np.arange(lengths.sum())
