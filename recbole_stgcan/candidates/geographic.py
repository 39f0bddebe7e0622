"""Geographic candidates: the novel venues with the highest product of popularity and proximity to the anchors."""

import numpy as np

from recbole_stgcan.features.buffers import ANCHOR_COUNT, FeatureAccumulator
from recbole_stgcan.features.history_features import RECENCY
from recbole_stgcan.features.proximity import compute_distance_decay, compute_proximity
from recbole_stgcan.features.query import QueryContext, is_within_distance
from recbole_stgcan.features.weighting import compute_decay
from recbole_stgcan.index.events import EventIndex, find_venue_entries
from recbole_stgcan.index.jit import inline_jit
from recbole_stgcan.index.primitives import insert_top_k
from recbole_stgcan.index.spatial_index import SpatialIndex, compute_squared_box_distance, is_globally_eligible
from recbole_stgcan.index.statistics import (
    MIN_POPULARITY,
    POPULARITY_DECAY_S,
    TOTALS,
    CumulativeStatistics,
    compute_popularity,
)

BOUND_MARGIN = 1.001  # keeps an upper bound valid under float32 rounding


@inline_jit
def find_top_geographic_candidates(
    events: EventIndex,
    statistics: CumulativeStatistics,
    spatial_index: SpatialIndex,
    query: QueryContext,
    accumulator: FeatureAccumulator,
    anchors: np.ndarray,
    venues: np.ndarray,
) -> int:
    """Fill `venues` by a branch-and-bound search of the k-d tree, best first, and return their number.

    The upper bounds include future visits, but they only prune the search and cannot change its result.
    """
    scores = accumulator.scores
    bounds = scores[len(venues) :]
    stack = accumulator.search_buffer
    node_popularity = statistics.max_node_popularity
    stack[0] = depth = 1
    bounds[0] = _compute_upper_bound(spatial_index, node_popularity, anchors, query, 1)
    count = 0
    while depth:
        depth -= 1
        node = stack[depth]
        if bounds[depth] <= (scores[count - 1] if count == len(venues) else 0.0):
            continue
        if node < len(spatial_index.members):
            left = _compute_upper_bound(spatial_index, node_popularity, anchors, query, 2 * node)
            right = _compute_upper_bound(spatial_index, node_popularity, anchors, query, 2 * node + 1)
            stack[depth] = 2 * node + (right <= left)
            stack[depth + 1] = 2 * node + (right > left)
            bounds[depth] = min(left, right)
            bounds[depth + 1] = max(left, right)
            depth += 2
            continue
        max_proximity = bounds[depth] / node_popularity[node]
        for venue in spatial_index.members[node - len(spatial_index.members)]:
            threshold = scores[count - 1] if count == len(venues) else 0.0
            max_popularity = statistics.max_popularity[venue]
            if max_popularity * max_proximity < threshold or not is_globally_eligible(
                spatial_index, venue, query.catalog_as_of_s
            ):
                continue
            proximity = compute_proximity(anchors, events.point_km[venue])
            if (
                BOUND_MARGIN * max_popularity * proximity >= threshold
                and accumulator.sums[accumulator.venue_slot[venue], RECENCY.visits] == 0
                and is_within_distance(events.point_km, query, venue)
            ):
                score = proximity * compute_popularity_as_of(
                    events, statistics.venue_totals, venue, query.events_as_of_s
                )
                count = insert_top_k(venues, scores, count, venue, score, events.venue_sort_rank)
    return count


@inline_jit
def compute_popularity_as_of(events: EventIndex, venue_totals: np.ndarray, venue: int, as_of_s: int) -> float:
    """Return `compute_popularity` of the visits to `venue` that are strictly earlier than `as_of_s`."""
    start, stop = find_venue_entries(events, venue, as_of_s)
    if stop == start:
        return MIN_POPULARITY
    decay = compute_decay(float(as_of_s - events.time_at_venue_s[stop - 1]), 2 * POPULARITY_DECAY_S)
    return compute_popularity(
        venue_totals[stop - 1, TOTALS.visitors], venue_totals[stop - 1, TOTALS.new_visitors_this_season] * decay
    )


@inline_jit
def _compute_upper_bound(
    spatial_index: SpatialIndex, node_popularity: np.ndarray, anchors: np.ndarray, query: QueryContext, node: int
) -> float:
    """Return an upper bound of the scores in the subtree of `node`, or 0 if it cannot contain a candidate."""
    if (
        spatial_index.earliest_s[node] >= query.catalog_as_of_s
        or compute_squared_box_distance(spatial_index, node, anchors[0]) > query.max_distance_km * query.max_distance_km
    ):
        return 0.0
    proximity = 0.0
    for index in range(1 + ANCHOR_COUNT):
        proximity += compute_distance_decay(
            anchors[index], compute_squared_box_distance(spatial_index, node, anchors[index])
        )
    return BOUND_MARGIN * proximity * node_popularity[node]
