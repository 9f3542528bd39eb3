"""Images as squares of pixels: whole for a backbone, or as a small flat grid for the baselines."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa

from topwork.finetune.core import array_cache
from topwork.finetune.core.budget import UNLIMITED, Budget
from topwork.finetune.core.events import tracked
from topwork.finetune.data import images
from topwork.finetune.data.examples import Rows
from topwork.finetune.encoding.inputs import (
    Array,
    Augmentation,
    Inputs,
    Preprocessor,
    Settings,
    UnreadableRows,
)

IMAGES_PER_CALL = 512
PIXELS_PER_TOKEN = 16 * 16
MIN_SHRINK = 0.85
MIN_CROP_AREA = 0.5
MAX_GRID_SIDE = 32


class Pixels(NamedTuple):
    values: Array  # [images, side, side, 3], uint8
    source: Array  # [images]: their rows.
    warp: Array | None  # [images, 2, 2]: for x and y, the size and centre of the part in view.


@dataclass
class ImageInputs(Inputs):
    pixels_of: Callable[[Rows], np.ndarray]
    sizes: np.ndarray

    def batch(self, rows: Rows, augmentation: Augmentation | None = None) -> Pixels:
        warp = _random_warps(len(rows), augmentation) if augmentation else None
        return Pixels(self.pixels_of(rows), rows, warp)


@dataclass
class FlatImageInputs(Inputs):
    pixels_of: Callable[[Rows], np.ndarray]
    sizes: np.ndarray

    def batch(self, rows: Rows, augmentation: Augmentation | None = None) -> np.ndarray:
        return self.pixels_of(rows).reshape(len(rows), -1) / np.float32(255)


@dataclass(frozen=True)
class ImagePreprocessor(Preprocessor):
    kind: ClassVar[str] = "pixels"
    side: int

    def encode(self, table: pa.Table, budget: Budget = UNLIMITED) -> Inputs:
        size = max(1, self.side**2 // PIXELS_PER_TOKEN)
        return ImageInputs(self._decoded(table.column(0), budget), np.full(len(table), size))

    def save(self, folder: Path) -> Settings:
        return {"side": self.side}

    @classmethod
    def load(cls, folder: Path, settings: Settings) -> Self:
        return cls(**settings)

    def _decoded(self, cells: pa.ChunkedArray, budget: Budget) -> Callable[[Rows], np.ndarray]:
        """Decode every image once, or on each use if there is no room to keep them."""
        opened = array_cache.allocate((len(cells), self.side, self.side, 3), np.uint8)
        if opened is None:
            return partial(self._decode, cells)
        reasons: dict[int, str] = {}
        for start in tracked("decoding images", range(0, len(cells), IMAGES_PER_CALL)):
            budget.check()
            rows = np.arange(start, min(start + IMAGES_PER_CALL, len(cells)))
            try:
                opened()[rows] = self._decode(cells, rows)
            except UnreadableRows as unreadable:
                reasons |= unreadable.reasons
        if reasons:
            raise UnreadableRows(reasons)
        return lambda rows: opened()[rows]

    def _decode(self, cells: pa.ChunkedArray, rows: Rows) -> np.ndarray:
        """A row that has other inputs may do without its image, and shows a white page."""
        page, some = np.full((self.side, self.side, 3), 255, np.uint8), cells.take(rows)
        found = images.map_files(partial(images.decode, side=self.side), some)
        decoded = [
            page if gap else each for each, gap in zip(found, images.are_absent(some), strict=True)
        ]
        results = zip(rows.tolist(), decoded, strict=True)
        if reasons := {row: str(why) for row, why in results if isinstance(why, str)}:
            raise UnreadableRows(reasons)
        return np.stack(decoded)


@dataclass(frozen=True)
class GridPreprocessor(ImagePreprocessor):
    kind: ClassVar[str] = "grid"

    def encode(self, table: pa.Table, budget: Budget = UNLIMITED) -> Inputs:
        return FlatImageInputs(self._decoded(table.column(0), budget), np.ones(len(table), int))


def typical_side(table: pa.Table) -> int:
    """A length that nine in ten images' longer sides do not exceed."""
    present = np.flatnonzero(~images.are_absent(table.column(0)))
    sample = np.random.default_rng(0).permutation(present)[:200]
    sides = images.map_files(images.longest_side, table.column(0).take(sample))
    return int(np.percentile([side for side in sides if isinstance(side, int)] or [1], 90))


def _random_warps(count: int, augmentation: Augmentation) -> np.ndarray:
    """By default a picture only shrinks and moves within its frame, so that none of it is lost."""
    # Drawn row by row, so that a batch is the same whether it is made whole or in chunks.
    size, place, mirror = np.split(augmentation.rng.random((count, 5)), [2, 4], axis=1)
    if augmentation.augment:
        area = MIN_CROP_AREA + (1 - MIN_CROP_AREA) * size[:, 0]
        aspect = (4 / 3) ** (2 * size[:, 1] - 1)
        view = np.sqrt(np.stack([area * aspect, area / aspect], 1)).clip(max=1)
    else:
        view = 1 / (MIN_SHRINK + (1 - MIN_SHRINK) * size)
    shift = (2 * place - 1) * abs(1 - view)
    if augmentation.augment:
        view[:, :1] *= np.where(mirror < 0.5, -1, 1)
    return np.stack([view, shift], axis=2).astype(np.float32)
