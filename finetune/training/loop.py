"""The one training loop, for every method that learns by gradient steps."""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np
from torch import Tensor

from topwork.finetune.core.events import Evaluated, Resumed, emit, stage
from topwork.finetune.core.recipe import RUNTIME_OPTIONS
from topwork.finetune.core.trials import Epoch
from topwork.finetune.data.examples import Rows
from topwork.finetune.encoding.inputs import Augmentation
from topwork.finetune.models.inference import outputs_of
from topwork.finetune.models.network import Network
from topwork.finetune.training.batching import shuffled
from topwork.finetune.training.best_weights import BestWeights
from topwork.finetune.training.checkpoints import Checkpoint
from topwork.finetune.training.context import FitContext
from topwork.finetune.training.fit_data import FitData
from topwork.finetune.training.fitted import History
from topwork.finetune.training.records import Record
from topwork.finetune.training.schedule import Schedule
from topwork.finetune.training.step import TrainStep

EVAL_OVER_STEP = 0.45
"""At most what a validation row costs, as a share of a training row."""
COPIES_IN_A_CHECKPOINT = 5


class EvalInterval(NamedTuple):
    """The batches between one evaluation and the next."""

    batches: list[Rows]
    augmentation: Augmentation
    start: float
    end: float
    """In epochs."""


@dataclass
class TrainState:
    """How far training has got."""

    epochs: list[Epoch] = field(default_factory=list)
    intervals: int = 0
    batches: int = 0
    """Of the interval that is under way."""
    seconds: float = 0.0
    is_enough: bool = False
    is_out_of_time: bool = False
    has_ended: bool = False


def train(
    network: Network,
    data: FitData,
    schedule: Schedule,
    context: FitContext,
    start: Tensor | None = None,
    lr_scales: Mapping[Tensor, float] | None = None,
) -> tuple[History, Tensor]:
    """Train, and leave the network at its best epoch. Return that epoch's validation outputs.

    `start` is the network's validation outputs before training, if it is to count as epoch 0.
    `lr_scales` multiplies the learning rate of some weights.
    If the context has fixed the epochs, it trains for so many, with no early stopping.
    """
    step = TrainStep(
        network, data.loss, schedule, context.recipe, context.hardware, lr_scales or {}
    )
    with step.sharing():
        return Training(network, data, schedule, context, step, start).run()


