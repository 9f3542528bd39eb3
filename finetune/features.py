"""The work that methods share, done once in a run."""

import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from topwork.finetune import backbones, hub
from topwork.finetune.backbones import text, vision
from topwork.finetune.backbones.base import Backbone
from topwork.finetune.backbones.frozen import FrozenOutputs
from topwork.finetune.encoding import pixels
from topwork.finetune.encoding.bags import BagPreprocessor, count_terms
from topwork.finetune.encoding.inputs import Inputs, Preprocessor, Vectors, moved
from topwork.finetune.encoding.tokenizers import BackboneTokenizer, TiktokenTokenizer, Tokenizer
from topwork.finetune.encoding.tokens import Tokens
from topwork.finetune.errors import InputError, counted
from topwork.finetune.events import notice
from topwork.finetune.examples import Examples, Roles, Split
from topwork.finetune.hardware import Hardware
from topwork.finetune.recipe import Recipe
from topwork.finetune.tasks import Task
from topwork.finetune.training.inference import outputs_of
from topwork.finetune.training.lesson import Lesson

T = TypeVar("T")


class Encoded(NamedTuple):
    preprocessor: Preprocessor
    inputs: Inputs


class Pretrained(NamedTuple):
    backbone: Backbone
    preprocessor: Preprocessor
    inputs: Inputs


@dataclass
class Clock:
    seconds: float = 0.0


class Features:
    def __init__(
        self, examples: Examples, roles: Roles, recipe: Recipe, hardware: Hardware
    ) -> None:
        self.hardware = hardware
        self.backbone_name = recipe.backbone or backbones.DEFAULTS[roles.modality]
        self._examples, self._roles, self._recipe = examples, roles, recipe
        self._table = examples.table.select(roles.inputs)
        self._results: dict[Hashable, Any] = {}
        self._seconds: dict[Hashable, float] = {}
        self._used: set[Hashable] = set()
        self._frozen: FrozenOutputs | None = None

    @contextmanager
    def timing(self) -> Iterator[Clock]:
        """Time a method as if it ran alone: its own work, and what it reuses of others'."""
        clock, earlier, started = Clock(), set(self._results), time.perf_counter()
        self._used.clear()
        yield clock
        reused = sum(self._seconds[key] for key in self._used & earlier)
        clock.seconds = time.perf_counter() - started + reused

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Callers fetch what `compute` needs beforehand, so that no time is counted twice."""
        if key not in self._results:
            started = time.perf_counter()
            self._results[key] = compute()
            self._seconds[key] = time.perf_counter() - started
        self._used.add(key)
        result: T = self._results[key]
        return result

    def lesson(self, inputs: Inputs, split: Split, task: Task) -> Lesson:
        return Lesson(inputs, task.encode(self._examples.values(self._roles.label)), split, task)

    def raw(self, split: Split) -> Encoded:
        """The rows as the baselines see them, with no pretrained weights."""
        if self._roles.modality == "image":
            return self.once("grids", self._grids)
        tokenizer = self._baseline_tokenizer()
        terms = self.once("terms", lambda: count_terms(tokenizer, self._table))

        def weigh() -> Encoded:
            preprocessor = BagPreprocessor.fit(tokenizer, terms, split.train)
            if not len(preprocessor.terms):
                raise InputError("The training texts hold no tokens. Check the --input column.")
            return Encoded(preprocessor, preprocessor.weigh(terms))

        return self.once(("bags", split.train.tobytes()), weigh)

    def pretrained(self) -> Pretrained:
        """The backbone, which methods copy before they change it, and the rows as it reads them."""
        backbone, preprocessor = self._loaded("backbone", self._load_backbone)

        def encode() -> Pretrained:
            inputs = preprocessor.encode(self._table, self.hardware)
            self._report_truncation(inputs)
            with backbones.explaining_faults(self.backbone_name, self._roles.modality):
                backbone(moved(inputs.batch(np.arange(1)), self.hardware.device))
                return Pretrained(backbone, preprocessor, backbone.adapted(inputs, self.hardware))

        return self.once("inputs", encode)

    def embeddings(self) -> Vectors:
        """The same pass records the frozen blocks' output, if top is to run."""
        backbone, _, inputs = self.pretrained()

        def embed() -> Vectors:
            if "top" in self._recipe.methods:
                frozen = self.frozen_blocks()
                self._frozen = FrozenOutputs.allocate(backbone, frozen, inputs, self.hardware)
            with self._frozen.recording() if self._frozen else nullcontext():
                rows = np.arange(len(self._table))
                return Vectors(outputs_of(backbone, inputs, rows, self.hardware, "embedding"))

        return self.once("embeddings", embed)

    def take_frozen_outputs(self) -> FrozenOutputs | None:
        """Hand over the largest cache, so that it is freed before the largest training starts."""
        self.embeddings()
        cache, self._frozen = self._frozen, None
        return cache

    def frozen_blocks(self) -> int:
        """How many blocks top leaves as they are."""
        blocks = len(self.pretrained().backbone.blocks)
        trained = self._recipe.top_blocks or max(1, blocks // 3)
        if trained > blocks:
            raise InputError(
                f'"{self.backbone_name}" has only {counted(blocks, "block")}. Lower --top-blocks.'
            )
        return blocks - trained

    def _loaded(self, key: str, load: Callable[[], T]) -> T:
        """Like `once`, but downloads and imports are no method's training time."""
        result = self.once(key, load)
        self._seconds[key] = 0.0
        return result

    def _grids(self) -> Encoded:
        grid = pixels.GridPreprocessor(min(pixels.typical_side(self._table), pixels.LARGEST_GRID))
        return Encoded(grid, grid.encode(self._table, self.hardware))

    def _baseline_tokenizer(self) -> Tokenizer:
        if name := self._recipe.tokenizer:
            return self._loaded("tiktoken", lambda: TiktokenTokenizer.named(name))
        return self._backbone_tokenizer()

    def _backbone_tokenizer(self) -> BackboneTokenizer:
        name = self.backbone_name
        return self._loaded(
            "tokenizer", lambda: BackboneTokenizer.of_backbone(hub.fetch(name, weights=False), name)
        )

    def _load_backbone(self) -> tuple[Backbone, Preprocessor]:
        name, recipe = self.backbone_name, self._recipe
        loaded: tuple[Backbone, Preprocessor]
        with backbones.explaining_faults(name, self._roles.modality):
            if self._roles.modality == "text":
                tokenizer = self._backbone_tokenizer()
                loaded = text.load_pretrained(self._folder(), name, tokenizer, recipe.max_tokens)
            else:
                side = pixels.typical_side(self._table)
                loaded = vision.load_pretrained(self._folder(), name, side, recipe.image_size)
        loaded[0].requires_grad_(False).to(self.hardware.device)
        return loaded

    def _folder(self) -> Path:
        return hub.fetch(self.backbone_name, weights=True)

    def _report_truncation(self, inputs: Inputs) -> None:
        if isinstance(inputs, Tokens) and len(rows := np.flatnonzero(inputs.truncated)):
            notice(
                f"Truncated {counted(len(rows), 'training or validation text')} to "
                f"{inputs.sizes.max()} tokens for the pretrained methods "
                f"({self._examples.where(rows)}). --max-tokens sets the limit."
            )
