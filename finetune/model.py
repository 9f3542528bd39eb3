"""A trained model. Every method gives one, so scoring and prediction have one path."""

import os
import warnings
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from topwork.finetune.data import columns, in_memory, sources
from topwork.finetune.data.cells import mask_of
from topwork.finetune.data.summary import Summary
from topwork.finetune.encoding.inputs import Preprocessor, UnreadableRows
from topwork.finetune.errors import Diverged, InputError, counted, quoted
from topwork.finetune.examples import Examples, Roles, Rows
from topwork.finetune.hardware import Hardware
from topwork.finetune.network import Network
from topwork.finetune.tasks import Task
from topwork.finetune.training.inference import outputs_of

ROWS_AT_ONCE, IMAGES_AT_ONCE = 16_384, 512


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
    summary: Summary
    hardware: Hardware

    def __repr__(self) -> str:
        return (
            f"<Model {self.method}: {quoted(self.roles.inputs, 4)} -> {quoted(self.task.names, 4)}>"
        )

    @property
    def classes(self) -> list[str]:
        """Empty for a model of quantities."""
        return self.task.classes

    def predict(self, data: object) -> np.ndarray:
        """Each row's label, list of labels or value. One that cannot be read gets None or NaN."""
        return self.task.predictions(self._warned(self.predict_table(data)))

    def predict_proba(self, data: object) -> np.ndarray:
        """Probabilities in the order of `classes`. A row that cannot be read gets NaN."""
        if not self.classes:
            raise InputError("This model has no classes. Use predict, or predict_table.")
        table = self._warned(self.predict_table(data, probabilities=True))
        return np.column_stack([table[f"p_{name}"].to_numpy() for name in self.classes])

    def predict_table(self, data: object, *, probabilities: bool = False) -> pa.Table:
        """For each row: the `prediction`, its `confidence` or interval, and any `error`."""
        return self.tabulate(self.outputs(self.examples_of(data)), probabilities=probabilities)

    def outputs(self, examples: Examples) -> Outputs:
        selection = columns.select(examples, self.roles)
        outputs = Outputs(torch.zeros(len(examples), self.task.width), selection.faults(self.roles))
        readable = np.delete(np.arange(len(examples)), list(outputs.errors))
        step = IMAGES_AT_ONCE if "image" in self.roles.modalities else ROWS_AT_ONCE
        for start in range(0, len(readable), step):
            self._fill(outputs, selection.table, readable[start : start + step])
        return outputs

    def tabulate(self, outputs: Outputs, *, probabilities: bool) -> pa.Table:
        errors = pa.array(map(outputs.errors.get, range(len(outputs.values))), pa.string())
        decoded = pa.table(self.task.decode(outputs.values, probabilities=probabilities))
        rows = pa.array(np.arange(len(errors)), mask=mask_of(errors.is_valid()))
        return decoded.take(rows).append_column("error", errors)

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
        if isinstance(data, os.PathLike) or (isinstance(data, str) and data.startswith("hf://")):
            return sources.read(data, self.roles.inputs)
        return sources.read(in_memory.as_table(data, self.roles.inputs))

    def _warned(self, table: pa.Table) -> pa.Table:
        if errors := table["error"].drop_null().to_pylist():
            message = f"No prediction for {counted(len(errors), 'row')}: {errors[0]}."
            warnings.warn(message, stacklevel=3)
        return table
