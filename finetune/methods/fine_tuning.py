"""What top and full share: train a backbone's unfrozen weights, starting from the probe."""

import copy
from dataclasses import replace

import numpy as np

from topwork.finetune.backbones.base import Backbone
from topwork.finetune.backbones.frozen import FrozenOutputs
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
FEWEST_STEPS = 200
FEWEST_EPOCHS = (2, 6)
"""The first epoch can leave the loss no lower than the probe's, and the second gain much."""


def fine_tune(
    backbone: Backbone,
    features: Features,
    split: Split,
    task: Task,
    recipe: Recipe,
    cached: FrozenOutputs | None = None,
) -> Fitted:
    start, inputs = probe.fit(features, split, task, recipe), features.pretrained().inputs
    head = copy.deepcopy(start.network.head)
    network = Network(cached.encoder(backbone) if cached else backbone, head)
    lesson = features.lesson(cached or inputs, split, task)
    schedule = plan(backbone, inputs, split, recipe)
    with backbone.prepared_to_train(inputs, features.hardware):
        history, outputs = train(
            network, lesson, schedule, recipe, features.hardware, start.outputs
        )
    return replace(start, network=Network(backbone, head), outputs=outputs, history=history)


def plan(backbone: Backbone, inputs: Inputs, split: Split, recipe: Recipe) -> Schedule:
    rows = len(split.train)
    size = min(BATCH_TOKENS / inputs.sizes[split.train].mean(), rows / FEWEST_BATCHES)
    batch_size = int(np.clip(2 ** np.floor(np.log2(size)), *BATCH_SIZES))
    trained = sum(next(block.parameters()).requires_grad for block in backbone.blocks)
    # Fewer rows give a noisier gradient, which calls for shorter steps.
    caution = min(1, (recipe.batch_size or batch_size) / BATCH_SIZES[1]) ** 0.5
    return Schedule.planned(
        recipe,
        rows,
        batch_size=batch_size,
        learning_rate=backbone.learning_rate(trained) * caution,
        steps=FEWEST_STEPS,
        epochs=FEWEST_EPOCHS,
    )
