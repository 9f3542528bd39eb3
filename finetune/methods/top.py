"""Train the last blocks and the head, starting from the probe."""

import copy

from topwork.finetune.methods.fine_tuning import fine_tune
from topwork.finetune.training.context import FitContext
from topwork.finetune.training.fitted import Fitted


def fit(context: FitContext) -> Fitted:
    features = context.features
    encoders = copy.deepcopy(features.pretrained(context.split, joined=True).encoders)
    for modality, backbone in encoders.backbones.items():
        for block in backbone.blocks[-features.backbones.top_blocks(modality) :]:
            block.requires_grad_()
    # The frozen blocks give the same output every epoch, so they run once where they can.
    return fine_tune(encoders, context, features.frozen_outputs())
