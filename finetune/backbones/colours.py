"""The normalisation and the channel order that an image backbone was trained with."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from topwork.finetune.backbones.base import quiet_transformers
from topwork.finetune.core import hub
from topwork.finetune.core.events import notice
from topwork.finetune.encoding.inputs import Settings
from topwork.finetune.encoding.pixels import Pixels

Channels = Literal["RGB", "BGR", "L"]
LUMA = (0.299, 0.587, 0.114)
"""Pillow's weights for grey."""
TRIAL_COLOURS = [(0, 0, 0), (255, 255, 255), (200, 30, 90), (20, 120, 240), (70, 220, 10)]


class Colours(NamedTuple):
    """Of pixels from 0 to 1, after their channels are rearranged."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    channels: Channels = "RGB"


IMAGENET = Colours((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def rearranged(pixels: Tensor, channels: Channels) -> Tensor:
    """From RGB, [images, 3, ...]."""
    if channels == "L":
        return sum((LUMA[n] * pixels[:, n : n + 1] for n in (1, 2)), LUMA[0] * pixels[:, :1])
    return pixels.flip(1) if channels == "BGR" else pixels


def of_timm(config: Settings) -> Colours:
    trained = config.get("pretrained_cfg", config)
    mean, std = trained.get("mean", IMAGENET.mean), trained.get("std", IMAGENET.std)
    match config.get("model_args", {}).get("in_chans", trained["input_size"][0]):
        case 3:
            return Colours(mean, std)
        case 1:  # timm's loader averages statistics that are stated for three channels.
            return Colours((sum(mean) / len(mean),), (sum(std) / len(std),), "L")
        case count:
            raise ValueError(f"it reads {count} channels, and pictures are RGB or grey")


def of_transformers(folder: Path, name: str) -> Colours:
    from transformers import AutoImageProcessor

    is_nested = "image_processor" in hub.read_settings(folder / "processor_config.json")
    if not (is_nested or (folder / "preprocessor_config.json").is_file()):
        notice(f'"{name}" has no image processor, so pixels get ImageNet\'s normalisation.')
        return IMAGENET
    with quiet_transformers():
        return _measured(AutoImageProcessor.from_pretrained(folder, trust_remote_code=False))


def _measured(processor: Any) -> Colours:
    """Its settings do not tell: MobileViT's swaps channels, and EfficientNet's divides twice."""
    pictures = [Image.new("RGB", (64, 64), colour) for colour in TRIAL_COLOURS]
    made = processor(pictures, return_tensors="pt").get("pixel_values")
    if not (isinstance(made, Tensor) and made.ndim == 4 and made.shape[1] == 3):
        raise ValueError("its image processor does not give one grid of RGB pixels to a picture")
    found = made[:, :, made.shape[2] // 2, made.shape[3] // 2].double()  # Clear of any padding.
    black, white = found[:2]
    std = 1 / (white - black)
    mean = -black * std
    for channels in "RGB", "BGR":
        expected = rearranged(torch.tensor(TRIAL_COLOURS).double() / 255, channels)
        if (found * std + mean).allclose(expected, atol=1e-4):
            return Colours(_rounded(mean), _rounded(std), channels)
    raise ValueError("its image processor does more than scale, shift and reorder the channels")


def _rounded(values: Tensor) -> tuple[float, ...]:
    """Without the processor's fp32 rounding."""
    return tuple(float(f"{value:.6g}") for value in values.tolist())


def as_floats(batch: Pixels) -> Tensor:
    """[images, 3, side, side], from 0 to 1, warped on whichever device holds the batch."""
    pixels = batch.values.permute(0, 3, 1, 2).float() / 255
    if batch.warp is None:
        return pixels
    steps = (torch.arange(side := pixels.shape[-1], device=pixels.device) * 2 + 1) / side - 1
    x, y = (batch.warp[:, axis, :1] * steps + batch.warp[:, axis, 1:] for axis in (0, 1))
    grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=-1)
    return functional.grid_sample(pixels, grid, padding_mode="border", align_corners=False)
