"""Which backbones a run uses: the best of those named, or else the catalogue's for the data."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from topwork.finetune import backbones, catalogue, deadline, hub
from topwork.finetune.data import language
from topwork.finetune.data.labelled import Labelled
from topwork.finetune.errors import InputError
from topwork.finetune.events import emit, notice, without_notices
from topwork.finetune.examples import Modality
from topwork.finetune.hardware import Hardware
from topwork.finetune.recipe import Recipe
from topwork.finetune.tasks import Judgement
from topwork.service.comparison.results import Candidate
from topwork.service.comparison.runner import Started
from topwork.service.comparison.tuning import Tuner
from topwork.service.methods import METHODS

TRAINING_ROWS, VALIDATION_ROWS = 1_000, 500
SECONDS_FOR_THE_WHOLE_SAMPLE = 600
"""A shorter time limit gets a smaller sample, down to a quarter."""
MOST_SHARE_OF_THE_TIME = 1 / 3


def suited(data: Labelled, recipe: Recipe) -> dict[str, list[catalogue.Entry]]:
    """For each backbone option that the user left out, the small and the large model for it."""
    return {
        option: catalogue.small_and_large(_use(data, modality))
        for modality, option in backbones.options_for(data.roles.modalities, recipe).items()
        if not catalogue.named_in(getattr(recipe, option))
    }


def for_device(
    models: Mapping[str, list[catalogue.Entry]], hardware: Hardware
) -> dict[str, catalogue.Entry]:
    return {
        option: large if hardware.is_cuda else small for option, (small, large) in models.items()
    }


def at_hand(
    models: Mapping[str, list[catalogue.Entry]], hardware: Hardware, *, weights: bool
) -> dict[str, str]:
    """A GPU's large model gives way to the small one if it cannot be downloaded."""
    names = {option: entry.name for option, entry in for_device(models, hardware).items()}
    for option, (small, large) in models.items():
        try:
            if names[option] == large.name:
                hub.fetch(large.name, weights=weights)
        except InputError as error:
            notice(f"Skipped {large.name}: {error}")
            names[option] = small.name
    return names


def rank(data: Labelled, recipe: Recipe, option: str, hardware: Hardware) -> list[Candidate]:
    """The backbones that an option lists, best first, by a probe on a sample of the rows."""
    sample, found, faults = _sample(data, recipe), dict[str, Judgement](), []
    names = catalogue.named_in(getattr(recipe, option))
    with deadline.within(MOST_SHARE_OF_THE_TIME * deadline.left()):
        for name in names:
            emit(Started(name))
            own = recipe.model_copy(update={option: name, "methods": ("probe",)})
            try:
                with without_notices():
                    found[name] = Tuner(sample, own, hardware).validate(METHODS["probe"]).judgement
            except InputError as error:
                faults.append(str(error))
                notice(f"Skipped {name}: {error}")
            except deadline.OutOfTime:
                if not found:
                    notice(f"The time limit is too short to rank backbones, so {name} is used.")
                    return [Candidate(name=name, score=None)]
                notice(f"Skipped {name}: the time limit left no time to rank it.")
    if not found:
        raise InputError(f"None of the {len(names)} backbones can be used. {faults[0]}")
    ranked = sorted(found, key=lambda name: found[name].rank, reverse=True)
    return [Candidate(name=name, score=found[name].score) for name in ranked]


def _use(data: Labelled, modality: Modality) -> catalogue.Use:
    if modality == "image":
        return "images"
    texts = data.examples.table.select(data.roles.modalities["text"])
    return "English text" if language.is_english(texts, data.split.train) else "multilingual text"


def _sample(data: Labelled, recipe: Recipe) -> Labelled:
    size = np.clip((recipe.time_limit or np.inf) / SECONDS_FOR_THE_WHOLE_SAMPLE, 1 / 4, 1)
    fewer = data.with_share(size * TRAINING_ROWS / len(data.split.train), recipe.seed)
    validation = np.random.default_rng(recipe.seed).permutation(data.split.validation)
    split = fewer.split._replace(validation=validation[: int(size * VALIDATION_ROWS)])
    return replace(fewer, split=split)
