"""Which kind of target the labels are."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from topwork.finetune.core.errors import InputError, counted, quoted
from topwork.finetune.core.recipe import Recipe, flag
from topwork.finetune.data.cells import ANSWERS, are_answers, is_list, tidy_column
from topwork.finetune.data.examples import Examples, Roles, folded
from topwork.finetune.data.schema import numbers
from topwork.finetune.data.schema.kinds import are_codes
from topwork.finetune.data.schema.label_lists import LabelListParser
from topwork.finetune.tasks.base import Task
from topwork.finetune.tasks.binary import Binary
from topwork.finetune.tasks.classification import Classification
from topwork.finetune.tasks.label_sets import LabelSets
from topwork.finetune.tasks.labelling import check_count
from topwork.finetune.tasks.probability import Probability
from topwork.finetune.tasks.regression import Regression

MAX_NUMBERED_CLASSES = 20
"""Beyond this many, numbers may as well be counts or prices as the names of classes."""
NAME_OF_CLASSES = re.compile(r"(^|[\W_])(class|category|code|id)$", re.IGNORECASE)
STATED: dict[str | None, type[Task]] = {
    kind.kind: kind for kind in (LabelSets, Probability, Regression)
}
NEEDS = {
    "positive": "two classes",
    "min_recall": "two classes",
    "min_precision": "two classes",
    "class_weight": "one class to a row",
    "loss": "a quantity",
    "bounds": "a quantity",
}


def infer(examples: Examples, roles: Roles, recipe: Recipe) -> type[Task]:
    kind = STATED.get(recipe.task) or _inferred(examples, roles.labels, recipe)
    for option, need in NEEDS.items():
        if getattr(recipe, option) is not None and option not in kind.OPTIONS:
            raise InputError(
                f"{flag(option)} needs {need}, which {quoted(roles.labels)} is not, "
                f"read as {kind.kind}. Leave it out, or give --task."
            )
    return kind


def _inferred(examples: Examples, columns: Sequence[str], recipe: Recipe) -> type[Task]:
    name, column = columns[0], examples.table[columns[0]]
    if recipe.task and (columns[1:] or is_list(column)):
        raise InputError("--task classification needs one --label, with one class in each row.")
    if columns[1:]:
        return _of_several(examples, columns)
    if is_list(column):
        return _of_lists(column, name)
    if pa.types.is_nested(column.type):
        raise InputError(f'"{name}" of {examples.name} holds records. Give --label another column.')
    counts = Counter(filter(None, tidy_column(column).to_pylist()))
    if not (recipe.task or examples.is_folder):
        if _are_sets(counts):
            return LabelSets
        if _is_quantity(counts, name, is_hinted=bool(recipe.loss or recipe.bounds)):
            return Regression
    check_count(len(counts), name)
    if not recipe.task and len(counts) > max(1, counts.total() / 2):
        raise InputError(
            f'"{name}" has {counted(len(counts), "distinct value")} in '
            f"{counted(counts.total(), 'row')}, too few rows for each to be a class. "
            "Add rows, give --label another column, or insist with --task classification."
        )
    is_binary = len(counts) == 2 or (are_answers(counts) and not recipe.task)
    return Binary if is_binary else Classification


def _of_several(examples: Examples, columns: Sequence[str]) -> type[Task]:
    cells = {name: set(tidy_column(examples.table[name]).unique().to_pylist()) for name in columns}
    if all(folded(cell) in (*ANSWERS, "x", "") for each in cells.values() for cell in each):
        return LabelSets
    for name, distinct in cells.items():
        values, is_unreadable = numbers.parse(pa.chunked_array([list(distinct)]))
        are_classes = are_codes(distinct) or NAME_OF_CLASSES.search(name)
        if are_classes or is_unreadable.sum() >= np.isfinite(values).sum():
            raise InputError(
                f'Several labels must all be quantities, or all be yes or no, and "{name}" looks '
                "like neither. Train a model for each label, or add --task regression."
            )
    return Regression


def _of_lists(column: pa.ChunkedArray, name: str) -> type[Task]:
    lists = [each for each in column[:1_000].to_pylist() if each]
    are_numbers = all(isinstance(value, int | float) for each in lists for value in each)
    if are_numbers and any(
        len(set(each)) < len(each) or any(v % 1 for v in each) for each in lists
    ):
        raise InputError(
            f'"{name}" holds vectors of numbers, not lists of labels. '
            "Give each place in them a column of its own, and each column a --label."
        )
    return LabelSets


def _are_sets(counts: Counter[str]) -> bool:
    """Not if a bar is only part of a class's name: then its parts turn up nowhere else."""
    members = LabelListParser("|").members
    if any(cell[0] == "[" and members(cell) != [cell] for cell in counts):
        return True
    if any("|" in cell for cell in counts):
        return (
            max(Counter(n for cell in counts for n in members(cell) or []).values(), default=0) > 1
        )
    # Commas are common in names and numbers, so each part must be a label by itself.
    for marks in ";", ",;":
        cells = (cell for cell in counts if re.search(rf"\D[{marks}]", cell))
        if sum(counts.keys() >= set(LabelListParser(marks).members(c) or ()) for c in cells) > 1:
            return True
    return False


def _is_quantity(counts: Counter[str], name: str, *, is_hinted: bool) -> bool:
    cells = pa.chunked_array([list(counts)], pa.string())
    values, is_unreadable = numbers.parse(cells)
    is_number, rows = np.isfinite(values), np.array(list(counts.values()))
    if are_codes(counts) or is_number.sum() <= is_unreadable.sum():
        return False
    values, rows = values[is_number], rows[is_number]
    are_repeated, are_whole = rows.sum() >= 2 * len(values), not (values % 1).any()
    if not is_hinted and are_repeated and len(values) <= MAX_NUMBERED_CLASSES:
        return False
    if is_hinted or not are_whole:
        return True
    leave_few_gaps = np.ptp(values) < 2 * len(values)
    # A quantity has rare values, unless it is rounded.
    are_all_common = (rows == 1).mean() < 0.1 and np.gcd.reduce(values.astype(np.int64)) == 1
    if (are_repeated and (leave_few_gaps or are_all_common)) or NAME_OF_CLASSES.search(name):
        raise InputError(
            f'"{name}" holds {len(values):,} whole numbers, which could be the numbers '
            "of classes or a quantity. Add --task classification or --task regression."
        )
    return True
