"""Vector and matrix products on small float32 arrays. The last axis of each array must be contiguous."""

import numpy as np

from recbole_stgcan.index.jit import compact_cached_jit, inline_jit, subroutine_jit
from recbole_stgcan.layers.kernels.simd import (
    VECTOR_WIDTH,
    broadcast_value,
    load_vector,
    multiply_add,
    store_vector,
    sum_elements,
)


@inline_jit
def compute_dot(first: np.ndarray, second: np.ndarray, count: int) -> np.float32:
    """Return the inner product of the first `count` elements of two vectors."""
    total = broadcast_value(0)
    for start in range(0, count, VECTOR_WIDTH):
        total = multiply_add(load_vector(first, start, count), load_vector(second, start, count), total)
    return sum_elements(total)


@inline_jit
def add_scaled(total: np.ndarray, scale: np.float32, values: np.ndarray, count: int) -> None:
    """Add `scale * values` to the first `count` elements of `total`."""
    for start in range(0, count, VECTOR_WIDTH):
        result = multiply_add(
            broadcast_value(scale), load_vector(values, start, count), load_vector(total, start, count)
        )
        store_vector(total, start, count, result)


@subroutine_jit
def multiply_matrices(left: np.ndarray, right: np.ndarray, result: np.ndarray, is_added: bool) -> None:
    """Write `left @ right` to the top left corner of `result`, or add it if `is_added`. `left` may be transposed."""
    last_row = len(left) - 1
    column_count = right.shape[1]
    initial_count = column_count if is_added else 0
    for start in range(0, column_count, VECTOR_WIDTH):
        # A tile of four rows stays in registers. Past the end of `left`, it repeats the last row.
        for row_0 in range(0, len(left), 4):
            row_1 = min(row_0 + 1, last_row)
            row_2 = min(row_0 + 2, last_row)
            row_3 = min(row_0 + 3, last_row)
            total_0 = load_vector(result[row_0], start, initial_count)
            total_1 = load_vector(result[row_1], start, initial_count)
            total_2 = load_vector(result[row_2], start, initial_count)
            total_3 = load_vector(result[row_3], start, initial_count)
            for index in range(left.shape[1]):
                vector = load_vector(right[index], start, column_count)
                total_0 = multiply_add(broadcast_value(left[row_0, index]), vector, total_0)
                total_1 = multiply_add(broadcast_value(left[row_1, index]), vector, total_1)
                total_2 = multiply_add(broadcast_value(left[row_2, index]), vector, total_2)
                total_3 = multiply_add(broadcast_value(left[row_3, index]), vector, total_3)
            store_vector(result[row_0], start, column_count, total_0)
            store_vector(result[row_1], start, column_count, total_1)
            store_vector(result[row_2], start, column_count, total_2)
            store_vector(result[row_3], start, column_count, total_3)


@subroutine_jit
def multiply_transposed(
    left: np.ndarray, right: np.ndarray, result: np.ndarray, is_added: bool, scratch: np.ndarray
) -> None:
    """Apply `multiply_matrices` to `left` and the transpose of `right`, which must fit in the vector `scratch`."""
    if len(left) == 1:  # The transposition would cost more than the product.
        for row in range(len(right)):
            result[0, row] = compute_dot(left[0], right[row], right.shape[1]) + (result[0, row] if is_added else 0)
        return
    transposed = scratch[: right.size].reshape(right.shape[1], len(right))
    for row in range(len(right)):
        for column in range(right.shape[1]):
            transposed[column, row] = right[row, column]
    multiply_matrices(left, transposed, result, is_added)


@subroutine_jit
def add_linear_gradients(
    inputs: np.ndarray,
    matrix: np.ndarray,
    output_gradient: np.ndarray,
    input_gradient: np.ndarray,
    matrix_gradient: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Add the gradients of both operands of `inputs @ matrix`."""
    multiply_transposed(output_gradient, matrix, input_gradient, True, scratch)
    multiply_matrices(inputs.T, output_gradient, matrix_gradient, True)


@compact_cached_jit
def add_table_rows(
    table: np.ndarray, rows: np.ndarray, weights: np.ndarray, scale: float, vectors: np.ndarray, is_gradient: bool
) -> None:
    """Add weighted rows of a table to vectors, or apply the gradient of that.

    Args:
        table: The table [rows, E].
        rows: The rows for each vector [N, K].
        weights: The weight of each row [N, K], or an empty matrix for weights of 1.
        scale: A factor of all weights.
        vectors: The vectors [N, E].
        is_gradient: Whether to add the weighted vectors to the rows of `table` instead.
    """
    for index in range(len(rows)):
        for column in range(rows.shape[1]):
            weight = np.float32(scale * weights[index, column] if len(weights) else scale)
            if is_gradient:
                add_scaled(table[rows[index, column]], weight, vectors[index], table.shape[1])
            else:
                add_scaled(vectors[index], weight, table[rows[index, column]], table.shape[1])
