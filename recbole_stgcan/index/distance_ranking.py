"""The distance fallback: venues in the order (chord distance from an origin, then id), found in the k-d tree."""

import numpy as np

from recbole_stgcan.data.kd_tree import reduce_by_node
from recbole_stgcan.data.units import NEVER_S
from recbole_stgcan.data.venues import VenueTable
from recbole_stgcan.index.jit import exact_cached_jit, exact_inline_jit
from recbole_stgcan.index.references import make_reference
from recbole_stgcan.index.spatial_index import (
    MAX_TREE_DEPTH,
    ROUNDING_MARGIN,
    SpatialIndex,
    compute_squared_box_distance,
    compute_squared_distance,
    is_globally_eligible,
    push_children,
)

_compute_exact_squared_distance = exact_inline_jit(compute_squared_distance.py_func)


def find_nearest_venues(
    spatial_index: SpatialIndex, venue_table: VenueTable, origin: int, count: int, max_distance_km: float
) -> np.ndarray:
    """Implement `Eligibility.find_nearest`."""
    heap = np.tile([float(max_distance_km), np.inf, 0], (min(count, len(venue_table)), 1))
    stack = np.ones(MAX_TREE_DEPTH, np.int64)
    if count:
        _fill_nearest_heap(spatial_index, venue_table.point_km, venue_table.ids.sort_rank, int(origin), heap, stack)
    venues = heap[np.lexsort((heap[:, 1], heap[:, 0])), 2].astype(np.int64)
    return venues[venues > 0]


def list_status_changes(spatial_index: SpatialIndex) -> np.ndarray:
    """Return the time, leaf and sign [3, N] of each opening (+1) and closing (-1) of a venue, sorted by time."""
    leaves, columns = np.nonzero(spatial_index.members)
    venues = spatial_index.members[leaves, columns]
    since_s = np.where(spatial_index.is_blocked, NEVER_S, spatial_index.eligible_since_s)[venues]
    change_s = np.maximum.accumulate([since_s, *spatial_index.suppression_interval_s[venues].T])
    kind, index = np.nonzero(change_s < NEVER_S)
    changes = np.stack([change_s[kind, index], leaves[index], np.array([1, -1, 1])[kind]])
    return changes.take(np.argsort(changes[0]), axis=1)


def count_nearer_venues(
    spatial_index: SpatialIndex, venue_table: VenueTable, changes: np.ndarray, queries: np.ndarray
) -> np.ndarray:
    """Implement `Eligibility.count_nearer_eligible_venues` by a sweep over time that updates each node's count.

    Args:
        spatial_index: The tree to search.
        venue_table: The source of the venues' positions and id ranks.
        changes: The result of `list_status_changes`.
        queries: [B, 3] origin, target and time of each query.

    Returns:
        [B] counts.
    """
    applied = changes[0].searchsorted(queries[:, 2].min(initial=NEVER_S))
    leaf_counts = np.bincount(changes[1, :applied], changes[2, :applied], len(spatial_index.members))
    open_counts = reduce_by_node(leaf_counts.astype(np.int64)[:, None], np.add)
    counts = np.zeros(len(queries), np.int64)
    venues = venue_table.point_km, venue_table.ids.sort_rank
    stack = np.zeros(MAX_TREE_DEPTH, np.int64)
    _count_nearer_venues(
        spatial_index, *venues, changes, applied, open_counts, queries, np.argsort(queries[:, 2]), stack, counts
    )
    return counts


@exact_cached_jit
def _fill_nearest_heap(
    spatial_index: SpatialIndex,
    point_km: np.ndarray,
    sort_rank: np.ndarray,
    origin: int,
    heap: np.ndarray,
    stack: np.ndarray,
) -> None:
    """Keep the nearest venues that are ever open in `heap`, a max-heap of (distance, id rank, venue) rows."""
    spatial_index = make_reference(spatial_index)
    origin_km = point_km[origin]
    depth = 1
    while depth:
        depth -= 1
        node = stack[depth]
        limit = heap[0, 0] * heap[0, 0] * ROUNDING_MARGIN
        if (
            spatial_index.earliest_s[node] >= NEVER_S
            or compute_squared_box_distance(spatial_index, node, origin_km) > limit
        ):
            continue
        if node < len(spatial_index.members):
            depth = push_children(spatial_index, node, origin_km, stack, depth)
            continue
        for venue in spatial_index.members[node - len(spatial_index.members)]:
            if not spatial_index.is_blocked[venue] and spatial_index.eligible_since_s[venue] < NEVER_S:
                distance_km = np.sqrt(_compute_exact_squared_distance(point_km[venue], origin_km))
                if _is_before(distance_km, sort_rank[venue], heap[0, 0], heap[0, 1]):
                    _replace_root(heap, distance_km, sort_rank[venue], venue)


@exact_inline_jit
def _replace_root(heap: np.ndarray, distance_km: float, rank: int, venue: int) -> None:
    """Replace the farthest row of `heap`, and sift the new row down."""
    parent = 0
    while 2 * parent + 1 < len(heap):
        child = 2 * parent + 1
        if child + 1 < len(heap):
            child += _is_before(heap[child, 0], heap[child, 1], heap[child + 1, 0], heap[child + 1, 1])
        if not _is_before(distance_km, rank, heap[child, 0], heap[child, 1]):
            break
        for column in range(3):
            heap[parent, column] = heap[child, column]
        parent = child
    heap[parent, 0] = distance_km
    heap[parent, 1] = rank
    heap[parent, 2] = venue


@exact_inline_jit
def _is_before(first_km: float, first_rank: float, second_km: float, second_rank: float) -> bool:
    return first_km < second_km or (first_km == second_km and first_rank < second_rank)


@exact_cached_jit
def _count_nearer_venues(
    spatial_index: SpatialIndex,
    point_km: np.ndarray,
    sort_rank: np.ndarray,
    changes: np.ndarray,
    applied: int,
    open_counts: np.ndarray,
    queries: np.ndarray,
    time_order: np.ndarray,
    stack: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Fill `counts`. `open_counts` [nodes] includes the first `applied` of the `changes`."""
    spatial_index = make_reference(spatial_index)
    leaf_count = len(spatial_index.members)
    for query in time_order:
        origin, target, as_of_s = queries[query]
        while applied < changes.shape[1] and changes[0, applied] < as_of_s:
            node = leaf_count + changes[1, applied]
            while node:
                open_counts[node] += changes[2, applied]
                node >>= 1
            applied += 1
        origin_km = point_km[origin]
        limit = _compute_exact_squared_distance(point_km[target], origin_km)
        stack[0] = depth = 1
        while depth:
            depth -= 1
            node = stack[depth]
            if (
                not open_counts[node]
                or compute_squared_box_distance(spatial_index, node, origin_km) > limit * ROUNDING_MARGIN
            ):
                continue
            farthest = 0.0
            for axis in range(3):
                farthest += (
                    max(
                        origin_km[axis] - spatial_index.low_km[node, axis],
                        spatial_index.high_km[node, axis] - origin_km[axis],
                    )
                    ** 2
                )
            if farthest * ROUNDING_MARGIN < limit:
                counts[query] += open_counts[node]
            elif node < leaf_count:
                stack[depth] = 2 * node
                stack[depth + 1] = 2 * node + 1
                depth += 2
            else:
                for venue in spatial_index.members[node - leaf_count]:
                    if is_globally_eligible(spatial_index, venue, as_of_s):
                        distance_km = np.sqrt(_compute_exact_squared_distance(point_km[venue], origin_km))
                        counts[query] += _is_before(distance_km, sort_rank[venue], np.sqrt(limit), sort_rank[target])
