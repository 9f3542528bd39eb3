"""The work that methods share, done once in a run."""

import copy
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from topwork.finetune import backbones
from topwork.finetune.backbones.base import INCOMPATIBLE, Backbone
from topwork.finetune.backbones.frozen import FrozenOutputs
from topwork.finetune.backbones.hardware import Hardware
from topwork.finetune.backbones.tensors import dense, to_device
from topwork.finetune.backbones.text import DEFAULT_MAX_TOKENS
from topwork.finetune.core.budget import UNLIMITED, Budget
from topwork.finetune.core.errors import InputError, counted
from topwork.finetune.core.events import notice
from topwork.finetune.core.recipe import Recipe
from topwork.finetune.data.examples import Examples, Modality, Roles, Rows, Split
from topwork.finetune.encoding import pixels
from topwork.finetune.encoding.bags import BagPreprocessor, count_terms
from topwork.finetune.encoding.inputs import Batch, DenseInputs, Inputs, Preprocessor
from topwork.finetune.encoding.packing import Tokens
from topwork.finetune.encoding.rows import (
    ConcatenatedInputs,
    MultiModalInputs,
    RowPreprocessor,
    balanced,
)
from topwork.finetune.encoding.tables import TablePreprocessor
from topwork.finetune.encoding.tokenizers import TiktokenTokenizer, Tokenizer
from topwork.finetune.encoding.tokens import TextPreprocessor
from topwork.finetune.features.backbone_cache import BackboneCache
from topwork.finetune.features.cache import Cache
from topwork.finetune.models.inference import outputs_of
from topwork.finetune.models.network import Encoders
from topwork.finetune.models.prepacked import prepacked

MAX_ROWS_FOR_INTERMEDIATES = 100_000
"""Intermediate features take three times the memory, and with more rows they add little."""


class Encoded(NamedTuple):
    preprocessor: Preprocessor
    inputs: Inputs


class Raw(NamedTuple):
    preprocessor: RowPreprocessor
    inputs: Inputs


class Pretrained(NamedTuple):
    encoders: Encoders
    """Methods copy them before they change them."""
    preprocessor: RowPreprocessor
    inputs: MultiModalInputs


class Embedded(NamedTuple):
    backbone: Backbone
    values: Tensor
    """Each row's embedding, and then any intermediate features."""
    width: int
    """Of the embedding."""


class MultiLayer(NamedTuple):
    encoders: Encoders
    inputs: DenseInputs
    is_intermediate: Tensor
    """For each feature."""


class Sharing(NamedTuple):
    """The work to keep, because a later method of the run will need it."""

    frozen_blocks: bool = False
    teacher: bool = False
    intermediates: bool = False


