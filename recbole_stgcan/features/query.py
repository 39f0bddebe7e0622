"""Queries, in the form that kernels read."""

from typing import NamedTuple

import numpy as np

from recbole_stgcan.data.venues import UNLIMITED_DISTANCE_KM
from recbole_stgcan.index.jit import inline_jit
from recbole_stgcan.index.primitives import compute_chord_km


class HistoryArrays(NamedTuple):
    """The columns of the `InteractionTable` that holds the queries' histories."""

    user: np.ndarray
    venue: np.ndarray
    time_s: np.ndarray
    week_s: np.ndarray
    position: np.ndarray


class QueryArrays(NamedTuple):
    """A batch of queries. `QueryContext` describes the fields."""

    last_row: np.ndarray  # [B] -1 for padding
    has_time: np.ndarray
    time_s: np.ndarray
    week_s: np.ndarray
    events_as_of_s: np.ndarray
    catalog_as_of_s: np.ndarray
    max_distance_km: float
    explicit_candidates: np.ndarray  # if not empty, these venues replace CountNet's candidates for every query


class QueryContext(NamedTuple):
    """One query. It holds nothing about the target except its time, if the protocol provides that."""

    user: int
    first_row: int  # the oldest row of the history that is counted
    last_row: int
    venue: int  # the current venue, which is that of `last_row`
    previous_venue: int  # 0 if there is none
    has_time: bool  # if false, `time_s` and `week_s` are those of `last_row`
    time_s: int
    week_s: int
    events_as_of_s: int  # all users' visits strictly before this time are visible
    catalog_as_of_s: int  # eligibility is decided at this time
    gap_s: float  # from the last visit to `time_s`
    max_distance_km: float  # from the current venue to any candidate


@inline_jit
def build_query_context(
    history: HistoryArrays, queries: QueryArrays, index: int, max_history_length: int
) -> QueryContext:
    """Return query `index` of the batch, with its history truncated to the last `max_history_length` visits."""
    last_row = queries.last_row[index]
    first_row = last_row - min(history.position[last_row], max_history_length - 1)
    return QueryContext(
        user=history.user[last_row],
        first_row=first_row,
        last_row=last_row,
        venue=history.venue[last_row],
        previous_venue=history.venue[last_row - 1] if last_row > first_row else 0,
        has_time=queries.has_time[index],
        time_s=queries.time_s[index],
        week_s=queries.week_s[index],
        events_as_of_s=queries.events_as_of_s[index],
        catalog_as_of_s=queries.catalog_as_of_s[index],
        gap_s=float(queries.time_s[index] - history.time_s[last_row]),
        max_distance_km=queries.max_distance_km,
    )


@inline_jit
def is_within_distance(point_km: np.ndarray, query: QueryContext, venue: int) -> bool:
    """Return whether `venue` is within `query.max_distance_km` of the current venue."""
    return (
        query.max_distance_km >= UNLIMITED_DISTANCE_KM
        or compute_chord_km(point_km, query.venue, venue) <= query.max_distance_km
    )
