"""What numbers and dates share: a cell such as 1,234 or 01/02/2024 has two readings."""

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pyarrow as pa

from topwork.finetune.core.errors import InputError
from topwork.finetune.data.cells import Parsed
from topwork.finetune.data.examples import Examples

MIN_LEAD = 2
"""The cells by which a later file must favour a notation. One odd cell shows nothing."""

CELLS_SAMPLED = 5_000


@dataclass(frozen=True)
class NotationParser(ABC):
    """A cell with one possible reading gets it. One with two is read as in training."""

    CONVENTION: ClassVar[str]
    AMBIGUITY: ClassVar[str]
    """What is in doubt about an ambiguous cell, and how to write it instead."""

    notation: str | None = None
    """None if the training column did not show one."""
    is_stated: bool = False
    """By an option, which no file overrules."""

    @abstractmethod
    def parse(self, column: pa.ChunkedArray) -> Parsed:
        """Each cell by itself."""

    @abstractmethod
    def ambiguous(self, column: pa.ChunkedArray) -> np.ndarray:
        """Which cells have two readings."""

    @abstractmethod
    def votes(self, column: pa.ChunkedArray) -> Counter[str]:
        """For each notation, the distinct cells that only it can read."""

    @abstractmethod
    def conventional(self, examples: Examples, name: str) -> np.ndarray:
        """Which cells are in the `CONVENTION` notation unless something shows otherwise."""

    def read(self, examples: Examples, name: str) -> Parsed:
        """Refuse a column that has a cell in doubt."""
        parsed, is_in_doubt = self.read_rows(examples, name)
        if is_in_doubt.any():
            raise InputError(f"{examples.cite(name, is_in_doubt.argmax())}, {self.AMBIGUITY}.")
        return parsed

    def read_rows(self, examples: Examples, name: str) -> tuple[Parsed, np.ndarray]:
        """The values, and which are in doubt: in a file that contradicts training, or that shows
        no notation where training showed none either.
        """
        column = examples.table[name]
        is_in_doubt = self.ambiguous(column)
        if self.is_stated or not is_in_doubt.any():
            return self.parse(column), np.zeros_like(is_in_doubt)
        shown = self._shown_in(examples, name) or examples.shown(self._shown_in, name)
        if notation := self.notation or shown or self.shown_in_table(examples.table, MIN_LEAD):
            is_in_doubt &= shown not in (None, notation)
        else:
            is_in_doubt &= ~self.conventional(examples, name)
        return replace(self, notation=notation or self.CONVENTION).parse(column), is_in_doubt

    def shown(self, column: pa.ChunkedArray, lead: int = 1) -> str | None:
        """The notation that so many more cells need than the other."""
        (notation, first), (_, second) = self.votes(column).most_common()
        return notation if first - second >= lead else None

    def shown_in_table(self, table: pa.Table, lead: int = 1) -> str | None:
        shown = {self.shown(column, lead) for column in table[:CELLS_SAMPLED].columns} - {None}
        return shown.pop() if len(shown) == 1 else None

    def _shown_in(self, examples: Examples, name: str) -> str | None:
        return self.shown(examples.table[name], MIN_LEAD)
