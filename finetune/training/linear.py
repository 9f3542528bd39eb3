"""Fit a linear head, by the solver that suits its size, choosing its penalty on validation rows."""

import copy
import itertools
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from topwork.finetune.backbones.tensors import Matrix, squared_norms, to_device
from topwork.finetune.core.budget import UNLIMITED, Budget
from topwork.finetune.core.events import tracked
from topwork.finetune.models.network import LinearHead
from topwork.finetune.tasks import Targets, Task
from topwork.finetune.training import ridge, stochastic
from topwork.finetune.training.context import FitContext
from topwork.finetune.training.fit_data import FitData
from topwork.finetune.training.fitted import Search

INVERSE_PENALTIES = (0.3, 1, 3, 10, 30, 100, 300, 1_000)
"""As scikit-learn's C for rows of unit length. Each solution is the start of the next."""
FOR_MANY_CLASSES = (10, 100, 1_000)
"""Fewer, as each takes long. Thousands of classes need large outputs, and so weak penalties."""
MIN_EVALUATIONS, MAX_ITERATIONS = 10, 100
WEIGHT_TOLERANCE = 0.02


class Solution(NamedTuple):
    head: LinearHead
    outputs: Tensor
    """On the validation rows."""
    search: Search


def solve_head(data: FitData, context: FitContext, *, per_column: bool) -> Solution:
    """`per_column` gives each feature unit variance; otherwise they keep their proportions."""
    recipe, hardware, budget = context.recipe, context.hardware, context.budget
    train, validation = data.matrices(hardware)
    head = LinearHead(train.shape[1], data.task.width).to(hardware.device)
    head.scaler.fit(train, per_column=per_column)
    train = head.scaler(train)
    head.bias.detach().copy_(data.constant_output())
    targets = to_device(data.training, hardware.device)
    is_ridge = data.task.is_least_squares and not recipe.l1 and ridge.is_practical(train)
    exact = ridge.Ridge(train, targets) if is_ridge else None
    is_stochastic = not recipe.l1 and stochastic.is_needed(train, data.task)
    unit = squared_norms(train).mean().item() / train.shape[0]
    is_given = recipe.l2 is not None or recipe.l1 > 0
    grid = FOR_MANY_CLASSES if is_stochastic else INVERSE_PENALTIES
    penalties = [recipe.l2 or 0.0] if is_given else [unit / c for c in grid]

    candidates, search = context.candidates("l2", penalties), Search(is_by_loss=True)
    best = copy.deepcopy(head) if candidates[1:] else head
    for l2 in tracked("solving", candidates):
        if search.trials and budget.left < 0:
            search.is_cut_short = True
            break
        if exact:
            exact.solve(head, l2)
        elif is_stochastic:
            search.is_cut_short = not stochastic.minimise(
                head, train, targets, data.task, l2, budget
            )
        else:
            search.is_cut_short = not minimise(
                head, train, targets, data.task, recipe.l1, l2, budget
            )
        with torch.no_grad():
            outputs = head(validation).cpu()
        if not search.add({"l2": l2}, data.validation_score(outputs)):
            break
        best_outputs = outputs
        best.load_state_dict(head.state_dict())
    return Solution(best, best_outputs, search)


def minimise(
    head: LinearHead,
    features: Matrix,
    targets: Targets,
    task: Task,
    l1: float,
    l2: float,
    budget: Budget = UNLIMITED,
) -> bool:
    """Minimise the mean loss + l1 * |W| + l2 / 2 * W², from the head's present weights.

    Return whether there was time to finish.
    """
    times = _multiplier(features)
    # |W| has no gradient at zero. As the least (U² + V²) / 2 with U * V = W, it is smooth.
    gains = torch.ones_like(head.weight, requires_grad=True)
    variables = [head.weight, head.bias, *([gains] if l1 else [])]
    optimizer = torch.optim.LBFGS(
        variables,
        max_iter=MAX_ITERATIONS * (10 if l1 else 1),
        history_size=8,
        # A gradient g leaves the weights within about g / l2 of the minimum.
        tolerance_grad=WEIGHT_TOLERANCE * l2 / (squared_norms(features).mean().sqrt().item() or 1),
        line_search_fn="strong_wolfe",
    )

    def objective() -> Tensor:
        budget.check()
        if next(evaluations) > MIN_EVALUATIONS and budget.left < 0:
            raise TimeoutError
        optimizer.zero_grad()
        weight = head.weight * gains if l1 else head.weight
        losses = task.loss(times(weight) + head.bias, targets.values)
        loss = targets.mean(losses) + l2 / 2 * weight.square().sum()
        if l1:
            loss = loss + l1 / 2 * (head.weight.square().sum() + gains.square().sum())
        loss.backward()
        return loss.detach()

    evaluations, is_finished = itertools.count(), False
    with suppress(TimeoutError):
        optimizer.step(objective)
        is_finished = True
    optimizer.zero_grad()
    if l1:
        head.weight.detach().mul_(gains.detach())
    return is_finished


def _multiplier(features: Matrix) -> Callable[[Tensor], Tensor]:
    """`features @ weight`, arranged so that the backward pass is as quick as the forward one."""
    if isinstance(features, Tensor):
        return lambda weight: torch.nn.functional.linear(features, weight.T.contiguous())
    transposed = features.t()

    class SparseProduct(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, weight: Tensor) -> Tensor:
            return features @ weight.detach()

        @staticmethod
        def backward(context: Any, *gradients: Tensor) -> Tensor:
            return transposed @ gradients[0]

    return SparseProduct.apply
