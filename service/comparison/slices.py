"""A model's score on each value of a column."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from topwork.finetune.data import dates, kinds, numbers
from topwork.finetune.data.cells import tidy_column
from topwork.finetune.examples import Examples, Notation, Rows, folded
from topwork.service.comparison.intervals import Graded, score_intervals
from topwork.service.comparison.results import Slice

MOST_VALUES = 30
MOST_NUMBERS = 12
EMPTY, OTHERS = "(empty)", "(all others)"

Slices = Mapping[str, Mapping[str, Rows]]


def of(examples: Examples, columns: Sequence[str], notation: Notation) -> Slices:
    """The rows that have each value. Many numbers or dates are cut into quarters."""
    return {
        name: _rows_by_value(examples, name, notation) for name in map(examples.require, columns)
    }


def scores(slices: Slices, graded: Graded) -> dict[str, list[Slice]]:
    metric = graded.task.metric
    return {
        column: [
            Slice(value=value, rows=len(rows), score=score_intervals(graded.take(rows))[metric])
            for value, rows in values.items()
        ]
        for column, values in slices.items()
    }


def _rows_by_value(examples: Examples, name: str, notation: Notation) -> dict[str, Rows]:
    cells = np.array(tidy_column(examples.table[name]).to_pylist(), object)
    kind = kinds.examine("", examples.table[name][:5_000], len(examples)).kind
    if kind in ("number", "date") and len(set(cells)) > MOST_NUMBERS:
        values = (dates if kind == "date" else numbers).read(examples, name, notation).values
        return _quarters(values, cells)
    spellings = {folded(cell): cell for cell, _ in reversed(Counter(cells).most_common())}
    names = np.array([spellings[folded(cell)] or EMPTY for cell in cells], object)
    common = sorted(value for value, _ in Counter(names).most_common(MOST_VALUES))
    found = {value: names == value for value in common} | {OTHERS: ~np.isin(names, common)}
    return {value: np.flatnonzero(mask) for value, mask in found.items() if mask.any()}


def _quarters(values: np.ndarray, cells: np.ndarray) -> dict[str, Rows]:
    order = np.argsort(values)[: np.isfinite(values).sum()]
    ends = np.searchsorted(values[order], np.nanquantile(values, [0.25, 0.5, 0.75]), side="right")
    found = {f"{cells[r[0]]} to {cells[r[-1]]}": r for r in np.split(order, ends) if len(r)}
    return found | ({EMPTY: np.flatnonzero(np.isnan(values))} if len(order) < len(values) else {})
