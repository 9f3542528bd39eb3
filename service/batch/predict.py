"""Label a file with a saved model."""

import os
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from topwork.finetune.data import sources
from topwork.finetune.data.images import IMAGE
from topwork.finetune.errors import InputError, counted
from topwork.finetune.events import notice
from topwork.finetune.examples import Examples
from topwork.finetune.model import Model
from topwork.service.batch.writers import writer_for


def check_output(out: Path, data: object, *, overwrite: bool) -> None:
    writer_for(out)
    if not out.exists():
        nearest = next(folder for folder in out.absolute().parents if folder.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise InputError(f"{out} cannot be written. Give another --out.")
    elif isinstance(data, str | os.PathLike) and Path(data).exists() and out.samefile(data):
        raise InputError(f"--out {out} is the input itself. Give another name.")
    elif out.is_dir() or not overwrite:
        raise InputError(f"{out} exists. Give another --out, or add --overwrite to replace it.")


def labelled_table(
    model: Model, data: object, *, probabilities: bool, keep: Sequence[str]
) -> pa.Table:
    """The input's own columns, then the predictions, row for row."""
    is_place = isinstance(data, str)
    examples = sources.read(data, model.roles.inputs) if is_place else model.examples_of(data)
    kept = list(dict.fromkeys(map(examples.require, keep))) or _own_columns(examples)
    outputs = model.outputs(examples)
    if outputs.errors:
        notice(
            f"No prediction for {counted(len(outputs.errors), 'row')} that could not be read "
            f"({examples.where(sorted(outputs.errors))}). The error column says why."
        )
    table = model.tabulate(outputs, probabilities=probabilities)
    for place, name in enumerate(kept):
        free = name
        while free in table.column_names or (free != name and free in kept):
            free = f"input_{free}"
        table = table.add_column(place, free, examples.table[name])
    return table


def _own_columns(examples: Examples) -> list[str]:
    if examples.is_folder:
        return ["path"]
    return [field.name for field in examples.table.schema if field.type != IMAGE]
