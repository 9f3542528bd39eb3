"""A pretrained network, seen as a stack of blocks and a pooling."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend

from topwork.finetune.backbones import hooks
from topwork.finetune.backbones.hardware import Hardware
from topwork.finetune.encoding.inputs import Batch, Inputs, Settings

ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Not cuDNN's: batches of text keep changing shape, and with it top took four times as long."""
INCOMPATIBLE = (RuntimeError, ValueError, TypeError, IndexError, AttributeError, AssertionError)
"""What an architecture raises when it is asked for something that it cannot do."""


class Backbone(nn.Module, ABC):
    """Maps a batch to embeddings, [rows, width]."""

    kind: ClassVar[str]
    model: Any
    is_pretrained = True
    intermediate_blocks: tuple[int, ...] = ()
    """The blocks whose outputs are pooled too. These features follow the embedding."""

    @classmethod
    @abstractmethod
    def load(cls, folder: Path, settings: Settings) -> Self:
        """Load a folder from the Hub, or one that `save` wrote."""

    @abstractmethod
    def save(self, folder: Path) -> Settings: ...

    @abstractmethod
    def arguments(self, batch: Batch) -> dict[str, Tensor]: ...

    @abstractmethod
    def states(self, **arguments: Tensor) -> Tensor:
        """The part that another runtime can take over."""

    def pooled(self, states: Tensor, batch: Batch) -> Tensor:
        return states

    def forward(self, batch: Batch) -> Tensor:
        return self.pooled(self.states(**self.arguments(batch)), batch)

    def with_intermediates(self, blocks: Sequence[int]) -> Self:
        """A twin with the same weights, which gives these blocks' features too."""
        twin = sharing_weights(self)
        twin.intermediate_blocks = tuple(blocks)
        for number in blocks:
            hooks.watch(twin.blocks[number])
        return twin

    @abstractmethod
    def learning_rate(self, blocks: int) -> float:
        """A safe rate for the top block when this many are trained, in batches of 64."""

    def layer_decay(self, blocks: int) -> float:
        """Each block's rate, as a share of that of the block above, when this many are trained."""
        return 1.0

    def rates(self) -> dict[Tensor, float]:
        """Each unfrozen weight's rate. One outside the blocks goes with the block before it."""
        downwards = list(enumerate(reversed(self.blocks)))
        depths = {weight: depth for depth, block in downwards for weight in block.parameters()}
        trained = len({depth for weight, depth in depths.items() if weight.requires_grad})
        highest, layer_decay = self.learning_rate(trained), self.layer_decay(trained)
        depth, rates = len(downwards), dict[Tensor, float]()
        for weight in self.parameters():
            depth = depths.get(weight, depth)
            if weight.requires_grad:
                rates[weight] = highest * layer_decay**depth
        return rates

    def untrained(self) -> Self:
        """The same architecture, with the random weights that its library would start from."""
        fresh = self._new_model().state_dict()
        twin = copy.deepcopy(self)
        twin.model.load_state_dict({name: fresh[name] for name in twin.model.state_dict()})
        twin.is_pretrained = False
        return twin

    @property
    def can_drop_blocks(self) -> bool:
        """Whether they are alike and in one stack, as a transformer's are."""
        shapes = {tuple(weight.shape for weight in block.parameters()) for block in self.blocks[1:]}
        return len(shapes) == 1 and self._stack is not None

    def keep_blocks(self, count: int) -> None:
        """The first so many."""
        assert self._stack is not None
        del self._stack[count:]
        self._record_depth(count)

    def _record_depth(self, count: int) -> None:
        config = self.model.config
        config.num_hidden_layers = count
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[:count]
        if hasattr(config, "stage_names"):  # DINOv2 names each block, for use in detectors.
            config.stage_names = config.stage_names[: count + 1]
            config.set_output_features_output_indices(None, None)

    @property
    def _stack(self) -> nn.ModuleList | nn.Sequential | None:
        stacks = (m for m in self.model.modules() if isinstance(m, nn.ModuleList | nn.Sequential))
        return next((stack for stack in stacks if list(stack) == self.blocks), None)

    def _new_model(self) -> Any:
        return type(self.model)(copy.deepcopy(self.model.config))

    def adapted(self, inputs: Inputs, hardware: Hardware) -> Inputs:
        """The inputs, set to make the fastest batches that this backbone reads correctly."""
        return inputs

    def adapted_to_predict(self, inputs: Inputs) -> Inputs:
        """The same for new rows, from what `adapted` found."""
        return inputs

    @contextmanager
    def prepared_to_train(self, inputs: Inputs, hardware: Hardware) -> Iterator[None]:
        """Changes that make training faster. They are undone afterwards."""
        is_cpu_bf16 = hardware.device.type == "cpu" and hardware.precision == "bf16"
        with unfused_attention(self.model) if is_cpu_bf16 else nullcontext():
            yield

    def without_frozen_work(self, batch: Batch) -> Batch:
        """The least of a batch that the top blocks need beside the frozen blocks' output."""
        return batch

    @property
    def blocks(self) -> list[nn.Module]:
        layers = [layer for layer in _stacked_layers(self.model) if _has_weights(layer)]
        # Where a stem or a stage is a plain sequence, its single layers are not blocks.
        return [layer for layer in layers if any(layer.children())] or layers or [self.model]

    def train(self, mode: bool = True) -> Self:
        # Dropout is slow and the inputs are noisy already. BatchNorm keeps its pretrained
        # statistics, so that the solved head stays valid and a batch may have one row.
        super().train(False)
        for module in () if self.is_pretrained else self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.training = mode
        return self


