"""Runs a request through the pipeline, and maps the result to the user's ids."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from recbole_stgcan.data.arrays import compute_run_positions
from recbole_stgcan.data.queries import ANONYMOUS_USER, QueryBatch
from recbole_stgcan.data.units import format_local_times
from recbole_stgcan.errors import UserError
from recbole_stgcan.ranking.filters import Filters
from recbole_stgcan.ranking.pipeline import Pipeline, RankedItems
from recbole_stgcan.serving.filter_builder import build_filters
from recbole_stgcan.serving.query_builder import RequestTime, build_next_visit_queries, build_timed_queries, get_now_s
from recbole_stgcan.serving.request import DEFAULT_K, RecommendationRequest


class UnknownUserError(UserError):
    """The user has no visit from which a query could be built."""


@dataclass
class RecommendationResult:
    """The recommendations for some of a request's users.

    Attributes:
        columns: The table's columns; empty if no user could be served.
        skipped_users: The reason why each skipped user could not be served.
        unknown_candidates: The candidate ids that are unknown, or ineligible for every user.
        skipped_visit_count: The number of visits in the request's `history` that had no position.
    """

    columns: dict[str, Any] = field(default_factory=dict)
    skipped_users: dict[str, str] = field(default_factory=dict)
    unknown_candidates: list[str] = field(default_factory=list)
    skipped_visit_count: int = 0

    def to_records(self) -> list[dict[str, Any]]:
        """Return one dictionary of Python values for each row."""
        columns = (column if isinstance(column, list) else column.tolist() for column in self.columns.values())
        return [dict(zip(self.columns, row, strict=True)) for row in zip(*columns, strict=True)]


def run_request(
    pipeline: Pipeline,
    user_ids: list[str],
    request: RecommendationRequest,
    *,
    time: RequestTime | None,
    timezone: str | None,
    default_gap_s: int,
    allow_policy_overrides: bool,
) -> RecommendationResult:
    """Recommend venues to users who each have at least one visit.

    Args:
        pipeline: The pipeline on the current data.
        user_ids: The users.
        request: The request's options.
        time: The time of the queries, which replaces `request.time`.
        timezone: The dataset's time zone, if it has one.
        default_gap_s: How long after the last visit a query without a time is.
        allow_policy_overrides: Whether ineligible candidates are ranked.

    Raises:
        UserError: If a category is unknown, or no candidate is known.
    """
    snapshot = pipeline.eligibility.snapshot
    result = RecommendationResult()
    users = np.array(user_ids, object)
    if time and (time != "now" or pipeline.scorer.settings.target_time):
        has_history, queries = build_timed_queries(snapshot, snapshot.log.users.get_indices(user_ids), time, timezone)
        for user in users[~has_history]:
            result.skipped_users[user] = (
                f"User {user} has no check-in before {time}. Check the time, or give a position."
            )
        users = users[has_history]
    else:
        queries = build_next_visit_queries(snapshot, snapshot.log.users.get_indices(user_ids), default_gap_s)
    if not (is_supported := pipeline.supports_queries(queries)).all():
        for user in users[~is_supported]:
            result.skipped_users[user] = (
                f"This run has no vector for unknown users, so it cannot serve the new user "
                f"{user.removeprefix(ANONYMOUS_USER)}. "
                "Train it again with --refit and their visits, or with --user_dropout=0.05."
            )
        users = users[is_supported]
        queries = queries.take_rows(is_supported)
    if not len(users):
        return result
    filters, result.unknown_candidates = build_filters(pipeline, queries, request, allow_policy_overrides)
    if time and snapshot.venue_table.has_opening_hours:
        # For a model that ignores the target time, the queries of "now" do not hold the current time.
        time_s = np.where(queries.is_live_query, get_now_s(), queries.time_s)
        filters = replace(filters, open_at_s=dict(zip(queries.last_row.tolist(), time_s.tolist(), strict=True)))
    k = request.k or (DEFAULT_K if filters.candidates is None else max(len(filters.candidates), 1))
    ranked = pipeline.recommend_top_k(queries, k, filters, request.offset)
    result.columns = _build_columns(pipeline, users, queries, ranked, filters, request.offset)
    if request.explain:
        indices, starts = np.unique(ranked.query, return_index=True)
        result.columns["explanation"] = [
            explanation
            for index, venues in zip(indices, np.split(ranked.venue, starts[1:]), strict=False)
            for explanation in pipeline.explain_venues(queries.take_rows(slice(index, index + 1)), venues)
        ]
    return result


def _build_columns(
    pipeline: Pipeline, users: np.ndarray, queries: QueryBatch, ranked: RankedItems, filters: Filters, offset: int
) -> dict[str, Any]:
    snapshot = pipeline.eligibility.snapshot
    venue_columns = snapshot.venue_table.describe_venues(ranked.venue)
    score = ranked.score.astype(float)
    has_time = pipeline.scorer.needs_query_time or not queries.is_live_query[0]
    times = format_local_times(queries.time_s, queries.offset_min) if has_time else np.full(len(queries), None)
    origins = filters.get_origins(snapshot, queries.last_row[ranked.query])
    return {
        "user": (np.array([None]) if users[0] == ANONYMOUS_USER else users)[ranked.query],
        "rank": compute_run_positions(ranked.query) + (offset + 1),
        "venue": venue_columns.pop("venue"),
        "score": score,
        **({"probability": np.exp(score)} if pipeline.scorer.has_probabilities else {}),
        **venue_columns,
        "distance_km": snapshot.venue_table.compute_distance_km(origins, ranked.venue),
        "time": times[ranked.query],
    }
