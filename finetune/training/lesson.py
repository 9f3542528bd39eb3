"""What a method is asked to learn."""

from dataclasses import dataclass

from torch import Tensor

from topwork.finetune.encoding.bags import Matrix
from topwork.finetune.encoding.inputs import Inputs, moved
from topwork.finetune.examples import Split
from topwork.finetune.hardware import Hardware
from topwork.finetune.tasks import Judgement, Task


@dataclass(frozen=True)
class Lesson:
    inputs: Inputs
    targets: Tensor
    split: Split
    task: Task

    @property
    def train_targets(self) -> Tensor:
        return self.targets[self.split.train]

    @property
    def validation_targets(self) -> Tensor:
        return self.targets[self.split.validation]

    def judge(self, validation_outputs: Tensor) -> Judgement:
        return self.task.judge(validation_outputs, self.validation_targets)

    def matrices(self, hardware: Hardware) -> tuple[Matrix, Matrix]:
        """The training and the validation rows, each whole, for inputs that are vectors."""
        train, validation = map(self.inputs.batch, (self.split.train, self.split.validation))
        return moved(train, hardware.device), moved(validation, hardware.device)
