"""The candidate and query feature rows that CountNet and STGCANPlus share."""

from collections import namedtuple

import numpy as np

from recbole_stgcan.data.units import DAY_S, HOUR_S
from recbole_stgcan.features.buffers import FeatureAccumulator, write_features
from recbole_stgcan.features.covisit_features import CO_VISITOR, SUM_COLUMN_COUNT
from recbole_stgcan.features.history_features import RECENCY, UserCategoryFeatures
from recbole_stgcan.features.query import HistoryArrays, QueryContext
from recbole_stgcan.features.weighting import compute_bell_kernel, compute_decay, compute_time_of_day_distance
from recbole_stgcan.index.events import EventIndex, find_venue_entries
from recbole_stgcan.index.jit import inline_jit
from recbole_stgcan.index.primitives import assign_column_indices, compute_chord_km

RECENT_VISITS_PER_CANDIDATE = 12
RECENT_STEP_COUNT = 20
DENSITY_VENUE_COUNT = 8  # the number of the user's top venues over which the visit density is summed

LastVisitFeatures = namedtuple(
    "LastVisitFeatures", "hours_since_last_visit steps_since_last_visit days_since_first_visit"
)
DistanceFeatures = namedtuple(
    "DistanceFeatures", "km_from_here km_from_previous own_places_in_block own_places_in_district"
)
RecentPopularityFeatures = namedtuple(
    "RecentPopularityFeatures", "others_visits others_last_hour others_last_day others_last_weeks others_same_hours"
)
USER_CATEGORY = assign_column_indices(UserCategoryFeatures, after=CO_VISITOR)
LAST_VISIT = assign_column_indices(LastVisitFeatures, after=USER_CATEGORY)
DISTANCE = assign_column_indices(DistanceFeatures, after=LAST_VISIT)
RECENT_POPULARITY = assign_column_indices(RecentPopularityFeatures, after=DISTANCE)

# A query's features are each sum over all venues, followed by these.
HistoryFeatures = namedtuple("HistoryFeatures", "gap_hours previous_gap_hours visited_venues recent_first_visits")
HISTORY = assign_column_indices(HistoryFeatures, after=CO_VISITOR)


@inline_jit
def write_candidate_features(
    history: HistoryArrays,
    events: EventIndex,
    query: QueryContext,
    accumulator: FeatureAccumulator,
    slot: int,
    top_slots: np.ndarray,
    row: np.ndarray,
) -> None:
    """Write the shared features of the candidate in `slot` to `row`. `top_slots` are the user's top venues."""
    venue = accumulator.venue[slot]
    for column in range(SUM_COLUMN_COUNT):
        row[column] = accumulator.sums[slot, column]
    for column in range(len(USER_CATEGORY)):
        row[USER_CATEGORY[0] + column] = accumulator.category_sums[events.category[venue], column]
    if accumulator.sums[slot, RECENCY.visits]:
        row[LAST_VISIT.hours_since_last_visit] = (query.time_s - history.time_s[accumulator.last_row[slot]]) / HOUR_S
        row[LAST_VISIT.steps_since_last_visit] = query.last_row - accumulator.last_row[slot]
        row[LAST_VISIT.days_since_first_visit] = (query.time_s - history.time_s[accumulator.first_row[slot]]) / DAY_S

    block_density = district_density = 0.0
    for rank in range(min(len(top_slots), DENSITY_VENUE_COUNT)):
        other = top_slots[rank]
        distance_km = compute_chord_km(events.point_km, venue, accumulator.venue[other])
        visits = (other != slot) * accumulator.sums[other, RECENCY.visits]
        block_density += visits * compute_decay(distance_km, 0.3)
        district_density += visits * compute_decay(distance_km, 3.0)
    row[DISTANCE.km_from_here] = compute_chord_km(events.point_km, venue, query.venue)
    row[DISTANCE.km_from_previous] = compute_chord_km(events.point_km, venue, query.previous_venue or query.venue)
    row[DISTANCE.own_places_in_block] = block_density
    row[DISTANCE.own_places_in_district] = district_density

    start, stop = find_venue_entries(events, venue, query.events_as_of_s)
    total = last_hour = last_day = last_weeks = same_hours = 0.0
    for entry in range(max(start, stop - RECENT_VISITS_PER_CANDIDATE), stop):
        weight = 1.0 * (events.user_at_venue[entry] != query.user)
        age_s = query.events_as_of_s - events.time_at_venue_s[entry]
        total += weight
        last_hour += weight * compute_decay(float(age_s), 1.0 * HOUR_S)
        last_day += weight * compute_decay(float(age_s), 1.0 * DAY_S)
        last_weeks += weight * compute_decay(float(age_s), 21.0 * DAY_S)
        same_hours += weight * compute_bell_kernel(compute_time_of_day_distance(age_s, 0), 3.0 * HOUR_S)
    write_features(row, RECENT_POPULARITY, RecentPopularityFeatures(total, last_hour, last_day, last_weeks, same_hours))


@inline_jit
def flush_query_features(
    history: HistoryArrays,
    events: EventIndex,
    query: QueryContext,
    accumulator: FeatureAccumulator,
    first_novel_slot: int,
    row: np.ndarray,
) -> None:
    """Write the shared query features to `row`, and reset `accumulator` for the next query."""
    for slot in range(1, accumulator.slot_count[0]):
        venue = accumulator.venue[slot]
        if slot < first_novel_slot:
            row[HISTORY.recent_first_visits] += accumulator.first_row[slot] > query.last_row - RECENT_STEP_COUNT
            for column in range(len(USER_CATEGORY)):
                accumulator.category_sums[events.category[venue], column] = 0
        for column in range(SUM_COLUMN_COUNT):
            row[column] += accumulator.sums[slot, column]
            accumulator.sums[slot, column] = 0
        accumulator.venue_slot[venue] = 0
    accumulator.slot_count[0] = 1
    row[HISTORY.gap_hours] = query.gap_s / HOUR_S
    row[HISTORY.visited_venues] = first_novel_slot - 1
    if query.previous_venue:
        row[HISTORY.previous_gap_hours] = (history.time_s[query.last_row] - history.time_s[query.last_row - 1]) / HOUR_S
