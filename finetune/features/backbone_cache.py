"""The pretrained backbones that a recipe names, each fetched and loaded once."""

from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import torch

from topwork.finetune import backbones
from topwork.finetune.backbones import text, vision
from topwork.finetune.backbones.base import Backbone
from topwork.finetune.core import hub
from topwork.finetune.core.errors import InputError, counted
from topwork.finetune.core.recipe import Recipe
from topwork.finetune.data.examples import Modality, Roles
from topwork.finetune.encoding import pixels
from topwork.finetune.encoding.inputs import Preprocessor
from topwork.finetune.encoding.tokenizers import BackboneTokenizer
from topwork.finetune.features.cache import Cache


@dataclass(frozen=True)
class BackboneCache:
    recipe: Recipe
    roles: Roles
    rows: pa.Table
    """The size of their images bears on how large a backbone sees them."""
    device: torch.device
    cache: Cache

    @property
    def names(self) -> dict[Modality, str]:
        return backbones.names_for(self.roles.modalities, self.recipe)

    @property
    def reading(self) -> Hashable:
        """All of the recipe that changes what the backbones make of a row."""
        recipe = self.recipe
        return *self.names.values(), recipe.max_tokens, recipe.windows or 1, recipe.image_size

    def backbone(self, modality: Modality) -> Backbone:
        return self._loaded(modality)[0]

    def preprocessor(self, modality: Modality) -> Preprocessor:
        return self._loaded(modality)[1]

    def tokenizer(self) -> BackboneTokenizer:
        """No weights are fetched for it."""
        name, folder = self.names["text"], self._folder("text", weights=False)
        return self.cache.loaded(("tokenizer", name), lambda: text.load_tokenizer(folder, name))

    def revision(self, modality: Modality) -> str | None:
        return hub.revision_of(self._folder(modality, weights=True))

    def top_blocks(self, modality: Modality) -> int:
        """How many of a backbone's blocks top trains."""
        blocks, name = len(self.backbone(modality).blocks), self.names[modality]
        if (trained := self.recipe.top_blocks or max(1, blocks // 3)) > blocks:
            raise InputError(f'"{name}" has only {counted(blocks, "block")}. Lower --top-blocks.')
        return trained

    def student_blocks(self, modality: Modality) -> int:
        """How many of a backbone's blocks distil keeps."""
        blocks, name = len(self.backbone(modality).blocks), self.names[modality]
        if not self.backbone(modality).can_drop_blocks:
            raise InputError(
                f'The blocks of "{name}" are not all alike. Use a plain transformer for distil.'
            )
        if (kept := self.recipe.student_blocks or blocks // 2) >= blocks:
            raise InputError(f'"{name}" has only {blocks} blocks. Lower --student-blocks.')
        return kept

    def _folder(self, modality: Modality, *, weights: bool) -> Path:
        name = self.names[modality]
        return self.cache.loaded((name, weights), lambda: backbones.fetch(name, weights=weights))

    def _loaded(self, modality: Modality) -> tuple[Backbone, Preprocessor]:
        return self.cache.loaded(("backbone", modality, self.reading), lambda: self._load(modality))

    def _load(self, modality: Modality) -> tuple[Backbone, Preprocessor]:
        name, recipe = self.names[modality], self.recipe
        loaded: tuple[Backbone, Preprocessor]
        with backbones.explaining_faults(name, modality):
            if modality == "text":
                tokenizer, folder = self.tokenizer(), self._folder("text", weights=True)
                loaded = text.load_pretrained(
                    folder, name, tokenizer, recipe.max_tokens, recipe.windows or 1
                )
            else:
                folder = self._folder("image", weights=True)
                side = pixels.typical_side(self.rows.select(self.roles.modalities["image"]))
                loaded = vision.load_pretrained(folder, name, side, recipe.image_size)
        loaded[0].requires_grad_(False).to(self.device)
        return loaded
