"""Which backbones a run may use: those named, or else the catalogue's for the data."""

from collections.abc import Mapping

import numpy as np
import pyarrow.compute as pc

from topwork.finetune import backbones
from topwork.finetune.backbones.hardware import Hardware
from topwork.finetune.backbones.text import DEFAULT_MAX_TOKENS
from topwork.finetune.core import catalogue
from topwork.finetune.core.events import notice
from topwork.finetune.core.recipe import Recipe
from topwork.finetune.data import language
from topwork.finetune.data.examples import Modality
from topwork.finetune.features.dataset import Dataset

CHARACTERS_A_TOKEN, TOKENS_OF_AN_IMAGE = 4, 100
MAX_WORK = {"cpu": 1.2e5, "cuda": 1.2e8}
"""Of a larger backbone's pass over the rows, in MiniLM's tokens."""
MAX_MEGABYTES_ON_A_CPU = 500
MIN_ROWS_ON_A_CPU = 400
"""Fewer could not show that a larger backbone is worth its download."""


def suited(data: Dataset, recipe: Recipe) -> dict[str, list[catalogue.Entry]]:
    """For each backbone option that the user left out, the small models for it."""
    return {
        option: catalogue.small(_use(data, modality))
        for modality, option in backbones.options_for(data.roles.modalities, recipe).items()
        if not catalogue.named_in(getattr(recipe, option))
    }


def candidates(
    data: Dataset, recipe: Recipe, models: Mapping[str, list[catalogue.Entry]]
) -> dict[str, list[str]]:
    """For each backbone option, those that are tried first."""
    return {
        option: catalogue.named_in(getattr(recipe, option)) or [e.name for e in models[option]]
        for option in backbones.options_for(data.roles.modalities, recipe).values()
    }


def can_afford(entry: catalogue.Entry, data: Dataset, recipe: Recipe, hardware: Hardware) -> bool:
    """By a count and not by a timing, so that a seed gives the same run each time."""
    work = entry.cost * tokens_a_row(data, recipe) * len(data.seen)
    if hardware.is_cuda:
        return work <= MAX_WORK["cuda"]
    is_modest = entry.megabytes <= MAX_MEGABYTES_ON_A_CPU and len(data.seen) >= MIN_ROWS_ON_A_CPU
    return is_modest and work <= MAX_WORK["cpu"]


def tokens_a_row(data: Dataset, recipe: Recipe) -> float:
    """About how many the backbones read."""
    most = (recipe.max_tokens or DEFAULT_MAX_TOKENS) * (recipe.windows or 1)
    images = TOKENS_OF_AN_IMAGE * len(data.roles.modalities.get("image", []))
    characters = sum(
        pc.utf8_length(data.seen.table[name]).fill_null(0).to_numpy()
        for name in data.roles.modalities.get("text", [])
    )
    return images + float(np.minimum(2 + characters / CHARACTERS_A_TOKEN, most).mean())


def _use(data: Dataset, modality: Modality) -> catalogue.Use:
    if modality == "image":
        return "images"
    texts = data.examples.table.select(data.roles.modalities["text"])
    if language.is_english(texts, data.split.train):
        return "English text"
    notice("Some of the text is not in English, so the default backbone is a multilingual one.")
    return "multilingual text"
