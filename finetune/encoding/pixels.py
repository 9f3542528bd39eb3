"""Images as squares of pixels: whole for a backbone, or as a small flat grid for the baselines."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

from topwork.finetune import deadline
from topwork.finetune.data import images
from topwork.finetune.encoding.inputs import (
    Inputs,
    Noise,
    Preprocessor,
    Settings,
    UnreadableRows,
)
from topwork.finetune.events import tracked
from topwork.finetune.examples import Rows
from topwork.finetune.hardware import Hardware
from topwork.finetune.store import Store

IMAGES_PER_CALL = 512
PIXELS_PER_TOKEN = 16 * 16
SMALLEST_SHRINK = 0.85
SMALLEST_CROP_AREA = 0.5
LARGEST_GRID = 32


class Pixels(NamedTuple):
    values: Tensor  # [images, side, side, 3], uint8
    source: Tensor  # [images]: their rows.
    warp: Tensor | None  # [images, 2, 2]: for x and y, the size and centre of the part in view.

    def floats(self) -> Tensor:
        """[images, 3, side, side], from 0 to 1, warped on whichever device holds the batch."""
        pixels = self.values.permute(0, 3, 1, 2).float() / 255
        if self.warp is None:
            return pixels
        steps = (torch.arange(side := pixels.shape[-1], device=pixels.device) * 2 + 1) / side - 1
        x, y = (self.warp[:, axis, :1] * steps + self.warp[:, axis, 1:] for axis in (0, 1))
        grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=-1)
        return functional.grid_sample(pixels, grid, padding_mode="border", align_corners=False)


@dataclass
class Pictures(Inputs):
    pixels_of: Callable[[Rows], Tensor]
    sizes: np.ndarray

    def batch(self, rows: Rows, noise: Noise | None = None) -> Pixels:
        warp = _random_warps(len(rows), noise) if noise else None
        return Pixels(self.pixels_of(rows), torch.from_numpy(rows), warp)


@dataclass
class Grids(Inputs):
    pixels_of: Callable[[Rows], Tensor]
    sizes: np.ndarray

    def batch(self, rows: Rows, noise: Noise | None = None) -> Tensor:
        return self.pixels_of(rows).flatten(1).float().div_(255)


@dataclass(frozen=True)
class ImagePreprocessor(Preprocessor):
    kind: ClassVar[str] = "pixels"
    side: int

    def encode(self, table: pa.Table, hardware: Hardware) -> Inputs:
        size = max(1, self.side**2 // PIXELS_PER_TOKEN)
        return Pictures(self._decoded(table.column(0), hardware), np.full(len(table), size))

    def save(self, folder: Path) -> Settings:
        return {"side": self.side}

    @classmethod
    def load(cls, folder: Path, settings: Settings) -> Self:
        return cls(**settings)

    def _decoded(self, cells: pa.ChunkedArray, hardware: Hardware) -> Callable[[Rows], Tensor]:
        """Decode every image once, or on each use if there is no room to keep them."""
        store = Store.allocate((len(cells), self.side, self.side, 3), torch.uint8, hardware)
        if store is None:
            return partial(self._decode, cells)
        reasons: dict[int, str] = {}
        for start in tracked("decoding images", range(0, len(cells), IMAGES_PER_CALL)):
            deadline.check()
            rows = np.arange(start, min(start + IMAGES_PER_CALL, len(cells)))
            try:
                store[torch.from_numpy(rows)] = self._decode(cells, rows)
            except UnreadableRows as unreadable:
                reasons |= unreadable.reasons
        if reasons:
            raise UnreadableRows(reasons)
        return lambda rows: store[torch.from_numpy(rows)]

    def _decode(self, cells: pa.ChunkedArray, rows: Rows) -> Tensor:
        """A row that has other inputs may do without its image, and shows a white page."""
        page, some = np.full((self.side, self.side, 3), 255, np.uint8), cells.take(rows)
        found = images.map_files(partial(images.decode, side=self.side), some)
        decoded = [
            page if gap else each for each, gap in zip(found, images.are_absent(some), strict=True)
        ]
        results = zip(rows.tolist(), decoded, strict=True)
        if reasons := {row: str(why) for row, why in results if isinstance(why, str)}:
            raise UnreadableRows(reasons)
        return torch.from_numpy(np.stack(decoded))


@dataclass(frozen=True)
class GridPreprocessor(ImagePreprocessor):
    kind: ClassVar[str] = "grid"

    def encode(self, table: pa.Table, hardware: Hardware) -> Inputs:
        return Grids(self._decoded(table.column(0), hardware), np.ones(len(table), int))


def typical_side(table: pa.Table) -> int:
    """A length that nine in ten images' longer sides do not exceed."""
    present = np.flatnonzero(~images.are_absent(table.column(0)))
    sample = np.random.default_rng(0).permutation(present)[:200]
    sides = images.map_files(images.longest_side, table.column(0).take(sample))
    return int(np.percentile([side for side in sides if isinstance(side, int)] or [1], 90))


def _random_warps(count: int, noise: Noise) -> Tensor:
    """By default a picture only shrinks and moves within its frame, so that none of it is lost."""
    # Drawn row by row, so that a batch is the same whether it is made whole or in pieces.
    size, place, mirror = np.split(noise.rng.random((count, 5)), [2, 4], axis=1)
    if noise.augment:
        area = SMALLEST_CROP_AREA + (1 - SMALLEST_CROP_AREA) * size[:, 0]
        aspect = (4 / 3) ** (2 * size[:, 1] - 1)
        view = np.sqrt(np.stack([area * aspect, area / aspect], 1)).clip(max=1)
    else:
        view = 1 / (SMALLEST_SHRINK + (1 - SMALLEST_SHRINK) * size)
    shift = (2 * place - 1) * abs(1 - view)
    if noise.augment:
        view[:, :1] *= np.where(mirror < 0.5, -1, 1)
    return torch.from_numpy(np.stack([view, shift], axis=2)).float()
