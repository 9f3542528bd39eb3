"""Text backbones: transformers encoders, and decoders such as GPT-2."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tokenizers import normalizers
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from topwork.finetune.backbones import hooks, sentence_modules
from topwork.finetune.backbones.base import (
    ATTENTION_KERNELS,
    INCOMPATIBLE,
    Backbone,
    agree,
    from_pretrained,
    quiet_transformers,
)
from topwork.finetune.backbones.hardware import Hardware
from topwork.finetune.backbones.pooling import Dense, Pooling, Projection
from topwork.finetune.backbones.sparse_rows import only_rows
from topwork.finetune.backbones.tensors import to_device
from topwork.finetune.core import hub
from topwork.finetune.core.errors import InputError, first_line
from topwork.finetune.encoding.inputs import Inputs, Settings
from topwork.finetune.encoding.packing import PackedBatch, Tokens
from topwork.finetune.encoding.tokenizers import BackboneTokenizer
from topwork.finetune.encoding.tokens import TextPreprocessor

DEFAULT_MAX_TOKENS = 256
PROJECTION = "projection.safetensors"
MASKED = -3e4
"""Finite even in fp16, so that no attention kernel has to subtract infinities."""
ACROSS_A_PAIR = -3.0
"""Added to attention from one side of a pair to the other. At full strength it blurs the sides in
a backbone that was trained on single texts, and fine-tuning does not win that back."""
RATE_TIMES_SIZE = 0.5
"""The best rate falls with width and with depth: 2e-4 for MiniLM-L6, 5e-5 for BERT-base."""


class Packing(NamedTuple):
    """What a model must be told to read several texts on one line."""

    first_position: int
    is_causal: bool
    longest: int
    """The line that this was seen to hold for."""


class TextBackbone(Backbone):
    kind: ClassVar[str] = "text"

    def __init__(
        self, model: Any, pooling: Pooling, projection: Projection, packing: Packing | None = None
    ) -> None:
        super().__init__()
        self.model, self.projection = model, projection
        self.pooling, self.packing = pooling, packing

    @classmethod
    def load(cls, folder: Path, settings: Settings) -> Self:
        pooling = Pooling(tuple(settings["pooling"].split("+")), settings.get("prompt_tokens", 0))
        if projection := Projection(Dense(*each) for each in settings.get("projection", ())):
            projection.load_state_dict(load_file(folder / PROJECTION))
        packing = Packing(*settings["packing"]) if settings.get("packing") else None
        return cls(load_encoder(folder), pooling, projection, packing)

    def save(self, folder: Path) -> Settings:
        with quiet_transformers():
            self.model.save_pretrained(folder)
        if self.projection:
            save_file(self.projection.state_dict(), folder / PROJECTION)
        return {
            "pooling": "+".join(self.pooling.modes),
            "prompt_tokens": self.pooling.prompt_tokens,
            "projection": [layer.settings for layer in self.projection.layers],
            "packing": self.packing,
        }

    def untrained(self) -> Self:
        twin = super().untrained()
        for layer in twin.projection.layers:
            layer.linear.reset_parameters()
        return twin

    def learning_rate(self, blocks: int) -> float:
        return float(RATE_TIMES_SIZE / (self.model.config.hidden_size * blocks))

    def arguments(self, batch: PackedBatch) -> dict[str, Tensor]:
        if (batch.is_packed or batch.is_joint) and self.packing:
            return {
                "input_ids": batch.ids,
                "attention_mask": _own_text_only(batch, causal=self.packing.is_causal),
                "position_ids": batch.position + self.packing.first_position,
            }
        return {"input_ids": batch.ids, "attention_mask": (batch.text < len(batch.lengths)).long()}

    def states(self, **arguments: Tensor) -> Tensor:
        # Always given, since BERT's default is a buffer that a packed line can be longer than.
        if getattr(self.model.config, "type_vocab_size", 0):
            arguments["token_type_ids"] = torch.zeros_like(arguments["input_ids"])
        # The switch is the whole process's, and on a CPU several threads come here at once.
        kernels = (
            sdpa_kernel(ATTENTION_KERNELS) if arguments["input_ids"].is_cuda else nullcontext()
        )
        with kernels, hooks.collecting() as intermediate:
            states: Tensor = self.model(**arguments).last_hidden_state
        return (
            torch.cat([states, *intermediate], 2) if self.intermediate_blocks else states
        ).float()

    def pooled(self, states: Tensor, batch: PackedBatch) -> Tensor:
        parts = self.pooled_by(lambda pooling, some: pooling.of_lines(some, batch), states)
        return torch.cat([_compared(p[::2], p[1::2]) if batch.sides == 2 else p for p in parts], 1)

    def pooled_by(self, pool: Callable[[Pooling, Tensor], Tensor], states: Tensor) -> list[Tensor]:
        """The embedding, and then the mean of each intermediate block's tokens."""
        last, *others = states.chunk(1 + len(self.intermediate_blocks), dim=2)
        mean = self.pooling._replace(modes=("mean",))
        return [self.projection(pool(self.pooling, last)), *(pool(mean, each) for each in others)]

    @torch.no_grad()
    def adapted(self, inputs: Inputs, hardware: Hardware) -> Inputs:
        """Pack texts only if that gives what padding gives. Some models go silently wrong."""
        assert isinstance(inputs, Tokens)
        # The longest text shows a sliding window; its thirds share a line.
        longest = inputs.longest_text()
        third = max(1, len(longest) // 3)
        trial = Tokens.of([longest, longest[:third], longest[-third:]])
        source = np.arange(trial.slots - 1)
        padded, packed = (trial.lay_out(source, trial.sizes, pack=pack) for pack in (False, True))
        expected = self(to_device(padded, hardware.device))
        after_padding = (getattr(self.model.config, "pad_token_id", None) or 0) + 1
        for first_position, is_causal in (0, False), (after_padding, False), (0, True):
            self.packing = Packing(first_position, is_causal, len(longest))
            if self._has_positions_for(len(longest)) and self._gives(expected, packed, hardware):
                return replace(inputs, can_pack=True)
        self.packing = None
        return inputs

    def adapted_to_predict(self, inputs: Inputs) -> Inputs:
        assert isinstance(inputs, Tokens)
        return replace(inputs, packs_up_to=self.packing.longest) if self.packing else inputs

    def _has_positions_for(self, length: int) -> bool:
        """An index past a table's end cannot be caught on a GPU, so it must not be tried."""
        limit = _positions(self.model) or np.inf
        return self.packing is not None and self.packing.first_position + length <= limit

    def _gives(self, expected: Tensor, lines: PackedBatch, hardware: Hardware) -> bool:
        try:
            return agree(self(to_device(lines, hardware.device)), expected)
        except INCOMPATIBLE:
            return False

    @contextmanager
    def prepared_to_train(self, inputs: Inputs, hardware: Hardware) -> Iterator[None]:
        assert isinstance(inputs, Tokens)
        with super().prepared_to_train(inputs, hardware), only_rows(self.model, inputs.ids):
            yield


def load_encoder(folder: Path) -> Any:
    from transformers import MODEL_FOR_TEXT_ENCODING_MAPPING, MODEL_MAPPING, AutoConfig

    with quiet_transformers():
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    has_encoder = type(config) in MODEL_FOR_TEXT_ENCODING_MAPPING
    kind = (MODEL_FOR_TEXT_ENCODING_MAPPING if has_encoder else MODEL_MAPPING)[type(config)]
    has_pooler = "add_pooling_layer" in inspect.signature(kind.__init__).parameters
    model = from_pretrained(kind, folder, **({"add_pooling_layer": False} if has_pooler else {}))
    model.config.use_cache = False
    return model


def load_pretrained(
    folder: Path, name: str, tokenizer: BackboneTokenizer, max_tokens: int | None, windows: int = 1
) -> tuple[TextBackbone, TextPreprocessor]:
    prompt, modes, pools_prompt, projection = sentence_modules.read(folder, name)
    left_out = 0
    if prompt and not pools_prompt:
        if windows > 1:  # Only the first window holds the prompt.
            raise InputError(f'"{name}" does not pool its prompt. Leave out --windows.')
        left_out = len(tokenizer.markers()[0]) + len(tokenizer.encode([prompt])[0])
    backbone = TextBackbone(load_encoder(folder), Pooling(modes, left_out), projection)
    limit = _token_limit(backbone.model)
    if max_tokens and limit and max_tokens > limit:
        raise InputError(f'"{name}" reads at most {limit} tokens. Lower --max-tokens.')
    max_tokens = max_tokens or min(DEFAULT_MAX_TOKENS, limit or DEFAULT_MAX_TOKENS)
    return backbone, TextPreprocessor(
        tokenizer, max_tokens, prompt, _ignores_padding(backbone), windows
    )


@torch.no_grad()
def _ignores_padding(backbone: TextBackbone) -> bool:
    """Models that mix tokens by convolution or Fourier transform see it in spite of the mask."""
    trial = Tokens.of([range(5, 8), range(5, 13)])
    batches = (
        backbone.arguments(to_device(trial.batch(np.arange(count)), torch.device("cpu")))
        for count in (1, 2)
    )
    alone, padded = (backbone.states(**arguments)[0, :3] for arguments in batches)
    return agree(padded, alone)


def _compared(first: Tensor, second: Tensor) -> Tensor:
    """The two sides of each pair, and where they differ and agree."""
    first, second = (nn.functional.normalize(side, dim=1) for side in (first, second))
    # Repeated, the cosine counts as much as each other part, in a penalty and in a distance.
    cosine = (first * second).sum(1, keepdim=True).expand_as(first)
    return torch.cat([first, second, (first - second).abs(), first * second, cosine], dim=1)


def _own_text_only(lines: PackedBatch, *, causal: bool) -> Tensor:
    """An additive mask, [lines, 1, length, length], that keeps attention inside each text."""
    allowed, is_own_side = (
        each[:, None, :, None] == each[:, None, None, :] for each in (lines.text, lines.pool)
    )
    bias = torch.where(is_own_side, 0.0, ACROSS_A_PAIR)
    return torch.where(allowed.tril() if causal else allowed, bias, MASKED)


def _positions(model: Any) -> int:
    """Zero if there is no limit, which XLNet states as -1."""
    return max(0, getattr(model.config, "max_position_embeddings", None) or 0)


def _token_limit(model: Any) -> int | None:
    positions = _positions(model)
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    # RoBERTa and its kin count positions from just after the padding token's id.
    padding = getattr(table, "padding_idx", None)
    return positions - (0 if padding is None else padding + 1) if positions else None


def load_tokenizer(folder: Path, name: str) -> BackboneTokenizer:
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        tokenizer = loaded.backend_tokenizer
    except (OSError, ValueError, KeyError, TypeError, AttributeError, ImportError) as error:
        raise InputError(
            f'The backbone "{name}" has no fast tokenizer ({first_line(error)}). '
            "Give --backbone a text model."
        ) from error
    # Without vocabulary files, transformers makes a tokenizer that knows no words.
    if tokenizer.get_vocab_size() <= len(loaded.all_special_tokens):
        raise InputError(f'The backbone "{name}" has no vocabulary. Add its tokenizer files.')
    stated = map(hub.read_settings, folder.glob("sentence_*_config.json"))
    if any(each.get("do_lower_case") for each in stated):  # As sentence-transformers does.
        steps = [normalizers.Lowercase(), tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([s for s in steps if s is not None])
    return BackboneTokenizer(tokenizer)
