"""Logistic or ridge regression on the raw features."""

from topwork.finetune.examples import Split
from topwork.finetune.features import Features
from topwork.finetune.fitted import Fitted
from topwork.finetune.methods import probe
from topwork.finetune.network import Network
from topwork.finetune.recipe import Recipe
from topwork.finetune.tasks import Task
from topwork.finetune.training.linear import solve_head
from topwork.finetune.trials import Choice

build = probe.build


def fit(features: Features, split: Split, task: Task, recipe: Recipe, settled: Choice) -> Fitted:
    preprocessor, inputs = features.raw(split)
    lesson = features.lesson(inputs, split, task, settled)
    head, outputs, search = solve_head(lesson, recipe, features.hardware, per_column=False)
    return Fitted(preprocessor, Network(None, head), outputs, search)
