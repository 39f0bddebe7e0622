"""CountNet's additional candidate features: popularity, transition counts, category and geography."""

from collections import namedtuple

import numpy as np

from recbole_stgcan.data.units import DAY_S, HOUR_S, WEEKEND_START_S
from recbole_stgcan.features.buffers import (
    TOP_VENUE_COUNT,
    CandidateWorkspace,
    CollaborativeFeatures,
    FeatureAccumulator,
    write_features,
)
from recbole_stgcan.features.history_features import RECENCY, TIME_OF_DAY, TRANSITION
from recbole_stgcan.features.mobility_features import get_distance_bin
from recbole_stgcan.features.proximity import compute_proximity
from recbole_stgcan.features.query import QueryContext
from recbole_stgcan.features.shared_features import RECENT_POPULARITY
from recbole_stgcan.index.events import EventIndex, find_venue_entries
from recbole_stgcan.index.jit import inline_jit
from recbole_stgcan.index.primitives import assign_column_indices, compute_chord_km, find_lower_bound
from recbole_stgcan.index.statistics import (
    CATEGORY_STRIDE,
    POPULARITY_DECAY_S,
    TIME_BIN_COUNT,
    TOTALS,
    WEEK_S,
    CumulativeStatistics,
    count_transitions,
    interpolate_time_bins,
)

PRIOR_VISITS = 6.0  # the pseudo-count that smooths a venue's lift toward its prior
# The sums that weight the user's top venues in `own_visits_around` and the three features after it.
TOP_WEIGHT_COLUMNS = (RECENCY.visits, RECENCY.last_days, TIME_OF_DAY.same_hours, TRANSITION.followed_nearby)

PopularityFeatures = namedtuple(
    "PopularityFeatures",
    "all_visits visitors visits_this_week new_visitors_this_season age_days hours_since_any_visit "
    "hour_lift day_type_lift",
)
TransitionCountFeatures = namedtuple(
    "TransitionCountFeatures", "transitions_from_here transitions_to_here transitions_from_previous"
)
CategoryFeatures = namedtuple(
    "CategoryFeatures", "category_hour_lift category_lift_from_here category_new_visitors category_share same_category"
)
GeographicFeatures = namedtuple(
    "GeographicFeatures",
    "proximity km_from_top_venue km_from_visited own_visits_around own_days_around own_hours_around own_next_around "
    "own_transitions_this_far similar_transitions_this_far others_transitions_this_far",
)
POPULARITY = assign_column_indices(PopularityFeatures, after=RECENT_POPULARITY)
TRANSITION_COUNT = assign_column_indices(TransitionCountFeatures, after=POPULARITY)
COLLABORATIVE = assign_column_indices(CollaborativeFeatures, after=TRANSITION_COUNT)
CATEGORY = assign_column_indices(CategoryFeatures, after=COLLABORATIVE)
GEOGRAPHIC = assign_column_indices(GeographicFeatures, after=CATEGORY)


@inline_jit
def pack_top_venues(
    point_km: np.ndarray,
    query: QueryContext,
    accumulator: FeatureAccumulator,
    workspace: CandidateWorkspace,
    top_count: int,
) -> None:
    """Copy the `top_count` top venues into contiguous float32 rows, so that the loop over them is vectorized."""
    for rank in range(TOP_VENUE_COUNT):
        slot = workspace.top_slots[min(rank, top_count - 1)]
        for axis in range(3):
            workspace.top_offsets_km[axis, rank] = point_km[accumulator.venue[slot], axis] - point_km[query.venue, axis]
        for index in range(len(TOP_WEIGHT_COLUMNS)):
            workspace.top_weights[index, rank] = accumulator.sums[slot, TOP_WEIGHT_COLUMNS[index]] * (rank < top_count)


@inline_jit
def compute_category_features(
    statistics: CumulativeStatistics, query: QueryContext, category: int, current_category: int, visit_count: int
) -> CategoryFeatures:
    """Return the features of `category`, given the current venue's category and the log's number of visible visits."""
    start = statistics.category_start[category]
    stop = find_lower_bound(statistics.category_time_s, start, statistics.category_stop[category], query.events_as_of_s)
    count = float(CATEGORY_STRIDE * (stop - start))
    totals = statistics.category_totals[stop - 1]
    has_totals = stop > start
    start = statistics.category_start[current_category]
    stop = find_lower_bound(
        statistics.category_time_s, start, statistics.category_stop[current_category], query.events_as_of_s
    )
    share = (count + 1) / (visit_count + 1)
    transitions = count_transitions(statistics.category_transitions, current_category, category, query.events_as_of_s)
    return CategoryFeatures(
        category_hour_lift=(has_totals * TIME_BIN_COUNT * interpolate_time_bins(totals, query.week_s) + 24)
        / (count + 24),
        category_lift_from_here=(transitions + 2) / (CATEGORY_STRIDE * (stop - start) * share + 2),
        category_new_visitors=(has_totals * totals[TOTALS.visitors] + 2) / (count + 4),
        category_share=20 * share,
        same_category=1.0 * (category == current_category),
    )


