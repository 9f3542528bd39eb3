"""One step of training: AdamW with warm-up and clipping on Accelerate, and a running average."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import Tensor, nn

from topwork.finetune import team
from topwork.finetune.backbones.hardware import Hardware, is_out_of_memory
from topwork.finetune.backbones.tensors import to_device
from topwork.finetune.core.errors import Diverged
from topwork.finetune.core.events import notice
from topwork.finetune.core.recipe import Recipe
from topwork.finetune.data.examples import Rows
from topwork.finetune.encoding.inputs import Augmentation, Batch, Inputs
from topwork.finetune.models.inference import cut, shared_out
from topwork.finetune.models.network import Network
from topwork.finetune.tasks import Targets
from topwork.finetune.training import memory
from topwork.finetune.training.fit_data import Loss
from topwork.finetune.training.records import Record
from topwork.finetune.training.schedule import Schedule

MAX_GRADIENT_NORM = 1.0
AVERAGING_POWER = 3
"""Step t counts in the average as t to this power: half of it is from the last sixth of the run."""
STEPS_BETWEEN_LOSS_READS = 50
"""Reading the loss makes the host wait for a GPU, so it is not read at every step."""


class TrainStep:
    def __init__(
        self,
        network: Network,
        loss: Loss,
        schedule: Schedule,
        recipe: Recipe,
        hardware: Hardware,
        lr_scales: Mapping[Tensor, float],
    ) -> None:
        self.weights: list[Tensor] = [
            weight for weight in network.parameters() if weight.requires_grad
        ]
        lr_scales = {weight: lr_scales.get(weight, 1.0) for weight in self.weights}
        self._network, self._losses, self._schedule = network, loss, schedule
        self._recipe, self._hardware, self._accelerator = recipe, hardware, _accelerator(hardware)
        self.state = [*self.weights, *_running_statistics(network)]
        """All that training changes."""
        self._averages = [each.detach().clone() for each in self.state]
        self._rows_at_once, self._is_checkpointing = schedule.batch_size, False
        self._loss = torch.zeros((), device=hardware.device)
        self.steps = self._rows = 0
        optimizer = torch.optim.AdamW(_groups(lr_scales, recipe.weight_decay), fused=True)
        self._optimizer = self._accelerator.prepare_optimizer(optimizer, device_placement=False)

    def sharing(self) -> AbstractContextManager[None]:
        """Not where BatchNorm learns its statistics, which need the whole batch."""
        learns_statistics = len(self.state) > len(self.weights)
        return nullcontext() if learns_statistics else shared_out(self._network, self._hardware)

    def step(
        self, inputs: Inputs, targets: Targets, rows: Rows, augmentation: Augmentation | None = None
    ) -> None:
        """If memory runs out, the same step is taken again in a way that needs less."""
        while True:
            try:
                loss = self._backward(inputs, targets, rows, augmentation)
                break
            except (RuntimeError, MemoryError) as error:
                if not (is_out_of_memory(error) and self._use_less_memory()):
                    raise
            self._optimizer.zero_grad()
            memory.release()
        self._accelerator.clip_grad_norm_(self.weights, MAX_GRADIENT_NORM)
        for group in self._optimizer.param_groups:
            group["lr"] = group["lr_scale"] * self._schedule.rate_at(self.steps)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.steps += 1
        self._add_to_average()
        self._loss += loss
        self._rows += len(rows)
        if self.steps % STEPS_BETWEEN_LOSS_READS == 0:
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

    def record(self) -> Record:
        tensors = {"loss": self._loss, "random": torch.get_rng_state()}
        if self._hardware.is_cuda:
            tensors["cuda_random"] = torch.cuda.get_rng_state()
        for number, (weight, average) in enumerate(zip(self.state, self._averages, strict=True)):
            own = {"weight": weight, "average": average, **self._optimizer.state.get(weight, {})}
            tensors |= {f"{name}.{number}": each for name, each in own.items()}
        scaler = self._accelerator.scaler
        counts = self.steps, self._rows, self._rows_at_once, self._is_checkpointing
        return Record(tensors, {"counts": counts, "scaler": scaler and scaler.state_dict()})

    @torch.no_grad()
    def restore(self, saved: Record) -> None:
        tensors, values = saved
        self.steps, self._rows, self._rows_at_once, self._is_checkpointing = values["counts"]
        self._loss.copy_(tensors["loss"])
        torch.set_rng_state(tensors["random"])
        if self._hardware.is_cuda:
            torch.cuda.set_rng_state(tensors["cuda_random"])
        if self._accelerator.scaler:
            self._accelerator.scaler.load_state_dict(values["scaler"])
        for number, (weight, average) in enumerate(zip(self.state, self._averages, strict=True)):
            weight.copy_(tensors[f"weight.{number}"])
            average.copy_(tensors[f"average.{number}"])
            if f"step.{number}" in tensors:  # The fused kernel needs the weight's own layout.
                self._optimizer.state[weight] = {
                    name: torch.empty_like(weight).copy_(tensors[f"{name}.{number}"])
                    for name in ("exp_avg", "exp_avg_sq")
                } | {"step": tensors[f"step.{number}"].to(weight.device, copy=True)}

    def _backward(
        self, inputs: Inputs, targets: Targets, rows: Rows, augmentation: Augmentation | None
    ) -> Tensor:
        """Add up the gradients of the micro-batches, and return their loss."""
        network, total = self._network, torch.zeros_like(self._loss)
        processes, scaler = team.size_for(network), self._accelerator.scaler
        size = min(self._rows_at_once, math.ceil(len(rows) / processes))
        # Dividing by the full batch size gives the rows of a short last batch no extra weight.
        share = torch.full_like(total, 1 / self._schedule.batch_size)
        learn = partial(
            _add_gradient,
            loss=self._losses,
            factor=scaler.scale(share) if scaler else share,
            hardware=self._hardware,
            is_checkpointing=self._is_checkpointing,
        )
        team.update(network)
        for micro_batches in cut(cut(rows, size), processes):
            works = [
                partial(learn, inputs.batch(rows, augmentation), targets.take(rows))
                for rows in micro_batches
            ]
            for loss in team.run(network, works):
                total += loss.to(total.device)
        team.add_gradients(network)
        if isinstance(penalty := self._penalty(), Tensor):
            self._accelerator.backward(penalty)
        return total

    def _use_less_memory(self) -> bool:
        """Return whether there was anything left to try."""
        if self._rows_at_once > 1:
            self._rows_at_once = math.ceil(self._rows_at_once / 2)
            notice("Memory ran out, so each batch is split, with gradient accumulation.")
        elif not self._is_checkpointing and memory.trained_blocks(self._network):
            self._is_checkpointing = True
            notice("Memory ran out on single rows, so activations are computed twice, not kept.")
        else:
            return False
        return True

    @torch.no_grad()
    def _swap(self) -> None:
        """By value, since cuDNN keeps a recurrent layer's weights in one buffer."""
        for weight, average in zip(self.state, self._averages, strict=True):
            kept = weight.clone()
            weight.copy_(average)
            average.copy_(kept)

    @torch.no_grad()
    def _add_to_average(self) -> None:
        share = (AVERAGING_POWER + 1) / (AVERAGING_POWER + self.steps)
        torch._foreach_lerp_(self._averages, self.state, share)

    def _checked_loss(self) -> float:
        if not math.isfinite(loss := self._loss.item()):
            raise Diverged(
                f"its loss was NaN by step {self.steps} in {self._hardware.precision}; "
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


def _add_gradient(
    batch: Batch,
    targets: Targets,
    network: Network,
    *,
    loss: Loss,
    factor: Tensor,
    hardware: Hardware,
    is_checkpointing: bool,
) -> Tensor:
    with hardware.autocast(), memory.checkpointing(network) if is_checkpointing else nullcontext():
        outputs = network(to_device(batch, hardware.device))
    values, weights = to_device(targets, hardware.device)
    total: Tensor = weights @ loss(outputs, values)
    total.backward(factor.to(total))
    return total.detach()


def _groups(lr_scales: Mapping[Tensor, float], weight_decay: float) -> list[dict[str, Any]]:
    """Biases and scales get no weight decay."""
    alike = defaultdict(list)
    for weight, scale in lr_scales.items():
        alike[scale, weight_decay if weight.ndim > 1 else 0].append(weight)
    return [
        {"params": weights, "lr_scale": scale, "weight_decay": decay}
        for (scale, decay), weights in alike.items()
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
