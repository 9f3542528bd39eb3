"""What a method is asked to learn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import cast

from torch import Tensor

from topwork.finetune.encoding.bags import Matrix
from topwork.finetune.encoding.inputs import Inputs, moved
from topwork.finetune.examples import Split
from topwork.finetune.hardware import Hardware
from topwork.finetune.tasks import Judgement, Task, Truth
from topwork.finetune.trials import Choice

Loss = Callable[[Tensor, Tensor], Tensor]
"""From outputs and targets, that of each row."""
LABEL_SMOOTHING = 0.1


@dataclass(frozen=True)
class Lesson:
    inputs: Inputs
    truth: Truth
    split: Split
    task: Task
    settled: Choice = field(default_factory=dict)
    """The settings that an earlier fit chose, which are not to be searched again."""

    def options[T](self, setting: str, usual: Sequence[T]) -> Sequence[T]:
        """The values to try."""
        return [cast(T, self.settled[setting])] if setting in self.settled else usual

    @cached_property
    def training(self) -> Truth:
        """Weighted as a loss should weigh them, with a mean weight of 1."""
        targets, weights = self.task.emphasised(self.truth.take(self.split.train))
        return Truth(targets, weights / weights.mean())

    @cached_property
    def emphasised(self) -> Truth:
        """The same weights, in the places of all the rows."""
        weights = self.truth.weights.clone()
        weights[self.split.train] = self.training.weights
        return Truth(self.truth.targets, weights)

    @cached_property
    def validation(self) -> Truth:
        return self.truth.take(self.split.validation)

    @property
    def loss(self) -> Loss:
        """For training by gradient steps. It is sent to other processes, so it holds no rows."""
        task = self.task
        return lambda outputs, targets: task.loss(outputs, targets, LABEL_SMOOTHING)

    def constant_output(self) -> Tensor:
        return self.task.constant_output(self.training)

    def judge(self, validation_outputs: Tensor) -> Judgement:
        return self.task.judge(validation_outputs, self.validation)

    def matrices(self, hardware: Hardware) -> tuple[Matrix, Matrix]:
        """The training and the validation rows, each whole, for inputs that are vectors."""
        train, validation = map(self.inputs.batch, (self.split.train, self.split.validation))
        return moved(train, hardware.device), moved(validation, hardware.device)
