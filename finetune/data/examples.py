"""The plain types that carry data through a run."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa

from topwork.finetune.core.errors import InputError, cited, listed, quoted, suggestion
from topwork.finetune.core.recipe import Kind

if TYPE_CHECKING:
    from topwork.finetune.data.schema.parsers import Parser

Modality = Literal["text", "image", "table"]
"""Columns of one modality are encoded together. Numbers, categories and dates are the table."""
StrPath = str | os.PathLike[str]
Rows = np.ndarray
"""Row indices."""


class Split(NamedTuple):
    train: Rows
    validation: Rows
    test: Rows


@dataclass(frozen=True)
class Roles:
    """What each column is for."""

    inputs: Mapping[str, Kind]
    labels: tuple[str, ...]
    parsers: Mapping[str, Parser] = field(default_factory=dict)
    """Of the columns whose cells could be read in several ways."""
    weight: str | None = None
    group: str | None = None
    group_pattern: str | None = None
    time: str | None = None
    unused: Mapping[str, str] = field(default_factory=dict)
    """The other columns, each with the reason."""

    @property
    def has_pairs(self) -> bool:
        return len(self.modalities.get("text", [])) == 2

    @property
    def modalities(self) -> dict[Modality, list[str]]:
        """The input columns of each modality that has any."""
        found: dict[Modality, list[str]] = {}
        for name, kind in self.inputs.items():
            found.setdefault(kind if kind in ("text", "image") else "table", []).append(name)
        return found

    def parser[P](self, column: str, kind: type[P]) -> P:
        parser = self.parsers[column]
        assert isinstance(parser, kind)
        return parser

    def described(self) -> dict[str, str]:
        roles: dict[str, str] = {**self.inputs, **dict.fromkeys(self.labels, "label")}
        for role, name in ("weight", self.weight), ("group", self.group), ("time", self.time):
            if name:
                roles[name] = f"{roles[name]}, {role}" if name in roles else role
        return roles | {name: f"not used: {reason}" for name, reason in self.unused.items()}


@dataclass(frozen=True)
class Examples:
    """Rows, and where each came from. Every array here has one value for each row."""

    name: str
    table: pa.Table
    sources: pa.ChunkedArray
    places: pa.ChunkedArray
    """In the source, such as "line 7"."""
    parts: np.ndarray
    """The part of the split that the user put the row in, or ""."""
    errors: pa.ChunkedArray
    """Why a damaged row of a stream could not be read."""
    path: Path | None = None
    """The table's file, from beside which its image paths start."""
    separator: str | None = None
    is_workbook: bool = False
    first_found: Callable[[Callable[[Examples, str], Any], str], Any] | None = None
    """For a chunk of a source: what a function finds of a column in the first chunk that shows."""

    @staticmethod
    def of(
        name: str,
        table: pa.Table,
        places: Sequence[str] | None = None,
        parts: Sequence[str | None] | None = None,
    ) -> Examples:
        count = len(places) if places else table.num_rows
        return Examples(
            name,
            table,
            pa.chunked_array([pa.repeat(name, count)]),
            pa.chunked_array([places or [f"row {row + 1}" for row in range(count)]], pa.string()),
            np.array([part or "" for part in parts] if parts else [""] * count, object),
            pa.chunked_array([pa.nulls(count, pa.string())]),
        )

    @classmethod
    def joined(cls, several: Sequence[Self]) -> Self:
        arrays = [each._arrays for each in several]
        whole = {name: _concatenated([each[name] for each in arrays]) for name in arrays[0]}
        return replace(several[0], **whole)

    def __len__(self) -> int:
        return len(self.places)

    @property
    def _arrays(self) -> dict[str, Any]:
        kinds = np.ndarray | pa.ChunkedArray | pa.Table
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, kinds)}

    @property
    def is_held_out(self) -> np.ndarray:
        """Which rows the user gave for validation or test."""
        return np.asarray((self.parts == "validation") | (self.parts == "test"))

    @property
    def is_folder(self) -> bool:
        """Whether these are images from folders, whose columns the user did not name."""
        has_the_columns = self.table.column_names == ["path", "image", "label"]
        return bool(has_the_columns and self.table["path"].equals(self.places))

    @property
    def faults(self) -> dict[int, str]:
        rows = np.flatnonzero(self.errors.is_valid())
        return dict(zip(rows.tolist(), self.errors.take(rows).to_pylist(), strict=True))

    def shown[T](self, find: Callable[[Examples, str], T | None], column: str) -> T | None:
        """How a column is written, which must not depend on where a chunk begins and ends."""
        return self.first_found(find, column) if self.first_found else find(self, column)

    def take(self, rows: Rows | slice) -> Self:
        def some(array: Any) -> Any:
            is_indexed = isinstance(rows, slice) or isinstance(array, np.ndarray)
            return array[rows] if is_indexed else array.take(rows)

        return replace(self, **{name: some(array) for name, array in self._arrays.items()})

    def as_part(self, part: str) -> Self:
        return replace(self, parts=np.full(len(self), part, object))

    def with_errors(self, errors: Iterable[str | None]) -> Self:
        return replace(self, errors=pa.chunked_array([list(errors)], pa.string()))

    def find(self, column: str) -> str | None:
        """The heading that the user means: as typed, or else apart from case and spaces."""
        if self.table.schema.get_all_field_indices(column):
            return column
        matches = [name for name in self.table.column_names if folded(name) == folded(column)]
        if len(matches) > 1:
            raise InputError(
                f'In {self.name}, "{column}" could mean {quoted(matches)}. Spell it as one of them.'
            )
        return matches[0] if matches else None

    def require(self, column: str, advice: str = "") -> str:
        if (found := self.find(column)) is not None:
            return found
        names = self.table.column_names
        raise InputError(
            f'{self.name} has no column "{column}".{suggestion(column, names)} '
            f"Its columns are: {listed(names, 30)}.{advice}"
        )

    def where(self, rows: Sequence[int] | Rows) -> str:
        """Name some rows for a message: "lines 7, 19, 40"."""
        places: list[str] = self.places.take(np.asarray(rows)).to_pylist()
        sources = self.sources.take(np.asarray(rows)).to_pylist()
        if set(sources) - {self.name}:
            if len(set(sources)) == 1:
                return f"{replace(self, name=sources[0]).where(rows)} of {sources[0]}"
            return listed(map(" of ".join, zip(places, sources, strict=True)), 3)
        for unit in ("line", "row"):
            if len(places) > 1 and all(re.fullmatch(rf"{unit} \d+", place) for place in places):
                return f"{unit}s {listed(place.split()[1] for place in places)}"
        return listed(places)

    def place(self, row: int) -> str:
        """Name a row and its source."""
        return replace(self, name="").where([row])

    def cite(self, column: str, row: int | np.integer) -> str:
        """Name a cell for a message."""
        value = self.table[column][int(row)].as_py()
        shown = "empty" if value in (None, "") else cited(value)
        return f'"{column}" is {shown} in {self.name} ({self.where([int(row)])})'


