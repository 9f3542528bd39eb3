"""Numbers as people write them: 1,234.5 or 1.234,5, with a currency sign, or as a percentage."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topwork.finetune.data.cells import Parsed, is_string, mask_of, says_missing, tidy_column
from topwork.finetune.errors import InputError
from topwork.finetune.examples import Examples, Notation
from topwork.finetune.recipe import Decimal

SPACES = " '\u2019"
CURRENCY = r"\s*(\p{Sc}|\b(USD|EUR|GBP|CHF)\b)\s*"
MARKS: dict[Decimal, tuple[str, str]] = {"point": (".", ","), "comma": (",", ".")}
"""The decimal mark, and the mark that then groups the thousands."""
CELLS_SAMPLED = 5_000
FEWEST_GROUPED = 50


def read(examples: Examples, name: str, notation: Notation) -> Parsed:
    column = examples.table[name]
    if not is_string(column):
        return parse(column, "point")
    if _first_ambiguous(column) is None:
        return parse(column, decimal_shown(column) or "point")
    shown = examples.shown(_decimal_of, name) or examples.shown(_ByContext(notation), name)
    return parse(column, shown or "point")


def _decimal_of(examples: Examples, name: str) -> Decimal | None:
    return decimal_shown(examples.table[name])


@dataclass(frozen=True)
class _ByContext:
    notation: Notation

    def __call__(self, examples: Examples, name: str) -> Decimal | None:
        row = _first_ambiguous(examples.table[name])
        return None if row is None else _decimal_by_context(examples, name, row, self.notation)


def parse(column: pa.ChunkedArray, decimal: Decimal = "point") -> Parsed:
    """A cell that makes sense only with the other decimal mark is read with that."""
    if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
        values = column.cast(pa.float64(), safe=False).to_numpy()
        return Parsed(np.where(np.isfinite(values), values, np.nan), np.zeros(len(column), bool))
    cells = tidy_column(column)
    is_missing = says_missing(cells)
    values = np.full(len(cells), np.nan)
    if decimal == "point":
        with suppress(pa.ArrowInvalid):  # Plain numbers need none of the slow patterns.
            values[~is_missing] = cells.filter(~is_missing).cast(pa.float64()).to_numpy()
    for each in sorted(MARKS, key=lambda mark: mark != decimal):
        rest = np.isnan(values) & ~is_missing
        distinct = cells.filter(rest).dictionary_encode()
        values[rest] = _values(distinct.dictionary, each)[distinct.indices.to_numpy()]
    values[np.isinf(values)] = np.nan
    return Parsed(values, np.isnan(values) & ~is_missing)


def decimal_shown(column: pa.ChunkedArray) -> Decimal | None:
    """The mark with which more of the cells are numbers."""
    sample = tidy_column(column.filter(_has_mark(column))[:CELLS_SAMPLED])
    points, commas = (np.isfinite(_values(sample, mark)).sum() for mark in MARKS)
    if points == commas or max(points, commas) < len(sample) / 2:
        return None
    return "point" if points > commas else "comma"


def decimal_of_table(table: pa.Table) -> Decimal | None:
    columns = (column for column in table[:CELLS_SAMPLED].columns if is_string(column))
    shown = set(map(decimal_shown, columns)) - {None}
    return shown.pop() if len(shown) == 1 else None


def _decimal_by_context(examples: Examples, name: str, row: int, notation: Notation) -> Decimal:
    if notation.decimal and notation.separator == examples.separator:
        return notation.decimal
    cell, column = examples.table[name][row].as_py(), examples.table[name]
    # Programs that write decimal commas seldom separate cells with commas.
    if examples.separator in (",", None) and "," not in cell:
        return "point"
    if decimal := decimal_of_table(examples.table):
        return decimal
    if examples.separator == "," or (examples.separator != ";" and "," not in cell):
        return "point"
    # Fixed decimals would be on every number, and trimmed ones would not all have three digits.
    is_marked = mask_of(_has_mark(column))
    if is_marked.sum() >= FEWEST_GROUPED and (parse(column.filter(~is_marked)).values > 0).any():
        return "point" if "," in cell else "comma"
    raise InputError(
        f"{examples.cite(name, row)}, and nothing in the file shows whether its mark is a decimal "
        "one or groups the thousands. Write such numbers with no thousands mark or with a fourth "
        "decimal, or train with --decimal point or --decimal comma."
    )


def _first_ambiguous(column: pa.ChunkedArray) -> int | None:
    rows = np.flatnonzero(mask_of(_has_mark(column)))[:CELLS_SAMPLED]
    with_point, with_comma = (_values(tidy_column(column.take(rows)), mark) for mark in MARKS)
    differing = rows[np.abs(with_point - with_comma) > 0]
    return int(differing[0]) if len(differing) else None


def _has_mark(column: pa.ChunkedArray) -> pa.Array:
    return pc.or_(*(pc.match_substring(column, mark) for mark in ".,")).fill_null(False)


def _values(cells: pa.Array, decimal: Decimal) -> np.ndarray:
    mark, grouping = MARKS[decimal]
    gap = f"[{grouping}{SPACES}]"
    whole = rf"([1-9]\d{{0,2}}({gap}\d{{2,3}})*{gap}\d{{3}}|\d+)"
    number = rf"^[+-]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?\s?%?$"
    cells = pc.utf8_normalize(cells, "NFKC")  # Full-width digits, and every kind of space.
    cells = pc.replace_substring(pc.replace_substring_regex(cells, CURRENCY, ""), "\u2212", "-")
    cells = pc.replace_substring_regex(cells, r"^\((.*)\)$", r"-\1")  # As accountants write a loss.
    cells = pc.if_else(pc.match_substring_regex(cells, number), cells, None)
    plain = pc.replace_substring(pc.replace_substring_regex(cells, f"{gap}|[%\\s]", ""), mark, ".")
    values = plain.cast(pa.float64()).to_numpy(zero_copy_only=False)
    return np.where(mask_of(pc.ends_with(cells, "%").fill_null(False)), values / 100, values)
