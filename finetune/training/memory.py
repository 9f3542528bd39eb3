"""What to do when memory runs out."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.attention import sdpa_kernel
from torch.utils.checkpoint import checkpoint

from topwork.finetune.backbones.base import ATTENTION_KERNELS, Backbone


def release() -> None:
    """Call it after the `except` block, whose traceback holds on to the tensors."""
    gc.collect()
    torch.cuda.empty_cache()


def trained_blocks(network: nn.Module) -> list[nn.Module]:
    backbones = (module for module in network.modules() if isinstance(module, Backbone))
    blocks = (block for backbone in backbones for block in backbone.blocks)
    return [block for block in blocks if any(w.requires_grad for w in block.parameters())]


@contextmanager
def checkpointing(network: nn.Module) -> Iterator[None]:
    """Keep only each block's input, and run the block again for the backward pass."""
    with ExitStack() as undo:
        for block in trained_blocks(network):
            block.forward = partial(checkpoint, _run, block.forward, use_reentrant=False)
            undo.callback(delattr, block, "forward")
        yield


def _run(forward: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    with sdpa_kernel(ATTENTION_KERNELS):  # Both runs must use the same kernel.
        return forward(*args, **kwargs)
