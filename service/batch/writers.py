"""Tables to files. A file appears whole, or not at all."""

import csv
import json
import math
import os
import re
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from topwork.finetune.data.cells import as_text
from topwork.finetune.errors import InputError, listed

ROWS_AT_ONCE = 10_000
FORMULA = re.compile(r"\s*[=+\-@].|[\t\r]", re.DOTALL)
PLAIN_NUMBER = re.compile(r"\s*[+-]?[\d.,]+(e[+-]?\d+)?%?\s*", re.IGNORECASE)


def _write_delimited(table: pa.Table, path: Path, separator: str) -> None:
    table = _without_bytes(table)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=separator)
        writer.writerow(map(_inert, table.column_names))
        for batch in table.to_batches(ROWS_AT_ONCE):
            columns = [map(_inert, column.to_pylist()) for column in batch.columns]
            writer.writerows(zip(*columns, strict=True))


def _write_json_lines(table: pa.Table, path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for batch in _without_bytes(table).to_batches(ROWS_AT_ONCE):
            for row in batch.to_pylist():
                finite = {name: None if _is_not_finite(v) else v for name, v in row.items()}
                file.write(json.dumps(finite, ensure_ascii=False, default=str) + "\n")


WRITERS: dict[str, Callable[[pa.Table, Path], None]] = {
    ".csv": lambda table, path: _write_delimited(table, path, ","),
    ".tsv": lambda table, path: _write_delimited(table, path, "\t"),
    ".jsonl": _write_json_lines,
    ".parquet": pq.write_table,
}


def writer_for(path: Path) -> Callable[[pa.Table, Path], None]:
    if path.suffix.lower() not in WRITERS:
        raise InputError(f"--out {path} must end in one of {listed(WRITERS)}.")
    return WRITERS[path.suffix.lower()]


def write_table(table: pa.Table, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        writer_for(path)(table, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _inert(value: object) -> str:
    """A spreadsheet would run a cell such as =A1. After an apostrophe it is text."""
    are_labels = isinstance(value, list) and all(isinstance(each, str) for each in value)
    text = "|".join(value) if isinstance(value, list) and are_labels else as_text(value)
    return f"'{text}" if FORMULA.match(text) and not PLAIN_NUMBER.fullmatch(text) else text


def _without_bytes(table: pa.Table) -> pa.Table:
    """Text formats cannot hold images."""
    return table.select([field.name for field in table.schema if "binary" not in str(field.type)])


def _is_not_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)
