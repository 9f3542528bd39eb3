"""Choose a method's settings on held-out rows, and train it again with them."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from topwork.finetune import deadline
from topwork.finetune.data.labelled import Labelled
from topwork.finetune.data.split import folds_of
from topwork.finetune.errors import Diverged
from topwork.finetune.examples import Examples, Rows, Split
from topwork.finetune.features import Features
from topwork.finetune.fitted import Fitted, Search
from topwork.finetune.hardware import Hardware
from topwork.finetune.recipe import Recipe
from topwork.finetune.tasks import Judgement
from topwork.finetune.training import memory
from topwork.finetune.trials import Choice
from topwork.service.comparison import sweeps
from topwork.service.comparison.intervals import Graded, paired_interval
from topwork.service.comparison.results import FROM_SCRATCH, Tried
from topwork.service.methods import METHODS, STEPPING, Method, runnable

OTHER_RATES = (0.5, 2)
"""To try when there is time to spare, as multiples of the usual learning rate."""
FAULTS: dict[type, str] = {Diverged: "diverged", deadline.OutOfTime: "no time"}


class Formula(NamedTuple):
    """All that it takes to train the same model on other rows."""

    recipe: Recipe
    choice: Choice
    hardware: Hardware


@dataclass(frozen=True)
class Validated:
    fitted: Fitted
    """On the training rows."""
    formula: Formula
    rows: Rows
    """Those that it was judged on: the validation rows, and then those of any other folds."""
    outputs: Tensor
    judgement: Judgement


type Preference = Callable[[Validated, Validated], bool]


def _is_better(ours: Validated, theirs: Validated) -> bool:
    return ours.judgement.rank > theirs.judgement.rank


class Tuner:
    """It is handed no test rows to choose by, so these cannot sway any choice."""

    def __init__(self, data: Labelled, recipe: Recipe, hardware: Hardware) -> None:
        train, validation, _ = data.split
        self.recipe, self.task, self._data = recipe, data.task, data
        self.seen = data.examples.take(np.concatenate([train, validation]))
        places = np.arange(len(self.seen))
        self.split = Split(places[: len(train)], places[len(train) :], places[:0])
        self.features = Features(self.seen, data.roles, recipe, hardware, data.unlabelled)
        self.truth = data.task.truth(self.seen)
        self._folds = [self.split]
        if data.has_few_rows:
            strata = data.task.strata(self.seen.fact("label"))
            self._folds = folds_of(self.split, strata, self.seen.fact("bond"), recipe.seed)

    def tune(
        self, method: Method, hardware: Hardware, *, may_use_spare_time: bool = False
    ) -> tuple[Validated, list[Tried]]:
        """The best of the combinations that --search gives, and how each did."""
        given = self._meant_for_a_backbone(method)
        usual = self.recipe.model_copy(update={n: Recipe.model_fields[n].default for n in given})
        sweep = _Sweep(
            lambda choice: self.validate(method, sweeps.applied(usual, choice), hardware)
        )
        is_searched = sweeps.bears_on(self.recipe, method)
        if given or (is_searched and method.family in FROM_SCRATCH):
            sweep.attempt({})
        for choice in sweeps.combinations(self.recipe, method.options):
            is_better = self._is_clearly_better if given and not choice else _is_better
            sweep.attempt(given | choice, is_better)
        if may_use_spare_time and not is_searched:
            rate = sweep.best.formula.recipe.learning_rate
            assert rate
            sweep.tried[0].options = {"learning_rate": rate}
            for share in OTHER_RATES:
                sweep.attempt({"learning_rate": rate * share})
        return sweep.best, sweep.tried

    def _meant_for_a_backbone(self, method: Method) -> Choice:
        """The given options that a baseline shares with a pretrained method of this run.

        They must not weaken it, so it keeps its own defaults unless they do clearly better.
        """
        others = runnable(self.recipe.methods, self._data.roles).values()
        shared = {n for each in others if each.family not in FROM_SCRATCH for n in each.options}
        given = self.recipe.model_dump(include=shared & set(STEPPING), exclude_defaults=True)
        is_baseline = method.family in FROM_SCRATCH
        return {name: given[name] for name in method.options if is_baseline and name in given}

    def _is_clearly_better(self, ours: Validated, theirs: Validated) -> bool:
        truth, groups = self.truth.take(ours.rows), self.seen.fact("cluster")[ours.rows]

        def graded(outputs: Tensor) -> Graded:
            task = self.task.calibrated(outputs, truth).with_rule(outputs, truth)
            return Graded(task, truth, task.decide(outputs), groups)

        return paired_interval(graded(ours.outputs), graded(theirs.outputs)).low > 0

    def validate(
        self, method: Method, recipe: Recipe | None = None, hardware: Hardware | None = None
    ) -> Validated:
        """With few rows, a method that is quick to solve is cross-validated."""
        recipe, hardware = recipe or self.recipe, hardware or self.features.hardware
        features = self.features.under(recipe, hardware)
        folds = self._folds if method.is_solved else [self.split]
        given: Choice = {}
        if self._folds[1:] and method.family in ("fine-tuned", "distilled"):
            given = self.validate(METHODS["probe"], recipe, hardware).formula.choice
        fits = [self._fit(method, features, fold, recipe, given) for fold in folds]
        if folds[1:] and (searches := [fit.search for fit in fits if fit.search]):
            search = Search.pooled(searches, self.task.metric)
            fits = [self._fit(method, features, fold, recipe, search.choice) for fold in folds]
            fits[0] = replace(fits[0], search=search)
        if history := fits[0].history:
            kept = {
                name: getattr(history.schedule, name) for name in ("learning_rate", "batch_size")
            }
            recipe = recipe.model_copy(update=kept)
        rows = np.concatenate([fold.validation for fold in folds])
        outputs = torch.cat([fit.outputs for fit in fits])
        judgement = self.task.judge(outputs, self.truth.take(rows))
        return Validated(
            fits[0], Formula(recipe, fits[0].choice, hardware), rows, outputs, judgement
        )

    def retrain(self, method: Method, formula: Formula, more: Examples | None = None) -> Fitted:
        """On the training and validation rows together, and on any `more`."""
        recipe, choice, hardware = formula
        examples, features = self.seen, self.features.under(recipe, hardware)
        if more:
            examples = Examples.joined([examples, more])
            alone = recipe.model_copy(update={"methods": ()})  # Nothing is kept for other methods.
            features = Features(examples, self._data.roles, alone, hardware, self._data.unlabelled)
        split = self.split._replace(train=self.learnable(examples))
        return self._fit(method, features, split, recipe, choice)

    def learnable(self, examples: Examples) -> Rows:
        """The rows whose labels the model has outputs for."""
        return np.flatnonzero(self.task.knows(examples.fact("label")))

    def _fit(
        self, method: Method, features: Features, split: Split, recipe: Recipe, settled: Choice
    ) -> Fitted:
        with torch.random.fork_rng([0] if features.hardware.is_cuda else []):
            torch.manual_seed(recipe.seed)
            fitted = method.fit(features, split, self.task, recipe, settled)
        if not fitted.outputs.isfinite().all():
            raise Diverged(f"its outputs are not finite numbers in {features.hardware.precision}")
        return fitted


class _Sweep:
    """Tries options in turn. One that fails does not cost the others."""

    def __init__(self, validate: Callable[[Choice], Validated]) -> None:
        self._validate = validate
        self._outcome: Validated | Exception = deadline.OutOfTime()
        self.tried: list[Tried] = []

    @property
    def best(self) -> Validated:
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    def attempt(self, options: Choice, is_better: Preference = _is_better) -> None:
        best = self._outcome if isinstance(self._outcome, Validated) else None
        self.tried.append(tried := Tried(options=options))
        started = time.perf_counter()
        try:
            # The time that is left after wrapping up is needed to score what there is.
            with deadline.within(deadline.left() if best else math.inf):
                if best and (history := best.fitted.history):
                    deadline.check(sum(epoch.seconds for epoch in history.epochs))
                found = self._validate(options)
        except (Diverged, deadline.OutOfTime, RuntimeError, MemoryError) as error:
            if isinstance(error, RuntimeError) and not memory.ran_out(error):
                raise
            tried.fault = FAULTS.get(type(error), "out of memory")
            self._outcome = best or error.with_traceback(None)
            return
        tried.score, tried.seconds = found.judgement.score, round(time.perf_counter() - started, 3)
        tried.fault = "cut short" if found.fitted.is_cut_short else None
        if not best or is_better(found, best):
            self._outcome = found
            for each in self.tried:
                each.chosen = each is tried
