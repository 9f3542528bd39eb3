"""Train the last blocks and the head, starting from the probe."""

import copy

from topwork.finetune.examples import Split
from topwork.finetune.features import Features
from topwork.finetune.fitted import Fitted
from topwork.finetune.methods import probe
from topwork.finetune.methods.fine_tuning import fine_tune
from topwork.finetune.recipe import Recipe
from topwork.finetune.tasks import Task
from topwork.finetune.trials import Choice

build = probe.build


def fit(features: Features, split: Split, task: Task, recipe: Recipe, settled: Choice) -> Fitted:
    encoders = copy.deepcopy(features.pretrained(split, joined=True).encoders)
    for modality, backbone in encoders.backbones.items():
        for block in backbone.blocks[-features.shelf.top_blocks(modality) :]:
            block.requires_grad_()
    # The frozen blocks give the same output every epoch, so they run once where they can.
    return fine_tune(encoders, features, split, task, recipe, settled, features.frozen_outputs())
