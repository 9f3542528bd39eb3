"""Ridge regression in closed form."""

import torch
from torch import Tensor

from topwork.finetune.backbones.tensors import Matrix, dense
from topwork.finetune.models.network import LinearHead
from topwork.finetune.tasks import Targets

MAX_EQUATIONS = 4_096
MAX_SPARSE_CELLS = 2**24
ROWS_AT_ONCE = 8_192


def is_practical(features: Matrix) -> bool:
    """Past these sizes, iterating reaches the same minimum sooner."""
    rows, width = features.shape
    is_small = isinstance(features, Tensor) or rows * width <= MAX_SPARSE_CELLS
    return is_small and min(rows, width) <= MAX_EQUATIONS


class Ridge:
    """One equation for each feature, or for each row if they are fewer. All in fp64."""

    def __init__(self, features: Matrix, targets: Targets) -> None:
        rows = dense(features)
        rows = rows.cpu() if rows.is_mps else rows
        values, weights = (each.to(rows.device).double() for each in targets)
        shares = weights / weights.sum()
        chunks = list(
            zip(*(each.split(ROWS_AT_ONCE) for each in (rows, values, shares)), strict=True)
        )
        self._centre = torch.stack([w @ x.double() for x, _, w in chunks]).sum(0)
        self._mean = shares @ values
        weighted = (
            ((x - self._centre) * w.sqrt()[:, None], (y - self._mean) * w.sqrt()[:, None])
            for x, y, w in chunks
        )
        self._rows: Tensor | None = None
        if len(rows) < rows.shape[1]:
            ((self._rows, self._moments),) = weighted
            self._gram = self._rows @ self._rows.T
            return
        self._gram = shares.new_zeros(rows.shape[1], rows.shape[1])
        self._moments = shares.new_zeros(rows.shape[1], values.shape[1])
        for x, y in weighted:
            self._gram.addmm_(x.T, x)
            self._moments.addmm_(x.T, y)

    def solve(self, head: LinearHead, l2: float) -> None:
        """Minimise half the mean squared error + l2 / 2 * W²."""
        least = 1e-9 * self._gram.diagonal().mean().item() + 1e-12
        solution = torch.cholesky_solve(self._moments, root_of(self._gram, max(l2, least)))
        weight = solution if self._rows is None else self._rows.T @ solution
        head.weight.detach().copy_(weight)
        head.bias.detach().copy_(self._mean - self._centre @ weight)


def root_of(matrix: Tensor, ridge: float | Tensor) -> Tensor:
    """The Cholesky factor, after adding to the diagonal."""
    shifted = matrix.clone()
    shifted.diagonal().add_(ridge)
    root: Tensor = torch.linalg.cholesky(shifted)
    return root
