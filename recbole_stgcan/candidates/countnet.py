"""The candidates of CountNet: those of STGCANPlus, extended by geographic and user-kNN candidates."""

import numpy as np

from recbole_stgcan.candidates.geographic import find_top_geographic_candidates
from recbole_stgcan.candidates.preranking import (
    compute_prerank_score,
    is_selectable,
    retrieve_venues,
    select_by_prerank_score,
)
from recbole_stgcan.candidates.user_knn import accumulate_neighbor_features, compute_neighbor_score
from recbole_stgcan.features.buffers import (
    COLLABORATIVE_SUMS,
    DISTANCE_BIN_COUNT,
    CandidateWorkspace,
    FeatureAccumulator,
    get_or_add_slot,
    write_features,
)
from recbole_stgcan.features.mobility_features import (
    DEPARTURE,
    GLOBAL_TREND,
    USER_MOBILITY,
    compute_departures,
    compute_user_mobility,
    write_context_features,
)
from recbole_stgcan.features.proximity import set_anchors
from recbole_stgcan.features.query import HistoryArrays, QueryArrays, QueryContext, build_query_context
from recbole_stgcan.features.shared_features import flush_query_features, write_candidate_features
from recbole_stgcan.features.venue_features import (
    compute_category_features,
    pack_top_venues,
    write_geographic_features,
    write_venue_features,
)
from recbole_stgcan.index.events import EventIndex
from recbole_stgcan.index.jit import cached_jit, inline_jit
from recbole_stgcan.index.primitives import find_lower_bound, insert_top_k
from recbole_stgcan.index.references import make_reference
from recbole_stgcan.index.spatial_index import SpatialIndex
from recbole_stgcan.index.statistics import CumulativeStatistics, compute_global_trend

# The sources of candidates, and the maximum number of candidates after each. An unused quota passes to the next source.
VISITED_SOURCE, GEOGRAPHIC_SOURCE, TRANSITION_SOURCE, USER_KNN_SOURCE = range(4)
CUMULATIVE_QUOTAS = (40, 72, 96, 112)
MAX_GEOGRAPHIC_CANDIDATES = 48
CANDIDATE_COUNT = CUMULATIVE_QUOTAS[-1]


@cached_jit
def generate_countnet_candidates(
    history: HistoryArrays,
    events: EventIndex,
    spatial_index: SpatialIndex,
    statistics: CumulativeStatistics,
    accumulator: FeatureAccumulator,
    workspace: CandidateWorkspace,
    queries: QueryArrays,
    venues: np.ndarray,
    features: np.ndarray,
    query_features: np.ndarray,
) -> None:
    """Fill the zeroed `venues` [B, C], `features` [B, C, F] and `query_features` [B, G]."""
    history = make_reference(history)
    events = make_reference(events)
    spatial_index = make_reference(spatial_index)
    statistics = make_reference(statistics)
    accumulator = make_reference(accumulator)
    workspace = make_reference(workspace)
    queries = make_reference(queries)
    point_km = events.point_km
    top_slots = workspace.top_slots
    for index in range(len(queries.last_row)):
        query = make_reference(build_query_context(history, queries, index, len(accumulator.previous_visit_row)))
        query_row = query_features[index]
        first_novel_slot = retrieve_venues(history, events, spatial_index, query, accumulator)
        first_neighbor_slot = accumulator.slot_count[0]
        top_count = 0
        for slot in range(1, first_novel_slot):
            score = compute_prerank_score(events, query, accumulator.venue[slot], accumulator.sums[slot])
            top_count = insert_top_k(top_slots, accumulator.scores, top_count, slot, score, accumulator.slot_rank)
        mobility = compute_user_mobility(
            history, point_km, query, accumulator.previous_visit_row, workspace.distance_histograms
        )
        write_features(query_row, USER_MOBILITY, mobility)
        write_features(query_row, DEPARTURE, compute_departures(events, query, accumulator, workspace))
        accumulate_neighbor_features(events, statistics.venue_totals, query, accumulator, workspace, top_count)
        set_anchors(point_km, query, accumulator, workspace, top_count)
        pack_top_venues(point_km, query, accumulator, workspace, top_count)

        candidate_count = len(queries.explicit_candidates) or _select_candidates(
            events, statistics, spatial_index, query, accumulator, workspace, first_novel_slot, first_neighbor_slot
        )
        for rank in range(len(queries.explicit_candidates)):
            accumulator.candidate_slots[rank] = get_or_add_slot(accumulator, queries.explicit_candidates[rank])

        visit_count = find_lower_bound(events.sorted_time_s, 0, len(events.sorted_time_s), query.events_as_of_s)
        for rank in range(candidate_count):
            slot = accumulator.candidate_slots[rank]
            venues[index, rank] = venue = accumulator.venue[slot]
            category = events.category[venue]
            if category and workspace.category_query[category] != index + 1:
                workspace.category_query[category] = index + 1
                values = compute_category_features(
                    statistics, query, category, events.category[query.venue], visit_count
                )
                write_features(workspace.category_features[category], (0,), values)
            row = features[index, rank]
            write_candidate_features(history, events, query, accumulator, slot, top_slots[:top_count], row)
            write_venue_features(events, statistics, query, workspace, venue, slot, row)
            write_geographic_features(point_km, query, workspace, venue, accumulator.venue[top_slots[0]], row)
        write_context_features(history, events, statistics.venue_totals, query, accumulator, query_row)
        write_features(query_row, GLOBAL_TREND, compute_global_trend(statistics.trend_sums, visit_count))
        _reset_workspace(workspace, accumulator.is_selected, accumulator.slot_count[0])
        flush_query_features(history, events, query, accumulator, first_novel_slot, query_row)


