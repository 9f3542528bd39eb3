"""Whether the test can be trusted."""

import math
from collections.abc import Iterator

import numpy as np

from topwork.baselines.knn import Neighbours
from topwork.finetune import metrics
from topwork.finetune.data import leaks
from topwork.finetune.encoding.inputs import moved
from topwork.finetune.encoding.rows import spread_of
from topwork.finetune.errors import counted, quoted
from topwork.finetune.examples import Examples
from topwork.finetune.model import Model
from topwork.service.comparison.class_scores import as_set
from topwork.service.comparison.intervals import FEWEST_GROUPS, Graded, paired_interval
from topwork.service.comparison.results import Finding
from topwork.service.diagnosis.case import Case
from topwork.service.wording import figure

MOST_PAIRS_COMPARED = 30_000_000
MOST_ROWS_STORED = 100_000
FEWEST_COLUMNS = 8
"""In a narrower table, every row has close neighbours."""
NEAR, APART = 0.45, 0.5
"""A near copy is within these shares of the usual distance, and of that to the tenth neighbour."""
LEAST_NEAR_SHARE = 0.01
FEWEST_TEST_ROWS, FEWEST_OF_A_CLASS = 100, 5


def recurring(case: Case) -> tuple[np.ndarray, np.ndarray]:
    """Which test rows are copies of training rows, and which of a sample are near copies."""
    comparison, roles = case.comparison, case.best.roles
    test, seen = comparison.test, comparison.seen
    known = set(seen.fact("key")) - {""}
    is_copy = np.array([key in known for key in test.fact("key")])
    is_near = np.zeros(len(test), bool)
    rich = [modality for modality in roles.modalities if modality != "table"]
    if not rich and len(roles.inputs) < FEWEST_COLUMNS:
        return is_copy, is_near
    preprocessor, inputs = comparison.features.raw(comparison.split, only=rich)
    stored = np.arange(0, len(seen), len(seen) // MOST_ROWS_STORED + 1)
    rows = np.random.default_rng(0).permutation(len(test))[: MOST_PAIRS_COMPARED // len(stored)]
    asked = preprocessor.encode(test.table.take(rows), comparison.hardware)
    pair = inputs.batch(stored), asked.batch(np.arange(len(rows)))
    old, new = (moved(batch, comparison.hardware.device) for batch in pair)
    index = Neighbours(case.best.task, old, case.graded.truth, 1, "euclidean")
    distances = index.nearest(new, min(10, len(stored)), "euclidean")[0].cpu().numpy()
    usual = 2**0.5 * spread_of(inputs, stored)
    is_near[rows] = distances[:, 0] < np.minimum(NEAR * usual, APART * distances[:, -1])
    is_near &= ~is_copy
    return is_copy, is_near & (is_near.sum() >= max(2, LEAST_NEAR_SHARE * len(rows)))


def overlap(
    examples: Examples, graded: Graded, is_copy: np.ndarray, is_near: np.ndarray
) -> Iterator[Finding]:
    if not len(rows := np.flatnonzero(is_copy | is_near)):
        return
    kinds = {"exactly": is_copy.sum(), "nearly": is_near.sum()}
    how = " and ".join(f"{count:,} {kind}" for kind, count in kinds.items() if count)
    evidence = (
        f"Of {counted(len(examples), 'test row')}, some repeat a row seen in training: {how} "
        f"({examples.where(rows[:3])}{' and more' * (len(rows) > 3)})."
    )
    matters = True
    if len(others := np.flatnonzero(~is_copy & ~is_near)):
        metric = graded.task.metric
        scores = [each.score() for each in (graded.take(others), graded)]
        matters = not math.isclose(*scores, rel_tol=0.01)
        without, whole = (figure(metric, score) for score in scores)
        evidence += f" Without them, {metrics.title(metric)} is {without}, against {whole}."
    step = (
        "Unless new rows will repeat old ones too, remove them, or keep them together with --group."
    )
    yield Finding(kind="overlap", evidence=evidence, next_step=step, clouds_the_score=matters)


def leaks_of(case: Case) -> Iterator[Finding]:
    comparison = case.comparison
    if names := comparison.data.giveaways:
        evidence, step = leaks.warning(names)
        yield Finding(kind="leak", clouds_the_score=True, evidence=evidence, next_step=step)
    for bond in "group", "path_group":
        known = set(comparison.seen.fact(bond)) - {""}
        if count := sum(group in known for group in comparison.test.fact(bond)):
            yield Finding(
                kind="leak",
                clouds_the_score=True,
                evidence=f"Training saw the groups of {counted(count, 'test row')}.",
                next_step="Test on other groups, or leave out --test and let them be held out.",
            )


def shift(examples: Examples, model: Model) -> Iterator[Finding]:
    if shifts := model.summary.shifts(examples, model.roles):
        changes = map(str, shifts[:3])
        yield Finding(
            kind="shift",
            clouds_the_score=True,
            evidence=f"The test rows are unlike the training rows: {'; '.join(changes)}.",
            next_step="If new rows will be like these, label some such rows and train again.",
        )


def no_better_than_constant(case: Case) -> Iterator[Finding]:
    task, output, _ = case.constant
    constant = case.comparison.grade(task, output.expand(len(case.comparison.test), -1))
    if paired_interval(case.graded, constant).low <= 0:
        own = f", against {case.shown(case.graded.score())} for {case.best.method}"
        own *= case.best.method != "constant"
        yield Finding(
            kind="no signal",
            clouds_the_score=True,
            evidence=f"No method is shown to beat a constant guess, which scores "
            f"{case.shown(constant.score())} on the test rows{own}.",
            next_step="Check that the inputs bear on the label and that the rows were not "
            "shuffled apart, or add rows.",
        )


def too_few_rows(case: Case) -> Iterator[Finding]:
    test, task = case.comparison.test, case.best.task
    if (groups := len(set(case.graded.groups))) < FEWEST_TEST_ROWS:
        score = case.scored[case.best.method].test[task.metric]
        rows = counted(groups, "row" if groups == len(test) else "group")
        reach = (
            f"the score could be anywhere from {case.shown(score.low)} to {case.shown(score.high)}"
        )
        if groups < FEWEST_GROUPS:
            reach = "its intervals say nothing of other ones"
        yield Finding(
            kind="small test",
            clouds_the_score=True,
            evidence=f"The test has only {rows}, so {reach}.",
            next_step="Label more rows, or see how far it moves with --repeats 5.",
        )
    names = (
        [n for label in task.spelt(test.fact("label")) for n in as_set(label)]
        if task.classes
        else []
    )
    counts = dict(zip(*np.unique(names, return_counts=True), strict=True))
    if few := [name for name in task.classes if counts.get(name, 0) < FEWEST_OF_A_CLASS]:
        yield Finding(
            kind="small classes",
            evidence=f"{len(few):,} of {len(task.classes):,} classes have under "
            f"{FEWEST_OF_A_CLASS} test rows, too few to judge: {quoted(few, 5)}.",
            next_step="Label more rows of them, or merge them with others.",
        )
