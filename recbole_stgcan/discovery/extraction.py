"""The entry point of the discovery kernels: from queries to candidates and their features."""

import numpy as np
from numpy.typing import ArrayLike

from recbole_stgcan.candidates.extraction import FeatureBatch, apply_log_transform, build_query_arrays
from recbole_stgcan.data.venues import UNLIMITED_DISTANCE_KM
from recbole_stgcan.discovery.candidates import select_candidates
from recbole_stgcan.discovery.collaborative import (
    accumulate_covisits,
    compute_visitor_features,
    prefetch_latest_entries,
)
from recbole_stgcan.discovery.features import (
    CATEGORY,
    COMPETITION,
    FEATURE_COUNT,
    GEOGRAPHIC,
    GLOBAL_TREND,
    LOG,
    NEIGHBORHOOD,
    POPULARITY,
    QUERY_FEATURE_COUNT,
    USER,
    VISITOR,
    compute_category_features,
    compute_log_features,
    compute_popularity_features,
    summarize_history,
)
from recbole_stgcan.discovery.geography import (
    compute_competition_features,
    compute_geographic_features,
    compute_offset,
    fill_competitors,
)
from recbole_stgcan.discovery.workspace import (
    CANDIDATE_COUNT,
    MAX_HISTORY_LENGTH,
    SUM_COLUMN_COUNT,
    DiscoveryWorkspace,
    allocate_workspace,
    reset_slots,
)
from recbole_stgcan.features.buffers import write_features
from recbole_stgcan.features.query import HistoryArrays, QueryArrays, QueryContext, build_query_context
from recbole_stgcan.index.events import EventIndex
from recbole_stgcan.index.interaction_index import IndexView
from recbole_stgcan.index.jit import cached_jit, inline_jit
from recbole_stgcan.index.primitives import find_lower_bound
from recbole_stgcan.index.references import make_reference
from recbole_stgcan.index.spatial_index import SpatialIndex
from recbole_stgcan.index.statistics import CumulativeStatistics, compute_global_trend

WORKSPACE_POOL_KEY = (0, 0)  # no next-visit workspace has this shape


def extract_discovery_features(
    view: IndexView,
    last_row: np.ndarray,
    events_as_of_s: np.ndarray,
    catalog_as_of_s: np.ndarray,
    spatial_index: SpatialIndex | None = None,
    max_distance_km: float = UNLIMITED_DISTANCE_KM,
    explicit_candidates: ArrayLike = (),
) -> FeatureBatch:
    """Generate the candidates of B queries, and extract their log-scaled features. This is thread-safe.

    Args:
        view: The result of `get_index_view`.
        last_row: [B] the last row of each query's history.
        events_as_of_s: [B] the time strictly before which other users' visits are visible.
        catalog_as_of_s: [B] the time at which eligibility is decided.
        spatial_index: A spatial index that is restricted to some categories.
        max_distance_km: The maximum chord distance of a candidate from the last venue.
        explicit_candidates: Venues that replace the generated candidates of every query.

    Returns:
        The venues [B, C], padded with 0, their features [B, C, F], and the network's query input [B, G + 2F]. That
        input summarizes the unfiltered candidates, whichever venues are returned.
    """
    times_s = [events_as_of_s] * 3  # A discovery query has no target time, so its clock is the as-of time.
    queries = build_query_arrays(last_row, np.zeros(len(last_row), bool), *times_s, catalog_as_of_s)
    filtered_queries = queries._replace(
        max_distance_km=float(max_distance_km), explicit_candidates=np.array(explicit_candidates, np.int32)
    )
    is_filtered = spatial_index is not None or max_distance_km < UNLIMITED_DISTANCE_KM
    filtered_count = len(filtered_queries.explicit_candidates) or is_filtered * CANDIDATE_COUNT
    shape = len(last_row), CANDIDATE_COUNT + filtered_count
    venues = np.zeros(shape, np.int32)
    features = np.zeros((*shape, FEATURE_COUNT), np.float32)
    query_features = np.zeros((len(last_row), QUERY_FEATURE_COUNT), np.float32)
    index = view.interaction_index
    history = HistoryArrays(*(getattr(view.histories, name) for name in HistoryArrays._fields))
    pool = index.workspace_pools.setdefault(WORKSPACE_POOL_KEY, [])
    try:
        workspace = pool.pop()
    except IndexError:
        workspace = allocate_workspace(index)
    generate_discovery_candidates(
        history,
        view.events,
        index.get_statistics(),
        workspace,
        ((view.spatial_index, queries), (spatial_index or view.spatial_index, filtered_queries)),
        venues,
        features,
        query_features,
    )
    pool.append(workspace)
    apply_log_transform(features)
    summaries = _summarize_candidates(venues[:, :CANDIDATE_COUNT], features[:, :CANDIDATE_COUNT])
    columns = slice(CANDIDATE_COUNT if filtered_count else 0, None)
    query_features = np.concatenate([apply_log_transform(query_features), *summaries], 1)
    return FeatureBatch(venues[:, columns], features[:, columns], query_features)


