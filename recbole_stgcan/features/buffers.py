"""The scratch buffers of one query. Kernels reset the sums that they write, so buffers can be reused."""

from collections import namedtuple
from typing import NamedTuple

import numpy as np

from recbole_stgcan.index.jit import inline_jit
from recbole_stgcan.index.primitives import assign_column_indices

TOP_VENUE_COUNT = 24  # each candidate is compared with this many of the user's top venues
ANCHOR_COUNT = 5  # geographic candidates are retrieved around this many of them
DISTANCE_BIN_COUNT = 16

CollaborativeFeatures = namedtuple(
    "CollaborativeFeatures", "went_after_next similar_users similar_users_lately similar_users_from_here"
)
COLLABORATIVE_SUMS = assign_column_indices(CollaborativeFeatures)


class FeatureAccumulator(NamedTuple):
    """Sparse per-venue sums. A venue gets a *slot* on first use; slot 0 is unused, and visited venues come first."""

    slot_count: np.ndarray  # [1]
    venue_slot: np.ndarray  # [venues] 0 if the venue has no slot
    slot_rank: np.ndarray  # [slots] the identity, which breaks ties by slot
    venue: np.ndarray  # [slots]
    sums: np.ndarray  # [slots, SUM_COLUMN_COUNT]
    is_selected: np.ndarray  # [slots] whether an earlier source has made it a candidate
    last_row: np.ndarray  # [slots] of the user's visits to the venue
    first_row: np.ndarray  # [slots]
    previous_visit_row: np.ndarray  # [history length] the previous visit to the same venue, or -1
    category_sums: np.ndarray  # [categories, UserCategoryFeatures]
    user_weights: np.ndarray  # [users]
    co_visitors: np.ndarray  # the users whose weight is not zero
    candidate_slots: np.ndarray  # [C]
    scores: np.ndarray  # scratch space for top-k selection
    search_buffer: np.ndarray  # scratch space for k-d tree searches
    trace_length: np.ndarray  # [1]
    trace: np.ndarray  # [N, 4] venue, column, source and weight of each addition; N is 0 unless tracing is on


class CandidateWorkspace(NamedTuple):
    """The buffers that CountNet needs in addition to a `FeatureAccumulator`."""

    collaborative_sums: np.ndarray  # [slots, CollaborativeFeatures]
    top_slots: np.ndarray  # the user's visited venues, by descending pre-ranking score
    top_offsets_km: np.ndarray  # [3, TOP_VENUE_COUNT] their positions relative to the current venue
    top_weights: np.ndarray  # [4, TOP_VENUE_COUNT]
    anchors: np.ndarray  # [1 + ANCHOR_COUNT, 6] position, then the weight of the distance decay at three scales
    distance_histograms: np.ndarray  # [3, DISTANCE_BIN_COUNT] see `mobility_features`
    category_features: np.ndarray  # [categories, CategoryFeatures] a cache
    category_query: np.ndarray  # [categories] 1 + the index of the query for which the cached row is valid
    last_shared_venue: np.ndarray  # [users] 1 + the rank of the last top venue at which the user was counted
    neighbor_users: np.ndarray  # the users who share a top venue
    top_neighbors: np.ndarray  # the most similar of them


@inline_jit
def get_or_add_slot(accumulator: FeatureAccumulator, venue: int) -> int:
    """Return the slot of `venue`, and assign the next free one if it has none."""
    if accumulator.venue_slot[venue] == 0:
        accumulator.venue_slot[venue] = accumulator.slot_count[0]
        accumulator.venue[accumulator.slot_count[0]] = venue
        accumulator.slot_count[0] += 1
    return accumulator.venue_slot[venue]


@inline_jit
def add_features(accumulator: FeatureAccumulator, venue: int, columns: tuple, weights: tuple, source: int) -> None:
    """Add `weights` to a group of the sums of `venue`. `source` is a history row or another user, for the trace."""
    slot = get_or_add_slot(accumulator, venue)
    for index in range(len(weights)):
        accumulator.sums[slot, columns[0] + index] += weights[index]
    if len(accumulator.trace):
        for index in range(len(weights)):
            _append_trace(
                accumulator.trace, accumulator.trace_length, venue, columns[0] + index, source, weights[index]
            )


@inline_jit
def write_features(row: np.ndarray, columns: tuple, values: tuple) -> None:
    """Write `values` to a group of consecutive `columns` of a feature row."""
    for index in range(len(values)):
        row[columns[0] + index] = values[index]


@inline_jit
def _append_trace(trace: np.ndarray, length: np.ndarray, venue: int, column: int, source: int, weight: float) -> None:
    trace[length[0], 0] = venue
    trace[length[0], 1] = column
    trace[length[0], 2] = source
    trace[length[0], 3] = weight
    length[0] += 1
