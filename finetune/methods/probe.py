"""A linear head on the frozen embeddings."""

from topwork.finetune.models.network import Network
from topwork.finetune.training.context import FitContext
from topwork.finetune.training.fitted import Fitted
from topwork.finetune.training.linear import solve_head


def fit(context: FitContext, *, joined: bool = False) -> Fitted:
    features, split, recipe = context.features, context.split, context.recipe
    encoders, preprocessor, _ = features.pretrained(split, joined=joined)
    data = context.data(features.embeddings(split, joined=joined))
    # Fine-tuning starts from this head, so it is solved once for all.
    penalties = recipe.l1, recipe.l2, context.fixed_params.get("l2")
    head, outputs, search = features.once(
        ("probe", joined and features.has_pairs, split.train.tobytes(), penalties),
        lambda: solve_head(data, context, per_column=True),
    )
    return Fitted(preprocessor, Network(encoders, head), outputs, search)
