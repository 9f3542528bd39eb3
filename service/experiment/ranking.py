"""Rank backbones, and ways of reading long texts, by cross-validation on a sample of the rows."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from topwork.finetune.core import catalogue
from topwork.finetune.core.budget import OutOfTime
from topwork.finetune.core.errors import Diverged, InputError
from topwork.finetune.core.events import Started, emit, notice, without_notices
from topwork.finetune.core.recipe import Recipe
from topwork.finetune.encoding.packing import Tokens
from topwork.finetune.features.dataset import Dataset
from topwork.finetune.tasks import ValidationScore
from topwork.finetune.training.context import FitContext
from topwork.service.experiment import backbone_choice, tuning
from topwork.service.experiment.experiment import Experiment
from topwork.service.experiment.training import context_for
from topwork.service.registry import KERNEL_PROBE, METHODS
from topwork.service.results import Candidate

MIN_ROWS, MAX_ROWS, MAX_TOKENS = 300, 1_000, 25_000
"""Of the sample. A GPU takes the most rows whatever their length."""
VALIDATION_SHARE = 0.2
MIN_ROWS_OF_A_CLASS = 4
"""Of very many classes only some are sampled, since a class's only row cannot be predicted."""
SECONDS_FOR_THE_WHOLE_SAMPLE = 120
"""A shorter time limit gets a smaller sample, down to a quarter."""
MAX_SHARE_OF_THE_TIME = 1 / 3
GAIN_A_DOUBLING = 0.015
"""The share of the loss that a candidate must save for each doubling of the time."""
MIN_TRUNCATED_SHARE, MAX_WINDOWS = 0.1, 16


class Ranker:
    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self._sample = experiment, _sample(experiment)
        self._budget = experiment.budget.within(hard=MAX_SHARE_OF_THE_TIME * experiment.budget.left)
        self._scores: dict[Recipe, ValidationScore] = {}

    def backbones(self, option: str, names: list[str], recipe: Recipe) -> list[Candidate]:
        """Best first, or of the catalogue's, best for its cost. Empty if there is no choice."""
        is_open = option in self._experiment.catalogue
        if not (names[1:] or (is_open and self._larger(names[0], recipe))):
            return []
        found, faults = list[Candidate](), dict[str, str]()

        def attempt(name: str) -> None:
            emit(Started(name))
            try:
                score, loss, _ = self._score(recipe.model_copy(update={option: name}))
                found.append(Candidate(name=name, score=score, loss=loss))
            except (InputError, Diverged) as error:
                faults[name] = str(error).removesuffix(".")
            except OutOfTime:
                notice(f"The time limit left no time to rank {name}.")
                found.append(Candidate(name=name, score=None))

        def place(each: Candidate) -> float:
            cost = catalogue.ENTRIES[each.name].cost if is_open else 1
            return math.inf if each.loss is None else _for_its_cost(each.loss, cost)

        for name in names:
            attempt(name)
        if not found:
            several = f"None of the {len(names)} backbones can be used. " * (not is_open)
            raise InputError(f"{several}{faults[names[0]]}.")
        if is_open and (larger := self._larger(min(found, key=place).name, recipe)):
            attempt(larger)
        for name, fault in faults.items():
            notice(f"Skipped {name}: {fault}.")
        return sorted(found, key=place)

    def windows(self, recipe: Recipe) -> int:
        """As many as the texts need, if many are truncated and reading them whole helps."""
        whole = recipe.model_copy(update={"windows": MAX_WINDOWS})
        # The run itself reports any fault of its own.
        with suppress(InputError, Diverged, OutOfTime):
            if (cut := self._tokens(recipe)).truncated.mean() >= MIN_TRUNCATED_SHARE:
                emit(Started("whole texts"))
                cost = self._tokens(whole).sizes.sum() / cut.sizes.sum()
                if _for_its_cost(self._score(whole).loss, cost) < self._score(recipe).loss:
                    return MAX_WINDOWS
        return 1

    def _larger(self, name: str, recipe: Recipe) -> str | None:
        larger, experiment = catalogue.ENTRIES[name].larger, self._experiment
        is_tried = larger and backbone_choice.can_afford(
            catalogue.ENTRIES[larger], experiment.dataset, recipe, experiment.hardware
        )
        return larger if is_tried else None

    def _context(self, recipe: Recipe) -> FitContext:
        """A new one each time, so that only one candidate is in memory."""
        own = recipe.model_copy(update={"methods": (KERNEL_PROBE,)})
        return context_for(self._sample, own, self._experiment.hardware, self._budget)

    def _tokens(self, recipe: Recipe) -> Tokens:
        with without_notices():
            return self._context(recipe).features.tokens()[1]

    def _score(self, recipe: Recipe) -> ValidationScore:
        if recipe not in self._scores:
            with without_notices():
                self._scores[recipe] = _cross_validated(self._sample, self._context(recipe))
        return self._scores[recipe]


def _cross_validated(sample: Dataset, context: FitContext) -> ValidationScore:
    found = tuning.validate(method := METHODS[KERNEL_PROBE], sample, context)
    if not sample.may_cross_validate:
        return found.result
    rows, outputs = tuning.out_of_fold(method, found.config, sample, context)
    truth = context.targets.take(np.concatenate([found.rows, rows]))
    return context.task.validation_score(torch.cat([found.outputs, outputs]), truth)


def _for_its_cost(loss: float, cost: float) -> float:
    return loss * (1 + GAIN_A_DOUBLING * math.log2(cost))


def _sample(experiment: Experiment) -> Dataset:
    data, recipe = experiment.dataset, experiment.recipe
    fitting = MAX_TOKENS / backbone_choice.tokens_a_row(data, recipe)
    rows = MAX_ROWS if experiment.hardware.is_cuda else np.clip(fitting, MIN_ROWS, MAX_ROWS)
    rows *= np.clip((recipe.time_limit or np.inf) / SECONDS_FOR_THE_WHOLE_SAMPLE, 1 / 4, 1)
    validation = np.random.default_rng(recipe.seed).permutation(data.split.validation)
    train, strata = data.split.train, np.zeros(len(data.examples), int)
    strata[np.concatenate(data.split[:2])] = data.task.strata(data.seen.labels)
    if len(present := list(dict.fromkeys(strata[validation]))) > rows / MIN_ROWS_OF_A_CLASS:
        kept = present[: round(rows / MIN_ROWS_OF_A_CLASS)]
        validation = validation[np.isin(strata[validation], kept)]
        train = train[np.isin(strata[train], kept)]
    fewer = replace(data, split=data.split._replace(train=train))
    fewer = fewer.with_share((1 - VALIDATION_SHARE) * rows / len(train), recipe.seed)
    split = fewer.split._replace(validation=validation[: round(VALIDATION_SHARE * rows)])
    # The other folds train on the validation rows, which cannot be newer or have new labels.
    may_fold = not (recipe.time or data.task.unknown(data.examples.labels[split.validation]))
    return replace(fewer, split=split, has_few_rows=False, may_cross_validate=may_fold)
