"""Whole rows: their text, image and table columns, each encoded in its own way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
import pyarrow as pa
from scipy import sparse

from topwork.finetune.core.budget import UNLIMITED, Budget
from topwork.finetune.data.examples import Modality, Rows
from topwork.finetune.encoding.bags import BagPreprocessor
from topwork.finetune.encoding.inputs import Augmentation, Batch, Inputs, Preprocessor, Settings
from topwork.finetune.encoding.pixels import GridPreprocessor, ImagePreprocessor
from topwork.finetune.encoding.tables import TablePreprocessor
from topwork.finetune.encoding.tokens import TextPreprocessor

PARTS = (BagPreprocessor, GridPreprocessor, ImagePreprocessor, TablePreprocessor, TextPreprocessor)
KINDS: dict[str, type[Preprocessor]] = {part.kind: part for part in PARTS}
SPREADS: dict[Modality, float] = {"text": 1.0, "image": 1.0, "table": 0.5}
"""How far each part of a stacked row typically lies from that part's mean."""
MID_GREY = 0.5
ROWS_TO_SCALE_BY = 2_000


@dataclass
class Parts(Inputs):
    parts: Mapping[Modality, Inputs]

    def truncated_rows(self) -> Rows:
        return self.parts["text"].truncated_rows() if "text" in self.parts else np.zeros(0, int)


@dataclass
class MultiModalInputs(Parts):
    """A batch holds each modality's own, for its own encoder."""

    def __post_init__(self) -> None:
        self.sizes = np.sum([part.sizes - 1 for part in self.parts.values()], axis=0) + 1
        self.can_pad = all(part.can_pad for part in self.parts.values())

    @property
    def is_padded(self) -> bool:
        return any(part.is_padded for part in self.parts.values())

    def batch(self, rows: Rows, augmentation: Augmentation | None = None) -> dict[Modality, Batch]:
        return {modality: part.batch(rows, augmentation) for modality, part in self.parts.items()}


@dataclass
class ConcatenatedInputs(Parts):
    """A batch is one matrix, of the parts side by side."""

    scaling: Mapping[Modality, Sequence[float]]
    """What to take from each part's values, and what then to multiply them by."""

    def __post_init__(self) -> None:
        self.sizes = next(iter(self.parts.values())).sizes

    def batch(self, rows: Rows, augmentation: Augmentation | None = None) -> Batch:
        batches = [part.batch(rows) for part in self.parts.values()]
        if len(batches) == 1:
            return batches[0]
        scaling = map(self.scaling.__getitem__, self.parts)
        scaled = [
            (batch if sparse.issparse(batch) else batch - offset) * factor
            for batch, (offset, factor) in zip(batches, scaling, strict=True)
        ]
        if any(map(sparse.issparse, scaled)):
            return sparse.hstack(list(map(sparse.csr_array, scaled)), format="csr")
        return np.hstack(scaled)


@dataclass(frozen=True)
class RowPreprocessor(Preprocessor):
    kind: ClassVar[str] = "rows"
    parts: Mapping[Modality, Preprocessor]
    columns: Mapping[Modality, Sequence[str]]
    scaling: Mapping[Modality, Sequence[float]] | None = None
    """Given for a method that reads one matrix, and has no encoders."""

    def encode(self, table: pa.Table, budget: Budget = UNLIMITED) -> Inputs:
        parts = {
            modality: part.encode(table.select(self.columns[modality]), budget)
            for modality, part in self.parts.items()
        }
        if self.scaling is None:
            return MultiModalInputs(parts)
        return ConcatenatedInputs(parts, self.scaling)

    def save(self, folder: Path) -> Settings:
        parts = {
            name: {"kind": part.kind, **part.save(folder)} for name, part in self.parts.items()
        }
        return {"parts": parts, "columns": self.columns, "scaling": self.scaling}

    @classmethod
    def load(cls, folder: Path, settings: Settings) -> Self:
        parts = {
            name: KINDS[part.pop("kind")].load(folder, part)
            for name, part in settings["parts"].items()
        }
        return cls(parts, settings["columns"], settings["scaling"])


def balanced(parts: Mapping[Modality, Inputs], train: Rows) -> dict[Modality, Sequence[float]]:
    """A scaling under which no part drowns another for having more features, or larger ones."""
    scaling: dict[Modality, Sequence[float]] = {}
    for modality, part in parts.items() if len(parts) > 1 else ():
        offset = MID_GREY if modality == "image" else 0.0
        scaling[modality] = offset, SPREADS[modality] / max(spread_of(part, train), 0.03)
    return scaling


def spread_of(inputs: Inputs, rows: Rows) -> float:
    """How far a row typically lies from the mean one."""
    some = rows[:: len(rows) // ROWS_TO_SCALE_BY + 1]
    sample = sparse.csr_array(inputs.batch(some)).astype(float)
    variance = sample.power(2).sum() / sample.shape[0] - (sample.mean(axis=0) ** 2).sum()
    return float(np.sqrt(variance)) if variance > 1e-9 else 0.0
