"""The table of all methods, and the loading of their models."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from topwork.baselines import constant, knn, linear, mlp, scratch, trees
from topwork.finetune import graphs, model_folder
from topwork.finetune.errors import InputError, listed, suggestion
from topwork.finetune.examples import Roles, Split, StrPath
from topwork.finetune.features import Features
from topwork.finetune.fitted import Fitted
from topwork.finetune.hardware import Hardware
from topwork.finetune.methods import distil, full, lora, probe, svm, top
from topwork.finetune.model import Model
from topwork.finetune.recipe import Device, Recipe, ScoringPrecision
from topwork.finetune.tasks import Task
from topwork.finetune.trials import Choice
from topwork.service.comparison.folder import RESULTS, model_of
from topwork.service.comparison.results import Family

PENALTIES = ("l1", "l2")
READING = {"max_tokens": "text", "windows": "text", "image_size": "image"}
"""The options for how a backbone reads, and what it reads."""
STEPPING = (*PENALTIES, "epochs", "learning_rate", "batch_size", "weight_decay")
TUNING = (*READING, *STEPPING)


class Method(NamedTuple):
    family: Family
    fit: Callable[[Features, Split, Task, Recipe, Choice], Fitted]
    build: model_folder.Build
    options: tuple[str, ...] = ()
    """Those of Recipe's numbers that change it."""
    is_solved: bool = False
    """Whether it is quick enough to cross-validate."""
    epoch_cost: float = 0.0
    """The time of an epoch, in passes over the same rows through the frozen backbones."""
    is_on_request: bool = False
    needs_table: bool = False
    holds: str | None = None
    """What its model keeps of single rows."""

    def obstacle(self, roles: Roles) -> str | None:
        """Why it cannot run on these columns."""
        if self.needs_table and "table" not in roles.modalities:
            return "there is no column of numbers, categories or dates"
        if self.family != "baseline" and set(roles.modalities) == {"table"}:
            return "there is no column of text or images"
        return None


# Cheapest first: they run in this order, and a tie goes to the earlier.
METHODS = {
    "constant": Method("baseline", constant.fit, constant.build, is_solved=True),
    "linear": Method("baseline", linear.fit, linear.build, PENALTIES, is_solved=True),
    "knn": Method(
        "baseline",
        knn.fit,
        knn.build,
        is_solved=True,
        holds="the features and label of every training row",
    ),
    "mlp": Method("baseline", mlp.fit, mlp.build, (*STEPPING, "mlp_widths")),
    "trees": Method("baseline", trees.fit, trees.build, needs_table=True),
    "probe": Method("frozen", probe.fit, probe.build, (*READING, *PENALTIES), is_solved=True),
    "svm": Method(
        "frozen",
        svm.fit,
        svm.build,
        tuple(READING),
        is_solved=True,
        holds="the features of up to 4,096 training rows",
    ),
    "top": Method("fine-tuned", top.fit, top.build, (*TUNING, "top_blocks"), epoch_cost=1.2),
    "lora": Method(
        "fine-tuned", lora.fit, lora.build, (*TUNING, "lora_rank"), epoch_cost=3, is_on_request=True
    ),
    "full": Method("fine-tuned", full.fit, full.build, TUNING, epoch_cost=3),
    "distil": Method(
        "distilled",
        distil.fit,
        distil.build,
        (*TUNING, "student_blocks"),
        epoch_cost=3,
        is_on_request=True,
    ),
    "scratch": Method(
        "untrained", scratch.fit, scratch.build, TUNING, epoch_cost=3, is_on_request=True
    ),
}
BUILDERS = {name: method.build for name, method in METHODS.items()}


def in_order(names: Sequence[str]) -> tuple[str, ...]:
    wanted = [name.lower() for name in names]
    for name in wanted:
        if name not in METHODS:
            raise InputError(
                f'There is no method "{name}".{suggestion(name, list(METHODS))} '
                f"The methods are: {listed(METHODS, len(METHODS))}."
            )
    return tuple(name for name in METHODS if name in wanted)


def with_only(method: str, options: dict[str, Any]) -> dict[str, Any]:
    if options.get("methods") or "," in method or not method.strip():
        raise InputError("fit trains one --method. For several, use compare with --methods.")
    return options | {"methods": [method]}


def to_run(named: Sequence[str], roles: Roles) -> tuple[str, ...]:
    """The methods that the user named, or else the usual ones for these columns."""
    names = named or [
        name
        for name, method in METHODS.items()
        if not (method.is_on_request or (method.needs_table and method.obstacle(roles)))
    ]
    if all(obstacles := [METHODS[name].obstacle(roles) for name in names]):
        raise InputError(f"{listed(names)} cannot run: {obstacles[0]}. Name another method.")
    return tuple(names)


def runnable(names: Sequence[str], roles: Roles) -> dict[str, Method]:
    return {name: METHODS[name] for name in names if not METHODS[name].obstacle(roles)}


def load(path: StrPath, *, device: Device = "auto", precision: ScoringPrecision = "auto") -> Model:
    """Load a model folder, or the best model of a run folder."""
    return model_folder.load(model_folder_of(path), BUILDERS, hardware_to_score(device, precision))


def loaded(model: Model | StrPath) -> Model:
    return model if isinstance(model, Model) else load(model)


def hardware_to_score(device: Device, precision: ScoringPrecision) -> Hardware:
    if precision == "int8":
        graphs.require("--precision int8")
    return Hardware.choose(device, precision)


def is_saved_in(folder: Path) -> bool:
    """Whether it is a model's or a run's."""
    return any((folder / name).is_file() for name in (model_folder.MANIFEST, RESULTS))


def model_folder_of(path: StrPath) -> Path:
    folder = Path(path).expanduser()
    return folder if (folder / model_folder.MANIFEST).is_file() else model_of(folder)
