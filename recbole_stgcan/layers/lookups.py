"""Sums of embedding lookups on a CPU, which allocate nothing for the individual lookups."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recbole_stgcan.layers.basics import Table
from recbole_stgcan.layers.kernels.linear_algebra import add_table_rows

UNIT_WEIGHTS = np.empty((0, 0), np.float32)


class Lookup(NamedTuple):
    """One lookup of a sum.

    Attributes:
        table: The embedding.
        indices: The indices [...], or [..., K] with `weights`.
        weights: The constant float32 weights [..., K] of a sum over the last axis of `indices`.
    """

    table: Table
    indices: Tensor
    weights: np.ndarray | None = None


class LookupSum:
    """The sum of float32 `lookups` times `scale`, outside autograd.

    Attributes:
        vectors: The sum, which has the `shape` [..., E].
    """

    def __init__(self, lookups: Sequence[Lookup], shape: Sequence[int], scale: float = 1.0) -> None:
        self.vectors = np.zeros(shape, np.float32)
        self._scale = float(scale)
        self._terms = []
        vectors = self.vectors.reshape(-1, shape[-1])
        for table, indices, weights in lookups:
            rows = convert_to_array(table.map_indices(indices)).reshape(len(vectors), -1)
            weights = UNIT_WEIGHTS if weights is None else weights.reshape(rows.shape)
            self._terms.append((table.weight, rows, weights))
            add_table_rows(convert_to_array(table.weight), rows, weights, self._scale, vectors, False)

    def add_gradients(self, gradient: np.ndarray, scale: float) -> None:
        """Add the part of each table in `scale` times the `gradient` of `vectors` to its `weight.grad`."""
        vectors = gradient.reshape(-1, self.vectors.shape[-1])
        for weight, rows, row_weights in self._terms:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            add_table_rows(weight.grad.numpy(), rows, row_weights, self._scale * scale, vectors, True)


def convert_to_array(tensor: Tensor) -> np.ndarray:
    """Return a CPU tensor as a C-contiguous array, which shares its memory if it is contiguous."""
    return np.ascontiguousarray((tensor.detach() if tensor.requires_grad else tensor).numpy())
