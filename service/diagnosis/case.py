"""What the checks look at."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from topwork.finetune.model import Model
from topwork.finetune.tasks import Task
from topwork.service.comparison.intervals import Graded
from topwork.service.comparison.results import Failed, Scored
from topwork.service.comparison.runner import Comparison
from topwork.service.wording import figure

TRAINING_ROWS_SCORED = 300


@dataclass(frozen=True)
class Case:
    comparison: Comparison
    methods: Mapping[str, Scored | Failed]
    best: Model

    @property
    def scored(self) -> dict[str, Scored]:
        return {name: each for name, each in self.methods.items() if isinstance(each, Scored)}

    @property
    def graded(self) -> Graded:
        return self.comparison.graded[self.best.method]

    @property
    def validation_score(self) -> float:
        return self.scored[self.best.method].held_out[self.best.task.metric]

    @cached_property
    def training_score(self) -> float:
        """The best model's, on a sample. It is larger where that is cheap."""
        count = TRAINING_ROWS_SCORED * (1 if self.best.network.encoder else 10)
        rows = np.random.default_rng(0).permutation(self.comparison.split.train)[:count]
        sample, task = self.comparison.seen.take(rows), self.best.task
        return task.scores(self.best.outputs(sample).values, task.truth(sample))[task.metric]

    @cached_property
    def constant(self) -> tuple[Task, Tensor, float]:
        """Its rule, its output and its validation score, whether or not it was asked for."""
        comparison, task = self.comparison, self.comparison.data.task
        training = task.emphasised(task.truth(comparison.seen.take(comparison.split.train)))
        output, truth = task.constant_output(training), comparison.validation_truth
        outputs = output.expand(len(truth.targets), -1)
        task = task.with_rule(outputs, truth)
        return task, output, task.scores(outputs, truth)[task.metric]

    def progress(self, score: float) -> float:
        """How far a score is along the way from a constant's to a perfect one."""
        floor, perfect = self.constant[2], self._perfect_score
        return (score - floor) / (perfect - floor) if perfect != floor else 1.0

    @cached_property
    def _perfect_score(self) -> float:
        """Not always 1 or 0: no log loss is under the targets' own entropy."""
        task, rows = self.comparison.data.task, self.comparison.split.train[:5_000]
        truth = task.truth(self.comparison.seen.take(rows))
        return task.scores(task.outputs_for(task.as_vectors(truth.targets)), truth)[task.metric]

    def shown(self, score: float) -> str:
        return figure(self.best.task.metric, score)
