"""Image backbones, from timm or from transformers."""

import inspect
import json
import math
import re
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from topwork.finetune.backbones import colours, hooks
from topwork.finetune.backbones.base import (
    INCOMPATIBLE,
    Backbone,
    agree,
    from_pretrained,
    quiet_transformers,
)
from topwork.finetune.backbones.folding import folded_batch_norms
from topwork.finetune.backbones.hardware import Hardware
from topwork.finetune.backbones.tensors import to_device
from topwork.finetune.core import hub
from topwork.finetune.core.errors import InputError, first_line
from topwork.finetune.core.events import notice
from topwork.finetune.encoding.inputs import Inputs, Settings
from topwork.finetune.encoding.pixels import ImagePreprocessor, Pixels

DINOV2_SIDE = 140
"""DINOv2 loses little at this size, and costs two fifths of what it does at 224."""
MIN_SIDE = 64
MAX_ENLARGEMENT = 3
MAX_LEADING_TOKENS = 16
"""More tokens than this beside the patches are a detector's queries, which come after them."""
TRANSFORMER_RATE_TIMES_SIZE = 0.14
"""Vision transformers take shorter steps than text encoders: on average, 3e-5 for DINOv2-small."""
MIN_LR_SCALE = 1 / 32
"""When all their blocks train at one rate, the first lose more than the last learn."""
BATCH_NORM_RATE = 5e-4


class Expectation(NamedTuple):
    """The images that a backbone was trained on."""

    side: int
    patch: int
    """1 if it does not cut images into patches."""
    colours: colours.Colours


class VisionBackbone(Backbone):
    mean: Tensor
    std: Tensor

    def __init__(self, model: Any, settings: Settings) -> None:
        super().__init__()
        self.model, self.settings = model.to(memory_format=torch.channels_last), settings
        for name in "mean", "std":
            self.register_buffer(
                name, torch.tensor(settings[name]).view(-1, 1, 1), persistent=False
            )

    @classmethod
    @abstractmethod
    def expectation(cls, folder: Path, name: str) -> Expectation: ...

    @abstractmethod
    def embed(self, pixels: Tensor) -> Tensor: ...

    def try_out(self, trial: Pixels) -> None:
        """Raise if it cannot read such pictures, and note what only its output shows."""
        self(trial)

    @property
    def channels(self) -> colours.Channels:
        channels: colours.Channels = self.settings.get("channels", "RGB")
        return channels

    def arguments(self, batch: Pixels) -> dict[str, Tensor]:
        pixels = colours.rearranged(colours.as_floats(batch), self.channels)
        return {"pixels": (pixels - self.mean).div_(self.std)}

    def states(self, **arguments: Tensor) -> Tensor:
        pixels = arguments["pixels"]
        if not self.is_pretrained and len(pixels) == 1 and torch.is_grad_enabled():
            # BatchNorm may have one value to a channel, of which it cannot take a variance.
            return self.states(pixels=pixels.expand(2, -1, -1, -1))[:1]
        with hooks.collecting() as intermediate:
            embeddings = self.embed(pixels.contiguous(memory_format=torch.channels_last))
        others = map(_pooled, intermediate if self.intermediate_blocks else ())
        return torch.cat([embeddings.float(), *others], dim=1)

    def without_frozen_work(self, batch: Pixels) -> Pixels:
        return Pixels(batch.values[:1], batch.source, None)

    @contextmanager
    def prepared_to_train(self, inputs: Inputs, hardware: Hardware) -> Iterator[None]:
        # Folding takes many small operations, which may cost a GPU more than they save.
        can_fold = hardware.device.type == "cpu" and self.is_pretrained and self._has_batch_norm()
        with (
            super().prepared_to_train(inputs, hardware),
            folded_batch_norms(self, to_device(inputs.batch(np.arange(1)), hardware.device))
            if can_fold
            else nullcontext(),
        ):
            yield

    def learning_rate(self, blocks: int) -> float:
        if self._has_batch_norm():
            return BATCH_NORM_RATE
        # A block's largest matrix is its MLP's, whose shorter side is the block's width.
        largest = max(self.blocks[-1].parameters(), key=Tensor.numel)
        shares = sum(self.layer_decay(blocks) ** depth for depth in range(blocks))
        return TRANSFORMER_RATE_TIMES_SIZE / (min(largest.flatten(1).shape) * shares)

    def layer_decay(self, blocks: int) -> float:
        if self._has_batch_norm() or blocks < len(self.blocks):
            return 1.0
        return math.pow(MIN_LR_SCALE, 1 / blocks)

    def _has_batch_norm(self) -> bool:
        return any(isinstance(module, nn.BatchNorm2d) for module in self.modules())

    def _plain_weights(self) -> dict[str, Tensor]:
        """safetensors cannot hold the channels-last layout."""
        return {name: value.contiguous() for name, value in self.model.state_dict().items()}


