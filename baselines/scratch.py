"""The backbone's architecture from random weights: what it can do without its pretraining."""

import numpy as np
from torch import nn

from topwork.finetune.methods.fine_tuning import batch_size_for, lr_scale, prepared_to_train
from topwork.finetune.models.inference import outputs_of
from topwork.finetune.models.network import Encoders, LinearHead, Network
from topwork.finetune.training.context import FitContext
from topwork.finetune.training.fitted import Fitted
from topwork.finetune.training.loop import train
from topwork.finetune.training.schedule import Schedule

RATE_OVER_FULL = 2
FIRST_WEIGHTS_SPREAD = 0.01
MIN_STEPS = 800
MIN_EPOCHS = (4, 20)


def fit(context: FitContext) -> Fitted:
    split, recipe = context.split, context.recipe
    pretrained, preprocessor, inputs = context.features.pretrained(split, joined=True)
    hardware, data = context.hardware, context.data(inputs)
    encoders = Encoders({name: each.untrained() for name, each in pretrained.backbones.items()})
    head = LinearHead(
        outputs_of(encoders, inputs, np.arange(1), hardware).shape[1], context.task.width
    )
    nn.init.normal_(head.weight, std=FIRST_WEIGHTS_SPREAD)
    head.bias.detach().copy_(data.constant_output())
    network = Network(encoders, head).requires_grad_().to(hardware.device)
    batch_size = batch_size_for(inputs, split)
    rate = min(each.learning_rate(len(each.blocks)) for each in encoders.backbones.values())
    schedule = Schedule.planned(
        recipe,
        len(split.train),
        batch_size=batch_size,
        learning_rate=RATE_OVER_FULL * rate * lr_scale(recipe.batch_size or batch_size),
        steps=MIN_STEPS,
        epochs=MIN_EPOCHS,
    )
    with prepared_to_train(encoders, inputs, hardware):
        history, outputs = train(network, data, schedule, context)
    for name, buffer in network.named_buffers():
        if name.endswith("num_batches_tracked"):  # Nothing reads it, and no checkpoint holds it.
            buffer.zero_()
    return Fitted(preprocessor, network, outputs, history=history)
