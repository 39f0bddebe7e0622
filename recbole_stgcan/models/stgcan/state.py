"""The encoded queries of STGCAN."""

from dataclasses import dataclass

from torch import Tensor

from recbole_stgcan.models.stgcan.neighbors import LocationNeighbors
from recbole_stgcan.models.stgcan.terms import CurrentVenueTerm


@dataclass
class STGCANState:
    """The encoded queries of a batch. An optional field is None if the settings disable it.

    Attributes:
        hidden: h [B, Q, E].
        distance_slope: a_u [B, 1, 1].
        visited_venues: The distinct venues of each sequence [B, D].
        visit_counts: The number of visits to each visited venue [B, Q, D].
        step_attention: α [B, Q, M].
        venue_attention: α summed by visited venue [B, Q, D].
        neighbors: The location neighbors.
        current_venue_term: The `here` term.
        repeat_weights: The weights of the `returns` term [B, Q, 3].
        is_from_kernel: Whether the fused kernel computed the state. It then has no `step_attention`, and a disabled
            term has weights of 0.
    """

    hidden: Tensor
    distance_slope: Tensor
    visited_venues: Tensor
    visit_counts: Tensor
    step_attention: Tensor | None
    venue_attention: Tensor | None
    neighbors: LocationNeighbors | None
    current_venue_term: CurrentVenueTerm | None
    repeat_weights: Tensor | None
    is_from_kernel: bool = False
