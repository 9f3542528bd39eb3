"""The one training loop, for mlp, top and full."""

import math
import time
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import Tensor

from topwork.finetune.encoding.inputs import Batch, Noise, moved
from topwork.finetune.errors import Diverged
from topwork.finetune.events import stage
from topwork.finetune.fitted import Epoch, History
from topwork.finetune.hardware import Hardware
from topwork.finetune.network import Network
from topwork.finetune.recipe import Recipe
from topwork.finetune.training.batching import shuffled
from topwork.finetune.training.inference import outputs_of
from topwork.finetune.training.lesson import Lesson
from topwork.finetune.training.schedule import Schedule

MOST_GRADIENT_NORM = 1.0
LABEL_SMOOTHING = 0.1
STEPS_BETWEEN_CHECKS = 50
"""Reading the loss makes the host wait for a GPU, so it is not read at every step."""


def train(
    network: Network,
    lesson: Lesson,
    schedule: Schedule,
    recipe: Recipe,
    hardware: Hardware,
    start: Tensor | None = None,
) -> tuple[History, Tensor]:
    """Train, and leave the network at its best epoch. Return that epoch's validation outputs.

    `start` is the network's validation outputs before training, if it is to count as epoch 0.
    """
    inputs, split = lesson.inputs, lesson.split
    trainer = _Trainer(network, lesson, schedule, recipe, hardware)
    best = _Best(network, lesson)
    epochs = [] if start is None else [best.consider(0, start, None, 0.0)]
    with stage("training", trainer.total_steps) as advance:
        for number in range(1, schedule.epochs + 1):
            started = time.perf_counter()
            noise = Noise(np.random.default_rng([recipe.seed, number]), recipe.augment)
            network.train()
            for rows in shuffled(inputs, split.train, schedule.batch_size, noise.rng):
                trainer.step(inputs.batch(rows, noise), lesson.targets[rows])
                advance()
            loss = trainer.take_loss() / len(split.train)
            outputs = outputs_of(network, inputs, split.validation, hardware)
            epochs.append(best.consider(number, outputs, loss, time.perf_counter() - started))
            if schedule.should_stop([epoch.validation_loss for epoch in epochs]):
                break
    best.restore()
    return History(schedule, epochs, best.epoch), best.outputs


class _Trainer:
    """AdamW with warm-up, decay and clipping, on Accelerate."""

    def __init__(
        self,
        network: Network,
        lesson: Lesson,
        schedule: Schedule,
        recipe: Recipe,
        hardware: Hardware,
    ) -> None:
        self.total_steps = schedule.epochs * math.ceil(
            len(lesson.split.train) / schedule.batch_size
        )
        self._network, self._task, self._schedule = network, lesson.task, schedule
        self._recipe, self._hardware, self._accelerator = recipe, hardware, _accelerator(hardware)
        self._weights = [weight for weight in network.parameters() if weight.requires_grad]
        self._loss = torch.zeros((), device=hardware.device)
        self._steps = 0
        groups: list[dict[str, Any]] = [
            {"params": [weight for weight in self._weights if weight.ndim > 1]},
            {"params": [weight for weight in self._weights if weight.ndim <= 1], "weight_decay": 0},
        ]
        optimizer = torch.optim.AdamW(groups, weight_decay=recipe.weight_decay, fused=True)
        self._optimizer = self._accelerator.prepare_optimizer(optimizer, device_placement=False)

    def step(self, batch: Batch, targets: Tensor) -> None:
        device = self._hardware.device
        with self._accelerator.autocast():
            outputs = self._network(moved(batch, device))
        loss = self._task.loss(outputs, moved(targets, device), LABEL_SMOOTHING).sum()
        # Dividing by the full batch size gives the rows of a short last batch no extra weight.
        self._accelerator.backward(loss / self._schedule.batch_size + self._penalty())
        self._accelerator.clip_grad_norm_(self._weights, MOST_GRADIENT_NORM)
        for group in self._optimizer.param_groups:
            group["lr"] = self._schedule.rate_at(self._steps, self.total_steps)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._loss += loss.detach()
        self._steps += 1
        if self._steps % STEPS_BETWEEN_CHECKS == 0:
            self._checked_loss()

    def take_loss(self) -> float:
        """The sum of the rows' losses since the last call."""
        loss = self._checked_loss()
        self._loss.zero_()
        return loss

    def _checked_loss(self) -> float:
        if not math.isfinite(loss := self._loss.item()):
            raise Diverged(
                f"its loss was NaN by step {self._steps} in {self._hardware.precision}; "
                "try a lower --learning-rate"
            )
        return loss

    def _penalty(self) -> Tensor | float:
        """Only on the head: pulling pretrained weights towards zero would undo the pretraining."""
        penalty: Tensor | float = 0.0
        for weight in self._network.head.parameters():
            if weight.ndim > 1 and self._recipe.l1:
                penalty += self._recipe.l1 * weight.abs().sum()
            if weight.ndim > 1 and self._recipe.l2:
                penalty += self._recipe.l2 / 2 * weight.square().sum()
        return penalty


class _Best:
    """The trained weights as they were at the best epoch so far."""

    outputs: Tensor

    def __init__(self, network: Network, lesson: Lesson) -> None:
        self._weights = [weight.detach() for weight in network.parameters() if weight.requires_grad]
        self._judge = lesson.judge
        self._kept: list[Tensor] = []
        self._rank = (-math.inf, -math.inf)
        self.epoch = 0

    def consider(self, number: int, outputs: Tensor, loss: float | None, seconds: float) -> Epoch:
        judgement = self._judge(outputs)
        if judgement.rank > self._rank:
            self.epoch, self.outputs, self._rank = number, outputs, judgement.rank
            self._kept.clear()
            self._kept += [weight.clone() for weight in self._weights]
        return Epoch(number, loss, judgement.loss, judgement.score, seconds)

    def restore(self) -> None:
        for weight, kept in zip(self._weights, self._kept, strict=True):
            weight.copy_(kept)


def _accelerator(hardware: Hardware) -> Accelerator:
    # Accelerate allows one device and precision per process, unless its state is cleared.
    AcceleratorState._reset_state(reset_partial_state=True)
    precision = "no" if hardware.precision == "fp32" else hardware.precision
    return Accelerator(cpu=hardware.device.type == "cpu", mixed_precision=precision)
