"""What a cell means as text or as a label, however its file typed it."""

import json
import math
import unicodedata
from collections.abc import Sequence
from contextlib import suppress

import pyarrow as pa


def as_text(value: object) -> str:
    """Missing and non-finite values are empty, and a typed whole number has no ".0"."""
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return str(value)


def tidy(value: object) -> str:
    """Even out only what cannot be seen: outer spaces and Unicode form."""
    return unicodedata.normalize("NFC", as_text(value)).strip()


def tidy_column(column: pa.ChunkedArray) -> list[str]:
    return [tidy(value) for value in column.to_pylist()]


def column_of(values: Sequence[object]) -> pa.Array:
    """Keep a column's type where it has one. A column of mixed types is text."""
    with suppress(pa.ArrowException, OverflowError):
        column = pa.array(values, from_pandas=True)
        if "struct<>" not in str(column.type):  # Parquet cannot hold an empty record.
            return column
    return pa.array([as_text(value) or None for value in values], pa.large_string())


def is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text.replace(",", ".")))
    except ValueError:
        return False
