"""Where a job computes, in which precision, and where its large caches are kept."""

import math
import shutil
import tempfile
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Self, get_args

import numpy as np
import torch
from torch import Tensor

from topwork.finetune.errors import InputError, listed
from topwork.finetune.recipe import Device, Precision

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
MOST_BYTES_IN_MEMORY = 2**29
"""A larger cache goes to a temporary file, which the system pages in and out."""


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str

    @classmethod
    def choose(cls, device: Device = "auto", precision: Precision = "auto") -> Self:
        for option, value, kind in ("device", device, Device), ("precision", precision, Precision):
            if value not in get_args(kind):
                raise InputError(f"--{option} cannot be {value}. Use {listed(get_args(kind))}.")
        present = {
            "cuda": torch.cuda.is_available(),
            "mps": torch.backends.mps.is_available(),
            "cpu": True,
        }
        name = next(name for name in present if present[name]) if device == "auto" else device
        if not present[name]:
            raise InputError(f"PyTorch finds no {name} device here. Use --device auto or cpu.")
        if precision == "fp16" and name != "cuda":
            raise InputError("--precision fp16 needs a CUDA device. Use auto, fp32 or bf16.")
        return cls(torch.device(name), _fastest(name) if precision == "auto" else precision)

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    def autocast(self) -> AbstractContextManager[object]:
        half = HALF_TYPES.get(self.precision)
        return torch.autocast(self.device.type, half, enabled=half is not None)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor | None:
        """Zeros in the nearest place with room: the GPU, memory or disk. None if there is none."""
        size = math.prod(shape) * dtype.itemsize
        if self.is_cuda and size < torch.cuda.mem_get_info()[0] // 4:
            return torch.zeros(shape, dtype=dtype, device=self.device)
        if size <= MOST_BYTES_IN_MEMORY:
            return torch.zeros(shape, dtype=dtype)
        if size > shutil.disk_usage(tempfile.gettempdir()).free // 2:
            return None
        with tempfile.TemporaryFile() as file:
            mapped = np.memmap(file, np.uint8, "w+", shape=size)
        return torch.from_numpy(mapped).view(dtype).view(shape)


def _fastest(device: str) -> str:
    if device == "cuda":
        major, _ = torch.cuda.get_device_capability()
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    # PyTorch offers bf16 on every CPU, but without these instructions it is slower than fp32.
    has_instructions = torch.cpu.get_capabilities().get("avx512_bf16", False)
    may_use_them = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return "bf16" if device == "cpu" and has_instructions and may_use_them else "fp32"
