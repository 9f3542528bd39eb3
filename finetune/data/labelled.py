"""From the user's sources to labelled rows, their split, and the task that they pose."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np
import pyarrow as pa

from topwork.finetune import tasks
from topwork.finetune.data import (
    columns,
    copies,
    drift,
    image_paths,
    leaks,
    numbers,
    parsers,
    roles,
    sources,
    split_keys,
)
from topwork.finetune.data.dates import DateParser
from topwork.finetune.data.notation import NotationParser
from topwork.finetune.data.split import has_few_rows, linked, make_split, turns_of
from topwork.finetune.data.usable import unlabelled_inputs, usable
from topwork.finetune.errors import InputError, counted
from topwork.finetune.events import notice
from topwork.finetune.examples import Examples, Roles, Rows, Split
from topwork.finetune.recipe import Recipe
from topwork.finetune.tasks import Task

ROWS_CHECKED_FOR_LEAKS = 5_000
BONDS = ("key", "group", "path_group")
"""The facts that keep rows on one side of the split."""
MAX_TARGET_VALUES = 2**22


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
    trained_on: int = 0
    """The given test rows that were left out, being copies of training or validation rows."""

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
        """The columns that alone predict the label suspiciously well. This chooses nothing."""
        kinds = self.roles.inputs
        if len(kinds) == 1:
            return []
        table, targets = self.sample(np.concatenate(self.split), ROWS_CHECKED_FOR_LEAKS)
        names = (name for name in kinds if kinds[name] != "image" and name != self.roles.time)
        return [name for name in names if leaks.gives_away(table[name], kinds[name], targets)]

    @cached_property
    def is_tested_on_seen_rows(self) -> bool:
        """As when the training file itself is given for the test."""
        if "test" not in self.examples.parts:
            return False
        seen = copies.SeenRows.of(self.examples.take(np.concatenate(self.split[:2])), self.roles)
        matches = seen.matches(self.examples.take(self.split.test), self.roles)
        return bool((matches != copies.NO_MATCH).all())

    def sample(self, rows: Rows, count: int) -> tuple[pa.Table, np.ndarray]:
        """Shuffled inputs, and their targets as vectors."""
        count = min(count, MAX_TARGET_VALUES // self.task.width)
        sample = self.examples.take(np.random.default_rng(0).permutation(rows)[:count])
        sample = sample.take(np.flatnonzero(self.task.knows(sample.fact("label"))))
        return sample.table, self.task.as_vectors(self.task.encode(sample.fact("label"))).numpy()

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
        other = replace(other, trained_on=self.trained_on)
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
    assigned = _with_parsers(main, assigned, kind, recipe)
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
    keys = split_keys.of(main, assigned)
    kept[0] = kept[0].with_facts(
        split_key=kept[0].fact("hash") if keys is None else keys[kept[0].fact("row")]
    )
    examples = Examples.joined(
        [rows.with_facts(origin=np.full(len(rows), number)) for number, rows in enumerate(kept)]
    )
    if examples.is_held_out.all():
        raise InputError(f"No training row of {main.name} can be used. Check the notes above.")
    examples, trained_on = _without_repeats(_keyed(examples, assigned), assigned)
    labelled = _cut(examples, assigned, kind, everything, recipe)
    labelled = _by_time_if_drifting(replace(labelled, trained_on=trained_on), recipe)
    _report_shared_groups(examples, labelled.split)
    labelled.task.review(examples.fact("label"), labelled.split)
    if labelled.giveaways:
        notice(" ".join(leaks.warning(labelled.giveaways)))
    return labelled


def _cut(
    examples: Examples, assigned: Roles, kind: type[Task], given: Sequence[Examples], recipe: Recipe
) -> Labelled:
    # Held-out files play no part in the cut, so that changing them changes no choice.
    groups = linked([np.where(examples.is_held_out, "", examples.fact(name)) for name in BONDS])
    labels, times = examples.fact("label"), examples.fact("time") if assigned.time else None
    hashes = examples.facts["split_key"].fill_null(0).to_numpy()
    split = make_split(kind.strata(labels), groups, examples.parts, hashes, recipe, times)
    task = kind.from_labels(labels[split.train], assigned.labels, recipe)
    is_few = has_few_rows(split, examples.parts, task.width, recipe)
    return Labelled(examples.with_facts(bond=groups), assigned, split, task, given, is_few)


def _with_parsers(main: Examples, assigned: Roles, kind: type[Task], recipe: Recipe) -> Roles:
    kinds: dict[str, str] = {assigned.weight: "number"} if assigned.weight else {}
    if assigned.time:
        column = main.table[assigned.time]
        faults = {"date": DateParser().parse(column), "number": numbers.parse(column)}
        kinds[assigned.time] = min(faults, key=lambda each: faults[each].is_unreadable.sum())
    kinds |= {name: k for name, k in assigned.inputs.items() if k in ("number", "date")}
    kinds |= dict.fromkeys(assigned.labels, kind.label_kind(assigned.labels))
    return replace(assigned, parsers=parsers.fit(main, kinds, recipe))


def _by_time_if_drifting(data: Labelled, recipe: Recipe) -> Labelled:
    dated = [name for name, kind in data.roles.inputs.items() if kind == "date"]
    if not dated or recipe.time or recipe.random_split or "test" in data.examples.parts:
        return data
    table, targets = data.sample(data.split.train, drift.ROWS_SAMPLED)
    if not (name := drift.drifting_column(table, data.roles, targets)):
        notice(
            f'"{dated[0]}" holds dates. No drift was found, so rows are held out at random. '
            "To test on the newest rows, name the column with --time."
        )
        return data
    times = DateParser().parse(data.examples.table[name]).values
    timed = replace(
        data, examples=data.examples.with_facts(time=times), roles=replace(data.roles, time=name)
    )
    found = f'The labels drift with "{name}", so a random split would flatter the scores.'
    try:
        timed = timed.resplit(recipe.model_copy(update={"time": name}))
    except InputError as error:
        raise InputError(
            f"{found} But the rows cannot be split by time: {error} Or add --random-split."
        ) from None
    notice(f"{found} The newest rows are held out instead. To refuse that, add --random-split.")
    return timed


def _check_pattern(source: Examples, assigned: Roles, pattern: str) -> None:
    if (paths := columns.paths_in(source, assigned)) is None:
        raise InputError(f"--group-pattern needs image paths, and {source.name} has none.")
    if not any(image_paths.groups(paths, pattern).to_pylist()):
        raise InputError(f'--group-pattern matches no path, such as "{paths[0]}". Correct it.')


def _times(source: Examples, assigned: Roles) -> np.ndarray:
    """Dates, or numbers such as years. Held-out files may do without them."""
    if not (name := assigned.time and source.find(assigned.time)):
        return np.full(len(source), np.nan)
    times, is_unreadable = assigned.parser(str(assigned.time), NotationParser).read(source, name)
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


def _keyed(examples: Examples, assigned: Roles) -> Examples:
    """In a table with few possible rows, equal ones are no copies: new data will have them too."""
    is_own = ~examples.is_held_out
    chance = copies.chance_of_a_twin(examples.take(np.flatnonzero(is_own)), assigned)
    examples = copies.with_keys(examples, is_own)
    examples = copies.clustered(examples, with_copies=chance <= copies.MAX_CHANCE)
    if chance:
        return examples.with_facts(key=pa.repeat("", len(examples)))
    if count := is_own.sum() - len(set(examples.fact("key")[is_own])):
        notice(
            f"Found {counted(count, 'duplicate')} of other rows' inputs. "
            "Copies stay on one side of the split."
        )
    return examples


def _without_repeats(examples: Examples, assigned: Roles) -> tuple[Examples, int]:
    """Leave out the given held-out rows that a model will have seen. Count those of the test."""
    dropped = {"validation": 0, "test": 0}
    for part in (part for part in dropped if part in examples.parts):
        rows = np.flatnonzero(examples.parts == part)
        held = replace(examples.take(rows), name=examples.facts["source"][rows[0]].as_py())
        earlier = examples.take(np.flatnonzero(~np.isin(examples.parts, [part, "test"])))
        matches = copies.SeenRows.of(earlier, assigned).matches(held, assigned)
        if not (repeats := rows[matches != copies.NO_MATCH]).size:
            continue
        pairs = copies.named_pairs(held, matches, earlier.place)
        if len(repeats) == len(rows):  # That is no accident, and would leave nothing to score.
            notice(f"Every {part} row repeats a training row ({pairs}).")
            continue
        notice(
            f"Left out {len(repeats):,} of {counted(len(rows), f'{part} row')}, which repeat "
            f"rows that the models learn from ({pairs})."
        )
        examples = examples.take(np.delete(np.arange(len(examples)), repeats))
        dropped[part] = len(repeats)
    return examples, dropped["test"]


def _report_shared_groups(examples: Examples, split: Split) -> None:
    for name in "group", "path_group":
        column = examples.fact(name)
        for (earlier, its_rows), (later, rows) in combinations(split._asdict().items(), 2):
            seen = set(column[its_rows]) - {""}
            if shared := [row for row in rows if column[row] in seen]:
                notice(
                    f"The given split overlaps: {earlier} rows have the same "
                    f"{name.replace('_', ' ')} as {counted(len(shared), f'{later} row')} "
                    f"({examples.where(shared)}), which can flatter the scores."
                )
