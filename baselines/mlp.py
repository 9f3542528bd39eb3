"""A ReLU network from random weights, trained by the same loop as the pretrained ones."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from topwork.finetune.backbones.tensors import Matrix, to_device
from topwork.finetune.encoding.inputs import Settings
from topwork.finetune.models.network import Head, LinearHead, Network
from topwork.finetune.tasks import Task
from topwork.finetune.training.context import FitContext
from topwork.finetune.training.fitted import Fitted
from topwork.finetune.training.loop import train
from topwork.finetune.training.schedule import Schedule

DROPOUT = 0.3
FIRST_WEIGHTS_SPREAD = 0.01
"""Small, so that a term which training seldom sees adds little noise."""
LEARNING_RATE = 3e-3
BATCH_SIZES = (16, 256)
MIN_STEPS = 400
MIN_EPOCHS = (4, 40)
ROWS_TO_SCALE_BY = 10_000


class Perceptron(Head):
    def __init__(self, features: int, widths: Sequence[int], outputs: int) -> None:
        super().__init__(features=features, widths=widths)
        self.first = LinearHead(features, widths[0])
        self.rest = nn.Sequential()
        for width, next_width in pairwise([*widths, outputs]):
            self.rest.extend(
                nn.Sequential(nn.ReLU(), nn.Dropout(DROPOUT), nn.Linear(width, next_width))
            )

    def forward(self, features: Matrix) -> Tensor:
        outputs: Tensor = self.rest(self.first(features))
        return outputs


def build(task: Task, settings: Settings) -> Head:
    return Perceptron(outputs=task.width, **settings)


def fit(context: FitContext) -> Fitted:
    split, recipe = context.split, context.recipe
    preprocessor, inputs = context.features.raw(split)
    rows = len(split.train)
    sample = to_device(
        inputs.batch(split.train[:: rows // ROWS_TO_SCALE_BY + 1]), torch.device("cpu")
    )
    head = Perceptron(sample.shape[1], recipe.mlp_widths, context.task.width)
    head.first.scaler.fit(sample, per_column=False)
    nn.init.normal_(head.first.weight, std=FIRST_WEIGHTS_SPREAD)
    data = context.data(inputs)
    # Rare labels would otherwise spend the first epochs learning how rare they are.
    head.get_parameter(f"rest.{len(head.rest) - 1}.bias").detach().copy_(data.constant_output())
    network = Network(None, head).to(context.hardware.device)
    batch_size = min(max(rows // 32, BATCH_SIZES[0]), BATCH_SIZES[1])
    schedule = Schedule.planned(
        recipe,
        rows,
        batch_size=batch_size,
        learning_rate=LEARNING_RATE,
        steps=MIN_STEPS,
        epochs=MIN_EPOCHS,
    )
    history, outputs = train(network, data, schedule, context)
    return Fitted(preprocessor, network, outputs, history=history)
