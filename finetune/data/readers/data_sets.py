"""Hugging Face data sets: in memory, saved to a folder, or on the Hub."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from topwork.finetune.core import hub, sandbox
from topwork.finetune.core.errors import InputError, first_line, quoted
from topwork.finetune.core.events import notice
from topwork.finetune.data.examples import Examples
from topwork.finetune.data.images import IMAGE, cell_of
from topwork.finetune.data.readers.image_folders import PART_NAMES

ADDRESS = re.compile(r"hf://(?:datasets/)?([\w.-]+/[\w.-]+)(?:/([\w.-]+))?/?")


def is_saved_in(folder: Path) -> bool:
    marks = (["dataset_dict.json"], ["state.json", "dataset_info.json"])
    return any(all((folder / name).is_file() for name in names) for names in marks)


def read_saved(folder: Path, name: str, split: str | None) -> Examples:
    if sandbox.is_active():  # Its JSON names the files to read, and they may be anywhere.
        raise InputError(f"{name} is a saved data set, which cannot be uploaded. Send Parquet.")
    import datasets

    return read(datasets.load_from_disk(str(folder)), name, split)


def read_from_hub(address: str) -> Examples:
    place, _, split = address.partition("#")
    if not (match := ADDRESS.fullmatch(place)):
        raise InputError(f"{address} is not of the form hf://OWNER/NAME[/CONFIG][#SPLIT].")
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # It would report each use.
    import datasets

    hub.cap_timeout()
    try:
        data = datasets.load_dataset(match[1], match[2])
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        reason = " ".join(str(error).splitlines()[:2]) or first_line(error)
        raise InputError(
            f"{address} cannot be loaded ({reason}). Check the name and the network; a config "
            "goes after the name, and a private data set needs HF_TOKEN."
        ) from error
    return read(data, address, split or None)


def read(data: Any, name: str, split: str | None = None) -> Examples:
    if not isinstance(data, Mapping):
        return Examples.of(name, _table(data))
    if split and split not in data:
        raise InputError(f"{name} names no split. They are {quoted(data)}.")
    if split or len(data) == 1:
        return Examples.of(name, _table(data[split or next(iter(data))]))
    if not (known := [each for each in data if each in PART_NAMES]):
        raise InputError(f"{name} has the splits {quoted(data)}. Name one, as in {name}#SPLIT.")
    if unknown := [each for each in data if each not in known]:
        notice(f"Of {name}, the splits {quoted(unknown)} are not used.")
    parts = [Examples.of(f"the {s} split", _table(data[s])).as_part(PART_NAMES[s]) for s in known]
    return replace(Examples.joined(parts), name=name)


def _table(dataset: Any) -> pa.Table:
    table, columns = dataset.with_format("arrow")[:], {}
    for name, feature in dataset.features.items():
        member = getattr(feature, "feature", feature)
        column = table[name]
        if type(member).__name__ == "ClassLabel":
            name_of = dict(enumerate(member.names)).get  # -1 marks a row with no label.
            if member is feature:
                column = pa.array(map(name_of, column.to_pylist()), pa.string())
            else:
                sets = [each and list(map(name_of, each)) for each in column.to_pylist()]
                column = pa.array(sets, pa.list_(pa.string()))
        elif type(feature).__name__ == "Image":
            column = pa.array([cell_of(cell) for cell in column.to_pylist()], IMAGE)
        columns[name] = column
    return pa.table(columns)
