"""Train every weight, starting from the probe."""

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
    def train() -> Fitted:
        encoders = copy.deepcopy(features.pretrained(split, joined=True).encoders).requires_grad_()
        return fine_tune(encoders, features, split, task, recipe, settled)

    if "distil" not in recipe.methods:
        return train()
    # It is kept to be the teacher.
    own = recipe.model_copy(update={"student_blocks": None})
    return features.once(("full", split.train.tobytes(), own, *settled.items()), train)
