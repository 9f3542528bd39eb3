"""Excel workbooks."""

import re
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topwork.finetune.core.errors import InputError, first_line, quoted
from topwork.finetune.data.examples import folded
from topwork.finetune.data.readers import archives, grids
from topwork.finetune.data.readers.files import File
from topwork.finetune.data.readers.grids import Record
from topwork.finetune.data.schema.numbers import NumberParser
from topwork.finetune.data.streams import Stream

MAX_CELLS = 50_000_000
FILLED_CELL = re.compile(rb'<(?:\w+:)?c r="([A-Z]+)(\d+)"[^>/]*>')


def read(file: File) -> Stream:
    """The sheet that is named, or else the only one that has an expected heading."""
    import fastexcel

    try:
        _check_extent(file)
        book = fastexcel.read_excel(file.path)
        names = [
            n for n in book.sheet_names if file.sheet is None or folded(n) == folded(file.sheet)
        ]
        if not names:
            raise InputError(f"{file.name} names no sheet. They are {quoted(book.sheet_names)}.")
        sheets = {name: _cells(book, name) for name in names}
    except (fastexcel.FastExcelError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{file.name} cannot be read as a workbook ({first_line(error)}). Save it again."
        ) from None
    sheet, header = _choose(file, sheets)
    above = (record for record in _records(sheet[: header.line - 1]) if record.filled)
    title = next((" ".join(record.cells).strip() for record in above), "")
    below = (record for record in _records(sheet) if record.line > header.line)
    stream = grids.Grid(header, lambda: below, hold=True).stream(file.name, title, "row")
    return stream.map(lambda examples: replace(examples, is_workbook=True))


def _cells(book: Any, name: str) -> pa.RecordBatch:
    """As text. The library writes only nine decimals, so numbers that lose by it are mended."""
    texts, floats = (
        book.load_sheet(name, header_row=None, skip_rows=0, dtypes=kind).to_arrow()
        for kind in ("string", "float")
    )
    for place, (column, numeric) in enumerate(zip(texts.columns, floats.columns, strict=True)):
        exact = numeric.to_numpy(zero_copy_only=False)
        written = NumberParser().parse(pa.chunked_array([column])).values
        is_lost = np.abs(written - exact) > 1e-13 * np.abs(exact)
        mended = pa.array([f"{value:.15g}" for value in exact[is_lost]], column.type)
        texts = texts.set_column(place, str(place), pc.replace_with_mask(column, is_lost, mended))
    return texts


def _choose(file: File, sheets: dict[str, pa.RecordBatch]) -> tuple[pa.RecordBatch, Record]:
    found = {
        name: max(candidates)
        for name, sheet in sheets.items()
        if (candidates := list(grids.headers(_records(sheet), file.expected, may_be_narrow=True)))
    }
    if not found:
        raise InputError(f"{file.name} is empty. It needs a header and at least one row.")
    # A cover sheet may mention the heading, but is no table of it.
    ranks = {name: min(evidence.headings_filled, 2) for name, (evidence, _) in found.items()}
    first, *others = (name for name in found if ranks[name] == max(ranks.values()))
    if others:
        raise InputError(
            f"The sheets {quoted([first, *others])} of {file.name} could each be the data. "
            f'Join them, or name one, as in "{file.name}#{first}".'
        )
    return sheets[first], found[first][1]


def _records(sheet: pa.RecordBatch) -> Iterator[Record]:
    for start in range(0, len(sheet), grids.ROWS_AT_ONCE):
        some = sheet[start : start + grids.ROWS_AT_ONCE]
        columns = [column.cast(pa.string()).fill_null("").to_pylist() for column in some.columns]
        for line, cells in enumerate(zip(*columns, strict=True), start + 1):
            yield Record(line, list(cells))


def _check_extent(file: File) -> None:
    """The reader sets room aside for every cell up to the farthest filled one."""
    names = [member.filename for member in archives.zip_members(file)]
    with zipfile.ZipFile(file.path) as archive:
        for name in filter(re.compile(r"worksheets/[^/]+\.xml").search, names):
            columns, rows = {b"A"}, 0
            for cell in FILLED_CELL.finditer(archive.read(name)):
                columns.add(cell[1])
                rows = int(cell[2])
            widest = max(columns, key=_column_number)
            if _column_number(widest) * rows > MAX_CELLS:
                raise InputError(
                    f"A sheet of {file.name} reaches column {widest.decode()} and row "
                    f"{rows:,}, over the limit of {MAX_CELLS:,} cells. Clear any stray cells, "
                    "or save it as CSV."
                )


def _column_number(letters: bytes) -> int:
    return sum((letter - 64) * 26**place for place, letter in enumerate(letters[::-1]))
