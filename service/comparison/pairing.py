"""Pair the best models of two finished runs, on the test rows that they share."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.numpy import load_file, save
from torch import Tensor

from topwork.finetune import model_folder
from topwork.finetune.data.summary import hashes_of
from topwork.finetune.examples import Examples
from topwork.finetune.tasks import Truth
from topwork.service.comparison import folder
from topwork.service.comparison.intervals import Graded, paired_interval
from topwork.service.comparison.results import Interval
from topwork.service.comparison.rivals import shared_metric


class Pairing(NamedTuple):
    gain: Interval
    metric: str
    rows: int


def save_for_pairing(test: Examples, outputs: Tensor, out: Path) -> None:
    saved = {"outputs": outputs.numpy(), "hashes": hashes_of(test), "groups": test.fact("cluster")}
    (out / folder.PAIRING).write_bytes(save(saved))


def between(ours: Path, theirs: Path) -> Pairing | None:
    (first, first_keys), (second, second_keys) = _saved(ours), _saved(theirs)
    # Rows are known by their inputs, or where the runs read other columns, by their place.
    matches = (
        np.intersect1d(a, b, return_indices=True)
        for a, b in zip(first_keys, second_keys, strict=True)
    )
    shared, our_rows, their_rows = max(matches, key=lambda match: len(match[0]))
    if first.task.kind != second.task.kind or not len(shared):
        return None
    metric = shared_metric(first.task, second.task)
    gain = paired_interval(first.take(our_rows), second.take(their_rows), metric)
    return Pairing(gain, metric, len(shared))


def _saved(run: Path) -> tuple[Graded, list[list[str]]]:
    best = folder.best_model_of(run)
    table = folder.read_predictions(run, best.name, ["source", "place", "weight", "label"])
    with folder.explaining_damage(best / model_folder.MANIFEST):
        task = model_folder.task_in(best)
    with folder.explaining_damage(run / folder.PAIRING):
        saved = load_file(run / folder.PAIRING)
    labels, weights = table["label"].to_numpy(), table["weight"].to_numpy()
    truth = Truth(task.encode(labels), torch.tensor(weights, dtype=torch.float32))
    graded = Graded(task, truth, task.decide(torch.from_numpy(saved["outputs"])), saved["groups"])
    places = [(Path(row["source"]).name, row["place"]) for row in table.to_pylist()]
    return graded, [_numbered(zip(each, labels, strict=True)) for each in (saved["hashes"], places)]


def _numbered(rows: Iterable[object]) -> list[str]:
    """Equal rows are matched in order."""
    seen, keys = Counter[str](), []
    for row in map(str, rows):
        seen[row] += 1
        keys.append(f"{row} {seen[row]}")
    return keys
