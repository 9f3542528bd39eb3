"""What top, lora and full share: train the unfrozen weights, starting from a solved head."""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import MappingProxyType

import numpy as np

from topwork.finetune.backbones.frozen import FrozenOutputs
from topwork.finetune.backbones.hardware import Hardware
from topwork.finetune.core.recipe import Recipe
from topwork.finetune.data.examples import Modality, Split
from topwork.finetune.encoding.inputs import Inputs
from topwork.finetune.encoding.rows import MultiModalInputs
from topwork.finetune.methods import probe
from topwork.finetune.models.network import Encoders, Network
from topwork.finetune.training.context import FitContext
from topwork.finetune.training.fitted import Fitted
from topwork.finetune.training.loop import train
from topwork.finetune.training.schedule import Schedule

BATCH_TOKENS = 2_048
BATCH_SIZES = (8, 64)
MIN_BATCHES = 64
"""A small set gets small batches, which make more steps from the same work."""
PAIR_LR_SCALE = 1 / 4
"""How two texts compare is mostly known from pretraining, and longer steps unlearn it."""
MIN_STEPS = 200
MIN_EPOCHS = (2, 6)
"""The first epoch can leave the loss no lower than the probe's, and the second gain much."""


def starting_encoders(context: FitContext) -> Encoders:
    """A frozen copy of the pretrained ones, or of those of a warm start."""
    earlier = context.warm_start and context.warm_start.network.encoder
    encoders = earlier or context.features.pretrained(context.split, joined=True).encoders
    return copy.deepcopy(encoders).requires_grad_(False)


def fine_tune(
    encoders: Encoders,
    context: FitContext,
    cached: Mapping[Modality, FrozenOutputs] = MappingProxyType({}),
    rate: float | None = None,
) -> Fitted:
    """`rate` replaces the backbones' own learning rate. The head keeps theirs."""
    features, split, recipe = context.features, context.split, context.recipe
    start = context.warm_start or probe.fit(context, joined=True)
    inputs, backbones = features.pretrained(split, joined=True).inputs, encoders.backbones
    head = copy.deepcopy(start.network.head).requires_grad_()
    resumed = {name: cache.encoder(backbones[name]) for name, cache in cached.items()}
    network = Network(Encoders({**backbones, **resumed}), head)
    data = context.data(MultiModalInputs({**inputs.parts, **cached}))
    with prepared_to_train(encoders, inputs, context.hardware):
        rates = {w: own for each in backbones.values() for w, own in each.rates().items()}
        highest = max(rates.values())
        lr_scales = {weight: own / highest for weight, own in rates.items()}
        lr_scales |= dict.fromkeys(head.parameters(), highest / (rate or highest))
        rate = (rate or highest) * (PAIR_LR_SCALE if features.has_pairs else 1)
        schedule = plan(rate, inputs, split, recipe)
        history, outputs = train(network, data, schedule, context, start.outputs, lr_scales)
    return replace(start, network=Network(encoders, head), outputs=outputs, history=history)


@contextmanager
def prepared_to_train(
    encoders: Encoders, inputs: MultiModalInputs, hardware: Hardware
) -> Iterator[None]:
    with ExitStack() as stack:
        for name, backbone in encoders.backbones.items():
            stack.enter_context(backbone.prepared_to_train(inputs.parts[name], hardware))
        yield


def plan(rate: float, inputs: Inputs, split: Split, recipe: Recipe) -> Schedule:
    """`rate` is for the largest batches."""
    batch_size = batch_size_for(inputs, split)
    return Schedule.planned(
        recipe,
        len(split.train),
        batch_size=batch_size,
        learning_rate=rate * lr_scale(recipe.batch_size or batch_size),
        steps=MIN_STEPS,
        epochs=MIN_EPOCHS,
    )


def batch_size_for(inputs: Inputs, split: Split) -> int:
    size = min(BATCH_TOKENS / inputs.sizes[split.train].mean(), len(split.train) / MIN_BATCHES)
    return int(np.clip(2 ** np.floor(np.log2(size)), *BATCH_SIZES))


def lr_scale(batch_size: int) -> float:
    """Fewer rows give a noisier gradient, which calls for shorter steps."""
    return math.sqrt(min(1, batch_size / BATCH_SIZES[1]))
