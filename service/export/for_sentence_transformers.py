"""A backbone's modules, and then the head as a dense layer, so that `encode` gives the outputs."""

import copy
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
from safetensors.torch import save_file

from topwork.finetune.backbones import sentence_modules
from topwork.finetune.backbones.base import quiet_transformers
from topwork.finetune.backbones.pooling import MODES, Dense, Pooling
from topwork.finetune.backbones.text import TextBackbone, load_encoder
from topwork.finetune.models.model import Model
from topwork.service.export import parts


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
    with quiet_transformers():
        backbone.model.save_pretrained(folder)
    tokenizer = parts.tokenizer_of(model)
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token=(tokenizer.padding or {})["pad_token"],
        model_max_length=reader.max_tokens,
        model_input_names=["input_ids", "attention_mask"],
        split_special_tokens=True,
        # sentence-transformers counts any other closing token as part of the prompt.
        extra_special_tokens=[tokenizer.id_to_token(n) for n in reader.tokenizer.markers()[1]],
    ).save_pretrained(folder)

    prompt = {"prompts": {"query": reader.prefix}, "default_prompt_name": "query"}
    _write_json(folder / "config_sentence_transformers.json", prompt if reader.prefix else {})
    limits = {"max_seq_length": reader.max_tokens, "do_lower_case": False}
    _write_json(folder / "sentence_bert_config.json", limits)
    _write_json(folder / "1_Pooling/config.json", _pooling_config(backbone))
    _write_layers(folder, [*backbone.projection.layers, _head(model)])
    return {"prefix": reader.prefix, "pooling": "+".join(backbone.pooling.modes)}


def run(folder: Path, texts: pa.ChunkedArray) -> np.ndarray:
    """As sentence-transformers would, which need not be installed."""
    from transformers import AutoTokenizer

    with quiet_transformers():
        encoder, tokenizer = load_encoder(folder), AutoTokenizer.from_pretrained(folder)
    prompt, modes, pools_prompt, layers = sentence_modules.read(folder, "", with_head=True)
    ids = [] if pools_prompt else tokenizer(prompt).input_ids
    pooling = Pooling(modes, len(ids) - (ids[-1] in tokenizer.all_special_ids) if ids else 0)
    prompted = [prompt + text for text in texts.to_pylist()]
    batch = tokenizer(prompted, padding=True, truncation=True, return_tensors="pt")
    states = encoder(**batch).last_hidden_state
    return np.asarray(layers(pooling.of_padded(states, batch.attention_mask)))


def _head(model: Model) -> Dense:
    weight, bias = parts.as_one_layer(model)
    head = Dense(weight.shape[1], len(bias), True, "Identity")
    head.linear.load_state_dict({"weight": weight, "bias": bias})
    return head


def _pooling_config(backbone: TextBackbone) -> dict[str, object]:
    """In the older format, which every release reads, unless its fixed order will not do."""
    modes, prompt_tokens = backbone.pooling
    config: dict[str, object] = {"word_embedding_dimension": backbone.model.config.hidden_size}
    if prompt_tokens:
        config["include_prompt"] = False
    if list(modes) != [mode for mode in MODES if mode in modes]:
        return config | {"pooling_mode": modes}
    return config | {f"pooling_mode_{flag}": mode in modes for mode, flag in MODES.items()}


def _write_layers(folder: Path, layers: list[Dense]) -> None:
    """And the list of all modules."""
    kinds = ["Transformer", "Pooling"]
    for layer in layers:
        kinds += ["Normalize", "Dense"] if layer.unit_input else ["Dense"]
        own, activation = folder / f"{len(kinds) - 1}_Dense", type(layer.activation)
        config = {
            "in_features": layer.linear.in_features,
            "out_features": layer.linear.out_features,
            "bias": layer.linear.bias is not None,
            "activation_function": f"{activation.__module__}.{activation.__name__}",
        }
        _write_json(own / "config.json", config)
        save_file(layer.state_dict(), own / "model.safetensors")
    modules = [
        {
            "idx": n,
            "name": str(n),
            "path": f"{n}_{kind}" if n else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for n, kind in enumerate(kinds)
    ]
    _write_json(folder / "modules.json", modules)


def _write_json(path: Path, values: object) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(values, indent=2))
