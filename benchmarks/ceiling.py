"""The share of this CPU's best matrix-product rate that a training step of full reaches."""

import argparse
import time
import timeit
from pathlib import Path

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from topwork.finetune.backbones.hardware import HALF_TYPES, Hardware
from topwork.finetune.backbones.tensors import to_device
from topwork.finetune.core.recipe import Recipe
from topwork.finetune.encoding.inputs import Augmentation
from topwork.finetune.features import preparation
from topwork.finetune.methods.fine_tuning import plan, prepared_to_train
from topwork.finetune.models.network import LinearHead, Network
from topwork.finetune.training.batching import shuffled
from topwork.finetune.training.step import TrainStep
from topwork.service.experiment.training import context_for

WARM_UP_STEPS, TIMED_STEPS = 2, 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--backbone")
    arguments = parser.parse_args()
    hardware = Hardware.choose("cpu")
    reached = training_rate(arguments.data, Recipe(backbone=arguments.backbone), hardware)
    best = max(product_rate(side, hardware) for side in (512, 1024, 2048))
    print(
        f"{reached / 1e9:.0f} of {best / 1e9:.0f} GFLOP/s in {hardware.precision}: "
        f"{reached / best:.0%}"
    )


def product_rate(side: int, hardware: Hardware) -> float:
    matrix = torch.randn(side, side, dtype=HALF_TYPES.get(hardware.precision))
    return 2 * side**3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=20))


def training_rate(path: Path, recipe: Recipe, hardware: Hardware) -> float:
    """The operations that PyTorch counts, which leave out fused attention, over whole steps."""
    context = context_for(preparation.prepare(path, recipe), recipe, hardware)
    split, task = context.split, context.task
    encoders, _, inputs = context.features.pretrained(split)
    (backbone,) = encoders.backbones.values()
    one_row = to_device(inputs.batch(np.arange(1)), hardware.device)
    head = LinearHead(encoders(one_row).shape[1], task.width)
    torch.nn.init.normal_(head.weight, std=0.01)
    network = Network(encoders, head).requires_grad_()
    schedule = plan(max(backbone.rates().values()), inputs, split, recipe)
    batches = shuffled(inputs, split.train, schedule.batch_size, np.random.default_rng(0))

    def take(steps: int) -> None:
        noise = Augmentation(np.random.default_rng(0), augment=False)
        for rows in batches[:steps]:
            train_step.step(inputs, context.targets, rows, noise)

    with prepared_to_train(encoders, inputs, hardware):
        train_step = TrainStep(network, task.loss, schedule, recipe, hardware, {})
        take(WARM_UP_STEPS)
        started = time.perf_counter()
        take(TIMED_STEPS)
        seconds = time.perf_counter() - started
        with FlopCounterMode(display=False) as counter:  # Counting slows the steps down.
            take(TIMED_STEPS)
    return counter.get_total_flops() / seconds


if __name__ == "__main__":
    main()
