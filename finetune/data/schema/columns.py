"""Pick a model's inputs out of any table, in one form whatever the source wrote."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topwork.finetune.core.errors import InputError
from topwork.finetune.core.recipe import Kind
from topwork.finetune.data import image_paths, images
from topwork.finetune.data.cells import is_string, mapped, mask_of, tidy_column
from topwork.finetune.data.examples import Examples, Roles, Rows, folded
from topwork.finetune.data.schema import dates
from topwork.finetune.data.schema.notation import NotationParser
from topwork.finetune.data.schema.numbers import NumberParser


class Selection(NamedTuple):
    table: pa.Table
    """Under the training names: tidy text, image cells, floats, folded categories, timestamps."""
    unreadable: dict[str, Rows]
    """The cells that should hold a number or a date and do not. In `table` they are missing."""
    in_doubt: dict[str, Rows]
    """The cells that could be read in two ways."""

    @property
    def is_blank(self) -> np.ndarray:
        """Which rows have no input at all."""
        return np.asarray(np.all([_is_empty(column) for column in self.table.columns], axis=0))

    def faults(self, roles: Roles) -> dict[int, str]:
        """Why each row that cannot be predicted cannot be."""
        first, *others = roles.inputs.values()
        blank = "every input is empty" if others else f"the {first} is empty"
        faults = dict.fromkeys(np.flatnonzero(self.is_blank).tolist(), blank)
        for name, rows in self.unreadable.items():
            faults |= dict.fromkeys(rows.tolist(), f'"{name}" is not {expected_in(name, roles)}')
        for name, rows in self.in_doubt.items():
            parser = roles.parser(name, NotationParser)
            reason = f'"{name}" is a {roles.inputs[name]} {parser.AMBIGUITY}'
            faults |= dict.fromkeys(rows.tolist(), reason)
        return faults


def select(examples: Examples, roles: Roles) -> Selection:
    if examples.is_folder and set(roles.inputs.values()) != {"image"}:
        raise InputError(f"{examples.name} holds only images, but a table is needed. Give one.")
    columns, unreadable, in_doubt = {}, {}, {}
    for name, kind in roles.inputs.items():
        found = heading_of(examples, name, kind)
        column = examples.table[found]
        if kind == "image":
            are_paths = is_string(column) or column.null_count == len(column)
            columns[name] = (
                image_paths.as_cells(examples, found) if are_paths else images.as_cells(column)
            )
        elif images.holds_images(column):
            raise InputError(f'"{found}" in {examples.name} must be {kind}, not images.')
        elif kind == "text":
            columns[name] = tidy_column(column)
        elif kind == "category":
            columns[name] = mapped(_category, tidy_column(column))
        else:
            (values, faults), doubts = roles.parser(name, NotationParser).read_rows(examples, found)
            as_column = dates.as_column if kind == "date" else _as_numbers
            columns[name] = as_column(values)
            if faults.any():
                unreadable[name] = np.flatnonzero(faults)
            if doubts.any():
                in_doubt[name] = np.flatnonzero(doubts)
    return Selection(pa.table(columns), unreadable, in_doubt)


def expected_in(name: str, roles: Roles) -> str:
    parser = roles.parsers[name]
    unit = isinstance(parser, NumberParser) and (parser.unit or parser.currency)
    return f"a {roles.inputs[name]}" + (f" in {unit}" if unit else "")


def heading_of(examples: Examples, name: str, kind: Kind) -> str:
    """A folder's column has no name of the user's, so a lone column of images needs none."""
    if kind != "image" or examples.find(name):
        return examples.require(name, " The model needs it: rename a column, or add a header.")
    table = examples.table
    pictures = [
        heading
        for heading in table.column_names
        if images.holds_images(table[heading]) or image_paths.holds_paths(table[heading])
    ]
    if examples.is_folder or len(pictures) == 1:
        return "image" if examples.is_folder else str(pictures[0])
    return examples.require(name, " The model needs images: a folder, a zip, or their paths.")


def paths_in(examples: Examples, roles: Roles) -> pa.ChunkedArray | None:
    """The paths of the images, if they have any."""
    names = [heading_of(examples, name, "image") for name in roles.modalities.get("image", [])]
    paths = examples.table["path" if examples.is_folder else names[0]] if names else None
    return paths if paths is not None and is_string(paths) else None


def _is_empty(column: pa.ChunkedArray) -> np.ndarray:
    if column.type == images.IMAGE:
        return images.are_absent(column)
    return mask_of(pc.equal(column, "") if is_string(column) else column.is_null())


def _category(cell: str) -> str:
    """A column with gaps turns its whole numbers into floats when pandas saves it."""
    whole = cell.removesuffix(".0")
    return whole if whole.removeprefix("-").isdigit() else folded(cell)


def _as_numbers(values: np.ndarray) -> pa.Array:
    return pa.array(values, pa.float64(), from_pandas=True)
