"""Train every weight, starting from the probe."""

import copy
from dataclasses import replace

import numpy as np

from topwork.finetune.encoding.inputs import Inputs
from topwork.finetune.examples import Split
from topwork.finetune.features import Features
from topwork.finetune.fitted import Fitted
from topwork.finetune.methods import probe
from topwork.finetune.network import Network
from topwork.finetune.recipe import Recipe
from topwork.finetune.tasks import Task
from topwork.finetune.training.loop import train
from topwork.finetune.training.schedule import Schedule

BATCH_TOKENS = 2_048
BATCH_SIZES = (8, 64)
FEWEST_BATCHES = 64
"""A small set gets small batches, which make more steps from the same work."""
STEPS = 300
EPOCHS = (2, 10)
"""One epoch was a point behind two on validation rows, even with over a hundred steps."""

build = probe.build


def fit(features: Features, split: Split, task: Task, recipe: Recipe) -> Fitted:
    start = probe.fit(features, split, task, recipe)
    backbone, _, inputs = features.pretrained()
    backbone = copy.deepcopy(backbone).requires_grad_()
    network = Network(backbone, copy.deepcopy(start.network.head))
    schedule = plan(inputs, split, recipe, backbone.learning_rate(len(backbone.blocks)))
    lesson = features.lesson(inputs, split, task)
    with backbone.prepared_to_train(inputs, features.hardware):
        history, outputs = train(
            network, lesson, schedule, recipe, features.hardware, start.outputs
        )
    return replace(start, network=network, outputs=outputs, history=history)


def plan(inputs: Inputs, split: Split, recipe: Recipe, learning_rate: float) -> Schedule:
    rows = len(split.train)
    size = min(BATCH_TOKENS / inputs.sizes[split.train].mean(), rows / FEWEST_BATCHES)
    batch_size = int(np.clip(2 ** np.floor(np.log2(size)), *BATCH_SIZES))
    # Fewer rows give a noisier gradient, which calls for shorter steps.
    learning_rate *= min(1, (recipe.batch_size or batch_size) / BATCH_SIZES[1]) ** 0.5
    return Schedule.planned(
        recipe, rows, batch_size=batch_size, learning_rate=learning_rate, steps=STEPS, epochs=EPOCHS
    )
