"""Train the last blocks and the head, starting from the probe."""

from topwork.finetune.methods.fine_tuning import fine_tune, starting_encoders
from topwork.finetune.training.context import FitContext
from topwork.finetune.training.fitted import Fitted


def fit(context: FitContext) -> Fitted:
    features, encoders = context.features, starting_encoders(context)
    for modality, backbone in encoders.backbones.items():
        for block in backbone.blocks[-features.backbones.top_blocks(modality) :]:
            block.requires_grad_()
    # The frozen blocks give the same output every epoch, so they run once where they can.
    return fine_tune(encoders, context, {} if context.warm_start else features.frozen_outputs())
