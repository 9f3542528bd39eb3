import pytest
import torch

from topwork.finetune.backbones.hardware import Hardware
from topwork.finetune.core.errors import InputError
from topwork.finetune.core.events import collecting_notices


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
    pretend_gpu(monkeypatch, (major, 0), [f"sm_{major}0"])
    assert Hardware.choose() == Hardware(torch.device("cuda"), expected)


@pytest.mark.parametrize(
    ("capability", "built"),
    [
        ((8, 9), ["sm_80"]),
        ((12, 0), ["sm_90", "compute_90"]),
        ((9, 0), ["sm_90a"]),
        ((9, 4), ["gfx942"]),
    ],
)
def test_a_gpu_needs_no_kernels_of_exactly_its_own(monkeypatch, capability, built):
    pretend_gpu(monkeypatch, capability, built)
    assert Hardware.choose().is_cuda


@pytest.mark.parametrize(
    ("capability", "built"),
    [((6, 1), ["sm_75", "compute_120"]), ((7, 0), ["sm_75"]), ((12, 0), ["sm_90"])],
)
def test_a_gpu_that_pytorch_has_no_kernels_for_is_not_used(monkeypatch, capability, built):
    pretend_gpu(monkeypatch, capability, built)
    with collecting_notices() as notices:
        assert Hardware.choose().device.type == "cpu"
    assert "no kernels" in notices[0]
    with pytest.raises(InputError, match="no kernels"):
        Hardware.choose("cuda")


def pretend_gpu(monkeypatch, capability, built):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)
