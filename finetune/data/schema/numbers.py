"""Numbers as people write them: 1,234.5 or 1.234,5, with a currency or a unit, or as 15%."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topwork.finetune.data.cells import (
    JSON,
    Parsed,
    is_string,
    mask_of,
    says_missing,
    tidy,
    tidy_column,
    values_of,
)
from topwork.finetune.data.examples import Examples
from topwork.finetune.data.schema.notation import CELLS_SAMPLED, NotationParser

SPACES = " '\u2019"
CURRENCY = r"(?P<currency>\p{Sc}|\b(?:USD|EUR|GBP|CHF)\b)"
SIGNS = {"USD": "$", "EUR": "€", "GBP": "£"}
MARKS = {"point": (".", ","), "comma": (",", ".")}
"""The decimal mark, and the mark that then groups the thousands."""

MAY_BE_AMBIGUOUS = r"[.,]\d{3}(\D|$)"
PLAIN_BUT_AMBIGUOUS = r"^[+-]?[1-9]\d{0,2}\.\d{3}([eE][+-]?\d+)?$"
BARE = r"^[-+\d.,]*([eE][+-]?\d+)?$"
SUFFIX = r"^(?P<number>.*\d)(?P<suffix>\s*[\pL°\"/][\pL°\"/. ]*[23]?)$"
MAX_UNIT = 16
"""In characters. As a count in the pattern, it would take milliseconds to compile."""
MAGNITUDES = {"k": 1e3, " k": 1e3, "K": 1e3, "M": 1e6, "bn": 1e9, " bn": 1e9}
MAGNITUDES_OF_MONEY = {"k": 1e3, "m": 1e6, "mn": 1e6, "million": 1e6, "b": 1e9, "billion": 1e9}
MIN_SHARE_WITH_THE_UNIT = 0.9
MIN_GROUPED = 50
CELLS_TRIED_FIRST = 16


@dataclass(frozen=True)
class NumberParser(NotationParser):
    CONVENTION: ClassVar[str] = "point"
    AMBIGUITY: ClassVar[str] = (
        "whose mark could be a decimal one or group the thousands. Write such numbers with no "
        "thousands mark or with a fourth decimal, or train with --decimal point or --decimal comma"
    )

    unit: str = ""
    currency: str = ""
    """Where training had one throughout. A later cell may leave either out, but not change it."""

    @classmethod
    def of(cls, column: pa.ChunkedArray) -> Self:
        """For what the column itself shows."""
        if _is_typed(column) or _plain(column) is not None:
            return cls(cls().shown(column))
        cells = _distinct(column)
        if _are_bare(cells):
            return cls(cls().shown(column))
        _, currencies, units, _ = _parts(cells)
        has_digits = mask_of(pc.match_substring_regex(cells, "[1-9]"))
        parser = cls(unit=_usual(units[has_digits]), currency=_usual(currencies[has_digits]))
        return replace(parser, notation=parser.shown(column))

    @classmethod
    def fit(cls, examples: Examples, name: str, stated: str | None, of_table: str | None) -> Self:
        """`of_table` is the notation that the table's columns agree on."""
        column, separator = examples.table[name], examples.separator
        parser = cls.of(column)
        if stated or parser.notation:
            return replace(parser, notation=stated or parser.notation, is_stated=bool(stated))
        if not (is_ambiguous := parser.ambiguous(column)).any():
            return replace(parser, notation=of_table if separator == ";" else None)
        has_comma = "," in tidy(column[int(is_ambiguous.argmax())].as_py())
        # Programs that write decimal commas seldom separate cells with commas.
        if separator in (",", None) and not has_comma:
            return replace(parser, notation="point")
        if of_table or parser.conventional(examples, name)[is_ambiguous].all():
            return replace(parser, notation=of_table or "point")
        # Fixed decimals would be on every number, and trimmed ones would not all have three digits.
        plain = parser.parse(column.filter(~is_ambiguous)).values
        if is_ambiguous.sum() >= MIN_GROUPED and (plain > 0).any():
            return replace(parser, notation="point" if has_comma else "comma")
        return parser

    def parse(self, column: pa.ChunkedArray) -> Parsed:
        values, is_unreadable = self._parse(column)
        if self.unit == "%":  # A spreadsheet keeps 15% as 0.15, but a bare 15 could mean either.
            is_unreadable = is_unreadable | ((np.abs(values) > 1) & ~_has(column, "%"))
        return Parsed(np.where(is_unreadable, np.nan, values), is_unreadable)

    def _parse(self, column: pa.ChunkedArray) -> Parsed:
        decimal = self.notation or self.CONVENTION
        if _is_typed(column):
            values = column.cast(pa.float64(), safe=False).to_numpy()
            finite = np.where(np.isfinite(values), values, np.nan)
            return Parsed(finite, np.zeros(len(column), bool))
        if decimal == "point" and (plain := _plain(column)) is not None:
            return Parsed(plain, np.zeros(len(column), bool))
        cells = _as_cells(column)
        is_missing = says_missing(cells)
        values = np.full(len(cells), np.nan)
        if decimal == "point":
            with suppress(pa.ArrowInvalid):  # Plain numbers need none of the slow patterns.
                values[~is_missing] = cells.filter(~is_missing).cast(pa.float64()).to_numpy()
        for each in sorted(MARKS, key=lambda mark: mark != decimal):
            if (rest := np.isnan(values) & ~is_missing).any():
                distinct = cells.filter(rest).dictionary_encode()
                values[rest] = self._values(distinct.dictionary, each)[distinct.indices.to_numpy()]
        values[np.isinf(values)] = np.nan
        return Parsed(values, np.isnan(values) & ~is_missing)

    def read_rows(self, examples: Examples, name: str) -> tuple[Parsed, np.ndarray]:
        column = examples.table[name]
        is_settled = self.notation == "point" and (self.is_stated or not examples.first_found)
        if is_settled and not self.unit and (plain := _plain(column)) is not None:
            return Parsed(plain, np.zeros(len(plain), bool)), np.zeros(len(plain), bool)
        if examples.is_workbook and self.notation == "comma" and self.shown(column) != "comma":
            # A cell that a workbook holds as a number comes with a point, whatever it looked like.
            as_typed = replace(self, notation="point").parse(column).values
            values, is_unreadable = self.parse(column)
            values = np.where(_has(column, ","), values, as_typed)
            return Parsed(values, is_unreadable), np.zeros_like(is_unreadable)
        return super().read_rows(examples, name)

    def ambiguous(self, column: pa.ChunkedArray) -> np.ndarray:
        if _plain(column) is not None:
            return _has(column, PLAIN_BUT_AMBIGUOUS).copy()
        is_ambiguous = _has(column, MAY_BE_AMBIGUOUS).copy()
        if len(rows := np.flatnonzero(is_ambiguous)):
            distinct = _as_cells(column.take(rows)).dictionary_encode()
            with_point, with_comma = (self._values(distinct.dictionary, mark) for mark in MARKS)
            is_ambiguous[rows] = (np.abs(with_point - with_comma) > 0)[distinct.indices.to_numpy()]
        return is_ambiguous

    def votes(self, column: pa.ChunkedArray) -> Counter[str]:
        if _plain(column) is not None:
            cells = column.unique()
            ambiguous = pc.match_substring_regex(cells, PLAIN_BUT_AMBIGUOUS).true_count
            pointed = pc.match_substring_regex(cells, r"\d\.|\.\d").true_count
            return Counter(point=pointed - ambiguous, comma=0)
        if not (has_mark := _has(column, "[.,]")).any():
            return Counter(point=0, comma=0)
        cells = _distinct(column.filter(has_mark))
        points, commas = (np.isfinite(self._values(cells, mark)) for mark in MARKS)
        are_numbers = max(points.sum(), commas.sum()) >= len(cells) / 2
        return Counter(
            point=int(are_numbers * (points & ~commas).sum()),
            comma=int(are_numbers * (commas & ~points).sum()),
        )

    def conventional(self, examples: Examples, name: str) -> np.ndarray:
        has_comma = _has(examples.table[name], ",")
        return np.where(has_comma, examples.separator == ",", examples.separator != ";")

    def _values(self, cells: pa.Array, decimal: str) -> np.ndarray:
        mark, grouping = MARKS[decimal]
        gap = f"[{grouping}{SPACES}]"
        whole = rf"([1-9]\d{{0,2}}({gap}\d{{2,3}})*{gap}\d{{3}}|\d+)"
        number = rf"^[+-]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?\s?%?$"
        cells, currencies, units, magnitudes = _parts(cells, self.unit)
        cells = pc.if_else(pc.match_substring_regex(cells, number), cells, None)
        plain = pc.replace_substring_regex(cells, f"{gap}|[%\\s]", "")
        values = pc.replace_substring(plain, mark, ".").cast(pa.float64()).to_numpy(False)
        values = np.where(mask_of(pc.ends_with(cells, "%").fill_null(False)), values / 100, values)
        is_ours = (units == "") | (units == self.unit)
        is_ours |= (units == "%") & (not self.unit and not self.currency)
        if self.currency:
            is_ours &= (currencies == "") | (currencies == self.currency)
        return np.where(is_ours, values * magnitudes, np.nan)


