"""From the user's sources to rows that are fit to learn from, with every omission reported."""

import hashlib
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from topwork.finetune.data import images, roles, sources
from topwork.finetune.data.split import linked, make_split
from topwork.finetune.errors import InputError, counted
from topwork.finetune.events import notice, tracked
from topwork.finetune.examples import Examples, Roles, Split, folded
from topwork.finetune.recipe import Recipe
from topwork.finetune.tasks import Task, infer_task

IMAGES_PER_CHECK = 2_048


@dataclass(frozen=True)
class Labelled:
    examples: Examples
    roles: Roles
    split: Split
    task: Task
    left_out: int
    fingerprint: str
    """A hash of the inputs, labels and split. It is the same whatever format held them."""


def prepare(
    data: object, recipe: Recipe, *, validation: object = None, test: object = None
) -> Labelled:
    main = sources.read(data, [recipe.label or roles.DEFAULT_LABEL])
    if not len(main):
        raise InputError(f"{main.name} has no rows. Add labelled rows below the header.")
    assigned = roles.assign(main, recipe)
    everything = [main]
    for part, source in ("validation", validation), ("test", test):
        if source is None:
            continue
        if part in main.parts:
            raise InputError(f"{main.name} has its own {part} split. Leave out --{part}.")
        everything.append(sources.read_held_out(source, [assigned.label], part))

    kept = [usable(source, assigned) for source in everything]
    examples = Examples.joined([rows for rows, _ in kept])
    contents = [content for _, source_contents in kept for content in source_contents]
    labels = examples.values(assigned.label)
    parts = examples.parts
    given = (parts == "validation") | (parts == "test")
    if given.all():
        raise InputError(f"{main.name} has no training rows. Add a train split.")
    task = infer_task(labels[~given], assigned.label, recipe)

    keys = {"input": np.array(contents, dtype=object)}
    if assigned.group:
        keys["group"] = np.array(
            [folded(group) for group in examples.values(assigned.group)], object
        )
    # Held-out files play no part in the cut, so that changing them changes no choice.
    groups = linked([np.where(given, "", column) for column in keys.values()])
    split = make_split(task.strata(labels), groups, parts, recipe)
    _report_copies(examples, keys, split, given)
    task.review(labels, split)
    left_out = sum(map(len, everything)) - len(examples)
    return Labelled(examples, assigned, split, task, left_out, _hash(contents, labels, split))


def usable(source: Examples, assigned: Roles) -> tuple[Examples, list[str]]:
    """The rows that have a label and a readable input, and a key to each one's content."""
    examples = roles.select(source, assigned)
    unlabelled = examples.values(assigned.label) == ""
    if unlabelled.all():
        advice = (
            "Put each image in a folder named after its class."
            if source.is_folder
            else f'Fill in the column "{assigned.label}".'
        )
        raise InputError(f"No row of {source.name} has a label. {advice}")
    contents = _contents(examples, assigned)
    unreadable = np.array([not content for content in contents], bool) & ~unlabelled
    lacking = "no text" if assigned.modality == "text" else "no readable image"
    for fault, mask in ("no label", unlabelled), (lacking, unreadable):
        if len(rows := np.flatnonzero(mask)):
            notice(
                f"Left out {counted(len(rows), 'row')} of {source.name} with {fault} "
                f"({examples.where(rows)})."
            )
    rows = np.flatnonzero(~unlabelled & ~unreadable)
    if not len(rows):
        raise InputError(f"Every labelled row of {source.name} has {lacking}. Check the input.")
    return examples.take(rows), [contents[row] for row in rows]


def _contents(examples: Examples, assigned: Roles) -> list[str]:
    """A key that copies of an input share. It is empty where the input cannot be read."""
    if assigned.modality == "text":
        columns = [examples.table[name].to_pylist() for name in assigned.inputs]
        return [folded(" ".join(cells)) for cells in zip(*columns, strict=True)]

    def checked_digest(file: bytes) -> str:
        images.decode(file, 1)  # Only decoding shows that a file was cut short.
        return hashlib.sha256(file).hexdigest()

    cells = examples.table[assigned.inputs[0]]
    return [
        "" if isinstance(digest, images.Unreadable) else digest
        for start in tracked("checking images", range(0, len(cells), IMAGES_PER_CHECK))
        for digest in images.map_files(checked_digest, cells[start : start + IMAGES_PER_CHECK])
    ]


def _report_copies(
    examples: Examples, keys: dict[str, np.ndarray], split: Split, given: np.ndarray
) -> None:
    own = keys["input"][~given]
    if copies := len(own) - len(set(own)):
        notice(
            f"Found {counted(copies, 'duplicate')} of other rows' inputs. "
            "Copies stay on one side of the split."
        )
    for kind, column in keys.items():
        for (earlier, its_rows), (later, rows) in combinations(split._asdict().items(), 2):
            seen = set(column[its_rows]) - {""}
            if shared := [row for row in rows if column[row] in seen]:
                notice(
                    f"The given split overlaps: {earlier} rows have the same {kind} as "
                    f"{counted(len(shared), f'{later} row')} ({examples.where(shared)}), "
                    "which can flatter the scores."
                )


def _hash(contents: list[str], labels: np.ndarray, split: Split) -> str:
    digest = hashlib.sha256()
    for rows in split:
        digest.update("".join(f"{contents[row]}\0{labels[row]}\0" for row in rows).encode() + b"\1")
    return digest.hexdigest()
