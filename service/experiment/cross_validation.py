"""Where the validation rows cannot tell methods apart, score those on every other row too."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from topwork.finetune.core.budget import OutOfTime
from topwork.finetune.core.events import Started, emit, without_notices
from topwork.finetune.data.splits.holdout import FOLDS
from topwork.service.dispensable import dispensable
from topwork.service.evaluation import selection
from topwork.service.evaluation.comparison import Comparison, Trained
from topwork.service.experiment import tuning
from topwork.service.experiment.journal import Journal
from topwork.service.registry import METHODS

MAX_ROWS, MAX_ROWS_TO_FINE_TUNE = 5_000, 150
"""Past these, the validation rows say enough for what the other folds would cost."""
MAX_CELLS = 1_000_000


def cross_validate_contenders(comparison: Comparison, journal: Journal) -> None:
    """Each keeps the hyperparameters that it chose."""
    dataset, trained = comparison.dataset, comparison.trained
    if not dataset.may_cross_validate or len(trained) < 2:
        return
    held_out, rows = comparison.held_out(trained), len(dataset.split.validation)
    contenders = selection.ties({name: each.first(rows) for name, each in held_out.items()})
    names = [name for name in contenders if _is_cheap(name, comparison)]
    if tuned := {name: held_out[name] for name in names if METHODS[name].epoch_cost}:
        slow = set(tuned) - {selection.best(tuned)}  # They are alike, so one stands for them all.
        names = [name for name in names if name not in slow]
    missing = [name for name in names if not trained[name].scored.cross_validation]
    seconds = (FOLDS - 1) * sum(trained[name].scored.fit_seconds for name in missing)
    if len(names) < 2 or seconds > comparison.context.budget.left:
        return
    for name in missing:
        emit(Started(f"{journal.prefix}{name}, {FOLDS} folds"))
        with dispensable(f"the cross-validation of {name}"), suppress(OutOfTime), without_notices():
            trained[name] = _cross_validated(name, comparison, journal)
            journal.keep(name, trained[name])
        journal.forget_checkpoints(f"{name}-folds")
    comparison.context.shared.forget_frozen_outputs()


def _is_cheap(name: str, comparison: Comparison) -> bool:
    method, scored = METHODS[name], comparison.trained[name].scored
    most = MAX_ROWS_TO_FINE_TUNE if method.epoch_cost else MAX_ROWS
    dataset = comparison.dataset
    most = min(most, MAX_CELLS // len(dataset.roles.inputs))
    return len(dataset.seen) <= most and not scored.cut_short


def _cross_validated(name: str, comparison: Comparison, journal: Journal) -> Trained:
    trained, context = comparison.trained[name], comparison.context
    # A fold that stopped early would count against the method.
    budget = context.budget.within(hard=context.budget.left)
    context = replace(context, budget=budget, checkpointer=journal.checkpointer(f"{name}-folds"))
    rows, outputs = tuning.out_of_fold(METHODS[name], trained.config, comparison.dataset, context)
    context.budget.check()
    rows = np.concatenate([trained.held_out, rows])
    outputs, truth = torch.cat([trained.held_out_outputs, outputs]), context.targets.take(rows)
    task = context.task.calibrated(outputs, truth).with_rule(outputs, truth)
    trained.scored.cross_validation = task.scores(outputs, truth)
    return trained._replace(held_out=rows, held_out_outputs=outputs)
