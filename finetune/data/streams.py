"""Rows that are read a piece at a time, so that they need not fit in memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np

from topwork.finetune.examples import Examples

PIECE_ROWS, PIECE_BYTES = 8_192, 2**24


@dataclass(frozen=True)
class Stream:
    name: str
    rows: int
    pieces: Callable[[], Iterator[Examples]]
    """From the start, each time. There is at least one, and all have the same columns and types."""
    files: tuple[Path, ...] = ()
    """The tables that it reads."""

    @classmethod
    def of(cls, examples: Examples) -> Self:
        return cls(examples.name, len(examples), lambda: iter([examples]))

    def map(self, change: Callable[[Examples], Examples]) -> Self:
        return replace(self, pieces=lambda: map(change, self.pieces()))

    def whole(self) -> Examples:
        first, *others = self.pieces()
        return Examples.joined([first, *others]) if others else first

    def head(self) -> Examples:
        """A copy of the first rows, which show the columns."""
        first = next(self.pieces())
        return first.take(np.arange(min(len(first), 100)))

    def in_runs(self, most_rows: int) -> Iterator[Examples]:
        @cache
        def settled(find: Callable[[Examples, str], Any], column: str) -> Any:
            return next(filter(None, (find(piece, column) for piece in self.pieces())), None)

        for piece in self.pieces():
            for start in range(0, len(piece), most_rows):
                table, facts = (each.slice(start, most_rows) for each in (piece.table, piece.facts))
                yield replace(piece, table=table, facts=facts, settled=settled)