class TimmBackbone(VisionBackbone):
    kind: ClassVar[str] = "timm"
    config: Settings

    @classmethod
    def expectation(cls, folder: Path, name: str) -> Expectation:
        config = hub.read_settings(folder / "config.json")
        trained = config.get("pretrained_cfg", config)
        patch = re.search(r"patch(\d+)", config["architecture"])
        side = trained["input_size"][-1]
        return Expectation(side, int(patch[1]) if patch else 1, colours.of_timm(config))

    @classmethod
    def load(cls, folder: Path, settings: Settings) -> Self:
        import timm

        config = hub.read_settings(folder / "config.json")
        resized = _resizing(config, settings["side"])
        model = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0, **resized)
        backbone = cls(model.eval(), settings)
        backbone.config = config
        return backbone

    def save(self, folder: Path) -> Settings:
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(self.plain_config(0), indent=2))
        save_file(self._plain_weights(), folder / "model.safetensors")
        return self.settings

    def plain_config(self, classes: int) -> Settings:
        """With nothing of where it came from, or of the classes that it had."""
        trained = self.config.get("pretrained_cfg", self.config)
        kept = ("input_size", "fixed_input_size", "mean", "std", "first_conv", "classifier")
        return {
            "architecture": self.config["architecture"],
            "model_args": dict(self.config.get("model_args", {})),
            "num_classes": classes,
            "pretrained_cfg": {"num_classes": classes}
            | {k: trained[k] for k in kept if k in trained},
        }

    @property
    def resizing(self) -> Settings:
        return _resizing(self.config, self.settings["side"])

    def _record_depth(self, count: int) -> None:
        arguments = self.config.get("model_args", {}) | {"depth": count}
        self.config = self.config | {"model_args": arguments}

    def _new_model(self) -> Any:
        import timm

        options = self.config.get("model_args", {}) | self.resizing
        return timm.create_model(self.config["architecture"], **options | {"num_classes": 0})

    def embed(self, pixels: Tensor) -> Tensor:
        embeddings: Tensor = self.model(pixels)
        return embeddings


