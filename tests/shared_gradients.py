"""For test_devices.py to run in a network namespace: two processes against one."""

import copy
import sys

import numpy as np
import torch

from tests import samples
from topwork.finetune import team
from topwork.finetune.backbones.hardware import Hardware
from topwork.finetune.core.recipe import Recipe
from topwork.finetune.encoding.inputs import Augmentation
from topwork.finetune.features import preparation
from topwork.finetune.methods import probe
from topwork.finetune.models.inference import outputs_of
from topwork.finetune.training.schedule import Schedule
from topwork.finetune.training.step import TrainStep
from topwork.service.experiment.training import context_for

BATCH_SIZES, ROWS = (7, 1), np.arange(130) % 48


def main(backbone):
    cpu, recipe = Hardware.choose("cpu", "fp32"), Recipe(backbone=backbone, l2=0.1)
    data = preparation.prepare(samples.pictures(), recipe)
    context = context_for(data, recipe, cpu)
    inputs, truth = context.features.pretrained(context.split).inputs, context.targets
    start = probe.fit(context).network.requires_grad_()

    def gradients_and_outputs():
        network = copy.deepcopy(start)
        train_step = TrainStep(network, data.task.loss, Schedule(1, 1, 7, 0.1), recipe, cpu, {})
        with train_step.sharing():
            for size in BATCH_SIZES:
                noise = Augmentation(np.random.default_rng(0), augment=True)
                train_step._backward(inputs, truth, np.arange(size), noise)
                yield torch.cat(
                    [w.grad.flatten() for w in train_step.weights if w.grad is not None]
                )
                network.zero_grad()
        yield outputs_of(network, inputs, ROWS, cpu)

    alone, own_rows = list(gradients_and_outputs()), []
    start.encoder.register_forward_hook(lambda _, __, output: own_rows.append(len(output)))
    with team.of(2, cpu):
        for shared, expected in zip(gradients_and_outputs(), alone, strict=True):
            assert (shared - expected).norm() < 1e-4 * expected.norm()
    assert own_rows[:2] == [4, 1]
    assert sum(own_rows[2:]) < len(ROWS)


if __name__ == "__main__":
    main(sys.argv[1])
