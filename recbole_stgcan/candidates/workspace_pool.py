"""A pool of scratch buffers, which avoids allocating arrays of size [venues] and [users] for each request."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from recbole_stgcan.candidates.preranking import TRENDING_VISIT_COUNT
from recbole_stgcan.candidates.user_knn import (
    NEIGHBOR_COUNT,
    SHARED_VENUE_COUNT,
    VISITS_PER_NEIGHBOR,
    VISITS_PER_SHARED_VENUE,
)
from recbole_stgcan.features.buffers import (
    ANCHOR_COUNT,
    COLLABORATIVE_SUMS,
    DISTANCE_BIN_COUNT,
    TOP_VENUE_COUNT,
    CandidateWorkspace,
    FeatureAccumulator,
)
from recbole_stgcan.features.covisit_features import (
    CURRENT_VENUE_VISITS,
    MAX_CO_VISITORS,
    SUM_COLUMN_COUNT,
    VISITS_PER_CO_VISITOR,
)
from recbole_stgcan.features.shared_features import USER_CATEGORY
from recbole_stgcan.features.venue_features import CATEGORY
from recbole_stgcan.index.interaction_index import InteractionIndex
from recbole_stgcan.index.spatial_index import MAX_TREE_DEPTH, NEAREST_VENUE_COUNT

# Kernels do not check bounds, so this must cover every source of novel venues.
MAX_RETRIEVED_VENUES = (
    4 * CURRENT_VENUE_VISITS  # the previous venue and the next three
    + MAX_CO_VISITORS * VISITS_PER_CO_VISITOR
    + TRENDING_VISIT_COUNT
    + NEAREST_VENUE_COUNT
    + NEIGHBOR_COUNT * VISITS_PER_NEIGHBOR
)


@contextmanager
def acquire_workspace(
    index: InteractionIndex, max_history_length: int, candidate_count: int, traced_query_count: int = 0
) -> Iterator[tuple[FeatureAccumulator, CandidateWorkspace]]:
    """Take buffers from the pool of `index`, and return them unless the body raises. This is thread-safe.

    Args:
        index: The index that the kernel reads.
        max_history_length: The number of each user's latest visits that are counted.
        candidate_count: The number of candidates per query.
        traced_query_count: The number of queries that the trace must hold. Buffers with a trace are not pooled.

    Yields:
        Buffers whose sums are zero.
    """
    shape = min(max_history_length, 1 << index.max_history_length.bit_length()), candidate_count
    pool = [] if traced_query_count else index.workspace_pools.setdefault(shape, [])
    try:
        buffers = pool.pop()
    except IndexError:
        buffers = _allocate_buffers(index, *shape, traced_query_count)
    yield buffers
    pool.append(buffers)


def _allocate_buffers(
    index: InteractionIndex, history_length: int, candidate_count: int, traced_query_count: int
) -> tuple[FeatureAccumulator, CandidateWorkspace]:
    slot_count = 1 + history_length + MAX_RETRIEVED_VENUES + candidate_count
    category_count = len(index.venue_table.categories)
    accumulator = FeatureAccumulator(
        slot_count=np.ones(1, np.int32),
        venue_slot=np.zeros(len(index.venue_table), np.int32),
        slot_rank=np.arange(slot_count, dtype=np.int32),
        venue=np.zeros(slot_count, np.int32),
        sums=np.zeros((slot_count, SUM_COLUMN_COUNT), np.float32),
        is_selected=np.zeros(slot_count, bool),
        last_row=np.zeros(slot_count, np.int64),
        first_row=np.zeros(slot_count, np.int64),
        previous_visit_row=np.zeros(history_length, np.int64),
        category_sums=np.zeros((category_count, len(USER_CATEGORY)), np.float32),
        user_weights=np.zeros(len(index.users), np.float32),
        co_visitors=np.zeros(MAX_CO_VISITORS, np.int32),
        candidate_slots=np.zeros(candidate_count, np.int32),
        scores=np.zeros(max(candidate_count, NEAREST_VENUE_COUNT) + MAX_TREE_DEPTH),
        search_buffer=np.zeros(NEAREST_VENUE_COUNT + MAX_TREE_DEPTH, np.int32),
        trace_length=np.zeros(1, np.int64),
        trace=np.zeros((traced_query_count * slot_count * SUM_COLUMN_COUNT, 4)),
    )
    workspace = CandidateWorkspace(
        collaborative_sums=np.zeros((slot_count, len(COLLABORATIVE_SUMS)), np.float32),
        top_slots=np.zeros(SHARED_VENUE_COUNT, np.int32),
        top_offsets_km=np.zeros((3, TOP_VENUE_COUNT), np.float32),
        top_weights=np.zeros((4, TOP_VENUE_COUNT), np.float32),
        anchors=np.zeros((1 + ANCHOR_COUNT, 6)),
        distance_histograms=np.zeros((3, DISTANCE_BIN_COUNT)),
        category_features=np.zeros((category_count, len(CATEGORY)), np.float32),
        category_query=np.zeros(category_count, np.int64),
        last_shared_venue=np.zeros(len(index.users), np.int8),
        neighbor_users=np.zeros(SHARED_VENUE_COUNT * VISITS_PER_SHARED_VENUE, np.int32),
        top_neighbors=np.zeros(NEIGHBOR_COUNT, np.int32),
    )
    return accumulator, workspace
