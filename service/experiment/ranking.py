"""Rank backbones, and ways of reading long texts, by cross-validation on a sample of the rows."""

import math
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
        self._recipe = experiment.recipe.model_copy(update={"methods": (KERNEL_PROBE,)})
        budget = experiment.budget
        budget = budget.within(hard=MAX_SHARE_OF_THE_TIME * budget.left)
        self._context = context_for(self._sample, self._recipe, experiment.hardware, budget)

    def backbones(self, option: str, names: list[str], recipe: Recipe) -> list[Candidate]:
        """Best first, or for the catalogue's, best for its cost. Empty if there is no choice."""
        experiment, is_open = self._experiment, option in self._experiment.catalogue

        def larger(name: str) -> list[str]:
            entry = catalogue.ENTRIES.get((is_open and catalogue.ENTRIES[name].larger) or "")
            rows, hardware = experiment.dataset, experiment.hardware
            is_tried = entry and backbone_choice.can_afford(entry, rows, recipe, hardware)
            return [entry.name] if entry and is_tried else []

        def ranked() -> list[str]:
            costs = {name: catalogue.ENTRIES[name].cost if is_open else 1 for name in found}
            return sorted(found, key=lambda name: _for_its_cost(found[name], costs[name]))

        def attempt(name: str) -> None:
            emit(Started(name))
            try:
                found[name] = self._score(recipe.model_copy(update={option: name}))
            except (InputError, Diverged) as error:
                faults[name] = str(error).removesuffix(".")
            except OutOfTime:
                notice(f"The time limit left no time to rank {name}.")

        if not (names[1:] or larger(names[0])):
            return []
        found, faults = dict[str, ValidationScore](), dict[str, str]()
        for name in names:
            attempt(name)
        if len(faults) == len(names):
            several = f"None of the {len(names)} backbones can be used. " * (not is_open)
            raise InputError(f"{several}{faults[names[0]]}.")
        for name in larger(ranked()[0]) if found else ():
            attempt(name)
        for name, fault in faults.items():
            notice(f"Skipped {name}: {fault}.")
        return [
            *(Candidate(name=name, score=found[name].score) for name in ranked()),
            *(Candidate(name=name, score=None) for name in names if name not in {*found, *faults}),
        ]

    def windows(self, recipe: Recipe) -> int:
        """As many as the texts need, if many are truncated and reading them whole helps."""
        whole = recipe.model_copy(update={"windows": MAX_WINDOWS})
        try:
            cut = self._tokens(recipe)
            if cut.truncated.mean() < MIN_TRUNCATED_SHARE:
                return 1
            emit(Started("whole texts"))
            cost = self._tokens(whole).sizes.sum() / cut.sizes.sum()
            helps = _for_its_cost(self._score(whole), cost) < _for_its_cost(self._score(recipe), 1)
        except InputError, Diverged, OutOfTime:  # The run itself reports any fault of its own.
            return 1
        return MAX_WINDOWS if helps else 1

    def _tokens(self, recipe: Recipe) -> Tokens:
        features = replace(self._context, recipe=recipe).features
        texts = self._sample.seen.table.select(self._sample.roles.modalities["text"])
        tokens = features.backbones.preprocessor("text").encode(texts)
        assert isinstance(tokens, Tokens)
        return tokens

    def _score(self, recipe: Recipe) -> ValidationScore:
        method, context = METHODS[KERNEL_PROBE], replace(self._context, recipe=recipe)
        with without_notices():
            found = tuning.validate(method, self._sample, context)
            if not self._sample.may_cross_validate:
                return found.result
            rows, outputs = tuning.out_of_fold(method, found.config, self._sample, context)
        truth = context.targets.take(np.concatenate([found.rows, rows]))
        return context.task.validation_score(torch.cat([found.outputs, outputs]), truth)


def _for_its_cost(score: ValidationScore, cost: float) -> float:
    return score.loss * (1 + GAIN_A_DOUBLING * math.log2(cost))


def _sample(experiment: Experiment) -> Dataset:
    data, recipe = experiment.dataset, experiment.recipe
    fitting = MAX_TOKENS / backbone_choice.tokens_a_row(data, recipe)
    rows = MAX_ROWS if experiment.hardware.is_cuda else np.clip(fitting, MIN_ROWS, MAX_ROWS)
    rows *= np.clip((recipe.time_limit or np.inf) / SECONDS_FOR_THE_WHOLE_SAMPLE, 1 / 4, 1)
    validation = np.random.default_rng(recipe.seed).permutation(data.split.validation)
    train, strata = data.split.train, data.task.strata(data.examples.labels)
    if len(present := list(dict.fromkeys(strata[validation]))) > rows / MIN_ROWS_OF_A_CLASS:
        kept = present[: round(rows / MIN_ROWS_OF_A_CLASS)]
        validation = validation[np.isin(strata[validation], kept)]
        train = train[np.isin(strata[train], kept)]
    fewer = replace(data, split=data.split._replace(train=train))
    fewer = fewer.with_share((1 - VALIDATION_SHARE) * rows / len(train), recipe.seed)
    split = fewer.split._replace(validation=validation[: round(VALIDATION_SHARE * rows)])
    # Every part of the sample is a fold, unless the rows are split by time.
    return replace(fewer, split=split, has_few_rows=False, may_cross_validate=not recipe.time)
