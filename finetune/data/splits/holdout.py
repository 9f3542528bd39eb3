"""A split, seeded and stratified or else by time, that keeps related rows on one side."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from topwork.finetune.core.errors import InputError
from topwork.finetune.core.recipe import Recipe
from topwork.finetune.data.examples import NO_HASH, Rows, Split

ENOUGH_HELD_OUT = 200
"""Under this many rows a score is mostly noise, so a small set holds out up to a fifth."""
MAX_HELD_OUT = {"validation": 5_000, "test": 20_000}
"""More rows than these would change no choice and hardly narrow an interval."""
FOLDS = 5
FEW_ROWS_OF_AN_OUTPUT, MAX_FEW_ROWS = 20, 2_000
"""Within both, validation rows are too few to choose by and too dear to keep out of training."""


def linked(keys: Sequence[np.ndarray]) -> np.ndarray:
    """Number the groups that form when rows that share a key, other than NO_HASH, are joined."""
    count = len(keys[0])
    links = np.tile(rows := np.arange(count), (len(keys), 1))
    for link, column in zip(links, keys, strict=True):
        _, first, key_of = np.unique(column, return_index=True, return_inverse=True)
        link[column != NO_HASH] = first[key_of][column != NO_HASH]
    ends = np.tile(rows, len(keys)), links.ravel()
    graph = coo_array((np.ones(links.size, bool), ends), shape=(count, count))
    return np.asarray(connected_components(graph, directed=False)[1])


def make_split(
    strata: np.ndarray,
    groups: np.ndarray,
    parts: np.ndarray,
    hashes: np.ndarray,
    recipe: Recipe,
    times: np.ndarray | None = None,
    fold: int = 0,
) -> Split:
    """Keep the `parts` that the user gave, and cut any that is missing from the other rows.

    The rows' `hashes` take the place of a shuffle, so that adding rows moves few of the old ones.
    With --folds, the test rows are those of this `fold`.
    """
    given = {part: np.flatnonzero(parts == part) for part in ("validation", "test")}
    pool = np.flatnonzero((parts != "validation") & (parts != "test"))
    shares = {"test": recipe.test_share, "validation": recipe.validation_share}
    wanted = {
        part: share * len(pool) if share else _default_size(part, len(pool))
        for part, share in shares.items()
        if not len(given[part])
    }
    if sum(wanted.values()) >= len(pool):
        raise InputError("The validation and test shares leave no rows to train on. Lower them.")
    draws = np.zeros(len(groups), np.uint64)
    draws[pool] = _draws(groups[pool], hashes[pool], recipe.seed)
    for part, size in wanted.items():
        if recipe.folds and part == "test":
            held = _fold_numbers(strata[pool], groups[pool], draws[pool], recipe.folds) == fold
        elif times is None:
            held = _hold_out(strata[pool], groups[pool], draws[pool], max(size, 1))
        else:
            held = _newest(times[pool], groups[pool], size, part)
        if not held.any():
            raise InputError(
                f"There are too few distinct rows to hold out any for {part}: copies of a row, "
                "and rows of one group, stay together, and every class must be trained on. "
                "Add rows, about ten or more to a class."
            )
        given[part], pool = pool[held], pool[~held]
    return Split(pool, given["validation"], given["test"])


def may_cross_validate(parts: np.ndarray, recipe: Recipe) -> bool:
    """Never where the user said how to validate, or where the rows are split by time."""
    return not (recipe.time or recipe.validation_share or (parts == "validation").any())


def has_few_rows(split: Split, outputs: int) -> bool:
    rows = len(split.train) + len(split.validation)
    return rows <= min(MAX_FEW_ROWS, FEW_ROWS_OF_AN_OUTPUT * outputs)


def folds_of(split: Split, strata: np.ndarray, groups: Rows, seed: int) -> list[Split]:
    """The split itself, and then others that each validate on a part of its training rows."""
    train, everything = split.train, np.concatenate([split.train, split.validation])
    _, first, group_of = np.unique(groups[train], return_index=True, return_inverse=True)
    order = np.lexsort((np.random.default_rng(seed).random(len(first)), strata[train][first]))
    turns = (order.argsort() % (FOLDS - 1))[group_of]
    held = (train[turns == turn] for turn in np.unique(turns))
    return [split, *(Split(np.setdiff1d(everything, rows), rows, split.test) for rows in held)]


def turns_of(strata: np.ndarray, seed: int) -> np.ndarray:
    """Each row's place in a shuffle of its stratum, from 0 to under 1. Every stratum has a 0."""
    order = np.lexsort((np.random.default_rng(seed).random(len(strata)), strata))
    counts, turns = np.bincount(strata), np.empty(len(strata))
    turns[order] = np.arange(len(strata)) - (counts.cumsum() - counts)[strata[order]]
    return np.asarray(turns / counts[strata])


