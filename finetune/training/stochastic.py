"""Fit a linear head with very many classes by stochastic gradient descent, in place.

L-BFGS keeps some twenty copies of the weights, and several of all the rows' outputs. This keeps one
of the weights and a batch of outputs. Few rows of a batch share a class, so each row can take a
long step, and a few passes come close to the minimum.
"""

import math

import torch
from torch import Tensor

from topwork.finetune.backbones.tensors import Matrix, Sparse, squared_norms
from topwork.finetune.core.budget import UNLIMITED, Budget
from topwork.finetune.models.network import LinearHead
from topwork.finetune.tasks import Targets, Task

MIN_CLASSES = 256
MAX_WEIGHTS_FOR_LBFGS, MAX_OUTPUTS_FOR_LBFGS = 2**24, 2**25
BATCH_ROWS = 128
LONGEST_STEP = 7.0
"""About how far a step can move a row's output. Shorter ones take more passes; longer overshoot."""
BIAS_STEP_SHARE = 0.1
"""A bias moves every row's output, so its steps are shorter."""
MEMORY = 0.1
"""The weight that a slope still has a pass later. Steps must grow as the loss flattens."""
MAX_PASSES = 30
TOLERANCE = 0.015
"""A pass that changes the objective by less than this share is the last."""


def is_needed(features: Matrix, task: Task) -> bool:
    """Past these sizes, L-BFGS takes gigabytes."""
    rows, width = features.shape
    return len(task.classes) >= MIN_CLASSES and (
        width * task.width > MAX_WEIGHTS_FOR_LBFGS or rows * task.width > MAX_OUTPUTS_FOR_LBFGS
    )


def minimise(
    head: LinearHead,
    features: Matrix,
    targets: Targets,
    task: Task,
    l2: float,
    budget: Budget = UNLIMITED,
) -> bool:
    """Minimise the mean loss + l2 / 2 * W², from the head's present weights.

    Return whether there was time to finish.
    """
    weight, bias = head.weight.detach(), head.bias.detach()
    targets = Targets(targets.values, targets.weights / targets.weights.mean())
    unit = squared_norms(features).mean().item() or 1
    squares, rows_seen, earlier = torch.ones_like(bias), 0, math.inf
    shuffler = torch.Generator().manual_seed(0)
    for _ in range(MAX_PASSES):
        order = torch.randperm(features.shape[0], generator=shuffler).to(weight.device)
        # The penalty shrinks all of a class's weights at each step. It is applied once a pass.
        shrinkage, loss = torch.ones_like(bias), 0.0
        for rows in order.split(BATCH_ROWS):
            budget.check()
            batch = _rows_of(features, rows)
            outputs = torch.addcmul(bias, batch @ weight, shrinkage).requires_grad_()
            own = targets.take(rows)
            summed = task.loss(outputs, own.values) @ own.weights.to(outputs)
            (slopes,) = torch.autograd.grad(summed, outputs)  # [rows, classes]
            # RMSProp's step for each class, which tends to 1 / (l2 * t) as in Pegasos.
            sizes = slopes.abs().sum(0)
            if not rows_seen:
                squares *= (sizes.sum() / len(rows)).square()
            squares = squares * MEMORY ** (len(rows) / len(order)) + sizes.square()
            rows_seen += len(rows)
            steps = 1 / (unit / LONGEST_STEP * (squares + 1e-12).sqrt() + l2 * rows_seen)
            bias -= BIAS_STEP_SHARE * unit * steps * slopes.sum(0)
            _add_product(weight, batch, slopes.mul_(-steps / shrinkage))
            shrinkage /= 1 + l2 * len(rows) * steps
            loss += summed.item()
        weight *= shrinkage
        objective = loss / len(order) + l2 / 2 * squared_norms(weight).sum().item()
        if abs(objective - earlier) < TOLERANCE * objective:
            break
        if budget.left < 0:
            return False
        earlier = objective
    return True


def _rows_of(features: Matrix, rows: Tensor) -> Matrix:
    if isinstance(features, Tensor):
        return features[rows]
    starts = features.offsets[rows]
    counts = features.offsets[rows + 1] - starts
    offsets = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
    shifts = (starts - offsets[:-1]).repeat_interleave(counts)
    places = torch.arange(len(shifts), device=rows.device) + shifts
    return Sparse(features.columns[places], features.values[places], offsets, features.width)


def _add_product(weight: Tensor, batch: Matrix, changes: Tensor) -> None:
    """`weight += batch.T @ changes`, touching only the weights of the terms in the batch."""
    if isinstance(batch, Tensor):
        weight.addmm_(batch.T, changes)
        return
    places = torch.stack([batch.columns, batch.rows])
    shape = batch.shape[::-1]
    transposed = torch.sparse_coo_tensor(places, batch.values, shape, check_invariants=False)
    weight.addmm_(transposed, changes)
