"""An image's embedding is made of what its library's own processor and model give."""

import json

import numpy as np
import pyarrow as pa
import pytest
import timm
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoImageProcessor, AutoModel

import topwork
from tests import samples
from topwork.finetune.backbones import colours, vision
from topwork.finetune.backbones.hardware import Hardware
from topwork.finetune.core import hub
from topwork.finetune.data import images
from topwork.finetune.models.inference import outputs_of

CPU = Hardware.choose("cpu", "fp32")
SIDE = 64
NOISE = np.random.default_rng(0).integers(0, [256, 160, 80], (3, SIDE, SIDE, 3), np.uint8)
PICTURES = [Image.fromarray(each) for each in NOISE]
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
TOWER |= {"num_attention_heads": 2}
VIT = TOWER | {"image_size": SIDE, "patch_size": 16, "initializer_range": 0.2}
BOTH = {"vision_config": VIT, "text_config": TOWER | {"vocab_size": 8}}
STAGES = {"hidden_sizes": [16] * 4, "depths": [1] * 4}
SWIN = {"embed_dim": 24, "depths": [1, 1], "num_heads": [2, 2], "window_size": 4}
MOBILE = {"hidden_sizes": [16] * 3, "neck_hidden_sizes": [8] * 7, "initializer_range": 0.4}
EFFICIENT = {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128}


def pooled(output):
    return output.pooler_output.flatten(1)


def token_and_patches(first):
    return lambda o: torch.cat([o.last_hidden_state[:, 0], patches(o, first)], 1)


def pooled_and_patches(first):
    return lambda o: torch.cat([o.pooler_output, patches(o, first)], 1)


def patches(output, first=0):
    return output.last_hidden_state[:, first:].mean(1)


FAMILIES = {
    "vit": (VIT, "ViT", token_and_patches(1)),
    "deit": (VIT, "DeiT", token_and_patches(2)),
    "beit": (VIT, "Beit", pooled_and_patches(1)),
    "dinov2_with_registers": (VIT | {"num_register_tokens": 4}, "Bit", token_and_patches(5)),
    # 16 patches and 9 others make a square number of tokens, which are no grid.
    "dinov3_vit": (VIT | {"num_register_tokens": 8}, "DINOv3ViT", token_and_patches(9)),
    "clip": (BOTH, "CLIP", pooled_and_patches(1)),
    "siglip": (BOTH, "Siglip", pooled_and_patches(0)),
    "ijepa": (VIT, "ViT", patches),
    "swin": (SWIN | {"image_size": SIDE}, "ViT", pooled),
    "resnet": (STAGES, "ConvNext", pooled),
    "convnext": (STAGES, "ConvNext", pooled),
    "mobilevit": (MOBILE, "MobileViT", pooled),
    "efficientnet": (EFFICIENT | {"initializer_range": 0.4}, "EfficientNet", pooled),
}


def saved(folder, kind, settings, processor):
    torch.manual_seed(0)
    model = AutoModel.from_config(AutoConfig.for_model(kind, **settings))
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):  # Or the picture fades away layer by layer.
            norm.reset_parameters()
            norm.momentum = None
    tower = getattr(model, "vision_model", model)
    if any(isinstance(each, torch.nn.BatchNorm2d) for each in tower.modules()):
        tower.train()(torch.randn(8, 3, SIDE, SIDE) * 4)
    model.save_pretrained(folder)
    processor = getattr(transformers, f"{processor}ImageProcessor")()
    if "vision_config" in settings:  # As a processor of images and text saves it.
        nested = {"image_processor": json.loads(processor.to_json_string())}
        (folder / "processor_config.json").write_text(json.dumps(nested))
    else:
        processor.save_pretrained(folder)
    return folder


def embedded(backbone, preprocessor):
    cells = images.as_cells(pa.chunked_array([[samples.encoded(each) for each in PICTURES]]))
    inputs = preprocessor.encode(pa.table({"image": cells}))
    return outputs_of(backbone, inputs, np.arange(len(PICTURES)), CPU)


