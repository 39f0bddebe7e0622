"""A constant sparse matrix. On a CPU, its `embedding_bag` products are several times as fast as `torch.sparse`."""

from typing import Any

import torch
from scipy.sparse import csr_array
from torch import Tensor, nn


class SparseMatrix(nn.Module):
    """A constant sparse matrix whose product is differentiable in the dense operand. It is not in the `state_dict`."""

    def __init__(self, matrix: csr_array) -> None:
        super().__init__()
        self.csr = _CsrMatrix(matrix)
        self.transposed_csr = _CsrMatrix(matrix.T.tocsr())

    def forward(self, vectors: Tensor) -> Tensor:
        """Return `matrix @ vectors` [rows, E], for `vectors` [columns, E]."""
        return _SparseProduct.apply(self, vectors)

    def get_row_entries(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the column indices and the values [B, N] of the entries of `rows` [B], padded with values of 0."""
        start = self.csr.row_offsets[rows, None]
        stop = self.csr.row_offsets[rows + 1, None]
        entry = start + torch.arange(int((stop - start).max()), device=rows.device)
        is_entry = entry < stop
        return self.csr.column_indices[entry * is_entry], self.csr.values[entry * is_entry] * is_entry


class _CsrMatrix(nn.Module):
    """The CSR arrays of a matrix as buffers. Calling it multiplies without recording a gradient."""

    def __init__(self, matrix: csr_array) -> None:
        super().__init__()
        self.row_offsets = nn.Buffer(torch.tensor(matrix.indptr).long(), persistent=False)
        self.column_indices = nn.Buffer(torch.tensor(matrix.indices).long(), persistent=False)
        self.values = nn.Buffer(torch.tensor(matrix.data).float(), persistent=False)

    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.embedding_bag(
            self.column_indices,
            vectors.detach().contiguous(),
            self.row_offsets,
            mode="sum",
            per_sample_weights=self.values,
            include_last_offset=True,
        )


class _SparseProduct(torch.autograd.Function):
    """`matrix @ vectors`, whose backward pass uses the precomputed transpose."""

    @staticmethod
    def forward(ctx: Any, matrix: SparseMatrix, vectors: Tensor) -> Tensor:
        ctx.matrix = matrix
        return matrix.csr(vectors)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, ctx.matrix.transposed_csr(gradient)
