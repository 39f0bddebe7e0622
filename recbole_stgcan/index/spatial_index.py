"""Point-in-time searches of the k-d tree. A venue that opens later never displaces one that is open."""

from typing import NamedTuple

import numpy as np

from recbole_stgcan.data.kd_tree import KdTree, reduce_by_node
from recbole_stgcan.data.units import NEVER_S
from recbole_stgcan.index.events import EventIndex
from recbole_stgcan.index.jit import inline_jit
from recbole_stgcan.index.primitives import insert_top_k

NEAREST_VENUE_COUNT = 40
MAX_TREE_DEPTH = 64
ROUNDING_MARGIN = 1 + 1e-9  # keeps a box whose bound differs from a venue's distance only by rounding


class SpatialIndex(NamedTuple):
    """The arrays of a `KdTree`, with those of one `Eligibility`."""

    eligible_since_s: np.ndarray
    suppression_interval_s: np.ndarray
    is_blocked: np.ndarray
    members: np.ndarray
    low_km: np.ndarray
    high_km: np.ndarray
    earliest_s: np.ndarray  # [nodes] a lower bound of `eligible_since_s` over the unblocked venues of the subtree
    last_change_s: int  # after this time no venue opens or closes, so that search results can be cached
    nearest_cache: np.ndarray  # [venues, 1 + NEAREST_VENUE_COUNT] the count (0 if not cached), then the venues


def build_spatial_index(
    tree: KdTree, eligible_since_s: np.ndarray, suppression_interval_s: np.ndarray, is_blocked: np.ndarray
) -> SpatialIndex:
    """Combine `tree` with the arrays of an `Eligibility`. The result shares their memory."""
    change_s = np.column_stack([eligible_since_s, suppression_interval_s])
    return SpatialIndex(
        eligible_since_s,
        suppression_interval_s,
        is_blocked,
        tree.members,
        tree.low_km,
        tree.high_km,
        earliest_s=reduce_by_node(np.where(is_blocked, NEVER_S, eligible_since_s)[tree.members], np.minimum),
        last_change_s=int(change_s.max(initial=-NEVER_S, where=change_s < NEVER_S)),
        nearest_cache=np.zeros((len(is_blocked), 1 + NEAREST_VENUE_COUNT), np.int32),
    )


@inline_jit
def is_globally_eligible(spatial_index: SpatialIndex, venue: int, as_of_s: int) -> bool:
    """Return whether `venue` is eligible for everyone and not blocked. This pushes `Eligibility` down into kernels."""
    if spatial_index.eligible_since_s[venue] >= as_of_s or spatial_index.is_blocked[venue]:
        return False
    return (
        not spatial_index.suppression_interval_s[venue, 0] < as_of_s <= spatial_index.suppression_interval_s[venue, 1]
    )


@inline_jit
def find_nearest_eligible_neighbors(
    events: EventIndex, spatial_index: SpatialIndex, origin: int, as_of_s: int, buffer: np.ndarray, scores: np.ndarray
) -> int:
    """Find the `NEAREST_VENUE_COUNT` open venues nearest to `origin`, ordered by distance and then by id.

    Args:
        events: The source of the venues' positions and id ranks.
        spatial_index: The tree to search.
        origin: The venue from which distances are measured.
        as_of_s: The time at which the venues must be open.
        buffer: [NEAREST_VENUE_COUNT + MAX_TREE_DEPTH] receives the venues, followed by the search stack.
        scores: [>= NEAREST_VENUE_COUNT] scratch space.

    Returns:
        The number of venues found.
    """
    cached = spatial_index.nearest_cache[origin]
    is_cacheable = as_of_s > spatial_index.last_change_s
    nearest = buffer[:NEAREST_VENUE_COUNT]
    if is_cacheable and cached[0]:
        for rank in range(cached[0]):
            nearest[rank] = cached[1 + rank]
        return cached[0]
    origin_km = events.point_km[origin]
    stack = buffer[NEAREST_VENUE_COUNT:]
    stack[0] = depth = 1
    count = 0
    while depth:
        depth -= 1
        node = stack[depth]
        limit = -scores[NEAREST_VENUE_COUNT - 1] * ROUNDING_MARGIN if count == NEAREST_VENUE_COUNT else 1e12
        if (
            spatial_index.earliest_s[node] >= as_of_s
            or compute_squared_box_distance(spatial_index, node, origin_km) > limit
        ):
            continue
        if node < len(spatial_index.members):
            depth = push_children(spatial_index, node, origin_km, stack, depth)
            continue
        for venue in spatial_index.members[node - len(spatial_index.members)]:
            if is_globally_eligible(spatial_index, venue, as_of_s):
                score = -compute_squared_distance(events.point_km[venue], origin_km)
                count = insert_top_k(nearest, scores, count, venue, score, events.venue_sort_rank)
    if is_cacheable:
        for rank in range(count):
            cached[1 + rank] = nearest[rank]
        cached[0] = count  # Written last, because another thread may be reading.
    return count


@inline_jit
def push_children(spatial_index: SpatialIndex, node: int, point_km: np.ndarray, stack: np.ndarray, depth: int) -> int:
    """Push the children of `node` onto `stack`, the one nearer to `point_km` [3] last, and return the new `depth`."""
    left_distance = compute_squared_box_distance(spatial_index, 2 * node, point_km)
    nearer_child = 2 * node + (compute_squared_box_distance(spatial_index, 2 * node + 1, point_km) < left_distance)
    stack[depth] = nearer_child ^ 1
    stack[depth + 1] = nearer_child
    return depth + 2


@inline_jit
def compute_squared_distance(first_km: np.ndarray, second_km: np.ndarray) -> float:
    """Return the squared distance in km² between the positions in the first three entries of two arrays."""
    x = first_km[0] - second_km[0]
    y = first_km[1] - second_km[1]
    z = first_km[2] - second_km[2]
    return x * x + y * y + z * z


@inline_jit
def compute_squared_box_distance(spatial_index: SpatialIndex, node: int, point_km: np.ndarray) -> float:
    """Return the squared distance in km² from `point_km` to the bounding box of `node`."""
    total = 0.0
    for axis in range(3):
        gap_km = max(
            spatial_index.low_km[node, axis] - point_km[axis], point_km[axis] - spatial_index.high_km[node, axis], 0.0
        )
        total += gap_km * gap_km
    return total
