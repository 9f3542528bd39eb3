"""What top and full share: train the backbones' unfrozen weights, starting from a solved head."""

import copy
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from topwork.finetune.backbones.frozen import FrozenOutputs
from topwork.finetune.encoding.inputs import Inputs
from topwork.finetune.encoding.rows import Apart
from topwork.finetune.examples import Modality, Split
from topwork.finetune.features import Features
from topwork.finetune.fitted import Fitted
from topwork.finetune.methods import probe
from topwork.finetune.network import Encoders, Network
from topwork.finetune.recipe import Recipe
from topwork.finetune.tasks import Task
from topwork.finetune.training.loop import train
from topwork.finetune.training.schedule import Schedule

BATCH_TOKENS = 2_048
BATCH_SIZES = (8, 64)
FEWEST_BATCHES = 64
"""A small set gets small batches, which make more steps from the same work."""
PAIR_RATE_SHARE = 1 / 4
"""How two texts compare is mostly known from pretraining, and longer steps unlearn it."""
FEWEST_STEPS = 200
FEWEST_EPOCHS = (2, 6)
"""The first epoch can leave the loss no lower than the probe's, and the second gain much."""


def fine_tune(
    encoders: Encoders,
    features: Features,
    split: Split,
    task: Task,
    recipe: Recipe,
    cached: Mapping[Modality, FrozenOutputs],
) -> Fitted:
    start = probe.fit(features, split, task, recipe, joined=True)
    inputs, backbones = features.pretrained(split, joined=True).inputs, encoders.backbones
    head = copy.deepcopy(start.network.head)
    resumed = {name: cache.encoder(backbones[name]) for name, cache in cached.items()}
    network = Network(Encoders({**backbones, **resumed}), head)
    lesson = features.lesson(Apart({**inputs.parts, **cached}), split, task)
    with ExitStack() as stack:
        for name, backbone in backbones.items():
            stack.enter_context(backbone.prepared_to_train(inputs.parts[name], features.hardware))
        rates = {w: rate for each in backbones.values() for w, rate in each.rates().items()}
        highest = max(rates.values())
        shares = {weight: rate / highest for weight, rate in rates.items()}
        schedule = plan(
            highest * (PAIR_RATE_SHARE if features.has_pairs else 1), inputs, split, recipe
        )
        history, outputs = train(
            network, lesson, schedule, recipe, features.hardware, start.outputs, shares
        )
    return replace(start, network=Network(encoders, head), outputs=outputs, history=history)


def plan(rate: float, inputs: Inputs, split: Split, recipe: Recipe) -> Schedule:
    """`rate` is for the largest batches."""
    rows = len(split.train)
    size = min(BATCH_TOKENS / inputs.sizes[split.train].mean(), rows / FEWEST_BATCHES)
    batch_size = int(np.clip(2 ** np.floor(np.log2(size)), *BATCH_SIZES))
    # Fewer rows give a noisier gradient, which calls for shorter steps.
    caution = min(1, (recipe.batch_size or batch_size) / BATCH_SIZES[1]) ** 0.5
    return Schedule.planned(
        recipe,
        rows,
        batch_size=batch_size,
        learning_rate=rate * caution,
        steps=FEWEST_STEPS,
        epochs=FEWEST_EPOCHS,
    )
