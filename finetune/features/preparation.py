"""From the user's sources to a Dataset: read, check, and split."""

from contextlib import suppress
from dataclasses import replace
from itertools import combinations

import numpy as np

from topwork.finetune import tasks
from topwork.finetune.core.errors import InputError, counted
from topwork.finetune.core.events import notice
from topwork.finetune.core.recipe import Recipe
from topwork.finetune.data import image_paths
from topwork.finetune.data.examples import NO_HASH, Examples, LabelledExamples, Roles, Split
from topwork.finetune.data.readers import sources
from topwork.finetune.data.schema import columns, numbers, parsers, roles
from topwork.finetune.data.schema.dates import DateParser
from topwork.finetune.data.schema.notation import NotationParser
from topwork.finetune.data.splits import copies, drift, leaks, split_keys
from topwork.finetune.data.splits.holdout import linked
from topwork.finetune.data.usable import usable
from topwork.finetune.features.dataset import Dataset, SplitKeys
from topwork.finetune.tasks import Task


def prepare(
    data: object, recipe: Recipe, *, validation: object = None, test: object = None
) -> Dataset:
    main = sources.read(data, recipe.label or [roles.DEFAULT_LABEL], recipe.encoding)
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
        everything.append(sources.read_held_out(source, assigned.labels, part, recipe.encoding))

    if recipe.group_pattern:
        _check_pattern(main, assigned, recipe.group_pattern)
    kept = [usable(source, assigned, kind.read) for source in everything]
    examples = LabelledExamples.joined(kept)
    if examples.is_held_out.all():
        raise InputError(f"No training row of {main.name} can be used. Check the notes above.")
    examples, trained_on = _without_repeats(examples, assigned)
    examples, keys = _keyed(examples, main, assigned)
    dataset = Dataset.cut(examples, assigned, kind, keys, everything, recipe)
    dataset = _by_time_if_drifting(replace(dataset, trained_on=trained_on), recipe)
    _report_shared_groups(examples, dataset.split)
    dataset.task.review(examples.labels, dataset.split)
    if dataset.leaks:
        notice(" ".join(leaks.warning(dataset.leaks)))
    return dataset


def _with_parsers(main: Examples, assigned: Roles, kind: type[Task], recipe: Recipe) -> Roles:
    kinds: dict[str, str] = {assigned.weight: "number"} if assigned.weight else {}
    if assigned.time:
        column = main.table[assigned.time]
        faults = {"date": DateParser().parse(column), "number": numbers.parse(column)}
        kinds[assigned.time] = min(faults, key=lambda each: faults[each].is_unreadable.sum())
    kinds |= {name: k for name, k in assigned.inputs.items() if k in ("number", "date")}
    kinds |= dict.fromkeys(assigned.labels, kind.label_kind(assigned.labels))
    return replace(assigned, parsers=parsers.fit(main, kinds, recipe))


def _by_time_if_drifting(data: Dataset, recipe: Recipe) -> Dataset:
    dated = drift.dates_of_rows(data.roles)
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
        data, keys=data.keys._replace(times=times), roles=replace(data.roles, time=name)
    )
    found = f'The labels drift with "{name}", so a random split would flatter the scores.'
    with suppress(InputError):  # There may be too few dates.
        timed = timed.resplit(recipe.model_copy(update={"time": name}))
        # Groups that span the whole period stay together, which leaves no newest rows to hold out.
        if np.nanmedian(times[timed.split.test]) >= np.nanquantile(times[timed.split.train], 0.9):
            notice(
                f"{found} The newest rows are held out instead. To refuse that, add --random-split."
            )
            return timed
    return replace(data, drifts_with=name)


def _check_pattern(source: Examples, assigned: Roles, pattern: str) -> None:
    if (paths := columns.paths_in(source, assigned)) is None:
        raise InputError(f"--group-pattern needs image paths, and {source.name} has none.")
    if not any(image_paths.groups(paths, pattern).to_pylist()):
        raise InputError(f'--group-pattern matches no path, such as "{paths[0]}". Correct it.')


def _times(source: Examples, assigned: Roles) -> np.ndarray:
    """Dates, or numbers such as years."""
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


def _keyed(
    examples: LabelledExamples, main: Examples, assigned: Roles
) -> tuple[LabelledExamples, SplitKeys]:
    """Held-out rows play no part in the split, so that changing them changes no choice."""
    is_own = ~examples.is_held_out
    chance = copies.chance_of_a_twin(examples.take(np.flatnonzero(is_own)), assigned)
    bonds = [examples.groups, examples.path_groups]
    # In a table with few possible rows, equal ones are no copies: new data will have them too.
    if not chance:
        bonds.append(copies.keys_of(examples))
        if count := is_own.sum() - len(np.unique(bonds[-1][is_own])):
            notice(
                f"Found {counted(count, 'duplicate')} of other rows' inputs. "
                "Copies stay on one side of the split."
            )
    rows, of_a_column = np.where(is_own, examples.source_rows, 0), split_keys.of(main, assigned)
    keys = SplitKeys(
        bonds=linked([np.where(is_own, each, NO_HASH) for each in bonds]),
        hashes=examples.hashes if of_a_column is None else of_a_column[rows],
        times=_times(main, assigned)[rows],
    )
    return copies.clustered(examples, with_copies=chance <= copies.MAX_CHANCE), keys


def _without_repeats(examples: LabelledExamples, assigned: Roles) -> tuple[LabelledExamples, int]:
    """Leave out the given held-out rows that a model will have seen. Count those of the test."""
    dropped = {"validation": 0, "test": 0}
    for part in (part for part in dropped if part in examples.parts):
        rows = np.flatnonzero(examples.parts == part)
        held = replace(examples.take(rows), name=examples.sources[rows[0]].as_py())
        earlier = examples.take(np.flatnonzero(~np.isin(examples.parts, [part, "test"])))
        matches = copies.SeenRows.of(earlier, assigned).matches(held)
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


def _report_shared_groups(examples: LabelledExamples, split: Split) -> None:
    for name, column in ("group", examples.groups), ("path group", examples.path_groups):
        for (earlier, its_rows), (later, rows) in combinations(split._asdict().items(), 2):
            grouped = rows[column[rows] != NO_HASH]
            if len(shared := grouped[np.isin(column[grouped], column[its_rows])]):
                notice(
                    f"The given split overlaps: {earlier} rows have the same "
                    f"{name} as {counted(len(shared), f'{later} row')} "
                    f"({examples.where(shared)}), which can flatter the scores."
                )
