"""A least-squares support-vector machine with an RBF kernel, on the frozen embeddings.

Its solution has a closed form, on any device and for all classes at once. Once rows are many, only
a sample of them serve as support vectors (Nyström's method), and time grows in step with the rows.
"""

import copy
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from topwork.finetune.backbones.tensors import to_device
from topwork.finetune.core.budget import UNLIMITED, Budget
from topwork.finetune.core.events import tracked
from topwork.finetune.core.trials import HyperParams
from topwork.finetune.encoding.inputs import Settings
from topwork.finetune.models.network import Head, Network, Scaler
from topwork.finetune.tasks import Targets, Task
from topwork.finetune.training.context import FitContext
from topwork.finetune.training.fitted import Fitted, Search
from topwork.finetune.training.ridge import root_of

MAX_SUPPORT_VECTORS = 4_096
MAX_ROWS_TO_SEARCH_GAMMA = 2_048
GAMMAS = (0.25, 0.5, 1.0, 2.0)
"""In units of one over the number of features, each of which has unit variance."""
PENALTIES = (1.0, 0.3, 0.1, 0.03, 0.01, 0.003)
JITTER = 3e-3
"""Lets fp32 factorise a kernel matrix in which some rows are nearly the same."""
ROWS_AT_ONCE = 2_048


class KernelHead(Head):
    vectors: Tensor
    weight: Tensor
    bias: Tensor

    def __init__(self, task: Task, features: int, vectors: int, gamma: float) -> None:
        super().__init__(features=features, vectors=vectors, gamma=gamma)
        self.task, self.scaler = task, Scaler(features)
        self.register_buffer("vectors", torch.zeros(vectors, features))
        self.register_buffer("weight", torch.zeros(vectors, task.width))
        self.register_buffer("bias", torch.zeros(task.width))

    def kernel(self, scaled: Tensor) -> Tensor:
        distances = torch.addmm(self.vectors.square().sum(1), scaled, self.vectors.T, alpha=-2)
        distances += scaled.square().sum(1, keepdim=True)
        return distances.clamp_(min=0).mul_(-self.settings["gamma"] / scaled.shape[1]).exp_()

    def forward(self, features: Tensor) -> Tensor:
        return self.task.outputs_near(self.kernel(self.scaler(features)) @ self.weight + self.bias)


def build(task: Task, settings: Settings) -> Head:
    return KernelHead(task, **settings)


def fit(context: FitContext) -> Fitted:
    features, split = context.features, context.split
    encoders, preprocessor, _ = features.pretrained(split)
    data = context.data(features.embeddings(split))
    train, validation = data.matrices(context.hardware)
    assert isinstance(train, Tensor)
    order = torch.randperm(len(train), generator=torch.Generator().manual_seed(context.recipe.seed))
    train, targets = train[order], to_device(data.training.take(order), train.device)

    def search_over(gammas: Sequence[float], rows: int) -> tuple[KernelHead, Tensor, Search]:
        search = Search()
        for gamma in tracked("solving", gammas):
            some, penalties = (
                targets.take(torch.arange(rows)),
                context.candidates("penalty", PENALTIES),
            )
            for penalty, head in solve(
                context.task, train[:rows], some, gamma, penalties, context.budget
            ):
                context.budget.check()
                outputs = head(validation).cpu()
                choice: HyperParams = {"gamma": gamma, "penalty": penalty, "rows": rows}
                if search.add(choice, data.validation_score(outputs)):
                    best = copy.deepcopy(head), outputs
        return *best, search

    gammas = context.candidates("gamma", GAMMAS)
    rows = min(len(train), MAX_ROWS_TO_SEARCH_GAMMA) if gammas[1:] else len(train)
    head, outputs, search = search_over(gammas, rows)
    if rows < len(train):
        head, outputs, final = search_over([head.settings["gamma"]], len(train))
        search = Search(search.trials + final.trials, len(search.trials) + final.chosen)
    return Fitted(preprocessor, Network(encoders, head), outputs, search)


def solve(
    task: Task,
    rows: Tensor,
    targets: Targets,
    gamma: float,
    penalties: Sequence[float],
    budget: Budget = UNLIMITED,
) -> Iterator[tuple[float, KernelHead]]:
    """One head, solved for each penalty in turn. The first rows are the support vectors."""
    count = min(len(rows), MAX_SUPPORT_VECTORS)
    head = KernelHead(task, rows.shape[1], count, gamma).to(rows.device)
    head.scaler.fit(rows, per_column=True)
    values = task.as_vectors(targets.values)
    head.vectors, head.bias = head.scaler(rows[:count]), targets.mean(values)
    values = values - head.bias
    kernel = head.kernel(head.vectors)
    if count == len(rows):
        for penalty in penalties:
            head.weight = torch.cholesky_solve(values, root_of(kernel, penalty / targets.weights))
            yield penalty, head
        return

    # Ridge regression on features whose products approximate the kernel.
    root = root_of(kernel, JITTER)
    gram, moments = kernel.zero_(), torch.zeros_like(head.weight)
    chunks = (each.split(ROWS_AT_ONCE) for each in (rows, values, targets.weights))
    for some, their_values, weights in zip(*chunks, strict=True):
        budget.check()
        mapped = torch.linalg.solve_triangular(root, head.kernel(head.scaler(some)).T, upper=False)
        weighted = mapped * weights
        gram.addmm_(weighted, mapped.T)
        moments.addmm_(weighted, their_values)
    for penalty in penalties:
        ridge = torch.cholesky_solve(moments, root_of(gram, penalty + JITTER * len(rows) / count))
        head.weight = torch.linalg.solve_triangular(root.T, ridge, upper=True)
        yield penalty, head
