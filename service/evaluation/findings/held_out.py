"""Whether the test can be trusted."""

from collections.abc import Iterator

import numpy as np

from topwork.finetune.core import metrics
from topwork.finetune.core.errors import counted, quoted
from topwork.finetune.data.examples import NO_HASH, LabelledExamples
from topwork.finetune.data.splits import leaks
from topwork.finetune.models.model import Model
from topwork.service.evaluation.class_scores import as_set
from topwork.service.evaluation.findings.diagnosis import Diagnosis
from topwork.service.evaluation.intervals import Predictions, paired_interval
from topwork.service.registry import METHODS
from topwork.service.results import Finding
from topwork.service.wording import ends

MIN_TEST_ROWS, MIN_OF_A_CLASS = 100, 5


def leaks_of(run: Diagnosis) -> Iterator[Finding]:
    seen, test = run.dataset.seen, run.dataset.test
    if names := run.dataset.leaks:
        evidence, step = leaks.warning(names)
        yield Finding(kind="leak", clouds_the_score=True, evidence=evidence, next_step=step)
    for known, groups in (seen.groups, test.groups), (seen.path_groups, test.path_groups):
        if count := int(np.isin(groups[groups != NO_HASH], known).sum()):
            yield Finding(
                kind="leak",
                clouds_the_score=True,
                evidence=f"Training saw the groups of {counted(count, 'test row')}.",
                next_step="Test on other groups, or leave out --test and let them be held out.",
            )


def drift(run: Diagnosis) -> Iterator[Finding]:
    if name := run.dataset.drifts_with:
        yield Finding(
            kind="drift",
            clouds_the_score=True,
            evidence=f'The labels drift with "{name}", but too few dates, or groups that span '
            "them, rule out a split by time. The scores flatter what later rows will get.",
            next_step="Give newer rows as --test.",
        )


def shift(examples: LabelledExamples, model: Model) -> Iterator[Finding]:
    if shifts := model.profile.shifts(examples.table, examples.clusters, model.roles):
        changes = map(str, shifts[:3])
        yield Finding(
            kind="shift",
            clouds_the_score=True,
            evidence=f"The test rows are unlike the training rows: {'; '.join(changes)}.",
            next_step="If new rows will be like these, label some such rows and train again.",
        )


def no_better_than_constant(run: Diagnosis) -> Iterator[Finding]:
    task, output, _ = run.constant
    constant = Predictions.of(task, run.dataset.test, output.expand(len(run.dataset.test), -1))
    gain = paired_interval(run.on_test, constant).low
    if run.folds:
        ends_of_all = run.folds.score.low, run.folds.score.high
        gain = min(metrics.sign(task.metric) * (end - constant.score()) for end in ends_of_all)
    if gain <= 0:
        score = run.folds.score.value if run.folds else run.on_test.score()
        own = f", against {run.shown(score)} for {run.best.method}"
        own *= not METHODS[run.best.method].ignores_inputs
        yield Finding(
            kind="no signal",
            clouds_the_score=True,
            evidence=f"No method is shown to beat a constant guess, which scores "
            f"{run.shown(constant.score())} on the test rows{own}.",
            next_step="Check that the inputs bear on the label and that the rows were not "
            "shuffled apart, or add rows.",
        )


def too_few_rows(run: Diagnosis) -> Iterator[Finding]:
    test, task = run.dataset.test, run.best.task
    if run.folds:  # Every row is tested.
        return
    if (groups := len(set(run.on_test.groups))) < MIN_TEST_ROWS:
        score = run.comparison.scored[run.best.method].test[task.metric]
        rows = counted(groups, "row" if groups == len(test) else "group")
        reach = "the score could be anywhere from {} to {}".format(*ends(task.metric, score))
        yield Finding(
            kind="small test",
            clouds_the_score=True,
            evidence=f"The test has only {rows}, so {reach}.",
            next_step="Label more rows, or test every row with --folds 5."
            if run.folds_would_help
            else "Label more rows.",
        )
    names = (
        [n for label in task.canonical(test.labels) for n in as_set(label)] if task.classes else []
    )
    counts = dict(zip(*np.unique(names, return_counts=True), strict=True))
    if few := [name for name in task.classes if counts.get(name, 0) < MIN_OF_A_CLASS]:
        yield Finding(
            kind="small classes",
            evidence=f"{len(few):,} of {len(task.classes):,} classes have under "
            f"{MIN_OF_A_CLASS} test rows, too few to judge: {quoted(few, 5)}.",
            next_step="Label more rows of them, or merge them with others.",
        )