class Training:
    def __init__(
        self,
        network: Network,
        data: FitData,
        schedule: Schedule,
        context: FitContext,
        train_step: TrainStep,
        start: Tensor | None,
    ) -> None:
        self._network, self._data, self._schedule = network, data, schedule
        self._context, self._train_step = context, train_step
        keeps_last = "epochs" in context.fixed_params
        self._best, self._state = BestWeights(train_step.state, data, keeps_last), TrainState()
        self._rng_state: Mapping[str, object] | None = None
        self._seconds_to_go_on = -math.inf
        identity = (
            (type(data).__name__, context.fixed_params, data.split.train.tobytes(), start is None),
            (schedule, context.recipe.model_dump(exclude=RUNTIME_OPTIONS), context.hardware),
            [each.shape for each in train_step.state],
        )
        size = COPIES_IN_A_CHECKPOINT * sum(each.nbytes for each in train_step.state)
        self._checkpoint = Checkpoint(context.checkpointer, identity, size)
        if saved := self._checkpoint.read():
            self._restore(saved)
        elif start is not None:
            self._record_evaluation(0, start, None)

    def run(self) -> tuple[History, Tensor]:
        state = self._state
        for interval in () if state.has_ended else islice(self._intervals(), state.intervals, None):
            state.is_out_of_time = self._context.budget.left < self._seconds_to_go_on
            if state.is_out_of_time:
                break
            self._network.train()
            epochs = self._step_through(interval)
            self._validate(epochs)
            state.is_out_of_time = epochs < interval.end
            if state.is_out_of_time or self._may_stop():
                break
        if not state.has_ended and self._checkpoint.is_affordable:
            state.has_ended = True
            self._checkpoint.write(self._record(None))
        self._best.put_back()
        is_cut_short = state.is_out_of_time and not state.is_enough
        history = History(self._schedule, state.epochs, self._best.epoch, is_cut_short)
        return history, self._best.outputs

    def _step_through(self, interval: EvalInterval) -> float:
        """Stop while there is time for an evaluation. Return the epochs done."""
        data, schedule, state = self._data, self._schedule, self._state
        if state.batches and self._rng_state:
            interval.augmentation.rng.bit_generator.state = self._rng_state
        lengths = dict.fromkeys([schedule.fewest_epochs, schedule.most_epochs])
        name, count = (
            f"epoch {interval.end:g} of {' to '.join(map(str, lengths))}",
            len(interval.batches),
        )
        started, earlier, rows_done = time.perf_counter(), state.seconds, 0
        with stage(name, count - state.batches) as advance:
            for rows in interval.batches[state.batches :]:
                self._train_step.step(data.inputs, data.class_weighted, rows, interval.augmentation)
                rows_done, seconds = rows_done + len(rows), time.perf_counter() - started
                state.batches, state.seconds = state.batches + 1, earlier + seconds
                rows_to_come = len(rows) + EVAL_OVER_STEP * len(data.split.validation)
                self._seconds_to_go_on = rows_to_come * seconds / rows_done
                if self._context.budget.left < self._seconds_to_go_on and state.batches < count:
                    return interval.start + state.batches / count * (interval.end - interval.start)
                if self._checkpoint.is_due:
                    self._checkpoint.write(self._record(interval.augmentation))
                advance()
        return interval.end

    def _validate(self, epochs: float) -> None:
        data, state, started = self._data, self._state, time.perf_counter()
        loss = self._train_step.take_loss()
        with self._train_step.averaged():
            rows = data.split.validation
            outputs = outputs_of(
                self._network,
                data.inputs,
                rows,
                self._context.hardware,
                budget=self._context.budget,
            )
            state.seconds += time.perf_counter() - started
            self._record_evaluation(epochs, outputs, loss)
        state.intervals, state.batches, state.seconds = state.intervals + 1, 0, 0.0

    def _record_evaluation(self, epochs: float, outputs: Tensor, loss: float | None) -> None:
        result = self._best.consider(epochs, outputs)
        epoch = Epoch(epochs, loss, result.loss, result.score, self._state.seconds)
        self._state.epochs.append(epoch)
        figures = {"train_loss": loss, "validation_loss": result.loss, "epoch": epochs}
        figures[f"validation_{result.metric}"] = result.score
        emit(Evaluated(self._train_step.steps, {k: v for k, v in figures.items() if v is not None}))

    def _may_stop(self) -> bool:
        state, schedule = self._state, self._schedule
        losses = {each.number: each.validation_loss for each in state.epochs if each.number}
        state.is_enough |= "epochs" not in self._context.fixed_params and schedule.is_enough(losses)
        # Under a time limit the time is there to be used, for as long as it helps at all.
        return state.is_enough and (
            not self._context.budget.is_limited or schedule.has_stopped_gaining(losses)
        )

    def _intervals(self) -> Iterator[EvalInterval]:
        data, schedule, recipe = self._data, self._schedule, self._context.recipe
        last = float(self._context.fixed_params.get("epochs", schedule.most_epochs))
        for epoch in range(1, math.ceil(last) + 1):
            augmentation = Augmentation(np.random.default_rng([recipe.seed, epoch]), recipe.augment)
            batches = shuffled(data.inputs, data.split.train, schedule.batch_size, augmentation.rng)
            if last < epoch:
                share = last - (epoch - 1)
                yield EvalInterval(
                    batches[: math.ceil(share * len(batches))], augmentation, epoch - 1, last
                )
            elif schedule.evaluates_halfway(epoch) and (half := len(batches) // 2):
                yield EvalInterval(batches[:half], augmentation, epoch - 1, epoch - 0.5)
                yield EvalInterval(batches[half:], augmentation, epoch - 0.5, epoch)
            else:
                yield EvalInterval(batches, augmentation, epoch - 1, epoch)

    def _record(self, augmentation: Augmentation | None) -> Record:
        """Once training has ended, only its best epoch matters."""
        state = self._state
        parts = [self._best.record(), *([self._train_step.record()] if augmentation else [])]
        own = {
            "state": asdict(state),
            "augmentation": augmentation and augmentation.rng.bit_generator.state,
            "seconds": state.seconds + sum(epoch.seconds for epoch in state.epochs),
        }
        return Record(
            {name: each for part in parts for name, each in part.tensors.items()},
            {name: each for part in parts for name, each in part.values.items()} | own,
        )

    def _restore(self, saved: Record) -> None:
        epochs = [Epoch(**each) for each in saved.values["state"]["epochs"]]
        self._state = TrainState(**saved.values["state"] | {"epochs": epochs})
        self._rng_state = saved.values["augmentation"]
        self._best.restore(saved)
        if not self._state.has_ended:
            self._train_step.restore(saved)
            emit(Resumed(f"going on from step {self._train_step.steps:,}"))
