"""CSV and TSV as people save them: any separator, a title above the header, empty rows."""

import csv
import io
import math
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import charset_normalizer
import pyarrow as pa

from topwork.finetune.errors import InputError, counted, listed
from topwork.finetune.events import notice
from topwork.finetune.examples import Examples, folded

ENCODINGS = ["utf_8", "utf_16", "cp1252"]
GARBLED = re.compile(r"[ÂÃ][^\0-\x7fÀ-ÿ]|â€|ðŸ|(?:([¡-ÿ])(?!\1)){4}")
"""What Windows-1252 makes of damaged UTF-8, and of other alphabets."""
SEPARATORS = ",;\t|"
ONE_COLUMN = "\x1f"
"""A separator that never occurs, so that the commas in a list of texts are just commas."""
RECORDS_SAMPLED = 100
MOST_FULL_LINES_ABOVE = 10
MOST_CELL_CHARACTERS = 10_000_000


class Layout(NamedTuple):
    separator: str
    header_line: int
    header: list[str]


class Evidence(NamedTuple):
    """For a layout, weightiest first. More is better."""

    has_expected_heading: bool
    is_table: bool
    headings_filled: int
    earliness: int
    agreement: float
    """The share of the records below that are as wide as the header."""
    width: int


class Record(NamedTuple):
    line: int
    cells: list[str]


class Damaged(Exception):
    """A record does not fit the header."""


