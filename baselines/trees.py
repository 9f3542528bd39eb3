"""Gradient-boosted trees on the numbers, categories and dates, grown on the task's own loss."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from topwork.finetune import deadline
from topwork.finetune.encoding.bags import Matrix
from topwork.finetune.encoding.inputs import Settings
from topwork.finetune.encoding.rows import as_scipy, spread_of
from topwork.finetune.errors import InputError
from topwork.finetune.events import tracked
from topwork.finetune.examples import Split
from topwork.finetune.features import Features
from topwork.finetune.fitted import Fitted, Search
from topwork.finetune.network import Head, Network
from topwork.finetune.recipe import Recipe
from topwork.finetune.tasks import Task
from topwork.finetune.training.lesson import Lesson
from topwork.finetune.trials import Choice

LEAVES = (6, 31)
MOST_ROUNDS = 2_000
MOST_TREES = 30_000
"""A round grows one tree for each output."""
PATIENCE = 50
SETTINGS = {
    "learning_rate": 0.05,
    "feature_fraction_bynode": 0.5,
    "bagging_fraction": 0.8,
    "bagging_freq": 1,
    "lambda_l2": 1.0,
    "min_data_in_bin": 1,
    "feature_pre_filter": False,
    "metric": "None",
    "deterministic": True,
    "force_col_wise": True,
    "verbosity": -1,
}


class Trees(Head):
    """Holds LightGBM's own description of the trees, which is plain text."""

    text: Tensor
    start: Tensor

    def __init__(self, outputs: int, characters: int) -> None:
        super().__init__(characters=characters)
        self.register_buffer("text", torch.zeros(characters, dtype=torch.uint8))
        self.register_buffer("start", torch.zeros(outputs))

    @cached_property
    def _booster(self) -> Any:
        import lightgbm

        return lightgbm.Booster(model_str=self.text.cpu().numpy().tobytes().decode())

    def forward(self, features: Matrix) -> Tensor:
        sums = self._booster.predict(_for_lightgbm(features), raw_score=True)
        return self.start + torch.from_numpy(sums).to(self.start).view(-1, len(self.start))


def build(task: Task, settings: Settings) -> Head:
    return Trees(outputs=task.width, **settings)


def fit(features: Features, split: Split, task: Task, recipe: Recipe, settled: Choice) -> Fitted:
    preprocessor, inputs = features.raw(split, only=["table"])
    lesson, search = features.lesson(inputs, split, task, settled), Search()
    if not spread_of(inputs, split.train):
        raise InputError("its columns are the same in every row")
    for leaves in tracked("growing", lesson.options("leaves", LEAVES)):
        tried, rounds = _grow(lesson, leaves, recipe.seed)
        search.is_cut_short = deadline.left() < 0
        outputs = tried(inputs.batch(split.validation))
        if search.add({"leaves": leaves, "rounds": rounds}, lesson.judge(outputs)):
            best = Fitted(preprocessor, Network(None, tried), outputs, search)
        if search.is_cut_short:
            break
    return best


def _grow(lesson: Lesson, leaves: int, seed: int) -> tuple[Trees, int]:
    import lightgbm

    task, (targets, weights), start = lesson.task, lesson.training, lesson.constant_output()

    def outputs_at(sums: np.ndarray) -> Tensor:
        return start + torch.from_numpy(sums).float().reshape(-1, task.width)

    def slopes(sums: np.ndarray, _: object) -> tuple[np.ndarray, np.ndarray]:
        outputs = outputs_at(sums).requires_grad_()
        (gradient,) = torch.autograd.grad(weights @ task.loss(outputs, targets), outputs)
        curvature = task.curvature(outputs.detach()) * weights[:, None]
        return gradient.squeeze(1).numpy(), curvature.squeeze(1).numpy()

    def held_out_loss(sums: np.ndarray, _: object) -> tuple[str, float, bool]:
        return "loss", task.held_out_loss(outputs_at(sums), lesson.validation), False

    def stop_in_time(state: Any) -> None:
        if deadline.left() < 0:
            raise lightgbm.EarlyStopException(state.iteration, state.evaluation_result_list)

    most = min(MOST_ROUNDS, max(PATIENCE, MOST_TREES // task.width))
    stops = [] if "rounds" in lesson.settled else [lightgbm.early_stopping(PATIENCE, verbose=False)]
    train, validation = (_for_lightgbm(lesson.inputs.batch(rows)) for rows in lesson.split[:2])
    own = {"objective": slopes, "num_class": task.width, "num_leaves": leaves, "seed": seed % 2**31}
    booster = lightgbm.train(
        SETTINGS | own | {"min_data_in_leaf": min(20, 1 + len(targets) // 50)},
        train_set := lightgbm.Dataset(train),
        num_boost_round=int(lesson.settled.get("rounds", most)),
        valid_sets=[train_set.create_valid(validation)],
        feval=held_out_loss,
        callbacks=[*stops, stop_in_time],
    )
    text = bytearray(booster.model_to_string().encode())
    trees = Trees(task.width, len(text))
    trees.text, trees.start = torch.frombuffer(text, dtype=torch.uint8), start
    return trees, booster.best_iteration or booster.current_iteration()


def _for_lightgbm(features: Matrix) -> Any:
    from scipy.sparse import csr_matrix

    return (
        features.cpu().numpy() if isinstance(features, Tensor) else csr_matrix(as_scipy(features))
    )
