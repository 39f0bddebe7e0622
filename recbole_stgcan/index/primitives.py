"""Search, top-k and distance kernels, and the numbering of named columns."""

from typing import Any

import numpy as np

from recbole_stgcan.index.jit import inline_jit


def assign_column_indices(column_group: Any, after: tuple = (-1,)) -> Any:
    """Number a group of columns. Saved weights depend on these indices, so new columns must be appended.

    Args:
        column_group: A named tuple class with one field per column. Kernels also use it for the columns' values.
        after: The indices of the preceding group.

    Returns:
        An instance of `column_group` that holds each column's index, as in `RECENCY.visits`.
    """
    return column_group(*range(after[-1] + 1, after[-1] + 1 + len(column_group._fields)))


@inline_jit
def compute_chord_km(point_km: np.ndarray, first_venue: int, second_venue: int) -> float:
    """Return the straight-line distance between two venues, given the positions [venues, 3]."""
    x = point_km[first_venue, 0] - point_km[second_venue, 0]
    y = point_km[first_venue, 1] - point_km[second_venue, 1]
    z = point_km[first_venue, 2] - point_km[second_venue, 2]
    return np.sqrt(x * x + y * y + z * z)


@inline_jit
def find_lower_bound(sorted_values: np.ndarray, start: int, stop: int, value: int) -> int:
    """Return the first index in [start, stop) whose entry is at least `value`, or `stop` if there is none."""
    if start == stop or sorted_values[stop - 1] < value:  # True for every live query.
        return stop
    size = stop - start
    while size > 1:  # Branch-free, because the CPU would mispredict half of the comparisons.
        half = size >> 1
        start += half * (sorted_values[start + half - 1] < value)
        size -= half
    return start + (sorted_values[start] < value)


@inline_jit
def insert_top_k(
    items: np.ndarray, scores: np.ndarray, count: int, item: int, score: float, tie_rank: np.ndarray
) -> int:
    """Insert `item` into a list sorted by descending score, if it is among the best `len(items)`.

    Args:
        items: [k] the list, modified in place.
        scores: [>= k] its scores, modified in place.
        count: The number of entries in use.
        item: The item to insert.
        score: Its score.
        tie_rank: The rank of each item among equal scores, lowest first.

    Returns:
        The new number of entries in use.
    """
    index = count
    while index and (
        scores[index - 1] < score or (scores[index - 1] == score and tie_rank[items[index - 1]] > tie_rank[item])
    ):
        if index < len(items):
            items[index] = items[index - 1]
            scores[index] = scores[index - 1]
        index -= 1
    if index < len(items):
        items[index] = item
        scores[index] = score
    return min(count + 1, len(items))
