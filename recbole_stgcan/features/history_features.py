"""Features of the user's own history: weighted sums over their earlier visits to each venue."""

from collections import namedtuple

from recbole_stgcan.data.units import DAY_S, HOUR_S, WEEKEND_START_S
from recbole_stgcan.features.buffers import FeatureAccumulator, add_features
from recbole_stgcan.features.query import HistoryArrays, QueryContext
from recbole_stgcan.features.weighting import (
    compute_bell_kernel,
    compute_decay,
    compute_gap_similarity,
    compute_time_of_day_distance,
)
from recbole_stgcan.index.events import EventIndex
from recbole_stgcan.index.jit import inline_jit
from recbole_stgcan.index.primitives import assign_column_indices, compute_chord_km

DAY_START_S = 4 * HOUR_S  # the feature `today` counts from 04:00

RecencyFeatures = namedtuple(
    "RecencyFeatures", "visits last_hours last_days last_weeks last_months last_steps last_dozens today"
)
TimeOfDayFeatures = namedtuple(
    "TimeOfDayFeatures",
    "same_minutes same_minutes_lately same_hours same_hours_lately same_hours_last_dozens same_hours_and_day_type "
    "same_weekday same_day_type",
)
TransitionFeatures = namedtuple(
    "TransitionFeatures",
    "similar_gap similar_gap_and_hours_lately followed followed_lately followed_last_times followed_last_times_alike "
    "followed_after_similar_gap followed_at_same_hours followed_last_two followed_previous followed_within_hours "
    "followed_nearby followed_nearby_alike followed_nearby_last_dozens preceded",
)
PeriodicityFeatures = namedtuple("PeriodicityFeatures", "due_by_time due_by_steps")
UserCategoryFeatures = namedtuple("UserCategoryFeatures", "category_visits category_same_hours category_followed")
RECENCY = assign_column_indices(RecencyFeatures)
TIME_OF_DAY = assign_column_indices(TimeOfDayFeatures, after=RECENCY)
TRANSITION = assign_column_indices(TransitionFeatures, after=TIME_OF_DAY)
PERIODICITY = assign_column_indices(PeriodicityFeatures, after=TRANSITION)


