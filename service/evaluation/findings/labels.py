"""Labels that look wrong, by what a linear head says of rows that it was not fitted to."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from topwork.finetune.core.errors import counted
from topwork.finetune.data.examples import LabelledExamples, Rows, Split
from topwork.finetune.data.writers import write_table
from topwork.finetune.models.pipeline import Outputs
from topwork.finetune.tasks import Task
from topwork.finetune.training.linear import solve_head
from topwork.service import run_folder
from topwork.service.evaluation.findings.diagnosis import Diagnosis
from topwork.service.evaluation.report_samples import excerpt
from topwork.service.registry import PRETRAINED
from topwork.service.results import Finding

FOLDS = 3
MAX_ROWS, MAX_SUSPECTS = 50_000, 5_000
MIN_OF_A_STRATUM = 5
MIN_SEVERE, MIN_SEVERE_SHARE = 3, 0.02
"""A calibrated model is firmly wrong about one correct label in a hundred."""
MIN_ROWS, OUTLYING_SHARE, DRIVING_SHARE = 30, 0.01, 0.4


class OutOfFold(NamedTuple):
    examples: LabelledExamples
    task: Task
    outputs: Tensor
    misses: np.ndarray


def doubtful(run: Diagnosis, out: Path) -> list[Finding]:
    doubts = out_of_fold(run)
    write_suspects(run, doubts, out)
    return [*outliers(run, doubts), *mislabelled(doubts)]


def out_of_fold(run: Diagnosis) -> OutOfFold | None:
    comparison, task = run.comparison, run.dataset.task
    context = comparison.context
    if len(rows := _rows_to_judge(run.dataset.seen, task)) < FOLDS * MIN_OF_A_STRATUM:
        return None
    embeddings = comparison.embeddings()
    data = context.data(embeddings or context.features.raw(context.split).inputs)
    # The penalty that the run found for the same features saves searching again.
    alike = (m for m in comparison.scored.values() if (m.family in PRETRAINED) == bool(embeddings))
    penalty = next((m.choice["l2"] for m in alike if "l2" in m.choice), context.recipe.l2)
    outputs = torch.empty(len(rows), task.width)
    for fold in range(FOLDS):
        is_held: Rows = np.arange(len(rows)) % FOLDS == fold
        own = replace(data, split=Split(rows[~is_held], rows[is_held], rows[:0]))
        recipe = context.recipe.model_copy(update={"l2": penalty})
        solution = solve_head(own, replace(context, recipe=recipe), per_column=bool(embeddings))
        outputs[is_held], penalty = solution.outputs, solution.search.choice["l2"]
        del solution  # With thousands of classes, a head is hundreds of megabytes.
    truth = data.targets.take(rows)
    task = task.calibrated(outputs, truth).with_rule(outputs, truth)
    return OutOfFold(
        comparison.dataset.seen.take(rows), task, outputs, task.misses(outputs, truth.values)
    )


def write_suspects(run: Diagnosis, doubts: OutOfFold | None, out: Path) -> None:
    if doubts is None:
        return
    rows = np.argsort(-doubts.misses, kind="stable")[: min(MAX_SUSPECTS, (doubts.misses > 0).sum())]
    examples, model = doubts.examples.take(rows), replace(run.best, task=doubts.task)
    answers = model.tabulate(Outputs(doubts.outputs[rows], {}), probabilities=False)
    columns = {"source": examples.sources, "place": examples.places, "label": examples.label_column}
    columns |= {name: answers[name] for name in answers.column_names[:-1]}
    columns["doubt"] = doubts.misses[rows].round(3)
    if not run.comparison.context.recipe.no_examples:
        cells = (excerpt(examples, model.roles, row).values() for row in range(len(rows)))
        columns["excerpt"] = pa.array(map(" | ".join, cells), pa.string())
    write_table(pa.table(columns), out / run_folder.SUSPECTS)


def mislabelled(doubts: OutOfFold | None) -> Iterator[Finding]:
    if doubts is None:
        return
    count, rows = int((doubts.misses >= 1).sum()), len(doubts.misses)
    if count >= max(MIN_SEVERE, MIN_SEVERE_SHARE * rows):
        yield Finding(
            kind="mislabelled",
            evidence=f"{count:,} of {rows:,} training and validation rows may be mislabelled: "
            "a model that had not seen them firmly disagrees.",
            next_step=f"Check the first rows of {run_folder.SUSPECTS} in the run folder.",
        )


def outliers(run: Diagnosis, doubts: OutOfFold | None) -> Iterator[Finding]:
    task, comparison = run.best.task, run.comparison
    if not task.squares_errors:
        return
    parts = {"test": (comparison.dataset.test, comparison.trained[run.best.method].test_outputs)}
    parts |= {"training": (doubts.examples, doubts.outputs)} if doubts else {}
    for part, (examples, outputs) in parts.items():
        losses = task.loss(outputs, task.targets_of(examples).values).numpy()
        worst = np.argsort(-losses)[: int(np.ceil(OUTLYING_SHARE * len(losses)))]
        share = losses[worst].sum() / (losses.sum() + 1e-12)
        if len(losses) >= MIN_ROWS and share > DRIVING_SHARE:
            yield Finding(
                kind="outliers",
                evidence=f"Outliers drive the squared error: {share:.0%} "
                f"of it comes from {len(worst):,} of {counted(len(losses), f'{part} row')} "
                f"({examples.where(worst)}).",
                next_step="Check their labels. If they are right, try --loss huber.",
            )
            return


def _rows_to_judge(seen: LabelledExamples, task: Task) -> Rows:
    """Shuffled within each stratum. A class with few rows would be missing from some fold."""
    rows = np.random.default_rng(0).permutation(len(seen))[:MAX_ROWS]
    labels = seen.labels[rows]
    strata = task.strata(labels)
    is_fair = (np.bincount(strata)[strata] >= MIN_OF_A_STRATUM) & task.knows(labels)
    return np.asarray(rows[is_fair][np.argsort(strata[is_fair], kind="stable")])
