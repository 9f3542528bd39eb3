"""From the user's sources to labelled rows, their split, and the task that they pose."""

import hashlib
import math
from collections import Counter
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topwork.finetune import tasks
from topwork.finetune.data import columns, dates, image_paths, leaks, numbers, roles, sources
from topwork.finetune.data.cells import is_string, mapped, tidy_column
from topwork.finetune.data.split import linked, make_split
from topwork.finetune.data.usable import usable
from topwork.finetune.errors import InputError, counted, quoted
from topwork.finetune.events import notice
from topwork.finetune.examples import Examples, Roles, Split, folded
from topwork.finetune.recipe import Recipe
from topwork.finetune.tasks import Task

ROWS_CHECKED_FOR_LEAKS = 5_000
MOST_COPIES = 10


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
    main = sources.read(data, recipe.label or [roles.DEFAULT_LABEL])
    if not len(main):
        raise InputError(f"{main.name} has no rows. Add labelled rows below the header.")
    assigned = roles.assign(main, recipe)
    kind = tasks.infer(main.take(np.flatnonzero(~main.is_held_out)), assigned, recipe)
    everything = [main]
    for part, source in ("validation", validation), ("test", test):
        if source is None:
            continue
        if part in main.parts:
            raise InputError(f"{main.name} has its own {part} split. Leave out --{part}.")
        everything.append(sources.read_held_out(source, assigned.labels, part))

    placed = (_with_group_and_time(source, assigned, recipe) for source in everything)
    examples = Examples.joined([usable(source, assigned, kind) for source in placed])
    if examples.is_held_out.all():
        raise InputError(f"No training row of {main.name} can be used. Check the notes above.")
    labels = examples.fact("label")
    split = _split(examples, kind.strata(labels), assigned, recipe)
    task = kind.from_labels(labels[split.train], assigned.labels, recipe)
    task.review(labels, split)
    _report_leaks(examples.take(split.train), assigned, task)
    left_out = sum(map(len, everything)) - len(examples)
    return Labelled(examples, assigned, split, task, left_out, _fingerprint(examples, split))


def _with_group_and_time(source: Examples, assigned: Roles, recipe: Recipe) -> Examples:
    """Held-out files may do without either."""
    nothing = pa.chunked_array([pa.nulls(len(source))])
    group = source.find(assigned.group) if assigned.group else None
    groups = mapped(folded, tidy_column(source.table[group] if group else nothing))
    pattern = recipe.group_pattern
    by_path = _groups_by_path(source, assigned, pattern) if pattern else tidy_column(nothing)
    times = np.full(len(source), np.nan)
    if assigned.time and (name := source.find(assigned.time)):
        times = _times(source, name, assigned)
    return source.with_facts(group=groups, path_group=by_path, time=times)


def _groups_by_path(source: Examples, assigned: Roles, pattern: str) -> pa.Array:
    names = [columns.heading_of(source, n, "image") for n in assigned.modalities.get("image", [])]
    paths = source.table["path" if source.is_folder else names[0]] if names else None
    if paths is None or not is_string(paths):
        raise InputError(f"--group-pattern needs image paths, and {source.name} has none.")
    groups = image_paths.groups(paths, pattern)
    if not any(groups.to_pylist()) and not source.is_held_out.all():
        raise InputError(f'--group-pattern matches no path, such as "{paths[0]}". Correct it.')
    return groups


def _times(source: Examples, name: str, assigned: Roles) -> np.ndarray:
    """Dates, or numbers such as years."""
    readings = [reader.read(source, name, assigned.notation) for reader in (dates, numbers)]
    times, is_unreadable = min(readings, key=lambda reading: reading.is_unreadable.sum())
    if is_unreadable.any():
        raise InputError(
            f"{source.cite(name, is_unreadable.argmax())}, which is neither a date nor a number. "
            "Correct it, or give --time another column."
        )
    if len(rows := np.flatnonzero(np.isnan(times) & ~source.is_held_out)):
        notice(
            f'{counted(len(rows), "row")} with no "{name}" will count as the oldest '
            f"({source.where(rows)})."
        )
    return times


def _split(examples: Examples, strata: np.ndarray, assigned: Roles, recipe: Recipe) -> Split:
    given = examples.is_held_out
    keys = {"group": examples.fact("group"), "path group": examples.fact("path_group")}
    if not _recurs_by_chance(examples.table.filter(~given), assigned):
        keys["input"] = _input_keys(examples)
        own = keys["input"][~given]
        if copies := len(own) - len(set(own)):
            notice(
                f"Found {counted(copies, 'duplicate')} of other rows' inputs. "
                "Copies stay on one side of the split."
            )
    # Held-out files play no part in the cut, so that changing them changes no choice.
    groups = linked([np.where(given, "", column) for column in keys.values()])
    times = examples.fact("time") if assigned.time else None
    split = make_split(strata, groups, examples.parts, recipe, times)
    _report_overlap(examples, keys, split)
    return split


def _input_keys(examples: Examples) -> np.ndarray:
    """A text or an image that recurs is a copy whatever its side columns say, unless it is as
    common as "No comment".
    """
    contents, sides = examples.fact("content"), examples.fact("side")
    counts = Counter(contents[~examples.is_held_out])
    most = max(MOST_COPIES, counts.total() / 50)
    is_stock = np.array([not content or counts[content] > most for content in contents])
    return np.where(is_stock, contents + sides, contents)


def _recurs_by_chance(table: pa.Table, assigned: Roles) -> bool:
    """In a table with few possible rows, equal ones are no copies: new data will have them too."""
    if set(assigned.modalities) != {"table"}:
        return False
    values = (pc.count_distinct(column, "all").as_py() for column in table.columns)
    return bool(math.prod(values) < 10 * len(table))


def _report_overlap(examples: Examples, keys: dict[str, np.ndarray], split: Split) -> None:
    for kind, column in keys.items():
        for (earlier, its_rows), (later, rows) in combinations(split._asdict().items(), 2):
            seen = set(column[its_rows]) - {""}
            if shared := [row for row in rows if column[row] in seen]:
                notice(
                    f"The given split overlaps: {earlier} rows have the same {kind} as "
                    f"{counted(len(shared), f'{later} row')} ({examples.where(shared)}), "
                    "which can flatter the scores."
                )


def _report_leaks(training: Examples, assigned: Roles, task: Task) -> None:
    if "table" not in assigned.modalities or len(assigned.inputs) == 1:
        return
    sample = training.take(np.arange(0, len(training), len(training) // ROWS_CHECKED_FOR_LEAKS + 1))
    targets = task.as_vectors(task.encode(sample.fact("label"))).numpy()
    if names := [
        n for n in assigned.modalities["table"] if leaks.gives_away(sample.table[n], targets)
    ]:
        notice(
            f"{quoted(names)} alone predicts the label suspiciously well. If it is only known "
            "once the label is, --ignore it, or the scores will not hold in use."
        )


def _fingerprint(examples: Examples, split: Split) -> str:
    digest, labels = hashlib.sha256(), examples.facts["label"]
    contents = examples.fact("content") + examples.fact("side")
    for rows in split:
        pairs = zip(contents[rows], labels.take(rows).to_pylist(), strict=True)
        digest.update("".join(f"{content}\0{label}\0" for content, label in pairs).encode() + b"\1")
    return digest.hexdigest()
