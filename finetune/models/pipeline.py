"""From rows to a network's outputs, in three steps that a batch job can overlap."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from topwork.finetune.backbones.hardware import Hardware
from topwork.finetune.core.budget import UNLIMITED, Budget
from topwork.finetune.core.errors import Diverged, counted
from topwork.finetune.data.cells import mask_of
from topwork.finetune.data.examples import Examples, Roles, Rows
from topwork.finetune.data.schema import columns
from topwork.finetune.data.streams import Stream
from topwork.finetune.encoding.inputs import Inputs, Preprocessor, UnreadableRows
from topwork.finetune.encoding.rows import MultiModalInputs
from topwork.finetune.models.inference import outputs_of
from topwork.finetune.models.network import Network
from topwork.finetune.models.prepacked import prepacked


class Selected(NamedTuple):
    table: pa.Table
    errors: dict[int, str]
    """Why each row that cannot be read cannot be."""

    @classmethod
    def joined(cls, several: Sequence[Selected]) -> Selected:
        starts = accumulate((len(each.table) for each in several), initial=0)
        errors = {
            start + row: why
            for each, start in zip(several, starts, strict=False)
            for row, why in each.errors.items()
        }
        return cls(pa.concat_tables([each.table for each in several]), errors)

    @property
    def readable(self) -> Rows:
        return np.delete(np.arange(len(self.table)), list(self.errors))


class Encoded(NamedTuple):
    selected: Selected
    inputs: Inputs | None
    """Of the readable rows, if there are any."""


class Outputs(NamedTuple):
    values: Tensor
    """Zeros where a row could not be read."""
    errors: dict[int, str]
    truncated: Sequence[int] = ()
    """The rows with a text that is longer than the model reads."""

    def tabulated(self, columns: dict[str, pa.Array]) -> pa.Table:
        """Columns that were made from the values, emptied where there is an error, and that."""
        errors = pa.array(map(self.errors.get, range(len(self.values))), pa.string())
        table = pa.table(columns)
        if self.errors:
            table = table.take(pa.array(np.arange(len(errors)), mask=mask_of(errors.is_valid())))
        return table.append_column("error", errors)


@dataclass(frozen=True)
class Pipeline:
    roles: Roles
    preprocessor: Preprocessor
    network: Network
    hardware: Hardware
    width: int
    _twin: list[Network] = field(default_factory=list, init=False)

    def check(self, stream: Stream) -> None:
        """Refuse to run on these rows, if its shortcuts would change the answers."""

    def select(self, examples: Examples) -> Selected:
        selection = columns.select(examples, self.roles)
        return Selected(selection.table, selection.faults(self.roles) | examples.faults)

    def encode(self, selected: Selected) -> Encoded:
        while len(rows := selected.readable):
            try:
                table = selected.table.take(rows) if selected.errors else selected.table
                inputs = self.preprocessor.encode(table)
                return Encoded(selected, self._adapted(inputs))
            except UnreadableRows as unreadable:
                more = {int(rows[place]): why for place, why in unreadable.reasons.items()}
                selected = selected._replace(errors=selected.errors | more)
        return Encoded(selected, None)

    def run(
        self, encoded: Encoded, stage: str | None = None, budget: Budget = UNLIMITED
    ) -> Outputs:
        (table, errors), inputs = encoded
        values = torch.zeros(len(table), self.width)
        if not inputs:
            return Outputs(values, errors)
        rows = encoded.selected.readable
        values[rows] = self._outputs(inputs, stage, budget)
        return Outputs(values, errors, rows[inputs.truncated_rows()].tolist())

    def _adapted(self, inputs: Inputs) -> Inputs:
        is_torch_on_cpu = self.hardware.device.type == "cpu" and self.hardware.precision != "int8"
        if not (is_torch_on_cpu and self.network.encoder and isinstance(inputs, MultiModalInputs)):
            return inputs
        backbones = self.network.encoder.backbones.items()
        adapted = {name: each.adapted_to_predict(inputs.parts[name]) for name, each in backbones}
        return MultiModalInputs({**inputs.parts, **adapted})

    def _outputs(self, inputs: Inputs, stage: str | None, budget: Budget) -> Tensor:
        rows, hardware = np.arange(len(inputs.sizes)), self.hardware
        try:
            return outputs_of(self._quickest(inputs), inputs, rows, hardware, stage, budget=budget)
        except Diverged:
            if not hardware.is_half:
                raise
            return outputs_of(self.network, inputs, rows, replace(hardware, precision="fp32"))

    def _quickest(self, inputs: Inputs) -> Network:
        if not (encoders := self.network.encoder):
            return self.network
        if not self._twin:
            twin = prepacked(encoders, inputs.batch(np.arange(1)), self.hardware)
            self._twin.append(
                self.network if twin is encoders else Network(twin, self.network.head)
            )
        return self._twin[0]


def on_truncation(count: int, total: int, noun: str = "text") -> str:
    return (
        f"Truncated {counted(count, noun)} of {total:,}: the model reads only the start of a long "
        "one. A backbone reads more if it is trained with --windows or a larger --max-tokens."
    )
