"""Run a backbone's frozen blocks once, and train its top blocks on what they gave."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from topwork.finetune.backbones.base import INCOMPATIBLE, Backbone, agree
from topwork.finetune.backbones.hardware import Hardware
from topwork.finetune.backbones.tensor_cache import TensorCache
from topwork.finetune.backbones.tensors import to_device
from topwork.finetune.data.examples import Rows
from topwork.finetune.encoding.inputs import Augmentation, Batch, Inputs


class Resumed(NamedTuple):
    batch: Batch
    hidden: Tensor
    """What the frozen blocks made of the batch."""


class TopBlocks(nn.Module):
    """A backbone whose frozen blocks pass their input through, with no code for any one model."""

    def __init__(self, backbone: Backbone, frozen: int, extra_outputs: int | None) -> None:
        super().__init__()
        self.backbone, self.extra_outputs = backbone, extra_outputs
        self.frozen_blocks, self.first_top = backbone.blocks[:frozen], [backbone.blocks[frozen]]

    def forward(self, resumed: Resumed) -> Tensor:
        hook = self.first_top[0].register_forward_pre_hook(
            lambda _, args: (resumed.hidden, *args[1:])
        )
        for block in self.frozen_blocks:
            block.forward = self._pass_through
        try:
            embeddings: Tensor = self.backbone(resumed.batch)
            return embeddings
        finally:
            hook.remove()
            for block in self.frozen_blocks:
                del block.forward

    def _pass_through(self, hidden: Tensor, *args: object, **kwargs: object) -> object:
        return hidden if self.extra_outputs is None else (hidden, *[None] * self.extra_outputs)


class _Recording(nn.Module):
    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        return self.backbone(batch), batch.source, vars(_this_thread).pop("hidden")


_this_thread = threading.local()


def _note_hidden(block: nn.Module, args: tuple[Tensor]) -> None:
    _this_thread.hidden = args[0]


@dataclass
class FrozenOutputs(Inputs):
    """Inputs together with the frozen blocks' output for each token or picture."""

    inputs: Inputs
    backbone: Backbone
    frozen: int
    extra_outputs: int | None
    """How many values a block returns after its states, or None if it returns no tuple."""
    cache: TensorCache

    def __post_init__(self) -> None:
        self.sizes, self.can_pad = self.inputs.sizes, self.inputs.can_pad

    @classmethod
    @torch.no_grad()
    def allocate(
        cls, backbone: Backbone, frozen: int, inputs: Inputs, hardware: Hardware
    ) -> Self | None:
        """An empty cache, or None if there is no room or this backbone cannot resume from one."""
        if not frozen:
            return None
        batch = to_device(inputs.batch(np.arange(2)), hardware.device)
        try:
            with _calls(backbone.blocks[frozen]) as calls:
                expected = backbone(batch)
            hidden, output = calls[0]
            extra_outputs = None if isinstance(output, Tensor) else len(output) - 1
            resumed = Resumed(backbone.without_frozen_work(batch), hidden)
            if not agree(TopBlocks(backbone, frozen, extra_outputs)(resumed), expected):
                return None
        except INCOMPATIBLE:
            return None
        if hidden.shape[: batch.source.ndim] != batch.source.shape:
            return None
        shape = inputs.slots, *hidden.shape[batch.source.ndim :]
        cache = TensorCache.allocate(shape, hardware)
        return None if cache is None else cls(inputs, backbone, frozen, extra_outputs, cache)

    @contextmanager
    def recording(self, backbone: Backbone) -> Iterator[nn.Module]:
        """This twin of the backbone, made to return the arguments of `keep` too."""
        with backbone.blocks[self.frozen].register_forward_pre_hook(_note_hidden):
            yield _Recording(backbone)

    def keep(self, source: Tensor, hidden: Tensor) -> None:
        self.cache[source] = hidden

    @property
    def is_padded(self) -> bool:
        return self.inputs.is_padded

    def batch(self, rows: Rows, augmentation: Augmentation | None = None) -> Resumed:
        batch = self.backbone.without_frozen_work(self.inputs.batch(rows, augmentation))
        return Resumed(batch, self.cache[batch.source])

    def encoder(self, backbone: Backbone) -> TopBlocks:
        """Make a copy of the backbone read these inputs."""
        return TopBlocks(backbone, self.frozen, self.extra_outputs)


@contextmanager
def _calls(block: nn.Module) -> Iterator[list[tuple[Tensor, Any]]]:
    """The states going into a block, and what it returns, for each call."""
    calls: list[tuple[Tensor, Any]] = []
    with block.register_forward_hook(lambda _, args, output: calls.append((args[0], output))):
        yield calls
