"""From the user's sources to labelled rows, their split, and the task that they pose."""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topwork.finetune import tasks
from topwork.finetune.data import columns, dates, image_paths, leaks, numbers, roles, sources
from topwork.finetune.data.split import has_few_rows, linked, make_split, turns_of
from topwork.finetune.data.usable import unlabelled_inputs, usable
from topwork.finetune.errors import InputError, counted
from topwork.finetune.events import notice
from topwork.finetune.examples import Examples, Roles, Rows, Split
from topwork.finetune.recipe import Recipe
from topwork.finetune.tasks import Task

ROWS_CHECKED_FOR_LEAKS = 5_000
MOST_COPIES = 10
BONDS = {"key": "input", "group": "group", "path_group": "path group"}
"""The facts that keep rows on one side of the split, and what messages call them."""


@dataclass(frozen=True)
class Labelled:
    examples: Examples
    roles: Roles
    split: Split
    task: Task
    sources: Sequence[Examples]
    """As the user gave them."""
    has_few_rows: bool = False
    """If so, methods are cross-validated, and in the end trained on the validation rows too."""
    unlabelled: pa.Table | None = None
    """The inputs of more rows, for distil."""

    @property
    def left_out(self) -> int:
        return sum(map(len, self.sources)) - sum(map(len, self.split))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the inputs, labels and split. It is the same whatever format held them."""
        digest, labels = hashlib.sha256(), self.examples.facts["label"]
        contents = self.examples.fact("content") + self.examples.fact("side")
        for rows in self.split:
            pairs = zip(contents[rows], labels.take(rows).to_pylist(), strict=True)
            digest.update("".join(f"{key}\0{label}\0" for key, label in pairs).encode() + b"\1")
        return digest.hexdigest()

    @cached_property
    def giveaways(self) -> list[str]:
        """The side columns that alone predict the label suspiciously well."""
        names = self.roles.modalities.get("table", [])
        if not names or len(self.roles.inputs) == 1:
            return []
        train = self.split.train
        sample = self.examples.take(train[:: len(train) // ROWS_CHECKED_FOR_LEAKS + 1])
        targets = self.task.as_vectors(self.task.encode(sample.fact("label"))).numpy()
        return [name for name in names if leaks.gives_away(sample.table[name], targets)]

    def as_given(self, part: Rows) -> Examples:
        """The rows of one part of the split, with all the columns that their source had."""
        source = self.sources[self.examples.facts["origin"][part[0]].as_py()]
        return source.take(self.examples.fact("row")[part])

    def with_share(self, share: float, seed: int) -> Labelled:
        """With about this share of the training rows, and some of each stratum.

        Under one seed, each share holds the smaller ones.
        """
        train = self.split.train
        turns = turns_of(self.task.strata(self.examples.fact("label")[train]), seed)
        return replace(self, split=self.split._replace(train=train[turns < share]))

    def resplit(self, recipe: Recipe) -> Labelled:
        other = _cut(self.examples, self.roles, type(self.task), self.sources, recipe)
        return other.with_unlabelled(self.unlabelled) if self.unlabelled else other

    def with_unlabelled(self, data: object) -> Labelled:
        held_out = self.examples.take(np.concatenate(self.split[1:]))
        source = sources.read(data, self.roles.inputs)
        return replace(self, unlabelled=unlabelled_inputs(source, self.roles, held_out))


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

    if recipe.group_pattern:
        _check_pattern(main, assigned, recipe.group_pattern)
    timed = (source.with_facts(time=_times(source, assigned)) for source in everything)
    kept = [usable(source, assigned, kind) for source in timed]
    examples = Examples.joined(
        [rows.with_facts(origin=np.full(len(rows), number)) for number, rows in enumerate(kept)]
    )
    if examples.is_held_out.all():
        raise InputError(f"No training row of {main.name} can be used. Check the notes above.")
    keyed = examples.with_facts(key=pa.array(_copy_keys(examples, assigned), pa.large_string()))
    labelled = _cut(keyed, assigned, kind, everything, recipe)
    _report_overlap(keyed, labelled.split)
    labelled.task.review(keyed.fact("label"), labelled.split)
    if labelled.giveaways:
        notice(" ".join(leaks.warning(labelled.giveaways)))
    return labelled


def _cut(
    examples: Examples, assigned: Roles, kind: type[Task], given: Sequence[Examples], recipe: Recipe
) -> Labelled:
    # Held-out files play no part in the cut, so that changing them changes no choice.
    groups = linked([np.where(examples.is_held_out, "", examples.fact(name)) for name in BONDS])
    labels, times = examples.fact("label"), examples.fact("time") if assigned.time else None
    split = make_split(kind.strata(labels), groups, examples.parts, recipe, times)
    task = kind.from_labels(labels[split.train], assigned.labels, recipe)
    is_few = has_few_rows(split, examples.parts, task.width, recipe)
    return Labelled(examples.with_facts(bond=groups), assigned, split, task, given, is_few)


def _check_pattern(source: Examples, assigned: Roles, pattern: str) -> None:
    if (paths := columns.paths_in(source, assigned)) is None:
        raise InputError(f"--group-pattern needs image paths, and {source.name} has none.")
    if not any(image_paths.groups(paths, pattern).to_pylist()):
        raise InputError(f'--group-pattern matches no path, such as "{paths[0]}". Correct it.')


def _times(source: Examples, assigned: Roles) -> np.ndarray:
    """Dates, or numbers such as years. Held-out files may do without them."""
    if not (name := assigned.time and source.find(assigned.time)):
        return np.full(len(source), np.nan)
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


def _copy_keys(examples: Examples, assigned: Roles) -> np.ndarray:
    """A key that copies share. A text or an image that recurs is a copy whatever its side columns
    say, unless it is as common as "No comment".
    """
    is_own = ~examples.is_held_out
    if _recurs_by_chance(examples.table.filter(is_own), assigned):
        return np.full(len(examples), "", object)
    contents, sides = examples.fact("content"), examples.fact("side")
    counts = Counter(contents[is_own])
    most = max(MOST_COPIES, counts.total() / 50)
    is_stock = np.array([not content or counts[content] > most for content in contents])
    keys = np.where(is_stock, contents + sides, contents)
    if copies := is_own.sum() - len(set(keys[is_own])):
        notice(
            f"Found {counted(copies, 'duplicate')} of other rows' inputs. "
            "Copies stay on one side of the split."
        )
    return keys


def _recurs_by_chance(table: pa.Table, assigned: Roles) -> bool:
    """In a table with few possible rows, equal ones are no copies: new data will have them too."""
    if set(assigned.modalities) != {"table"}:
        return False
    values = (pc.count_distinct(column, "all").as_py() for column in table.columns)
    return bool(math.prod(values) < 10 * len(table))


def _report_overlap(examples: Examples, split: Split) -> None:
    for name, kind in BONDS.items():
        column = examples.fact(name)
        for (earlier, its_rows), (later, rows) in combinations(split._asdict().items(), 2):
            seen = set(column[its_rows]) - {""}
            if shared := [row for row in rows if column[row] in seen]:
                notice(
                    f"The given split overlaps: {earlier} rows have the same {kind} as "
                    f"{counted(len(shared), f'{later} row')} ({examples.where(shared)}), "
                    "which can flatter the scores."
                )
