"""A trained model. Every method gives one, so scoring and prediction have one path."""

import os
import warnings
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch

from topwork.finetune.backbones.hardware import Hardware
from topwork.finetune.core.budget import UNLIMITED, Budget
from topwork.finetune.core.errors import InputError, counted, quoted
from topwork.finetune.data.examples import Examples, LabelledExamples, Roles
from topwork.finetune.data.profile import DataProfile
from topwork.finetune.data.readers import in_memory, sources
from topwork.finetune.data.splits.copies import NO_MATCH
from topwork.finetune.data.streams import Stream
from topwork.finetune.encoding.rows import RowPreprocessor
from topwork.finetune.models import int8
from topwork.finetune.models.network import Network
from topwork.finetune.models.pipeline import Outputs, Pipeline, on_truncation
from topwork.finetune.tasks import Task

ROWS_AT_ONCE, IMAGES_AT_ONCE = 16_384, 512


@dataclass(frozen=True, repr=False)
class Model:
    method: str
    roles: Roles
    preprocessor: RowPreprocessor
    network: Network
    task: Task
    profile: DataProfile
    hardware: Hardware
    digest: str = ""
    """Of the folder that it was loaded from."""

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
        return self.task.predictions(self._warned(self._table(data, probabilities=False)))

    def predict_proba(self, data: object) -> np.ndarray:
        """Probabilities in the order of `classes`. A row that cannot be read gets NaN."""
        if not self.classes:
            raise InputError("This model has no classes. Use predict, or predict_table.")
        table = self._warned(self._table(data, probabilities=True))
        return np.column_stack([table[f"p_{name}"].to_numpy() for name in self.classes])

    def predict_table(self, data: object, *, probabilities: bool = False) -> pa.Table:
        """For each row: the `prediction`, its `confidence` or interval, and any `error`."""
        return self._table(data, probabilities=probabilities)

    @cached_property
    def pipeline(self) -> Pipeline:
        plain = Pipeline(
            self.roles, self.preprocessor, self.network, self.hardware, self.task.width
        )
        if self.hardware.precision != "int8":
            return plain
        return int8.Int8Pipeline.of(plain, self.digest, self.task.disagreement)

    def outputs(self, examples: Examples, budget: Budget = UNLIMITED) -> Outputs:
        pipeline, stream = self.pipeline, Stream.of(examples)
        if len(examples) >= int8.MIN_ROWS_TO_CHECK:
            pipeline.check(stream)
        step = IMAGES_AT_ONCE if "image" in self.roles.modalities else ROWS_AT_ONCE
        values, errors = [torch.zeros(0, self.task.width)], dict[int, str]()
        truncated: list[int] = []
        for number, run in enumerate(stream.in_slices(step)):
            outputs = pipeline.run(pipeline.encode(pipeline.select(run)), "predicting", budget)
            values.append(outputs.values)
            errors |= {number * step + row: why for row, why in outputs.errors.items()}
            truncated += [number * step + row for row in outputs.truncated]
        return Outputs(torch.cat(values), errors, truncated)

    def tabulate(self, outputs: Outputs, *, probabilities: bool) -> pa.Table:
        return outputs.tabulated(self.task.decode(outputs.values, probabilities=probabilities))

    def examples_of(self, data: object) -> Examples:
        """Read a table, a path, or a plain list of this model's inputs."""
        if isinstance(data, os.PathLike) or (isinstance(data, str) and data.startswith("hf://")):
            return sources.stream(data, self.roles.inputs).whole()
        return sources.stream(
            in_memory.as_table(data, self.roles.inputs), self.roles.inputs
        ).whole()

    def _table(self, data: object, *, probabilities: bool) -> pa.Table:
        outputs = self.outputs(self.examples_of(data))
        if outputs.truncated:
            warnings.warn(on_truncation(len(outputs.truncated), len(outputs.values)), stacklevel=3)
        return self.tabulate(outputs, probabilities=probabilities)

    def has_seen(self, examples: LabelledExamples) -> np.ndarray:
        """Which usable rows it was trained or chosen on."""
        return np.asarray(self.profile.seen.matches(examples) != NO_MATCH)

    def _warned(self, table: pa.Table) -> pa.Table:
        if errors := table["error"].drop_null().to_pylist():
            message = f"No prediction for {counted(len(errors), 'row')}: {errors[0]}."
            warnings.warn(message, stacklevel=3)
        return table
