"""Decide which column is the label and which are learnt from, and pick them out of any table."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa

from topwork.finetune.data import images
from topwork.finetune.data.cells import is_number, tidy_column
from topwork.finetune.errors import InputError, listed, quoted
from topwork.finetune.events import notice
from topwork.finetune.examples import Examples, Roles
from topwork.finetune.recipe import Recipe

DEFAULT_LABEL = "label"
ROWS_SAMPLED = 5_000
NUMBER = re.compile(r"[\d\s.,:/+%$€£-]+")
YEAR_OR_TIME = re.compile(r"(?<!\d)((19|20)\d\d|\d\d?:\d\d)(?!\d)")
# Scripts that put no spaces between words, in which about two characters make a word.
UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]{1,2}")
FEWEST_WORDS_OF_PROSE = 3
PATHS_ADVICE = "Give the images as one folder per class, or as bytes in the table."


def assign(examples: Examples, recipe: Recipe) -> Roles:
    label = _label(examples, recipe)
    group = examples.require(recipe.group) if recipe.group else None
    chosen = list(dict.fromkeys(examples.require(name) for name in recipe.input))
    unused = {examples.require(name): "ignored as asked" for name in recipe.ignore}
    if clash := [name for name in chosen if name == label or name in unused]:
        raise InputError(f"{quoted(clash)} cannot be an --input and also the label or ignored.")
    if group == label:
        raise InputError(f'"{label}" cannot be both the label and the --group.')

    if examples.is_folder:
        unused["path"] = "file names are not learnt from"
    others = [name for name in examples.table.column_names if name not in (label, group, *unused)]
    pictures = [name for name in chosen or others if images.holds_images(examples.table[name])]
    if pictures and len(chosen or pictures) > 1:
        raise InputError(
            f"A model learns from text or from one column of images, not from all of "
            f"{quoted(chosen or pictures)}. Choose with --input."
        )
    if not pictures and (paths := [n for n in chosen if _are_image_paths(examples.table[n])]):
        raise InputError(f"{quoted(paths)} holds the paths of images, not text. {PATHS_ADVICE}")
    if chosen or pictures:
        inputs = chosen or pictures
        reason = "not an --input" if chosen else "the images are the input"
        unused |= {name: reason for name in others if name not in inputs}
    else:
        inputs, reasons = _find_text(examples, others, label)
        unused |= reasons
    unused = {name: reason for name, reason in unused.items() if name not in (label, group)}
    return Roles("image" if pictures else "text", tuple(inputs), label, group, unused)


def select_inputs(examples: Examples, roles: Roles) -> pa.Table:
    """The input columns under their training names, as tidy text or as image cells."""
    table = examples.table
    if roles.modality == "text":
        if examples.is_folder:
            raise InputError(f"{examples.name} holds images, but text is needed. Give a table.")
        advice = " The model needs it: rename the column of text, or add a header."
        columns = {name: table[examples.require(name, advice)] for name in roles.inputs}
        if any(images.holds_images(column) for column in columns.values()):
            raise InputError(f"{quoted(columns)} in {examples.name} must be text, not images.")
        return pa.table({name: _strings(column) for name, column in columns.items()})
    # A folder's column has no name of the user's, so a lone column of images needs none.
    pictures = [name for name in table.column_names if images.holds_images(table[name])]
    if not pictures:
        raise InputError(
            f"{examples.name} holds no images. Give a folder, a zip, or a table of image bytes."
        )
    found = pictures[0] if len(pictures) == 1 else examples.require(roles.inputs[0])
    return pa.table({roles.inputs[0]: images.as_cells(table[found])})


def select(examples: Examples, roles: Roles) -> Examples:
    """Only the columns that have a role, in the same form whatever the source."""
    table = select_inputs(examples, roles)
    if roles.label in roles.inputs:
        raise InputError(f'"{roles.label}" is the input. Give --label another column.')
    label = DEFAULT_LABEL if examples.is_folder else examples.require(roles.label)
    table = table.append_column(roles.label, _strings(examples.table[label]))
    if roles.group and roles.group not in roles.inputs:
        found = examples.find(roles.group)  # Held-out files may do without it.
        groups = examples.table[found] if found else pa.nulls(len(examples))
        table = table.append_column(roles.group, _strings(groups))
    return replace(examples, table=table)


def _strings(column: pa.ChunkedArray) -> pa.Array:
    return pa.array(tidy_column(column), pa.large_string())


def _label(examples: Examples, recipe: Recipe) -> str:
    label = examples.require(recipe.label) if recipe.label else examples.find(DEFAULT_LABEL)
    if label is None:
        raise InputError(
            f"Say which column of {examples.name} to predict, with --label. "
            f"Its columns are: {listed(examples.table.column_names, 30)}."
        )
    if pa.types.is_nested(examples.table[label].type):
        raise InputError(
            f'The column "{label}" of {examples.name} holds lists or records. '
            "Give --label a column with one class in each row."
        )
    return label


def _find_text(
    examples: Examples, candidates: list[str], label: str
) -> tuple[list[str], dict[str, str]]:
    """The columns of prose, or failing those the one richest in words; and why not the rest."""
    rows = np.random.default_rng(0).permutation(len(examples))[:ROWS_SAMPLED]
    sample = examples.table.select([*candidates, label]).take(rows)
    labels = tidy_column(sample[label])
    reasons, prose, words_in = {}, [], dict[str, int]()
    for name in candidates:
        cells = tidy_column(sample[name])
        distinct = set(cells) - {""}
        words = sum(len(UNSPACED.sub(" x ", cell).split()) for cell in distinct)
        is_wordy = words >= FEWEST_WORDS_OF_PROSE * len(distinct)
        is_category = len(distinct) <= min(50, len(cells) // 5)
        if not distinct:
            reasons[name] = "empty"
        elif _restates(cells, labels):
            reasons[name] = "restates the label"
            notice(f'The column "{name}" restates the label, so it is not learnt from.')
        elif sum(map(_is_date_or_number, distinct)) > 0.9 * len(distinct):
            reasons[name] = "numbers or dates"
        elif _are_image_paths(sample[name]):
            reasons[name] = "paths of images"
        elif _are_identifiers(distinct):
            reasons[name] = "an identifier"
        elif is_category and not is_wordy:
            reasons[name] = "a category"
        else:
            words_in[name] = words
            if is_wordy and not is_category:
                prose.append(name)
    if not words_in:
        why = "".join(f' "{name}": {reason}.' for name, reason in list(reasons.items())[:8])
        advice = "To read a column as text anyway, name it with --input."
        raise InputError(
            f"{examples.name} has no column of text or images to learn from.{why} "
            + (PATHS_ADVICE if "paths of images" in reasons.values() else advice)
        )
    inputs = prose or [max(words_in, key=words_in.__getitem__)]
    return inputs, reasons | {name: "not free text" for name in words_in if name not in inputs}


def _restates(cells: list[str], labels: list[str]) -> bool:
    pairs = {(cell, label) for cell, label in zip(cells, labels, strict=True) if cell and label}
    one_to_one = len(pairs) == len({cell for cell, _ in pairs}) == len({name for _, name in pairs})
    return one_to_one and 1 < len(pairs) <= len(cells) // 2


def _is_date_or_number(cell: str) -> bool:
    """A date has few words, in any language: a weekday, a month, a time zone."""
    is_date = YEAR_OR_TIME.search(cell) and len(re.findall(r"[^\W\d]+", cell)) <= 4
    return bool(is_number(cell) or NUMBER.fullmatch(cell) or (is_date and len(cell) < 40))


def _are_identifiers(distinct: set[str]) -> bool:
    """Codes: no spaces, and a digit."""
    code = re.compile(r"(?=.*\d)[!-~]+")
    return sum(code.fullmatch(cell) is not None for cell in distinct) > 0.9 * len(distinct)


def _are_image_paths(column: pa.ChunkedArray) -> bool:
    """As text, they would give the class away by the folder's name."""
    cells = tidy_column(column[:ROWS_SAMPLED])
    return sum(cell.lower().endswith(images.ENDINGS) for cell in cells) > len(cells) / 2
