"""A least-squares support-vector machine with an RBF kernel, on the frozen embeddings.

Its solution has a closed form, on any device and for all classes at once. Once rows are many, only
a sample of them serve as support vectors (Nyström's method), and time grows in step with the rows.
"""

import copy
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from topwork.finetune.encoding.inputs import Settings
from topwork.finetune.events import tracked
from topwork.finetune.examples import Split
from topwork.finetune.features import Features
from topwork.finetune.fitted import Choice, Fitted, Search
from topwork.finetune.network import Head, Network, Scaler
from topwork.finetune.recipe import Recipe
from topwork.finetune.tasks import Task

MOST_SUPPORT_VECTORS = 4_096
MOST_ROWS_TO_SEARCH_GAMMA = 2_048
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

    def __init__(self, features: int, outputs: int, vectors: int, gamma: float) -> None:
        super().__init__(features=features, vectors=vectors, gamma=gamma)
        self.scaler = Scaler(features)
        self.register_buffer("vectors", torch.zeros(vectors, features))
        self.register_buffer("weight", torch.zeros(vectors, outputs))
        self.register_buffer("bias", torch.zeros(outputs))

    def kernel(self, scaled: Tensor) -> Tensor:
        distances = torch.addmm(self.vectors.square().sum(1), scaled, self.vectors.T, alpha=-2)
        distances += scaled.square().sum(1, keepdim=True)
        return distances.clamp_(min=0).mul_(-self.settings["gamma"] / scaled.shape[1]).exp_()

    def forward(self, features: Tensor) -> Tensor:
        return self.kernel(self.scaler(features)) @ self.weight + self.bias


def build(task: Task, settings: Settings) -> Head:
    return KernelHead(outputs=task.width, **settings)


def fit(features: Features, split: Split, task: Task, recipe: Recipe) -> Fitted:
    backbone, preprocessor, _ = features.pretrained()
    lesson = features.lesson(features.embeddings(), split, task)
    train, validation = lesson.matrices(features.hardware)
    assert isinstance(train, Tensor)
    order = torch.randperm(len(train), generator=torch.Generator().manual_seed(recipe.seed))
    train, targets = train[order], task.as_vectors(lesson.train_targets[order]).to(train.device)

    def search_over(gammas: Sequence[float], rows: int) -> tuple[KernelHead, Tensor, Search]:
        search = Search()
        for gamma in tracked("solving", gammas):
            for penalty, head in solve(train[:rows], targets[:rows], gamma, PENALTIES):
                outputs = head(validation).cpu()
                choice: Choice = {"gamma": gamma, "penalty": penalty, "rows": rows}
                if search.add(choice, lesson.judge(outputs)):
                    best = copy.deepcopy(head), outputs
        return *best, search

    head, outputs, search = search_over(GAMMAS, min(len(train), MOST_ROWS_TO_SEARCH_GAMMA))
    if len(train) > MOST_ROWS_TO_SEARCH_GAMMA:
        head, outputs, final = search_over([head.settings["gamma"]], len(train))
        search = Search(search.trials + final.trials, len(search.trials) + final.chosen)
    return Fitted(preprocessor, Network(backbone, head), outputs, search)


def solve(
    rows: Tensor, targets: Tensor, gamma: float, penalties: Sequence[float]
) -> Iterator[tuple[float, KernelHead]]:
    """One head, solved for each penalty in turn. The first rows are the support vectors."""
    count = min(len(rows), MOST_SUPPORT_VECTORS)
    head = KernelHead(rows.shape[1], targets.shape[1], count, gamma).to(rows.device)
    head.scaler.fit(rows, per_column=True)
    head.vectors, head.bias = head.scaler(rows[:count]), targets.mean(0)
    targets = targets - head.bias
    kernel = head.kernel(head.vectors)
    if count == len(rows):
        for penalty in penalties:
            head.weight = torch.cholesky_solve(targets, _root(kernel, penalty))
            yield penalty, head
        return

    # Ridge regression on features whose products approximate the kernel.
    root = _root(kernel, JITTER)
    gram, moments = kernel.zero_(), torch.zeros_like(head.weight)
    for some, their_targets in zip(
        rows.split(ROWS_AT_ONCE), targets.split(ROWS_AT_ONCE), strict=True
    ):
        mapped = torch.linalg.solve_triangular(root, head.kernel(head.scaler(some)).T, upper=False)
        gram.addmm_(mapped, mapped.T)
        moments.addmm_(mapped, their_targets)
    for penalty in penalties:
        ridge = torch.cholesky_solve(moments, _root(gram, penalty + JITTER * len(rows) / count))
        head.weight = torch.linalg.solve_triangular(root.T, ridge, upper=True)
        yield penalty, head


def _root(matrix: Tensor, ridge: float) -> Tensor:
    shifted = matrix.clone()
    shifted.diagonal().add_(ridge)
    root: Tensor = torch.linalg.cholesky(shifted)
    return root
