"""An encoder, its pooling, and the head as a dense layer, so that `encode` gives the outputs."""

import copy
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
from safetensors.torch import load_file, save_file

from topwork.finetune.backbones.base import quiet_transformers
from topwork.finetune.backbones.text import TextBackbone, pooled_by_mask
from topwork.finetune.hub import read_settings
from topwork.finetune.model import Model
from topwork.service.export import parts

MODULES = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense"}
POOLINGS = {"mean": "mean_tokens", "cls": "cls_token", "lasttoken": "lasttoken"}


def obstacle(model: Model) -> str | None:
    if not isinstance(parts.backbone_of(model), TextBackbone):
        return "it reads images"
    return parts.obstacle_to_a_layer(model)


def write(model: Model, folder: Path) -> dict[str, object]:
    from transformers import PreTrainedTokenizerFast

    backbone, reader = copy.deepcopy(parts.backbone_of(model)), parts.reader_of(model)
    assert isinstance(backbone, TextBackbone)
    backbone.model.config.id2label = dict(enumerate(model.task.names))
    backbone.model.config.label2id = {name: place for place, name in enumerate(model.task.names)}
    backbone.save(folder)
    tokenizer = parts.tokenizer_of(model)
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token=(tokenizer.padding or {})["pad_token"],
        model_max_length=reader.max_tokens,
        model_input_names=["input_ids", "attention_mask"],
        split_special_tokens=True,
    ).save_pretrained(folder)

    weight, bias = parts.as_one_layer(model)
    outputs, width = weight.shape
    prompt = {"prompts": {"query": reader.prefix}, "default_prompt_name": "query"}
    settings = {
        "modules.json": [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (path, kind) in enumerate(MODULES.items())
        ],
        "config_sentence_transformers.json": prompt if reader.prefix else {},
        "sentence_bert_config.json": {"max_seq_length": reader.max_tokens, "do_lower_case": False},
        "1_Pooling/config.json": {"word_embedding_dimension": width}
        | {f"pooling_mode_{flag}": name == backbone.pooling for name, flag in POOLINGS.items()},
        "2_Dense/config.json": {
            "in_features": width,
            "out_features": outputs,
            "bias": True,
            "activation_function": "torch.nn.modules.linear.Identity",
        },
    }
    for name, values in settings.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(values, indent=2))
    save_file({"linear.weight": weight, "linear.bias": bias}, folder / "2_Dense/model.safetensors")
    return {"prefix": reader.prefix, "pooling": backbone.pooling}


def run(folder: Path, texts: pa.ChunkedArray) -> np.ndarray:
    """As sentence-transformers would, which need not be installed."""
    from transformers import AutoTokenizer

    stated = read_settings(folder / "topwork.json")
    with quiet_transformers():
        encoder, tokenizer = (
            TextBackbone.load(folder, {"pooling": ""}).model,
            AutoTokenizer.from_pretrained(folder),
        )
    prompted = [stated["prefix"] + text for text in texts.to_pylist()]
    batch = tokenizer(prompted, padding=True, truncation=True, return_tensors="pt")
    pooled = pooled_by_mask(
        encoder(**batch).last_hidden_state, batch.attention_mask, stated["pooling"]
    )
    dense = load_file(folder / "2_Dense/model.safetensors")
    return (pooled @ dense["linear.weight"].T + dense["linear.bias"]).numpy()
