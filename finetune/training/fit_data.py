"""What a method is asked to learn."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from topwork.finetune.backbones.hardware import Hardware
from topwork.finetune.backbones.tensors import Matrix, to_device
from topwork.finetune.data.examples import Split
from topwork.finetune.encoding.inputs import Inputs
from topwork.finetune.tasks import Targets, Task, ValidationScore

Loss = Callable[[Tensor, Tensor], Tensor]
"""From outputs and targets, that of each row."""
LABEL_SMOOTHING = 0.1


@dataclass(frozen=True)
class FitData:
    inputs: Inputs
    targets: Targets
    split: Split
    task: Task

    @cached_property
    def training(self) -> Targets:
        """Weighted as a loss should weigh them, with a mean weight of 1."""
        targets, weights = self.task.class_weighted(self.targets.take(self.split.train))
        return Targets(targets, weights / weights.mean())

    @cached_property
    def class_weighted(self) -> Targets:
        """The same weights, in the places of all the rows."""
        weights = self.targets.weights.clone()
        weights[self.split.train] = self.training.weights
        return Targets(self.targets.values, weights)

    @cached_property
    def validation(self) -> Targets:
        return self.targets.take(self.split.validation)

    @property
    def loss(self) -> Loss:
        """For training by gradient steps. It is sent to other processes, so it holds no rows."""
        task = self.task
        return lambda outputs, targets: task.loss(outputs, targets, LABEL_SMOOTHING)

    def constant_output(self) -> Tensor:
        return self.task.constant_output(self.training)

    def validation_score(self, validation_outputs: Tensor) -> ValidationScore:
        return self.task.validation_score(validation_outputs, self.validation)

    def matrices(self, hardware: Hardware) -> tuple[Matrix, Matrix]:
        """The training and the validation rows, each whole, for inputs that are vectors."""
        train, validation = map(self.inputs.batch, (self.split.train, self.split.validation))
        return to_device(train, hardware.device), to_device(validation, hardware.device)
