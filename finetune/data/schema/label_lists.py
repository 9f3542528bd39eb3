"""A row's several labels: joined in one cell, or as a column of yes and no for each."""

import ast
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from topwork.finetune.core.errors import InputError
from topwork.finetune.data.cells import ANSWERS, is_list, mapped, tidy, tidy_column
from topwork.finetune.data.examples import Examples, folded

SETS = pa.list_(pa.string())
QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
SEPARATORS = "|;,"
FLAGS = ANSWERS | {"x": True}


@dataclass(frozen=True)
class LabelListParser:
    separators: str
    """Those that were no part of a label in training."""

    @classmethod
    def fit(cls, column: pa.ChunkedArray) -> Self:
        """The first separator that occurs, and any other whose parts are labels by themselves."""
        cells = [] if is_list(column) else tidy_column(column).unique().to_pylist()
        has_lists = not cells or any(_as_list(cell) is not None for cell in cells)
        first = next((mark for mark in SEPARATORS if any(mark in cell for cell in cells)), "")
        first = first if first == "|" or not has_lists else ""
        labels = set(cls(first).parse(column).flatten().to_pylist())
        return cls.keeping(labels, but=first)

    @classmethod
    def keeping(cls, labels: set[str], but: str = "") -> Self:
        def separates(mark: str) -> bool:
            return all(labels.issuperset(_as_set(label.split(mark))) for label in labels)

        return cls("".join(mark for mark in SEPARATORS if mark == but or separates(mark)))

    def parse(self, column: pa.ChunkedArray) -> pa.Array:
        """Null where a cell is empty."""
        if is_list(column):
            return pa.array([each and _as_set(each) for each in column.to_pylist()], SETS)
        return mapped(self.members, tidy_column(column), SETS)

    def members(self, cell: str) -> list[str] | None:
        if not cell or (listed := _as_list(cell)) is not None:
            return listed if cell else None
        return _as_set(re.split(f"[{self.separators}]", cell) if self.separators else [cell])


@dataclass(frozen=True)
class FlagParser:
    blank_is_no: bool | None
    """As in a column of ticks. Otherwise a blank leaves its row unlabelled. None if not known."""

    @classmethod
    def fit(cls, column: pa.ChunkedArray) -> Self:
        return cls(all(FLAGS.get(cell) for cell in set(_folded(column)) - {""}))

    def read(self, examples: Examples, name: str) -> np.ndarray:
        """1, 0 or NaN."""
        cells = _folded(examples.table[name])
        settled = self.fit(examples.table[name]) if self.blank_is_no is None else self
        answers = FLAGS | {"": False if settled.blank_is_no else np.nan}
        if wrong := [row for row, cell in enumerate(cells) if cell not in answers]:
            raise InputError(f"{examples.cite(name, wrong[0])}, which is not 0 or 1, yes or no.")
        return np.array([answers[cell] for cell in cells], float)


def _as_list(cell: str) -> list[str] | None:
    """A list as JSON, Python or NumPy writes it. None if the cell is no such thing."""
    if cell[:1] + cell[-1:] != "[]":
        return None
    with suppress(ValueError, SyntaxError):
        if not QUOTED.sub("", cell).strip("[], \n"):
            return _as_set(ast.literal_eval(part) for part in QUOTED.findall(cell))
    return _as_set(re.findall(r"\d+", cell)) if re.fullmatch(r"[\d, ]+", cell[1:-1]) else None


def _as_set(labels: Iterable[object]) -> list[str]:
    return sorted(set(map(tidy, labels)) - {""})


def _folded(column: pa.ChunkedArray) -> list[str]:
    return list(mapped(folded, tidy_column(column)).to_pylist())