def decode(path: Path) -> str:
    # The first encoding that fits: the library's own ranking takes some UTF-8 for Windows-1252.
    fitting = charset_normalizer.from_path(
        path, cp_isolation=ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    match = min(fitting, key=lambda each: ENCODINGS.index(each.encoding), default=None)
    if match is None or (match.encoding == "cp1252" and _is_garbled(str(match))):
        valid = path.read_bytes().decode(errors="replace").partition("\ufffd")[0]
        raise InputError(
            f"{path} is not UTF-8, UTF-16 or Windows-1252 text: line "
            f"{len((valid + '.').splitlines())} is damaged or in another encoding. "
            "Save it as UTF-8."
        )
    if match.encoding == "cp1252":
        words = (word for word in re.split("[\0-,;]", str(match)) if not word.isascii())
        example = next(words)[:40]
        notice(f'{path} is not valid UTF-8, so it is read as Windows-1252, as in "{example}".')
    return str(match)


def _is_garbled(text: str) -> bool:
    """Western text fits the pattern too, but seldom."""
    unusual = re.findall(r"[^\0-\x7f]+", text)
    return sum(1 for run in unusual if GARBLED.search(run)) > len(unusual) / 4


def read(path: Path, expected: Collection[str]) -> Examples:
    """Every cell stays text, as typed. The `expected` headings help to find the header."""
    csv.field_size_limit(MOST_CELL_CHARACTERS)
    lines = io.StringIO(decode(path), newline="").readlines()
    if not any(line.strip(SEPARATORS + " \r\n") for line in lines):
        raise InputError(f"{path} is empty. It needs a header and at least one row.")
    layout = _layout(lines, {folded(name) for name in expected})
    try:
        records = _body(lines, layout)
    except Damaged as fault:
        raise InputError(
            f"{path} is damaged: {fault}. A cell that holds the separator, a quote or a line "
            "break must be in double quotes, with its own quotes doubled."
        ) from None
    if title := [line.strip() for line in lines[: layout.header_line - 1] if line.strip()]:
        notice(f'The header of {path} is line {layout.header_line}, below "{title[0][:40]}".')
    empty = [record.line for record in records if not record.cells]
    records = [record for record in records if record.cells]
    if between := [line for line in empty if records and line < records[-1].line]:
        notice(f"Skipped {counted(len(between), 'empty row')} of {path} (line {listed(between)}).")
    columns, names = [], []
    for index, name in enumerate(layout.header):
        cells = [record.cells[index] for record in records]
        if name.strip() or any(cells):
            columns.append(pa.array(cells, pa.large_string()))
            names.append(name)
    places = [f"line {record.line}" for record in records]
    return Examples.of(str(path), pa.table(columns, names), places)


def _layout(lines: list[str], expected: set[str]) -> Layout:
    """Find the separator and the header: by an expected heading, or else by the table's shape."""
    candidates = []
    for separator in (*SEPARATORS, ONE_COLUMN):
        sample = [record for record in _sample(lines, separator) if _filled(record)]
        fullest = max(map(_filled, sample), default=0)
        for index, record in enumerate(sample):
            width, below = len(record.cells), sample[index + 1 :] or [record]
            is_named = _holds_a_heading(record, sample, expected)
            is_full = _filled(record) > 1 and _filled(record) * 2 >= fullest
            if separator == ONE_COLUMN or is_full or (is_named and width > 1):
                agreement = sum(len(later.cells) == width for later in below) / len(below)
                # Lines of text are one column only if no separator makes a table of them.
                is_table = width > 1 and agreement > 0.5
                filled = _filled(record) if is_named else 0
                evidence = Evidence(is_named, is_table, filled, -record.line, agreement, width)
                candidates.append((evidence, Layout(separator, record.line, record.cells)))
    return max(candidates)[-1] if candidates else Layout(",", 1, [lines[0].strip()])


def _holds_a_heading(record: Record, sample: list[Record], expected: set[str]) -> bool:
    """Whether a cell is an expected heading, and not a value that is spelt like one."""
    for column, cell in enumerate(record.cells):
        if folded(cell) not in expected:
            continue
        others = [r for r in sample if len(r.cells) == len(record.cells) and r != record]
        above = [r for r in others if r.line < record.line and _filled(r) >= _filled(record)]
        is_repeated = any(r.cells[column] == cell and r.cells != record.cells for r in others)
        if not (above and is_repeated) and len(above) <= MOST_FULL_LINES_ABOVE:
            return True
    return False


def _sample(lines: list[str], separator: str) -> list[Record]:
    records: list[Record] = []
    with suppress(Damaged):
        parsed = _records(lines, separator, strict=False, spaced=True)
        records.extend(islice(parsed, RECORDS_SAMPLED))
    return records


def _body(lines: list[str], layout: Layout) -> list[Record]:
    """Read quotes as CSV defines them, or as ordinary characters where only that makes sense."""
    try:
        records = _rows(lines, layout, quotes=True)
    except Damaged:
        with suppress(Damaged):
            return _rows(lines, layout, quotes=False)
        raise
    # In a plain TSV, two stray quotes can pass for one cell that swallows the rows between them.
    if layout.separator == "\t" and any("\t" in cell for r in records for cell in r.cells):
        with suppress(Damaged):
            return _rows(lines, layout, quotes=False)
    return records


def _rows(lines: list[str], layout: Layout, *, quotes: bool) -> list[Record]:
    width, above = len(layout.header), layout.header_line - 1
    spaced = f"{layout.separator} " in lines[above]
    records = _records(lines, layout.separator, above, quotes=quotes, spaced=spaced)
    header, rows = next(records), []
    if not quotes and header.cells != layout.header:
        raise Damaged("its header is in quotes")
    for record in records:
        # With one column, "" is how writers tell an empty cell from an empty line.
        is_empty_cell = width == 1 and record.cells == [""]
        if record.cells == header.cells and width > 1:
            continue  # Files joined end to end repeat their header.
        if not (_filled(record) or is_empty_cell):
            rows.append(Record(record.line, []))
            continue
        if len(record.cells) < width or any(cell.strip() for cell in record.cells[width:]):
            found = counted(len(record.cells), "cell")
            raise Damaged(f"line {record.line} has {found}, and the header has {width}")
        rows.append(record)
    if not quotes and sum(map(_has_quoted_cell, rows)) > max(1, len(rows) / 10):
        raise Damaged("its cells are in quotes")
    return rows


def _has_quoted_cell(record: Record) -> bool:
    return any(len(cell) > 1 and cell[0] == cell[-1] == '"' for cell in record.cells)


def _records(
    lines: list[str],
    separator: str,
    skip: int = 0,
    *,
    quotes: bool = True,
    strict: bool = True,
    spaced: bool = False,
) -> Iterator[Record]:
    reader = csv.reader(
        islice(lines, skip, None),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        strict=strict,
        skipinitialspace=spaced,
    )
    line = skip + 1
    try:
        for cells in reader:
            yield Record(line, cells)
            line = skip + reader.line_num + 1
    except csv.Error as error:
        raise Damaged(f"the record at line {line} cannot be read ({error})") from None


def _filled(record: Record) -> int:
    return sum(1 for cell in record.cells if cell.strip())
