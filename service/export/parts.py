"""What the formats share: a model taken apart."""

import copy
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from topwork.finetune.backbones.base import Backbone
from topwork.finetune.encoding.tokens import TextPreprocessor
from topwork.finetune.models.model import Model
from topwork.finetune.models.network import LinearHead


def obstacle(model: Model) -> str | None:
    """Why no format will do."""
    if not model.network.encoder:
        return f"{model.method} is a baseline, with no pretrained backbone"
    if len(model.roles.inputs) > 1:
        return "it reads several columns"
    if getattr(reader_of(model), "windows", 1) > 1:
        return "it reads a text in several windows"
    return None


def obstacle_to_a_layer(model: Model) -> str | None:
    """Why all that follows the backbone is not one linear layer."""
    if not isinstance(model.network.head, LinearHead):
        return f"the head of {model.method} is not a linear layer"
    if not model.task.has_linear_readout:
        return "its values are kept within --bounds"
    return None


def as_one_layer(model: Model) -> tuple[Tensor, Tensor]:
    """The scaling, the head and the calibration: weights, [outputs, features], and a bias."""
    head = copy.deepcopy(model.network.head).double()
    assert isinstance(head, LinearHead)
    bias = model.task.readout(head(torch.zeros(1, len(head.weight), dtype=torch.double)))
    weight = model.task.readout(head(torch.eye(len(head.weight), dtype=torch.double))) - bias
    return weight.T.float().contiguous(), bias[0].float()


def backbone_of(model: Model) -> Backbone:
    assert model.network.encoder
    (backbone,) = model.network.encoder.backbones.values()
    return backbone


def reader_of(model: Model) -> Any:
    (reader,) = model.preprocessor.parts.values()
    return reader


def tokenizer_of(model: Model) -> Tokenizer:
    """One that cuts and pads texts by itself."""
    reader: TextPreprocessor = reader_of(model)
    tokenizer, config = reader.tokenizer.plain_copy(), backbone_of(model).model.config
    stated = (getattr(config, name, None) for name in ("pad_token_id", "eos_token_id"))
    padding = next((number for number in stated if isinstance(number, int)), 0)
    tokenizer.enable_truncation(reader.max_tokens)
    tokenizer.enable_padding(pad_id=padding, pad_token=tokenizer.id_to_token(padding))
    return tokenizer
