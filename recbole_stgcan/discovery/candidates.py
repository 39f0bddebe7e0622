"""The candidates of discovery: the best unvisited venues by co-visitation, and then by popularity times proximity."""

import numpy as np

from recbole_stgcan.candidates.geographic import BOUND_MARGIN, compute_popularity_as_of
from recbole_stgcan.discovery.workspace import (
    COLLABORATIVE_QUOTA,
    NEIGHBOR,
    SEED,
    SESSION,
    DiscoveryWorkspace,
)
from recbole_stgcan.features.query import QueryContext, is_within_distance
from recbole_stgcan.index.events import EventIndex
from recbole_stgcan.index.jit import inline_jit
from recbole_stgcan.index.primitives import insert_top_k
from recbole_stgcan.index.spatial_index import SpatialIndex, compute_squared_box_distance, is_globally_eligible
from recbole_stgcan.index.statistics import CumulativeStatistics

PROXIMITY_SCALE_KM = np.float32(1.0)
PROXIMITY_SEED_COUNT = 64  # the search reads only the most recent seeds, since this loop is most of its cost


@inline_jit
def select_candidates(
    events: EventIndex,
    statistics: CumulativeStatistics,
    spatial_index: SpatialIndex,
    query: QueryContext,
    workspace: DiscoveryWorkspace,
    venues: np.ndarray,
) -> int:
    """Fill `venues` with eligible unvisited venues, and return their number."""
    selected = venues[:COLLABORATIVE_QUOTA]
    count = 0
    for slot in range(1, workspace.slot_count[0]):
        sums = workspace.sums[slot]
        score = np.float64(
            sums[NEIGHBOR.overlap]
            + sums[NEIGHBOR.recent_overlap]
            + sums[NEIGHBOR.companion_recent]
            + sums[SESSION.session]
            + sums[SESSION.session_recent]
        )
        venue = workspace.slot_venue[slot]
        if (count < len(selected) or score >= workspace.scores[count - 1]) and _is_selectable(
            events, spatial_index, query, workspace, venue
        ):
            count = insert_top_k(selected, workspace.scores, count, venue, score, events.venue_sort_rank)
    for rank in range(count):
        workspace.is_excluded[venues[rank]] = True
    total = count + _search_tree(events, statistics, spatial_index, query, workspace, venues[count:])
    for rank in range(count):
        workspace.is_excluded[venues[rank]] = False
    return total


@inline_jit
def compute_proximity(seeds: np.ndarray, origin_km: np.ndarray, low_km: np.ndarray, high_km: np.ndarray) -> float:
    """Return the weighted distance decay from the `seeds` to a box. For a venue, both corners are its position."""
    low_x = np.float32(low_km[0] - origin_km[0])
    low_y = np.float32(low_km[1] - origin_km[1])
    low_z = np.float32(low_km[2] - origin_km[2])
    high_x = np.float32(high_km[0] - origin_km[0])
    high_y = np.float32(high_km[1] - origin_km[1])
    high_z = np.float32(high_km[2] - origin_km[2])
    total = zero = np.float32(0)
    for seed in range(PROXIMITY_SEED_COUNT):
        x = max(low_x - seeds[SEED.x, seed], seeds[SEED.x, seed] - high_x, zero)
        y = max(low_y - seeds[SEED.y, seed], seeds[SEED.y, seed] - high_y, zero)
        z = max(low_z - seeds[SEED.z, seed], seeds[SEED.z, seed] - high_z, zero)
        root = PROXIMITY_SCALE_KM / (PROXIMITY_SCALE_KM + np.sqrt(x * x + y * y + z * z))
        total += seeds[SEED.mixture, seed] * root * np.sqrt(root)
    return total  # type: ignore[return-value]


@inline_jit
def _is_selectable(
    events: EventIndex, spatial_index: SpatialIndex, query: QueryContext, workspace: DiscoveryWorkspace, venue: int
) -> bool:
    return (
        not workspace.is_excluded[venue]
        and is_globally_eligible(spatial_index, venue, query.catalog_as_of_s)
        and is_within_distance(events.point_km, query, venue)
    )


@inline_jit
def _search_tree(
    events: EventIndex,
    statistics: CumulativeStatistics,
    spatial_index: SpatialIndex,
    query: QueryContext,
    workspace: DiscoveryWorkspace,
    venues: np.ndarray,
) -> int:
    """Fill `venues` by a branch-and-bound search for popularity times proximity, and return their number.

    The upper bounds include future visits, but they only prune the search and cannot change its result.
    """
    origin_km = events.point_km[query.venue]
    scores = workspace.scores
    bounds = scores[len(venues) :]
    stack = workspace.stack
    stack[0] = depth = 1
    bounds[0] = 1e30
    count = 0
    while depth:
        depth -= 1
        node = stack[depth]
        if bounds[depth] <= (scores[count - 1] if count == len(venues) else 0.0):
            continue
        if node < len(spatial_index.members):
            for side in range(2):
                stack[depth + side] = child = 2 * node + side
                bounds[depth + side] = 0.0
                if (
                    spatial_index.earliest_s[child] < query.catalog_as_of_s
                    and compute_squared_box_distance(spatial_index, child, origin_km) <= query.max_distance_km**2
                ):
                    proximity = compute_proximity(
                        workspace.seeds, origin_km, spatial_index.low_km[child], spatial_index.high_km[child]
                    )
                    bounds[depth + side] = BOUND_MARGIN * proximity * statistics.max_node_popularity[child]
            if bounds[depth] > bounds[depth + 1]:  # The child with the higher bound is searched first.
                bounds[depth], bounds[depth + 1] = bounds[depth + 1], bounds[depth]
                stack[depth], stack[depth + 1] = stack[depth + 1], stack[depth]
            depth += 2
            continue
        max_proximity = bounds[depth] / statistics.max_node_popularity[node]
        for venue in spatial_index.members[node - len(spatial_index.members)]:
            threshold = scores[count - 1] if count == len(venues) else 0.0
            if statistics.max_popularity[venue] * max_proximity >= threshold and _is_selectable(
                events, spatial_index, query, workspace, venue
            ):
                popularity = compute_popularity_as_of(events, statistics.venue_totals, venue, query.events_as_of_s)
                if popularity * max_proximity >= threshold:
                    point_km = events.point_km[venue]
                    score = popularity * compute_proximity(workspace.seeds, origin_km, point_km, point_km)
                    count = insert_top_k(venues, scores, count, venue, score, events.venue_sort_rank)
    return count
