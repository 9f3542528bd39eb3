"""A model on disk: JSON, safetensors and tokenizer files, and nothing that runs."""

import hashlib
import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from topwork.finetune import backbones, tasks
from topwork.finetune.backbones.base import Backbone
from topwork.finetune.backbones.hardware import Hardware
from topwork.finetune.core.atomic import drafted
from topwork.finetune.core.errors import InputError, first_line
from topwork.finetune.data.examples import Roles
from topwork.finetune.data.profile import DataProfile
from topwork.finetune.data.schema import parsers
from topwork.finetune.encoding.inputs import Settings
from topwork.finetune.encoding.rows import RowPreprocessor
from topwork.finetune.models.model import Model
from topwork.finetune.models.network import Encoders, Head, Network

Build = Callable[[str, tasks.Task, Settings], Head]
"""Makes an empty head for the method of this name."""

FORMAT = 2
MANIFEST, HEAD = "model.json", "head.safetensors"


def save(model: Model, folder: Path) -> None:
    """The folder appears whole, or not at all."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with drafted(folder) as draft:
        draft.mkdir()
        _write(model, draft)


def load(folder: Path, build: Build, hardware: Hardware) -> Model:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] > FORMAT:
            raise InputError(
                f"{folder} is a model of format {manifest['format']}, and this Topwork reads "
                f"up to format {FORMAT}. Upgrade Topwork."
            )
        if changed := _changed_files(folder, manifest):
            raise ValueError(f"{changed[0]} is missing or changed")
        return _read(folder, manifest, build, hardware)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise InputError(
            f"The model in {folder} is damaged ({first_line(error)}). Copy or train it again."
        ) from error


def is_whole(folder: Path) -> bool:
    with suppress(OSError, ValueError):
        return not _changed_files(folder, json.loads((folder / MANIFEST).read_bytes()))
    return False


def task_in(folder: Path) -> tasks.Task:
    """The decision rule alone."""
    saved = json.loads((folder / MANIFEST).read_bytes())["task"]
    return tasks.KINDS[saved.pop("kind")](**saved)


def inputs_in(folder: Path) -> dict[str, str]:
    """The kind of each column that it reads."""
    return dict(json.loads((folder / MANIFEST).read_bytes())["columns"]["inputs"])


def _changed_files(folder: Path, manifest: Settings) -> list[str]:
    found = checksums(folder)
    return [name for name, checksum in manifest["files"].items() if found.get(name) != checksum]


def _write(model: Model, folder: Path) -> None:
    head, encoders, roles = model.network.head, model.network.encoder, model.roles
    save_file(
        {name: value.contiguous() for name, value in head.state_dict().items()}, folder / HEAD
    )
    kind = next(name for name, kind in tasks.KINDS.items() if type(model.task) is kind)
    manifest = {
        "format": FORMAT,
        "method": model.method,
        "columns": {
            "inputs": roles.inputs,
            "labels": roles.labels,
            "parsers": parsers.as_settings(roles.parsers),
            "weight": roles.weight,
            "group": roles.group,
            "group_pattern": roles.group_pattern,
        },
        "task": {"kind": kind, **asdict(model.task)},
        "preprocessor": model.preprocessor.save(folder),
        "backbones": {
            name: {"kind": backbone.kind, "intermediate_blocks": backbone.intermediate_blocks}
            | backbone.save(folder / f"{name}-backbone")
            for name, backbone in (encoders.backbones if encoders else {}).items()
        },
        "head": head.settings,
    }
    model.profile.save(folder)
    manifest["files"] = checksums(folder)
    text = json.dumps(manifest, indent=2, ensure_ascii=False)
    (folder / MANIFEST).write_text(text, encoding="utf-8")
    for weights in folder.rglob("*.safetensors"):
        shutil.copymode(folder / MANIFEST, weights)  # safetensors lets only the owner read.


def _read(folder: Path, manifest: Settings, build: Build, hardware: Hardware) -> Model:
    columns, task = manifest["columns"], task_in(folder)
    digest = hashlib.sha256(json.dumps(manifest).encode()).hexdigest()
    head = build(manifest["method"], task, manifest["head"])
    head.load_state_dict(load_file(folder / HEAD, backend="pread"), assign=True)
    parts = {
        name: _backbone(folder / f"{name}-backbone", settings)
        for name, settings in manifest["backbones"].items()
    }
    network = Network(Encoders(parts) if parts else None, head)
    if manifest["format"] == 1:
        settled = parsers.of_format_1(columns, task.label_kind(columns["labels"]), task.classes)
    else:
        settled = parsers.from_settings(columns["parsers"])
    kept = {name: columns[name] for name in ("weight", "group", "group_pattern")}
    return Model(
        method=manifest["method"],
        roles=Roles(columns["inputs"], tuple(columns["labels"]), settled, **kept),
        preprocessor=RowPreprocessor.load(folder, manifest["preprocessor"]),
        network=network.requires_grad_(False).to(hardware.device),
        task=task,
        profile=DataProfile.load(folder),
        hardware=hardware,
        digest=digest,
    )


def _backbone(folder: Path, settings: Settings) -> Backbone:
    kind, blocks = settings.pop("kind"), settings.pop("intermediate_blocks", ())
    backbone = backbones.KINDS[kind].load(folder, settings)
    return backbone.with_intermediates(blocks) if blocks else backbone


def checksums(folder: Path) -> dict[str, str]:
    """Of every file but the manifest. Line endings do not count: git may rewrite them."""
    sums = {}
    for path in sorted(
        p for p in folder.rglob("*") if p.suffix in (".safetensors", ".json", ".bin")
    ):
        if path.suffix == ".json":
            digest = hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n"))
        else:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256")
        sums[path.relative_to(folder).as_posix()] = digest.hexdigest()
    sums.pop(MANIFEST, None)
    return sums
