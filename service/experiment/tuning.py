"""Hyperparameter search for one method on held-out rows, and training it again with the result."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from topwork.finetune.backbones import hardware
from topwork.finetune.core.budget import OutOfTime
from topwork.finetune.core.errors import Diverged
from topwork.finetune.core.recipe import Recipe
from topwork.finetune.core.trials import HyperParams
from topwork.finetune.data.examples import LabelledExamples, Rows
from topwork.finetune.features.dataset import Dataset
from topwork.finetune.features.features import Features, Sharing
from topwork.finetune.tasks import ValidationScore
from topwork.finetune.training.context import FitContext
from topwork.finetune.training.fitted import Fitted, Search
from topwork.service.evaluation.comparison import FitConfig
from topwork.service.evaluation.selection import HeldOut, is_clearly_worse
from topwork.service.experiment import grid
from topwork.service.registry import (
    FROM_SCRATCH,
    LINEAR_PROBE,
    METHODS,
    OPTIMISING,
    Method,
    runnable,
)
from topwork.service.results import Tried

OTHER_LR_SCALES = (0.5, 2)
"""To try when there is time to spare."""
FAULTS: dict[type, str] = {Diverged: "diverged", OutOfTime: "no time"}


@dataclass(frozen=True)
class Validated:
    fitted: Fitted
    """On the training rows."""
    config: FitConfig
    rows: Rows
    """Those that it was scored on: the validation rows, and then those of any other folds."""
    outputs: Tensor
    result: ValidationScore


def tune(
    method: Method, dataset: Dataset, context: FitContext, *, may_use_spare_time: bool = False
) -> tuple[Validated, list[Tried]]:
    """The best of the combinations that --search gives, and how each did."""
    recipe, given = context.recipe, _meant_for_a_backbone(method, dataset, context.recipe)
    usual = recipe.model_copy(update={name: Recipe.model_fields[name].default for name in given})
    sweep = _Sweep(method, dataset, replace(context, recipe=usual))
    is_searched = grid.bears_on(recipe, method)
    if given or (is_searched and method.family in FROM_SCRATCH):
        sweep.attempt({})
    for params in grid.combinations(recipe, method.hyperparameters):
        sweep.attempt(given | params, must_win_clearly=bool(given and not params))
    if may_use_spare_time and not is_searched:
        rate = sweep.best.config.recipe.learning_rate
        assert rate
        sweep.tried[0].options = {"learning_rate": rate}
        for scale in OTHER_LR_SCALES:
            sweep.attempt({"learning_rate": rate * scale})
    return sweep.best, sweep.tried


def validate(method: Method, dataset: Dataset, context: FitContext) -> Validated:
    """With few rows, a method that is quick to solve is cross-validated."""
    recipe, task = context.recipe, context.task
    is_folded = method.is_solved and dataset.has_few_rows
    folds = dataset.folds(recipe.seed) if is_folded else [context.split]

    def on_each_fold(params: HyperParams) -> list[Fitted]:
        return [_fit(method, replace(context, split=f, fixed_params=params)) for f in folds]

    starts_from_a_probe = dataset.has_few_rows and method.family in ("fine-tuned", "distilled")
    probe = validate(METHODS[LINEAR_PROBE], dataset, context) if starts_from_a_probe else None
    fits = on_each_fold(probe.config.params if probe else {})
    if folds[1:] and (searches := [fit.search for fit in fits if fit.search]):
        search = Search.pooled(searches, task.metric)
        fits = on_each_fold(search.choice)
        fits[0] = replace(fits[0], search=search)
    if history := fits[0].history:
        kept = {name: getattr(history.schedule, name) for name in ("learning_rate", "batch_size")}
        recipe = recipe.model_copy(update=kept)
    rows = np.concatenate([fold.validation for fold in folds])
    outputs = torch.cat([fit.outputs for fit in fits])
    result = task.validation_score(outputs, context.targets.take(rows))
    config = FitConfig(recipe, fits[0].choice, context.hardware)
    return Validated(fits[0], config, rows, outputs, result)


def out_of_fold(
    method: Method, config: FitConfig, dataset: Dataset, context: FitContext
) -> tuple[Rows, Tensor]:
    """The training rows, and their outputs from models that did not learn them."""
    folds = dataset.folds(context.recipe.seed)[1:]
    outputs = [fit_again(method, config, replace(context, split=fold)).outputs for fold in folds]
    return np.concatenate([fold.validation for fold in folds]), torch.cat(outputs)


def fit_again(method: Method, config: FitConfig, context: FitContext) -> Fitted:
    recipe, params, device = config
    return _fit(method, replace(context, recipe=recipe, hardware=device, fixed_params=params))


def on_all(
    rows: LabelledExamples, config: FitConfig, dataset: Dataset, context: FitContext
) -> FitContext:
    """To train on the training and validation rows, and on any that follow them in `rows`."""
    shared = context.shared
    if len(rows) > len(dataset.seen):
        recipe, _, device = config
        sharing = Sharing(intermediates=shared.sharing.intermediates)
        shared = Features(rows, dataset.roles, recipe, device, dataset.unlabelled, sharing)
    split = context.split._replace(train=np.flatnonzero(context.task.knows(rows.labels)))
    return replace(context, shared=shared, targets=context.task.targets_of(rows), split=split)


def _fit(method: Method, context: FitContext) -> Fitted:
    with torch.random.fork_rng([0] if context.hardware.is_cuda else []):
        torch.manual_seed(context.recipe.seed)
        fitted: Fitted = method.module.fit(context)
    if not fitted.outputs.isfinite().all():
        raise Diverged(f"its outputs are not finite numbers in {context.hardware.precision}")
    return fitted


def _meant_for_a_backbone(method: Method, dataset: Dataset, recipe: Recipe) -> HyperParams:
    """The options for training that a baseline was given beside a pretrained method.

    They must not weaken it, so it keeps its own defaults unless they do clearly better.
    """
    families = {each.family for each in runnable(recipe.methods, dataset.roles).values()}
    if method.family not in FROM_SCRATCH or families <= set(FROM_SCRATCH):
        return {}
    given = recipe.model_dump(include=set(OPTIMISING), exclude_defaults=True)
    return {name: given[name] for name in method.hyperparameters if name in given}


class _Sweep:
    """Tries hyperparameters in turn. One trial that fails does not cost the others."""

    def __init__(self, method: Method, dataset: Dataset, context: FitContext) -> None:
        self._method, self._dataset, self._context = method, dataset, context
        self._outcome: Validated | Exception = OutOfTime()
        self.tried: list[Tried] = []

    @property
    def best(self) -> Validated:
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    def attempt(self, params: HyperParams, *, must_win_clearly: bool = False) -> None:
        best = self._outcome if isinstance(self._outcome, Validated) else None
        self.tried.append(tried := Tried(options=params))
        started = time.perf_counter()
        try:
            found = self._validate(params, best)
        except (Diverged, OutOfTime, RuntimeError, MemoryError) as error:
            if isinstance(error, RuntimeError) and not hardware.is_out_of_memory(error):
                raise
            tried.fault = FAULTS.get(type(error), "out of memory")
            self._outcome = best or error.with_traceback(None)
            return
        tried.score, tried.seconds = found.result.score, round(time.perf_counter() - started, 3)
        tried.fault = "cut short" if found.fitted.is_cut_short else None
        wins: Callable[..., bool] = self._wins_clearly if must_win_clearly else _wins
        if not best or wins(found, best):
            self._outcome = found
            for each in self.tried:
                each.chosen = each is tried

    def _validate(self, params: HyperParams, best: Validated | None) -> Validated:
        # The time after the soft deadline is needed to score what there is.
        budget = self._context.budget.within(hard=self._context.budget.left if best else math.inf)
        if best and (history := best.fitted.history):
            budget.check(sum(epoch.seconds for epoch in history.epochs))
        recipe = grid.applied(self._context.recipe, params)
        context = replace(self._context, recipe=recipe, budget=budget)
        return validate(self._method, self._dataset, context)

    def _wins_clearly(self, ours: Validated, theirs: Validated) -> bool:
        rows, task = self._dataset.seen.take(ours.rows), self._context.task
        return is_clearly_worse(*(HeldOut.of(task, rows, each.outputs) for each in (theirs, ours)))


def _wins(ours: Validated, theirs: Validated) -> bool:
    return ours.result.rank > theirs.result.rank
