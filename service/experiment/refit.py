"""The best method trained again on more rows, with its hyperparameters and its decision rule."""

import time
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from topwork.finetune.core.errors import counted
from topwork.finetune.core.events import Started, emit, notice, without_notices
from topwork.finetune.data.examples import LabelledExamples
from topwork.finetune.data.profile import DataProfile
from topwork.finetune.models import model_folder
from topwork.finetune.models.model import Model
from topwork.service.evaluation.comparison import Comparison
from topwork.service.evaluation.intervals import Predictions, score_intervals
from topwork.service.experiment import tuning
from topwork.service.experiment.journal import Journal
from topwork.service.experiment.training import recording_failure, save_and_predict
from topwork.service.registry import METHODS
from topwork.service.results import REFIT, Refit
from topwork.service.run_folder import MODELS

SCORING_OVER_PREDICTING = 1.3


class Refitted(NamedTuple):
    record: Refit
    outputs: Tensor | None
    """On the test rows, unless it has learnt them."""


def refit(comparison: Comparison, name: str, journal: Journal) -> Refitted | None:
    emit(Started(REFIT))
    with recording_failure(journal.out / MODELS / REFIT) as failures:
        return _refit(comparison, name, journal)
    notice(f"{name} could not be refitted: {failures[0].error}.")
    return None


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
        own = replace(context, budget=budget, checkpointer=checkpointer)
        fitted = tuning.retrain(METHODS[name], earlier.config, dataset, own, rows)
    seconds = time.perf_counter() - started + checkpointer.earlier_seconds

    parts = fitted.preprocessor, fitted.network, earlier.task, DataProfile.of(rows, dataset.roles)
    model = Model(name, dataset.roles, *parts, earlier.config.hardware)
    outputs, scores = None, earlier.scored.test
    if learns_the_test:
        model_folder.save(model, journal.out / MODELS / REFIT)
    else:
        outputs, _ = save_and_predict(model, REFIT, dataset.test, journal.out, context.budget)
        scores = score_intervals(Predictions.of(earlier.task, dataset.test, outputs))
    record = Refit(
        method=name,
        model=f"{MODELS}/{REFIT}",
        rows=len(rows) - unknown,
        fit_seconds=round(seconds, 3),
        test=scores,
        test_is_of_the_earlier_model=learns_the_test,
        cut_short=fitted.is_cut_short,
    )
    return Refitted(record, outputs)
