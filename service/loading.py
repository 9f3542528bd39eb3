"""Load a model, from its own folder or from a run's."""

from pathlib import Path

from topwork.finetune.backbones.hardware import Hardware
from topwork.finetune.core.recipe import Device, ScoringPrecision
from topwork.finetune.data.examples import StrPath
from topwork.finetune.encoding.inputs import Settings
from topwork.finetune.models import graphs, model_folder
from topwork.finetune.models.model import Model
from topwork.finetune.models.network import Head, LinearHead
from topwork.finetune.tasks import Task
from topwork.service import run_folder
from topwork.service.registry import METHODS


def load(path: StrPath, *, device: Device = "auto", precision: ScoringPrecision = "auto") -> Model:
    """Load a model folder, or the model that a run folder stands for."""
    return load_on(path, hardware_to_score(device, precision))


def load_on(path: StrPath, hardware: Hardware) -> Model:
    return model_folder.load(model_folder_of(path), _empty_head, hardware)


def loaded(model: Model | StrPath) -> Model:
    return model if isinstance(model, Model) else load(model)


def hardware_to_score(device: Device, precision: ScoringPrecision) -> Hardware:
    if precision == "int8":
        graphs.require("--precision int8")
    return Hardware.choose(device, precision)


def is_saved_in(folder: Path) -> bool:
    """Whether it is a model's or a run's."""
    return any((folder / name).is_file() for name in (model_folder.MANIFEST, run_folder.RESULTS))


def model_folder_of(path: StrPath) -> Path:
    folder = Path(path).expanduser()
    return folder if (folder / model_folder.MANIFEST).is_file() else run_folder.model_of(folder)


def _empty_head(method: str, task: Task, settings: Settings) -> Head:
    build = getattr(METHODS[method].module, "build", None)
    return build(task, settings) if build else LinearHead(outputs=task.width, **settings)
