"""The one training loop, for mlp, top and full."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from torch import Tensor

from topwork.finetune.encoding.inputs import Noise
from topwork.finetune.events import tracked
from topwork.finetune.examples import Rows
from topwork.finetune.fitted import Epoch, History
from topwork.finetune.hardware import Hardware
from topwork.finetune.network import Network
from topwork.finetune.recipe import Recipe
from topwork.finetune.training.batching import shuffled
from topwork.finetune.training.inference import outputs_of
from topwork.finetune.training.lesson import Lesson
from topwork.finetune.training.schedule import Schedule
from topwork.finetune.training.stepper import Stepper


def train(
    network: Network,
    lesson: Lesson,
    schedule: Schedule,
    recipe: Recipe,
    hardware: Hardware,
    start: Tensor | None = None,
    shares: Mapping[Tensor, float] | None = None,
) -> tuple[History, Tensor]:
    """Train, and leave the network at its best epoch. Return that epoch's validation outputs.

    `start` is the network's validation outputs before training, if it is to count as epoch 0.
    `shares` gives some weights only a share of the learning rate.
    """
    stepper = Stepper(network, lesson.task, schedule, recipe, hardware, shares or {})
    best = _Best(stepper.weights, lesson)
    epochs = [] if start is None else [best.consider(0, start, None, 0.0)]
    for number, batches, noise in _stretches(lesson, schedule, recipe):
        started = time.perf_counter()
        network.train()
        for rows in tracked(_stage(number, schedule), batches):
            stepper.step(lesson.inputs.batch(rows, noise), lesson.emphasised.take(rows))
        loss = stepper.take_loss()
        with stepper.averaged():
            outputs = outputs_of(network, lesson.inputs, lesson.split.validation, hardware)
            epochs.append(best.consider(number, outputs, loss, time.perf_counter() - started))
        if schedule.is_enough(
            {each.number: each.validation_loss for each in epochs if each.number}
        ):
            break
    best.restore()
    return History(schedule, epochs, best.epoch), best.outputs


def _stage(epochs_done: float, schedule: Schedule) -> str:
    lengths = dict.fromkeys([schedule.fewest_epochs, schedule.most_epochs])
    return f"epoch {epochs_done:g} of {' to '.join(map(str, lengths))}"


def _stretches(
    lesson: Lesson, schedule: Schedule, recipe: Recipe
) -> Iterator[tuple[float, list[Rows], Noise]]:
    """The batches between one check and the next, and the epochs done at the end of them."""
    for epoch in range(1, schedule.most_epochs + 1):
        noise = Noise(np.random.default_rng([recipe.seed, epoch]), recipe.augment)
        batches = shuffled(lesson.inputs, lesson.split.train, schedule.batch_size, noise.rng)
        half = len(batches) // 2 if schedule.checks_halfway(epoch) else 0
        if half:
            yield epoch - 0.5, batches[:half], noise
        yield epoch, batches[half:], noise


class _Best:
    """The trained weights as they were at the best epoch so far."""

    outputs: Tensor

    def __init__(self, weights: Sequence[Tensor], lesson: Lesson) -> None:
        self._weights, self._judge = weights, lesson.judge
        self._kept: list[Tensor] = []
        self._rank = (-math.inf, -math.inf)
        self.epoch = 0.0

    def consider(self, number: float, outputs: Tensor, loss: float | None, seconds: float) -> Epoch:
        judgement = self._judge(outputs)
        if judgement.rank > self._rank:
            self.epoch, self.outputs, self._rank = number, outputs, judgement.rank
            self._kept.clear()
            self._kept += [weight.detach().clone() for weight in self._weights]
        return Epoch(number, loss, judgement.loss, judgement.score, seconds)

    def restore(self) -> None:
        for weight, kept in zip(self._weights, self._kept, strict=True):
            weight.detach().copy_(kept)
