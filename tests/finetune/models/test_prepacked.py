import numpy as np
import pyarrow as pa
import pytest
import torch

from tests import samples
from tests.finetune.backbones.test_folding import Bypassed
from tests.finetune.backbones.test_text import ROWS, batch_of, loaded
from topwork.finetune.backbones import vision
from topwork.finetune.backbones.hardware import Hardware
from topwork.finetune.data import images
from topwork.finetune.models.inference import outputs_of
from topwork.finetune.models.prepacked import prepacked

EXACT, HALF = Hardware.choose("cpu", "fp32"), Hardware.choose("cpu", "bf16")
pytestmark = pytest.mark.skipif(not HALF.is_native_cpu_bf16, reason="this CPU has no bf16")


def of_text(kind):
    return lambda folder: loaded(samples.random_text_backbone(folder, kind))


def of_images(make, name):
    def load(folder):
        make(folder, name)
        backbone, preprocessor = vision.load_pretrained(folder, name, 24, 64)
        cells = images.as_cells(samples.pictures(2)["image"])
        return backbone, preprocessor.encode(pa.table({"image": cells}))

    return load


CASES = {
    **{kind: of_text(kind) for kind in ("bert", "mpnet", "modernbert", "t5")},
    "dinov2": of_images(samples.random_vision_backbone, "dinov2"),
    **{
        name: of_images(samples.random_timm_backbone, name)
        for name in ("resnet10t", "test_efficientnet", "test_convnext")
    },
}


@pytest.mark.parametrize("load", CASES.values(), ids=CASES)
def test_the_twin_is_close_to_fp32_and_leaves_the_original_alone(load, tmp_path):
    backbone, inputs = load(tmp_path)
    exact = outputs_of(backbone, inputs, ROWS, EXACT)
    twin = prepacked(backbone, batch_of(inputs, np.arange(1)), HALF)
    with torch.profiler.profile() as profile:
        rough = outputs_of(twin, inputs, ROWS, HALF)
    assert any("_pointwise" in event.name for event in profile.events())
    assert 0 < (rough - exact).norm() < 0.03 * exact.norm()
    assert torch.equal(outputs_of(backbone, inputs, ROWS, EXACT), exact)


@torch.no_grad()
def test_a_norm_that_a_shortcut_goes_round_is_not_folded():
    network, pixels = Bypassed().eval(), torch.randn(2, 3, 8, 8)
    network.norm.weight.fill_(3)
    rough = prepacked(network, pixels[:1], HALF)(pixels).float()
    torch.testing.assert_close(rough, network(pixels), atol=0.1, rtol=0.03)
