import pytest
import torch

from topwork.finetune.hardware import Hardware


@pytest.mark.parametrize(
    ("has_bf16", "allowed", "expected"),
    [(True, "AVX512", "bf16"), (False, "AVX512", "fp32"), (True, "AVX2", "fp32")],
)
def test_a_cpu_uses_bf16_only_with_the_instructions(monkeypatch, has_bf16, allowed, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16})
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: allowed)
    assert Hardware.choose("cpu").precision == expected


@pytest.mark.parametrize(
    ("major", "expected"), [(9, "bf16"), (8, "bf16"), (7, "fp16"), (6, "fp32")]
)
def test_a_gpu_uses_the_half_precision_that_it_has_units_for(monkeypatch, major, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (major, 0))
    assert Hardware.choose() == Hardware(torch.device("cuda"), expected)
