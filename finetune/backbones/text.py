"""Text backbones: transformers encoders, and decoders such as GPT-2."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from topwork.finetune import hub
from topwork.finetune.backbones.base import (
    ATTENTION_KERNELS,
    INCOMPATIBLE,
    Backbone,
    agree,
    from_pretrained,
    quiet_transformers,
)
from topwork.finetune.encoding.inputs import Inputs, Settings, moved
from topwork.finetune.encoding.lines import Lines, Tokens
from topwork.finetune.encoding.tokenizers import BackboneTokenizer
from topwork.finetune.encoding.tokens import TextPreprocessor
from topwork.finetune.errors import InputError
from topwork.finetune.hardware import Hardware

DEFAULT_MAX_TOKENS = 256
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

    def __init__(self, model: Any, pooling: str, packing: Sequence[int] | None = None) -> None:
        super().__init__()
        self.model, self.pooling = model, pooling
        self.packing = Packing(packing[0], bool(packing[1]), packing[2]) if packing else None

    @classmethod
    def load(cls, folder: Path, settings: Settings) -> Self:
        from transformers import MODEL_FOR_TEXT_ENCODING_MAPPING, MODEL_MAPPING, AutoConfig

        with quiet_transformers():
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        has_encoder = type(config) in MODEL_FOR_TEXT_ENCODING_MAPPING
        kind = (MODEL_FOR_TEXT_ENCODING_MAPPING if has_encoder else MODEL_MAPPING)[type(config)]
        has_pooler = "add_pooling_layer" in inspect.signature(kind.__init__).parameters
        model = from_pretrained(
            kind, folder, **({"add_pooling_layer": False} if has_pooler else {})
        )
        model.config.use_cache = False
        return cls(model, **settings)

    def save(self, folder: Path) -> Settings:
        with quiet_transformers():
            self.model.save_pretrained(folder)
        return {"pooling": self.pooling, "packing": self.packing}

    def learning_rate(self, blocks: int) -> float:
        return float(RATE_TIMES_SIZE / (self.model.config.hidden_size * blocks))

    def arguments(self, batch: Lines) -> dict[str, Tensor]:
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
        with sdpa_kernel(ATTENTION_KERNELS) if arguments["input_ids"].is_cuda else nullcontext():
            states: Tensor = self.model(**arguments).last_hidden_state
        return states.float()

    def pooled(self, states: Tensor, batch: Lines) -> Tensor:
        pooled = self._pooled(states, batch)
        return pooled if batch.sides == 1 else _compared(pooled[::2], pooled[1::2])

    def _pooled(self, states: Tensor, lines: Lines) -> Tensor:
        """One vector for each side of each row, over all its windows."""
        ends = {"cls": (lines.position == 0).long(), "lasttoken": lines.is_last}
        picked = ends.get(self.pooling, torch.ones_like(lines.ids))
        count, pool, picked = lines.rows * lines.sides, lines.pool.flatten(), picked.flatten()
        # The last place takes the padding.
        weights = picked / picked.new_zeros(count + 1).index_add(0, pool, picked).clamp(min=1)[pool]
        pooled = states.new_zeros(count + 1, states.shape[-1])
        return pooled.index_add(0, pool, states.flatten(0, 1) * weights[:, None])[:count]

    @torch.no_grad()
    def adapted(self, inputs: Inputs, hardware: Hardware) -> Inputs:
        """Pack texts only if that gives what padding gives. Some models go silently wrong."""
        assert isinstance(inputs, Tokens)
        # The longest text shows a sliding window; the pieces of it share a line.
        longest = inputs.longest_text()
        third = max(1, len(longest) // 3)
        trial = Tokens.of([longest, longest[:third], longest[-third:]])
        source = np.arange(trial.slots - 1)
        padded, packed = (trial.lay_out(source, trial.sizes, pack=pack) for pack in (False, True))
        expected = self(moved(padded, hardware.device))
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

    def _gives(self, expected: Tensor, lines: Lines, hardware: Hardware) -> bool:
        try:
            return agree(self(moved(lines, hardware.device)), expected)
        except INCOMPATIBLE:
            return False

    @contextmanager
    def prepared_to_train(self, inputs: Inputs, hardware: Hardware) -> Iterator[None]:
        assert isinstance(inputs, Tokens)
        table = self.model.get_input_embeddings()
        with (
            super().prepared_to_train(inputs, hardware),
            _only_rows(table, np.unique(inputs.ids))
            if table.weight.requires_grad
            else nullcontext(),
        ):
            yield


def load_pretrained(
    folder: Path, name: str, tokenizer: BackboneTokenizer, max_tokens: int | None, windows: int = 1
) -> tuple[TextBackbone, TextPreprocessor]:
    backbone = TextBackbone.load(folder, {"pooling": _stated_pooling(folder)})
    limit = _token_limit(backbone.model)
    if max_tokens and limit and max_tokens > limit:
        raise InputError(f'"{name}" reads at most {limit} tokens. Lower --max-tokens.')
    max_tokens = max_tokens or min(DEFAULT_MAX_TOKENS, limit or DEFAULT_MAX_TOKENS)
    # E5 was trained with this before every text that is not a passage to retrieve.
    prefix = "query: " if "e5-" in name.lower().rpartition("/")[2] else ""
    return backbone, TextPreprocessor(
        tokenizer, max_tokens, prefix, _ignores_padding(backbone), windows
    )


def pooled_by_mask(states: Tensor, mask: Tensor, pooling: str) -> Tensor:
    """For the plain layout that other libraries use: one text to a line, padded on the right."""
    if pooling == "cls":
        return states[:, 0]
    picked = mask - nn.functional.pad(mask[:, 1:], (0, 1)) if pooling == "lasttoken" else mask
    weights = picked.to(states.dtype)[:, :, None]
    return (states * weights).sum(1) / weights.sum(1).clamp(min=1)


@contextmanager
def _only_rows(table: nn.Embedding, ids: np.ndarray) -> Iterator[None]:
    """Shrink the embedding table to the tokens that occur, so that AdamW updates no others."""
    whole, padding = table.weight, table.padding_idx
    used = torch.from_numpy(ids).long().to(whole.device)
    new_id = used.new_zeros(len(whole)).index_put_((used,), torch.arange(len(used)).to(used))
    table.weight, table.padding_idx = nn.Parameter(whole.detach()[used]), None
    table.register_buffer("new_id", new_id, persistent=False)  # So that it moves with the table.
    hook = table.register_forward_pre_hook(lambda own, args: (own.get_buffer("new_id")[args[0]],))
    try:
        yield
    finally:
        hook.remove()
        del table.new_id
        whole.detach()[used] = table.weight.detach()
        table.weight, table.padding_idx = whole, padding


@torch.no_grad()
def _ignores_padding(backbone: TextBackbone) -> bool:
    """Models that mix tokens by convolution or Fourier transform see it in spite of the mask."""
    trial = Tokens.of([range(5, 8), range(5, 13)])
    alone, padded = (backbone(trial.batch(np.arange(count)))[0] for count in (1, 2))
    return agree(padded, alone)


def _compared(first: Tensor, second: Tensor) -> Tensor:
    """The two sides of each pair, and where they differ and agree."""
    first, second = (nn.functional.normalize(side, dim=1) for side in (first, second))
    # Repeated, the cosine counts as much as each other part, in a penalty and in a distance.
    cosine = (first * second).sum(1, keepdim=True).expand_as(first)
    return torch.cat([first, second, (first - second).abs(), first * second, cosine], dim=1)


def _own_text_only(lines: Lines, *, causal: bool) -> Tensor:
    """An additive mask, [lines, 1, length, length], that keeps attention inside each text."""
    allowed, is_own_side = (
        each[:, None, :, None] == each[:, None, None, :] for each in (lines.text, lines.pool)
    )
    bias = torch.where(is_own_side, 0.0, ACROSS_A_PAIR)
    return torch.where(allowed.tril() if causal else allowed, bias, MASKED)


def _stated_pooling(folder: Path) -> str:
    """What a sentence-transformers model was trained with, in either of its two formats."""
    stated = hub.read_settings(folder / "1_Pooling" / "config.json")
    for flag, pooling in ("pooling_mode_cls_token", "cls"), ("pooling_mode_lasttoken", "lasttoken"):
        if stated.get(flag) or stated.get("pooling_mode") in (pooling, [pooling]):
            return pooling
    return "mean"


def _positions(model: Any) -> int:
    """Zero if there is no limit, which XLNet states as -1."""
    return max(0, getattr(model.config, "max_position_embeddings", None) or 0)


def _token_limit(model: Any) -> int | None:
    positions = _positions(model)
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    # RoBERTa and its kin count positions from just after the padding token's id.
    padding = getattr(table, "padding_idx", None)
    return positions - (0 if padding is None else padding + 1) if positions else None
