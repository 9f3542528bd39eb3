"""The comparison again: on other splits, with other seeds, with fewer rows or fewer columns."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from topwork.finetune.core.events import notice, without_notices
from topwork.finetune.core.recipe import Recipe
from topwork.finetune.features.dataset import Dataset
from topwork.service.evaluation.comparison import Comparison
from topwork.service.evaluation.intervals import paired_interval
from topwork.service.experiment.journal import Journal
from topwork.service.experiment.training import context_for, train_methods
from topwork.service.registry import (
    LINEAR_BASELINE,
    LINEAR_PROBE,
    METHODS,
    PRETRAINED,
    in_order,
    runnable,
)
from topwork.service.results import Leak, LearningCurve, Repeats
from topwork.service.run_folder import PROGRESS

SHARES = (1 / 16, 1 / 8, 1 / 4, 1 / 2)
MIN_ROWS = 10


def repeats(first: Comparison, out: Path) -> dict[str, Repeats]:
    """Each repeat changes the split alone, and then the training seed alone."""
    dataset, recipe = first.dataset, first.context.recipe
    splits, seeds = [_scores(first)], [_scores(first)]
    for number in range(1, recipe.repeats):
        reseeded = recipe.model_copy(update={"seed": (recipe.seed + number) % 2**32})
        with without_notices():
            other = dataset.resplit(reseeded)
        if not np.array_equal(other.split.train, dataset.split.train):
            splits.append(_scores(rerun(first, other, recipe, f"split {number + 1}", out)))
        seeds.append(_scores(rerun(first, dataset, reseeded, f"seed {number + 1}", out)))
    if len(splits) < len(seeds):
        notice("The split is given, or is by time, so only the training was repeated.")
    return {
        name: Repeats(
            splits=[each[name] for each in splits if name in each],
            seeds=[each[name] for each in seeds if name in each],
        )
        for name in (first.trained if recipe.repeats > 1 else ())
    }


def learning_curve(whole: Comparison, out: Path) -> LearningCurve | None:
    """Each share of the training rows holds the smaller ones. Validation and test stay the same."""
    dataset, recipe, best = whole.dataset, whole.context.recipe, whole.best
    if not recipe.learning_curve:
        return None
    train = len(dataset.split.train)
    more = len(dataset.split.validation) if dataset.has_few_rows else 0  # They are trained on too.
    scores, half = {}, None
    for share in SHARES:
        fewer = dataset.with_share(share, recipe.seed)
        if MIN_ROWS <= (rows := len(fewer.split.train)) < train and rows + more not in scores:
            again = rerun(whole, fewer, recipe, f"{rows + more:,} rows", out)
            scores[rows + more] = _scores(again)
            half = again.on_test(best) if best in again.trained else None
    scores[train + more] = _scores(whole)
    return LearningCurve(
        rows=list(scores),
        scores={name: [each.get(name) for each in scores.values()] for name in whole.trained},
        last_gain=half and paired_interval(whole.on_test(best), half),
    )


def without_leaks(whole: Comparison, out: Path) -> Leak | None:
    """The quick methods again, without the columns that may give the label away."""
    dataset, recipe = whole.dataset, whole.context.recipe
    if not (columns := dataset.leaks):
        return None
    if not (inputs := {n: kind for n, kind in dataset.roles.inputs.items() if n not in columns}):
        return Leak(columns=columns)
    roles = replace(dataset.roles, inputs=inputs)
    quick = [name for name in recipe.methods if not METHODS[name].epoch_cost]
    quick += [LINEAR_PROBE] * any(METHODS[name].family in PRETRAINED for name in recipe.methods)
    options = {
        "methods": tuple(runnable(in_order(quick), roles)) or (LINEAR_BASELINE,),
        "image_backbone": whole.context.features.backbones.names.get("image"),
        "search": (),
    }
    fewer, recipe = replace(dataset, roles=roles), recipe.model_copy(update=options)
    if not (again := rerun(whole, fewer, recipe, "without leaks", out)).trained:
        return Leak(columns=columns)
    score = again.scored[again.best].test[dataset.task.metric]
    return Leak(columns=columns, method=again.best, score=score)


def rerun(first: Comparison, dataset: Dataset, recipe: Recipe, name: str, out: Path) -> Comparison:
    context = context_for(dataset, recipe, first.context.hardware, first.context.budget)
    with without_notices():
        return train_methods(dataset, context, Journal(out / PROGRESS / name, f"{name}, "))


def _scores(comparison: Comparison) -> dict[str, float]:
    metric = comparison.dataset.task.metric
    return {name: each.test[metric].value for name, each in comparison.scored.items()}