def assert_matches(folder, theirs):
    """Also once it is saved and loaded back."""
    backbone, preprocessor = vision.load_pretrained(folder, "tiny", SIDE, SIDE)
    settings = json.loads(json.dumps(backbone.save(folder / "saved")))
    assert (theirs - theirs.mean(0)).norm() > 1e-3 * theirs.norm()
    for each in backbone, type(backbone).load(folder / "saved", settings):
        gap = float((embedded(each, preprocessor) - theirs).norm() / theirs.norm())
        assert gap < 1e-4


@pytest.mark.parametrize("kind", FAMILIES)
@torch.no_grad()
def test_a_transformers_model_gives_what_its_pipeline_does(kind, tmp_path):
    settings, processor, embedding = FAMILIES[kind]
    folder = saved(tmp_path, kind, settings, processor)
    model, processor = AutoModel.from_pretrained(folder), AutoImageProcessor.from_pretrained(folder)
    made = processor(PICTURES, do_resize=False, do_center_crop=False, return_tensors="pt")
    assert_matches(folder, embedding(getattr(model, "vision_model", model)(made.pixel_values)))


def timm_folder(folder, name, channels):
    torch.manual_seed(0)
    statistics = {"mean": (0.3, 0.5, 0.6)[:channels], "std": (0.2, 0.4, 0.3)[:channels]}
    stated = statistics | {"input_size": (channels, SIDE, SIDE), "crop_pct": 1.0}
    model = timm.create_model(name, pretrained_cfg_overlay=stated)
    timm.models.save_for_hf(model, str(folder), safe_serialization=True)
    return folder


@pytest.mark.parametrize(("name", "mode"), [("test_vit", "RGB"), ("test_convnext", "L")])
@torch.no_grad()
def test_a_timm_model_gives_what_its_pipeline_does(name, mode, tmp_path):
    folder = timm_folder(tmp_path, name, len(mode))
    model = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    # Pillow's grey, before it is rounded to 8 bits.
    grey = [Image.fromarray(np.asarray(each.convert("F")) / 255) for each in PICTURES]
    pixels = torch.stack([transform(each) for each in (grey if mode == "L" else PICTURES)])
    assert_matches(folder, model(pixels))


def test_the_default_backbone_gets_exactly_imagenets_normalisation():
    folder = hub.fetch("facebook/dinov2-small", weights=False)
    stated = hub.read_settings(folder / "preprocessor_config.json")
    measured = colours.of_transformers(folder, "dinov2")
    assert measured == (tuple(stated["image_mean"]), tuple(stated["image_std"]), "RGB")


def test_a_grey_backbone_is_exported_to_onnx_and_not_to_timm(train, tmp_path):
    backbone = timm_folder(tmp_path / "grey", "test_convnext", 1)
    run = train(samples.pictures(8), backbone=backbone, methods="probe")
    with pytest.raises(topwork.InputError, match=r"grey pictures\. Use --format onnx"):
        topwork.export(run.folder, format="timm", out=tmp_path / "out")


def with_processor(folder, processor):
    saved(folder, "vit", VIT, "ViT")
    processor.save_pretrained(folder)
    return folder


REFUSED = {
    "one grid of RGB pixels": lambda f: with_processor(f, transformers.Siglip2ImageProcessor()),
    "more than scale, shift and reorder": lambda f: with_processor(
        f, transformers.SuperPointImageProcessor(do_grayscale=True)
    ),
    "tokens are patches": lambda f: saved(f, "yolos", VIT | {"image_size": [64, 64]}, "ViT"),
    "reads 4 channels": lambda f: timm_folder(f, "test_convnext", 4),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_matched_is_refused_before_training(message, train, tmp_path):
    backbone = REFUSED[message](tmp_path / "backbone")
    with pytest.raises(topwork.InputError, match=message):
        train(samples.pictures(8), backbone=backbone, methods="probe", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
