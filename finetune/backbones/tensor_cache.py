"""Room for a large tensor: on the GPU if it fits, and otherwise where an array would go."""

import math
from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from torch import Tensor

from topwork.finetune.backbones.hardware import Hardware
from topwork.finetune.core import array_cache


class TensorCache:
    """An fp32 tensor that is read and written a few rows at a time."""

    def __init__(self, opened: Callable[[], Tensor]) -> None:
        self._opened = opened

    @classmethod
    def allocate(cls, shape: tuple[int, ...], hardware: Hardware) -> Self | None:
        """Zeros, or None if there is no room."""
        if hardware.is_cuda and 4 * math.prod(shape) < torch.cuda.mem_get_info()[0] // 4:
            whole = torch.zeros(shape, device=hardware.device)
            return cls(lambda: whole)
        opened = array_cache.allocate(shape, np.float32)
        return cls(lambda: torch.from_numpy(opened())) if opened else None

    def __getitem__(self, rows: np.ndarray) -> Tensor:
        whole = self._opened()
        return whole[torch.from_numpy(rows).to(whole.device, non_blocking=whole.is_cuda)]

    def __setitem__(self, rows: Tensor, values: Tensor) -> None:
        whole = self._opened()
        whole[rows.to(whole.device)] = values.to(whole)
