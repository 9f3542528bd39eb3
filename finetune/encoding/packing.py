"""Rows as token ids, and batches of them that waste almost nothing on padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Self

import numpy as np

from topwork.finetune.data.examples import Rows
from topwork.finetune.encoding.inputs import Array, Augmentation, Inputs, offsets_of, spans

TOKEN_DROPOUT = 0.1
"""Dropping input tokens regularises like dropout layers, and saves time instead of costing it."""
MIN_FILL = 0.75


class PackedBatch(NamedTuple):
    """Texts laid out on lines of equal length. Packed lines hold several texts end to end."""

    ids: Array  # [lines, length]
    text: Array  # [lines, length]: the text in each place; padding is numbered after the last.
    position: Array  # [lines, length]: how far each token is into its side of its text.
    is_last: Array  # [lines, length]: whether it ends that side.
    pool: Array  # [lines, length]: the side of a row that each token belongs to.
    source: Array  # [lines, length]: where in Tokens.ids each token came from.
    lengths: Array  # [texts]
    rows: int
    sides: int
    is_joint: bool
    is_packed: bool


@dataclass
class Tokens(Inputs):
    """A row is one text, or several: its windows, or the sides of a pair that is read apart."""

    ids: np.ndarray
    """All rows end to end, and then one more id that stands for padding."""
    sizes: np.ndarray
    opens_text: np.ndarray
    """For each token."""
    side: np.ndarray
    """For each token: 1 if it is of the second column of a pair."""
    truncated: np.ndarray
    sides: int = 1
    is_joint: bool = False
    can_pad: bool = True
    can_pack: bool = False
    packs_up_to: int = 0
    """The longest line that may be packed outside training."""

    def __post_init__(self) -> None:
        self._starts = offsets_of(self.sizes)

    @classmethod
    def of(cls, texts: Sequence[Sequence[int]]) -> Self:
        """One text to a row."""
        ids, sizes = flattened(texts)
        opens = spans(np.zeros_like(sizes), sizes) == 0
        return cls(
            np.pad(ids, (0, 1)), sizes, opens, np.zeros_like(ids), np.zeros(len(sizes), bool)
        )

    @property
    def is_padded(self) -> bool:
        return not self.can_pack

    @property
    def slots(self) -> int:
        return len(self.ids)

    def truncated_rows(self) -> Rows:
        return np.flatnonzero(self.truncated)

    def longest_text(self) -> list[int]:
        edges = np.flatnonzero(np.append(self.opens_text, True))
        longest = np.diff(edges).argmax()
        return [int(token) for token in self.ids[edges[longest] : edges[longest + 1]]]

    def batch(self, rows: Rows, augmentation: Augmentation | None = None) -> PackedBatch:
        sizes = self.sizes[rows]
        source = spans(self._starts[rows], sizes)
        if augmentation and self.sides == 1:  # Dropping words would make a pair's sides less alike.
            source, sizes = self._drop_some(source, sizes, augmentation.rng)
        if augmentation:
            return self.lay_out(source, sizes, pack=self.can_pack)
        # Many rows are sorted into batches of like length. A few, as a server gets, cannot be.
        is_ragged = sizes.mean() < MIN_FILL * sizes.max()
        return self.lay_out(source, sizes, pack=bool(is_ragged and sizes.max() <= self.packs_up_to))

    def lay_out(self, source: np.ndarray, sizes: np.ndarray, *, pack: bool) -> PackedBatch:
        lengths = np.diff(np.flatnonzero(self.opens_text[source]), append=len(source))
        length, side = int(lengths.max()), self.side[source]
        is_first = self.opens_text[source] | (np.diff(side, prepend=0) != 0)
        runs = np.diff(np.flatnonzero(is_first), append=len(source))
        starts = _pack(lengths, length) if pack else np.arange(len(lengths)) * length
        count = int(starts.max()) // length + 1
        places = spans(starts, lengths)

        def grid(values: np.ndarray, padding: int) -> np.ndarray:
            flat = np.full(count * length, padding, np.int64)
            flat[places] = values
            return flat.reshape(count, length)

        return PackedBatch(
            ids=grid(self.ids[source], self.ids[-1]),
            text=grid(np.repeat(np.arange(len(lengths)), lengths), len(lengths)),
            position=grid(spans(np.zeros_like(runs), runs), 0),
            is_last=grid(np.roll(is_first, -1), 0),
            pool=grid(
                np.repeat(np.arange(len(sizes)), sizes) * self.sides + side, len(sizes) * self.sides
            ),
            source=grid(source, self.slots - 1),
            lengths=lengths,
            rows=len(sizes),
            sides=self.sides,
            is_joint=self.is_joint,
            is_packed=pack,
        )

    def _drop_some(
        self, source: np.ndarray, sizes: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Never the special tokens at either end of a text."""
        is_first = self.opens_text[source]
        keep = (rng.random(len(source)) >= TOKEN_DROPOUT) | is_first | np.roll(is_first, -1)
        return source[keep], np.add.reduceat(keep, offsets_of(sizes)[:-1], dtype=np.int64)


def flattened(texts: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.array([len(text) for text in texts], np.int64)
    return np.fromiter(chain.from_iterable(texts), np.int32, lengths.sum()), lengths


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