def parse(column: pa.ChunkedArray) -> Parsed:
    """A column that no model has settled, by what it shows itself."""
    parser = NumberParser.of(column) if _plain(column) is None else NumberParser()
    return parser.parse(column)


def _plain(column: pa.ChunkedArray) -> np.ndarray | None:
    """The values, if each cell is missing or as a program writes a float.

    Arrow compiles a pattern anew at each call, which adds up over thousands of columns.
    """
    if not is_string(column):
        return None
    for may_have_gaps in False, True:
        with suppress(pa.ArrowInvalid):
            for cells in column[:CELLS_TRIED_FIRST], column:  # A cast is slow to fail.
                if may_have_gaps:
                    cells = pc.if_else(says_missing(cells), None, cells)
                values: np.ndarray = cells.cast(pa.float64()).to_numpy()
            return None if np.isinf(values).any() else values.copy()
    return None


def _are_bare(cells: pa.Array) -> bool:
    """Whether they have no currency, unit or bracket."""
    return bool(mask_of(pc.match_substring_regex(cells, BARE)).all())


def _parts(cells: pa.Array, unit: str = "") -> tuple[pa.Array, np.ndarray, np.ndarray, np.ndarray]:
    """Each cell's bare number, its currency, its unit, and what a "k" or an "M" multiplies by."""
    if _are_bare(cells):
        return cells, np.full(len(cells), ""), np.full(len(cells), ""), np.ones(len(cells))
    cells = pc.utf8_normalize(cells, "NFKC")  # Full-width digits, and every kind of space.
    currency, suffix = CURRENCY, SUFFIX
    if not pc.string_is_ascii(cells).false_count:  # Unicode's classes are slow to compile.
        currency, suffix = currency.replace(r"\p{Sc}", "[$]"), suffix.replace(r"\pL", "A-Za-z")
    signs = pc.struct_field(pc.extract_regex(cells, currency), "currency").fill_null("")
    cells = pc.replace_substring_regex(cells, rf"\s*{currency}\s*", "")
    cells = pc.replace_substring(cells, "\u2212", "-")
    cells = pc.replace_substring_regex(cells, r"^\((.*)\)$", r"-\1")  # As accountants write a loss.
    found = pc.extract_regex(cells, suffix)
    is_exponent = pc.match_substring_regex(cells, r"\d[eE][23]$")
    letters = pc.utf8_trim(pc.struct_field(found, "suffix"), "23")
    is_long = pc.greater(pc.utf8_length(pc.utf8_ltrim_whitespace(letters)), MAX_UNIT)
    found = pc.if_else(pc.or_(is_exponent, is_long), None, found)
    suffixes = pc.struct_field(found, "suffix").fill_null("")
    separator = pa.scalar("\0", signs.type)
    endings = pc.binary_join_element_wise(signs, suffixes, separator).dictionary_encode()
    meanings = [_meaning(unit, *each.split("\0")) for each in endings.dictionary.to_pylist()]
    currencies, units, magnitudes = np.array(meanings, object).reshape(-1, 3)[endings.indices].T
    numbers = pc.coalesce(pc.struct_field(found, "number"), cells)
    units = np.where(mask_of(pc.ends_with(numbers, "%").fill_null(False)), "%", units)
    return numbers, currencies, units, magnitudes.astype(float)


