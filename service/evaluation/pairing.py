"""Pair the models of two finished runs, on the test rows that are provably the same."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np
import torch
from safetensors.numpy import load_file, save
from torch import Tensor

from topwork.finetune.core.recipe import Kind
from topwork.finetune.data import images
from topwork.finetune.data.cells import tidy_column
from topwork.finetune.data.examples import Examples, LabelledExamples, folded
from topwork.finetune.data.profile import DataProfile
from topwork.finetune.data.splits import copies
from topwork.finetune.models import model_folder
from topwork.finetune.tasks import Targets
from topwork.service import run_folder
from topwork.service.evaluation.intervals import Predictions, on_equal_terms, paired_interval
from topwork.service.results import Interval


class Pairing(NamedTuple):
    gain: Interval
    metric: str
    rows: int
    is_weighted: bool


class Tested(NamedTuple):
    """A run's test rows, less any that its model learnt from."""

    predicted: Predictions
    labels: np.ndarray
    label_columns: set[str]
    hashes: dict[tuple[str, ...], np.ndarray]
    """Of each row's inputs, under their names, and of all its cells, under no name."""


def save_for_pairing(test: LabelledExamples, given: Examples, outputs: Tensor, out: Path) -> None:
    """`given` is the test rows with all the columns that their source had."""
    saved = {
        "outputs": outputs.numpy(),
        "hashes": test.hashes,
        "groups": test.clusters,
    }
    (out / run_folder.PAIRING).write_bytes(save(saved | {"cells": _hashes_of_cells(given)}))


def between(ours: Path, theirs: Path) -> Pairing | None:
    """What ours gains over theirs. Swapping them only changes its sign."""
    first, second = _tested(ours), _tested(theirs)
    if first.predicted.task.kind != second.predicted.task.kind:
        return None
    columns = sorted(first.hashes.keys() & second.hashes.keys())
    matches = [_matched(first, second, each) for each in columns]
    if not any(len(rows) for rows, _ in matches):
        return None
    our_rows, their_rows = max(matches, key=lambda match: len(match[0]))
    sides = on_equal_terms(first.predicted.take(our_rows), second.predicted.take(their_rows))
    return Pairing(
        paired_interval(*sides), sides[0].task.metric, len(our_rows), sides[0].is_weighted
    )


def _matched(first: Tested, second: Tested, columns: tuple[str, ...]) -> tuple[np.ndarray, ...]:
    """Rows with the same hash and label. Equal ones are matched in order."""
    keys = (_numbered(each.hashes[columns], each.labels) for each in (first, second))
    _, *rows = np.intersect1d(*keys, return_indices=True)  # type: ignore[call-overload]
    # Two different targets agree on some rows by chance, and those are no fair sample.
    shared = np.isin(first.hashes[columns], second.hashes[columns]).sum()
    is_one_target = first.label_columns == second.label_columns or len(rows[0]) >= shared
    return tuple(each if is_one_target else each[:0] for each in rows)


def _tested(run: Path) -> Tested:
    results = run_folder.read_results(run)
    model = run / run_folder.MODELS / Path(results.tested).name
    table = run_folder.read_predictions(run, model.name, ["weight", "label"])
    with run_folder.explaining_damage(model / model_folder.MANIFEST):
        task, seen = model_folder.task_in(model), DataProfile.load(model).seen
    with run_folder.explaining_damage(run / run_folder.PAIRING):
        saved = load_file(run / run_folder.PAIRING)
    rows = np.flatnonzero(~np.isin(saved["hashes"], seen.hashes) | bool(seen.chance))
    labels, weights = table["label"].to_numpy(), table["weight"].to_numpy()
    truth = Targets(task.encode(labels), torch.tensor(weights, dtype=torch.float32))
    predicted = Predictions(
        task, truth, task.decide(torch.from_numpy(saved["outputs"])), saved["groups"]
    )
    roles = results.data.columns.items()
    inputs = sorted(folded(name) for name, role in roles if role.split(",")[0] in get_args(Kind))
    kinds = {tuple(inputs): "hashes", (): "cells"}
    hashes = {columns: saved[kind][rows] for columns, kind in kinds.items() if kind in saved}
    return Tested(predicted.take(rows), labels[rows], set(map(folded, results.task.labels)), hashes)


def _hashes_of_cells(given: Examples) -> np.ndarray:
    table = given.table
    columns = [
        images.checksums(images.as_cells(column))
        if images.holds_images(column)
        else tidy_column(column).to_pylist()
        for column in map(table.column, sorted(table.column_names, key=folded))
    ]
    return copies.hashed(map(repr, zip(*columns, strict=True)))


def _numbered(hashes: np.ndarray, labels: np.ndarray) -> list[str]:
    seen, keys = Counter[str](), []
    for row in map("{} {}".format, hashes, labels, strict=True):
        seen[row] += 1
        keys.append(f"{row} {seen[row]}")
    return keys
