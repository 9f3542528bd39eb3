"""Logistic or ridge regression on the raw features."""

from topwork.finetune.models.network import Network
from topwork.finetune.training.context import FitContext
from topwork.finetune.training.fitted import Fitted
from topwork.finetune.training.linear import solve_head


def fit(context: FitContext) -> Fitted:
    preprocessor, inputs = context.features.raw(context.split, degree=context.recipe.degree)
    data = context.data(inputs)
    head, outputs, search = solve_head(data, context, per_column=False)
    return Fitted(preprocessor, Network(None, head), outputs, search)
