"""One graph from token ids or pixels to the outputs."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from topwork.finetune.backbones.text import TextBackbone
from topwork.finetune.core.hub import read_settings
from topwork.finetune.data import images
from topwork.finetune.encoding.pixels import Pixels
from topwork.finetune.models import graphs
from topwork.finetune.models.model import Model
from topwork.service.export import parts

GRAPH, TOKENIZER = "model.onnx", "tokenizer.json"


class Whole(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.backbone = parts.backbone_of(model)
        self.head, self.task = model.network.head, model.task

    def forward(self, **arguments: Tensor) -> Tensor:
        if isinstance(self.backbone, TextBackbone):
            states, mask = self.backbone.states(**arguments), arguments["attention_mask"]
            pooled = self.backbone.pooled_by(lambda how, some: how.of_padded(some, mask), states)
            embeddings = torch.cat(pooled, dim=1)
        else:
            embeddings = self.backbone(Pixels(arguments["pixels"], torch.zeros(0), None))
        return self.task.readout(self.head(embeddings))


def obstacle(model: Model) -> str | None:
    return None


def write(model: Model, folder: Path) -> dict[str, object]:
    graphs.require("--format onnx")
    reader = parts.reader_of(model)
    reading: dict[str, object]
    if "text" in model.roles.modalities:
        parts.tokenizer_of(model).save(str(folder / TOKENIZER))
        example, reading = _tokens(folder, ["a b c d e", "a", "b"]), {"prefix": reader.prefix}
    else:
        blank = torch.zeros(2, reader.side, reader.side, 3, dtype=torch.uint8)
        example, reading = {"pixels": blank}, {"side": reader.side}
    graphs.trace(Whole(model), example, "outputs", folder / GRAPH)
    return reading


def run(folder: Path, cells: pa.ChunkedArray) -> np.ndarray:
    stated = read_settings(folder / "topwork.json")
    if "side" in stated:
        pixels = [images.decode(cell["bytes"], stated["side"]) for cell in cells.to_pylist()]
        arguments = {"pixels": torch.from_numpy(np.stack(pixels))}
    else:
        arguments = _tokens(folder, [stated["prefix"] + text for text in cells.to_pylist()])
    return graphs.Session(folder / GRAPH)(arguments).numpy()


def _tokens(folder: Path, texts: list[str]) -> dict[str, Tensor]:
    encodings = Tokenizer.from_file(str(folder / TOKENIZER)).encode_batch(texts)
    return {
        "input_ids": torch.tensor([each.ids for each in encodings]),
        "attention_mask": torch.tensor([each.attention_mask for each in encodings]),
    }
