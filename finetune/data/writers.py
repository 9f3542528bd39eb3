"""Tables to files, a chunk at a time."""

import csv
import json
import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from topwork.finetune.core.atomic import drafted
from topwork.finetune.core.errors import InputError, listed
from topwork.finetune.data.cells import BINARY, as_text, is_string, values_of

ROWS_AT_ONCE = 2_048
FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20].|[\t\r]", re.DOTALL)
PLAIN_NUMBER = re.compile(r"\s*[+-]?[\d.,]+(e[+-]?\d+)?%?\s*", re.IGNORECASE)

Write = Callable[[pa.Table], None]
Writer = Callable[[Path, pa.Schema], AbstractContextManager[Write]]


@contextmanager
def _delimited(separator: str, path: Path, schema: pa.Schema) -> Iterator[Write]:
    names = _without_bytes(schema)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=separator)
        writer.writerow(map(_inert, names))

        def write(table: pa.Table) -> None:
            for batch in table.select(names).to_batches(ROWS_AT_ONCE):
                writer.writerows(zip(*map(_cells, batch.columns), strict=True))

        yield write


@contextmanager
def _json_lines(path: Path, schema: pa.Schema) -> Iterator[Write]:
    names = _without_bytes(schema)
    encode = json.JSONEncoder(ensure_ascii=False, default=str).encode
    with path.open("w", encoding="utf-8", newline="\n") as file:

        def write(table: pa.Table) -> None:
            for batch in table.select(names).to_batches(ROWS_AT_ONCE):
                for row in zip(*map(values_of, batch.columns), strict=True):
                    file.write(encode(dict(zip(names, map(_finite, row), strict=True))) + "\n")

        yield write


@contextmanager
def _parquet(path: Path, schema: pa.Schema) -> Iterator[Write]:
    with pq.ParquetWriter(path, schema) as writer:
        yield writer.write_table
    # Arrow would keep the buffers of every column, and PyTorch cannot reuse them.
    pa.default_memory_pool().release_unused()


WRITERS: dict[str, Writer] = {
    ".csv": partial(_delimited, ","),
    ".tsv": partial(_delimited, "\t"),
    ".jsonl": _json_lines,
    ".parquet": _parquet,
}


def writer_for(path: Path) -> Writer:
    if path.suffix.lower() not in WRITERS:
        raise InputError(f"--out {path} must end in one of {listed(WRITERS)}.")
    return WRITERS[path.suffix.lower()]


@contextmanager
def writing(path: Path, schema: pa.Schema, scratch: Path | None = None) -> Iterator[Write]:
    """The file appears whole, or not at all."""
    with drafted(path, scratch) as draft:
        with writer_for(path)(draft, schema) as write:
            yield write
        with draft.open("rb+") as file:
            os.fsync(file.fileno())


def write_table(table: pa.Table, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with writing(path, table.schema) as write:
        write(table)


def _cells(column: pa.Array) -> list[str]:
    if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
        return list(map(as_text, column.to_pylist()))
    if not is_string(column):
        return list(map(_inert, values_of(column)))
    column = column.fill_null("")
    cells: list[str] = column.to_pylist()
    is_surely_inert = pc.match_substring_regex(column, r"^([\pL\d]|-[\d.]+$|$)")
    for row in np.flatnonzero(pc.invert(is_surely_inert)):
        cells[row] = _inert(cells[row])
    return cells


def _inert(value: object) -> str:
    """A spreadsheet would run a cell such as =A1. After an apostrophe it is text."""
    are_labels = isinstance(value, list) and all(isinstance(each, str) for each in value)
    text = "|".join(value) if isinstance(value, list) and are_labels else as_text(value)
    return f"'{text}" if FORMULA.match(text) and not PLAIN_NUMBER.fullmatch(text) else text


def _without_bytes(schema: pa.Schema) -> list[str]:
    """Text formats cannot hold images."""
    return [field.name for field in schema if not _holds_bytes(field.type)]


def _holds_bytes(kind: pa.DataType) -> bool:
    inner = (kind.field(place).type for place in range(kind.num_fields))
    return kind in BINARY or any(map(_holds_bytes, inner))


def _finite(value: object) -> object:
    """JSON has no NaN and no infinity."""
    if isinstance(value, list):
        return list(map(_finite, value))
    if isinstance(value, dict):
        return {name: _finite(each) for name, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
