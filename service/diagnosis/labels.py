"""Labels that look wrong, by what a linear head says of rows that it was not fitted to."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from topwork.finetune.encoding.inputs import Inputs
from topwork.finetune.errors import counted
from topwork.finetune.examples import Examples, Rows, Split
from topwork.finetune.pipeline import Outputs
from topwork.finetune.tasks import Task
from topwork.finetune.training.linear import solve_head
from topwork.service.batch.writers import write_table
from topwork.service.comparison import folder
from topwork.service.comparison.glimpses import excerpt
from topwork.service.comparison.results import PRETRAINED, Finding
from topwork.service.diagnosis.case import Case

FOLDS = 3
MOST_ROWS, MOST_SUSPECTS = 50_000, 5_000
FEWEST_OF_A_STRATUM = 5
FEWEST_FLAGRANT, LEAST_FLAGRANT_SHARE = 3, 0.02
"""A calibrated model is firmly wrong about one correct label in a hundred."""
FEWEST_ROWS, OUTLYING_SHARE, DRIVING_SHARE = 30, 0.01, 0.4


class Doubts(NamedTuple):
    examples: Examples
    task: Task
    outputs: Tensor
    misses: np.ndarray


def doubtful(case: Case, out: Path) -> list[Finding]:
    doubts = out_of_fold(case)
    write_suspects(case, doubts, out)
    return [*outliers(case, doubts), *mislabelled(doubts)]


def out_of_fold(case: Case) -> Doubts | None:
    comparison, task = case.comparison, case.comparison.data.task
    features, recipe = comparison.features, comparison.recipe
    if len(rows := _rows_to_judge(comparison.seen, task)) < FOLDS * FEWEST_OF_A_STRATUM:
        return None
    families = {method.family for method in case.scored.values()} & set(PRETRAINED)
    inputs: Inputs
    if families:
        features = comparison.features_of(n for n, m in case.scored.items() if m.family in families)
        inputs = features.embeddings(comparison.split, joined="frozen" not in families)
    else:
        inputs = features.raw(comparison.split).inputs
    # The penalty that the run found for the same features saves searching again.
    solved = (
        case.scored.get(n) for n in (("probe", "top", "lora", "full") if families else ("linear",))
    )
    penalty = next((each.choice["l2"] for each in solved if each), recipe.l2)

    lesson = features.lesson(inputs, comparison.split, task, {})
    outputs = torch.empty(len(rows), task.width)
    for fold in range(FOLDS):
        is_held: Rows = np.arange(len(rows)) % FOLDS == fold
        own = replace(lesson, split=Split(rows[~is_held], rows[is_held], rows[:0]))
        settings = recipe.model_copy(update={"l2": penalty})
        solution = solve_head(own, settings, comparison.hardware, per_column=bool(families))
        outputs[is_held], penalty = solution.outputs, solution.search.choice["l2"]
    truth = lesson.truth.take(rows)
    task = task.calibrated(outputs, truth).with_rule(outputs, truth)
    return Doubts(comparison.seen.take(rows), task, outputs, task.misses(outputs, truth.targets))


def write_suspects(case: Case, doubts: Doubts | None, out: Path) -> None:
    if doubts is None:
        return
    rows = np.argsort(-doubts.misses, kind="stable")[
        : min(MOST_SUSPECTS, (doubts.misses > 0).sum())
    ]
    examples, model = doubts.examples.take(rows), replace(case.best, task=doubts.task)
    answers = model.tabulate(Outputs(doubts.outputs[rows], {}), probabilities=False)
    columns = {name: examples.facts[name] for name in ("source", "place", "label")}
    columns |= {name: answers[name] for name in answers.column_names[:-1]}
    columns["doubt"] = doubts.misses[rows].round(3)
    if not case.comparison.recipe.no_examples:
        cells = (excerpt(examples, model.roles, row).values() for row in range(len(rows)))
        columns["excerpt"] = pa.array(map(" | ".join, cells), pa.string())
    write_table(pa.table(columns), out / folder.SUSPECTS)


def mislabelled(doubts: Doubts | None) -> Iterator[Finding]:
    if doubts is None:
        return
    count, rows = int((doubts.misses >= 1).sum()), len(doubts.misses)
    if count >= max(FEWEST_FLAGRANT, LEAST_FLAGRANT_SHARE * rows):
        yield Finding(
            kind="mislabelled",
            evidence=f"{count:,} of {rows:,} training and validation rows may be mislabelled: "
            "a model that had not seen them firmly disagrees.",
            next_step=f"Check the first rows of {folder.SUSPECTS} in the run folder.",
        )


def outliers(case: Case, doubts: Doubts | None) -> Iterator[Finding]:
    task, comparison = case.best.task, case.comparison
    if not task.squares_errors:
        return
    parts = {"test": (comparison.test, comparison.outputs[case.best.method])}
    parts |= {"training": (doubts.examples, doubts.outputs)} if doubts else {}
    for part, (examples, outputs) in parts.items():
        losses = task.loss(outputs, task.truth(examples).targets).numpy()
        worst = np.argsort(-losses)[: int(np.ceil(OUTLYING_SHARE * len(losses)))]
        share = losses[worst].sum() / (losses.sum() + 1e-12)
        if len(losses) >= FEWEST_ROWS and share > DRIVING_SHARE:
            yield Finding(
                kind="outliers",
                evidence=f"Outliers drive the squared error: {share:.0%} "
                f"of it comes from {len(worst):,} of {counted(len(losses), f'{part} row')} "
                f"({examples.where(worst)}).",
                next_step="Check their labels. If they are right, try --loss huber.",
            )
            return


def _rows_to_judge(seen: Examples, task: Task) -> Rows:
    """Shuffled within each stratum. A class with few rows would be missing from some fold."""
    rows = np.random.default_rng(0).permutation(len(seen))[:MOST_ROWS]
    labels = seen.fact("label")[rows]
    strata = task.strata(labels)
    is_fair = (np.bincount(strata)[strata] >= FEWEST_OF_A_STRATUM) & task.knows(labels)
    return np.asarray(rows[is_fair][np.argsort(strata[is_fair], kind="stable")])
