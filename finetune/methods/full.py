"""Train every weight, starting from the probe."""

from topwork.finetune.methods.fine_tuning import fine_tune, starting_encoders
from topwork.finetune.training.context import FitContext
from topwork.finetune.training.fitted import Fitted


def fit(context: FitContext) -> Fitted:
    features, split = context.features, context.split

    def train() -> Fitted:
        return fine_tune(starting_encoders(context).requires_grad_(), context)

    if not features.sharing.teacher:
        return train()
    own = context.recipe.model_copy(update={"student_blocks": None})
    return features.once(("full", split.train.tobytes(), own, *context.fixed_params.items()), train)
