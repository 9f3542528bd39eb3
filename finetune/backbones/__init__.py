"""transformers and timm behind one interface. No code outside this folder tells them apart."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from safetensors import SafetensorError

from topwork.finetune.backbones.base import INCOMPATIBLE, Backbone
from topwork.finetune.backbones.text import TextBackbone
from topwork.finetune.backbones.vision import TimmBackbone, TransformersVisionBackbone
from topwork.finetune.errors import InputError, first_line
from topwork.finetune.examples import Modality
from topwork.finetune.recipe import Recipe

DEFAULTS: dict[Modality, str] = {
    "text": "sentence-transformers/all-MiniLM-L6-v2",
    "image": "facebook/dinov2-small",
}
KINDS: dict[str, type[Backbone]] = {
    "text": TextBackbone,
    "timm": TimmBackbone,
    "vision": TransformersVisionBackbone,
}


def names_for(modalities: Collection[Modality], recipe: Recipe) -> dict[Modality, str]:
    """--backbone is the text's, or the images' where there is no text."""
    for_images = recipe.image_backbone or (None if "text" in modalities else recipe.backbone)
    given = {"text": recipe.backbone, "image": for_images}
    return {name: given[name] or DEFAULTS[name] for name in DEFAULTS if name in modalities}


@contextmanager
def explaining_faults(name: str, modality: Modality) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (*INCOMPATIBLE, OSError, KeyError, SafetensorError) as error:
        raise InputError(
            f'"{name}" cannot serve as a backbone for {modality} ({first_line(error)}). '
            f"Give --backbone another model, such as {DEFAULTS[modality]}."
        ) from error
