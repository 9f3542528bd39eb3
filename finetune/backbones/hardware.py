"""Where a job computes, and in which precision."""

import os
import re
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from typing import Self, get_args

import joblib
import torch
from accelerate.utils.memory import should_reduce_batch_size

from topwork.finetune.core.errors import InputError, listed
from topwork.finetune.core.events import notice
from topwork.finetune.core.recipe import Device, ScoringPrecision

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str

    @classmethod
    def choose(cls, device: Device = "auto", precision: ScoringPrecision = "auto") -> Self:
        options = ("device", device, Device), ("precision", precision, ScoringPrecision)
        for option, value, kind in options:
            if value not in get_args(kind):
                raise InputError(f"--{option} cannot be {value}. Use {listed(get_args(kind))}.")
        _use_only_allotted_cores()
        if precision == "int8":
            if device not in ("auto", "cpu"):
                raise InputError("--precision int8 runs on the CPU. Leave out --device.")
            return cls(torch.device("cpu"), precision)
        present = {
            "cuda": torch.cuda.is_available(),
            "mps": torch.backends.mps.is_available(),
            "cpu": True,
        }
        name = next(name for name in present if present[name]) if device == "auto" else device
        if not present[name]:
            raise InputError(f"PyTorch finds no {name} device here. Use --device auto or cpu.")
        if name == "cuda" and not _has_kernels():
            fault = "This build of PyTorch has no kernels for this GPU"
            if device == "cuda":
                raise InputError(f"{fault}. Install one that has, or use --device cpu.")
            notice(f"{fault}, so the CPU is used.")
            name = "cpu"
        if precision == "fp16" and name != "cuda":
            raise InputError("--precision fp16 needs a CUDA device. Use auto, fp32 or bf16.")
        return cls(torch.device(name), _fastest(name) if precision == "auto" else precision)

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def is_half(self) -> bool:
        return self.precision in HALF_TYPES

    @property
    def is_native_cpu_bf16(self) -> bool:
        return self.device.type == "cpu" and self.precision == _fastest("cpu") == "bf16"

    def autocast(self) -> AbstractContextManager[object]:
        half = HALF_TYPES.get(self.precision)
        return torch.autocast(self.device.type, half, enabled=half is not None)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or should_reduce_batch_size(
        error
    )


def keep_fewer_kernels() -> None:
    """Call it before training. oneDNN reads these when it is first used.

    It keeps a bf16 kernel for each shape of batch. Its usual 1,024 cost BERT-base 1.2 GiB, and
    speed up only the prediction of single rows.
    """
    os.environ.setdefault("LRU_CACHE_CAPACITY", "64")
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")


@cache
def _use_only_allotted_cores() -> None:
    """PyTorch does not look at a container's quota."""
    if (allotted := joblib.cpu_count()) < torch.get_num_threads():
        torch.set_num_threads(allotted)


def _has_kernels() -> bool:
    """A binary (sm) runs on later GPUs of its own generation, and PTX (compute) on any later."""
    major, minor = torch.cuda.get_device_capability()
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not built or any(  # ROCm names its targets otherwise.
        (int(high), int(low)) <= (major, minor) and (kind == "compute" or int(high) == major)
        for kind, high, low in built
    )


def _fastest(device: str) -> str:
    if device == "cuda":
        major, _ = torch.cuda.get_device_capability()
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    # PyTorch offers bf16 on every CPU, but without these instructions it is slower than fp32.
    has_instructions = torch.cpu.get_capabilities().get("avx512_bf16", False)
    may_use_them = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return "bf16" if device == "cpu" and has_instructions and may_use_them else "fp32"
