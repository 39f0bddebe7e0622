"""Chunked computation of score matrices, which bounds the size of intermediate tensors."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


def get_floats_per_chunk(device: torch.device) -> int:
    """Return the element count of a chunk's largest tensor. On a CPU, several such tensors fit in the cache."""
    return 1 << 19 if device.type == "cpu" else 1 << 26


def compute_score_matrix(
    score_columns: Callable[[Tensor], Tensor],
    row_count: int,
    column_count: int,
    device: torch.device,
    floats_per_score: int = 1,
) -> Tensor:
    """Fill a matrix one chunk of columns at a time.

    Args:
        score_columns: Maps column indices [1, C] to scores [row_count, C], or to [1, C] if all rows share them.
        row_count: The number of rows.
        column_count: The number of columns.
        device: The device of the result.
        floats_per_score: The element count, for each score, of the largest tensor in `score_columns`.

    Returns:
        The scores [row_count, column_count].
    """
    # NumPy requests huge pages. With torch's CPU allocator, page faults cost more than computing most scores.
    matrix = (
        torch.from_numpy(np.empty((row_count, column_count), np.float32))
        if device.type == "cpu"
        else torch.empty(row_count, column_count, device=device)
    )
    chunk_size = 64 * max(get_floats_per_chunk(device) // (64 * row_count * floats_per_score), 1)
    columns = torch.arange(column_count, device=device)
    for start in range(0, column_count, chunk_size):
        matrix[:, start : start + chunk_size] = score_columns(columns[None, start : start + chunk_size])
    return matrix
