"""--folds: the comparison on each fold, with every choice made again, and the tests pooled."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mode
from typing import NamedTuple, Self

import numpy as np

from topwork.finetune.core.events import without_notices
from topwork.finetune.data.examples import LabelledExamples
from topwork.service.evaluation.comparison import Comparison
from topwork.service.evaluation.intervals import Predictions, paired_interval, score_intervals
from topwork.service.experiment import planning, reruns
from topwork.service.experiment.experiment import Experiment
from topwork.service.results import Difference, Folds, Interval


class _Fold(NamedTuple):
    """What is kept of a comparison, whose backbones and caches are not."""

    test: LabelledExamples
    decisions: dict[str, np.ndarray]
    best: str
    opponents: dict[str, tuple[str, str]]

    @classmethod
    def of(cls, comparison: Comparison) -> Self:
        decisions = {name: comparison.on_test(name).decisions for name in comparison.trained}
        return cls(comparison.dataset.test, decisions, comparison.best, comparison.opponents)


def pooled(
    experiment: Experiment, first: Comparison, out: Path
) -> tuple[Folds, dict[str, Difference]]:
    """`first` is the first fold."""
    recipe, task, folds = experiment.recipe, first.dataset.task, [_Fold.of(first)]
    assert recipe.folds
    for number in range(1, recipe.folds):
        dataset = experiment.dataset.with_test_fold(number, recipe)
        with without_notices():
            own = planning.with_backbones(replace(experiment, dataset=dataset)).applied(recipe)
        folds.append(_Fold.of(reruns.rerun(first, dataset, own, f"fold {number + 1}", out)))
    rows = LabelledExamples.joined([fold.test for fold in folds])

    def predictions(methods: Sequence[str]) -> Predictions:
        """Of one method for each fold."""
        decisions = [fold.decisions[name] for fold, name in zip(folds, methods, strict=True)]
        return Predictions(task, task.targets_of(rows), np.concatenate(decisions), rows.clusters)

    def score(methods: Sequence[str]) -> Interval:
        return score_intervals(predictions(methods))[task.metric]

    def difference(question: str) -> Difference:
        ours, theirs = zip(*(fold.opponents[question] for fold in folds), strict=True)
        gain = paired_interval(predictions(ours), predictions(theirs))
        return Difference(method=mode(ours), against=mode(theirs), **gain.model_dump())

    chosen = [fold.best for fold in folds]
    in_all = (name for name in first.trained if all(name in fold.decisions for fold in folds))
    scores = {name: score([name] * len(folds)) for name in in_all}
    questions = (name for name in first.opponents if all(name in f.opponents for f in folds))
    found = Folds(rows=len(rows), chosen=chosen, score=score(chosen), scores=scores)
    return found, {question: difference(question) for question in questions}
