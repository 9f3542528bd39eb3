"""A table within a grid of cells: below any title, and with empty rows here and there."""

import re
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topwork.finetune.data import numbers
from topwork.finetune.errors import cited, counted, listed
from topwork.finetune.events import notice
from topwork.finetune.examples import Examples, folded

RECORDS_SAMPLED = 100
MOST_FULL_LINES_ABOVE = 10
ROWS_AT_ONCE = 512
"""Few enough to stay in the processor's cache, and not to wake the garbage collector."""
TOTAL = re.compile(r"((grand )?totals?|totale|totaal|sum|summe|gesamt):?", re.IGNORECASE)


class Record(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())


class Evidence(NamedTuple):
    """That a record is the header, weightiest first. More is better."""

    has_expected_heading: bool
    is_table: bool
    headings_filled: int
    earliness: int
    agreement: float
    """The share of the records below that are as wide as the header."""
    width: int


class Body(NamedTuple):
    table: pa.Table
    lines: list[int]
    empty_lines: list[int]


class Damaged(Exception):
    """A record does not fit the header."""


def headers(
    records: Iterable[Record], expected: Collection[str], *, may_be_narrow: bool
) -> Iterator[tuple[Evidence, Record]]:
    """The records that could be the header: by an expected heading, or by the table's shape."""
    sample = list(islice((record for record in records if record.filled), RECORDS_SAMPLED))
    fullest = max((record.filled for record in sample), default=0)
    wanted = set(map(folded, expected))
    for index, record in enumerate(sample):
        width, below = len(record.cells), sample[index + 1 :] or [record]
        is_named = _holds_a_heading(record, sample, wanted)
        is_full = record.filled > 1 and record.filled * 2 >= fullest
        if is_full or (is_named and width > 1) or (may_be_narrow and fullest == 1):
            agreement = sum(len(later.cells) == width for later in below) / len(below)
            # Lines of text are one column only if no separator makes a table of them.
            is_table = width > 1 and agreement > 0.5
            filled = record.filled if is_named else 0
            yield Evidence(is_named, is_table, filled, -record.line, agreement, width), record


def body(header: Record, records: Iterable[tuple[int, list[str]]]) -> Body:
    width, lines, empty_lines = len(header.cells), list[int](), list[int]()

    def rows() -> Iterator[list[str]]:
        for line, cells in records:
            if cells == header.cells and width > 1:
                continue  # Files joined end to end repeat their header.
            is_filled = (cells and cells[0].strip()) or any(map(str.strip, cells))
            # With one column, "" is how writers tell an empty cell from an empty line.
            if not (is_filled or (width == 1 and cells == [""])):
                empty_lines.append(line)
                continue
            if len(cells) != width and (len(cells) < width or any(map(str.strip, cells[width:]))):
                found = counted(len(cells), "cell")
                raise Damaged(f"line {line} has {found}, and the header has {width}")
            lines.append(line)
            yield cells

    chunks: list[list[pa.Array]] = [[] for _ in header.cells]
    remaining = rows()
    while some := list(islice(remaining, ROWS_AT_ONCE)):
        for column, cells in zip(chunks, zip(*some, strict=False), strict=False):
            column.append(pa.array(cells, pa.large_string()))
    columns = [pa.chunked_array(column, pa.large_string()).combine_chunks() for column in chunks]
    return Body(pa.table(columns, header.cells), lines, empty_lines)


def examples(name: str, header: Record, title: str, found: Body, unit: str) -> Examples:
    """`unit` is what the format calls a record."""
    if title:
        notice(f"The header of {name} is {unit} {header.line}, below {cited(title)}.")
    if between := [line for line in found.empty_lines if found.lines and line < found.lines[-1]]:
        notice(
            f"Skipped {counted(len(between), 'empty row')} of {name} ({unit} {listed(between)})."
        )
    used = [
        index
        for index, heading in enumerate(header.cells)
        if heading.strip() or pc.any(pc.not_equal(found.table[index], "")).as_py()
    ]
    table, places = found.table.select(used), [f"{unit} {line}" for line in found.lines]
    if _ends_in_a_total(table):
        notice(f"Skipped the total at the foot of {name} ({places.pop()}).")
    return Examples.of(name, table[: len(places)], places)


def _ends_in_a_total(table: pa.Table) -> bool:
    if len(table) < 3 or not any(TOTAL.fullmatch(c[-1].as_py().strip()) for c in table.columns):
        return False
    columns = (numbers.parse(c, numbers.decimal_shown(c) or "point").values for c in table.columns)
    return any(
        np.isclose(values[-1], np.nansum(values[:-1]), 1e-3, 0) and values[-1] for values in columns
    )


def _holds_a_heading(record: Record, sample: list[Record], expected: set[str]) -> bool:
    """Whether a cell is an expected heading, and not a value that is spelt like one."""
    for column, cell in enumerate(record.cells):
        if len(cell) > 1_000 or folded(cell) not in expected:
            continue
        others = [r for r in sample if len(r.cells) == len(record.cells) and r != record]
        above = [r for r in others if r.line < record.line and r.filled >= record.filled]
        is_repeated = any(r.cells[column] == cell and r.cells != record.cells for r in others)
        if not (above and is_repeated) and len(above) <= MOST_FULL_LINES_ABOVE:
            return True
    return False
