"""A linear head on the frozen embeddings."""

from topwork.finetune.encoding.inputs import Settings
from topwork.finetune.examples import Split
from topwork.finetune.features import Features
from topwork.finetune.fitted import Fitted
from topwork.finetune.network import Head, LinearHead, Network
from topwork.finetune.recipe import Recipe
from topwork.finetune.tasks import Task
from topwork.finetune.training.linear import solve_head
from topwork.finetune.trials import Choice


def build(task: Task, settings: Settings) -> Head:
    return LinearHead(outputs=task.width, **settings)


def fit(
    features: Features,
    split: Split,
    task: Task,
    recipe: Recipe,
    settled: Choice,
    *,
    joined: bool = False,
) -> Fitted:
    encoders, preprocessor, _ = features.pretrained(split, joined=joined)
    lesson = features.lesson(features.embeddings(split, joined=joined), split, task, settled)
    # Fine-tuning starts from this head, so it is solved once for all.
    penalties = recipe.l1, recipe.l2, settled.get("l2")
    head, outputs, search = features.once(
        ("probe", joined and features.has_pairs, split.train.tobytes(), penalties),
        lambda: solve_head(lesson, recipe, features.hardware, per_column=True),
    )
    return Fitted(preprocessor, Network(encoders, head), outputs, search)
