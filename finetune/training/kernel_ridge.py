"""Kernel ridge regression with an RBF kernel, in closed form, on any device.

Past the rows that memory and time allow, only a sample of them serve as support vectors (Nyström's
method), and time grows in step with the rows.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor

from topwork.finetune.core.budget import UNLIMITED, Budget
from topwork.finetune.training.ridge import root_of

MAX_EXACT_ROWS = {"cuda": 50_000, "cpu": 20_000}
"""Time grows with the cube of the rows, and the model with the rows themselves."""
SHARE_OF_THE_MEMORY = 1 / 3
BYTES_A_CELL = 12
"""The kernel matrix, its shifted copy and its factor, in fp32."""
SLOW_FLOPS, FAST_FLOPS = 3e10, 1e11
NYSTROM_SHARE = 1 / 4
MAX_GROWTH = 1.3
"""An exact solution stays exact with the validation rows added."""
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
JITTER = 3e-3
"""Lets fp32 factorise a kernel matrix in which some rows are nearly the same."""
ROWS_AT_ONCE = 2_048


def rbf(rows: Tensor, vectors: Tensor, gamma: float) -> Tensor:
    """`gamma` is in units of one over the number of features."""
    distances = torch.addmm(vectors.square().sum(1), rows, vectors.T, alpha=-2)
    distances += rows.square().sum(1, keepdim=True)
    return distances.clamp_(min=0).mul_(-gamma / rows.shape[1]).exp_()


def support_vectors(
    rows: int, device: torch.device, budget: Budget = UNLIMITED, earlier: int = 0
) -> int:
    """How many of so many rows there is room and time for. A refit has no fewer than `earlier`."""
    is_cuda = device.type == "cuda"
    memory = torch.cuda.mem_get_info()[1] if is_cuda else _host_memory()
    most = min(
        MAX_EXACT_ROWS["cuda" if is_cuda else "cpu"],
        math.sqrt(SHARE_OF_THE_MEMORY * memory / BYTES_A_CELL),
        math.inf if is_cuda else math.cbrt(3 * SLOW_FLOPS * max(budget.left, 1)),
    )
    if rows <= max(most, MAX_GROWTH * earlier):
        return rows
    return max(int(NYSTROM_SHARE * most), earlier)


def solve(
    rows: Tensor,
    count: int,
    values: Tensor,
    weights: Tensor,
    gamma: float,
    penalties: Sequence[float],
    budget: Budget = UNLIMITED,
) -> Iterator[Tensor]:
    """For each penalty, the coefficients of the support vectors: the first `count` rows."""
    budget.check(0 if rows.is_cuda else count**3 / 3 / FAST_FLOPS)  # It cannot be interrupted.
    vectors = rows[:count]
    kernel = rbf(vectors, vectors, gamma)
    if count == len(rows):
        for penalty in penalties:
            yield torch.cholesky_solve(
                values, root_of(kernel, (penalty / weights).clamp(min=JITTER))
            )
        return

    # Ridge regression on features whose products approximate the kernel.
    root = root_of(kernel, JITTER)
    gram, moments = kernel.zero_(), values.new_zeros(count, values.shape[1])
    chunks = (each.split(ROWS_AT_ONCE) for each in (rows, values, weights))
    for some, their_values, their_weights in zip(*chunks, strict=True):
        budget.check()
        mapped = torch.linalg.solve_triangular(root, rbf(some, vectors, gamma).T, upper=False)
        weighted = mapped * their_weights
        gram.addmm_(weighted, mapped.T)
        moments.addmm_(weighted, their_values)
    for penalty in penalties:
        ridge = torch.cholesky_solve(moments, root_of(gram, penalty + JITTER * len(rows) / count))
        yield torch.linalg.solve_triangular(root.T, ridge, upper=True)


def _host_memory() -> int:
    total: int = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # With no limit, the file is missing or says "max".
        return min(total, int(CONTAINER_LIMIT.read_text()))
    return total
