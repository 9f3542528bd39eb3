"""For prediction in bf16 on a CPU: weights that are cast and laid out once, not at each batch.

These are the oneDNN operators that torch.compile would pick, without the wait for compiling.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from topwork.finetune import team
from topwork.finetune.backbones.base import sharing_weights
from topwork.finetune.backbones.folding import fold_for_good
from topwork.finetune.backbones.hardware import Hardware
from topwork.finetune.backbones.tensors import to_device
from topwork.finetune.encoding.inputs import Batch

TYPICAL_TOKENS = 512
NO_ACTIVATION: tuple[object, ...] = ("none", [], "")


@torch.no_grad()
def prepacked[M: nn.Module](encoder: M, trial: Batch, hardware: Hardware) -> M:
    """A twin that gives what autocast would. On other hardware, the encoder itself."""
    if not hardware.is_native_cpu_bf16 or team.size() > 1:  # Such weights cannot be sent.
        return encoder
    twin = sharing_weights(encoder).eval()
    if not fold_for_good(twin, to_device(trial, hardware.device)):
        twin = sharing_weights(encoder).eval()
    for layer in twin.modules():
        # Only `forward` is replaced, since some architectures read a layer's weight themselves.
        if type(layer) is nn.Linear:
            layer.forward = _linear(layer)  # type: ignore[assignment]
        elif type(layer) is nn.Conv2d and _pads_with_zeros(layer):
            layer.forward = _convolution(layer)  # type: ignore[assignment]
    return twin


def _linear(layer: nn.Linear) -> Callable[[Tensor], Tensor]:
    operators = torch.ops.mkldnn
    weight = operators._reorder_linear_weight(layer.weight.bfloat16(), TYPICAL_TOKENS)
    rest = weight, _bias_of(layer), *NO_ACTIVATION
    return lambda states: operators._linear_pointwise(states.bfloat16(), *rest)


def _convolution(layer: nn.Conv2d) -> Callable[[Tensor], Tensor]:
    operators = torch.ops.mkldnn
    geometry = layer.padding, layer.stride, layer.dilation, layer.groups
    weight = operators._reorder_convolution_weight(layer.weight.bfloat16(), *geometry)
    rest = weight, _bias_of(layer), *geometry, *NO_ACTIVATION
    return lambda pixels: operators._convolution_pointwise(pixels.bfloat16(), *rest)


def _bias_of(layer: nn.Linear | nn.Conv2d) -> Tensor | None:
    return None if layer.bias is None else layer.bias.bfloat16()


def _pads_with_zeros(layer: nn.Conv2d) -> bool:
    return layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
