"""One `read` for every source of rows."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from topwork.finetune.data import delimited, image_folders, images, in_memory
from topwork.finetune.data.cells import tidy
from topwork.finetune.errors import InputError, first_line, listed, quoted, suggestion
from topwork.finetune.events import notice
from topwork.finetune.examples import Examples

PLAIN_TYPES = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


def _read_json_lines(path: Path, expected: Collection[str]) -> Examples:
    records, places = [], []
    for number, line in enumerate(re.split("\r\n|\r|\n", delimited.decode(path)), start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(
                f"{path} is damaged: line {number} is not a JSON object. "
                'Each line must be one whole row, such as {"text": "...", "label": "..."}.'
            )
        records.append({name.strip(): value for name, value in record.items()})
        places.append(f"line {number}")
    if not records:
        raise InputError(f"{path} is empty. It needs at least one row.")
    return Examples.of(str(path), in_memory.from_records(records), places)


READERS: dict[str, Callable[[Path, Collection[str]], Examples]] = {
    ".csv": delimited.read,
    ".tsv": delimited.read,
    ".txt": delimited.read,
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".parquet": lambda path, _: Examples.of(str(path), pq.ParquetFile(path).read()),
    ".zip": lambda path, _: image_folders.read_zip(path),
}


def read(data: object, expected: Collection[str] = ()) -> Examples:
    """Read a file, a folder or a Python object. `expected` are headings that it should have."""
    if isinstance(data, str | os.PathLike):
        examples = _read_path(Path(data).expanduser(), expected)
    else:
        examples = in_memory.read(data)
    headings = enumerate(examples.table.column_names, start=1)
    names = [tidy(name) or f"column {number}" for number, name in headings]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(
            f"{examples.name} has several columns called {quoted(repeated)}. Rename all but one."
        )
    # Polars hands over Arrow's view types, which cannot be indexed.
    types = [PLAIN_TYPES.get(kind, kind) for kind in examples.table.schema.types]
    table = examples.table.rename_columns(names).cast(pa.schema(zip(names, types, strict=True)))
    return replace(examples, table=table)


def read_held_out(data: object, expected: Collection[str], part: str) -> Examples:
    """Rows to score on. From a source that has its own splits, only the one asked for."""
    examples = read(data, expected)
    if len(set(examples.parts) - {""}) > 1:
        if part not in examples.parts:
            raise InputError(f"{examples.name} has splits, but no {part} split. Name one of them.")
        notice(f"Only the {part} split of {examples.name} is used as {part} rows.")
        examples = examples.take(np.flatnonzero(examples.parts == part))
    return examples.as_part(part)


def _read_path(path: Path, expected: Collection[str]) -> Examples:
    try:
        if path.is_dir():
            return image_folders.read_folder(path)
        if not path.exists():
            nearby = [str(other) for other in path.parent.glob("*")]
            hint = suggestion(str(path), nearby) or " Check the path."
            raise InputError(f"{path} does not exist.{hint}")
        if path.suffix.lower() in images.ENDINGS:
            return image_folders.read_image(path)
        if (reader := READERS.get(path.suffix.lower())) is None:
            raise InputError(
                f"{path} is not a kind of file that can be read. "
                f"Give a folder of images, or a file that ends in {listed(READERS)}. "
                "Save a spreadsheet as CSV."
            )
        return reader(path, expected)
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise InputError(
            f"{path} cannot be read ({first_line(error)}). Check the file and its permissions."
        ) from error
