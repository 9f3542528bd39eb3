"""The backbone's architecture from random weights: what it can do without its pretraining."""

import numpy as np
from torch import nn

from topwork.finetune.examples import Split
from topwork.finetune.features import Features
from topwork.finetune.fitted import Fitted
from topwork.finetune.methods import probe
from topwork.finetune.methods.fine_tuning import batch_size_for, caution, prepared_to_train
from topwork.finetune.network import Encoders, LinearHead, Network
from topwork.finetune.recipe import Recipe
from topwork.finetune.tasks import Task
from topwork.finetune.training.inference import outputs_of
from topwork.finetune.training.loop import train
from topwork.finetune.training.schedule import Schedule
from topwork.finetune.trials import Choice

RATE_OVER_FULL = 2
FIRST_WEIGHTS_SPREAD = 0.01
FEWEST_STEPS = 800
FEWEST_EPOCHS = (4, 20)

build = probe.build


def fit(features: Features, split: Split, task: Task, recipe: Recipe, settled: Choice) -> Fitted:
    pretrained, preprocessor, inputs = features.pretrained(split, joined=True)
    hardware, lesson = features.hardware, features.lesson(inputs, split, task, settled)
    encoders = Encoders({name: each.untrained() for name, each in pretrained.backbones.items()})
    head = LinearHead(outputs_of(encoders, inputs, np.arange(1), hardware).shape[1], task.width)
    nn.init.normal_(head.weight, std=FIRST_WEIGHTS_SPREAD)
    head.bias.detach().copy_(lesson.constant_output())
    network = Network(encoders, head).requires_grad_().to(hardware.device)
    batch_size = batch_size_for(inputs, split)
    rate = min(each.learning_rate(len(each.blocks)) for each in encoders.backbones.values())
    schedule = Schedule.planned(
        recipe,
        len(split.train),
        batch_size=batch_size,
        learning_rate=RATE_OVER_FULL * rate * caution(recipe.batch_size or batch_size),
        steps=FEWEST_STEPS,
        epochs=FEWEST_EPOCHS,
    )
    with prepared_to_train(encoders, inputs, hardware):
        history, outputs = train(network, lesson, schedule, recipe, hardware)
    for name, buffer in network.named_buffers():
        if name.endswith("num_batches_tracked"):  # Nothing reads it, and no checkpoint holds it.
            buffer.zero_()
    return Fitted(preprocessor, network, outputs, history=history)
