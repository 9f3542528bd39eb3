"""What a sentence-transformers repository puts around its encoder: a prompt, pooling and layers.

A ValueError says what of it Topwork cannot reproduce.
"""

import json
import re
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file

from topwork.finetune.backbones.pooling import ACTIVATIONS, MODES, Dense, Projection
from topwork.finetune.core import hub, sandbox

E5_PROMPT = "query: "
"""E5 was trained with this before every text that is not a passage to retrieve."""
E5_NAME = re.compile(r"(?<![a-z0-9])m?e5[-_](?!.*instruct)")
E5_MODEL_CARD = b'should start with "query: " or "passage: "'


class SentenceModules(NamedTuple):
    prompt: str
    modes: tuple[str, ...]
    pools_prompt: bool
    projection: Projection


def read(folder: Path, name: str, *, with_head: bool = False) -> SentenceModules:
    """A plain transformers model has no prompt, mean pooling and no layers."""
    stated = hub.read_settings(folder / "config_sentence_transformers.json")
    if stated.get("truncate_dim"):
        raise ValueError("Topwork does not apply its truncate_dim")
    prompt = stated.get("prompts", {}).get(stated.get("default_prompt_name"))
    if prompt is None:
        prompt = E5_PROMPT if _is_e5(folder, name) else ""
    pooling_folder, later = folder / "1_Pooling", list[tuple[str, Path]]()
    # A cross-encoder is a plain model with a head, which is left behind.
    if (folder / "modules.json").is_file() and stated.get("model_type") != "CrossEncoder":
        _check_encoder(folder)
        (_, pooling_folder), *later = _modules_after_encoder(folder)
    if (folder / "topwork.json").is_file() and not with_head:
        later = later[:-1]  # An export ends in its head.
    pooling = hub.read_settings(pooling_folder / "config.json")
    flagged = [mode for mode, flag in MODES.items() if pooling.get(f"pooling_mode_{flag}")]
    modes = pooling.get("pooling_mode") or flagged or "mean"
    modes = (modes,) if isinstance(modes, str) else tuple(modes)
    if unknown := set(modes) - set(MODES):
        raise ValueError(f"Topwork has no {min(unknown)} pooling")
    return SentenceModules(prompt, modes, pooling.get("include_prompt", True), _projection(later))


def _is_e5(folder: Path, name: str) -> bool:
    """Its settings do not state its prompt, so a renamed copy is known by its model card."""
    card = folder / "README.md"
    is_named = E5_NAME.search(Path(name).name.lower())
    return bool(is_named) or (card.is_file() and E5_MODEL_CARD in card.read_bytes())


def _check_encoder(folder: Path) -> None:
    stated = hub.read_settings(folder / "sentence_bert_config.json")
    if (task := stated.get("transformer_task", "feature-extraction")) != "feature-extraction":
        raise ValueError(f"its encoder is set up for {task}")
    if "message" in stated.get("modality_config", ()):
        raise ValueError("it reads texts through a chat template")


def _modules_after_encoder(folder: Path) -> list[tuple[str, Path]]:
    """The kind and the folder of each. The first is the pooling."""
    listed = json.loads((folder / "modules.json").read_bytes())
    kinds = [re.sub(r"^sentence_transformers\..*\.", "", module["type"]) for module in listed]
    paths = [Path(module["path"]) for module in listed]
    if kinds[:2] != ["Transformer", "Pooling"]:
        raise ValueError(f"it starts with {' and '.join(kinds[:2])}, not Transformer and Pooling")
    if paths[0].parts or any(path.is_absolute() or ".." in path.parts for path in paths):
        raise ValueError("its modules.json points to another folder")
    return [(kind, folder / path) for kind, path in zip(kinds, paths, strict=True)][1:]


def _projection(modules: list[tuple[str, Path]]) -> Projection:
    """A Normalize at the end is left out: it changes only the length, and heads scale for that."""
    layers, is_unit = Projection(), False
    for kind, folder in modules:
        if kind == "Dense":
            layers.append(_dense(folder, is_unit))
            is_unit = False
        elif kind == "Normalize":
            is_unit = True
        elif kind != "Dropout":
            raise ValueError(f"Topwork cannot run its {kind} module")
    return layers


def _dense(folder: Path, unit_input: bool) -> Dense:
    stated = hub.read_settings(folder / "config.json")
    activation = re.sub(r"^torch\..*\.", "", stated.get("activation_function", "Tanh"))
    if activation not in ACTIVATIONS:
        raise ValueError(f"Topwork cannot run its Dense module with {activation}")
    ends = {stated.get(f"module_{end}_name") for end in ("input", "output")}
    if stated.get("use_residual") or ends - {None, "sentence_embedding"}:
        raise ValueError("its Dense module is more than a layer on the pooled vector")
    shape = stated["in_features"], stated["out_features"], stated.get("bias", True)
    layer = Dense(*shape, activation, unit_input)
    if (weights := folder / "model.safetensors").is_file():
        layer.load_state_dict(load_file(weights))
    elif sandbox.is_active():
        raise ValueError("its Dense module is not in safetensors, and a server loads no others")
    else:
        layer.load_state_dict(torch.load(folder / "pytorch_model.bin", "cpu", weights_only=True))
    return layer
