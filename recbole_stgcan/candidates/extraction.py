"""The Python interface of the kernels: from queries to candidates and their features."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from recbole_stgcan.candidates.countnet import CANDIDATE_COUNT, generate_countnet_candidates
from recbole_stgcan.candidates.stgcan_plus import generate_stgcan_plus_candidates
from recbole_stgcan.candidates.workspace_pool import acquire_workspace
from recbole_stgcan.data.sequences import SequenceBatch
from recbole_stgcan.data.venues import UNLIMITED_DISTANCE_KM
from recbole_stgcan.features.query import HistoryArrays, QueryArrays
from recbole_stgcan.features.schema import (
    COUNTNET_FEATURES,
    COUNTNET_QUERY_FEATURES,
    STGCAN_PLUS_FEATURES,
    STGCAN_PLUS_QUERY_FEATURES,
)
from recbole_stgcan.index.interaction_index import IndexView, get_index_view

# The parameters of `apply_log_transform`, whose output lies around zero.
LOG_OFFSET = 0.02
LOG_REFERENCE = 0.22
LOG_SCALE = 0.4


@dataclass(frozen=True)
class FeatureBatch:
    """The candidates and the features of a batch of queries."""

    venues: np.ndarray  # [..., C] visited venues first, padded with 0
    features: np.ndarray  # [..., C, F] non-negative
    query_features: np.ndarray  # [..., G] the query features
    trace: np.ndarray = field(default_factory=lambda: np.zeros((0, 4)))  # see `FeatureAccumulator.trace`


def extract_stgcan_plus_features(
    sequences: SequenceBatch, max_history_length: int, visited_quota: int, novel_quota: int, is_traced: bool = False
) -> FeatureBatch:
    """Generate the candidates of STGCANPlus and extract their features.

    Args:
        sequences: B sequences with Q queries each.
        max_history_length: The number of each query's latest visits that are counted.
        visited_quota: The maximum number of visited venues among the candidates.
        novel_quota: The number of further candidates. Novel venues also fill the unused part of the first quota.
        is_traced: Whether to record the source of every addition to a sum.

    Returns:
        A batch with the leading axes [B, Q].
    """
    view = get_index_view(sequences.eligibility, sequences.split)
    rows = (
        np.where(sequences.is_valid_step, sequences.query_rows, -1)
        if sequences.is_every_step_queried
        else sequences.query_rows
    )
    time_s = sequences.select_query_steps(sequences.query_s)
    week_s = sequences.select_query_steps(sequences.query_week_s)
    queries = build_query_arrays(
        rows, np.full(rows.shape, sequences.has_target_time), time_s, week_s, time_s, sequences.catalog_as_of_s
    )
    outputs = _allocate_outputs(
        rows.size, visited_quota + novel_quota, len(STGCAN_PLUS_FEATURES), len(STGCAN_PLUS_QUERY_FEATURES)
    )
    with acquire_workspace(
        view.interaction_index, max_history_length, visited_quota + novel_quota, rows.size if is_traced else 0
    ) as (accumulator, _):
        generate_stgcan_plus_candidates(
            _get_history_arrays(view), view.events, view.spatial_index, accumulator, queries, visited_quota, *outputs
        )
    venues, features, query_features = (output.reshape(rows.shape + output.shape[1:]) for output in outputs)
    return FeatureBatch(venues, features, query_features, accumulator.trace[: accumulator.trace_length[0]])


def extract_countnet_counts(view: IndexView, queries: QueryArrays, max_history_length: int) -> FeatureBatch:
    """Generate the candidates of CountNet and extract their features.

    Args:
        view: The result of `get_index_view`.
        queries: The result of `build_query_arrays`, for B queries.
        max_history_length: The number of each query's latest visits that are counted.

    Returns:
        A batch with the leading axis [B].
    """
    outputs = _allocate_outputs(
        len(queries.last_row), CANDIDATE_COUNT, len(COUNTNET_FEATURES), len(COUNTNET_QUERY_FEATURES)
    )
    statistics = view.interaction_index.get_statistics()
    with acquire_workspace(view.interaction_index, max_history_length, CANDIDATE_COUNT) as (accumulator, workspace):
        workspace.category_query[:] = 0
        generate_countnet_candidates(
            _get_history_arrays(view),
            view.events,
            view.spatial_index,
            statistics,
            accumulator,
            workspace,
            queries,
            *outputs,
        )
    return FeatureBatch(*outputs)


def build_query_arrays(
    last_row: np.ndarray,
    has_time: np.ndarray,
    *times_s: np.ndarray,
    max_distance_km: float = UNLIMITED_DISTANCE_KM,
    explicit_candidates: ArrayLike = (),
) -> QueryArrays:
    """Flatten queries and cast them to the only dtypes for which the kernels are compiled.

    Args:
        last_row: The last row of each query's history, or -1 for padding.
        has_time: Whether each query has a target time.
        *times_s: The arrays `time_s`, `week_s`, `events_as_of_s` and `catalog_as_of_s` of `QueryArrays`.
        max_distance_km: The maximum chord distance of a candidate from the current venue.
        explicit_candidates: At most `CANDIDATE_COUNT` venues that replace the generated candidates of CountNet.
    """
    last_row, time_s, week_s, events_as_of_s, catalog_as_of_s = (
        column.astype(np.int64).ravel() for column in (last_row, *times_s)
    )
    return QueryArrays(
        last_row,
        has_time.ravel(),
        time_s,
        week_s,
        events_as_of_s,
        catalog_as_of_s,
        float(max_distance_km),
        np.array(explicit_candidates, np.int32),
    )


def apply_log_transform(values: np.ndarray) -> np.ndarray:
    """Replace `values` in place by `LOG_SCALE * log((values + LOG_OFFSET) / LOG_REFERENCE)`, and return them."""
    values += LOG_OFFSET
    values /= LOG_REFERENCE
    np.log(values, out=values)
    values *= LOG_SCALE
    return values


def _get_history_arrays(view: IndexView) -> HistoryArrays:
    histories = view.histories
    return HistoryArrays(histories.user, histories.venue, histories.time_s, histories.week_s, histories.position)


def _allocate_outputs(
    query_count: int, candidate_count: int, feature_count: int, query_feature_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return (
        np.zeros((query_count, candidate_count), np.int64),
        np.zeros((query_count, candidate_count, feature_count), np.float32),
        np.zeros((query_count, query_feature_count), np.float32),
    )
