"""CountNet's query features: the mobility of the user and of the current venue's visitors, and the context."""

from collections import namedtuple

import numpy as np

from recbole_stgcan.data.units import DAY_S, HOUR_S, WEEKEND_START_S
from recbole_stgcan.features.buffers import (
    COLLABORATIVE_SUMS,
    DISTANCE_BIN_COUNT,
    CandidateWorkspace,
    FeatureAccumulator,
    get_or_add_slot,
)
from recbole_stgcan.features.covisit_features import CURRENT_VENUE_VISITS
from recbole_stgcan.features.history_features import RECENCY
from recbole_stgcan.features.query import HistoryArrays, QueryContext
from recbole_stgcan.features.shared_features import HISTORY
from recbole_stgcan.features.weighting import (
    compute_bell_kernel,
    compute_decay,
    compute_gap_similarity,
    compute_time_of_day_distance,
)
from recbole_stgcan.index.events import EventIndex, find_venue_entries, get_event
from recbole_stgcan.index.jit import inline_jit
from recbole_stgcan.index.primitives import assign_column_indices, compute_chord_km
from recbole_stgcan.index.statistics import TOTALS, GlobalTrendFeatures

USER_TRANSITION_COUNT = 64  # the number of the user's latest transitions that are read
# The rows of `CandidateWorkspace.distance_histograms`: the lengths of the user's transitions, the same weighted by
# the similarity of their time gap to the query's, and those of other users' transitions from the current venue.
USER_HISTOGRAM, SIMILAR_GAP_HISTOGRAM, OTHER_USERS_HISTOGRAM = range(3)
CONTEXT_HOURS = (3, 8, 12, 16, 19, 23)  # the centers of the features `night` to `late`

UserMobilityFeatures = namedtuple(
    "UserMobilityFeatures",
    "transitions quick_transitions stays first_visits similar_gaps first_visits_after_similar_gaps "
    "first_visits_from_here last_km",
)
DepartureFeatures = namedtuple("DepartureFeatures", "departures quick_departures departures_after_similar_gaps")
ContextFeatures = namedtuple(
    "ContextFeatures",
    "has_time has_categories history_days night morning noon afternoon evening late weekend "
    "visits_here visitors_here own_visits_here",
)
USER_MOBILITY = assign_column_indices(UserMobilityFeatures, after=HISTORY)
DEPARTURE = assign_column_indices(DepartureFeatures, after=USER_MOBILITY)
CONTEXT = assign_column_indices(ContextFeatures, after=DEPARTURE)
GLOBAL_TREND = assign_column_indices(GlobalTrendFeatures, after=CONTEXT)


@inline_jit
def compute_user_mobility(
    history: HistoryArrays,
    point_km: np.ndarray,
    query: QueryContext,
    previous_visit_row: np.ndarray,
    histograms: np.ndarray,
) -> UserMobilityFeatures:
    """Summarize the user's latest transitions and add them to `histograms`. Requires `accumulate_history_features`."""
    total = quick = stays = first_visits = similar = similar_first_visits = first_visits_from_here = distance_km = 0.0
    for row in range(max(query.first_row, query.last_row - USER_TRANSITION_COUNT) + 1, query.last_row + 1):
        distance_km = compute_chord_km(point_km, history.venue[row - 1], history.venue[row])
        gap_s = float(history.time_s[row] - history.time_s[row - 1])
        weight = compute_decay(float(query.last_row - row), 80.0)
        similar_weight = weight * compute_gap_similarity(gap_s, query.gap_s)
        is_first = previous_visit_row[row - query.first_row] < 0
        _add_to_histogram(histograms[USER_HISTOGRAM], distance_km, weight)
        _add_to_histogram(histograms[SIMILAR_GAP_HISTOGRAM], distance_km, similar_weight)
        total += weight
        quick += weight * compute_decay(gap_s, 4.0 * HOUR_S)
        stays += weight * (history.venue[row] == history.venue[row - 1])
        first_visits += weight * is_first
        similar += similar_weight
        similar_first_visits += similar_weight * is_first
        first_visits_from_here += is_first and history.venue[row - 1] == query.venue
    return UserMobilityFeatures(
        total, quick, stays, first_visits, similar, similar_first_visits, first_visits_from_here, distance_km
    )