class Features:
    """Where a method asks for rows `joined`, the two texts of a pair are read together."""

    def __init__(
        self,
        examples: Examples,
        roles: Roles,
        recipe: Recipe,
        hardware: Hardware,
        unlabelled: pa.Table | None = None,
        sharing: Sharing | None = None,
    ) -> None:
        self.hardware, self.cache, self._budget = hardware, Cache(), UNLIMITED
        self.backbones = BackboneCache(recipe, roles, examples.table, hardware.device, self.cache)
        self.has_pairs, self.sharing = roles.has_pairs, sharing or Sharing()
        self._examples, self._columns, self._unlabelled = examples, roles.modalities, unlabelled
        self._frozen: dict[tuple[Hashable, ...], FrozenOutputs | None] = {}

    def under(self, recipe: Recipe, hardware: Hardware, budget: Budget = UNLIMITED) -> Self:
        """The same rows with other options. The work that these do not touch is still shared."""
        other = copy.copy(self)
        other.backbones = replace(self.backbones, recipe=recipe)
        other.hardware, other._budget = hardware, budget
        return other

    def once[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """For work that depends on the backbones and on how they read the rows."""
        return self.cache.once((key, self.backbones.reading, self.hardware), compute)

    def raw(self, split: Split, only: Iterable[Modality] | None = None, degree: int = 1) -> Raw:
        """The rows as the baselines see them: one matrix, from no pretrained weights."""
        table = partial(self._table, degree=degree)
        encoders: dict[Modality, Callable[[Split], Encoded]] = {
            "text": self._bags,
            "image": self._grids,
            "table": table,
        }
        parts = {modality: encoders[modality](split) for modality in only or self._columns}
        preprocessors, inputs = _unzipped(parts)
        scaling = balanced(inputs, split.train)
        preprocessor = RowPreprocessor(preprocessors, self._columns, scaling)
        return Raw(preprocessor, ConcatenatedInputs(inputs, scaling))

    def tokens(self) -> tuple[RowPreprocessor, Tokens]:
        """The texts as the backbone's token ids, for a head that reads them in order."""
        recipe = self.backbones.recipe
        limit = recipe.max_tokens or DEFAULT_MAX_TOKENS
        text = TextPreprocessor(self.backbones.tokenizer(), limit, "", True, recipe.windows or 1)
        tokens = self.once("tokens", lambda: text.encode(self._cells("text"), self._budget))
        self._report_truncation(tokens, text, "the methods that read tokens in order")
        return RowPreprocessor({"text": text}, self._columns, scaling={}), tokens

    def pretrained(self, split: Split, *, joined: bool = False) -> Pretrained:
        """The backbones, and the rows as they read them."""
        parts = {
            modality: self._table(split) if modality == "table" else self._read(modality, joined)
            for modality in self._columns
        }
        preprocessors, inputs = _unzipped(parts)
        encoders = Encoders({name: self.backbones.backbone(name) for name in self.backbones.names})
        return Pretrained(
            encoders, RowPreprocessor(preprocessors, self._columns), MultiModalInputs(inputs)
        )

    def embeddings(self, split: Split, *, joined: bool = False) -> DenseInputs:
        """What the frozen encoders make of every row."""
        return _side_by_side([values[:, :width] for values, width in self._parts(split, joined)])

    def multi_layer(self, split: Split) -> MultiLayer:
        """The same, with features from after a third and two thirds of each backbone's blocks."""
        parts = self._parts(split, joined=False)
        twins = {name: self._embedded(name, joined=False).backbone for name in self.backbones.names}
        masks = [torch.arange(values.shape[1]) >= width for values, width in parts]
        inputs = _side_by_side([values for values, _ in parts])
        return MultiLayer(Encoders(twins), inputs, torch.cat(masks))

    def frozen_outputs(self) -> dict[Modality, FrozenOutputs]:
        """What the frozen blocks make of every row, for the backbones that can resume."""
        caches = {}
        for modality in self.backbones.names:
            self._embedded(modality, joined=True)
            if (key := self._frozen_key(modality)) not in self._frozen:
                self._embed(modality, joined=True, record=True)
            if cache := self._frozen[key]:
                caches[modality] = cache
        return caches

    def forget_frozen_outputs(self, only: Modality | None = None) -> None:
        """They are the largest caches, so they are freed before the largest training."""
        for key in [key for key in self._frozen if only in (None, key[0])]:
            del self._frozen[key]

    def with_unlabelled(
        self, split: Split, encoders: Encoders, most: float
    ) -> tuple[MultiModalInputs, Rows]:
        """The rows and then the unlabelled ones, as these encoders read them; and the latter."""
        _, preprocessor, inputs = self.pretrained(split, joined=True)
        if more := self._unlabelled:
            if len(more) > most:
                notice(f"The time limit allows for only {most:,.0f} of the unlabelled rows.")
                more = more.take(np.random.default_rng(0).permutation(len(more))[: round(most)])
            own = self._examples.table.select(more.column_names)
            encoded = preprocessor.encode(pa.concat_tables([own, more]))
            assert isinstance(encoded, MultiModalInputs)
            adapted = {
                modality: backbone.adapted(encoded.parts[modality], self.hardware)
                for modality, backbone in encoders.backbones.items()
            }
            inputs = MultiModalInputs({**encoded.parts, **adapted})
        return inputs, np.arange(len(self._examples), len(inputs.sizes))

    def _cells(self, modality: Modality) -> pa.Table:
        return self._examples.table.select(self._columns[modality])

    def _table(self, split: Split, degree: int = 1) -> Encoded:
        def encode() -> Encoded:
            preprocessor = TablePreprocessor.fit(self._cells("table").take(split.train), degree)
            return Encoded(preprocessor, preprocessor.encode(self._cells("table")))

        return self.cache.once(("table", degree, split.train.tobytes()), encode)

    def _parts(self, split: Split, joined: bool) -> list[tuple[Tensor, int]]:
        """Each modality's frozen features, and how many of them are not intermediate."""

        def of_table() -> tuple[Tensor, int]:
            batch = self._table(split).inputs.batch(np.arange(len(self._examples)))
            return dense(to_device(batch, torch.device("cpu"))), batch.shape[1]

        return [
            of_table() if modality == "table" else self._embedded(modality, joined)[1:]
            for modality in self._columns
        ]

    def _grids(self, split: Split) -> Encoded:
        def decode() -> Encoded:
            cells = self._cells("image")
            grid = pixels.GridPreprocessor(min(pixels.typical_side(cells), pixels.MAX_GRID_SIDE))
            return Encoded(grid, grid.encode(cells, self._budget))

        return self.cache.once("grids", decode)

    def _bags(self, split: Split) -> Encoded:
        tokenizer = self._baseline_tokenizer()
        terms = self.cache.once(
            "terms", lambda: count_terms(tokenizer, self._cells("text"), self._budget)
        )

        def weigh() -> Encoded:
            preprocessor = BagPreprocessor.fit(tokenizer, terms, split.train)
            if not len(preprocessor.terms):
                raise InputError("The training texts hold no tokens. Check the --input column.")
            return Encoded(preprocessor, preprocessor.weigh(terms))

        return self.cache.once(("bags", split.train.tobytes()), weigh)

    def _read(self, modality: Modality, joined: bool) -> Encoded:
        backbone, preprocessor = (
            self.backbones.backbone(modality),
            self.backbones.preprocessor(modality),
        )
        is_tuned = self._is_as_tuned(modality, joined)
        if isinstance(preprocessor, TextPreprocessor):
            preprocessor = replace(preprocessor, joins_pairs=joined and self.has_pairs)

        def encode() -> Encoded:
            inputs = preprocessor.encode(self._cells(modality), self._budget)
            self._report_truncation(inputs, preprocessor, "the pretrained methods")
            with backbones.explaining_faults(self.backbones.names[modality], modality):
                backbone(to_device(inputs.batch(np.arange(1)), self.hardware.device))
                inputs = backbone.adapted(inputs, self.hardware) if is_tuned else inputs
            return Encoded(preprocessor, inputs)

        return self.once(("inputs", modality, is_tuned), encode)

    def _embedded(self, modality: Modality, joined: bool) -> Embedded:
        self._read(modality, joined)
        is_tuned = self._is_as_tuned(modality, joined)
        record = is_tuned and self.sharing.frozen_blocks
        return self.once(
            ("embeddings", modality, is_tuned), lambda: self._embed(modality, joined, record)
        )

    def _embed(self, modality: Modality, joined: bool, record: bool) -> Embedded:
        """The same pass can record the frozen blocks' output."""
        backbone, inputs = self.backbones.backbone(modality), self._read(modality, joined).inputs
        cache, rows = None, np.arange(len(self._examples))
        if record:
            self.forget_frozen_outputs(modality)
            frozen = len(backbone.blocks) - self.backbones.top_blocks(modality)
            cache = FrozenOutputs.allocate(backbone, frozen, inputs, self.hardware)
        trial = inputs.batch(rows[:1])
        with torch.no_grad():
            width = backbone(to_device(trial, self.hardware.device)).shape[1]
        is_joint = isinstance(inputs, Tokens) and inputs.is_joint
        if self.sharing.intermediates and len(rows) <= MAX_ROWS_FOR_INTERMEDIATES and not is_joint:
            backbone = _with_intermediates(backbone, to_device(trial, self.hardware.device))
        quickest = prepacked(backbone, trial, self.hardware)
        with cache.recording(quickest) if cache else nullcontext(quickest) as network:
            keep = cache.keep if cache else None
            embeddings = outputs_of(
                network, inputs, rows, self.hardware, "embedding", keep, self._budget
            )
        if record:
            self._frozen[self._frozen_key(modality)] = cache
        return Embedded(backbone, embeddings, width)

    def _frozen_key(self, modality: Modality) -> tuple[Hashable, ...]:
        return modality, self.backbones.top_blocks(modality), self.backbones.reading, self.hardware

    def _is_as_tuned(self, modality: Modality, joined: bool) -> bool:
        """Whether these are the inputs of fine-tuning. Only pairs have others."""
        return joined or modality != "text" or not self.has_pairs

    def _baseline_tokenizer(self) -> Tokenizer:
        if name := self.backbones.recipe.tokenizer:
            return self.cache.loaded("tiktoken", lambda: TiktokenTokenizer.named(name))
        return self.backbones.tokenizer()

    def _report_truncation(self, inputs: Inputs, reader: Preprocessor, methods: str) -> None:
        if not isinstance(reader, TextPreprocessor):
            return
        if isinstance(inputs, Tokens) and len(rows := inputs.truncated_rows()):
            texts = counted(
                len(rows), "training or validation " + ("pair" if inputs.is_joint else "text")
            )
            notice(
                f"Truncated {texts} of {len(inputs.sizes):,} for {methods} "
                f"({self._examples.where(rows)}). To read more, raise --max-tokens from "
                f"{reader.max_tokens}, or pool over several windows with "
                f"--windows {4 * reader.windows}."
            )


@torch.no_grad()
def _with_intermediates(backbone: Backbone, trial: Batch) -> Backbone:
    """Unless its blocks lay their states out in a way of their own, as XLNet's do."""
    count = len(backbone.blocks)
    twin = backbone.with_intermediates(sorted({count // 3 - 1, 2 * count // 3 - 1} - {-1}))
    with suppress(*INCOMPATIBLE):
        twin(trial)
        return twin
    return backbone


def _side_by_side(parts: list[Tensor]) -> DenseInputs:
    return DenseInputs((torch.cat(parts, dim=1) if parts[1:] else parts[0]).numpy())


def _unzipped(
    parts: Mapping[Modality, Encoded],
) -> tuple[dict[Modality, Preprocessor], dict[Modality, Inputs]]:
    preprocessors = {modality: part.preprocessor for modality, part in parts.items()}
    return preprocessors, {modality: part.inputs for modality, part in parts.items()}
