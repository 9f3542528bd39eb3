"""What a run keeps until it has finished, so that the same command can go on after a stop."""

import hashlib
import json
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch

from topwork.finetune.backbones.hardware import Hardware
from topwork.finetune.core import catalogue
from topwork.finetune.core.atomic import remove, write_text
from topwork.finetune.core.errors import InputError, listed
from topwork.finetune.core.events import Resumed, emit
from topwork.finetune.core.recipe import RUNTIME_OPTIONS, Recipe, flag
from topwork.finetune.data import images
from topwork.finetune.features.dataset import Dataset
from topwork.finetune.models import model_folder
from topwork.finetune.tasks import Task
from topwork.finetune.training.checkpoints import Checkpointer
from topwork.finetune.training.records import Record
from topwork.service.evaluation.comparison import FitConfig, Trained
from topwork.service.registry import METHODS
from topwork.service.results import Scored, Setup
from topwork.service.run_folder import MODELS, PREDICTIONS, PROGRESS, REPLACED, RESULTS, has_work

IDENTITY, SETUP, CHECKPOINTS = "identity.json", "setup.json", "checkpoints"
ROWS_HASHED_AT_ONCE = 10_000
Identity = dict[str, Any]
"""All that the results depend on, each under the words that a message names it by."""


@dataclass(frozen=True)
class Journal:
    """Of one comparison, whose models are in `out`."""

    out: Path
    prefix: str = ""
    """What a rerun is called in the progress. A rerun keeps only its scores."""

    @property
    def keeps_models(self) -> bool:
        return not self.prefix

    @property
    def is_finished(self) -> bool:
        """If so, the run was stopped only while its files were being moved in."""
        return (self.out / RESULTS).exists()

    def checkpointer(self, name: str) -> Checkpointer:
        """A student finds its teacher among the teacher's own checkpoints."""
        teacher = METHODS[name].teacher if name in METHODS else None
        return Checkpointer(self.out / PROGRESS / CHECKPOINTS / (teacher or name))

    def keep_setup(self, setup: Setup) -> None:
        """Under a time limit it comes from timings, which a second try would not repeat."""
        write_text(self.out / PROGRESS / SETUP, setup.model_dump_json())

    def keep(self, name: str, trained: Trained) -> None:
        recipe, choice, hardware = trained.config
        tensors = {
            "rows": torch.tensor(trained.held_out),
            "held_out": trained.held_out_outputs,
            "test": trained.test_outputs,
        }
        values = {
            "scored": trained.scored.model_dump(),
            "config": [recipe.model_dump(mode="json"), choice, hardware.precision],
            "task": asdict(trained.task),
            "notices": trained.notices,
        }
        Record(tensors, values).write(self._file(name))
        if not self.keeps_models:
            shutil.rmtree(self.out / MODELS / name, ignore_errors=True)

    def recall(self, name: str, task: Task, hardware: Hardware) -> Trained | None:
        folder, record = self.out / MODELS / name, Record.read(self._file(name))
        has_predictions = (self.out / PREDICTIONS / f"{name}.parquet").exists()
        has_model = not self.keeps_models or model_folder.is_whole(folder)
        if not (record and has_predictions and has_model):
            shutil.rmtree(folder, ignore_errors=True)
            return None
        (tensors, values), (options, choice, precision) = record, record.values["config"]
        return Trained(
            Scored.model_validate(values["scored"]),
            FitConfig(Recipe.from_options(options), choice, Hardware(hardware.device, precision)),
            type(task)(**values["task"]),
            tensors["rows"].numpy().copy(),
            tensors["held_out"].clone(),
            tensors["test"].clone(),
            values["notices"],
        )

    def keep_only(self, names: Collection[str]) -> None:
        """An earlier try may have run others, as when lora stood in for full."""
        for model in (self.out / MODELS).glob("*"):
            if model.name not in names:
                shutil.rmtree(model)
                (self.out / PREDICTIONS / f"{model.name}.parquet").unlink(missing_ok=True)

    def forget_checkpoints(self, name: str) -> None:
        shutil.rmtree(self.checkpointer(name).folder, ignore_errors=True)

    def _file(self, name: str) -> Path:
        return self.out / PROGRESS / f"{name}.safetensors"


def identity_of(data: Dataset, recipe: Recipe, hardware: Hardware) -> Identity:
    options = recipe.model_dump(mode="json", exclude=RUNTIME_OPTIONS)
    named = (*catalogue.named_in(recipe.backbone), *catalogue.named_in(recipe.image_backbone))
    local = [path for name in named if (path := Path(name).expanduser()).is_dir()]
    # The fingerprint knows nothing of these, nor of a text's letter case.
    links = pa.table(
        {
            "weight": data.examples.weights,
            "bond": data.keys.bonds,
            "cluster": data.examples.clusters,
        }
    )
    texts = data.examples.table.select(data.roles.modalities.get("text", []))
    return {flag(name): value for name, value in options.items()} | {
        "--device": hardware.device.type,
        "--precision": hardware.precision,
        "the rows or their split": [data.fingerprint, _digest(texts), _digest(links)],
        "the unlabelled rows": _digest(data.unlabelled or pa.table({})),
        "the backbone's files": list(map(model_folder.checksums, local)),
        "Topwork's version": version("topwork"),
    }


def begin(draft: Path, identity: Identity, *, overwrite: bool) -> Setup | None:
    """Empty the draft unless it is of the same run. If it is, return what that had settled."""
    progress, earlier = draft / PROGRESS, Identity()
    is_spent = (draft / REPLACED).exists() and not (draft / RESULTS).exists()  # It was moved in.
    with suppress(OSError, ValueError):
        earlier = {} if is_spent else json.loads((progress / IDENTITY).read_bytes())
    if earlier == identity:
        for unfinished in list(draft.rglob("*.partial")):
            remove(unfinished)
        with suppress(OSError, ValueError):
            return Setup.model_validate_json((progress / SETUP).read_bytes())
    elif earlier and has_work(draft):
        changes = listed(_changes(earlier, identity))
        if not overwrite:
            raise InputError(
                f"{draft.parent} holds an unfinished run, and this one differs in {changes}. Go on "
                "with the same command, or add --overwrite to start again, or give another --out."
            )
        emit(Resumed(f"Starting again, since the unfinished run differs in {changes}."))
    shutil.rmtree(draft)
    progress.mkdir(parents=True)
    write_text(progress / IDENTITY, json.dumps(identity))
    return None


def _changes(earlier: Identity, now: Identity) -> list[str]:
    def shown(value: object) -> object:
        return ",".join(map(str, value)) if isinstance(value, list) else value

    return [
        f"{name} (it was {shown(was) if was not in (None, []) else 'not given'})"
        if name.startswith("--")
        else name
        for name, value in now.items()
        if (was := earlier.get(name)) != value
    ]


def _digest(table: pa.Table) -> str:
    digest = hashlib.sha256()
    for column in table.columns:
        for start in range(0, len(column), ROWS_HASHED_AT_ONCE):
            cells = column[start : start + ROWS_HASHED_AT_ONCE]
            values = images.checksums(cells) if cells.type == images.IMAGE else cells.to_pylist()
            digest.update(repr(values).encode())
    return digest.hexdigest()
