"""What the checks look at."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from topwork.finetune.features.dataset import Dataset
from topwork.finetune.models.model import Model
from topwork.finetune.tasks import Task
from topwork.service.evaluation.comparison import Comparison
from topwork.service.evaluation.intervals import Predictions
from topwork.service.results import Folds
from topwork.service.wording import figure

MAX_OUTPUTS_SCORED = 2**23
TRAINING_ROWS_SCORED = 300


@dataclass(frozen=True)
class Diagnosis:
    comparison: Comparison
    best: Model
    folds: Folds | None = None
    folds_would_help: bool = False

    @property
    def dataset(self) -> Dataset:
        return self.comparison.dataset

    @cached_property
    def on_test(self) -> Predictions:
        return self.comparison.on_test(self.best.method)

    @property
    def validation_score(self) -> float:
        return self.comparison.scored[self.best.method].held_out[self.best.task.metric]

    @cached_property
    def training_score(self) -> float:
        """The best model's, on a sample. It is larger where that is cheap."""
        count = TRAINING_ROWS_SCORED * (1 if self.best.network.encoder else 10)
        count = min(count, MAX_OUTPUTS_SCORED // self.best.task.width)
        rows = np.random.default_rng(0).permutation(self.comparison.context.split.train)[:count]
        sample, task = self.dataset.seen.take(rows), self.best.task
        outputs = self.best.outputs(sample, self.comparison.context.budget)
        return task.scores(outputs.values, task.targets_of(sample))[task.metric]

    @cached_property
    def constant(self) -> tuple[Task, Tensor, float]:
        """Its rule, its output and its validation score, whether or not it was asked for."""
        context, task = self.comparison.context, self.dataset.task
        training, truth = map(context.targets.take, context.split[:2])
        output = task.constant_output(task.class_weighted(training))
        outputs = output.expand(len(truth.values), -1)
        task = task.with_rule(outputs, truth)
        return task, output, task.scores(outputs, truth)[task.metric]

    def progress(self, score: float) -> float:
        """How far a score is along the way from a constant's to a perfect one."""
        floor, perfect = self.constant[2], self._perfect_score
        return (score - floor) / (perfect - floor) if perfect != floor else 1.0

    @cached_property
    def _perfect_score(self) -> float:
        """Not always 1 or 0: no log loss is under the targets' own entropy."""
        task = self.dataset.task
        rows = self.comparison.context.split.train[: min(5_000, MAX_OUTPUTS_SCORED // task.width)]
        truth = task.targets_of(self.dataset.seen.take(rows))
        return task.scores(task.outputs_for(task.as_vectors(truth.values)), truth)[task.metric]

    def shown(self, score: float) -> str:
        return figure(self.best.task.metric, score)
