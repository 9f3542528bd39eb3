"""Decide which columns are predicted, which are learnt from, and which are left alone."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topwork.finetune.core.errors import InputError, listed, quoted
from topwork.finetune.core.events import notice
from topwork.finetune.core.recipe import Kind, Recipe
from topwork.finetune.data import image_paths
from topwork.finetune.data.cells import tidy_column
from topwork.finetune.data.examples import Examples, Roles
from topwork.finetune.data.schema import kinds
from topwork.finetune.data.splits import leaks

DEFAULT_LABEL = "label"
ROWS_SAMPLED = 5_000
ROWS_IN_A_RUN = 250


def assign(examples: Examples, recipe: Recipe) -> Roles:
    labels = _labels(examples, recipe)
    weight, group, time = (
        examples.require(name) if name else None
        for name in (recipe.weight, recipe.group, recipe.time)
    )
    chosen = list(dict.fromkeys(map(examples.require, recipe.input)))
    unused = {examples.require(name): "ignored as asked" for name in recipe.ignore}
    if clash := [name for name in chosen if name in labels or name in unused]:
        raise InputError(f"{quoted(clash)} cannot be an --input and also a label or ignored.")
    for option, name in ("weight", weight), ("group", group), ("time", time):
        if name in labels:
            raise InputError(f'"{name}" cannot be both a label and the --{option}.')
    if time and recipe.random_split:
        raise InputError("--time and --random-split ask for different splits. Leave one out.")
    if examples.is_folder:
        unused["path"] = "file names are not learnt from"

    taken = {*labels, weight, group}
    others = [n for n in examples.table.column_names if n not in taken and n not in unused]
    sample, stated = _sample(examples), _stated_kinds(examples, recipe)
    if chosen:
        inputs = {
            name: stated.get(name) or _named_kind(name, _examine(name, examples, sample))
            for name in chosen
        }
        unused |= {name: "not an --input" for name in others if name not in inputs}
    else:
        inputs, objections = _find_inputs(examples, sample, others, labels, stated)
        unused |= objections
    if len(pictures := [name for name, kind in inputs.items() if kind == "image"]) > 1:
        raise InputError(
            f"A model reads one column of images, not {quoted(pictures)}. --ignore one."
        )
    unused = {name: why for name, why in unused.items() if name not in {*taken, time}}
    return Roles(inputs, labels, {}, weight, group, recipe.group_pattern, time, unused)


def for_a_backbone(examples: Examples, named: Sequence[str]) -> Roles:
    """The texts or the images to embed, of rows that may have no label."""
    names = list(map(examples.require, named)) or examples.table.column_names
    if examples.is_folder:
        return Roles({"image": "image"}, ())
    found = {name: _examine(name, examples, examples.table).kind for name in names}
    inputs: dict[str, Kind] = {
        name: "image" if kind == "image" else "text"
        for name, kind in found.items()
        if kind in ("text", "image") or named or len(names) == 1
    }
    if len(inputs) != 1 and not (named and set(inputs.values()) == {"text"}):
        raise InputError(
            f"Say which column of {examples.name} to embed, with --input: one of images, or any "
            f"of text. Its columns are: {listed(examples.table.column_names, 30)}."
        )
    return Roles(inputs, ())


def _labels(examples: Examples, recipe: Recipe) -> tuple[str, ...]:
    if recipe.label:
        return tuple(dict.fromkeys(map(examples.require, recipe.label)))
    if label := examples.find(DEFAULT_LABEL) or examples.find(f"{DEFAULT_LABEL}s"):
        return (label,)
    raise InputError(
        f"Say which column of {examples.name} to predict, with --label. "
        f"Its columns are: {listed(examples.table.column_names, 30)}."
    )


def _sample(examples: Examples) -> pa.Table:
    """Runs of neighbouring rows from all over the file, but none that is held out."""
    rows = np.flatnonzero(~examples.is_held_out)
    if not len(rows):
        raise InputError(f"{examples.name} has no training rows. Add a train split.")
    every = -(-len(rows) // ROWS_SAMPLED)
    return examples.table.take(rows[np.arange(len(rows)) // ROWS_IN_A_RUN % every == 0])


def _stated_kinds(examples: Examples, recipe: Recipe) -> dict[str, Kind]:
    statements = (statement.rpartition("=") for statement in recipe.kind)
    return {examples.require(name): cast(Kind, kind) for name, _, kind in statements}


def _examine(name: str, examples: Examples, sample: pa.Table) -> kinds.ColumnType:
    if kinds.is_row_index(name, sample):
        return kinds.ColumnType("number", "a row index")
    finding = kinds.examine(name, sample[name], len(examples))
    if finding.kind is None:  # The sample may have missed a column's few cells.
        column = examples.table[name].filter(~examples.is_held_out)
        filled = column.filter(pc.not_equal(tidy_column(column), ""))
        return kinds.examine(name, filled[:ROWS_SAMPLED], len(examples))
    return finding


def _named_kind(name: str, finding: kinds.ColumnType) -> Kind:
    if finding.kind is None:
        raise InputError(f'The --input "{name}" is {finding.objection}. Name another column.')
    return "text" if finding.words >= 3 else finding.kind


def _find_inputs(
    examples: Examples,
    sample: pa.Table,
    candidates: list[str],
    labels: tuple[str, ...],
    stated: dict[str, Kind],
) -> tuple[dict[str, Kind], dict[str, str]]:
    """The columns to learn from, and the objection to each of the rest."""
    findings, objections = {}, {}
    known = [leaks.Label(sample[name]) for name in labels]
    for name in candidates:
        found = (
            kinds.ColumnType(stated[name]) if name in stated else _examine(name, examples, sample)
        )
        if found.kind != "image" and any(each.is_restated_by(sample[name]) for each in known):
            objections[name] = "a restatement of the label"
        elif found.kind == "image" and _has_no_files(examples, name):
            objections[name] = "paths of images that are not there"
        elif found.objection:
            objections[name] = found.objection
        else:
            findings[name] = found
    inputs = {name: found.kind for name, found in findings.items() if found.kind}
    if len(inputs) == 1 and all(found.words >= 3 for found in findings.values()):
        inputs = dict.fromkeys(inputs, "text")  # A few sentences, each repeated many times.
    # Beside anything else, a word that differs from row to row is a name or a key.
    lone_words = [n for n, kind in inputs.items() if kind == "text" and 0 < findings[n].words < 1.5]
    for name in lone_words if len(lone_words) < len(inputs) else []:
        objections[name] = "an identifier"
        del inputs[name]

    said = listed(f'"{name}" ({objection})' for name, objection in objections.items())
    if not inputs:
        advice = f" Left out: {said}. To use one anyway, name it with --input." if said else ""
        raise InputError(f"{examples.name} has no column to learn from.{advice}")
    if objections:
        notice(f"Not learnt from: {said}. To use such a column, name the inputs with --input.")
    return inputs, objections


def _has_no_files(examples: Examples, name: str) -> bool:
    are_paths = image_paths.holds_paths(examples.table[name])
    return are_paths and image_paths.root_of(examples, name) is None
