"""A least-squares support-vector machine with an RBF kernel, on frozen features of three depths."""

from collections.abc import Iterator, Sequence
from itertools import product

import torch
from torch import Tensor

from topwork.finetune.backbones.tensors import to_device
from topwork.finetune.core.events import tracked
from topwork.finetune.core.trials import HyperParams
from topwork.finetune.encoding.inputs import Settings
from topwork.finetune.models.network import Head, Network, Scaler
from topwork.finetune.tasks import Targets, Task
from topwork.finetune.training import kernel_ridge
from topwork.finetune.training.context import FitContext
from topwork.finetune.training.fitted import Fitted, Search

MAX_ROWS_TO_SEARCH_ON = 2_048
INTERMEDIATE_SHARES = (0.15, 0.5)
"""Of the squared distance between two rows. Tone shows early in a backbone, and topics late."""
GAMMAS = (0.25, 0.5, 1.0)
PENALTIES = (1.0, 0.3, 0.1, 0.03, 0.01)


class KernelHead(Head):
    vectors: Tensor
    weight: Tensor
    bias: Tensor

    def __init__(self, task: Task, features: int, vectors: int, gamma: float) -> None:
        super().__init__(features=features, vectors=vectors, gamma=gamma)
        self.task, self.scaler = task, Scaler(features)
        self.register_buffer("vectors", torch.empty(vectors, features))
        self.register_buffer("weight", torch.empty(vectors, task.width))
        self.register_buffer("bias", torch.empty(task.width))

    def kernel(self, features: Tensor) -> Tensor:
        return kernel_ridge.rbf(self.scaler(features), self.vectors, self.settings["gamma"])

    def outputs(self, kernel: Tensor) -> Tensor:
        return self.task.outputs_near(kernel @ self.weight + self.bias)

    def forward(self, features: Tensor) -> Tensor:
        return self.outputs(self.kernel(features))


def build(task: Task, settings: Settings) -> Head:
    return KernelHead(task, **settings)


def fit(context: FitContext) -> Fitted:
    """The hyperparameters are searched on a sample of the training rows."""
    features, split = context.features, context.split
    encoders, inputs, is_intermediate = features.multi_layer(split)
    data = context.data(inputs)
    train, validation = data.matrices(context.hardware)
    assert isinstance(train, Tensor)
    assert isinstance(validation, Tensor)
    order = torch.randperm(len(train), generator=torch.Generator().manual_seed(context.recipe.seed))
    targets = to_device(data.training, train.device)

    def tried(
        rows: Tensor, share: float, gamma: float, penalties: Sequence[float]
    ) -> Iterator[tuple[KernelHead, Tensor]]:
        weights = _feature_weights(is_intermediate, share).to(train.device)
        kernel = None
        for head in _solved(train[rows], targets.take(rows), weights, gamma, penalties, context):
            context.budget.check()
            kernel = head.kernel(validation) if kernel is None else kernel
            yield head, head.outputs(kernel).cpu()

    shares = INTERMEDIATE_SHARES if is_intermediate.any() else [0.0]
    search, fixed = Search(is_by_loss=True), context.fixed_params
    for share, gamma in () if fixed else tracked("solving", list(product(shares, GAMMAS))):
        solutions = tried(order[:MAX_ROWS_TO_SEARCH_ON], share, gamma, PENALTIES)
        for penalty, (_, outputs) in zip(PENALTIES, solutions, strict=True):
            choice: HyperParams = {"intermediate": share, "gamma": gamma, "penalty": penalty}
            search.add(choice, data.validation_score(outputs))

    final, is_sampled = Search(is_by_loss=True), len(train) > MAX_ROWS_TO_SEARCH_ON
    for choice in [fixed] if fixed else _finalists(search, is_sampled, context):
        share, gamma, penalty = (float(choice[n]) for n in ("intermediate", "gamma", "penalty"))
        (solution,) = tried(order, share, gamma, [penalty])
        if final.add(choice | {"rows": len(train)}, data.validation_score(solution[1])):
            head, outputs = solution
    if fixed or is_sampled:
        search = Search(search.trials + final.trials, len(search.trials) + final.chosen, True)
    preprocessor, network = features.pretrained(split).preprocessor, Network(encoders, head)
    return Fitted(
        preprocessor, network, outputs, search, also_chosen={"vectors": len(head.vectors)}
    )


def _finalists(search: Search, is_sampled: bool, context: FitContext) -> list[HyperParams]:
    """More rows can use more of the intermediate features than a sample shows."""
    if not is_sampled or context.budget.is_limited:
        return [search.choice]
    most = max(search.trials, key=lambda trial: (trial.choice["intermediate"], -trial.loss)).choice
    return [search.choice] if most == search.choice else [search.choice, most]


def _solved(
    rows: Tensor,
    targets: Targets,
    feature_weights: Tensor,
    gamma: float,
    penalties: Sequence[float],
    context: FitContext,
) -> Iterator[KernelHead]:
    """One head, solved for each penalty in turn."""
    earlier = int(context.fixed_params.get("vectors", 0))
    count = kernel_ridge.support_vectors(len(rows), rows.device, context.budget, earlier)
    head = KernelHead(context.task, rows.shape[1], count, gamma).to(rows.device)
    head.scaler.fit(rows, per_column=True)
    head.scaler.scale /= feature_weights.sqrt()
    rows, values = head.scaler(rows), context.task.as_vectors(targets.values)
    head.vectors, head.bias = rows[:count].clone(), targets.mean(values)
    problem = rows, count, values - head.bias, targets.weights
    for coefficients in kernel_ridge.solve(*problem, gamma, penalties, context.budget):
        head.weight = coefficients
        yield head


def _feature_weights(is_intermediate: Tensor, share: float) -> Tensor:
    """With a mean of 1, and this share of their sum on the intermediate features."""
    usual = is_intermediate.float().mean()
    return torch.where(is_intermediate, share / usual, (1 - share) / (1 - usual))
