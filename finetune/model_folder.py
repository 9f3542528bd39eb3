"""A model on disk: JSON, safetensors and tokenizer files, and nothing that runs."""

import hashlib
import json
import shutil
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from topwork.finetune import backbones, tasks
from topwork.finetune.encoding.bags import BagPreprocessor
from topwork.finetune.encoding.inputs import Preprocessor, Settings
from topwork.finetune.encoding.pixels import GridPreprocessor, ImagePreprocessor
from topwork.finetune.encoding.tokens import TextPreprocessor
from topwork.finetune.errors import InputError, first_line
from topwork.finetune.examples import Roles
from topwork.finetune.hardware import Hardware
from topwork.finetune.model import Model
from topwork.finetune.network import Head, Network

Build = Callable[[tasks.Task, Settings], Head]

FORMAT = 1
MANIFEST, HEAD, BACKBONE = "model.json", "head.safetensors", "backbone"
PREPROCESSORS: dict[str, type[Preprocessor]] = {
    "bags": BagPreprocessor,
    "grid": GridPreprocessor,
    "pixels": ImagePreprocessor,
    "tokens": TextPreprocessor,
}


def save(model: Model, folder: Path) -> None:
    """The folder appears whole, or not at all."""
    draft = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        _write(model, draft)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def load(folder: Path, builders: Mapping[str, Build], hardware: Hardware) -> Model:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] > FORMAT:
            raise InputError(
                f"{folder} is a model of format {manifest['format']}, and this Topwork reads "
                f"up to format {FORMAT}. Upgrade Topwork."
            )
        found = _checksums(folder)
        if changed := [name for name, sum_ in manifest["files"].items() if found.get(name) != sum_]:
            raise ValueError(f"{changed[0]} is missing or changed")
        return _read(folder, manifest, builders[manifest["method"]], hardware)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise InputError(
            f"The model in {folder} is damaged ({first_line(error)}). Copy or train it again."
        ) from error


def _write(model: Model, folder: Path) -> None:
    head, backbone = model.network.head, model.network.encoder
    save_file(
        {name: value.contiguous() for name, value in head.state_dict().items()}, folder / HEAD
    )
    roles = model.roles
    manifest = {
        "format": FORMAT,
        "method": model.method,
        "columns": {"modality": roles.modality, "inputs": roles.inputs, "label": roles.label},
        "task": {"kind": model.task.kind, **asdict(model.task)},
        "preprocessor": {"kind": model.preprocessor.kind, **model.preprocessor.save(folder)},
        "backbone": None,
        "head": head.settings,
    }
    if isinstance(backbone, backbones.Backbone):
        manifest["backbone"] = {"kind": backbone.kind, **backbone.save(folder / BACKBONE)}
    manifest["files"] = _checksums(folder)
    text = json.dumps(manifest, indent=2, ensure_ascii=False)
    (folder / MANIFEST).write_text(text, encoding="utf-8")
    for weights in folder.rglob("*.safetensors"):
        shutil.copymode(folder / MANIFEST, weights)  # safetensors lets only the owner read.


def _read(folder: Path, manifest: Settings, build: Build, hardware: Hardware) -> Model:
    columns, target, encoding = manifest["columns"], manifest["task"], manifest["preprocessor"]
    task = tasks.KINDS[target.pop("kind")](**target | {"classes": tuple(target["classes"])})
    head = build(task, manifest["head"])
    head.load_state_dict(load_file(folder / HEAD))
    backbone = None
    if settings := manifest["backbone"]:
        backbone = backbones.KINDS[settings.pop("kind")].load(folder / BACKBONE, settings)
    return Model(
        method=manifest["method"],
        roles=Roles(columns["modality"], tuple(columns["inputs"]), columns["label"]),
        preprocessor=PREPROCESSORS[encoding.pop("kind")].load(folder, encoding),
        network=Network(backbone, head).requires_grad_(False).to(hardware.device),
        task=task,
        hardware=hardware,
    )


def _checksums(folder: Path) -> dict[str, str]:
    """Of every file but the manifest. Line endings do not count: git may rewrite them."""
    checksums = {}
    for path in sorted([*folder.rglob("*.safetensors"), *folder.rglob("*.json")]):
        if path.suffix == ".json":
            digest = hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n"))
        else:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256")
        checksums[path.relative_to(folder).as_posix()] = digest.hexdigest()
    checksums.pop(MANIFEST, None)
    return checksums
