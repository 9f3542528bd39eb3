"""Test rows that are training rows with a small change."""

import operator
import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from functools import partial

import numpy as np
import pyarrow as pa

from topwork.baselines.knn import Neighbours
from topwork.finetune.backbones.tensors import to_device
from topwork.finetune.core import metrics
from topwork.finetune.core.errors import counted
from topwork.finetune.core.recipe import Kind
from topwork.finetune.data import images
from topwork.finetune.data.examples import Rows
from topwork.finetune.data.schema.kinds import UNSPACED
from topwork.finetune.data.splits import copies
from topwork.finetune.encoding.rows import spread_of
from topwork.service.evaluation.findings.diagnosis import Diagnosis
from topwork.service.results import NO_TEST, Finding

MAX_PAIRS_COMPARED = 30_000_000
MAX_ROWS_STORED = 100_000
MAX_CANDIDATES = 2_000
MIN_COLUMNS = 8
"""In a narrower table, every row has close neighbours."""
NEAR, APART = 0.45, 0.5
"""A candidate is within these shares of the usual distance, and of that to the tenth neighbour."""
MIN_SHARE = 0.01
MIN_WORDS, MAX_WORDS, MIN_SHARED_WORDS = 6, 400, 0.85
"""Short phrases are alike by chance."""
MAX_CHANGE_OF_A_NUMBER, MAX_CHANGE_OF_A_PICTURE = 0.02, 0.2
"""In standard deviations: of the column, and of the picture's own pixels."""


def overlap(run: Diagnosis) -> Iterator[Finding]:
    test, seen, predicted = run.dataset.test, run.dataset.seen, run.on_test
    if run.dataset.is_tested_on_seen_rows:
        yield Finding(
            kind=NO_TEST,
            evidence="Every test row was trained on, so the scores show only what is remembered.",
            next_step="Give other test rows, or leave out --test to have some held out.",
            clouds_the_score=True,
        )
        return
    matches = _matches(run)
    is_near = matches != copies.NO_MATCH
    if not is_near.any():
        return
    evidence = (
        f"{is_near.sum():,} of {counted(len(test), 'test row')} nearly repeat a row seen in "
        f"training ({copies.named_pairs(test, matches, seen.place)})."
    )
    matters = True
    if not is_near.all():
        without, whole = predicted.take(np.flatnonzero(~is_near)).score(), predicted.score()
        matters = not np.isclose(without, whole, rtol=0.01)
        evidence += (
            f" Without them, {metrics.title(predicted.task.metric)} is {run.shown(without)}, "
            f"against {run.shown(whole)}."
        )
    step = (
        "Unless new rows will repeat old ones too, remove them, or keep them together with --group."
    )
    yield Finding(kind="overlap", evidence=evidence, next_step=step, clouds_the_score=matters)


def _matches(run: Diagnosis) -> np.ndarray:
    """For each test row, the row that it nearly repeats. A large test is sampled."""
    test, seen, roles = run.dataset.test, run.dataset.seen, run.best.roles
    matches = np.full(len(test), copies.NO_MATCH)
    rich = {name: kind for name, kind in roles.inputs.items() if kind in ("text", "image")}
    if not rich and len(roles.inputs) < MIN_COLUMNS:
        return matches
    searched, rows, others = _candidates(run)
    if not len(rows):
        return matches
    labels = np.concatenate([test.labels[rows], seen.labels[others]])
    ours, theirs = run.best.task.encode(labels).double().view(2, len(rows), -1).numpy()
    is_alike = (np.abs(ours - theirs) <= MAX_CHANGE_OF_A_NUMBER).all(1)
    for name, kind in (rich or roles.inputs).items():
        is_alike &= _alike(test.table[name].take(rows), seen.table[name], others, kind)
    if is_alike.sum() >= max(2, MIN_SHARE * searched):
        matches[rows[is_alike]] = others[is_alike]
    return matches


def _candidates(run: Diagnosis) -> tuple[int, Rows, Rows]:
    """How many test rows were searched, those with an unusually near neighbour, and those."""
    comparison, hardware = run.comparison, run.comparison.context.hardware
    test, seen = comparison.dataset.test, comparison.dataset.seen
    rich = [modality for modality in run.best.roles.modalities if modality != "table"]
    preprocessor, inputs = comparison.context.features.raw(comparison.context.split, only=rich)
    stored = np.arange(0, len(seen), len(seen) // MAX_ROWS_STORED + 1)
    rows = np.random.default_rng(0).permutation(len(test))[: MAX_PAIRS_COMPARED // len(stored)]
    asked = preprocessor.encode(test.table.take(rows), comparison.context.budget)
    pair = inputs.batch(stored), asked.batch(np.arange(len(rows)))
    old, new = (to_device(batch, hardware.device) for batch in pair)
    index = Neighbours(run.best.task, old, run.on_test.truth, 1, "euclidean")
    nearest = index.nearest(new, min(10, len(stored)), "euclidean", comparison.context.budget)
    distances, places = (each.cpu().numpy() for each in nearest)
    usual = 2**0.5 * spread_of(inputs, stored)
    is_near = distances[:, 0] < np.minimum(NEAR * usual, APART * distances[:, -1])
    near = np.flatnonzero(is_near)[:MAX_CANDIDATES]
    return len(rows), rows[near], stored[places[near, 0]]


def _alike(cells: pa.ChunkedArray, column: pa.ChunkedArray, rows: Rows, kind: Kind) -> np.ndarray:
    """By the cells themselves. Features drop unknown words and rare categories."""
    others = column.take(rows)
    if kind == "number":
        ours, theirs = cells.to_numpy(), others.to_numpy()
        spread = np.ma.masked_invalid(column.to_numpy()).std() or 0
        return np.isclose(ours, theirs, 0, MAX_CHANGE_OF_A_NUMBER * spread, equal_nan=True)
    if kind == "image":
        decode = partial(images.decode, side=32)
        pairs = zip(images.map_files(decode, cells), images.map_files(decode, others), strict=True)
        return np.array([_same_picture(*pair) for pair in pairs], bool)
    same = _same_text if kind == "text" else operator.eq
    return np.array(list(map(same, cells.to_pylist(), others.to_pylist(), strict=True)), bool)


def _same_text(ours: str, theirs: str) -> bool:
    first, second = (
        re.findall(r"\w+", UNSPACED.sub(r" \g<0> ", text[: 10 * MAX_WORDS].casefold()))[:MAX_WORDS]
        for text in (ours, theirs)
    )
    if min(len(first), len(second)) < MIN_WORDS:
        return first == second
    return SequenceMatcher(None, first, second, autojunk=False).ratio() >= MIN_SHARED_WORDS


def _same_picture(ours: np.ndarray | str, theirs: np.ndarray | str) -> bool:
    if isinstance(ours, str) or isinstance(theirs, str):  # A row may lack its image.
        return isinstance(ours, str) and isinstance(theirs, str)
    return bool((ours.astype(float) - theirs).std() <= MAX_CHANGE_OF_A_PICTURE * ours.std())
