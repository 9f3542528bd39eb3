"""What a cell means as text or as a label, however its file typed it."""

import json
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MISSING_WORDS = (
    *("", "na", "n/a", "n.a.", "nan", "nat", "<na>", "null", "\\n", "none", "missing", "unknown"),
    *("?", ".", "-", "--", "\u2013", "\u2014", "inf", "-inf", "infinity", "-infinity"),
    *("#n/a", "#div/0!", "#value!", "#ref!", "#num!"),
)
YES = ("yes", "y", "true", "t", "1", "1.0")
NO = ("no", "n", "false", "f", "0", "0.0")
ANSWERS = dict.fromkeys(YES, True) | dict.fromkeys(NO, False)
BINARY = (pa.binary(), pa.large_binary())
JSON = pa.json_()
"""The type of a column whose values have no one type of Arrow's."""


class Parsed(NamedTuple):
    values: np.ndarray
    """NaN where a cell is missing or unreadable."""
    is_unreadable: np.ndarray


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


def as_json(values: Sequence[object]) -> pa.Array:
    encode = json.JSONEncoder(ensure_ascii=False, default=str).encode
    return pa.array([None if value is None else encode(value) for value in values], JSON)


def values_of(column: pa.ChunkedArray) -> list[Any]:
    values: list[Any] = column.to_pylist()
    return [each and json.loads(each) for each in values] if column.type == JSON else values


def tidy(value: object) -> str:
    """Even out only what cannot be seen: outer spaces and Unicode form."""
    return unicodedata.normalize("NFC", as_text(value)).strip()


def tidy_column(column: pa.ChunkedArray) -> pa.Array:
    """`tidy` of each cell. Arrow does it where that is the same, which is far quicker."""
    if not (is_string(column) or pa.types.is_integer(column.type) or column.type == pa.null()):
        return pa.array([tidy(value) for value in values_of(column)], pa.large_string())
    cells = pc.utf8_trim_whitespace(column.cast(pa.large_string()).fill_null("")).combine_chunks()
    unusual = pc.invert(pc.string_is_ascii(cells))
    if not unusual.true_count:
        return cells
    return pc.replace_with_mask(cells, unusual, mapped(tidy, cells.filter(unusual)))


def mapped(
    function: Callable[[str], object], cells: pa.Array, kind: pa.DataType | None = None
) -> pa.Array:
    """A function of each cell, called once for each distinct one."""
    encoded = cells.dictionary_encode()
    results = [function(cell) for cell in encoded.dictionary.to_pylist()]
    return pa.array(results, kind or pa.large_string()).take(encoded.indices)


def is_string(column: pa.ChunkedArray) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def is_list(column: pa.ChunkedArray) -> bool:
    return hasattr(column.type, "value_field")


def says_missing(cells: pa.Array) -> np.ndarray:
    """Among numbers and dates, these words stand for no value. Elsewhere they are just words."""
    return mask_of(pc.is_in(pc.utf8_lower(cells), pa.array(MISSING_WORDS, cells.type)))


def are_answers(spellings: Collection[str]) -> bool:
    """Whether these are all yes or no, with both there. Beside T and F, an N is something else."""
    words = {spelling.lower() for spelling in spellings}
    opposites, initials = {"y": "n", "n": "y", "t": "f", "f": "t"}, {word[:1] for word in words}
    are_paired = all(opposites[word] in initials for word in words & set(opposites))
    return are_paired and {ANSWERS.get(word) for word in words} == {True, False}


def mask_of(flags: pa.Array) -> np.ndarray:
    return np.asarray(flags.to_numpy(zero_copy_only=False))


def column_of(values: Sequence[object]) -> pa.Array:
    """Keep a column's type where it has one. A column of mixed types is text."""
    with suppress(pa.ArrowException, OverflowError):
        column = pa.array(values, from_pandas=True)
        # Parquet cannot hold an empty record, and Arrow cannot read pandas' own types.
        if not re.search("struct<>|extension<", str(column.type)):
            return column
    return pa.array([_unambiguous(value) or None for value in values], pa.large_string())


def _unambiguous(value: object) -> str:
    """As text, a typed 1.234 could pass for a thousand."""
    is_number, text = isinstance(value, float | Decimal), as_text(value)
    return text + "0" * bool(is_number and re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", text))


def matrix_of(labels: np.ndarray) -> np.ndarray:
    return np.array(labels.tolist(), float).reshape(len(labels), -1)