class TransformersVisionBackbone(VisionBackbone):
    kind: ClassVar[str] = "vision"

    @classmethod
    def expectation(cls, folder: Path, name: str) -> Expectation:
        config = _vision_config(folder)
        side, patch = getattr(config, "image_size", None), _patch_side(config)
        side = side if isinstance(side, int) else 224
        return Expectation(side, patch, colours.of_transformers(folder, name))

    @classmethod
    def load(cls, folder: Path, settings: Settings) -> Self:
        from transformers import AutoModel

        config = _vision_config(folder)
        if hasattr(config, "mask_ratio"):
            config.mask_ratio = 0.0  # MAE hides patches at random, even when it is not training.
        model = from_pretrained(AutoModel, folder, config=config)
        if hasattr(getattr(model, "pooler", None), "dense"):
            model.pooler = None  # ViT's is untrained in most checkpoints.
        return cls(model, settings)

    def save(self, folder: Path) -> Settings:
        with quiet_transformers():
            self.model.save_pretrained(folder, state_dict=self._plain_weights())
        return self.settings

    def try_out(self, trial: Pixels) -> None:
        states, pooled = self._outputs(self.arguments(trial)["pixels"])
        if states.ndim == 4:
            return
        first = _first_patch(self.model.config, self.settings["side"], states.shape[1])
        # Swin's pooler gives the mean of the patches, which need not be there twice.
        has_summary = first > 0 or (pooled is not None and not agree(pooled, states.mean(1)))
        self.settings |= {"first_patch": first, "has_summary": has_summary}

    def embed(self, pixels: Tensor) -> Tensor:
        states, pooled = self._outputs(pixels)
        if states.ndim == 4:
            return states.mean((2, 3)) if pooled is None else pooled.flatten(1)
        patches = states[:, self.settings.get("first_patch", 1) :].mean(1)
        if not self.settings.get("has_summary", True):
            return patches
        # The summary token and the mean of the patches each know things that the other does not.
        return torch.cat([states[:, 0] if pooled is None else pooled, patches], dim=1)

    def _outputs(self, pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        can_resize = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        output = self.model(pixels, **({"interpolate_pos_encoding": True} if can_resize else {}))
        return output.last_hidden_state, output.get("pooler_output")


def _pooled(states: Tensor) -> Tensor:
    """A transformer's first token beside the mean of its others, or the mean of a square map."""
    states = states.float()
    if states.ndim == 3:
        return torch.cat([states[:, 0], states[:, 1:].mean(1)], dim=1)
    has_channels_last = states.shape[2] != states.shape[3]
    return states.mean((1, 2) if has_channels_last else (2, 3))


def _vision_config(folder: Path) -> Any:
    """Of a model of images and text, such as CLIP, only the half that sees."""
    from transformers import AutoConfig

    with quiet_transformers():
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    return getattr(config, "vision_config", config)


def _patch_side(config: Any) -> int:
    patch = getattr(config, "patch_size", None)
    return patch if isinstance(patch, int) else 1


def _first_patch(config: Any, side: int, tokens: int) -> int:
    """Class, distillation and register tokens come before a square grid of patches."""
    # A hierarchical model such as Swin ends on a smaller grid than it starts with.
    grid = min(side // _patch_side(config), math.isqrt(tokens))
    if (others := tokens - grid**2) > MAX_LEADING_TOKENS:
        raise ValueError(f"Topwork cannot tell which of its {tokens} tokens are patches")
    return others


def _resizing(config: Settings, side: int) -> Settings:
    """Some timm models are built for one size."""
    is_fixed = config.get("pretrained_cfg", config).get("fixed_input_size")
    return {"img_size": side} if is_fixed else {}


def load_pretrained(
    folder: Path, name: str, typical_side: int, image_size: int | None
) -> tuple[VisionBackbone, ImagePreprocessor]:
    config = hub.read_settings(folder / "config.json")
    kind = TimmBackbone if "architecture" in config else TransformersVisionBackbone
    expected = kind.expectation(folder, name)
    is_dinov2 = "dinov2" in config.get("architecture", config.get("model_type", ""))
    # Enlarging small pictures helps up to a point, and past it only costs time.
    useful = max(MIN_SIDE, MAX_ENLARGEMENT * typical_side)
    side = image_size or min(DINOV2_SIDE if is_dinov2 else expected.side, useful)
    # A patch that does not fit would be cut off, and with it the right and bottom edges.
    side = math.ceil(side / expected.patch) * expected.patch
    if image_size and side != image_size:
        notice(
            f"Images are {side} pixels a side, which is a whole number of the backbone's patches."
        )

    def load_at(side: int) -> tuple[VisionBackbone, ImagePreprocessor]:
        backbone = kind.load(folder, {"side": side, **expected.colours._asdict()})
        blank = torch.zeros(1, side, side, 3, dtype=torch.uint8)
        with torch.no_grad():
            backbone.try_out(Pixels(blank, torch.zeros(1), None))
        return backbone, ImagePreprocessor(side)

    try:
        return load_at(side)
    except INCOMPATIBLE as error:
        native = load_at(expected.side)  # If this fails too, the size was not the fault.
        if image_size:
            raise InputError(
                f'"{name}" cannot read images of {side} pixels ({first_line(error)}). '
                f"Leave out --image-size, or give {expected.side}."
            ) from error
        return native
