"""CSV and TSV as people save them: any separator, a title above the header, stray quotes."""

import csv
import io
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import pyarrow.compute as pc

from topwork.finetune.data import grids
from topwork.finetune.data.files import MOST_CELL_CHARACTERS, File, check_width, text_of
from topwork.finetune.data.grids import Body, Damaged, Record
from topwork.finetune.errors import InputError
from topwork.finetune.examples import Examples

SEPARATORS = ",;\t|"
ONE_COLUMN = "\x1f"
"""A separator that never occurs, so that the commas in a list of texts are just commas."""
CHARACTERS_SAMPLED = 2**22
LONGEST_LINE = 2**26


class Layout(NamedTuple):
    separator: str
    header: Record
    is_spaced: bool
    """Whether a space follows each separator."""


def read(file: File) -> Examples:
    """Every cell stays text, as typed."""
    csv.field_size_limit(MOST_CELL_CHARACTERS)
    _check_lines(file)
    data = text_of(file).encode()
    top = _lines(data).readlines(CHARACTERS_SAMPLED)
    if not any(line.strip(SEPARATORS + " \r\n") for line in top):
        raise InputError(f"{file.name} is empty. It needs a header and at least one row.")
    layout = _layout(top, file)
    check_width(file.name, len(layout.header.cells))
    try:
        body = _body(data, layout)
    except Damaged as fault:
        raise InputError(
            f"{file.name} is damaged: {fault}. A cell that holds the separator, a quote or a line "
            "break must be in double quotes, with its own quotes doubled."
        ) from None
    title = next(filter(None, map(str.strip, top[: layout.header.line - 1])), "")
    examples = grids.examples(file.name, layout.header, title, body, "line")
    return replace(examples, separator=layout.separator)


def _check_lines(file: File) -> None:
    """Before the file is decoded, which would take several times its size in memory."""
    with file.path.open("rb") as stream:
        while len(block := stream.read(LONGEST_LINE)) == LONGEST_LINE:
            if b"\n" not in block and b"\r" not in block:
                raise InputError(
                    f"{file.name} has a line of {LONGEST_LINE >> 20} MiB or more, over the limit "
                    f"of {MOST_CELL_CHARACTERS:,} characters to a cell. Shorten it."
                )


def _lines(data: bytes) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")


def _layout(lines: list[str], file: File) -> Layout:
    candidates = [
        (evidence, separator, header)
        for separator in (*SEPARATORS, ONE_COLUMN)
        for evidence, header in grids.headers(
            _sample(lines, separator), file.expected, may_be_narrow=separator == ONE_COLUMN
        )
    ]
    _, separator, header = max(candidates, default=(None, ",", Record(1, [lines[0].strip()])))
    return Layout(separator, header, f"{separator} " in lines[header.line - 1])


def _sample(lines: list[str], separator: str) -> Iterator[Record]:
    with suppress(Damaged):
        yield from map(Record._make, _records(lines, separator, strict=False, spaced=True))


def _body(data: bytes, layout: Layout) -> Body:
    """Read quotes as CSV defines them, or as ordinary characters where only that makes sense."""
    try:
        body = _parsed(data, layout, quotes=True)
    except Damaged:
        with suppress(Damaged):
            return _parsed(data, layout, quotes=False)
        raise
    # In a plain TSV, two stray quotes can pass for one cell that swallows the rows between them.
    if layout.separator == "\t" and _cells_matching(body, "\t"):
        with suppress(Damaged):
            return _parsed(data, layout, quotes=False)
    return body


def _parsed(data: bytes, layout: Layout, *, quotes: bool) -> Body:
    above = layout.header.line - 1
    records = _records(
        _lines(data), layout.separator, above, quotes=quotes, spaced=layout.is_spaced
    )
    header = Record._make(next(records))
    if not quotes and header.cells != layout.header.cells:
        raise Damaged("its header is in quotes")
    body = grids.body(header, records)
    if not quotes and _cells_matching(body, '^".*"$') > max(1, len(body.lines) / 10):
        raise Damaged("its cells are in quotes")
    return body


def _cells_matching(body: Body, pattern: str) -> int:
    matches = (pc.match_substring_regex(column, pattern) for column in body.table.columns)
    return sum(pc.sum(each).as_py() or 0 for each in matches)


def _records(
    lines: Iterable[str],
    separator: str,
    skip: int = 0,
    *,
    quotes: bool = True,
    strict: bool = True,
    spaced: bool = False,
) -> Iterator[tuple[int, list[str]]]:
    """Plain tuples, which are much quicker to make than records."""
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
            yield line, cells
            line = skip + reader.line_num + 1
    except csv.Error as error:
        is_long = "limit" in str(error)
        reason = f"a cell is over the limit of {MOST_CELL_CHARACTERS:,} characters"
        raise Damaged(
            f"the record at line {line} cannot be read ({reason if is_long else error})"
        ) from None
