"""Operations on the distinct venues that a sequence visits."""

import numpy as np
import torch
from recbole.data.interaction import Interaction
from torch import Tensor, nn

from recbole_stgcan.data.sequences import SequenceBatch, find_unique_per_row


def build_visited_venue_inputs(sequences: SequenceBatch) -> dict[str, np.ndarray]:
    """Build the batch entries that the other functions of this module require.

    Returns:
        `places` [B, D], each sequence's distinct venues in descending order and padded with 0, and
        `visited_index` [B, M], the index of each step's venue on axis D.
    """
    return dict(zip(("places", "visited_index"), find_unique_per_row(sequences.past_venue), strict=True))


def sum_by_venue(step_values: Tensor, batch: Interaction) -> Tensor:
    """Sum `step_values` [B, Q, M] over the steps at each visited venue, giving [B, Q, D]."""
    sums = step_values.new_zeros(*step_values.shape[:2], batch["places"].shape[1])
    return sums.scatter_add_(2, batch["visited_index"][:, None].expand_as(step_values), step_values)


def gather_candidate_values(values: Tensor, visited_venues: Tensor, candidates: Tensor) -> Tensor:
    """Look up per-venue values for candidates.

    Args:
        values: One value for each visited venue [B, Q, D].
        visited_venues: The visited venues in descending order [B, D].
        candidates: Venue indices [B, C] or [1, C].

    Returns:
        The values [B, Q, C], with 0 for a candidate that is not in `visited_venues`.
    """
    candidates = candidates.expand(len(visited_venues), -1)
    index = torch.searchsorted(-visited_venues, -candidates).clamp_(max=visited_venues.shape[1] - 1)
    is_visited = (visited_venues.gather(1, index) == candidates).to(values.dtype)
    return values.gather(2, index[:, None].expand(-1, values.shape[1], -1)) * is_visited[:, None]


def sum_weighted_rows(row_indices: Tensor, weights: Tensor, table: Tensor) -> Tensor:
    """Compute weighted sums of table rows without allocating a [B, Q, K, C] tensor.

    Args:
        row_indices: Indices on axis D [B, Q, K].
        weights: The weight of each selected row [B, Q, K].
        table: One table for each sequence [B, D, C].

    Returns:
        The sums over axis K [B, Q, C].
    """
    flat_indices = row_indices + table.shape[1] * torch.arange(len(table), device=table.device)[:, None, None]
    return nn.functional.embedding_bag(
        flat_indices.flatten(0, 1), table.flatten(0, 1), mode="sum", per_sample_weights=weights.flatten(0, 1)
    ).unflatten(0, row_indices.shape[:2])
