"""Dates and times as people write them, as seconds since 1970 in UTC."""

import math
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache, partial
from typing import ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser

from topwork.finetune.core.errors import InputError
from topwork.finetune.data.cells import (
    Parsed,
    is_string,
    mapped,
    mask_of,
    says_missing,
    tidy_column,
)
from topwork.finetune.data.examples import Examples
from topwork.finetune.data.schema.notation import NotationParser
from topwork.finetune.data.schema.numbers import NumberParser

YEAR = r"(?:1[6-9]|2[01])\d\d"
YEAR_LAST = (
    rf"^(?P<first>\d\d?)(?P<mark>[./-]) ?(?P<second>\d\d?)[./-] ?(?:{YEAR}|\d\d)(?:[\s,T]|$)"
)
IN_DIGITS = re.compile(
    rf"{YEAR}([./-]\d\d?[./-]\d\d?|-\d\d|[01]\d[0-3]\d)"
    rf"|\d\d?[./-] ?\d\d?[./-] ?{YEAR}|\d\d?[/-]\d\d?[/-]\d\d|\d\d\.\d\d\.\d\d"
)
WITH_MONTH_NAME = re.compile(rf"(?=.*[a-z]{{3}})(.*\b{YEAR}\b.*|\d\d?[ -]\w+[ -]\d\d)", re.I)
CLOCK = re.compile(
    r"(?:T|,?\s+(?:at\s+)?)(\d\d?:\d\d(?::\d\d)?(?:[.,]\d+)?(?:\s?[ap]m)?"
    r"(?:\s?(?-i:Z|[A-Z]{2,3}T|UTC)?(?:[+-]\d\d:?(?:\d\d)?)?))",
    re.I,
)
LONGEST = 50
SPREADSHEET_EPOCH = 25_569
EPOCH = datetime(1970, 1, 1)


@dataclass(frozen=True)
class DateParser(NotationParser):
    CONVENTION: ClassVar[str] = "day-first"
    AMBIGUITY: ClassVar[str] = (
        "which could have the day or the month first. Write dates as 2024-12-31, or train with "
        "--date-order day-first or --date-order month-first"
    )

    @classmethod
    def fit(cls, examples: Examples, name: str, stated: str | None, of_table: str | None) -> Self:
        """`of_table` is the notation that the table's columns agree on."""
        column, parser = examples.table[name], cls()
        if stated:
            return cls(stated, is_stated=True)
        is_ambiguous = parser.ambiguous(column)
        if all(parser.votes(column).values()) and is_ambiguous.any():
            raise _unsettled(examples, name, int(is_ambiguous.argmax()))
        is_dotted = parser.conventional(examples, name).any()
        return cls(parser.shown(column) or of_table or ("day-first" if is_dotted else None))

    def parse(self, column: pa.ChunkedArray) -> Parsed:
        if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
            moments = column.to_numpy().astype("datetime64[us]")
            seconds = (moments - np.datetime64(0, "us")) / np.timedelta64(1, "s")
            return Parsed(seconds, np.zeros(len(column), bool))
        cells = tidy_column(column)
        to_seconds = partial(_seconds, day_first=self.notation == "day-first")
        seconds = mapped(to_seconds, cells, pa.float64()).to_numpy()
        return Parsed(seconds, np.isnan(seconds) & ~says_missing(cells))

    def read_rows(self, examples: Examples, name: str) -> tuple[Parsed, np.ndarray]:
        column = examples.table[name]
        if (row := _with_its_year_first(column)) is not None:
            raise _unsettled(examples, name, row)
        (seconds, is_unreadable), is_in_doubt = super().read_rows(examples, name)
        if is_unreadable.any():  # A spreadsheet that loses a date's format shows its count of days.
            days = NumberParser().parse(column).values
            is_count = is_unreadable & (days >= 20_000) & (days < 80_000)
            seconds = np.where(is_count, (days - SPREADSHEET_EPOCH) * 86_400, seconds)
            is_unreadable &= ~is_count
        return Parsed(seconds, is_unreadable), is_in_doubt

    def ambiguous(self, column: pa.ChunkedArray) -> np.ndarray:
        first, second, _ = _leading_numbers(column)
        return np.asarray((first != second) & (np.maximum(first, second) <= 12))

    def votes(self, column: pa.ChunkedArray) -> Counter[str]:
        first, second, _ = _leading_numbers(column)
        pairs = np.unique(first.astype(int) * 100 + second)
        first, second = np.divmod(pairs, 100)
        days_first, months_first = (first > 12) & (second <= 12), (second > 12) & (first <= 12)
        return Counter({"day-first": days_first.sum(), "month-first": months_first.sum()})

    def conventional(self, examples: Examples, name: str) -> np.ndarray:
        """Few put dots in a date with the month first."""
        return _leading_numbers(examples.table[name])[2]


