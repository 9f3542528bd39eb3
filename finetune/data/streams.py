"""Rows that are read a chunk at a time, so that they need not fit in memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np

from topwork.finetune.data.examples import Examples

CHUNK_ROWS, CHUNK_BYTES = 8_192, 2**24


@dataclass(frozen=True)
class Stream:
    name: str
    rows: int
    chunks: Callable[[], Iterator[Examples]]
    """From the start, each time. There is at least one, and all have the same columns and types."""
    files: tuple[Path, ...] = ()
    """The tables that it reads."""

    @classmethod
    def of(cls, examples: Examples) -> Self:
        return cls(examples.name, len(examples), lambda: iter([examples]))

    def map(self, change: Callable[[Examples], Examples]) -> Self:
        return replace(self, chunks=lambda: map(change, self.chunks()))

    def whole(self) -> Examples:
        first, *others = self.chunks()
        return Examples.joined([first, *others]) if others else first

    def head(self) -> Examples:
        """A copy of the first rows, which show the columns."""
        first = next(self.chunks())
        return first.take(np.arange(min(len(first), 100)))

    def in_slices(self, max_rows: int) -> Iterator[Examples]:
        @cache
        def first_found(find: Callable[[Examples, str], Any], column: str) -> Any:
            return next(filter(None, (find(chunk, column) for chunk in self.chunks())), None)

        for chunk in self.chunks():
            for start in range(0, len(chunk), max_rows):
                yield replace(chunk.take(slice(start, start + max_rows)), first_found=first_found)
