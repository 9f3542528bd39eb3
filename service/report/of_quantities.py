"""How the best model does on quantities, and how far its intervals can be believed."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from topwork.finetune.data.cells import matrix_of
from topwork.service.report.document import Axis, Block, Chart, Series, Table
from topwork.service.results import Target
from topwork.service.wording import on_weights, quantity

MAX_DOTS, MAX_QUANTITIES = 1_000, 8
TRUE, PREDICTED, RESIDUAL = Axis("True"), Axis("Predicted"), Axis("True less predicted")


def scores(table: pa.Table, task: Target) -> Iterator[Block]:
    for name, true, said, _, _ in _each(table, task):
        # The largest errors are never sampled away.
        order = np.argsort(-np.abs(said - true))
        rows = np.union1d(order[:20], order[:: len(order) // MAX_DOTS + 1])
        true, said, ends = true[rows], said[rows], [said.min(), said.max()]
        exact = Series("exactly right", [(end, end) for end in ends], "guide")
        dots = Series("", list(zip(true, said, strict=True)), "dots")
        yield Chart(f"{name}: predicted against true", [dots, exact], TRUE, PREDICTED)
        exact = Series("exactly right", [(end, 0) for end in ends], "guide")
        dots = Series("", list(zip(said, true - said, strict=True)), "dots")
        yield Chart(f"{name}: residuals", [dots, exact], PREDICTED, RESIDUAL)


def confidence(table: pa.Table, task: Target) -> Iterator[Block]:
    for name, true, said, low, high in _each(table, task):
        quarters = np.array_split(np.argsort(said), min(4, len(said)))
        is_inside, weights = (low <= true) & (true <= high), table["weight"].to_numpy()
        error = (high - low).mean() / 2
        yield Table(
            f"{name}: the 90% intervals",
            ["Predictions", "Rows", "Mean width", "True value inside"],
            [
                [
                    f"{quantity(said[rows].min(), error)} to {quantity(said[rows].max(), error)}",
                    f"{len(rows):,}",
                    quantity(np.average((high - low)[rows], weights=weights[rows])),
                    f"{np.average(is_inside[rows], weights=weights[rows]):.1%}",
                ]
                for rows in quarters
            ],
            on_weights(weights),
        )


def _each(
    table: pa.Table, task: Target
) -> Iterator[tuple[str, np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
    truths = matrix_of(table["label"].to_numpy())
    for name, true in zip(task.labels[:MAX_QUANTITIES], truths.T, strict=False):
        suffix = f"_{name}" if task.labels[1:] else ""
        said, low, high = (table[n + suffix].to_numpy() for n in ("prediction", "low", "high"))
        yield name, true, said, low, high
