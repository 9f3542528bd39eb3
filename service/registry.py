"""The one table of methods. Nothing else spells their names.

A method is a module with `fit(context) -> Fitted`, and with `build(task, settings) -> Head` unless
its head is linear. It is imported on first use, so this table needs no PyTorch.
"""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

from topwork.finetune.core.errors import InputError, listed, suggestion

if TYPE_CHECKING:
    from topwork.finetune.data.examples import Modality, Roles

Family = Literal["baseline", "frozen", "fine-tuned", "distilled", "untrained"]
"""A method's side in the verdict."""
FROM_SCRATCH: tuple[Family, ...] = ("baseline", "untrained")
PRETRAINED: tuple[Family, ...] = ("frozen", "fine-tuned")

PENALTIES = ("l1", "l2")
READING = {"max_tokens": "text", "windows": "text", "image_size": "image"}
"""The options for how a backbone reads, and what it reads."""
OPTIMISING = (*PENALTIES, "epochs", "learning_rate", "batch_size", "weight_decay")
TUNING = (*READING, *OPTIMISING)
COLUMNS = {"table": "numbers, categories or dates", "text": "text"}


@dataclass(frozen=True)
class Method:
    path: str
    family: Family
    hyperparameters: tuple[str, ...] = ()
    """Those of Recipe's numbers that change it."""
    _: KW_ONLY
    is_solved: bool = False
    """Whether it is quick enough to cross-validate."""
    epoch_cost: float = 0.0
    """The time of an epoch, in passes over the same rows through the frozen backbones."""
    can_warm_start: bool = False
    """Whether it can go on from a model of its own, which makes a refit cheap."""
    is_on_request: bool = False
    needs: Modality | None = None
    holds: str | None = None
    """What its model keeps of single rows."""
    ignores_inputs: bool = False
    memorises: bool = False
    """Whether it is always right on its training rows."""
    caches_frozen_blocks: bool = False
    reads_intermediates: bool = False
    fallback: str | None = None
    """The method to run if this one does not fit in memory."""
    teacher: str | None = None

    @property
    def module(self) -> ModuleType:
        return import_module(f"topwork.{self.path}")

    def obstacle(self, roles: Roles) -> str | None:
        """Why it cannot run on these columns."""
        if self.needs and self.needs not in roles.modalities:
            return f"there is no column of {COLUMNS[self.needs]}"
        if self.family != "baseline" and set(roles.modalities) == {"table"}:
            return "there is no column of text or images"
        return None


# Cheapest first: they run in this order, and a tie goes to the earlier.
# fmt: off
METHODS = {
    "constant": Method("baselines.constant", "baseline", is_solved=True, ignores_inputs=True),
    "linear": Method("baselines.linear", "baseline", (*PENALTIES, "degree"), is_solved=True),
    "knn": Method("baselines.knn", "baseline", is_solved=True, memorises=True,
                  holds="the features and label of every training row"),
    "mlp": Method("baselines.mlp", "baseline", (*OPTIMISING, "mlp_widths")),
    "trees": Method("baselines.trees", "baseline", needs="table"),
    "rnn": Method("baselines.rnn", "baseline", (*OPTIMISING, "max_tokens", "windows"),
                  is_on_request=True, needs="text",
                  holds="the tokens that recur in its training texts"),
    "probe": Method("finetune.methods.probe", "frozen", (*READING, *PENALTIES), is_solved=True),
    "svm": Method("finetune.methods.svm", "frozen", tuple(READING), is_solved=True,
                  reads_intermediates=True,
                  holds="the features of its training rows, or of a sample of very many"),
    "top": Method("finetune.methods.top", "fine-tuned", (*TUNING, "top_blocks"), epoch_cost=1.2,
                  can_warm_start=True, caches_frozen_blocks=True),
    "lora": Method("finetune.methods.lora", "fine-tuned", (*TUNING, "lora_rank"), epoch_cost=3,
                   can_warm_start=True, is_on_request=True),
    "full": Method("finetune.methods.full", "fine-tuned", TUNING, epoch_cost=3,
                   can_warm_start=True, fallback="lora"),
    "distil": Method("finetune.methods.distil", "distilled", (*TUNING, "student_blocks"),
                     epoch_cost=3, is_on_request=True, teacher="full"),
    "scratch": Method("baselines.scratch", "untrained", TUNING, epoch_cost=3, is_on_request=True),
}
# fmt: on
LINEAR_PROBE, LINEAR_BASELINE = "probe", "linear"
"""The quick ways to tell what the embeddings, and the raw features, are worth."""
KERNEL_PROBE = "svm"
"""The most that a frozen backbone gives, by which backbones are ranked."""


def in_order(names: Iterable[str]) -> tuple[str, ...]:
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
        if not (method.is_on_request or (method.needs and method.obstacle(roles)))
    ]
    if all(obstacles := [METHODS[name].obstacle(roles) for name in names]):
        raise InputError(f"{listed(names)} cannot run: {obstacles[0]}. Name another method.")
    return tuple(names)


def runnable(names: Iterable[str], roles: Roles) -> dict[str, Method]:
    return {name: METHODS[name] for name in names if not METHODS[name].obstacle(roles)}