def _summarize_candidates(venues: np.ndarray, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the candidates' mean [B, F] and maximum [B, F] features, which show the scale of the log's counts."""
    weights = (venues[:, None] > 0).astype(np.float32)
    weights /= np.maximum(weights.sum(2, keepdims=True), 1)
    # Padding has the lowest possible features, so it does not affect the maximum.
    return (weights @ features)[:, 0], features.max(1)


@cached_jit
def generate_discovery_candidates(
    history: HistoryArrays,
    events: EventIndex,
    statistics: CumulativeStatistics,
    workspace: DiscoveryWorkspace,
    searches: tuple[tuple[SpatialIndex, QueryArrays], ...],
    venues: np.ndarray,
    features: np.ndarray,
    query_features: np.ndarray,
) -> None:
    """Fill the zeroed `venues` [B, C], `features` [B, C, F] and `query_features` [B, G].

    `searches` holds the unfiltered search, which fills the first `CANDIDATE_COUNT` columns, and the filtered one, which
    fills any further columns. They share each query's co-visitation scores.
    """
    history = make_reference(history)
    events = make_reference(events)
    statistics = make_reference(statistics)
    workspace = make_reference(workspace)
    venue_totals = statistics.venue_totals
    for index in range(len(venues)):
        queries = make_reference(searches[0][1])
        query = make_reference(build_query_context(history, queries, index, MAX_HISTORY_LENGTH))
        as_of_s = query.events_as_of_s
        visit_count = find_lower_bound(events.sorted_time_s, 0, len(events.sorted_time_s), as_of_s)
        row = query_features[index]
        write_features(row, USER, summarize_history(history, events, venue_totals, query, workspace))
        visited_count = workspace.slot_count[0] - 1
        write_features(row, NEIGHBORHOOD, accumulate_covisits(events, venue_totals, query, workspace, visited_count))
        write_features(row, LOG, compute_log_features(events.sorted_time_s, visit_count, as_of_s))
        write_features(row, GLOBAL_TREND, compute_global_trend(statistics.trend_sums, visit_count))

        # The whole history is excluded, including the visits that are too old to be counted.
        visited = history.venue[query.last_row - history.position[query.last_row] : query.last_row + 1]
        for venue in visited:
            workspace.is_excluded[venue] = True
        for search in range(1 + (venues.shape[1] > CANDIDATE_COUNT)):
            spatial_index = make_reference(searches[search][0])
            queries = make_reference(searches[search][1])
            query = make_reference(build_query_context(history, queries, index, MAX_HISTORY_LENGTH))
            first_column = search * CANDIDATE_COUNT
            selected = venues[index, first_column : venues.shape[1] if search else CANDIDATE_COUNT]
            count = len(queries.explicit_candidates) or select_candidates(
                events, statistics, spatial_index, query, workspace, selected
            )
            for rank, venue in enumerate(queries.explicit_candidates):
                selected[rank] = 0 if workspace.is_excluded[venue] else venue
            prefetch_latest_entries(events, venue_totals, selected[:count])
            if not search:
                fill_competitors(events, venue_totals, query, workspace, selected, visited_count)
            for rank in range(count):
                row = features[index, first_column + rank]
                _write_candidate_features(
                    events, statistics, query, workspace, selected[rank], visit_count, visited_count, row
                )
        for venue in visited:
            workspace.is_excluded[venue] = False
        reset_slots(workspace, events.category, visited_count)


@inline_jit
def _write_candidate_features(
    events: EventIndex,
    statistics: CumulativeStatistics,
    query: QueryContext,
    workspace: DiscoveryWorkspace,
    venue: int,
    visit_count: int,
    visited_count: int,
    row: np.ndarray,
) -> None:
    """Fill `row` [F]. `visit_count` is the number of visible visits, and `visited_count` that of the user's venues."""
    as_of_s = query.events_as_of_s
    for column in range(SUM_COLUMN_COUNT):
        row[column] = workspace.sums[workspace.venue_slot[venue], column]
    popularity = compute_popularity_features(
        events, statistics.venue_totals, workspace.time_profile, venue, as_of_s, visited_count
    )
    write_features(row, POPULARITY, popularity)
    offset_km = compute_offset(events.point_km, query.venue, venue)
    write_features(row, GEOGRAPHIC, compute_geographic_features(workspace.seeds, offset_km))
    category_features = compute_category_features(
        statistics, query, workspace.category_counts, events.category[venue], visit_count, visited_count
    )
    write_features(row, CATEGORY, category_features)
    write_features(row, VISITOR, compute_visitor_features(events, workspace.similarities, venue, as_of_s))
    write_features(row, COMPETITION, compute_competition_features(workspace, offset_km, venue))
