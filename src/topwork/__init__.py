"""Topwork: baselines and each depth of transfer learning, compared in one call."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from topwork.finetune.core.errors import InputError
    from topwork.finetune.core.recipe import Recipe
    from topwork.finetune.models.model import Model
    from topwork.service.api import Run, compare, evaluate, fit, plan
    from topwork.service.loading import load
    from topwork.service.report.writing import report
    from topwork.service.using import embed, export, predict

__all__ = [
    "InputError",
    "Model",
    "Recipe",
    "Run",
    "compare",
    "embed",
    "evaluate",
    "export",
    "fit",
    "load",
    "plan",
    "predict",
    "report",
]

# OpenMP's idle threads spin for milliseconds. On a busy machine they take the core that the thread
# they wait for needs, and small operations run many times slower. It reads these when it loads.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")
    os.environ.setdefault("KMP_BLOCKTIME", "0")

# Names are imported on first use, because PyTorch takes seconds to import.
_HOMES = {
    "InputError": "finetune.core.errors",
    "Model": "finetune.models.model",
    "Recipe": "finetune.core.recipe",
    "load": "service.loading",
    "report": "service.report.writing",
    **dict.fromkeys(["embed", "export", "predict"], "service.using"),
}


def __getattr__(name: str) -> object:
    if name == "__version__":
        return import_module("importlib.metadata").version("topwork")
    if name not in __all__:
        raise AttributeError(f"module 'topwork' has no attribute '{name}'")
    return getattr(import_module(f"topwork.{_HOMES.get(name, 'service.api')}"), name)


def __dir__() -> list[str]:
    return __all__
