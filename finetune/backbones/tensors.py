"""Batches as tensors on a device."""

from typing import NamedTuple, Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional

from topwork.finetune.encoding.inputs import Batch


class Sparse(NamedTuple):
    """A matrix in compressed rows, multiplied by a kernel that every device has."""

    columns: Tensor
    values: Tensor
    offsets: Tensor
    width: int

    @classmethod
    def of(cls, matrix: sparse.csr_array) -> Self:
        parts = matrix.indices.astype(np.int64), matrix.data, matrix.indptr.astype(np.int64)
        columns, values, offsets = map(torch.from_numpy, parts)
        return cls(columns, values, offsets, matrix.shape[1])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.offsets) - 1, self.width

    @property
    def rows(self) -> Tensor:
        """The row of each value."""
        return torch.repeat_interleave(self.offsets.diff(), output_size=len(self.values))

    def __matmul__(self, dense: Tensor) -> Tensor:
        return functional.embedding_bag(
            self.columns,
            dense,
            self.offsets,
            mode="sum",
            per_sample_weights=self.values,
            include_last_offset=True,
        )

    def t(self) -> Sparse:
        columns, order = self.columns.sort(stable=True)
        offsets = torch.searchsorted(columns, torch.arange(self.width + 1, device=columns.device))
        return Sparse(self.rows[order], self.values[order], offsets, self.shape[0])

    def to_dense(self) -> Tensor:
        return self.values.new_zeros(self.shape).index_put_((self.rows, self.columns), self.values)


Matrix = Tensor | Sparse


def dense(matrix: Matrix) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else matrix.to_dense()


def squared_norms(matrix: Matrix) -> Tensor:
    if isinstance(matrix, Tensor):
        return torch.linalg.vector_norm(matrix, dim=1).square()
    squares = matrix._replace(values=matrix.values.square())
    return (squares @ matrix.values.new_ones(matrix.width, 1))[:, 0]


def to_device(batch: Batch, device: torch.device) -> Batch:
    """The same structure, with tensors in the place of arrays."""
    if isinstance(batch, sparse.csr_array):
        batch = Sparse.of(batch)
    if isinstance(batch, dict):
        return {name: to_device(part, device) for name, part in batch.items()}
    if isinstance(batch, tuple):
        return type(batch)(*(to_device(part, device) for part in batch))
    if isinstance(batch, np.ndarray | Tensor):
        return torch.as_tensor(batch).to(device, non_blocking=device.type == "cuda")
    return batch


def as_array(matrix: Matrix) -> np.ndarray | sparse.csr_array:
    if isinstance(matrix, Tensor):
        return matrix.cpu().numpy()
    parts = tuple(each.cpu().numpy() for each in (matrix.values, matrix.columns, matrix.offsets))
    return sparse.csr_array(parts, shape=matrix.shape)
