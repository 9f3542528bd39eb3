"""Several clients' rows through a model in one pass."""

import base64
import re
from collections.abc import Mapping, Sequence
from itertools import accumulate, product
from typing import Any, NamedTuple

import pyarrow as pa

from topwork.finetune.core.errors import InputError, quoted
from topwork.finetune.data import images, synthetic
from topwork.finetune.data.cells import as_text, column_of
from topwork.finetune.data.examples import Examples, folded
from topwork.finetune.models.model import Model
from topwork.finetune.models.pipeline import Selected

Row = Mapping[str, Any]
Answers = list[dict[str, Any]]


class PredictRequest(NamedTuple):
    rows: list[Row]
    probabilities: bool

    @classmethod
    def to(cls, model: Model, rows: Sequence[Row], *, probabilities: bool) -> PredictRequest:
        return cls([_inputs_of(model, row) for row in rows], probabilities)


def warm_up(model: Model) -> None:
    """Its first rows take a second."""
    columns = {name: pa.nulls(1) for name in model.roles.inputs}
    for modality in model.roles.modalities.keys() - {"table"}:
        cells = synthetic.cells(modality, model.roles.modalities[modality], 1)
        columns |= dict(zip(cells.column_names, cells.columns, strict=True))
    model.predict_table(pa.table(columns))


def answer(model: Model, batch: Sequence[PredictRequest]) -> list[Answers | Exception]:
    """One that is at fault fails alone."""
    pipeline = model.pipeline
    # The rows beside 01/02 or 1,234 can put it in doubt, so they must not be a stranger's.
    groups = [[each] for each in batch] if "table" in model.roles.modalities else [batch]
    try:
        selected = Selected.joined([pipeline.select(_examples(model, each)) for each in groups])
        outputs = pipeline.run(pipeline.encode(selected))
    except Exception as error:  # noqa: BLE001 - It becomes the failure of the one that caused it.
        return [answer(model, [request])[0] for request in batch] if batch[1:] else [error]
    tables = {
        wanted: model.tabulate(outputs, probabilities=wanted).to_pylist()
        for wanted in {request.probabilities for request in batch}
    }
    for answers, row in product(tables.values(), outputs.truncated):
        answers[row]["truncated"] = True
    starts = accumulate((len(request.rows) for request in batch), initial=0)
    return [
        tables[request.probabilities][start : start + len(request.rows)]
        for request, start in zip(batch, starts, strict=False)
    ]


def _examples(model: Model, requests: Sequence[PredictRequest]) -> Examples:
    columns = {}
    for name, kind in model.roles.inputs.items():
        cells = [_whole(row[name]) for request in requests for row in request.rows]
        if kind == "image":  # Only ever as bytes, so that no client can name a file.
            columns[name] = pa.array([{"bytes": _decoded(cell)} for cell in cells], images.IMAGE)
        else:
            columns[name] = column_of(list(map(as_text, cells)) if kind == "text" else cells)
    return Examples.of("the request", pa.table(columns))


def _whole(cell: Any) -> Any:
    """JSON can hold half of a character, as when JavaScript cuts a text inside an emoji."""
    return cell.encode(errors="ignore").decode() if isinstance(cell, str) else cell


def _decoded(cell: object) -> bytes | None:
    if isinstance(cell, bytes) or not cell:
        return cell if isinstance(cell, bytes) else None
    text = re.sub(r"^data:[^,]*,|\s", "", str(cell))
    try:
        return base64.b64decode(text, validate=True)
    except ValueError:
        raise InputError(
            "An image must be its file's bytes in base64. Paths and addresses are not read."
        ) from None


def _inputs_of(model: Model, row: Row) -> Row:
    """Under the names that the model knows them by."""
    if row.keys() >= model.roles.inputs.keys():
        return row
    cells = {folded(name): cell for name, cell in row.items()}
    if missing := [name for name in model.roles.inputs if folded(name) not in cells]:
        raise InputError(f"A row lacks {quoted(missing)}. Give null for a value that is missing.")
    return {name: cells[folded(name)] for name in model.roles.inputs}
