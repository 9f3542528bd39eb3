"""The one training loop, for every method that learns by gradient steps."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from topwork.finetune import deadline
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

CHECK_OVER_STEP = 0.45
"""At most what a validation row costs, as a share of a training row."""


class Stretch(NamedTuple):
    """The batches between one check and the next."""

    batches: list[Rows]
    noise: Noise
    start: float
    end: float
    """In epochs."""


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
    If the lesson has settled the epochs, it trains for so many and keeps the last.
    """
    stepper = Stepper(network, lesson.loss, schedule, recipe, hardware, shares or {})
    best = _Best(stepper.state, lesson)
    epochs = [] if start is None else [best.consider(0, start, None, 0.0)]
    is_enough, is_out_of_time = False, False
    seconds_to_go_on = -math.inf
    for stretch in _stretches(lesson, schedule, recipe):
        if is_out_of_time := deadline.left() < seconds_to_go_on:
            break
        started = time.perf_counter()
        network.train()
        number, seconds_to_go_on = _step_through(stretch, stepper, lesson, schedule)
        loss = stepper.take_loss()
        with stepper.averaged():
            outputs = outputs_of(network, lesson.inputs, lesson.split.validation, hardware)
            epochs.append(best.consider(number, outputs, loss, time.perf_counter() - started))
        if is_out_of_time := number < stretch.end:
            break
        losses = {each.number: each.validation_loss for each in epochs if each.number}
        is_enough |= "epochs" not in lesson.settled and schedule.is_enough(losses)
        # Under a time limit the time is there to be used, for as long as it helps at all.
        if is_enough and (not deadline.is_set() or schedule.has_stopped_gaining(losses)):
            break
    best.restore()
    return History(schedule, epochs, best.epoch, is_out_of_time and not is_enough), best.outputs


def _step_through(
    stretch: Stretch, stepper: Stepper, lesson: Lesson, schedule: Schedule
) -> tuple[float, float]:
    """Stop while there is time for a check. Return the epochs done, and what a step and a check
    would take."""
    lengths = dict.fromkeys([schedule.fewest_epochs, schedule.most_epochs])
    stage = f"epoch {stretch.end:g} of {' to '.join(map(str, lengths))}"
    started, rows_done = time.perf_counter(), 0
    for done, rows in enumerate(tracked(stage, stretch.batches), 1):
        stepper.step(lesson.inputs, lesson.emphasised, rows, stretch.noise)
        rows_done += len(rows)
        rows_to_come = len(rows) + CHECK_OVER_STEP * len(lesson.split.validation)
        seconds = rows_to_come * (time.perf_counter() - started) / rows_done
        if deadline.left() < seconds and done < len(stretch.batches):
            share = done / len(stretch.batches)
            return stretch.start + share * (stretch.end - stretch.start), seconds
    return stretch.end, seconds


def _stretches(lesson: Lesson, schedule: Schedule, recipe: Recipe) -> Iterator[Stretch]:
    last = float(lesson.settled.get("epochs", schedule.most_epochs))
    for epoch in range(1, math.ceil(last) + 1):
        noise = Noise(np.random.default_rng([recipe.seed, epoch]), recipe.augment)
        batches = shuffled(lesson.inputs, lesson.split.train, schedule.batch_size, noise.rng)
        if last < epoch:
            share = last - (epoch - 1)
            yield Stretch(batches[: math.ceil(share * len(batches))], noise, epoch - 1, last)
        elif schedule.checks_halfway(epoch) and (half := len(batches) // 2):
            yield Stretch(batches[:half], noise, epoch - 1, epoch - 0.5)
            yield Stretch(batches[half:], noise, epoch - 0.5, epoch)
        else:
            yield Stretch(batches, noise, epoch - 1, epoch)


class _Best:
    """The trained weights as they were at the best epoch so far."""

    outputs: Tensor

    def __init__(self, weights: Sequence[Tensor], lesson: Lesson) -> None:
        self._weights, self._judge = weights, lesson.judge
        self._keeps_last = "epochs" in lesson.settled
        self._kept: list[Tensor] = []
        self._rank = (-math.inf, -math.inf)
        self.epoch = 0.0

    def consider(self, number: float, outputs: Tensor, loss: float | None, seconds: float) -> Epoch:
        judgement = self._judge(outputs)
        if judgement.rank > self._rank or self._keeps_last:
            self.epoch, self.outputs, self._rank = number, outputs, judgement.rank
            self._kept.clear()
            self._kept += [weight.detach().clone() for weight in self._weights]
        return Epoch(number, loss, judgement.loss, judgement.score, seconds)

    def restore(self) -> None:
        for weight, kept in zip(self._weights, self._kept, strict=True):
            weight.detach().copy_(kept)
