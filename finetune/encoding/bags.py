"""Texts for the baselines: one-hot tokens and token pairs, summed sparsely with TF-IDF weights."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa
from safetensors.numpy import load_file, save_file
from scipy import sparse

from topwork.finetune.core.budget import UNLIMITED, Budget
from topwork.finetune.data.examples import Rows
from topwork.finetune.encoding.inputs import (
    Augmentation,
    Inputs,
    Preprocessor,
    Settings,
    longer_than,
)
from topwork.finetune.encoding.packing import flattened
from topwork.finetune.encoding.tokenizers import Tokenizer, in_chunks, load_tokenizer

PAIR_WEIGHT = 0.4
"""Pairs are rarer than tokens, so at full weight they drown them. Chosen on validation rows."""
MAX_TERMS = 2**16
MAX_CHARACTERS = 100_000
TOKENS = 2**24
"""More than any vocabulary has, so that one number can name a token or a pair."""


@dataclass
class SparseInputs(Inputs):
    matrix: sparse.csr_array
    truncated: Rows = field(default_factory=lambda: np.zeros(0, int))

    def truncated_rows(self) -> Rows:
        return self.truncated

    def __post_init__(self) -> None:
        self.sizes = np.ones(self.matrix.shape[0], int)

    def batch(self, rows: Rows, augmentation: Augmentation | None = None) -> sparse.csr_array:
        return self.matrix[rows]


class TermCounts(NamedTuple):
    terms: np.ndarray
    """Sorted. A token is its id, and a pair is (first + 1) * TOKENS + second."""
    counts: sparse.csr_array  # [texts, terms]
    sides: int
    """With two columns, each row is two texts, one after the other."""


def count_terms(tokenizer: Tokenizer, table: pa.Table, budget: Budget = UNLIMITED) -> TermCounts:
    chunks = [_count_some(tokenizer, chunk) for chunk in in_chunks(table, budget)]
    terms = np.unique(np.concatenate([chunk.terms for chunk in chunks]))

    def widened(chunk: TermCounts) -> sparse.csr_array:
        counts, shape = chunk.counts, (chunk.counts.shape[0], len(terms))
        columns = np.searchsorted(terms, chunk.terms).astype(np.int32)[counts.indices]
        return sparse.csr_array((counts.data, columns, counts.indptr), shape)

    counts = sparse.vstack(list(map(widened, chunks)), format="csr")
    return TermCounts(terms, counts, chunks[0].sides)


def _count_some(tokenizer: Tokenizer, table: pa.Table) -> TermCounts:
    sides = 2 if table.num_columns == 2 else 1
    by_row = zip(*(column.to_pylist() for column in table.columns), strict=True)
    texts = [text for cells in by_row for text in (cells if sides == 2 else [" ".join(cells)])]
    # Byte-level tokenizers would tell "Card", " Card" and " card" apart.
    evened = [" " + " ".join(text[:MAX_CHARACTERS].lower().split()) for text in texts]
    ids, lengths = flattened(tokenizer.encode(evened))
    rows = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    adjacent = rows[1:] == rows[:-1]
    pairs = (ids[:-1][adjacent].astype(np.int64) + 1) * TOKENS + ids[1:][adjacent]
    terms, columns = np.unique(np.concatenate([ids, pairs]), return_inverse=True)
    places = np.concatenate([rows, rows[1:][adjacent]]), columns.astype(np.int32)
    ones = np.ones(len(columns), np.float32)
    counts = sparse.csr_array((ones, places), shape=(len(lengths), len(terms)))
    return TermCounts(terms, counts, sides)


@dataclass(frozen=True)
class BagPreprocessor(Preprocessor):
    kind: ClassVar[str] = "bags"
    FILE: ClassVar[str] = "terms.safetensors"
    tokenizer: Tokenizer
    terms: np.ndarray
    weights: np.ndarray

    @classmethod
    def fit(cls, tokenizer: Tokenizer, counted: TermCounts, rows: Rows) -> Self:
        texts = (rows[:, None] * counted.sides + np.arange(counted.sides)).ravel()
        texts_with = np.bincount(counted.counts[texts].indices, minlength=len(counted.terms))
        is_pair = counted.terms >= TOKENS
        kept = np.flatnonzero(texts_with > is_pair)  # A pair must occur in two texts.
        commonest = np.argsort(-texts_with[kept], kind="stable")[: MAX_TERMS // counted.sides]
        kept = np.sort(kept[commonest])
        rarity = np.log((1 + len(texts)) / (1 + texts_with[kept])) + 1
        weights = rarity * np.where(is_pair[kept], PAIR_WEIGHT, 1)
        return cls(tokenizer, counted.terms[kept], weights.astype(np.float32))

    def encode(self, table: pa.Table, budget: Budget = UNLIMITED) -> SparseInputs:
        bags = self.weigh(count_terms(self.tokenizer, table, budget))
        return SparseInputs(bags.matrix, np.flatnonzero(longer_than(MAX_CHARACTERS, table)))

    def weigh(self, counted: TermCounts) -> SparseInputs:
        """Each text has unit length, or is zero if none of its terms is known."""
        _, theirs, ours = np.intersect1d(
            counted.terms, self.terms, assume_unique=True, return_indices=True
        )
        known = counted.counts[:, theirs].tocoo()
        columns = ours[known.col]
        values = (1 + np.log(known.data)) * self.weights[columns]
        values /= np.sqrt(np.bincount(known.row, values**2))[known.row]
        shape = known.shape[0], len(self.terms)
        bags = sparse.csr_array((values, (known.row, columns)), shape=shape)
        return SparseInputs(bags if counted.sides == 1 else _paired(bags, counted.counts))

    def save(self, folder: Path) -> Settings:
        self.tokenizer.save(folder)
        save_file({"terms": self.terms, "weights": self.weights}, folder / self.FILE)
        return {}

    @classmethod
    def load(cls, folder: Path, settings: Settings) -> Self:
        return cls(load_tokenizer(folder), **load_file(folder / cls.FILE))


def _paired(bags: sparse.csr_array, counts: sparse.csr_array) -> sparse.csr_array:
    """Both sides' bags, and how far they overlap: by cosine, and as a share of each side."""
    first, second = bags[::2], bags[1::2]
    has = (counts > 0).astype(np.float32)
    shared = (has[::2] * has[1::2]).sum(axis=1)
    shares = [shared / has[side::2].sum(axis=1).clip(min=1) for side in (0, 1)]
    overlaps = sparse.csr_array(np.column_stack([(first * second).sum(axis=1), *shares]))
    return sparse.hstack([first / 2, second / 2, overlaps], format="csr", dtype=np.float32)
