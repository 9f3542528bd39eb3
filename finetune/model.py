"""A trained model. Every method gives one, so scoring and prediction have one path."""

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from topwork.finetune.data import images, roles, sources
from topwork.finetune.data.cells import column_of
from topwork.finetune.encoding.inputs import Preprocessor, UnreadableRows
from topwork.finetune.errors import Diverged, InputError, counted, quoted
from topwork.finetune.examples import Examples, Roles, Rows
from topwork.finetune.hardware import Hardware
from topwork.finetune.network import Network
from topwork.finetune.tasks import Task
from topwork.finetune.training.inference import outputs_of

ROWS_AT_ONCE = {"text": 16_384, "image": 512}


class Outputs(NamedTuple):
    values: Tensor
    """Zeros where a row could not be read."""
    errors: dict[int, str]


@dataclass(frozen=True, repr=False)
class Model:
    method: str
    roles: Roles
    preprocessor: Preprocessor
    network: Network
    task: Task
    hardware: Hardware

    def __repr__(self) -> str:
        return f"<Model {self.method}: {quoted(self.roles.inputs)} -> {quoted(self.classes, 4)}>"

    @property
    def classes(self) -> list[str]:
        return list(self.task.classes)

    def predict(self, data: object) -> np.ndarray:
        """The label of each text, image or row. One that cannot be read gets None."""
        predictions = self._warned(self.predict_table(data))["prediction"]
        return np.array(predictions.to_pylist(), dtype=object)

    def predict_proba(self, data: object) -> np.ndarray:
        """Probabilities in the order of `classes`. A row that cannot be read gets NaN."""
        table = self._warned(self.predict_table(data, probabilities=True))
        return np.column_stack([table[f"p_{name}"].to_numpy() for name in self.classes])

    def predict_table(self, data: object, *, probabilities: bool = False) -> pa.Table:
        """A row of `prediction`, `confidence` and `error` for each row of the data."""
        return self.tabulate(self.outputs(self.examples_of(data)), probabilities=probabilities)

    def outputs(self, examples: Examples) -> Outputs:
        table = roles.select_inputs(examples, self.roles)
        outputs = Outputs(torch.zeros(len(table), self.task.width), {})
        step = ROWS_AT_ONCE[self.roles.modality]
        for start in range(0, len(table), step):
            self._fill(outputs, table, np.arange(start, min(start + step, len(table))))
        return outputs

    def tabulate(self, outputs: Outputs, *, probabilities: bool) -> pa.Table:
        errors = [outputs.errors.get(row) for row in range(len(outputs.values))]
        failed = np.array([error is not None for error in errors], bool)
        columns = {
            name: pa.array(values, pa.string() if values.dtype == object else None, mask=failed)
            for name, values in self.task.decode(
                outputs.values, probabilities=probabilities
            ).items()
        }
        return pa.table(columns | {"error": pa.array(errors, pa.string())})

    def _fill(self, outputs: Outputs, table: pa.Table, rows: Rows) -> None:
        try:
            outputs.values[rows] = self._run(table.take(rows))
        except UnreadableRows as unreadable:
            outputs.errors.update({int(rows[i]): why for i, why in unreadable.reasons.items()})
            if len(rest := np.delete(rows, list(unreadable.reasons))):
                self._fill(outputs, table, rest)

    def _run(self, table: pa.Table) -> Tensor:
        inputs, rows = self.preprocessor.encode(table, self.hardware), np.arange(len(table))
        try:
            return outputs_of(self.network, inputs, rows, self.hardware, "predicting")
        except Diverged:
            if self.hardware.precision == "fp32":
                raise
            return outputs_of(self.network, inputs, rows, replace(self.hardware, precision="fp32"))

    def examples_of(self, data: object) -> Examples:
        """Read a table, a path, or a plain list of this model's inputs."""
        is_image = isinstance(data, np.ndarray) and images.is_one_image(data)
        if isinstance(data, str | bytes) or (is_image and self.roles.modality == "image"):
            raise InputError("Give a list of inputs, even of one, or a pathlib.Path to read from.")
        is_table = isinstance(data, os.PathLike | Mapping) or any(
            hasattr(data, attribute) for attribute in ("columns", "column_names")
        )
        if is_table or not isinstance(data, Iterable):
            return sources.read(data, self.roles.inputs)
        items = data.to_pylist() if isinstance(data, pa.Array | pa.ChunkedArray) else list(data)
        if items and all(isinstance(item, Mapping) for item in items):
            if self.roles.modality == "text":
                return sources.read(items)
            items = [item.get(self.roles.inputs[0], item) for item in items]
        return self._one_column(items)

    def _one_column(self, items: list[object]) -> Examples:
        name, *others = self.roles.inputs
        if others:
            raise InputError(f"Give each row as a dict with the keys {quoted(self.roles.inputs)}.")
        if self.roles.modality == "image":
            column = pa.array([images.cell_of(item) for item in items], images.IMAGE)
        else:
            column = column_of(items)
        return Examples.of("the list", pa.table({name: column}))

    def _warned(self, table: pa.Table) -> pa.Table:
        if errors := table["error"].drop_null().to_pylist():
            message = f"No prediction for {counted(len(errors), 'row')}: {errors[0]}."
            warnings.warn(message, stacklevel=3)
        return table
