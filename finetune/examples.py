"""The plain types that carry data through a run."""

import os
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa

from topwork.finetune.errors import InputError, cited, listed, quoted, suggestion
from topwork.finetune.recipe import Kind

if TYPE_CHECKING:
    from topwork.finetune.data.parsers import Parser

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
    """Rows, and what is known of each beside its cells."""

    name: str
    table: pa.Table
    facts: pa.Table
    """Each row's `source`, its `place` there and the `part` that the user put it in. Rows that
    are ready to learn from also have a `label`, a `weight`, and keys to the `content` of their
    text and image and to their `side` columns."""
    path: Path | None = None
    """The table's file, from beside which its image paths start."""
    separator: str | None = None
    is_workbook: bool = False
    settled: Callable[[Callable[[Examples, str], Any], str], Any] | None = None
    """For a piece of a source: what a function finds of a column in the first piece that shows."""

    @classmethod
    def of(
        cls,
        name: str,
        table: pa.Table,
        places: Sequence[str] | None = None,
        parts: Sequence[str | None] | None = None,
    ) -> Self:
        count = len(places) if places else table.num_rows
        facts = {
            "source": pa.repeat(name, count),
            "place": pa.array(places or [f"row {row + 1}" for row in range(count)], pa.string()),
            "part": pa.array(parts, pa.string()) if parts else pa.nulls(count, pa.string()),
        }
        return cls(name, table, pa.table(facts))

    @classmethod
    def joined(cls, several: Sequence[Self]) -> Self:
        tables = pa.concat_tables([each.table for each in several], promote_options="permissive")
        facts = pa.concat_tables([each.facts for each in several], promote_options="default")
        return replace(several[0], table=tables, facts=facts)

    def __len__(self) -> int:
        return self.facts.num_rows

    @property
    def parts(self) -> np.ndarray:
        return np.asarray(self.facts["part"].fill_null("").to_numpy())

    @property
    def is_held_out(self) -> np.ndarray:
        """Which rows the user gave for validation or test."""
        parts = self.parts
        return np.asarray((parts == "validation") | (parts == "test"))

    @property
    def is_folder(self) -> bool:
        """Whether these are images from folders, whose columns the user did not name."""
        return bool(self.table.column_names == ["path", "image", "label"]) and (
            self.table["path"].equals(self.facts["place"])
        )

    @property
    def faults(self) -> dict[int, str]:
        """Why each damaged row of a stream could not be read."""
        if "fault" not in self.facts.column_names:
            return {}
        rows = np.flatnonzero(self.facts["fault"].is_valid())
        return dict(zip(rows.tolist(), self.facts["fault"].take(rows).to_pylist(), strict=True))

    def shown[T](self, find: Callable[[Examples, str], T | None], column: str) -> T | None:
        """How a column is written, which must not depend on where a piece begins and ends."""
        found: T | None = self.settled(find, column) if self.settled else find(self, column)
        return found

    def fact(self, name: str) -> np.ndarray:
        return np.asarray(self.facts[name].to_numpy())

    def with_facts(self, **facts: object) -> Self:
        known = dict(zip(self.facts.column_names, self.facts.columns, strict=True))
        return replace(self, facts=pa.table(known | facts))

    def take(self, rows: Rows) -> Self:
        return replace(self, table=self.table.take(rows), facts=self.facts.take(rows))

    def as_part(self, part: str) -> Self:
        return self.with_facts(part=pa.repeat(part, len(self)))

    def find(self, column: str) -> str | None:
        """The heading that the user means: as typed, or else apart from case and spaces."""
        if column in self.table.column_names:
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
        facts = self.facts.take(np.asarray(rows))
        places: list[str] = facts["place"].to_pylist()
        if (sources := facts["source"].to_pylist()) != [self.name] * len(places):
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


def folded(text: str) -> str:
    """A text without the differences that people do not mean: case, spacing, Unicode form."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())
