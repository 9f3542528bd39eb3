"""Run a network over rows, with no gradients."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from topwork.finetune import deadline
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
    *,
    side_by_side: bool = False,
) -> Tensor:
    """The outputs in the order of `rows`, in fp32 on the CPU.

    `side_by_side` lets each core take batches of its own, which a network with hooks cannot.
    """
    if network.training:
        network.eval()
    most_rows = MOST_BATCH_ROWS if inputs.can_pad else 1
    batches = longest_first(inputs.sizes[rows], batch_tokens(hardware), most_rows)

    def run(places: Rows) -> Tensor:
        with torch.no_grad(), hardware.autocast():
            return _forward(network, inputs, rows[places], hardware)

    outputs = None
    with _mapping(side_by_side and hardware.precision == "int8" and len(batches) > 1) as mapped:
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


@contextmanager
def _mapping(side_by_side: bool) -> Iterator[Callable[..., Iterator[Tensor]]]:
    if not side_by_side:
        yield map
        return
    cores = torch.get_num_threads()
    pool = ThreadPoolExecutor(cores, initializer=torch.set_num_threads, initargs=(1,))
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