NO_HASH = 0


@dataclass(frozen=True, kw_only=True)
class LabelledExamples(Examples):
    """Rows that are fit to learn from or to score. The table has the inputs alone."""

    label_column: pa.ChunkedArray
    weights: np.ndarray
    source_rows: Rows
    hashes: np.ndarray
    """Of all the inputs, without the last digits of a fraction."""
    exact_hashes: np.ndarray
    """With every digit, as a model of format 1 has them."""
    content_hashes: np.ndarray
    """Of the text and image alone. Here and in the groups, a row with none has NO_HASH."""
    groups: np.ndarray
    path_groups: np.ndarray
    clusters: np.ndarray
    """Rows with the same number count as one draw in an interval."""

    @cached_property
    def labels(self) -> np.ndarray:
        return np.asarray(self.label_column.to_numpy())


def _concatenated(arrays: list[Any]) -> Any:
    if isinstance(arrays[0], pa.Table):
        return pa.concat_tables(arrays, promote_options="permissive")
    if isinstance(arrays[0], pa.ChunkedArray):
        return pa.chunked_array([chunk for each in arrays for chunk in each.chunks], arrays[0].type)
    return np.concatenate(arrays)


def folded(text: str) -> str:
    """A text without the differences that people do not mean: case, spacing, Unicode form."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())
