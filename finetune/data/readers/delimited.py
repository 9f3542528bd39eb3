"""CSV and TSV as people save them: any separator, a title above the header, stray quotes."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice, takewhile
from typing import Literal, NamedTuple

from topwork.finetune.core.errors import InputError
from topwork.finetune.data.readers import files, grids
from topwork.finetune.data.readers.files import MAX_CELL_CHARACTERS, MAX_LINE_BYTES, File
from topwork.finetune.data.readers.grids import Broken, Grid, Record
from topwork.finetune.data.streams import Stream

SEPARATORS = ",;\t|"
ONE_COLUMN = "\x1f"
"""A separator that never occurs, so that the commas in a list of texts are just commas."""
CHARACTERS_SAMPLED = 2**22
MAX_LINES_REREAD = 2_000_000
IN_QUOTES = '^".*"$'


class Layout(NamedTuple):
    separator: str
    header: Record
    is_spaced: bool
    """Whether a space follows each separator."""


def read(file: File) -> Stream:
    """Every cell stays text, as typed."""
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    _check_lines(file)
    with file.opened() as lines:
        top = lines.readlines(CHARACTERS_SAMPLED)
    if not any(line.strip(SEPARATORS + " \r\n") for line in top):
        raise InputError(f"{file.name} is empty. It needs a header and at least one row.")
    layout = _layout(top, file)
    files.check_width(file.name, len(layout.header.cells))
    grid = _grid(file, layout)
    if grid.faults and (not file.is_streamed or grid.faults > max(1, grid.rows / 2)):
        raise InputError(
            f"{file.name} is damaged: {grid.first_fault}. A cell that holds the separator, a quote "
            "or a line break must be in double quotes, with its own quotes doubled."
        )
    title = next(filter(None, map(str.strip, top[: layout.header.line - 1])), "")
    stream = grid.stream(file.name, title, "line")
    return stream.map(lambda examples: replace(examples, separator=layout.separator))


def _check_lines(file: File) -> None:
    """Before any is decoded, which would take several times its size in memory."""
    with file.path.open("rb") as stream:
        while len(block := stream.read(MAX_LINE_BYTES)) == MAX_LINE_BYTES:
            if b"\n" not in block and b"\r" not in block:
                raise InputError(
                    f"{file.name} has a line of {MAX_LINE_BYTES >> 20} MiB or more, over the limit "
                    f"of {MAX_CELL_CHARACTERS:,} characters to a cell. Shorten it."
                )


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
    records = _records(lines, separator, strict=False, spaced=True)
    return map(Record._make, takewhile(lambda each: not isinstance(each[1], Broken), records))


def _grid(file: File, layout: Layout) -> Grid:
    """Read quotes as CSV defines them, or as ordinary characters where only that makes sense."""

    def records(quotes: bool) -> Iterator[tuple[int, list[str]]]:
        above, separator = layout.header.line - 1, layout.separator
        with file.opened() as lines:
            yield from _records(lines, separator, above, quotes=quotes, spaced=layout.is_spaced)

    def grid(quotes: bool, patterns: list[str]) -> Grid:
        header, hold = Record._make(next(records(quotes))), not file.is_streamed
        return Grid(header, lambda: islice(records(quotes), 1, None), hold=hold, patterns=patterns)

    # In a plain TSV, two stray quotes can pass for one cell that swallows the rows between them.
    proper = grid(True, ["\t"] if layout.separator == "\t" else [])
    is_doubtful = proper.faults or any(proper.matches.values())
    if not is_doubtful or next(records(False))[1] != layout.header.cells:
        return proper
    plain = grid(False, [IN_QUOTES])
    is_sound = not plain.faults and plain.matches[IN_QUOTES] <= max(1, plain.rows / 10)
    return plain if is_sound else proper


def _records(
    lines: Iterable[str],
    separator: str,
    skip: int = 0,
    *,
    quotes: bool = True,
    strict: bool = True,
    spaced: bool = False,
) -> Iterator[tuple[int, list[str]]]:
    """Plain tuples, which are much quicker to make than records.

    Each line of a record that cannot be parsed is Broken, since none can be trusted to be a row.
    A quote that is never closed costs only its own line.
    """
    unread, line = islice(lines, skip, None), skip + 1
    again, taken, reread = deque[str](), list[str](), 0

    def remembered() -> Iterator[str]:
        while again:
            taken.append(again.popleft())
            yield taken[-1]
        for each in unread:
            taken.append(each)
            yield each

    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    parse = partial(csv.reader, delimiter=separator, strict=strict, skipinitialspace=spaced)
    while True:
        try:
            for cells in parse(remembered(), quoting=quoting):
                yield line, cells
                line += len(taken)
                taken.clear()
            return
        except csv.Error as error:
            too_long = f"a cell is over the limit of {MAX_CELL_CHARACTERS:,} characters"
            reason = too_long if "limit" in str(error) else error
            fault = f"the record at line {line} cannot be read ({reason})"
        # It ran on to the end, or to a quote that opens a later cell.
        opening = re.search(f'(^|{re.escape(separator)}) ?"', taken[-1])
        is_open = bool(opening) or '"' not in "".join(taken[1:])
        count = 1 if is_open and (reread := reread + len(taken)) < MAX_LINES_REREAD else len(taken)
        for each in taken[:count]:
            yield line, Broken(each.rstrip("\r\n")[:MAX_CELL_CHARACTERS], fault)
            line += 1
        again.extendleft(reversed(taken[count:]))
        taken.clear()
