"""The trained methods of one split: what selection, scoring and the findings look at."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from topwork.finetune.backbones.hardware import Hardware
from topwork.finetune.core.recipe import Recipe
from topwork.finetune.core.trials import HyperParams
from topwork.finetune.data.examples import Rows
from topwork.finetune.encoding.inputs import Inputs
from topwork.finetune.features.dataset import Dataset
from topwork.finetune.tasks import Task
from topwork.finetune.training.context import FitContext
from topwork.service.evaluation import selection
from topwork.service.evaluation.intervals import Predictions, paired_interval
from topwork.service.evaluation.selection import HeldOut
from topwork.service.evaluation.verdict import QUESTIONS
from topwork.service.registry import PRETRAINED
from topwork.service.results import Difference, Failed, Scored


class FitConfig(NamedTuple):
    """All that it takes to train the same model on other rows."""

    recipe: Recipe
    params: HyperParams
    hardware: Hardware


class Trained(NamedTuple):
    """All that the rest of a run needs of a method that has finished."""

    scored: Scored
    config: FitConfig
    task: Task
    """With this model's calibration and thresholds."""
    held_out: Rows
    held_out_outputs: Tensor
    test_outputs: Tensor
    notices: Sequence[str] = ()
    """To be given again if the run is resumed."""


@dataclass(frozen=True)
class Comparison:
    dataset: Dataset
    context: FitContext
    methods: dict[str, Scored | Failed] = field(default_factory=dict)
    trained: dict[str, Trained] = field(default_factory=dict)

    @property
    def scored(self) -> dict[str, Scored]:
        return {name: each.scored for name, each in self.trained.items()}

    @cached_property
    def best(self) -> str:
        return selection.best(self.held_out(self.trained))

    def best_of(self, names: Collection[str]) -> str:
        """By the held-out rows, and never by the test."""
        return self.best if self.best in names else selection.best(self.held_out(names))

    @property
    def ties(self) -> list[str]:
        """The other methods that the held-out rows do not show to be worse than the best."""
        others = self.held_out(self.trained)
        best = others.pop(self.best)
        return [name for name, each in others.items() if not selection.is_clearly_worse(each, best)]

    @cached_property
    def opponents(self) -> dict[str, tuple[str, str]]:
        """For each of the verdict's questions, the best method of each side."""
        found = {}
        for name, question in QUESTIONS.items():
            ours, theirs = (
                [n for n, each in self.scored.items() if each.family in side]
                for side in question.sides
            )
            if ours and theirs:
                found[name] = self.best_of(ours), self.best_of(theirs)
        return found

    def differences(self) -> dict[str, Difference]:
        """Between the opponents, on the test rows."""
        return {
            name: Difference(
                method=ours,
                against=theirs,
                **paired_interval(self.on_test(ours), self.on_test(theirs)).model_dump(),
            )
            for name, (ours, theirs) in self.opponents.items()
        }

    def held_out(self, names: Collection[str]) -> dict[str, HeldOut]:
        task, seen = self.dataset.task, self.dataset.seen
        return {
            name: HeldOut.of(task, seen.take(each.held_out), each.held_out_outputs)
            for name, each in self.trained.items()
            if name in names
        }

    def on_test(self, name: str) -> Predictions:
        trained = self.trained[name]
        return Predictions.of(trained.task, self.dataset.test, trained.test_outputs)

    def context_of(self, name: str) -> FitContext:
        """With the options that this method chose."""
        return replace(self.context, recipe=self.trained[name].config.recipe)

    def embeddings(self) -> Inputs | None:
        """Those that the run has made, if a pretrained method ran."""
        families = {n: each.family for n, each in self.scored.items() if each.family in PRETRAINED}
        if not families:
            return None
        features = self.context_of(self.best_of(families)).features
        return features.embeddings(self.context.split, joined="frozen" not in families.values())