@inline_jit
def write_venue_features(
    events: EventIndex,
    statistics: CumulativeStatistics,
    query: QueryContext,
    workspace: CandidateWorkspace,
    venue: int,
    slot: int,
    row: np.ndarray,
) -> None:
    """Write all but the geographic features of `venue` to `row`. Its category's features must be in `workspace`."""
    category = events.category[venue]
    for column in range(len(CATEGORY)):
        row[CATEGORY[0] + column] = workspace.category_features[category, column]
    for column in range(len(COLLABORATIVE)):
        row[COLLABORATIVE[0] + column] = workspace.collaborative_sums[slot, column]
    prior_lift = row[CATEGORY.category_hour_lift] if category else 1.0
    as_of_s = query.events_as_of_s
    start, stop = find_venue_entries(events, venue, as_of_s)
    if stop > start:
        totals = statistics.venue_totals[stop - 1]
        count = float(stop - start)
        idle_s = np.float32(as_of_s - events.time_at_venue_s[stop - 1])
        weekend_visits = totals[TOTALS.weekend_visits]
        day_type_visits = 3.5 * weekend_visits if query.week_s >= WEEKEND_START_S else 1.4 * (count - weekend_visits)
        hour_visits = TIME_BIN_COUNT * interpolate_time_bins(totals, query.week_s)
        popularity = PopularityFeatures(
            all_visits=count,
            visitors=1.0 * totals[TOTALS.visitors],
            visits_this_week=1.0 * totals[TOTALS.visits_this_week] * np.exp(-idle_s / np.float32(WEEK_S)),
            new_visitors_this_season=1.0
            * totals[TOTALS.new_visitors_this_season]
            * np.exp(-idle_s / np.float32(POPULARITY_DECAY_S)),
            age_days=(as_of_s - events.time_at_venue_s[start]) / DAY_S,
            hours_since_any_visit=1.0 * idle_s / HOUR_S,
            hour_lift=(hour_visits + PRIOR_VISITS * prior_lift) / (count + PRIOR_VISITS),
            day_type_lift=(day_type_visits + PRIOR_VISITS) / (count + PRIOR_VISITS),
        )
        write_features(row, POPULARITY, popularity)
    else:
        row[POPULARITY.hour_lift] = prior_lift
        row[POPULARITY.day_type_lift] = 1.0
    transitions = statistics.venue_transitions
    row[TRANSITION_COUNT.transitions_from_here] = count_transitions(transitions, query.venue, venue, as_of_s)
    row[TRANSITION_COUNT.transitions_to_here] = count_transitions(transitions, venue, query.venue, as_of_s)
    row[TRANSITION_COUNT.transitions_from_previous] = count_transitions(
        transitions, query.previous_venue, venue, as_of_s
    )


@inline_jit
def write_geographic_features(
    point_km: np.ndarray,
    query: QueryContext,
    workspace: CandidateWorkspace,
    venue: int,
    top_venue: int,
    row: np.ndarray,
) -> None:
    """Write the geographic features of `venue` to `row`. Requires `set_anchors` and `pack_top_venues`."""
    x = np.float32(point_km[venue, 0] - point_km[query.venue, 0])
    y = np.float32(point_km[venue, 1] - point_km[query.venue, 1])
    z = np.float32(point_km[venue, 2] - point_km[query.venue, 2])
    one = np.float32(1)
    min_distance_km = far_km = np.float32(1e4)
    visits = last_days = same_hours = followed = np.float32(0)
    for rank in range(TOP_VENUE_COUNT):
        dx = workspace.top_offsets_km[0, rank] - x
        dy = workspace.top_offsets_km[1, rank] - y
        dz = workspace.top_offsets_km[2, rank] - z
        distance_km = np.sqrt(dx * dx + dy * dy + dz * dz)
        distance_km = distance_km if distance_km > np.float32(1e-5) else far_km  # Excludes the venue itself.
        decay = one / ((one + distance_km) * (one + distance_km))
        min_distance_km = min(min_distance_km, distance_km)
        visits += decay * workspace.top_weights[0, rank]
        last_days += decay * workspace.top_weights[1, rank]
        same_hours += decay * workspace.top_weights[2, rank]
        followed += decay * workspace.top_weights[3, rank]
    row[GEOGRAPHIC.proximity] = compute_proximity(workspace.anchors, point_km[venue])
    row[GEOGRAPHIC.km_from_top_venue] = compute_chord_km(point_km, venue, top_venue)
    write_features(row, (GEOGRAPHIC.km_from_visited,), (min_distance_km, visits, last_days, same_hours, followed))
    distance_bin, fraction = get_distance_bin(np.sqrt(x * x + y * y + z * z))
    for index in range(3):
        histogram = workspace.distance_histograms[index]
        row[GEOGRAPHIC.own_transitions_this_far + index] = (1.0 - fraction) * histogram[
            distance_bin
        ] + fraction * histogram[distance_bin + 1]
