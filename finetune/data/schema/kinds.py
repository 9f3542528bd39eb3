"""What a column holds, judged from a sample of its cells."""

import re
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from topwork.finetune.core.recipe import Kind
from topwork.finetune.data import image_paths, images
from topwork.finetune.data.cells import ANSWERS, Parsed, tidy_column
from topwork.finetune.data.schema import dates, numbers

MAX_UNREADABLE = 0.1
"""The share of a column of numbers that may be something else."""
MAX_UNREADABLE_DATES = 0.02
"""Less, since some numbers of eight digits are dates by chance."""
FEW_VALUES = 50
MIN_WORDS_OF_A_SENTENCE = 6
NAME_OF_A_KEY = re.compile(r"(?i:(^|[\W_])(id|uuid|guid|key)$|^(index|idx)$)|[a-z]I[dD]$")
NAME_OF_AN_INDEX = re.compile(r"Unnamed: \d+(\.\d+)?|level_0|__index_level_\d+__|\.\.\.1|_c0")
"""What pandas, R and Spark call a column that was saved with no heading."""
CODE = re.compile(r"(?=.*[\d@])[!-~]+")
MEASURE = re.compile(r"[<>~]?\s?-?(?!0\d)[\d.,]+\s?\+?([^\d\s]{1,4}[23]?)?")
NUMBERED_NAME = re.compile(r"\d+\s?[^\W\d]+")
"""Such as 4G or 12 months."""
LEADING_ZERO = re.compile(r"0\d+")
YEAR_OR_TIME = re.compile(r"(?<!\d)((19|20)\d\d|\d\d?:\d\d)(?!\d)")
# Scripts that put no spaces between words, in which about two characters make a word.
UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]{1,2}")


class ColumnType(NamedTuple):
    kind: Kind | None
    """How the column would be read. None if it cannot be."""
    objection: str | None = None
    """Why it is not learnt from, unless the user names it."""
    words: float = 0
    """In a typical cell."""


def examine(name: str, sample: pa.ChunkedArray, rows: int) -> ColumnType:
    """`sample` keeps the order of the file, which has so many `rows`."""
    if images.holds_images(sample) or image_paths.holds_paths(sample):
        return ColumnType("image")
    if pa.types.is_nested(sample.type):
        return ColumnType("text", "lists or records")
    cells = [cell for cell in tidy_column(sample).to_pylist() if cell]
    distinct = set(cells)
    if not distinct:
        return ColumnType(None, "empty")
    if all(cell.lower() in ANSWERS for cell in distinct):
        return ColumnType("category")
    repeats = len(distinct) <= max(len(cells) / 5, min(len(cells) / 2, FEW_VALUES / 5))
    is_key = NAME_OF_A_KEY.search(name) is not None
    if is_key and not (repeats and len(distinct) <= FEW_VALUES):
        return ColumnType(_plain_kind(sample, distinct) or "category", "an identifier")
    if repeats and len(distinct) <= FEW_VALUES / 5 and any(map(NUMBERED_NAME.fullmatch, distinct)):
        return ColumnType("category")
    if not is_key and (kind := _plain_kind(sample, distinct)):
        is_serial = kind == "number" and _is_serial(numbers.parse(sample).values, rows)
        return ColumnType(kind, "an identifier" if is_serial else None)

    words = float(np.mean([len(UNSPACED.sub(" x ", cell).split()) for cell in distinct]))
    if _most(distinct, _is_like_a_date) and not repeats:
        return ColumnType("text", "dates or times in a form that cannot be read")
    if repeats and (words < MIN_WORDS_OF_A_SENTENCE or len(distinct) <= FEW_VALUES):
        return ColumnType("category", words=words)
    if words < 2 and len(distinct) <= len(cells) / 2:
        return ColumnType("category", words=words)
    if _most(distinct, MEASURE.fullmatch):
        return ColumnType("text", "numbers in several units, or with signs")
    if _most(distinct, CODE.fullmatch):
        return ColumnType("text", "an identifier")
    return ColumnType("text", words=words)


def is_row_index(name: str, table: pa.Table) -> bool:
    """Whole numbers with no heading of their own. In a file sorted by label, they give it away."""
    is_unnamed = name == table.field(0).name == "column 1" and "column 2" not in table.column_names
    if not (is_unnamed or NAME_OF_AN_INDEX.fullmatch(name)):
        return False
    values, is_unreadable = numbers.parse(table[name])
    return not (is_unreadable.any() or (values % 1 > 0).any())


def are_codes(cells: Collection[str]) -> bool:
    """Such as postal ones: they have leading zeros, and not by one slip of the hand."""
    padded = len(list(filter(LEADING_ZERO.fullmatch, cells)))
    return padded > len(cells) / 50 or (padded > 0 and len(set(map(len, cells))) == 1)


def _plain_kind(sample: pa.ChunkedArray, distinct: set[str]) -> Kind | None:
    if _are_dates(sample):
        return "date"
    if are_codes(distinct) and max(map(len, distinct)) > 2:
        return None
    return "number" if _fits(numbers.parse(sample), MAX_UNREADABLE) else None


def _are_dates(sample: pa.ChunkedArray) -> bool:
    """Dates are slow to parse, and the first cells of most columns rule them out."""
    parse, allowed = dates.DateParser().parse, MAX_UNREADABLE_DATES * len(sample)
    faults = parse(sample[: int(2 * allowed) + 1]).is_unreadable.sum()
    return bool(faults <= allowed) and _fits(parse(sample), MAX_UNREADABLE_DATES)


def _fits(parsed: Parsed, tolerance: float) -> bool:
    read, unread = np.isfinite(parsed.values).sum(), parsed.is_unreadable.sum()
    return bool(read and unread <= tolerance * (read + unread))


def _is_serial(values: np.ndarray, rows: int) -> bool:
    """Whole numbers that never repeat, and that creep up through the file or leave few gaps."""
    if len(values) < 10 or (values % 1 != 0).any() or len(np.unique(values)) < len(values):
        return False
    steps = np.diff(values)
    return bool(((steps > 0).all() and np.median(steps) < 20) or np.ptp(values) < 2 * rows)


def _is_like_a_date(cell: str) -> bool:
    """A date has few words, in any language: a weekday, a month, a time zone."""
    has_few_words = len(cell) < 40 and len(re.findall(r"[^\W\d]+", cell)) <= 3
    numbers_in_it = len(re.findall(r"\d+", cell))
    return has_few_words and numbers_in_it > 1 and YEAR_OR_TIME.search(cell) is not None


def _most(cells: set[str], test: Callable[[str], object]) -> bool:
    return sum(bool(test(cell)) for cell in cells) > 0.9 * len(cells)
