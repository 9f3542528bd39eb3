"""Which backbones a run uses: the best of those named, or else the catalogue's for the data."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from topwork.finetune import backbones
from topwork.finetune.backbones import catalogue
from topwork.finetune.backbones.hardware import Hardware
from topwork.finetune.core import hub
from topwork.finetune.core.budget import Budget, OutOfTime
from topwork.finetune.core.errors import Diverged, InputError
from topwork.finetune.core.events import Started, emit, notice, without_notices
from topwork.finetune.core.recipe import Recipe
from topwork.finetune.data import language
from topwork.finetune.data.examples import Modality
from topwork.finetune.features.dataset import Dataset
from topwork.finetune.tasks import ValidationScore
from topwork.service.experiment import tuning
from topwork.service.experiment.training import context_for
from topwork.service.registry import LINEAR_PROBE, METHODS
from topwork.service.results import Candidate

TRAINING_ROWS, VALIDATION_ROWS = 1_000, 500
SECONDS_FOR_THE_WHOLE_SAMPLE = 600
"""A shorter time limit gets a smaller sample, down to a quarter."""
MAX_SHARE_OF_THE_TIME = 1 / 3


def suited(data: Dataset, recipe: Recipe) -> dict[str, list[catalogue.Entry]]:
    """For each backbone option that the user left out, the small and the large model for it."""
    return {
        option: catalogue.small_and_large(_use(data, modality))
        for modality, option in backbones.options_for(data.roles.modalities, recipe).items()
        if not catalogue.named_in(getattr(recipe, option))
    }


def candidates(
    data: Dataset, recipe: Recipe, models: Mapping[str, list[catalogue.Entry]], hardware: Hardware
) -> list[str]:
    """For each modality, the backbone or backbones that the plan expects to use."""
    usual = {option: entry.name for option, entry in _for_device(models, hardware).items()}
    options = backbones.options_for(data.roles.modalities, recipe).values()
    return [usual.get(n) or " or ".join(catalogue.named_in(getattr(recipe, n))) for n in options]


def _for_device(
    models: Mapping[str, list[catalogue.Entry]], hardware: Hardware
) -> dict[str, catalogue.Entry]:
    return {
        option: large if hardware.is_cuda else small for option, (small, large) in models.items()
    }


def at_hand(
    models: Mapping[str, list[catalogue.Entry]], hardware: Hardware, *, weights: bool
) -> dict[str, str]:
    """A GPU's large model gives way to the small one if it cannot be downloaded."""
    names = {option: entry.name for option, entry in _for_device(models, hardware).items()}
    for option, (small, large) in models.items():
        try:
            if names[option] == large.name:
                hub.fetch(large.name, weights=weights)
        except InputError as error:
            notice(f"Skipped {large.name}: {error}")
            names[option] = small.name
    return names


def rank(
    data: Dataset, recipe: Recipe, option: str, hardware: Hardware, budget: Budget
) -> list[Candidate]:
    """The backbones that an option lists, best first, by a probe on a sample of the rows."""
    sample, found, faults = _sample(data, recipe), dict[str, ValidationScore](), dict[str, str]()
    names = catalogue.named_in(getattr(recipe, option))
    seconds_each = MAX_SHARE_OF_THE_TIME * budget.left / len(names)
    for name in names:
        emit(Started(name))
        own = recipe.model_copy(update={option: name, "methods": (LINEAR_PROBE,)})
        try:
            context = context_for(sample, own, hardware, budget.within(hard=seconds_each))
            with without_notices():
                found[name] = tuning.validate(METHODS[LINEAR_PROBE], sample, context).result
        except (InputError, Diverged) as error:
            faults[name] = str(error).removesuffix(".")
            notice(f"Skipped {name}: {faults[name]}.")
        except OutOfTime:
            notice(f"The time limit left no time to rank {name}.")
    if len(faults) == len(names):
        raise InputError(f"None of the {len(names)} backbones can be used. {faults[names[0]]}.")
    ranked = sorted(found, key=lambda name: found[name].rank, reverse=True)
    return [
        *(Candidate(name=name, score=found[name].score) for name in ranked),
        *(Candidate(name=name, score=None) for name in names if name not in {*found, *faults}),
    ]


def _use(data: Dataset, modality: Modality) -> catalogue.Use:
    if modality == "image":
        return "images"
    texts = data.examples.table.select(data.roles.modalities["text"])
    if language.is_english(texts, data.split.train):
        return "English text"
    notice("Some of the text is not in English, so the default backbone is a multilingual one.")
    return "multilingual text"


def _sample(data: Dataset, recipe: Recipe) -> Dataset:
    size = np.clip((recipe.time_limit or np.inf) / SECONDS_FOR_THE_WHOLE_SAMPLE, 1 / 4, 1)
    fewer = data.with_share(size * TRAINING_ROWS / len(data.split.train), recipe.seed)
    validation = np.random.default_rng(recipe.seed).permutation(data.split.validation)
    split = fewer.split._replace(validation=validation[: int(size * VALIDATION_ROWS)])
    return replace(fewer, split=split)
