"""The plain types that carry data through a run."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa

from topwork.finetune.errors import InputError, listed, quoted, suggestion

Modality = Literal["text", "image"]
Rows = np.ndarray
"""Row indices."""


class Split(NamedTuple):
    train: Rows
    validation: Rows
    test: Rows


@dataclass(frozen=True)
class Roles:
    """What each column is for."""

    modality: Modality
    inputs: tuple[str, ...]
    label: str
    group: str | None = None
    unused: Mapping[str, str] = field(default_factory=dict)
    """The other columns, each with the reason."""

    def described(self) -> dict[str, str]:
        roles = dict.fromkeys(self.inputs, str(self.modality)) | {self.label: "label"}
        if self.group:
            roles.setdefault(self.group, "group")
        return roles | {name: f"not used: {reason}" for name, reason in self.unused.items()}


@dataclass(frozen=True)
class Examples:
    """Rows, and where each came from."""

    name: str
    table: pa.Table
    origins: pa.Table
    """For each row: its `source`, its `place` there, and the `part` that the user put it in."""

    @classmethod
    def of(
        cls,
        name: str,
        table: pa.Table,
        places: Sequence[str] | None = None,
        parts: Sequence[str | None] | None = None,
    ) -> Self:
        count = table.num_rows
        origins = {
            "source": pa.repeat(name, count),
            "place": pa.array(places or [f"row {row + 1}" for row in range(count)], pa.string()),
            "part": pa.array(parts, pa.string()) if parts else pa.nulls(count, pa.string()),
        }
        return cls(name, table, pa.table(origins))

    @classmethod
    def joined(cls, several: Sequence[Self]) -> Self:
        tables = pa.concat_tables([each.table for each in several], promote_options="permissive")
        return cls(several[0].name, tables, pa.concat_tables(each.origins for each in several))

    def __len__(self) -> int:
        return self.origins.num_rows

    @property
    def parts(self) -> np.ndarray:
        return np.array(self.origins["part"].fill_null("").to_pylist(), dtype=object)

    @property
    def is_folder(self) -> bool:
        """Whether these are images from folders, whose columns the user did not name."""
        return bool(self.table.column_names == ["path", "image", "label"]) and (
            self.table["path"].equals(self.origins["place"])
        )

    def values(self, column: str) -> np.ndarray:
        return np.array(self.table[column].to_pylist(), dtype=object)

    def take(self, rows: Rows) -> Self:
        return replace(self, table=self.table.take(rows), origins=self.origins.take(rows))

    def as_part(self, part: str) -> Self:
        parts = pa.repeat(part, len(self))
        return replace(self, origins=self.origins.drop_columns("part").append_column("part", parts))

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
        places: list[str] = self.origins["place"].take(np.asarray(rows)).to_pylist()
        for unit in ("line", "row"):
            if len(places) > 1 and all(re.fullmatch(rf"{unit} \d+", place) for place in places):
                return f"{unit}s {listed(place.split()[1] for place in places)}"
        return listed(places)


def folded(text: str) -> str:
    """A text without the differences that people do not mean: case, spacing, Unicode form."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())
