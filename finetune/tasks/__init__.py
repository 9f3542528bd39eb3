"""Kinds of target, one file each. No code outside this folder branches on the kind."""

import numpy as np

from topwork.finetune.recipe import Recipe
from topwork.finetune.tasks.base import Judgement, Task
from topwork.finetune.tasks.classification import Classification

__all__ = ["KINDS", "Judgement", "Task", "infer_task"]

KINDS: dict[str, type[Task]] = {"classification": Classification}


def infer_task(labels: np.ndarray, column: str, recipe: Recipe) -> Task:
    """The task that the training labels pose."""
    return Classification.from_labels(labels, column, recipe)
