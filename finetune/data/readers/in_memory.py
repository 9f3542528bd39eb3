"""Data that a Python caller already holds: DataFrames, Arrow tables, data sets and plain rows."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from topwork.finetune.core.errors import InputError, quoted
from topwork.finetune.core.recipe import Kind
from topwork.finetune.data.cells import column_of
from topwork.finetune.data.examples import Examples
from topwork.finetune.data.images import IMAGE, cell_of, is_one_image
from topwork.finetune.data.readers import data_sets
from topwork.finetune.data.readers.files import check_width


def read(data: Any) -> Examples:
    # Types are told by their package, because pandas and datasets are slow to import.
    packages = {kind.__module__.partition(".")[0] for kind in type(data).__mro__}
    if "datasets" in packages and hasattr(data, "data"):
        return data_sets.read(data, "the data set")
    if "pandas" in packages and hasattr(data, "columns"):
        columns = [_column(column.array) for _, column in data.items()]
        return Examples.of("the DataFrame", pa.table(columns, [str(n) for n in data.columns]))
    if hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns"):
        return Examples.of("the table", pa.table(data))
    if isinstance(data, Mapping) and _are_columns(list(data.values())):
        return Examples.of("the table", pa.table({str(n): _column(v) for n, v in data.items()}))
    if isinstance(data, Sequence) and data and all(isinstance(row, Mapping) for row in data):
        return Examples.of("the rows", from_records(data))
    raise InputError(
        f"This {type(data).__name__} cannot be read as rows. Give a path, a DataFrame, an Arrow "
        "table, a datasets.Dataset, a list of dicts or a dict of equally long lists."
    )


def as_table(data: Any, inputs: Mapping[str, Kind]) -> Any:
    """A plain list of a model's inputs, under their name. A table is left as it is."""
    (name, kind), *others = inputs.items()
    is_image = kind == "image" and isinstance(data, np.ndarray) and is_one_image(data)
    if isinstance(data, str | bytes) or is_image:
        raise InputError("Give a list of inputs, even of one, or a pathlib.Path to read from.")
    is_table = hasattr(data, "columns") or hasattr(data, "column_names")
    if is_table or isinstance(data, Mapping) or not isinstance(data, Iterable):
        return data
    items = data.to_pylist() if isinstance(data, pa.Array | pa.ChunkedArray) else list(data)
    are_rows = bool(items) and all(isinstance(item, Mapping) for item in items)
    if kind == "image" and not others:
        cells = [cell_of(item.get(name, item) if are_rows else item) for item in items]
        return pa.table({name: pa.array(cells, IMAGE)})
    if are_rows:
        return items
    if not others:
        return pa.table({name: column_of(items)})
    # Names are safer than an order, but a pair of texts has no other way to be written.
    if all(isinstance(item, tuple | list) and len(item) == len(inputs) for item in items):
        return {name: [item[place] for item in items] for place, name in enumerate(inputs)}
    raise InputError(f"Give each row as a dict with the keys {quoted(inputs, 30)}.")


def from_records(records: Sequence[Mapping[str, object]]) -> pa.Table:
    names = dict.fromkeys(name for record in records for name in record)
    check_width("The table", len(names))
    return pa.table({name: _column([record.get(name) for record in records]) for name in names})


def _are_columns(values: list[Any]) -> bool:
    are_lists = all(isinstance(each, Sized) and not isinstance(each, str) for each in values)
    return are_lists and len(set(map(len, values))) == 1


def _column(values: Any) -> pa.Array:
    first = next((value for value in values if value is not None), None)
    if isinstance(first, Image.Image) or getattr(first, "ndim", 0) > 1:
        return pa.array([cell_of(value) for value in values], IMAGE)
    return column_of(values)
