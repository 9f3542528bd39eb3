"""Collect what some blocks return during a forward pass, apart for each thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

_this_thread = threading.local()


def watch(block: nn.Module) -> None:
    block.register_forward_hook(_note)


@contextmanager
def collecting() -> Iterator[list[Tensor]]:
    """Yield a list, which the watched blocks add their states to."""
    outputs: list[Tensor] = []
    _this_thread.outputs = outputs
    try:
        yield outputs
    finally:
        del _this_thread.outputs


def _note(block: nn.Module, args: object, output: Any) -> None:
    if hasattr(_this_thread, "outputs"):
        _this_thread.outputs.append(output if isinstance(output, Tensor) else output[0])
