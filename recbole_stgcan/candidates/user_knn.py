"""User-based collaborative filtering. Neighbors have recently visited the same venues; rare venues count more."""

import numpy as np

from recbole_stgcan.data.units import DAY_S
from recbole_stgcan.features.buffers import COLLABORATIVE_SUMS, CandidateWorkspace, FeatureAccumulator, get_or_add_slot
from recbole_stgcan.features.proximity import compute_proximity
from recbole_stgcan.features.query import QueryContext
from recbole_stgcan.features.weighting import compute_decay
from recbole_stgcan.index.events import EventIndex, find_venue_entries
from recbole_stgcan.index.jit import inline_jit
from recbole_stgcan.index.primitives import compute_chord_km, find_lower_bound, insert_top_k
from recbole_stgcan.index.statistics import TOTALS

SHARED_VENUE_COUNT = 32  # the number of the user's top venues that are searched for neighbors
VISITS_PER_SHARED_VENUE = 16
NEIGHBOR_COUNT = 12
VISITS_PER_NEIGHBOR = 32


@inline_jit
def accumulate_neighbor_features(
    events: EventIndex,
    venue_totals: np.ndarray,
    query: QueryContext,
    accumulator: FeatureAccumulator,
    workspace: CandidateWorkspace,
    top_count: int,
) -> None:
    """Find the user's neighbors at their `top_count` top venues, and add the neighbors' latest visits to the sums."""
    user_count = 0
    for rank in range(top_count):
        start, stop = find_venue_entries(events, accumulator.venue[workspace.top_slots[rank]], query.events_as_of_s)
        if stop > start:
            weight = 1 / np.sqrt(1.0 + venue_totals[stop - 1, TOTALS.visitors])
            for entry in range(max(start, stop - VISITS_PER_SHARED_VENUE), stop):
                user = events.user_at_venue[entry]
                if user != query.user and workspace.last_shared_venue[user] != rank + 1:
                    if workspace.last_shared_venue[user] == 0:
                        workspace.neighbor_users[user_count] = user
                        user_count += 1
                    workspace.last_shared_venue[user] = rank + 1
                    accumulator.user_weights[user] += weight
    neighbors = workspace.top_neighbors
    count = 0
    for index in range(user_count):
        user = workspace.neighbor_users[index]
        count = insert_top_k(
            neighbors,
            accumulator.scores,
            count,
            user,
            np.float64(accumulator.user_weights[user]),
            events.user_sort_rank,
        )
        accumulator.user_weights[user] = workspace.last_shared_venue[user] = 0
    for rank in range(count):
        weight = accumulator.scores[rank] * accumulator.scores[rank]
        start = events.user_start[neighbors[rank]]
        stop = find_lower_bound(events.time_s, start, events.user_stop[neighbors[rank]], query.events_as_of_s)
        for event in range(max(start, stop - VISITS_PER_NEIGHBOR), stop):
            sums = workspace.collaborative_sums[get_or_add_slot(accumulator, events.venue[event])]
            age_s = float(query.events_as_of_s - events.time_s[event])
            sums[COLLABORATIVE_SUMS.similar_users] += weight
            sums[COLLABORATIVE_SUMS.similar_users_lately] += weight * compute_decay(age_s, 7.0 * DAY_S)
            if event > start:
                distance_km = compute_chord_km(events.point_km, events.venue[event - 1], query.venue)
                sums[COLLABORATIVE_SUMS.similar_users_from_here] += weight * compute_decay(distance_km, 0.5)


@inline_jit
def compute_neighbor_score(sums: np.ndarray, anchors: np.ndarray, point_km: np.ndarray) -> float:
    """Return the pre-ranking score of a venue from its collaborative `sums` and its position `point_km` [3]."""
    weight = (
        np.sqrt(sums[COLLABORATIVE_SUMS.similar_users])
        + sums[COLLABORATIVE_SUMS.similar_users_lately]
        + sums[COLLABORATIVE_SUMS.went_after_next]
    )
    return (weight + 3 * sums[COLLABORATIVE_SUMS.similar_users_from_here]) * np.sqrt(
        compute_proximity(anchors, point_km)
    )
