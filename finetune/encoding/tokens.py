"""Texts as token ids, and batches of them that waste almost nothing on padding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from topwork.finetune.encoding.inputs import (
    Inputs,
    Noise,
    Preprocessor,
    Settings,
    UnreadableRows,
    offsets_of,
    spans,
)
from topwork.finetune.encoding.tokenizers import BackboneTokenizer
from topwork.finetune.examples import Rows
from topwork.finetune.hardware import Hardware

TOKEN_DROPOUT = 0.1
"""Dropping input tokens regularises like dropout layers, and saves time instead of costing it."""
MOST_CHARACTERS_PER_TOKEN = 24
TEXTS_PER_CALL = 2_048
"""Bounds the memory that a tokenizer's intermediate objects take."""


class Lines(NamedTuple):
    """Texts laid out on lines of equal length. Packed lines hold several texts end to end."""

    ids: Tensor  # [lines, length]
    row: Tensor  # [lines, length]: the text in each place; padding is numbered after the last.
    position: Tensor  # [lines, length]: how far into its text each token is.
    source: Tensor  # [lines, length]: where in Tokens.ids each token came from.
    lengths: Tensor  # [texts]
    is_packed: bool


@dataclass
class Tokens(Inputs):
    ids: np.ndarray
    """All texts end to end, and then one more id that stands for padding."""
    sizes: np.ndarray
    truncated: np.ndarray
    can_pad: bool = True
    can_pack: bool = False

    def __post_init__(self) -> None:
        self._starts = offsets_of(self.sizes)

    @classmethod
    def of(cls, texts: Sequence[Sequence[int]]) -> Self:
        ids, sizes = flattened(texts)
        return cls(np.append(ids, 0), sizes, np.zeros(len(sizes), bool))

    @property
    def is_padded(self) -> bool:
        return not self.can_pack

    @property
    def slots(self) -> int:
        return len(self.ids)

    def batch(self, rows: Rows, noise: Noise | None = None) -> Lines:
        lengths = self.sizes[rows]
        source = spans(self._starts[rows], lengths)
        if noise:
            source, lengths = _drop_some(source, lengths, noise.rng)
        return self.lay_out(source, lengths, pack=self.can_pack and noise is not None)

    def lay_out(self, source: np.ndarray, lengths: np.ndarray, *, pack: bool) -> Lines:
        length = int(lengths.max())
        starts = _pack(lengths, length) if pack else np.arange(len(lengths)) * length
        count = int(starts.max()) // length + 1
        places = spans(starts, lengths)

        def grid(values: np.ndarray, padding: int) -> Tensor:
            flat = np.full(count * length, padding, np.int64)
            flat[places] = values
            return torch.from_numpy(flat.reshape(count, length))

        return Lines(
            ids=grid(self.ids[source], self.ids[-1]),
            row=grid(np.repeat(np.arange(len(lengths)), lengths), len(lengths)),
            position=grid(spans(np.zeros_like(lengths), lengths), 0),
            source=grid(source, self.slots - 1),
            lengths=torch.from_numpy(lengths),
            is_packed=pack,
        )


@dataclass(frozen=True)
class TextPreprocessor(Preprocessor):
    kind: ClassVar[str] = "tokens"
    tokenizer: BackboneTokenizer
    max_tokens: int
    prefix: str
    can_pad: bool

    def encode(self, table: pa.Table, hardware: Hardware) -> Tokens:
        before, after = self.tokenizer.markers()
        room = self.max_tokens - len(before) - len(after)

        def encode_some(texts: Sequence[str]) -> list[list[int]]:
            cut = [self.prefix + text[: room * MOST_CHARACTERS_PER_TOKEN] for text in texts]
            # One token past the limit is kept for now, to tell which texts were truncated.
            return [before + ids[: room + 1] + after for ids in self.tokenizer.encode(cut)]

        ids, sizes = _tokenize(texts_of(table), encode_some)
        if len(empty := np.flatnonzero(sizes == 0)):
            raise UnreadableRows(dict.fromkeys(empty.tolist(), "the text has no tokens"))
        truncated = sizes > self.max_tokens
        ids = np.delete(ids, np.cumsum(sizes)[truncated] - len(after) - 1)
        return Tokens(np.append(ids, 0), sizes - truncated, truncated, self.can_pad)

    def save(self, folder: Path) -> Settings:
        self.tokenizer.save(folder)
        return {"max_tokens": self.max_tokens, "prefix": self.prefix, "can_pad": self.can_pad}

    @classmethod
    def load(cls, folder: Path, settings: Settings) -> Self:
        return cls(BackboneTokenizer.load(folder), **settings)


def texts_of(table: pa.Table) -> list[str]:
    """One text for each row: its cells, one to a line."""
    columns = [column.to_pylist() for column in table.columns]
    texts = ["\n".join(filter(None, cells)) for cells in zip(*columns, strict=True)]
    if blank := [row for row, text in enumerate(texts) if not text]:
        raise UnreadableRows(dict.fromkeys(blank, "the text is empty"))
    return texts


def _tokenize(
    texts: Sequence[str], encode: Callable[[Sequence[str]], list[list[int]]]
) -> tuple[np.ndarray, np.ndarray]:
    """All the texts' ids end to end, and each text's length."""
    starts = range(0, len(texts), TEXTS_PER_CALL)
    pieces = [flattened(encode(texts[start : start + TEXTS_PER_CALL])) for start in starts]
    ids, lengths = zip(*pieces, strict=True)
    return np.concatenate(ids), np.concatenate(lengths)


def flattened(texts: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.array([len(text) for text in texts], np.int64)
    return np.fromiter(chain.from_iterable(texts), np.int32, lengths.sum()), lengths


def _drop_some(
    source: np.ndarray, lengths: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    offsets = offsets_of(lengths)
    keep = rng.random(len(source)) >= TOKEN_DROPOUT
    keep[offsets[:-1]] = keep[offsets[1:] - 1] = True  # The special tokens at either end.
    return source[keep], np.add.reduceat(keep, offsets[:-1], dtype=np.int64)


def _pack(lengths: np.ndarray, length: int) -> np.ndarray:
    """Where each text starts when, longest first, each takes the first line with room."""
    starts = np.empty_like(lengths)
    used: list[int] = []
    for row in np.argsort(-lengths, kind="stable").tolist():
        size = int(lengths[row])
        line = next((n for n, taken in enumerate(used) if taken + size <= length), len(used))
        if line == len(used):
            used.append(0)
        starts[row] = line * length + used[line]
        used[line] += size
    return starts
