"""Whether the test can be trusted."""

from collections.abc import Iterator

import numpy as np

from topwork.finetune.data import leaks
from topwork.finetune.errors import counted, quoted
from topwork.finetune.examples import Examples
from topwork.finetune.model import Model
from topwork.service.comparison.class_scores import as_set
from topwork.service.comparison.intervals import paired_interval
from topwork.service.comparison.results import Finding
from topwork.service.diagnosis.case import Case
from topwork.service.wording import ends

FEWEST_TEST_ROWS, FEWEST_OF_A_CLASS = 100, 5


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
        reach = "the score could be anywhere from {} to {}".format(*ends(task.metric, score))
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
