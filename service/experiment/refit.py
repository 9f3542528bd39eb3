"""The best method trained on more rows, with the hyperparameters that it chose."""

import time
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from topwork.finetune.core.errors import counted
from topwork.finetune.core.events import Started, emit, notice, without_notices
from topwork.finetune.data.examples import LabelledExamples
from topwork.finetune.data.profile import DataProfile
from topwork.finetune.models import model_folder
from topwork.finetune.models.model import Model
from topwork.finetune.tasks import Task
from topwork.finetune.training.context import FitContext
from topwork.finetune.training.fitted import Fitted
from topwork.service import loading
from topwork.service.evaluation.comparison import Comparison, FitConfig, Trained
from topwork.service.evaluation.intervals import Predictions, score_intervals
from topwork.service.experiment import tuning
from topwork.service.experiment.journal import Journal
from topwork.service.experiment.training import recording_failure, save_and_predict
from topwork.service.registry import METHODS
from topwork.service.results import REFIT, Refit
from topwork.service.run_folder import MODELS

SCORING_OVER_PREDICTING = 1.3
WARM_LR_SCALE = 1 / 4
"""The earlier model is an average of weights, and whole steps would add back their noise."""


class Refitted(NamedTuple):
    record: Refit
    task: Task
    outputs: Tensor | None
    """On the test rows, unless it has learnt them."""


def refit(comparison: Comparison, name: str, journal: Journal) -> Refitted | None:
    if not _is_wanted(comparison, name):
        return None
    emit(Started(REFIT))
    with recording_failure(journal.out / MODELS / REFIT) as failures:
        return _refit(comparison, name, journal)
    notice(f"{name} could not be refitted: {failures[0].error}.")
    return None


def _is_wanted(comparison: Comparison, name: str) -> bool:
    """Unless it is asked for, only where it is cheap and adds rows."""
    if (asked := comparison.context.recipe.refit) is not None:
        return bool(asked)
    method = METHODS[name]
    return not comparison.dataset.has_few_rows and (method.can_warm_start or not method.epoch_cost)


def _refit(comparison: Comparison, name: str, journal: Journal) -> Refitted:
    dataset, context, earlier = comparison.dataset, comparison.context, comparison.trained[name]
    learns_the_test = context.recipe.refit == "all"
    rows = LabelledExamples.joined([dataset.seen, *[dataset.test] * learns_the_test])
    if unknown := int((~dataset.task.knows(rows.labels)).sum()):
        notice(f"The refit leaves out {counted(unknown, 'row')} of labels that training never had.")

    scoring = 1 + SCORING_OVER_PREDICTING * earlier.scored.predict_seconds
    budget = context.budget.within(soft=context.budget.left - scoring)
    started, checkpointer = time.perf_counter(), journal.checkpointer(REFIT)
    with without_notices():
        config, own = earlier.config, replace(context, budget=budget, checkpointer=checkpointer)
        own = tuning.on_all(rows, config, dataset, own)
        is_warm = METHODS[name].can_warm_start and not earlier.scored.kept_its_start
        if is_warm and context.recipe.refit is None:
            model = loading.load_on(journal.out / earlier.scored.model, config.hardware)
            config, own = _warm(earlier, model, own)
        fitted = tuning.fit_again(METHODS[name], config, own)
    seconds = time.perf_counter() - started + checkpointer.earlier_seconds

    # Where the method was cross-validated, every row has a say in the calibration and thresholds.
    task = comparison.held_out([name])[name].predictions.task
    task = task if fitted.needs_calibration and not learns_the_test else earlier.task
    parts = fitted.preprocessor, fitted.network, task, DataProfile.of(rows, dataset.roles)
    model = Model(name, dataset.roles, *parts, earlier.config.hardware)
    outputs, scores = None, earlier.scored.test
    if learns_the_test:
        model_folder.save(model, journal.out / MODELS / REFIT)
    else:
        outputs, _ = save_and_predict(model, REFIT, dataset.test, journal.out, context.budget)
        scores = score_intervals(Predictions.of(task, dataset.test, outputs))
    record = Refit(
        method=name,
        model=f"{MODELS}/{REFIT}",
        rows=len(rows) - unknown,
        fit_seconds=round(seconds, 3),
        test=scores,
        test_is_of_the_earlier_model=learns_the_test,
        cut_short=fitted.is_cut_short,
        rule=task.rule,
    )
    return Refitted(record, task, outputs)


def _warm(earlier: Trained, model: Model, context: FitContext) -> tuple[FitConfig, FitContext]:
    """One epoch of the new rows, among as many old ones so that the model does not forget those."""
    (recipe, params, hardware), split = earlier.config, context.split
    is_new = np.isin(split.train, split.validation)
    old = np.random.default_rng(recipe.seed).permutation(split.train[~is_new])[: is_new.sum()]
    split = split._replace(train=np.concatenate([old, split.train[is_new]]))
    assert recipe.learning_rate
    recipe = recipe.model_copy(update={"learning_rate": WARM_LR_SCALE * recipe.learning_rate})
    start = Fitted(
        model.preprocessor, model.network, earlier.held_out_outputs[: len(split.validation)]
    )
    config = FitConfig(recipe, params | {"epochs": 1}, hardware)
    return config, replace(context, split=split, warm_start=start)
