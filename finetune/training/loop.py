"""The one training loop, for every method that learns by gradient steps."""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np
from torch import Tensor

from topwork.finetune import deadline
from topwork.finetune.encoding.inputs import Noise
from topwork.finetune.events import Checked, Resumed, emit, stage
from topwork.finetune.examples import Rows
from topwork.finetune.fitted import History
from topwork.finetune.hardware import Hardware
from topwork.finetune.network import Network
from topwork.finetune.recipe import UNSEEN_IN_RESULTS, Recipe
from topwork.finetune.records import Record
from topwork.finetune.training.batching import shuffled
from topwork.finetune.training.best import Best
from topwork.finetune.training.checkpoints import Checkpoint
from topwork.finetune.training.inference import outputs_of
from topwork.finetune.training.lesson import Lesson
from topwork.finetune.training.schedule import Schedule
from topwork.finetune.training.stepper import Stepper
from topwork.finetune.trials import Epoch

CHECK_OVER_STEP = 0.45
"""At most what a validation row costs, as a share of a training row."""
COPIES_IN_A_CHECKPOINT = 5


class Stretch(NamedTuple):
    """The batches between one check and the next."""

    batches: list[Rows]
    noise: Noise
    start: float
    end: float
    """In epochs."""


@dataclass
class Place:
    """How far training has got."""

    epochs: list[Epoch] = field(default_factory=list)
    stretches: int = 0
    batches: int = 0
    """Of the stretch that is under way."""
    seconds: float = 0.0
    is_enough: bool = False
    is_out_of_time: bool = False
    has_ended: bool = False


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
    with stepper.sharing():
        return Training(network, lesson, schedule, recipe, hardware, stepper, start).run()


class Training:
    def __init__(
        self,
        network: Network,
        lesson: Lesson,
        schedule: Schedule,
        recipe: Recipe,
        hardware: Hardware,
        stepper: Stepper,
        start: Tensor | None,
    ) -> None:
        self._network, self._lesson, self._schedule = network, lesson, schedule
        self._recipe, self._hardware, self._stepper = recipe, hardware, stepper
        self._best, self._place = Best(stepper.state, lesson), Place()
        self._noise_state: Mapping[str, object] | None = None
        self._seconds_to_go_on = -math.inf
        identity = (
            (type(lesson).__name__, lesson.settled, lesson.split.train.tobytes(), start is None),
            (schedule, recipe.model_dump(exclude=UNSEEN_IN_RESULTS), hardware),
            [each.shape for each in stepper.state],
        )
        size = COPIES_IN_A_CHECKPOINT * sum(each.nbytes for each in stepper.state)
        self._checkpoint = Checkpoint(identity, size)
        if saved := self._checkpoint.read():
            self._restore(saved)
        elif start is not None:
            self._check(0, start, None)

    def run(self) -> tuple[History, Tensor]:
        place = self._place
        for stretch in () if place.has_ended else islice(self._stretches(), place.stretches, None):
            place.is_out_of_time = deadline.left() < self._seconds_to_go_on
            if place.is_out_of_time:
                break
            self._network.train()
            epochs = self._step_through(stretch)
            self._validate(epochs)
            place.is_out_of_time = epochs < stretch.end
            if place.is_out_of_time or self._may_stop():
                break
        if not place.has_ended and self._checkpoint.is_affordable:
            place.has_ended = True
            self._checkpoint.write(self._record(None))
        self._best.put_back()
        is_cut_short = place.is_out_of_time and not place.is_enough
        history = History(self._schedule, place.epochs, self._best.epoch, is_cut_short)
        return history, self._best.outputs

    def _step_through(self, stretch: Stretch) -> float:
        """Stop while there is time for a check. Return the epochs done."""
        lesson, schedule, place = self._lesson, self._schedule, self._place
        if place.batches and self._noise_state:
            stretch.noise.rng.bit_generator.state = self._noise_state
        lengths = dict.fromkeys([schedule.fewest_epochs, schedule.most_epochs])
        name, count = (
            f"epoch {stretch.end:g} of {' to '.join(map(str, lengths))}",
            len(stretch.batches),
        )
        started, earlier, rows_done = time.perf_counter(), place.seconds, 0
        with stage(name, count - place.batches) as advance:
            for rows in stretch.batches[place.batches :]:
                self._stepper.step(lesson.inputs, lesson.emphasised, rows, stretch.noise)
                rows_done, seconds = rows_done + len(rows), time.perf_counter() - started
                place.batches, place.seconds = place.batches + 1, earlier + seconds
                rows_to_come = len(rows) + CHECK_OVER_STEP * len(lesson.split.validation)
                self._seconds_to_go_on = rows_to_come * seconds / rows_done
                if deadline.left() < self._seconds_to_go_on and place.batches < count:
                    return stretch.start + place.batches / count * (stretch.end - stretch.start)
                if self._checkpoint.is_due:
                    self._checkpoint.write(self._record(stretch.noise))
                advance()
        return stretch.end

    def _validate(self, epochs: float) -> None:
        lesson, place, started = self._lesson, self._place, time.perf_counter()
        loss = self._stepper.take_loss()
        with self._stepper.averaged():
            rows = lesson.split.validation
            outputs = outputs_of(self._network, lesson.inputs, rows, self._hardware)
            place.seconds += time.perf_counter() - started
            self._check(epochs, outputs, loss)
        place.stretches, place.batches, place.seconds = place.stretches + 1, 0, 0.0

    def _check(self, epochs: float, outputs: Tensor, loss: float | None) -> None:
        judgement = self._best.consider(epochs, outputs)
        epoch = Epoch(epochs, loss, judgement.loss, judgement.score, self._place.seconds)
        self._place.epochs.append(epoch)
        figures = {"train_loss": loss, "validation_loss": judgement.loss, "epoch": epochs}
        figures[f"validation_{judgement.metric}"] = judgement.score
        emit(Checked(self._stepper.steps, {k: v for k, v in figures.items() if v is not None}))

    def _may_stop(self) -> bool:
        place, schedule = self._place, self._schedule
        losses = {each.number: each.validation_loss for each in place.epochs if each.number}
        place.is_enough |= "epochs" not in self._lesson.settled and schedule.is_enough(losses)
        # Under a time limit the time is there to be used, for as long as it helps at all.
        return place.is_enough and (not deadline.is_set() or schedule.has_stopped_gaining(losses))

    def _stretches(self) -> Iterator[Stretch]:
        lesson, schedule, recipe = self._lesson, self._schedule, self._recipe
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

    def _record(self, noise: Noise | None) -> Record:
        """Once training has ended, only its best epoch matters."""
        place = self._place
        parts = [self._best.record(), *([self._stepper.record()] if noise else [])]
        own = {
            "place": asdict(place),
            "noise": noise and noise.rng.bit_generator.state,
            "seconds": place.seconds + sum(epoch.seconds for epoch in place.epochs),
        }
        return Record(
            {name: each for part in parts for name, each in part.tensors.items()},
            {name: each for part in parts for name, each in part.values.items()} | own,
        )

    def _restore(self, saved: Record) -> None:
        epochs = [Epoch(**each) for each in saved.values["place"]["epochs"]]
        self._place = Place(**saved.values["place"] | {"epochs": epochs})
        self._noise_state = saved.values["noise"]
        self._best.restore(saved)
        if not self._place.has_ended:
            self._stepper.restore(saved)
            emit(Resumed(f"going on from step {self._stepper.steps:,}"))
