"""Train every weight, starting from the probe."""

import copy

from topwork.finetune.methods.fine_tuning import fine_tune
from topwork.finetune.training.context import FitContext
from topwork.finetune.training.fitted import Fitted


def fit(context: FitContext) -> Fitted:
    features, split = context.features, context.split

    def train() -> Fitted:
        encoders = copy.deepcopy(features.pretrained(split, joined=True).encoders).requires_grad_()
        return fine_tune(encoders, context)

    if not features.sharing.teacher:
        return train()
    own = context.recipe.model_copy(update={"student_blocks": None})
    return features.once(("full", split.train.tobytes(), own, *context.fixed_params.items()), train)
