"""A model's score on each value of a column."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from topwork.finetune.core import metrics
from topwork.finetune.core.recipe import Recipe
from topwork.finetune.data.cells import tidy_column
from topwork.finetune.data.examples import Examples, Roles, Rows, folded
from topwork.finetune.data.schema import kinds, parsers
from topwork.finetune.data.schema.notation import NotationParser
from topwork.service.evaluation.intervals import Predictions, score_intervals
from topwork.service.results import Slice

MAX_VALUES = 30
MAX_NUMBERS = 12
PLAIN_METRICS = ("accuracy", "exact_match", "mae")
EMPTY, OTHERS = "(empty)", "(all others)"

Slices = Mapping[str, Mapping[str, Rows]]


def of(examples: Examples, columns: Sequence[str], roles: Roles) -> Slices:
    """The rows that have each value. Many numbers or dates are cut into quarters."""
    return {name: _rows_by_value(examples, name, roles) for name in map(examples.require, columns)}


def scores(slices: Slices, predicted: Predictions) -> dict[str, list[Slice]]:
    return {column: _scored(values, predicted) for column, values in slices.items()}


def meaningful_metric(parts: Sequence[Predictions]) -> str:
    """F1, AUC and R² mean nothing on rows that all have one label."""
    task = parts[0].task
    if metrics.sign(task.metric) > 0 and any((p.targets == p.targets[0]).all() for p in parts):
        return next(name for name in PLAIN_METRICS if name in task.METRICS)
    return task.metric


def _scored(values: Mapping[str, Rows], predicted: Predictions) -> list[Slice]:
    parts = {value: predicted.take(rows) for value, rows in values.items()}
    metric = meaningful_metric(list(parts.values()))
    return [
        Slice(
            value=value, rows=len(part.groups), metric=metric, score=score_intervals(part)[metric]
        )
        for value, part in parts.items()
    ]


def _rows_by_value(examples: Examples, name: str, roles: Roles) -> dict[str, Rows]:
    cells = np.array(tidy_column(examples.table[name]).to_pylist(), object)
    kind = kinds.examine("", examples.table[name][:5_000], len(examples)).kind
    if kind in ("number", "date") and len(set(cells)) > MAX_NUMBERS:
        parser = roles.parsers.get(name) or parsers.fit(examples, {name: kind}, Recipe())[name]
        if isinstance(parser, NotationParser):
            return _quarters(parser.read(examples, name).values, cells)
    spellings = {folded(cell): cell for cell, _ in reversed(Counter(cells).most_common())}
    names = np.array([spellings[folded(cell)] or EMPTY for cell in cells], object)
    common = sorted(value for value, _ in Counter(names).most_common(MAX_VALUES))
    found = {value: names == value for value in common} | {OTHERS: ~np.isin(names, common)}
    return {value: np.flatnonzero(mask) for value, mask in found.items() if mask.any()}


def _quarters(values: np.ndarray, cells: np.ndarray) -> dict[str, Rows]:
    order = np.argsort(values)[: np.isfinite(values).sum()]
    ends = np.searchsorted(values[order], np.nanquantile(values, [0.25, 0.5, 0.75]), side="right")
    found = {f"{cells[r[0]]} to {cells[r[-1]]}": r for r in np.split(order, ends) if len(r)}
    return found | ({EMPTY: np.flatnonzero(np.isnan(values))} if len(order) < len(values) else {})