@inline_jit
def accumulate_history_features(
    history: HistoryArrays, events: EventIndex, query: QueryContext, accumulator: FeatureAccumulator
) -> None:
    """Add the recency, time-of-day, transition and category weights of each visit in the query's history."""
    today_s = (query.week_s - DAY_START_S + DAY_S) % DAY_S
    last_departure_s = -1e15  # from the current venue; so early that its weight is zero
    later_departures = 0.0
    for row in range(query.first_row, query.last_row):
        later_departures += history.venue[row] == query.venue
    for row in range(query.first_row, query.last_row + 1):
        venue = history.venue[row]
        age_s = float(query.time_s - history.time_s[row])
        age_steps = float(query.last_row - row)
        previous = history.venue[row - 1] if row > query.first_row else 0
        second_previous = history.venue[row - 2] if row > query.first_row + 1 else 0
        # Without a target time, the query has the last visit's time of day. The comparable time is the previous row's.
        week_s = history.week_s[row if query.has_time or previous == 0 else row - 1]
        offset_s = compute_time_of_day_distance(week_s, query.week_s)
        same_hours = compute_bell_kernel(offset_s, 2.0 * HOUR_S)
        time_decay = compute_decay(age_s, 21.0 * DAY_S)
        step_decay = compute_decay(age_steps, 40.0)
        same_day_type = 1.0 * ((week_s >= WEEKEND_START_S) == (query.week_s >= WEEKEND_START_S))
        similar_gap = (
            compute_gap_similarity(float(history.time_s[row] - history.time_s[row - 1]), query.gap_s)
            if previous
            else 0.0
        )
        followed = 1.0 * (previous == query.venue)
        followed_previous = 1.0 * (second_previous != 0 and second_previous == query.previous_venue)
        followed_nearby = (
            compute_decay(compute_chord_km(events.point_km, previous, query.venue), 1.0) if previous else 0.0
        )
        later_departures -= followed
        recency = RecencyFeatures(
            visits=1.0,
            last_hours=compute_decay(age_s, 6.0 * HOUR_S),
            last_days=compute_decay(age_s, 3.0 * DAY_S),
            last_weeks=time_decay,
            last_months=compute_decay(age_s, 120.0 * DAY_S),
            last_steps=compute_decay(age_steps, 5.0),
            last_dozens=step_decay,
            today=1.0 * (age_s <= today_s),
        )
        time_of_day = TimeOfDayFeatures(
            same_minutes=compute_bell_kernel(offset_s, 0.5 * HOUR_S),
            same_minutes_lately=compute_bell_kernel(offset_s, 0.75 * HOUR_S) * compute_decay(age_s, 7.0 * DAY_S),
            same_hours=same_hours,
            same_hours_lately=same_hours * time_decay,
            same_hours_last_dozens=same_hours * step_decay,
            same_hours_and_day_type=same_hours * same_day_type,
            same_weekday=(week_s // DAY_S == query.week_s // DAY_S) * compute_bell_kernel(offset_s, 5.0 * HOUR_S),
            same_day_type=same_day_type,
        )
        transition = TransitionFeatures(
            similar_gap=similar_gap,
            similar_gap_and_hours_lately=similar_gap * same_hours * time_decay,
            followed=followed,
            followed_lately=followed * time_decay,
            followed_last_times=followed * compute_decay(later_departures, 2.0),
            followed_last_times_alike=followed
            * compute_decay(later_departures, 10.0)
            * similar_gap
            * (same_hours + 0.1),
            followed_after_similar_gap=followed * similar_gap,
            followed_at_same_hours=followed * same_hours,
            followed_last_two=followed * followed_previous,
            followed_previous=followed_previous,
            followed_within_hours=compute_decay(history.time_s[row] - last_departure_s, 4.0 * HOUR_S),
            followed_nearby=followed_nearby,
            followed_nearby_alike=followed_nearby * similar_gap * (same_hours + 0.1),
            followed_nearby_last_dozens=followed_nearby * step_decay,
            preceded=1.0 * (row < query.last_row and history.venue[row + 1] == query.venue),
        )
        add_features(accumulator, venue, RECENCY, recency, row)
        add_features(accumulator, venue, TIME_OF_DAY, time_of_day, row)
        add_features(accumulator, venue, TRANSITION, transition, row)
        slot = accumulator.venue_slot[venue]
        is_first = accumulator.sums[slot, RECENCY.visits] == 1
        accumulator.previous_visit_row[row - query.first_row] = -1 if is_first else accumulator.last_row[slot]
        accumulator.last_row[slot] = row
        if is_first:
            accumulator.first_row[slot] = row
        if venue == query.venue:
            last_departure_s = float(history.time_s[row])
        category = events.category[venue]
        if category:
            weights = UserCategoryFeatures(
                category_visits=1.0,
                category_same_hours=same_hours,
                category_followed=1.0 * (events.category[previous] == events.category[query.venue]),
            )
            for column in range(len(weights)):
                accumulator.category_sums[category, column] += weights[column]


@inline_jit
def accumulate_periodicity_features(
    history: HistoryArrays, query: QueryContext, accumulator: FeatureAccumulator
) -> None:
    """Weight repeat visits by how much their interval resembles the time since the venue's last visit.

    Requires `accumulate_history_features`.
    """
    for row in range(query.first_row, query.last_row + 1):
        previous_row = accumulator.previous_visit_row[row - query.first_row]
        if previous_row >= 0:
            last_row = accumulator.last_row[accumulator.venue_slot[history.venue[row]]]
            by_time = compute_gap_similarity(
                float(history.time_s[row] - history.time_s[previous_row]),
                float(query.time_s - history.time_s[last_row]),
            )
            elapsed_steps = query.last_row + 1 - last_row
            by_steps = compute_bell_kernel(float(row - previous_row - elapsed_steps), 0.3 * elapsed_steps)
            add_features(
                accumulator, history.venue[row], PERIODICITY, PeriodicityFeatures(by_time * by_time, by_steps), row
            )
