"""Models for other libraries. An export is checked against its model before it appears."""

import json
import shutil
from importlib.resources import files
from pathlib import Path
from types import ModuleType

import torch

from topwork.finetune.core.errors import InputError, listed, suggestion
from topwork.finetune.core.hub import read_settings
from topwork.finetune.data import synthetic
from topwork.finetune.data.examples import Examples
from topwork.finetune.models import graphs
from topwork.finetune.models.model import Model
from topwork.service.export import for_onnx, for_sentence_transformers, for_timm, parts

DESCRIPTION, DRAFT = "topwork.json", ".partial"
ROWS_CHECKED = 16
TOLERANCE, INT8_TOLERANCE = 0.01, 0.35
"""Of the difference, as a share of how far the outputs vary."""
FORMATS = {"sentence-transformers": for_sentence_transformers, "timm": for_timm, "onnx": for_onnx}
"""Each has three functions. `obstacle` says why it cannot express a model, `write` returns what a
program must know to prepare the input, and `run` gives the outputs of what was written.
"""


def export(model: Model, name: str, out: Path, *, int8: bool, overwrite: bool) -> float:
    """Return how far the export's outputs were from the model's, as a share of their spread."""
    form = _format_for(model, name, int8)
    _check_folder(out, overwrite)
    draft = out / DRAFT if out.exists() else out.with_name(f".{out.name}{DRAFT}")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        _describe(model, name, draft, form.write(model, draft))
        gap = _checked(model, form, draft, TOLERANCE)
        if int8:
            graphs.quantise(draft / for_onnx.GRAPH)
            gap = _checked(model, form, draft, INT8_TOLERANCE)
        for weights in draft.rglob("*.safetensors"):
            shutil.copymode(draft / DESCRIPTION, weights)  # safetensors lets only the owner read.
        _move_in(draft, out)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return gap


def _format_for(model: Model, name: str, int8: bool) -> ModuleType:
    if name not in FORMATS:
        hint = suggestion(name, list(FORMATS))
        raise InputError(f'There is no format "{name}".{hint} Use {listed(FORMATS)}.')
    if int8 and name != "onnx":
        raise InputError("Only --format onnx can be int8. Leave out --precision.")
    if reason := parts.obstacle(model):
        raise InputError(
            f"No format can express this model: {reason}. Its folder can be used as it is, "
            "with topwork predict or topwork.load."
        )
    if reason := FORMATS[name].obstacle(model):
        others = " or ".join(each for each, form in FORMATS.items() if not form.obstacle(model))
        raise InputError(f"{name} cannot express this model: {reason}. Use --format {others}.")
    return FORMATS[name]


def _check_folder(out: Path, overwrite: bool) -> None:
    if out.exists() and (not out.is_dir() or any(path.name != DRAFT for path in out.iterdir())):
        if not (out / DESCRIPTION).is_file():
            raise InputError(f"--out {out} holds something that is no export. Give a new folder.")
        if not overwrite:
            raise InputError(f"{out} holds an export. Give another --out, or add --overwrite.")


def _move_in(draft: Path, out: Path) -> None:
    """An earlier export's files go, and any others that the user keeps there stay."""
    if not out.exists():
        draft.rename(out)
        return
    old, new = (set(read_settings(each / DESCRIPTION).get("files", ())) for each in (out, draft))
    for path in sorted(draft.rglob("*.*")):
        (target := out / path.relative_to(draft)).parent.mkdir(exist_ok=True)
        path.replace(target)
    for path in list(out.rglob("*.*")):
        if path.relative_to(out).as_posix() in old - new:
            path.unlink()


def _describe(model: Model, name: str, folder: Path, reading: dict[str, object]) -> None:
    task = model.task
    description = {
        "task": task.kind,
        "outputs": task.names,
        "activation": task.ACTIVATION,
        **task.stated_rule,
        **reading,
        "files": sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.*")),
    }
    text = json.dumps(description, indent=2, ensure_ascii=False)
    (folder / DESCRIPTION).write_text(text, encoding="utf-8")
    templates, modality = files(__package__) / "templates", next(iter(model.roles.modalities))
    stem = f"onnx-{modality}" if name == "onnx" else name
    example = "\n".join((templates / f"{each}.txt").read_text() for each in (stem, "ending"))
    example = example.replace("$pictures", (templates / "pictures.txt").read_text())
    (folder / "example.py").write_text(example)
    argument = '"Some text" "Another"' if modality == "text" else "photo.jpg another.png"
    readme = (templates / "readme.txt").read_text()
    (folder / "README.md").write_text(readme.format(name=name, argument=argument, example=example))


def _checked(model: Model, form: ModuleType, folder: Path, tolerance: float) -> float:
    ((modality, columns),) = model.roles.modalities.items()
    words = [str(trait.value) for trait in model.profile.counts if not trait.measure]
    rows = synthetic.cells(modality, columns, ROWS_CHECKED, words)
    expected = model.task.readout(model.outputs(Examples.of("the check", rows)).values)
    with torch.no_grad():
        found = torch.from_numpy(form.run(folder, rows.column(0)))
    spread = (expected - expected.mean(0)).norm() + 1e-3 * expected.norm()
    if not (gap := float((found - expected).norm() / spread)) <= tolerance:
        raise InputError(
            f"The export's outputs differ from the model's by {gap:.0%} of their spread, over the "
            f"limit of {tolerance:.0%}, so nothing was written."
        )
    return gap
