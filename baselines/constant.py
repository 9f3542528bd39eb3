"""Ignore the input, and predict the class frequencies or the mean: the floor under the rest."""

import torch
from torch import Tensor

from topwork.finetune.encoding.bags import Matrix
from topwork.finetune.encoding.inputs import Settings
from topwork.finetune.examples import Split
from topwork.finetune.features import Features
from topwork.finetune.fitted import Fitted
from topwork.finetune.network import Head, Network
from topwork.finetune.recipe import Recipe
from topwork.finetune.tasks import Task
from topwork.finetune.trials import Choice


class Constant(Head):
    output: Tensor

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.register_buffer("output", torch.zeros(outputs))

    def forward(self, features: Matrix) -> Tensor:
        return self.output.expand(features.shape[0], -1)


def build(task: Task, settings: Settings) -> Head:
    return Constant(outputs=task.width, **settings)


def fit(features: Features, split: Split, task: Task, recipe: Recipe, settled: Choice) -> Fitted:
    preprocessor, inputs = features.raw(split)
    head = Constant(task.width)
    head.output = features.lesson(inputs, split, task, settled).constant_output()
    outputs = head.output.expand(len(split.validation), -1)
    return Fitted(preprocessor, Network(None, head), outputs, needs_calibration=False)
