"""transformers and timm behind one interface. No code outside this folder tells them apart."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from topwork.finetune.backbones.base import INCOMPATIBLE, Backbone
from topwork.finetune.backbones.text import TextBackbone
from topwork.finetune.backbones.vision import TimmBackbone, TransformersVisionBackbone
from topwork.finetune.core import hub
from topwork.finetune.core.catalogue import named_in, small
from topwork.finetune.core.errors import InputError, first_line
from topwork.finetune.core.recipe import Recipe
from topwork.finetune.data.examples import Modality

KINDS: dict[str, type[Backbone]] = {
    "text": TextBackbone,
    "timm": TimmBackbone,
    "vision": TransformersVisionBackbone,
}


def names_for(modalities: Collection[Modality], recipe: Recipe) -> dict[Modality, str]:
    """The first that the recipe names, or else the small one for English text or for images."""
    return {
        modality: (named_in(getattr(recipe, option)) or [_usual(modality)])[0]
        for modality, option in options_for(modalities, recipe).items()
    }


def options_for(modalities: Collection[Modality], recipe: Recipe) -> dict[Modality, str]:
    """The option that names each backbone. --backbone is the images' where there is no text."""
    has_own = recipe.image_backbone or "text" in modalities
    options: dict[Modality, str] = {
        "text": "backbone",
        "image": "image_backbone" if has_own else "backbone",
    }
    return {modality: option for modality, option in options.items() if modality in modalities}


def fetch(name: str, *, weights: bool) -> Path:
    """The folder that holds a backbone, which is downloaded if need be."""
    repository, at, revision = name.partition("@")
    is_local = Path(name).expanduser().is_dir()
    return hub.fetch(name if is_local else _repository(repository) + at + revision, weights=weights)


@contextmanager
def explaining_faults(name: str, modality: Modality) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except SafetensorError as error:
        raise InputError(
            f'The weights of "{name}" are damaged ({first_line(error)}). Copy them again, or '
            f"remove them from the Hub's cache, under HF_HOME."
        ) from error
    except (*INCOMPATIBLE, OSError, KeyError) as error:
        raise InputError(
            f'"{name}" cannot serve as a backbone for {modality} ({first_line(error)}). '
            f"Give --backbone another model, such as {_usual(modality)}."
        ) from error


def _usual(modality: Modality) -> str:
    return small("English text" if modality == "text" else "images")[0].name


def _repository(name: str) -> str:
    """timm's short names, such as resnet18, stand for repositories."""
    if "/" in name or "-" in name:
        return name
    import timm

    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError:  # A known architecture with an unknown tag.
        return name
    return config.hf_hub_id if config and config.hf_hub_id else name
