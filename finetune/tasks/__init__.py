"""Kinds of target, one file each. No code outside this folder branches on the kind."""

from topwork.finetune.tasks.base import Targets, Task, ValidationScore
from topwork.finetune.tasks.binary import Binary
from topwork.finetune.tasks.classification import Classification
from topwork.finetune.tasks.inference import infer
from topwork.finetune.tasks.label_sets import LabelSets
from topwork.finetune.tasks.probability import Probability
from topwork.finetune.tasks.regression import Regression

__all__ = ["KINDS", "Targets", "Task", "ValidationScore", "infer"]

KINDS: dict[str, type[Task]] = {
    "classes": Classification,
    "two classes": Binary,
    "label sets": LabelSets,
    "quantities": Regression,
    "probabilities": Probability,
}
"""By their names in a saved model."""
