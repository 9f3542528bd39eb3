"""One step of training: AdamW with warm-up and clipping on Accelerate, and a running average."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import Tensor, nn

from topwork.finetune.encoding.inputs import Inputs, Noise, moved
from topwork.finetune.errors import Diverged
from topwork.finetune.events import notice
from topwork.finetune.examples import Rows
from topwork.finetune.hardware import Hardware
from topwork.finetune.network import Network
from topwork.finetune.recipe import Recipe
from topwork.finetune.tasks import Truth
from topwork.finetune.training import memory
from topwork.finetune.training.schedule import Schedule

MOST_GRADIENT_NORM = 1.0
AVERAGING_POWER = 3
"""Step t counts in the average as t to this power: half of it is from the last sixth of the run."""
STEPS_BETWEEN_LOSS_READS = 50
"""Reading the loss makes the host wait for a GPU, so it is not read at every step."""


class Stepper:
    def __init__(
        self,
        network: Network,
        loss: Callable[[Tensor, Tensor], Tensor],
        schedule: Schedule,
        recipe: Recipe,
        hardware: Hardware,
        shares: Mapping[Tensor, float],
    ) -> None:
        self.weights: list[Tensor] = [
            weight for weight in network.parameters() if weight.requires_grad
        ]
        shares = {weight: shares.get(weight, 1.0) for weight in self.weights}
        self._network, self._losses, self._schedule = network, loss, schedule
        self._recipe, self._hardware, self._accelerator = recipe, hardware, _accelerator(hardware)
        self.state = [*self.weights, *_running_statistics(network)]
        """All that training changes."""
        self._averages = [each.detach().clone() for each in self.state]
        self._rows_at_once, self._is_checkpointing = schedule.batch_size, False
        self._loss = torch.zeros((), device=hardware.device)
        self._steps = self._rows = 0
        optimizer = torch.optim.AdamW(_groups(shares, recipe.weight_decay), fused=True)
        self._optimizer = self._accelerator.prepare_optimizer(optimizer, device_placement=False)

    def step(self, inputs: Inputs, truth: Truth, rows: Rows, noise: Noise | None = None) -> None:
        """If memory runs out, the same step is taken again in a way that needs less."""
        while True:
            try:
                loss = self._backward(inputs, truth, rows, noise)
                break
            except (RuntimeError, MemoryError) as error:
                if not (memory.ran_out(error) and self._economise()):
                    raise
            self._optimizer.zero_grad()
            memory.release()
        self._accelerator.clip_grad_norm_(self.weights, MOST_GRADIENT_NORM)
        for group in self._optimizer.param_groups:
            group["lr"] = group["share"] * self._schedule.rate_at(self._steps)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._steps += 1
        self._add_to_average()
        self._loss += loss
        self._rows += len(rows)
        if self._steps % STEPS_BETWEEN_LOSS_READS == 0:
            self._checked_loss()

    def take_loss(self) -> float:
        """The mean loss of the rows since the last call."""
        loss = self._checked_loss() / self._rows
        self._loss.zero_()
        self._rows = 0
        return loss

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Put the average in the weights' place. It cancels noise, as a decaying rate would."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _backward(self, inputs: Inputs, truth: Truth, rows: Rows, noise: Noise | None) -> Tensor:
        """Add up the gradients of the batch's pieces, and return their loss."""
        device, total = self._hardware.device, torch.zeros_like(self._loss)
        for start in range(0, len(rows), self._rows_at_once):
            piece = rows[start : start + self._rows_at_once]
            saving = memory.checkpointing(self._network) if self._is_checkpointing else None
            with self._accelerator.autocast(), saving or nullcontext():
                outputs = self._network(moved(inputs.batch(piece, noise), device))
            targets, weights = moved(truth.take(piece), device)
            loss = weights @ self._losses(outputs, targets)
            # Dividing by the full batch size gives the rows of a short last batch no extra weight.
            share = loss / self._schedule.batch_size
            self._accelerator.backward(share if start else share + self._penalty())
            total += loss.detach()
        return total

    def _economise(self) -> bool:
        """Return whether there was anything left to try."""
        if self._rows_at_once > 1:
            self._rows_at_once = math.ceil(self._rows_at_once / 2)
            notice("Memory ran out, so each batch is trained on in pieces, whose gradients add up.")
        elif not self._is_checkpointing and memory.trained_blocks(self._network):
            self._is_checkpointing = True
            notice("Memory ran out on single rows, so activations are computed twice, not kept.")
        else:
            return False
        return True

    def _swap(self) -> None:
        for weight, average in zip(self.state, self._averages, strict=True):
            weight.data, average.data = average.data, weight.data

    @torch.no_grad()
    def _add_to_average(self) -> None:
        share = (AVERAGING_POWER + 1) / (AVERAGING_POWER + self._steps)
        torch._foreach_lerp_(self._averages, self.state, share)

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


def _groups(shares: Mapping[Tensor, float], weight_decay: float) -> list[dict[str, Any]]:
    """Biases and scales get no weight decay."""
    alike = defaultdict(list)
    for weight, share in shares.items():
        alike[share, weight_decay if weight.ndim > 1 else 0].append(weight)
    return [
        {"params": weights, "share": share, "weight_decay": decay}
        for (share, decay), weights in alike.items()
    ]


def _running_statistics(network: Network) -> list[Tensor]:
    """Of the BatchNorm layers that learn them, which pretrained ones do not."""
    norms = (m for m in network.train().modules() if isinstance(m, nn.BatchNorm2d) and m.training)
    return [each for norm in norms for each in norm.buffers() if each.is_floating_point()]


def _accelerator(hardware: Hardware) -> Accelerator:
    # Accelerate allows one device and precision per process, unless its state is cleared.
    AcceleratorState._reset_state(reset_partial_state=True)
    precision = "no" if hardware.precision == "fp32" else hardware.precision
    return Accelerator(cpu=hardware.device.type == "cpu", mixed_precision=precision)
