"""Columns that give the label away."""

import re
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from topwork.finetune.core.errors import quoted
from topwork.finetune.core.recipe import Kind
from topwork.finetune.data.cells import tidy_column
from topwork.finetune.data.schema import numbers
from topwork.finetune.data.schema.kinds import UNSPACED

SUSPICIOUS_SHARE, SUSPICIOUS_SHARE_FOR_WORDS = 0.75, 0.9
"""Of the label's variance. One honest column seldom explains so much."""

MIN_DISTINCT_VALUES = 30
NEIGHBOURS = (1, 4, 16, 64)
CUES_AN_OUTPUT, MIN_CUE_SHARE, CHARACTERS_READ = (1, 3), 0.2, 1_000
MIN_ROWS_WITHOUT_A_TEST, PERMUTATIONS, SIGNIFICANCE = 60, 300, 0.01
NUMBER_IN_A_TEXT = r"\d(?:[\d.,]*\d)?"

type Explainer = Callable[[np.ndarray], float]
"""From centred targets, [rows, width], the share of their variance that a column explains."""


class Label:
    """A label column, read once to be compared with each of the others."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        self._cells, self._values = tidy_column(column), numbers.parse(column).values
        self._codes = _codes(self._cells)
        self._is_quantity = _is_varied(self._values[np.isfinite(self._values)])

    def is_restated_by(self, column: pa.ChunkedArray) -> bool:
        """Whether the column is the label under other names, or in other units."""
        codes = _codes(cells := tidy_column(column))
        rows = np.flatnonzero((codes > 0) & (self._codes > 0))
        ours, theirs = self._codes[rows], codes[rows]
        pairs = len(np.unique(ours * (len(codes) + 1) + theirs))
        if len(rows) < len(codes) / 4 or pairs < 2:
            return False  # In a few rows, anything can agree by chance.
        if pairs == len(np.unique(ours)) == len(np.unique(theirs)):
            is_a_copy = cells.take(rows).equals(self._cells.take(rows))
            if is_a_copy or pairs <= len(rows) / 2:
                return True
        return self._is_quantity and _in_step(numbers.parse(column).values, self._values)


def _codes(cells: pa.Array) -> np.ndarray:
    """A number for each distinct cell, which is 0 for an empty one."""
    codes = cells.dictionary_encode().indices.to_numpy().astype(np.int64) + 1
    return np.where(pc.binary_length(cells).to_numpy() > 0, codes, 0)


def _is_varied(values: np.ndarray) -> bool:
    return len(np.unique(values)) >= MIN_DISTINCT_VALUES


def _in_step(*quantities: np.ndarray) -> bool:
    """Whether one quantity only ever rises with the other, as a price does with its logarithm."""
    values = np.stack(quantities)
    first, second = values[:, np.isfinite(values).all(0)]
    if not (_is_varied(first) and _is_varied(second)):
        return False
    return any((np.diff(side[np.lexsort((side, first))]) >= 0).all() for side in (second, -second))


def gives_away(column: pa.ChunkedArray, kind: Kind, targets: np.ndarray) -> bool:
    """Whether it predicts the targets, [rows, width], too well. The rows must be shuffled."""
    centred = targets - targets.mean(0)
    if not centred.any():
        return False
    for explained, suspicious in _explainers(column, kind):
        if (share := explained(centred)) > suspicious and not _is_luck(explained, centred, share):
            return True
    return False


def warning(names: list[str]) -> tuple[str, str]:
    """What was found, and what to do."""
    return (
        f"{quoted(names)} alone predicts the label suspiciously well.",
        "If it is only known once the label is, --ignore it, or the scores will not hold in use.",
    )


def _explainers(column: pa.ChunkedArray, kind: Kind) -> Iterator[tuple[Explainer, float]]:
    """A text is meant to bear on the label, so only a handful of its words and numbers count."""
    if kind == "text":
        texts = list(map(_ends_of, column.to_pylist()))
        words = _words(texts)
        for count in CUES_AN_OUTPUT:
            yield partial(_by_cues, words, count), SUSPICIOUS_SHARE_FOR_WORDS
        found = [re.findall(NUMBER_IN_A_TEXT, text) or [""] for text in texts]
        for place in 0, -1:
            values = numbers.parse(pa.chunked_array([[each[place] for each in found]])).values
            if np.isfinite(values).mean() > SUSPICIOUS_SHARE:
                yield partial(_by_neighbours, values), SUSPICIOUS_SHARE_FOR_WORDS
        return
    codes = column.combine_chunks().dictionary_encode(null_encoding="encode").indices.to_numpy()
    yield partial(_by_value, codes), SUSPICIOUS_SHARE
    if kind != "category":
        yield partial(_by_neighbours, column.to_numpy().astype(float)), SUSPICIOUS_SHARE


def _ends_of(text: str) -> str:
    is_long = len(text) > 2 * CHARACTERS_READ
    return f"{text[:CHARACTERS_READ]} {text[-CHARACTERS_READ:]}" if is_long else text


def _by_value(codes: np.ndarray, centred: np.ndarray) -> float:
    """Guess each row from the others with the same code."""
    sums = sparse.csr_array((np.ones(len(codes)), (codes, np.arange(len(codes))))) @ centred
    guesses = (sums[codes] - centred) / (np.bincount(codes)[codes, None] - 1).clip(min=1)
    return _r2(centred, guesses)


def _by_neighbours(values: np.ndarray, centred: np.ndarray) -> float:
    """Guess each row from the one with the nearest value, or from several on either side."""
    order, places = np.argsort(values), np.arange(len(values))
    ordered, gaps = centred[order], np.nan_to_num(np.diff(values[order]), nan=0)
    is_next_nearer = np.concatenate([gaps, [np.inf]]) < np.concatenate([[np.inf], gaps])
    shares = [_r2(ordered, ordered[np.where(is_next_nearer, places + 1, places - 1)])]
    sums = np.cumulative_sum(ordered, axis=0, include_initial=True)
    for reach in NEIGHBOURS:
        starts, ends = np.maximum(places - reach, 0), np.minimum(places + reach + 1, len(order))
        others = sums.take(ends, axis=0) - sums.take(starts, axis=0) - ordered
        guesses = others / (ends - starts - 1)[:, None]
        shares.append(_r2(ordered, guesses))
    return max(shares)


def _by_cues(words: sparse.csc_array, count: int, centred: np.ndarray) -> float:
    """Guess each row from which it has of the few words that say most about each output."""
    counts = words.sum(axis=0)[:, None]
    spreads = counts * (1 - counts / len(centred)) * (centred**2).sum(0)
    shares = (words.T @ centred).clip(min=0) ** 2 / (spreads + 1e-9)
    best = np.argsort(-shares, axis=0)[:count]
    cues = np.unique(best[np.take_along_axis(shares, best, axis=0) > MIN_CUE_SHARE])
    patterns = words[:, cues] @ np.random.default_rng(0).integers(2**40, size=len(cues))
    return _by_value(np.unique_inverse(patterns).inverse_indices, centred)


def _words(texts: list[str]) -> sparse.csc_array:
    """[rows, words], for those in two rows or more. Being empty, or not, counts as a word."""
    numbered: dict[str, int] = {}
    spaced = (UNSPACED.sub(r" \g<0> ", text.casefold()) for text in texts)
    rows = [{*re.findall(r"\w+", text), " " if text else ""} for text in spaced]
    columns = [numbered.setdefault(word, len(numbered)) for row in rows for word in sorted(row)]
    places = np.repeat(np.arange(len(rows)), list(map(len, rows))), columns
    words = sparse.csc_array((np.ones(len(columns), np.int64), places))
    return words[:, np.flatnonzero(words.sum(axis=0) > 1)]


def _is_luck(explained: Explainer, centred: np.ndarray, share: float) -> bool:
    """A permutation test. Many rows need none."""
    rng, count = np.random.default_rng(0), PERMUTATIONS * (len(centred) < MIN_ROWS_WITHOUT_A_TEST)
    as_good = sum(explained(rng.permutation(centred)) >= share - 1e-9 for _ in range(count))
    return as_good > SIGNIFICANCE * PERMUTATIONS


def _r2(centred: np.ndarray, guesses: np.ndarray) -> float:
    errors = centred - guesses
    return float(1 - np.vdot(errors, errors) / np.vdot(centred, centred))
