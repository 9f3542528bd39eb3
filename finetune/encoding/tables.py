"""Numbers, categories and dates, as standardised and one-hot features."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import chain, combinations_with_replacement, islice
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from topwork.finetune.core.budget import UNLIMITED, Budget
from topwork.finetune.data.cells import ANSWERS, are_answers, mapped
from topwork.finetune.encoding.bags import SparseInputs
from topwork.finetune.encoding.inputs import DenseInputs, Inputs, Preprocessor, Settings

OUTLYING_SHARE = 0.005
"""At each end, this share of the values plays no part in a column's scale."""
SOFT_CLIP_FROM, SOFT_CLIP_TO = 3, 6
"""In standard deviations. Values past the first keep their order, but never pass the second."""
MIN_ROWS_OF_A_CATEGORY = 2
MAX_CATEGORIES = 1_000
MAX_DENSE_CATEGORIES = 512
SECONDS_A_DAY = 86_400


@dataclass(frozen=True)
class Scale:
    centre: float
    spread: float
    """Zero for a column that never varied, and so says nothing."""
    has_gaps: bool

    @classmethod
    def fit(cls, values: np.ndarray) -> Self:
        known = values[~np.isnan(values)]
        has_gaps = 0 < len(known) < len(values)
        if not len(known) or known.min() == known.max():
            return cls(0.0, 0.0, has_gaps)
        ends = np.sort(known)[[cut := int(np.ceil(OUTLYING_SHARE * len(known))), -1 - cut]]
        usual = known.clip(*ends) if ends[0] < ends[1] else known
        return cls(float(usual.mean()), float(usual.std()), has_gaps)

    def features(self, values: np.ndarray) -> list[np.ndarray]:
        """A missing value is the mean, and a flag."""
        scores = np.nan_to_num((values - self.centre) / (self.spread or np.inf))
        excess = (np.abs(scores) - SOFT_CLIP_FROM).clip(0, 1e12)
        room = SOFT_CLIP_TO - SOFT_CLIP_FROM
        sizes = np.minimum(np.abs(scores), SOFT_CLIP_FROM) + room * excess / (room + excess)
        clipped = np.copysign(sizes, scores).astype(np.float32)
        return [clipped, np.isnan(values)] if self.has_gaps else [clipped]


@dataclass(frozen=True)
class TablePreprocessor(Preprocessor):
    kind: ClassVar[str] = "table"
    scales: Sequence[Scale]
    categories: Sequence[Sequence[str]]
    """For each column. Rare and unseen ones share a further place."""
    degree: int = 1
    """Of the polynomial terms of the numbers."""

    @classmethod
    def fit(cls, training: pa.Table, degree: int = 1) -> Self:
        numbers, names = _simple_columns(training)
        return cls(list(map(Scale.fit, numbers)), list(map(_common, names)), degree)

    def encode(self, table: pa.Table, budget: Budget = UNLIMITED) -> Inputs:
        numbers, names = _simple_columns(table)
        scaled = list(chain.from_iterable(map(Scale.features, self.scales, numbers, strict=True)))
        scaled += self._polynomial_terms(table)
        dense = np.array(scaled, np.float32).reshape(len(scaled), len(table)).T
        one_hot = self._one_hot(names, len(table))
        if one_hot.shape[1] > MAX_DENSE_CATEGORIES:
            return SparseInputs(sparse.hstack([sparse.csr_array(dense), one_hot], format="csr"))
        return DenseInputs(np.ascontiguousarray(np.hstack([dense, one_hot.toarray()])))

    def save(self, folder: Path) -> Settings:
        return asdict(self)

    @classmethod
    def load(cls, folder: Path, settings: Settings) -> Self:
        scales = [Scale(**scale) for scale in settings["scales"]]
        return cls(scales, settings["categories"], settings.get("degree", 1))

    def _polynomial_terms(self, table: pa.Table) -> Iterator[np.ndarray]:
        """Of the standardised numbers. The parts of a date have none."""
        if self.degree == 1:
            return
        factors, scales = [], iter(self.scales)
        for column in table.columns:
            if pa.types.is_floating(column.type):
                factors.append(next(scales).features(column.to_numpy())[0])
            elif pa.types.is_timestamp(column.type):
                scales = islice(scales, len(_numbers_of_dates(column[:1])), None)
        for degree in range(2, self.degree + 1):
            yield from (np.prod(each, 0) for each in combinations_with_replacement(factors, degree))

    def _one_hot(self, names: list[pa.ChunkedArray], rows: int) -> sparse.csr_array:
        places, width = np.empty((rows, len(names)), np.int32), 0
        for number, (known, column) in enumerate(zip(self.categories, names, strict=True)):
            found = pc.index_in(_spelt_as(known, column), pa.array(known, pa.large_string()))
            places[:, number] = width + found.fill_null(len(known)).to_numpy()
            width += len(known) + 1
        parts = np.ones(places.size, np.float32), places.ravel(), np.arange(rows + 1) * len(names)
        return sparse.csr_array(parts, shape=(rows, width))


def _simple_columns(table: pa.Table) -> tuple[list[np.ndarray], list[pa.ChunkedArray]]:
    """The numbers and the categories. A date is several of the first and one of the second."""
    numbers, names = [], []
    for column in table.columns:
        if pa.types.is_timestamp(column.type):
            numbers += _numbers_of_dates(column)
            names.append(pc.day_of_week(column).cast(pa.string()).fill_null(""))
        elif pa.types.is_floating(column.type):
            numbers.append(column.to_numpy())
        else:
            names.append(column)
    return numbers, names


def _numbers_of_dates(column: pa.ChunkedArray) -> list[np.ndarray]:
    """The moment, the day of the month, and the times of year and of day as points on a circle."""
    seconds = column.cast(pa.int64()).to_numpy() / 1e6
    turns = pc.day_of_year(column).to_numpy() / 366, seconds % SECONDS_A_DAY / SECONDS_A_DAY
    waves = [wave(2 * np.pi * turn) for turn in turns for wave in (np.sin, np.cos)]
    return [seconds, pc.day(column).to_numpy().astype(float), *waves]


def _spelt_as(known: Sequence[str], column: pa.ChunkedArray) -> pa.Array:
    """Programs write the same flag as 1, Y or true."""
    cells = column.cast(pa.large_string()).combine_chunks()
    if not are_answers(flags := sorted(set(known) - {""})):
        return cells
    spellings = {ANSWERS[flag]: flag for flag in flags}
    return mapped(lambda cell: spellings[ANSWERS[cell]] if cell in ANSWERS else cell, cells)


def _common(column: pa.ChunkedArray) -> list[str]:
    counts = [tuple(each.values()) for each in column.value_counts().to_pylist()]
    counts.sort(key=lambda each: (-each[1], each[0]))
    return [name for name, rows in counts[:MAX_CATEGORIES] if rows >= MIN_ROWS_OF_A_CATEGORY]