@inline_jit
def compute_departures(
    events: EventIndex, query: QueryContext, accumulator: FeatureAccumulator, workspace: CandidateWorkspace
) -> DepartureFeatures:
    """Summarize other users' latest departures from the current venue, and add their second and third next venues."""
    start, stop = find_venue_entries(events, query.venue, query.events_as_of_s)
    total = quick = similar = 0.0
    for entry in range(max(start, stop - CURRENT_VENUE_VISITS), stop):
        visitor = events.user_at_venue[entry]
        event = get_event(events, entry)
        user_stop = events.user_stop[visitor]
        if visitor == query.user or event + 1 == user_stop or events.time_s[event + 1] >= query.events_as_of_s:
            continue
        gap_s = float(events.time_s[event + 1] - events.time_s[event])
        similarity = compute_gap_similarity(gap_s, query.gap_s)
        distance_km = compute_chord_km(events.point_km, query.venue, events.venue[event + 1])
        _add_to_histogram(workspace.distance_histograms[OTHER_USERS_HISTOGRAM], distance_km, similarity + 0.1)
        total += 1
        quick += compute_decay(gap_s, 4.0 * HOUR_S)
        similar += similarity
        for later in range(event + 2, min(event + 4, user_stop)):
            if events.time_s[later] < query.events_as_of_s:
                slot = get_or_add_slot(accumulator, events.venue[later])
                weight = compute_decay(float(events.time_s[later] - events.time_s[event]), 2.0 * DAY_S)
                workspace.collaborative_sums[slot, COLLABORATIVE_SUMS.went_after_next] += weight
    return DepartureFeatures(total, quick, similar)


@inline_jit
def write_context_features(
    history: HistoryArrays,
    events: EventIndex,
    venue_totals: np.ndarray,
    query: QueryContext,
    accumulator: FeatureAccumulator,
    row: np.ndarray,
) -> None:
    """Write the features of the query's time and current venue to `row`."""
    start, stop = find_venue_entries(events, query.venue, query.events_as_of_s)
    row[CONTEXT.has_time] = query.has_time
    row[CONTEXT.has_categories] = events.category[query.venue] > 0
    row[CONTEXT.history_days] = (history.time_s[query.last_row] - history.time_s[query.first_row]) / DAY_S
    for index in range(len(CONTEXT_HOURS)):
        offset_s = compute_time_of_day_distance(query.week_s, CONTEXT_HOURS[index] * HOUR_S)
        row[CONTEXT.night + index] = compute_bell_kernel(offset_s, 4.0 * HOUR_S)
    row[CONTEXT.weekend] = query.week_s >= WEEKEND_START_S
    row[CONTEXT.visits_here] = stop - start
    row[CONTEXT.visitors_here] = (stop > start) * venue_totals[stop - 1, TOTALS.visitors]
    row[CONTEXT.own_visits_here] = accumulator.sums[accumulator.venue_slot[query.venue], RECENCY.visits]


@inline_jit
def get_distance_bin(distance_km: float) -> tuple[int, float]:
    """Return the base-2 logarithmic bin of a distance, and the fraction of the weight that goes to the next bin."""
    position = min(np.log2(np.float32(1 + distance_km * 20)), DISTANCE_BIN_COUNT - 1.001)
    return int(position), position - int(position)


@inline_jit
def _add_to_histogram(histogram: np.ndarray, distance_km: float, weight: float) -> None:
    distance_bin, fraction = get_distance_bin(distance_km)
    histogram[distance_bin] += weight * (1 - fraction)
    histogram[distance_bin + 1] += weight * fraction
