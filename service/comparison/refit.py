"""The best method trained again on more rows, with its settings and its decision rule."""

import time
from pathlib import Path

from topwork.finetune import deadline, model_folder
from topwork.finetune.data.summary import Summary
from topwork.finetune.errors import counted
from topwork.finetune.events import Started, emit, notice, without_notices
from topwork.finetune.examples import Examples
from topwork.finetune.model import Model
from topwork.finetune.training import checkpoints
from topwork.service.comparison import folder
from topwork.service.comparison.intervals import score_intervals
from topwork.service.comparison.journal import Journal
from topwork.service.comparison.results import REFIT, Refit, Scored
from topwork.service.comparison.runner import Comparison, recording_failure
from topwork.service.methods import METHODS

SCORING_OVER_PREDICTING = 1.3


def refit(comparison: Comparison, name: str, earlier: Scored, out: Path) -> Refit | None:
    emit(Started(REFIT))
    with recording_failure(out / folder.MODELS / REFIT) as failures:
        return _refit(comparison, name, earlier, out)
    notice(f"{name} could not be refitted: {failures[0].error}.")
    return None


def _refit(comparison: Comparison, name: str, earlier: Scored, out: Path) -> Refit:
    more = comparison.test if comparison.recipe.refit == "all" else None
    examples = Examples.joined([comparison.seen, more]) if more else comparison.seen
    rows, formula = comparison.tuner.learnable(examples), comparison.formulas[name]
    if unknown := len(examples) - len(rows):
        notice(f"The refit leaves out {counted(unknown, 'row')} of labels that training never had.")

    started, scoring = time.perf_counter(), 1 + SCORING_OVER_PREDICTING * earlier.predict_seconds
    with (
        deadline.wrapping_up(deadline.left() - scoring),
        without_notices(),
        checkpoints.kept_in(Journal(out).checkpoints(REFIT)) as keeper,
    ):
        fitted = comparison.tuner.retrain(METHODS[name], formula, more)
    seconds = time.perf_counter() - started + keeper.earlier_seconds
    roles, task = comparison.data.roles, comparison.graded[name].task
    parts = fitted.preprocessor, fitted.network, task, Summary.of(examples, roles)
    model = Model(name, roles, *parts, formula.hardware)
    if more:
        model_folder.save(model, out / folder.MODELS / REFIT)
        scores = earlier.test
    else:
        outputs, _ = comparison.save_and_predict(model, REFIT, out)
        comparison.outputs[REFIT] = outputs
        scores = score_intervals(comparison.grade(task, outputs))
    return Refit(
        method=name,
        model=f"{folder.MODELS}/{REFIT}",
        rows=len(rows),
        fit_seconds=round(seconds, 3),
        test=scores,
        test_is_of_the_earlier_model=bool(more),
        cut_short=fitted.is_cut_short,
    )
