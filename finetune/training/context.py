"""All that a method is given."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import cast

from topwork.finetune.backbones.hardware import Hardware
from topwork.finetune.core.budget import UNLIMITED, Budget
from topwork.finetune.core.recipe import Recipe
from topwork.finetune.core.trials import HyperParams
from topwork.finetune.data.examples import Split
from topwork.finetune.encoding.inputs import Inputs
from topwork.finetune.features.features import Features
from topwork.finetune.tasks import Targets, Task
from topwork.finetune.training.checkpoints import Checkpointer
from topwork.finetune.training.fit_data import FitData
from topwork.finetune.training.fitted import Fitted


@dataclass(frozen=True)
class FitContext:
    """While anything is being chosen, it holds no test rows."""

    shared: Features
    """The run's cached work. A method reads it through `features`."""
    targets: Targets
    split: Split
    task: Task
    recipe: Recipe
    hardware: Hardware
    budget: Budget = UNLIMITED
    checkpointer: Checkpointer | None = None
    fixed_params: HyperParams = field(default_factory=dict)
    """The hyperparameters that an earlier fit chose, which are not to be searched again."""
    warm_start: Fitted | None = None
    """An earlier fit of the same method to go on from, with its hyperparameters fixed."""

    @cached_property
    def features(self) -> Features:
        """The run's shared work, under this recipe, hardware and budget."""
        return self.shared.under(self.recipe, self.hardware, self.budget)

    def data(self, inputs: Inputs) -> FitData:
        return FitData(inputs, self.targets, self.split, self.task)

    def candidates[T](self, name: str, usual: Sequence[T]) -> Sequence[T]:
        """The values to try for a hyperparameter."""
        return [cast(T, self.fixed_params[name])] if name in self.fixed_params else usual
