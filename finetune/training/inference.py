"""Run a network over rows, with no gradients."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from topwork.finetune import deadline
from topwork.finetune.backbones.base import Backbone
from topwork.finetune.backbones.frozen import TopBlocks
from topwork.finetune.encoding.inputs import Inputs, moved
from topwork.finetune.errors import Diverged
from topwork.finetune.events import tracked
from topwork.finetune.examples import Rows
from topwork.finetune.hardware import Hardware
from topwork.finetune.training import memory
from topwork.finetune.training.batching import longest_first

CPU_BATCH_TOKENS = 1_024
"""Small enough for a batch's activations to stay in the processor's cache."""
INT8_BATCH_TOKENS = 256
GPU_BATCH_TOKENS = 32_768
MOST_BATCH_ROWS = 1_024
MOST_LANES = 8
"""More would mostly wait for the interpreter's lock. ONNX Runtime hardly holds it."""


def batch_tokens(hardware: Hardware) -> int:
    if hardware.precision == "int8":
        return INT8_BATCH_TOKENS
    return GPU_BATCH_TOKENS if hardware.is_cuda else CPU_BATCH_TOKENS


def outputs_of(
    network: nn.Module,
    inputs: Inputs,
    rows: Rows,
    hardware: Hardware,
    stage: str | None = None,
) -> Tensor:
    """The outputs in the order of `rows`, in fp32 on the CPU."""
    if network.training:
        network.eval()
    most_rows = MOST_BATCH_ROWS if inputs.can_pad else 1
    batches = longest_first(inputs.sizes[rows], batch_tokens(hardware), most_rows)

    def run(places: Rows) -> Tensor:
        with torch.no_grad(), hardware.autocast():
            return _forward(network, inputs, rows[places], hardware)

    outputs = None
    with _mapping(_lanes(network, hardware, len(batches))) as mapped:
        results = mapped(run, batches)
        for places in tracked(stage, batches) if stage else batches:
            deadline.check()
            some = next(results)
            if outputs is None:
                outputs = torch.empty(len(rows), some.shape[1])
            outputs[places] = some
    if outputs is None or not outputs.isfinite().all():
        raise Diverged(f"its outputs are not finite numbers in {hardware.precision}")
    return outputs


def _lanes(network: nn.Module, hardware: Hardware, batches: int) -> int:
    """How many batches run at once. Cores that have their own need not wait for each other."""
    most = min(batches, torch.get_num_threads())
    if most == 1 or hardware.precision == "int8":
        return most
    kinds = {type(module) for module in network.modules()}
    has_backbone = any(issubclass(kind, Backbone) for kind in kinds)
    # TopBlocks rewires its backbone during each call.
    can_share = hardware.device.type == "cpu" and has_backbone and TopBlocks not in kinds
    return min(most, MOST_LANES) if can_share else 1


@contextmanager
def _mapping(lanes: int) -> Iterator[Callable[..., Iterator[Tensor]]]:
    if lanes <= 1:
        yield map
        return
    cores = torch.get_num_threads()
    pool = ThreadPoolExecutor(lanes, initializer=torch.set_num_threads, initargs=(cores // lanes,))
    try:
        yield pool.map
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)  # The workers have also set what new threads start with.


def _forward(network: nn.Module, inputs: Inputs, rows: Rows, hardware: Hardware) -> Tensor:
    """A batch that does not fit in memory is run in halves."""
    try:
        outputs: Tensor = network(moved(inputs.batch(rows), hardware.device))
        return outputs.float().cpu()
    except (RuntimeError, MemoryError) as error:
        if not memory.ran_out(error) or len(rows) == 1:
            raise
    return torch.cat(
        [_forward(network, inputs, half, hardware) for half in np.array_split(rows, 2)]
    )
