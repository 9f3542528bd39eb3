"""Run a network over rows, with no gradients."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from topwork.finetune import team
from topwork.finetune.backbones.base import Backbone
from topwork.finetune.backbones.frozen import TopBlocks
from topwork.finetune.backbones.hardware import Hardware, is_out_of_memory
from topwork.finetune.backbones.tensors import to_device
from topwork.finetune.core.budget import UNLIMITED, Budget
from topwork.finetune.core.errors import Diverged
from topwork.finetune.core.events import tracked
from topwork.finetune.data.examples import Rows
from topwork.finetune.encoding.inputs import Batch, Inputs

CPU_BATCH_TOKENS = 1_024
"""Small enough for a batch's activations to stay in the processor's cache."""
INT8_BATCH_TOKENS = 256
GPU_BATCH_TOKENS = 32_768
MAX_BATCH_ROWS, MAX_ROWS_BETWEEN_CHECKS = 1_024, 128
MAX_LANES = 8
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
    keep: Callable[..., None] | None = None,
    budget: Budget = UNLIMITED,
) -> Tensor:
    """The outputs in the order of `rows`, in fp32 on the CPU.

    Of a network that returns a tuple they are the first part, and `keep` is given the others.
    """
    if network.training:
        network.eval()
    max_rows = MAX_BATCH_ROWS if inputs.can_pad else 1
    if budget.is_limited and not _has(network, Backbone):  # One k-NN batch could outlast the limit.
        max_rows = min(max_rows, MAX_ROWS_BETWEEN_CHECKS)
    batches = longest_first(inputs.sizes[rows], batch_tokens(hardware), max_rows)
    outputs = None
    with shared_out(network, hardware) if batches[1:] else nullcontext():
        processes = team.size_for(network)
        team.update(network)
        rounds = cut([rows[places] for places in batches], processes)
        with _mapping(_lanes(network, hardware, len(rounds)) if processes == 1 else 1) as mapped:
            run = partial(_forward, network, inputs, hardware, keep)
            results = chain.from_iterable(mapped(run, rounds))
            for places in tracked(stage, batches) if stage else batches:
                budget.check()
                some = next(results)
                if outputs is None:
                    outputs = torch.empty(len(rows), some.shape[1])
                outputs[places] = some
    if outputs is None or not outputs.isfinite().all():
        raise Diverged(f"its outputs are not finite numbers in {hardware.precision}")
    return outputs


def longest_first(sizes: np.ndarray, max_tokens: int, max_rows: int) -> list[Rows]:
    """Batches of rows of like size. Each is within `max_tokens` once padded, or has one row."""
    order = np.argsort(-sizes, kind="stable")
    batches, start = [], 0
    while start < len(order):
        count = min(max_rows, max(1, max_tokens // sizes[order[start]]))
        batches.append(order[start : start + count])
        start += count
    return batches


def cut[Runs: (Rows, list[Rows])](items: Runs, size: int) -> list[Runs]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def shared_out(network: nn.Module, hardware: Hardware) -> AbstractContextManager[None]:
    """With any other processes of the job, if it has a backbone and so is worth the traffic."""
    is_worth_it = team.size() > 1 and _has(network, Backbone)
    return team.sharing(network, hardware) if is_worth_it else nullcontext()


def _has(network: nn.Module, kind: type) -> bool:
    return any(isinstance(module, kind) for module in network.modules())


def _lanes(network: nn.Module, hardware: Hardware, batches: int) -> int:
    """How many batches run at once. Cores that have their own need not wait for each other."""
    most = min(batches, torch.get_num_threads())
    if most == 1 or hardware.precision == "int8":
        return most
    # TopBlocks rewires its backbone during each call.
    can_share = _has(network, Backbone) and not _has(network, TopBlocks)
    return min(most, MAX_LANES) if can_share and hardware.device.type == "cpu" else 1


@contextmanager
def _mapping(lanes: int) -> Iterator[Callable[..., Iterator[list[Tensor]]]]:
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


def _forward(
    network: nn.Module,
    inputs: Inputs,
    hardware: Hardware,
    keep: Callable[..., None] | None,
    batches: list[Rows],
) -> list[Tensor]:
    """One batch for each process. One that does not fit in memory is run here, in halves."""
    try:
        works = [partial(_pass, inputs.batch(rows), hardware) for rows in batches]
        results = team.run(network, works)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error) or sum(map(len, batches)) == 1:
            raise
    else:
        for _, *others in results:
            if keep:
                keep(*others)
        return [outputs for outputs, *_ in results]
    again = partial(_forward, network, inputs, hardware, keep)
    return [
        torch.cat([again([half])[0] for half in np.array_split(rows, 2) if len(half)])
        for rows in batches
    ]


@torch.no_grad()
def _pass(batch: Batch, hardware: Hardware, network: nn.Module) -> tuple[Tensor, ...]:
    with hardware.autocast():
        result = network(to_device(batch, hardware.device))
    outputs, *others = result if isinstance(result, tuple) else [result]
    return outputs.float().cpu(), *others
