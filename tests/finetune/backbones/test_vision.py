"""Each shortcut gives what the plain timm or transformers pass gives."""

import copy
import io

import numpy as np
import pyarrow as pa
import pytest
import timm
import torch
from PIL import Image
from torchvision.transforms.v2 import functional
from transformers import AutoModel

from tests import samples
from tests.finetune.backbones.test_text import batch_of
from topwork.finetune.backbones import fetch, vision
from topwork.finetune.backbones.frozen import FrozenOutputs
from topwork.finetune.backbones.hardware import Hardware
from topwork.finetune.data import images
from topwork.finetune.models.inference import outputs_of

CPU = Hardware.choose("cpu", "fp32")
SIDE = 56
FILES = samples.pictures(2)["image"]
ROWS = np.arange(len(FILES))


def plain_resnet(pixels):
    return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()(pixels)


def plain_dinov2(pixels):
    states = AutoModel.from_pretrained("facebook/dinov2-small")(pixels).last_hidden_state
    return torch.cat([states[:, 0], states[:, 1:].mean(1)], dim=1)


PLAIN = {"resnet18": plain_resnet, "facebook/dinov2-small": plain_dinov2}


@pytest.fixture(scope="module", params=PLAIN)
def case(request):
    name = request.param
    backbone, preprocessor = vision.load_pretrained(fetch(name, weights=True), name, 24, SIDE)
    inputs = preprocessor.encode(pa.table({"image": images.as_cells(FILES)}))
    resized = [Image.open(io.BytesIO(file)).resize((SIDE, SIDE)) for file in FILES.to_pylist()]
    pixels = torch.stack([functional.to_image(image) for image in resized]) / 255
    pixels = functional.normalize(pixels, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    with torch.no_grad():
        return backbone, inputs, PLAIN[name](pixels)


def test_embeddings_match_the_plain_pass(case):
    backbone, inputs, plain = case
    torch.testing.assert_close(outputs_of(backbone, inputs, ROWS, CPU), plain, atol=1e-3, rtol=1e-3)


@torch.no_grad()
def test_cached_frozen_blocks_match_the_plain_pass(case):
    backbone, inputs, plain = case
    cache = FrozenOutputs.allocate(backbone, len(backbone.blocks) - 2, inputs, CPU)
    with cache.recording(backbone) as recording:
        outputs_of(recording, inputs, ROWS, CPU, keep=cache.keep)
    broken_below = copy.deepcopy(backbone)
    for weight in broken_below.blocks[0].parameters():
        weight.fill_(torch.nan)
    resumed = cache.encoder(broken_below)(batch_of(cache, ROWS))
    torch.testing.assert_close(resumed, plain, atol=1e-3, rtol=1e-3)


def test_a_cpu_trains_with_no_pass_for_batch_norm(case):
    backbone, inputs, plain = case
    backbone = copy.deepcopy(backbone).requires_grad_()
    with backbone.prepared_to_train(inputs, CPU), torch.profiler.profile() as profile:
        embeddings = backbone(batch_of(inputs, ROWS))
    assert not [event for event in profile.events() if "batch_norm" in event.name]
    torch.testing.assert_close(embeddings, plain, atol=1e-3, rtol=1e-3)


SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 16}
TEXT = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
OTHERS = {
    "timm vit": lambda f: samples.random_timm_backbone(f, "test_vit"),
    "timm efficientnet": lambda f: samples.random_timm_backbone(f, "test_efficientnet"),
    "timm convnext": lambda f: samples.random_timm_backbone(f, "test_convnext"),
    "timm mobilenet": lambda f: samples.random_timm_backbone(f, "mobilenetv3_small_050"),
    "vit": lambda f: samples.random_vision_backbone(f, "vit", **SMALL),
    "mae": lambda f: samples.random_vision_backbone(f, "vit_mae", **SMALL),
    "resnet": lambda f: samples.random_vision_backbone(f, "resnet", hidden_sizes=[32] * 4),
    "swin": lambda f: samples.random_vision_backbone(f, "swin", embed_dim=24, depths=[1] * 4),
    "clip": lambda f: samples.random_vision_backbone(
        f, "clip", vision_config=SMALL, text_config=TEXT
    ),
}


@pytest.mark.parametrize("kind", OTHERS)
def test_other_architectures_train_and_load_back(kind, train, tmp_path):
    data, validation = samples.pictures(6), samples.pictures(3, seed=1)
    backbone = OTHERS[kind](tmp_path / "backbone")
    options = {"methods": "probe,top,full", "validation": validation, "test": validation}
    results = train(data, backbone=backbone, epochs=1, **options).results
    assert list(results.scored) == ["probe", "top", "full"], results.methods
    for method in results.scored.values():
        assert method.test["accuracy"].value == method.validation["accuracy"] > 0.5


def test_the_side_is_a_whole_number_of_patches_so_that_no_edge_is_cut_off():
    name = "facebook/dinov2-small"
    assert vision.load_pretrained(fetch(name, weights=True), name, 500, 100)[1].side == 112
