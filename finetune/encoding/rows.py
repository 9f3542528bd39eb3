"""Whole rows: their text, image and table columns, each encoded in its own way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
import pyarrow as pa
import torch
from scipy import sparse
from torch import Tensor

from topwork.finetune.encoding.bags import BagPreprocessor, Matrix, Sparse
from topwork.finetune.encoding.inputs import Batch, Inputs, Noise, Preprocessor, Settings
from topwork.finetune.encoding.pixels import GridPreprocessor, ImagePreprocessor
from topwork.finetune.encoding.tables import TablePreprocessor
from topwork.finetune.encoding.tokens import TextPreprocessor
from topwork.finetune.examples import Modality, Rows
from topwork.finetune.hardware import Hardware

PARTS: dict[str, type[Preprocessor]] = {
    part.kind: part
    for part in (
        BagPreprocessor,
        GridPreprocessor,
        ImagePreprocessor,
        TablePreprocessor,
        TextPreprocessor,
    )
}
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
class Apart(Parts):
    """A batch holds each modality's own, for its own encoder."""

    def __post_init__(self) -> None:
        self.sizes = np.sum([part.sizes - 1 for part in self.parts.values()], axis=0) + 1
        self.can_pad = all(part.can_pad for part in self.parts.values())

    @property
    def is_padded(self) -> bool:
        return any(part.is_padded for part in self.parts.values())

    def batch(self, rows: Rows, noise: Noise | None = None) -> dict[Modality, Batch]:
        return {modality: part.batch(rows, noise) for modality, part in self.parts.items()}


@dataclass
class Stacked(Parts):
    """A batch is one matrix, of the parts side by side."""

    scaling: Mapping[Modality, Sequence[float]]
    """What to take from each part's values, and what then to multiply them by."""

    def __post_init__(self) -> None:
        self.sizes = next(iter(self.parts.values())).sizes

    def batch(self, rows: Rows, noise: Noise | None = None) -> Matrix:
        batches = [part.batch(rows) for part in self.parts.values()]
        if len(batches) == 1:
            only: Matrix = batches[0]
            return only
        scaled = [
            (batch.cpu() - offset) * factor if isinstance(batch, Tensor) else batch.times(factor)
            for batch, (offset, factor) in zip(
                batches, map(self.scaling.__getitem__, self.parts), strict=True
            )
        ]
        if all(isinstance(batch, Tensor) for batch in scaled):
            return torch.cat(scaled, dim=1)
        return Sparse.of(sparse.hstack(list(map(as_scipy, scaled)), format="csr"))


@dataclass(frozen=True)
class RowPreprocessor(Preprocessor):
    kind: ClassVar[str] = "rows"
    parts: Mapping[Modality, Preprocessor]
    columns: Mapping[Modality, Sequence[str]]
    scaling: Mapping[Modality, Sequence[float]] | None = None
    """Given for a method that reads one matrix, and has no encoders."""

    def encode(self, table: pa.Table, hardware: Hardware) -> Inputs:
        parts = {
            modality: part.encode(table.select(self.columns[modality]), hardware)
            for modality, part in self.parts.items()
        }
        return Apart(parts) if self.scaling is None else Stacked(parts, self.scaling)

    def save(self, folder: Path) -> Settings:
        parts = {
            name: {"kind": part.kind, **part.save(folder)} for name, part in self.parts.items()
        }
        return {"parts": parts, "columns": self.columns, "scaling": self.scaling}

    @classmethod
    def load(cls, folder: Path, settings: Settings) -> Self:
        parts = {
            name: PARTS[part.pop("kind")].load(folder, part)
            for name, part in settings["parts"].items()
        }
        return cls(parts, settings["columns"], settings["scaling"])


def balanced(parts: Mapping[Modality, Inputs], train: Rows) -> dict[Modality, Sequence[float]]:
    """A scaling under which no part drowns another for having more features, or larger ones."""
    return {
        modality: (
            MID_GREY * (modality == "image"),
            SPREADS[modality] / max(spread_of(part, train), 0.03),
        )
        for modality, part in parts.items()
        if len(parts) > 1
    }


def spread_of(inputs: Inputs, rows: Rows) -> float:
    """How far a row typically lies from the mean one."""
    sample = as_scipy(inputs.batch(rows[:: len(rows) // ROWS_TO_SCALE_BY + 1])).astype(float)
    variance = sample.power(2).sum() / sample.shape[0] - (sample.mean(axis=0) ** 2).sum()
    return float(np.sqrt(variance)) if variance > 1e-9 else 0.0


def as_scipy(matrix: Matrix) -> sparse.csr_array:
    if isinstance(matrix, Tensor):
        return sparse.csr_array(matrix.cpu().numpy())
    parts = tuple(each.cpu().numpy() for each in (matrix.values, matrix.columns, matrix.offsets))
    return sparse.csr_array(parts, shape=matrix.shape)