def agree(ours: Tensor, plain: Tensor) -> bool:
    """Whether a shortcut gave the plain pass's result, apart from fp32 rounding."""
    return ours.shape == plain.shape and bool((ours - plain).norm() <= 2e-4 * plain.norm())


def sharing_weights[M: nn.Module](module: M) -> M:
    tensors = chain(module.parameters(), module.buffers())
    return copy.deepcopy(module, {id(tensor): tensor for tensor in tensors})


@contextmanager
def unfused_attention(model: nn.Module) -> Iterator[None]:
    """On a CPU, the fused kernel's bf16 backward pass costs more than all the matrix products."""
    switches: list[tuple[object, str, object]] = [
        (module, "fused_attn", False) for module in model.modules() if hasattr(module, "fused_attn")
    ]  # timm has a switch in each block, and transformers one in its config.
    configs = (getattr(module, "config", None) for module in model.modules())
    if config := next((each for each in configs if hasattr(each, "_attn_implementation")), None):
        switches.append((config, "_attn_implementation", "eager"))
    originals = [(owner, name, getattr(owner, name)) for owner, name, _ in switches]
    for switch in switches:
        setattr(*switch)
    try:
        yield
    finally:
        for original in originals:
            setattr(*original)


def from_pretrained(kind: Any, folder: Path, **options: object) -> Any:
    """A transformers model with fp32 master weights, none of them missing, and no stored code."""
    from transformers import PreTrainedConfig

    with quiet_transformers():
        model, report = kind.from_pretrained(
            folder,
            dtype=torch.float32,
            trust_remote_code=False,
            attn_implementation=None,  # A config could otherwise name a kernel to download.
            output_loading_info=True,
            **options,
        )
    if missing := [key for key in report["missing_keys"] if "pooler" not in key]:
        raise ValueError(f"{len(missing)} of its weights are missing, such as {min(missing)}")
    plain = PreTrainedConfig()  # The labels of the old head are left behind with it.
    model.config.id2label, model.config.label2id = plain.id2label, plain.label2id
    return model.eval()


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide its progress bars, and its report of the old head's weights being left behind."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.set_tqdm_hook(_without_bar)
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(bars)


def _without_bar(factory: Any, args: Any, kwargs: Any) -> Any:
    return factory(*args, **{**kwargs, "disable": True})


def _stacked_layers(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of layers, in order."""
    stacks = (nn.ModuleList, nn.Sequential)
    for child in module.children():
        if isinstance(module, stacks) and not isinstance(child, stacks):
            yield child
        else:
            yield from _stacked_layers(child)


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None