def _meaning(own_unit: str, sign: str, suffix: str) -> tuple[str, str, float]:
    unit = suffix.strip(" .").casefold()
    magnitude = MAGNITUDES.get(suffix) or (MAGNITUDES_OF_MONEY.get(unit) if sign else None)
    magnitude = None if unit == own_unit else magnitude  # 15M among metres.
    singular = re.sub(r"(?<=\w\w)s\b|(?<=ch)es\b", "", unit)
    return SIGNS.get(sign, sign), "" if magnitude else singular, magnitude or 1


def _usual(values: np.ndarray) -> str:
    value, count = max(Counter(values).items(), key=lambda each: each[1], default=("", 0))
    return str(value) if count >= MIN_SHARE_WITH_THE_UNIT * len(values) else ""


def _is_typed(column: pa.ChunkedArray) -> bool:
    tests = pa.types.is_floating, pa.types.is_integer, pa.types.is_decimal
    return any(test(column.type) for test in tests)


def _as_cells(column: pa.ChunkedArray) -> pa.Array:
    """Among texts, a typed 1.234 is spelt so that it has no second reading."""
    if column.type != JSON:
        return tidy_column(column)
    cells = (f"{v:.16e}" if isinstance(v, float) else tidy(v) for v in values_of(column))
    return pa.array(cells, pa.large_string())


def _distinct(column: pa.ChunkedArray) -> pa.Array:
    """From all over the column."""
    return _as_cells(column[:: len(column) // (4 * CELLS_SAMPLED) + 1]).unique()[:CELLS_SAMPLED]


def _has(column: pa.ChunkedArray, pattern: str) -> np.ndarray:
    if not (is_string(column) or column.type == JSON):
        return np.zeros(len(column), bool)
    cells = column if is_string(column) else _as_cells(column)
    return mask_of(pc.match_substring_regex(cells, pattern).fill_null(False))
