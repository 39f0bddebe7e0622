"""STGCAN's location neighbors: the venues that other visitors of the user's current venue went to."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor

from recbole_stgcan.config.model_settings import STGCANSettings
from recbole_stgcan.data.neighborhoods import expand_receptive_field, find_location_neighbors
from recbole_stgcan.data.sequences import SequenceBatch, find_unique_per_row
from recbole_stgcan.layers.basics import LOG2_E
from recbole_stgcan.layers.kernels.scores import MIN_NEIGHBOR_WEIGHT
from recbole_stgcan.layers.visited_venues import sum_weighted_rows


def build_neighbor_inputs(settings: STGCANSettings, sequences: SequenceBatch) -> dict[str, np.ndarray]:
    """Build the batch entries of the location neighbors, whose keys start with `nearby`.

    Returns:
        For each hop, the neighbors' venues `nearby_{hop}`, ages `nearby_age_s_{hop}` and users `nearby_user_{hop}`, all
        [B, Q, K, ..., K]; and for hop 0 each sequence's distinct venues `nearby_venues` [B, N], so that each distance
        is computed once, with each neighbor's index among them, `nearby_index` [B, Q, K].
    """
    graph = sequences.graph
    checkins = sequences.checkins
    time_s = (
        sequences.select_query_steps(sequences.query_s)
        if settings.neighbour_time == "query"
        else checkins.time_s[sequences.query_rows]
    )
    roots = (sequences.user[:, None], checkins.venue[sequences.query_rows], time_s)
    find_neighbors = partial(find_location_neighbors, graph, count=settings.neighbours, mode=settings.neighbour_venue)
    inputs: dict[str, np.ndarray] = {}
    for hop, (user, venue, age_s) in enumerate(expand_receptive_field(graph, find_neighbors, roots, settings.depth)):
        inputs |= {f"nearby_{hop}": venue, f"nearby_age_s_{hop}": age_s, f"nearby_user_{hop}": user}
    venues, venue_index = find_unique_per_row(inputs["nearby_0"].reshape(len(time_s), -1))
    return inputs | {"nearby_venues": venues, "nearby_index": venue_index.reshape(inputs["nearby_0"].shape)}


@dataclass
class LocationNeighbors:
    """The encoded first-hop location neighbors l' of each query.

    Attributes:
        venues: The distinct neighbor venues of each sequence [B, N].
        venue_index: The index of each neighbor in `venues` [B, Q, K].
        recency: exp(1 / (1 + Δt)), or 0 for a missing neighbor [B, Q, K].
        affinity: g_l · h·W'z [B, Q, K].
        gate: β, or 0 for a missing neighbor [B, Q, K].
    """

    venues: Tensor
    venue_index: Tensor
    recency: Tensor
    affinity: Tensor
    gate: Tensor

    def compute_scores(self, distance_km: Tensor) -> Tensor:
        """Return the mean affinity [B, Q, C] under the softmax ρ, from the distances [B, N, C] to the candidates."""
        mean, _ = self._average_affinity(_compute_proximity(distance_km))
        return mean

    def compute_upper_bounds(self, min_km: Tensor, max_km: Tensor) -> Tensor:
        """Return an upper bound [B, 1, C] on `compute_scores` for distances within the bounds [B, N, C], for Q = 1.

        The mean can exceed its value at `max_km` only by the weight that neighbors with a higher affinity can gain.
        """
        min_proximity = _compute_proximity(max_km)
        proximity_range = (_compute_proximity(min_km) - min_proximity).take_along_dim(self.venue_index.mT, 1)
        mean, total_weight = self._average_affinity(min_proximity)
        excess = self.recency.mT * (self.affinity.mT - mean).clamp_(min=0)
        return mean + (excess * proximity_range).sum(1, keepdim=True) / total_weight

    def _average_affinity(self, proximity: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean affinity and the denominator of ρ, both [B, Q, C]."""
        total_weight = sum_weighted_rows(self.venue_index, self.recency + MIN_NEIGHBOR_WEIGHT, proximity)
        return sum_weighted_rows(self.venue_index, self.recency * self.affinity, proximity) / total_weight, total_weight


def _compute_proximity(distance_km: Tensor) -> Tensor:
    """Return exp(1 / (1 + distance_km)), the factor of the softmax ρ that depends on the candidate."""
    return (distance_km / LOG2_E).add_(1 / LOG2_E).reciprocal_().exp2_()