def as_column(seconds: np.ndarray) -> pa.Array:
    microseconds = np.nan_to_num(seconds * 1e6).round().astype(np.int64)
    return pa.array(microseconds, pa.timestamp("us"), mask=np.isnan(seconds))


def _unsettled(examples: Examples, name: str, row: int) -> InputError:
    return InputError(
        f"{examples.cite(name, row)}, and the other dates there do not settle which is the "
        "day, the month and the year. Write them as 2024-12-31, or --ignore the column."
    )


def _with_its_year_first(column: pa.ChunkedArray) -> int | None:
    """A row of a column in which a two-digit year seems to come first."""
    first, _, _ = _leading_numbers(column)
    dated = np.flatnonzero(first)
    if len(dated) < 20 or first[dated].min() <= 12 or np.ptp(first[dated]) > 6:
        return None
    ends = {re.findall(r"\d+", cell)[2] for cell in column.take(dated[:5_000]).to_pylist()}
    return int(dated[0]) if len(ends) > 10 and max(map(len, ends)) == 2 else None


def _leading_numbers(column: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of each date that ends in its year: two numbers, and whether dots part them. Else zeros."""
    cells = column if is_string(column) else pa.nulls(len(column), pa.string())
    found = pc.extract_regex(pc.utf8_ltrim_whitespace(cells), YEAR_LAST)
    first, second, mark = (pc.struct_field(found, name) for name in ("first", "second", "mark"))
    first, second = (each.cast(pa.int8()).fill_null(0).to_numpy() for each in (first, second))
    return first, second, mask_of(pc.equal(mark, ".").fill_null(False))


def _seconds(cell: str, day_first: bool) -> float:
    if len(cell) > LONGEST:
        return math.nan
    with suppress(ValueError, OverflowError):
        if month := re.fullmatch(rf"([01]?\d)[./-]({YEAR})", cell):
            return _since_epoch(datetime(int(month[2]), int(month[1]), 1))
        if cell[4:5] == "-":
            return _since_epoch(datetime.fromisoformat(cell))
    # Days and times of day repeat far more than moments do, so each is parsed by itself.
    clock = CLOCK.search(cell)
    day = cell.replace(clock[0], "") if clock else cell
    if not (IN_DIGITS.fullmatch(day) or WITH_MONTH_NAME.fullmatch(day)):
        return math.nan
    is_day_first = day_first and re.match(YEAR_LAST, day) is not None
    return _parsed(day, is_day_first) + (_parsed(clock[1], False) if clock else 0)


@lru_cache(maxsize=2**17)
def _parsed(text: str, day_first: bool) -> float:
    try:
        moment = parser.parse(text, default=EPOCH, dayfirst=day_first, tzinfos=_stated_offset)
        return _since_epoch(moment)
    except ValueError, OverflowError:
        return math.nan


def _stated_offset(name: str | None, offset: int | None) -> int:
    """A zone's name alone could mean several, and must not depend on this machine's."""
    return offset or 0


def _since_epoch(moment: datetime) -> float:
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