@inline_jit
def _select_candidates(
    events: EventIndex,
    statistics: CumulativeStatistics,
    spatial_index: SpatialIndex,
    query: QueryContext,
    accumulator: FeatureAccumulator,
    workspace: CandidateWorkspace,
    first_novel_slot: int,
    first_neighbor_slot: int,
) -> int:
    """Fill `accumulator.candidate_slots` from each source in turn, and return the number of candidates."""
    total = 0
    for source in range(len(CUMULATIVE_QUOTAS)):
        selected = accumulator.candidate_slots[total : CUMULATIVE_QUOTAS[source]]
        count = 0
        if source == GEOGRAPHIC_SOURCE:
            count = find_top_geographic_candidates(
                events,
                statistics,
                spatial_index,
                query,
                accumulator,
                workspace.anchors,
                selected[:MAX_GEOGRAPHIC_CANDIDATES],
            )
            for rank in range(count):
                selected[rank] = get_or_add_slot(accumulator, selected[rank])
        elif source == USER_KNN_SOURCE:
            for slot in range(first_novel_slot, accumulator.slot_count[0]):
                if is_selectable(events.point_km, spatial_index, query, accumulator, slot):
                    score = compute_neighbor_score(
                        workspace.collaborative_sums[slot], workspace.anchors, events.point_km[accumulator.venue[slot]]
                    )
                    count = insert_top_k(selected, accumulator.scores, count, slot, score, accumulator.slot_rank)
        else:
            start, stop = (1, first_novel_slot) if source == VISITED_SOURCE else (first_novel_slot, first_neighbor_slot)
            count = select_by_prerank_score(events, spatial_index, query, accumulator, start, stop, selected)
        for rank in range(count):
            accumulator.is_selected[selected[rank]] = True
        total += count
    return total


@inline_jit
def _reset_workspace(workspace: CandidateWorkspace, is_selected: np.ndarray, slot_count: int) -> None:
    for slot in range(slot_count):
        is_selected[slot] = False
        for column in range(len(COLLABORATIVE_SUMS)):
            workspace.collaborative_sums[slot, column] = 0
    for histogram in range(len(workspace.distance_histograms)):
        for distance_bin in range(DISTANCE_BIN_COUNT):
            workspace.distance_histograms[histogram, distance_bin] = 0
