"""CUDA graphs. Launching a small model's kernels takes longer than running them."""

import warnings
from collections.abc import Callable

import torch

from topwork.finetune.encoding.inputs import Batch, map_tensors, tensors_in

MOST_GRAPHS = 24


class Replayed:
    """Record a step once for each shape of batch that recurs, and replay it from then on."""

    def __init__(self, step: Callable[[Batch], None]) -> None:
        self._step = step
        self._stream = torch.cuda.Stream()  # The default stream cannot be recorded.
        self._memory = torch.cuda.graph_pool_handle()
        self._graphs: dict[object, tuple[torch.cuda.CUDAGraph, Batch]] = {}
        self._seen: set[object] = set()
        self._can_record: bool | None = None

    def __call__(self, batch: Batch) -> None:
        shape = tuple(tensor.shape for tensor in tensors_in(batch))
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            if shape in self._seen and shape not in self._graphs and self._has_room():
                self._graphs[shape] = self._record(batch)
            if shape in self._graphs:
                graph, held = self._graphs[shape]
                for old, new in zip(tensors_in(held), tensors_in(batch), strict=True):
                    old.copy_(new)
                graph.replay()
            elif self._seen and self._can_record is None:
                # The first step sets things up. The second shows what every later one does.
                self._can_record = self._runs_without_waiting(batch)
            else:
                self._step(batch)
        torch.cuda.current_stream().wait_stream(self._stream)
        self._seen.add(shape)

    def _has_room(self) -> bool:
        return bool(self._can_record) and len(self._graphs) < MOST_GRAPHS

    def _record(self, batch: Batch) -> tuple[torch.cuda.CUDAGraph, Batch]:
        graph, held = torch.cuda.CUDAGraph(), map_tensors(torch.clone, batch)
        graph.capture_begin(self._memory, capture_error_mode="thread_local")
        try:
            self._step(held)
        finally:
            graph.capture_end()
        return graph, held

    def _runs_without_waiting(self, batch: Batch) -> bool:
        """A step in which the host waits for the device cannot be recorded."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                self._step(batch)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        return not any("called a synchronizing" in str(each.message) for each in caught)
