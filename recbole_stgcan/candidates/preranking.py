"""The retrieval and pre-ranking steps that CountNet and STGCANPlus share."""

import numpy as np

from recbole_stgcan.data.units import DAY_S
from recbole_stgcan.features.buffers import FeatureAccumulator, get_or_add_slot
from recbole_stgcan.features.covisit_features import (
    CO_VISITOR,
    INCOMING,
    OUTGOING,
    accumulate_co_visitor_features,
    accumulate_transition_features,
)
from recbole_stgcan.features.history_features import (
    RECENCY,
    TIME_OF_DAY,
    TRANSITION,
    accumulate_history_features,
    accumulate_periodicity_features,
)
from recbole_stgcan.features.query import HistoryArrays, QueryContext, is_within_distance
from recbole_stgcan.features.weighting import compute_decay
from recbole_stgcan.index.events import EventIndex, find_venue_entries
from recbole_stgcan.index.jit import inline_jit
from recbole_stgcan.index.primitives import compute_chord_km, find_lower_bound, insert_top_k
from recbole_stgcan.index.spatial_index import SpatialIndex, find_nearest_eligible_neighbors, is_globally_eligible

TRENDING_VISIT_COUNT = 32  # the number of the log's latest visits whose venues are retrieved


@inline_jit
def retrieve_venues(
    history: HistoryArrays,
    events: EventIndex,
    spatial_index: SpatialIndex,
    query: QueryContext,
    accumulator: FeatureAccumulator,
) -> int:
    """Assign slots to the visited, co-visited, nearest and trending venues, and accumulate their sums.

    Returns:
        The first slot of a venue that the user has not visited.
    """
    accumulate_history_features(history, events, query, accumulator)
    accumulate_periodicity_features(history, query, accumulator)
    first_novel_slot = accumulator.slot_count[0]
    accumulate_transition_features(events, query, accumulator)
    accumulate_co_visitor_features(history, events, query, accumulator)
    buffer = accumulator.search_buffer
    for rank in range(
        find_nearest_eligible_neighbors(
            events, spatial_index, query.venue, query.catalog_as_of_s, buffer, accumulator.scores
        )
    ):
        get_or_add_slot(accumulator, buffer[rank])
    stop = find_lower_bound(events.sorted_time_s, 0, len(events.sorted_time_s), query.events_as_of_s)
    for index in range(max(0, stop - TRENDING_VISIT_COUNT), stop):
        get_or_add_slot(accumulator, events.venue_by_time[index])
    return first_novel_slot


@inline_jit
def is_selectable(
    point_km: np.ndarray, spatial_index: SpatialIndex, query: QueryContext, accumulator: FeatureAccumulator, slot: int
) -> bool:
    """Return whether the venue in `slot` is eligible, within the distance limit and not yet a candidate."""
    if accumulator.is_selected[slot]:
        return False
    venue = accumulator.venue[slot]
    is_visited = accumulator.sums[slot, RECENCY.visits] > 0
    is_eligible = (
        not spatial_index.is_blocked[venue]
        if is_visited
        else is_globally_eligible(spatial_index, venue, query.catalog_as_of_s)
    )
    return is_eligible and is_within_distance(point_km, query, venue)


@inline_jit
def compute_prerank_score(events: EventIndex, query: QueryContext, venue: int, sums: np.ndarray) -> float:
    """Score `venue` from its row of `sums`. The heuristic only has to rank the target among the candidates."""
    proximity = compute_decay(compute_chord_km(events.point_km, query.venue, venue), 0.5)
    transitions = sums[OUTGOING.went_next] + 0.5 * sums[INCOMING.came_from]
    score = (
        0.3 * (transitions + 10 * sums[CO_VISITOR.companions_now] + sums[CO_VISITOR.companions_lately])
        + 0.5 * proximity
    )
    if sums[RECENCY.visits]:
        score += 0.1 * sums[RECENCY.visits] + sums[RECENCY.last_weeks]
        return score + 0.3 * sums[TIME_OF_DAY.same_hours] + sums[TRANSITION.followed]
    start, stop = find_venue_entries(events, venue, query.events_as_of_s)
    activity = 0.0
    for lag in (1, 4, 12):
        if stop - lag >= start:
            activity += lag * compute_decay(
                float(query.events_as_of_s - events.time_at_venue_s[stop - lag]), 7.0 * DAY_S
            )
    return score + 0.12 * activity * (0.1 + proximity)


@inline_jit
def select_by_prerank_score(
    events: EventIndex,
    spatial_index: SpatialIndex,
    query: QueryContext,
    accumulator: FeatureAccumulator,
    start: int,
    stop: int,
    selected: np.ndarray,
) -> int:
    """Fill `selected` with the best selectable slots in [start, stop), best first, and return their number."""
    count = 0
    for slot in range(start, stop):
        if is_selectable(events.point_km, spatial_index, query, accumulator, slot):
            score = compute_prerank_score(events, query, accumulator.venue[slot], accumulator.sums[slot])
            count = insert_top_k(selected, accumulator.scores, count, slot, score, accumulator.slot_rank)
    return count
