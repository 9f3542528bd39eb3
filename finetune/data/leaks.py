"""Columns that give the label away."""

import numpy as np
import pyarrow as pa

from topwork.finetune.data import numbers
from topwork.finetune.data.cells import tidy_column
from topwork.finetune.errors import quoted

SUSPICIOUS_SHARE = 0.75
"""Of the label's variance. One honest column seldom explains so much."""
BINS = 32
FEWEST_ROWS = 30


def restates(column: pa.ChunkedArray, label: pa.ChunkedArray) -> bool:
    """Whether the column is the label under other names, or in other units."""
    cells = zip(tidy_column(column).to_pylist(), tidy_column(label).to_pylist(), strict=True)
    pairs = [pair for pair in cells if all(pair)]
    distinct = set(pairs)
    if len(pairs) < len(label) / 4 or len(distinct) < 2:
        return False  # In a few rows, anything can agree by chance.
    is_one_to_one = all(len(distinct) == len(set(side)) for side in zip(*distinct, strict=True))
    if is_one_to_one and len(distinct) <= len(pairs) / 2:
        return True
    return all(cell == name for cell, name in distinct) or _in_step(column, label)


def _in_step(column: pa.ChunkedArray, label: pa.ChunkedArray) -> bool:
    """Whether one quantity only ever rises with the other, as a price does with its logarithm."""
    values = np.stack([numbers.parse(each).values for each in (column, label)])
    first, second = values[:, np.isfinite(values).all(0)]
    if min(len(np.unique(first)), len(np.unique(second))) < FEWEST_ROWS:
        return False
    return any((np.diff(side[np.lexsort((side, first))]) >= 0).all() for side in (second, -second))


def gives_away(column: pa.ChunkedArray, targets: np.ndarray) -> bool:
    """Whether the other rows with a like value predict each row's targets, [rows, width]."""
    if len(targets) < FEWEST_ROWS:
        return False
    bins = _bins(column)
    sums = np.zeros((bins.max() + 1, targets.shape[1]))
    np.add.at(sums, bins, centred := targets - targets.mean(0))
    guesses = (sums[bins] - centred) / (np.bincount(bins)[bins, None] - 1).clip(min=1)
    return bool(((centred - guesses) ** 2).sum() < (1 - SUSPICIOUS_SHARE) * (centred**2).sum())


def warning(names: list[str]) -> tuple[str, str]:
    """What was found, and what to do."""
    return (
        f"{quoted(names)} alone predicts the label suspiciously well.",
        "If it is only known once the label is, --ignore it, or the scores will not hold in use.",
    )


def _bins(column: pa.ChunkedArray) -> np.ndarray:
    if pa.types.is_large_string(column.type):
        return np.asarray(column.combine_chunks().dictionary_encode().indices, int)
    values = column.to_numpy().astype(float)  # A missing value sorts to a bin at one end.
    edges = np.unique(np.sort(values)[:: max(4, len(values) // BINS)])
    return np.searchsorted(edges, values) + np.searchsorted(edges, values, side="right")
