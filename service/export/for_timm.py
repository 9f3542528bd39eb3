"""A timm model whose classifier is the head."""

import copy
import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from safetensors.torch import save_file

from topwork.finetune.backbones.vision import TimmBackbone
from topwork.finetune.models.model import Model
from topwork.service.export import parts


def obstacle(model: Model) -> str | None:
    if not isinstance(backbone := parts.backbone_of(model), TimmBackbone):
        return "its backbone is not one of timm's"
    if backbone.channels != "RGB":
        return "its backbone reads grey pictures"
    return parts.obstacle_to_a_layer(model)


def write(model: Model, folder: Path) -> dict[str, object]:
    backbone, side = parts.backbone_of(model), parts.reader_of(model).side
    assert isinstance(backbone, TimmBackbone)
    network, (weight, bias) = copy.deepcopy(backbone.model), parts.as_one_layer(model)
    network.reset_classifier(len(bias))
    found = network.get_classifier()
    # A distilled transformer has two, and takes their mean.
    for layer in found if isinstance(found, tuple) else [found]:
        layer.load_state_dict({"weight": weight.view_as(layer.weight), "bias": bias})
    weights = {name: value.contiguous() for name, value in network.state_dict().items()}
    save_file(weights, folder / "model.safetensors")

    config = backbone.plain_config(len(bias))
    config["label_names"] = model.task.names
    config["model_args"] |= backbone.resizing
    # The whole picture, stretched to a square.
    config["pretrained_cfg"] |= {
        "input_size": [3, side, side],
        "interpolation": "bicubic",
        "crop_mode": "squash",
        "crop_pct": 1.0,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return {"side": side}


def run(folder: Path, images: pa.ChunkedArray) -> np.ndarray:
    import timm

    network = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    pictures = [transform(Image.open(io.BytesIO(cell["bytes"]))) for cell in images.to_pylist()]
    return np.asarray(network(torch.stack(pictures)))
