"""Ignore the input, and predict the class frequencies or the mean: the floor under the rest."""

import torch
from torch import Tensor

from topwork.finetune.backbones.tensors import Matrix
from topwork.finetune.encoding.inputs import Settings
from topwork.finetune.models.network import Head, Network
from topwork.finetune.tasks import Task
from topwork.finetune.training.context import FitContext
from topwork.finetune.training.fitted import Fitted


class Constant(Head):
    output: Tensor

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.register_buffer("output", torch.zeros(outputs))

    def forward(self, features: Matrix) -> Tensor:
        return self.output.expand(features.shape[0], -1)


def build(task: Task, settings: Settings) -> Head:
    return Constant(outputs=task.width, **settings)


def fit(context: FitContext) -> Fitted:
    split = context.split
    preprocessor, inputs = context.features.raw(split)
    head = Constant(context.task.width)
    head.output = context.data(inputs).constant_output()
    outputs = head.output.expand(len(split.validation), -1)
    return Fitted(preprocessor, Network(None, head), outputs, needs_calibration=False)
