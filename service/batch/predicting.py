"""The answers of `predict`."""

import numpy as np
import pyarrow as pa

from topwork.finetune.core.errors import InputError
from topwork.finetune.models.model import Model
from topwork.finetune.models.pipeline import Outputs
from topwork.service.batch.job import Work
from topwork.service.batch.stats import UNSURE


def predicting(
    model: Model, *, probabilities: bool, top_k: int | None, min_confidence: float | None
) -> Work:
    for option, value in ("top-k", top_k), ("min-confidence", min_confidence):
        if value is not None and not model.classes:
            raise InputError(f"--{option} is for a model of classes, and this one has none.")
    if top_k is not None and top_k < 1:
        raise InputError(f"--top-k cannot be {top_k}. Give 1 or more.")
    if min_confidence is not None and not 0 <= min_confidence <= 1:
        raise InputError(f"--min-confidence cannot be {min_confidence:g}. Give one from 0 to 1.")

    def answer(outputs: Outputs) -> pa.Table:
        columns = model.task.decode(outputs.values, probabilities=probabilities or bool(top_k))
        chances = {name: columns.pop(name) for name in list(columns) if name.startswith("p_")}
        if min_confidence is not None:
            columns |= _withheld(columns, min_confidence)
        if top_k:
            columns |= _likeliest(model.classes, list(chances.values()), top_k)
        return outputs.tabulated(columns | (chances if probabilities else {}))

    identity = "predict", model.digest, probabilities, top_k, min_confidence
    return Work("predicting", model.pipeline, answer, identity, model.profile)


def _withheld(columns: dict[str, pa.Array], least: float) -> dict[str, pa.Array]:
    is_sure = columns["confidence"].to_numpy() >= least
    rows = np.arange(len(is_sure))
    return {
        "prediction": columns["prediction"].take(pa.array(rows, mask=~is_sure)),
        UNSURE: columns["prediction"].take(pa.array(rows, mask=is_sure)),
    }


def _likeliest(classes: list[str], chances: list[pa.Array], count: int) -> dict[str, pa.Array]:
    table, columns = np.column_stack(chances), {}
    for rank, places in enumerate(np.argsort(-table, kind="stable").T[:count], start=1):
        columns[f"top_{rank}"] = pa.array(classes, pa.string()).take(places)
        columns[f"top_{rank}_probability"] = pa.array(table[np.arange(len(table)), places])
    return columns
