"""Room for a large cache: on the GPU, in memory, or in a temporary file."""

import math
import shutil
import tempfile
import weakref
from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from torch import Tensor

from topwork.finetune.hardware import Hardware

MOST_BYTES_IN_MEMORY = 2**27


class Store:
    """A tensor that is read and written a few rows at a time."""

    def __init__(self, opened: Callable[[], Tensor]) -> None:
        self._opened = opened

    @classmethod
    def allocate(
        cls, shape: tuple[int, ...], dtype: torch.dtype, hardware: Hardware
    ) -> Self | None:
        """Zeros in the nearest place with room, or None if there is no such place."""
        size = math.prod(shape) * dtype.itemsize
        fits_gpu = hardware.is_cuda and size < torch.cuda.mem_get_info()[0] // 4
        if fits_gpu or size <= MOST_BYTES_IN_MEMORY:
            whole = torch.zeros(shape, dtype=dtype, device=hardware.device if fits_gpu else "cpu")
            return cls(lambda: whole)
        if size > shutil.disk_usage(tempfile.gettempdir()).free // 2:
            return None
        file = tempfile.TemporaryFile()  # noqa: SIM115 - It lives as long as the store.
        file.truncate(size)
        # A mapping that stayed open would count every page ever used as this process's memory.
        store = cls(lambda: torch.from_numpy(np.memmap(file, np.uint8)).view(dtype).view(shape))
        weakref.finalize(store, file.close)
        return store

    def __getitem__(self, rows: Tensor) -> Tensor:
        whole = self._opened()
        return whole[rows.to(whole.device, non_blocking=whole.is_cuda)]

    def __setitem__(self, rows: Tensor, values: Tensor) -> None:
        whole = self._opened()
        whole[rows.to(whole.device)] = values.to(whole)
