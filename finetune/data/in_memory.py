"""Data that a Python caller already holds: DataFrames, Arrow tables, data sets and plain rows."""

from collections.abc import Mapping, Sequence, Sized
from typing import Any

import pyarrow as pa
from PIL import Image

from topwork.finetune.data.cells import column_of
from topwork.finetune.data.image_folders import PART_NAMES
from topwork.finetune.data.images import IMAGE, cell_of
from topwork.finetune.errors import InputError, quoted
from topwork.finetune.examples import Examples


def read(data: Any) -> Examples:
    # Types are told by their package, so that pandas and datasets need not be installed.
    packages = {kind.__module__.partition(".")[0] for kind in type(data).__mro__}
    if "datasets" in packages and isinstance(data, Mapping):
        return _from_splits(data)
    if "datasets" in packages and hasattr(data, "data"):
        return Examples.of("the data set", _from_dataset(data))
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


def from_records(records: Sequence[Mapping[str, object]]) -> pa.Table:
    names = dict.fromkeys(name for record in records for name in record)
    return pa.table({name: _column([record.get(name) for record in records]) for name in names})


def _are_columns(values: list[Any]) -> bool:
    are_lists = all(isinstance(each, Sized) and not isinstance(each, str) for each in values)
    return are_lists and len(set(map(len, values))) == 1


def _column(values: Any) -> pa.Array:
    if isinstance(next((value for value in values if value is not None), None), Image.Image):
        return pa.array([cell_of(value) for value in values], IMAGE)
    return column_of(values)


def _from_dataset(dataset: Any) -> pa.Table:
    table = dataset.with_format("arrow")[:]
    columns = {}
    for name, feature in dataset.features.items():
        if type(feature).__name__ == "ClassLabel":  # -1 marks a row with no label.
            names = dict(enumerate(feature.names))
            columns[name] = pa.array([names.get(c) for c in table[name].to_pylist()], pa.string())
        elif type(feature).__name__ == "Image":
            columns[name] = pa.array([cell_of(cell) for cell in table[name].to_pylist()], IMAGE)
        else:
            columns[name] = table[name]
    return pa.table(columns)


def _from_splits(splits: Mapping[str, Any]) -> Examples:
    if unknown := [name for name in splits if name not in PART_NAMES]:
        raise InputError(
            f"The data set's splits {quoted(unknown)} are not train, validation or test. "
            "Pass the splits to use as data, validation and test."
        )
    return Examples.joined(
        [
            Examples.of(f"the {name} split", _from_dataset(dataset)).as_part(PART_NAMES[name])
            for name, dataset in splits.items()
        ]
    )
