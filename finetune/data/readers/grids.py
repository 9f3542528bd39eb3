"""A table within a grid of cells: below any title, and with empty rows here and there."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topwork.finetune.core.errors import cited, counted, listed
from topwork.finetune.core.events import notice
from topwork.finetune.data.examples import Examples, folded
from topwork.finetune.data.schema import numbers
from topwork.finetune.data.streams import CHUNK_BYTES, CHUNK_ROWS, Stream

RECORDS_SAMPLED = 100
MAX_FULL_LINES_ABOVE = 10
LINES_NAMED = 8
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


class Broken(list[str]):
    """The cells of a record that could not be parsed."""

    def __init__(self, text: str, fault: str) -> None:
        super().__init__([text])
        self.fault = fault


class Body(NamedTuple):
    """Some of the rows below a header."""

    table: pa.Table
    lines: list[int]
    empty_lines: list[int]
    faults: dict[int, str]
    """By line."""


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


class Grid:
    """The rows below a header. They are gone through once here, and again for each reading."""

    def __init__(
        self,
        header: Record,
        records: Callable[[], Iterable[tuple[int, list[str]]]],
        *,
        hold: bool,
        patterns: Collection[str] = (),
    ) -> None:
        self._header, self._records = header, records
        self._held = list(_bodies(header, records())) if hold else None
        self.rows = self.faults = self._empty_rows = 0
        self.first_fault: str | None = None
        self.matches = dict.fromkeys(patterns, 0)
        """How many cells match each pattern."""
        self._used = {place for place, heading in enumerate(header.cells) if heading.strip()}
        self._first_empty: list[int] = []
        for body in self._bodies():
            self._survey(body)

    def stream(self, name: str, title: str, unit: str) -> Stream:
        """`unit` is what the format calls a record."""
        if title:
            notice(f"The header of {name} is {unit} {self._header.line}, below {cited(title)}.")
        if count := self._empty_rows:
            more = f" and {count - LINES_NAMED:,} more" * (count > LINES_NAMED)
            places = f"{unit} {listed(self._first_empty)}{more}"
            notice(f"Skipped {counted(count, 'empty row')} of {name} ({places}).")
        rows = self.rows
        if self._ends_in_a_total():
            rows -= 1
            notice(f"Skipped the total at the foot of {name} ({unit} {self._last.line}).")

        def chunks() -> Iterator[Examples]:
            left = rows
            for table, lines, _, faults in self._bodies():
                lines, left = lines[:left], left - len(lines)
                places = [f"{unit} {line}" for line in lines]
                examples = Examples.of(name, table.select(sorted(self._used))[: len(lines)], places)
                yield examples.with_errors(map(faults.get, lines)) if faults else examples

        return Stream(name, rows, chunks)

    def _bodies(self) -> Iterable[Body]:
        return self._held or _bodies(self._header, self._records())

    def _survey(self, body: Body) -> None:
        self.rows += len(body.lines)
        if body.lines:
            cells = [column[-1].as_py() for column in body.table.columns]
            self._last = Record(body.lines[-1], cells)
        self.faults += len(body.faults)
        self.first_fault = self.first_fault or next(iter(body.faults.values()), None)
        self._empty_rows += len(body.empty_lines)
        self._first_empty = [*self._first_empty, *body.empty_lines][:LINES_NAMED]
        for place, column in enumerate(body.table.columns):
            if place not in self._used and pc.any(pc.not_equal(column, "")).as_py():
                self._used.add(place)
            for pattern in self.matches:
                matching = pc.match_substring_regex(column, pattern)
                self.matches[pattern] += pc.sum(matching, min_count=0).as_py()

    def _ends_in_a_total(self) -> bool:
        if self.rows < 3 or not any(TOTAL.fullmatch(cell.strip()) for cell in self._last.cells):
            return False
        sums = last = np.zeros(len(self._last.cells))
        for body in self._bodies():
            values = np.array([numbers.parse(column).values for column in body.table.columns])
            sums, last = sums + np.nansum(values, axis=1), values[:, -1]
        return bool((np.isclose(last, sums - last, 1e-3, 0) & (last != 0)).any())


def _bodies(header: Record, records: Iterable[tuple[int, list[str]]]) -> Iterator[Body]:
    """At least one, and none that is empty but the first. Empty rows at the end do not count."""
    width, rows, is_first = len(header.cells), _rows(header, records), True
    while True:
        chunks: list[list[pa.Array]] = [[] for _ in range(width)]
        body, size = Body(pa.table({}), [], [], {}), 0
        while len(body.lines) < CHUNK_ROWS and size < CHUNK_BYTES:
            if not (some := list(islice(rows, ROWS_AT_ONCE))):
                break
            lines, cells, empty_lines, faults = zip(*some, strict=True)
            body.lines.extend(lines)
            body.empty_lines.extend(chain.from_iterable(empty_lines))
            body.faults.update({line: why for line, why in zip(lines, faults, strict=True) if why})
            for column, own in zip(chunks, zip(*cells, strict=False), strict=False):
                column.append(pa.array(own, pa.large_string()))
                size += column[-1].nbytes
        if not (body.lines or is_first):
            return
        columns = [pa.chunked_array(each, pa.large_string()).combine_chunks() for each in chunks]
        yield body._replace(table=pa.table(columns, header.cells))
        is_first = False


def _rows(
    header: Record, records: Iterable[tuple[int, list[str]]]
) -> Iterator[tuple[int, list[str], Sequence[int], str | None]]:
    """Each row's line, its cells, the empty lines just above it, and what is wrong with it."""
    width, empty_lines = len(header.cells), list[int]()
    for line, cells in records:
        if cells == header.cells and width > 1:
            continue  # Files joined end to end repeat their header.
        is_filled = (cells and cells[0].strip()) or any(map(str.strip, cells))
        # With one column, "" is how writers tell an empty cell from an empty line.
        if not (is_filled or (width == 1 and cells == [""])):
            empty_lines.append(line)
            continue
        fault = cells.fault if isinstance(cells, Broken) else None
        if len(cells) != width and (len(cells) < width or any(map(str.strip, cells[width:]))):
            found = counted(len(cells), "cell")
            fault = fault or f"line {line} has {found}, and the header has {width}"
            padded = [*cells, *[""] * (width - len(cells))]
            cells = [*padded[: width - 1], ",".join(padded[width - 1 :])]
        yield line, cells, empty_lines or (), fault
        if empty_lines:
            empty_lines = []


def _holds_a_heading(record: Record, sample: list[Record], expected: set[str]) -> bool:
    """Whether a cell is an expected heading, and not a value that is spelt like one."""
    for column, cell in enumerate(record.cells):
        if len(cell) > 1_000 or folded(cell) not in expected:
            continue
        others = [r for r in sample if len(r.cells) == len(record.cells) and r != record]
        above = [r for r in others if r.line < record.line and r.filled >= record.filled]
        is_repeated = any(r.cells[column] == cell and r.cells != record.cells for r in others)
        if not (above and is_repeated) and len(above) <= MAX_FULL_LINES_ABOVE:
            return True
    return False
