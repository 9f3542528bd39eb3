"""Fold each BatchNorm into the convolution before it, for good or while both go on learning.

With frozen statistics, BatchNorm only scales and shifts each channel. Doing that to the small
kernel, and not to the large output, gives the same gradients for less work.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from topwork.finetune.backbones.base import agree
from topwork.finetune.encoding.inputs import Batch


@contextmanager
def folded_batch_norms(network: nn.Module, trial: Batch) -> Iterator[None]:
    """Nothing is folded if that changes the output, as when a shortcut goes round a BatchNorm."""
    pairs, expected = _pairs(network, trial)
    with ExitStack() as folds:
        for convolution, norm in pairs:
            if not convolution.weight.requires_grad:
                continue
            convolution.forward = partial(_convolve, convolution, norm)  # type: ignore[method-assign]
            _bypass(norm)
            for module in convolution, norm:
                folds.callback(vars(module).pop, "forward", None)
        with torch.no_grad():
            if not agree(network(trial), expected):
                folds.close()
        yield


@torch.no_grad()
def fold_for_good(network: nn.Module, trial: Batch) -> bool:
    """Return whether the network still gives what it gave."""
    if not any(isinstance(module, nn.BatchNorm2d) for module in network.modules()):
        return True
    pairs, expected = _pairs(network, trial)
    for convolution, norm in pairs:
        convolution.weight, convolution.bias = map(nn.Parameter, _folded(convolution, norm))
        _bypass(norm)
    return agree(network(trial), expected)


@torch.no_grad()
def _pairs(
    network: nn.Module, trial: Batch
) -> tuple[list[tuple[nn.Conv2d, nn.BatchNorm2d]], Tensor]:
    """The convolutions that feed a BatchNorm directly, and the network's output."""
    makers: dict[Tensor, nn.Conv2d] = {}
    pairs = []

    def watch(module: nn.Module, args: tuple[Tensor], output: Tensor) -> None:
        if type(module) is nn.Conv2d:
            makers[output] = module
        elif isinstance(module, nn.BatchNorm2d) and module.affine and args[0] in makers:
            pairs.append((makers[args[0]], module))

    with ExitStack() as hooks:
        for module in network.modules():
            hooks.enter_context(module.register_forward_hook(watch))
        return pairs, network(trial)


def _bypass(norm: nn.BatchNorm2d) -> None:
    """timm's BatchNorm layers may hold the activation that follows them."""
    norm.forward = getattr(norm, "act", nn.Identity()).forward  # type: ignore[method-assign]


def _convolve(convolution: nn.Conv2d, norm: nn.BatchNorm2d, pixels: Tensor) -> Tensor:
    return convolution._conv_forward(pixels, *_folded(convolution, norm))


def _folded(convolution: nn.Conv2d, norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """The weight and the bias."""
    mean, variance = norm.get_buffer("running_mean"), norm.get_buffer("running_var")
    scale = norm.weight * (variance + norm.eps).rsqrt()
    offset = -mean if convolution.bias is None else convolution.bias - mean
    return convolution.weight * scale[:, None, None, None], offset * scale + norm.bias
