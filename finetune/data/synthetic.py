"""Rows that stand in for real ones, to trace a network with and to check an export on."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from topwork.finetune.data.examples import Modality
from topwork.finetune.data.images import IMAGE, cell_of

WORDS = ("the", "order", "was", "not", "what", "I", "paid", "for,", "Café", "42", "today?")
TEXT_LENGTHS = (3, 9, 1, 14, 30, 6, 700, 2)
PICTURE_SHAPES = ((60, 80), (300, 200), (96, 96), (33, 150))


def cells(
    modality: Modality, columns: Sequence[str], count: int, words: Sequence[str] = ()
) -> pa.Table:
    """Texts of all lengths from these words, or patchworks of colour of several shapes."""
    rng = np.random.default_rng(0)

    def text(row: int) -> str:
        return " ".join(rng.choice([*WORDS, *words], TEXT_LENGTHS[row % len(TEXT_LENGTHS)]))

    def picture(row: int) -> object:
        height, width = PICTURE_SHAPES[row % len(PICTURE_SHAPES)]
        patches = rng.integers(0, 256, (6, 6, 3), np.uint8)
        return cell_of(patches[np.arange(height) * 6 // height][:, np.arange(width) * 6 // width])

    make, kind = (text, pa.large_string()) if modality == "text" else (picture, IMAGE)
    return pa.table({name: pa.array(map(make, range(count)), kind) for name in columns})