def _default_size(part: str, rows: int) -> float:
    return min(max(0.1 * rows, ENOUGH_HELD_OUT), 0.2 * rows, MAX_HELD_OUT[part])


def _fold_numbers(strata: np.ndarray, groups: Rows, draws: np.ndarray, folds: int) -> np.ndarray:
    """Groups are dealt out, stratum by stratum. Those that must always be trained on get -1."""
    _, first, group_of = np.unique(groups, return_index=True, return_inverse=True)
    turns = np.lexsort((draws[first], strata[first])).argsort() % folds
    folds_of_a_stratum = np.bincount(np.unique(strata * folds + turns[group_of]) // folds)
    present, a_row = np.unique(strata, return_index=True)
    turns[group_of[a_row[folds_of_a_stratum[present] == 1]]] = -1
    if not np.isin(range(folds), turns).all():
        raise InputError(f"There are too few distinct rows for --folds {folds}. Lower it.")
    return np.asarray(turns[group_of])


def _newest(times: np.ndarray, groups: Rows, size: float, part: str) -> Rows:
    """A mask of about `size` rows. A group is as new as its newest row, and ties stay together."""
    latest = np.full(groups.max() + 1, -np.inf)
    np.fmax.at(latest, groups, times)
    moments, counts = np.unique(latest[groups], return_counts=True)
    if len(moments) < 2:
        raise InputError(
            f"--time has too few distinct values to hold out the newest rows for {part}: rows of "
            "one moment or one group stay together. Give a finer column, or leave it out."
        )
    newer = (len(times) - counts.cumsum())[:-1]
    return np.asarray(latest[groups] > moments[np.abs(newer - size).argmin()])


def _draws(groups: Rows, hashes: np.ndarray, seed: int) -> np.ndarray:
    """For each row, a random number that depends only on the seed and on its group's rows."""
    group_of = np.unique_inverse(groups).inverse_indices
    lowest = np.full(group_of.max() + 1, np.iinfo(np.uint64).max)
    np.minimum.at(lowest, group_of, hashes.astype(np.uint64))
    # Equal rows that are no copies are numbered, so that each has a draw of its own.
    order = np.argsort(lowest, kind="stable")
    repeats = np.empty_like(lowest)
    repeats[order] = np.arange(len(order)) - np.searchsorted(lowest[order], lowest[order])
    return _mixed(_mixed(lowest + repeats) + np.uint64(seed))[group_of]


def _mixed(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        values = (values ^ (values >> shift)) * np.uint64(factor)
    return values


def _hold_out(strata: np.ndarray, groups: Rows, draws: np.ndarray, size: float) -> Rows:
    """A mask of about `size` rows: whole groups, from each stratum in proportion."""
    _, first, group_of, sizes = np.unique(
        groups, return_index=True, return_inverse=True, return_counts=True
    )
    shuffled = draws[first].argsort(kind="stable").argsort()
    # The last group in which each stratum occurs is never held out, so all are trained on.
    last = np.zeros(strata.max() + 1, int)
    np.maximum.at(last, strata, shuffled[group_of])
    protected = np.isin(shuffled, last[np.unique(strata)])

    held = np.zeros(len(sizes), bool)
    order = np.lexsort((shuffled, strata[first]))
    owed = 0.0  # Carried from one stratum to the next, so that their roundings cancel.
    for members in np.split(order, np.flatnonzero(np.diff(strata[first][order])) + 1):
        owed += sizes[members].sum() * size / len(groups)
        for group in members[~protected[members]]:
            if owed < 0.5:
                break
            if sizes[group] <= 2 * owed:
                held[group] = True
                owed -= sizes[group]
    if not held.any() and not protected.all():
        held[np.argmin(np.where(protected, np.inf, sizes))] = True
    return held[group_of]
