"""Gradient-boosted trees on the numbers, categories and dates, grown on the task's own loss."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from topwork.finetune.backbones.tensors import Matrix, as_array, to_device
from topwork.finetune.core.errors import InputError
from topwork.finetune.core.events import tracked
from topwork.finetune.encoding.inputs import Batch, Settings
from topwork.finetune.encoding.rows import spread_of
from topwork.finetune.models.network import Head, Network
from topwork.finetune.tasks import Task
from topwork.finetune.training.context import FitContext
from topwork.finetune.training.fit_data import FitData
from topwork.finetune.training.fitted import Fitted, Search

LEAVES = (6, 31)
MAX_ROUNDS = 2_000
MAX_TREES = 30_000
"""A round grows one tree for each output."""
PATIENCE = 50
BINS_OF_A_COLUMN, BINS_OF_A_TABLE, ROWS_OF_A_BIN = (15, 255), 2**15, 32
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
        sums = self._booster.predict(_for_lightgbm(as_array(features)), raw_score=True)
        return self.start + torch.from_numpy(sums).to(self.start).view(-1, len(self.start))


def build(task: Task, settings: Settings) -> Head:
    return Trees(outputs=task.width, **settings)


def fit(context: FitContext) -> Fitted:
    split = context.split
    preprocessor, inputs = context.features.raw(split, only=["table"])
    data, search = context.data(inputs), Search()
    if not spread_of(inputs, split.train):
        raise InputError("its columns are the same in every row")
    for leaves in tracked("growing", context.candidates("leaves", LEAVES)):
        tried, rounds = _grow(data, leaves, context)
        search.is_cut_short = context.budget.left < 0
        outputs = tried(to_device(inputs.batch(split.validation), torch.device("cpu")))
        if search.add({"leaves": leaves, "rounds": rounds}, data.validation_score(outputs)):
            best = Fitted(preprocessor, Network(None, tried), outputs, search)
        if search.is_cut_short:
            break
    return best


def _grow(data: FitData, leaves: int, context: FitContext) -> tuple[Trees, int]:
    import lightgbm

    task, (targets, weights), start = data.task, data.training, data.constant_output()

    def outputs_at(sums: np.ndarray) -> Tensor:
        return start + torch.from_numpy(sums).float().reshape(-1, task.width)

    def slopes(sums: np.ndarray, _: object) -> tuple[np.ndarray, np.ndarray]:
        outputs = outputs_at(sums).requires_grad_()
        (gradient,) = torch.autograd.grad(weights @ task.loss(outputs, targets), outputs)
        curvature = task.curvature(outputs.detach()) * weights[:, None]
        return gradient.squeeze(1).numpy(), curvature.squeeze(1).numpy()

    def held_out_loss(sums: np.ndarray, _: object) -> tuple[str, float, bool]:
        return "loss", task.held_out_loss(outputs_at(sums), data.validation), False

    def stop_in_time(state: Any) -> None:
        if context.budget.left < 0:
            raise lightgbm.EarlyStopException(state.iteration, state.evaluation_result_list)

    most = min(MAX_ROUNDS, max(PATIENCE, MAX_TREES // task.width))
    stops = (
        []
        if "rounds" in context.fixed_params
        else [lightgbm.early_stopping(PATIENCE, verbose=False)]
    )
    train, validation = (_for_lightgbm(data.inputs.batch(rows)) for rows in data.split[:2])
    own = {
        "objective": slopes,
        "num_class": task.width,
        "num_leaves": leaves,
        "max_bin": _bins(train),
        "seed": context.recipe.seed % 2**31,
    }
    booster = lightgbm.train(
        SETTINGS | own | {"min_data_in_leaf": min(20, 1 + len(targets) // 50)},
        train_set := lightgbm.Dataset(train),
        num_boost_round=int(context.fixed_params.get("rounds", most)),
        valid_sets=[train_set.create_valid(validation)],
        feval=held_out_loss,
        callbacks=[*stops, stop_in_time],
    )
    text = bytearray(booster.model_to_string().encode())
    trees = Trees(task.width, len(text))
    trees.text, trees.start = torch.frombuffer(text, dtype=torch.uint8), start
    return trees, booster.best_iteration or booster.current_iteration()


def _bins(features: Any) -> int:
    """Each split scans every bin. In a short, wide table, that is nearly all of the work."""
    rows = features.shape[0]
    filled_columns = max(1, features.size // rows)
    bins = max(rows // ROWS_OF_A_BIN, BINS_OF_A_TABLE // filled_columns)
    return int(np.clip(bins, *BINS_OF_A_COLUMN))


def _for_lightgbm(features: Batch) -> Batch:
    """It takes SciPy's matrices, but not its arrays."""
    return sparse.csr_matrix(features) if sparse.issparse(features) else features
