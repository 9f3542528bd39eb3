"""Train the last blocks and the head, starting from the probe."""

import copy
from dataclasses import replace

from topwork.finetune.examples import Split
from topwork.finetune.features import Features
from topwork.finetune.fitted import Fitted
from topwork.finetune.methods import full, probe
from topwork.finetune.network import Network
from topwork.finetune.recipe import Recipe
from topwork.finetune.tasks import Task
from topwork.finetune.training.loop import train

build = probe.build


def fit(features: Features, split: Split, task: Task, recipe: Recipe) -> Fitted:
    start = probe.fit(features, split, task, recipe)
    backbone, _, inputs = features.pretrained()
    backbone, head = copy.deepcopy(backbone), copy.deepcopy(start.network.head)
    blocks = backbone.blocks[features.frozen_blocks() :]
    for block in blocks:
        block.requires_grad_()
    # The frozen blocks give the same output every epoch, so they run once where they can.
    cached = features.take_frozen_outputs()
    network = Network(cached.encoder(backbone) if cached else backbone, head)
    schedule = full.plan(inputs, split, recipe, backbone.learning_rate(len(blocks)))
    lesson = features.lesson(cached or inputs, split, task)
    with backbone.prepared_to_train(inputs, features.hardware):
        history, outputs = train(
            network, lesson, schedule, recipe, features.hardware, start.outputs
        )
    return replace(start, network=Network(backbone, head), outputs=outputs, history=history)
