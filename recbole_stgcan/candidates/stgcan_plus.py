"""The candidates of STGCANPlus: visited venues up to a quota, then novel venues, each by pre-ranking score."""

import numpy as np

from recbole_stgcan.candidates.preranking import retrieve_venues, select_by_prerank_score
from recbole_stgcan.features.buffers import FeatureAccumulator
from recbole_stgcan.features.query import HistoryArrays, QueryArrays, build_query_context
from recbole_stgcan.features.shared_features import flush_query_features, write_candidate_features
from recbole_stgcan.index.events import EventIndex
from recbole_stgcan.index.jit import cached_jit
from recbole_stgcan.index.references import make_reference
from recbole_stgcan.index.spatial_index import SpatialIndex


@cached_jit
def generate_stgcan_plus_candidates(
    history: HistoryArrays,
    events: EventIndex,
    spatial_index: SpatialIndex,
    accumulator: FeatureAccumulator,
    queries: QueryArrays,
    visited_quota: int,
    venues: np.ndarray,
    features: np.ndarray,
    query_features: np.ndarray,
) -> None:
    """Fill the zeroed `venues` [B, C], `features` [B, C, F] and `query_features` [B, G], except for padding queries."""
    history = make_reference(history)
    events = make_reference(events)
    spatial_index = make_reference(spatial_index)
    accumulator = make_reference(accumulator)
    queries = make_reference(queries)
    slots = accumulator.candidate_slots
    for index in range(len(queries.last_row)):
        if queries.last_row[index] < 0:
            continue
        query = make_reference(build_query_context(history, queries, index, len(accumulator.previous_visit_row)))
        first_novel_slot = retrieve_venues(history, events, spatial_index, query, accumulator)
        visited_count = select_by_prerank_score(
            events, spatial_index, query, accumulator, 1, first_novel_slot, slots[:visited_quota]
        )
        novel_count = select_by_prerank_score(
            events,
            spatial_index,
            query,
            accumulator,
            first_novel_slot,
            accumulator.slot_count[0],
            slots[visited_count:],
        )
        for rank in range(visited_count + novel_count):
            venues[index, rank] = accumulator.venue[slots[rank]]
            write_candidate_features(
                history, events, query, accumulator, slots[rank], slots[:visited_count], features[index, rank]
            )
        flush_query_features(history, events, query, accumulator, first_novel_slot, query_features[index])
