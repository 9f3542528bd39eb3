"""The trained methods of one split: what selection, scoring and the findings look at."""

from collections.abc import Iterable, Sequence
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
from topwork.service.evaluation.intervals import Predictions
from topwork.service.registry import PRETRAINED
from topwork.service.results import Failed, Scored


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
        return self.best_of(self.trained)

    def best_of(self, names: Iterable[str]) -> str:
        """By the held-out rows, and never by the test."""
        select = selection.on_few_rows if self.dataset.has_few_rows else selection.by_score
        return select({name: self._held_out(self.trained[name]) for name in names})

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

    def _held_out(self, trained: Trained) -> Predictions:
        rows = self.dataset.seen.take(trained.held_out)
        return Predictions.of(trained.task, rows, trained.held_out_outputs)
