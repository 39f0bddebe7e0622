"""Leakage checks of STGCANPlus. Each feature is compared with a loop that reads only events before the query."""

from collections import Counter, namedtuple

import numpy as np
import pytest

from recbole_stgcan.candidates.extraction import extract_stgcan_plus_features
from recbole_stgcan.checking.fixtures import (
    START_S,
    build_synthetic_dataset,
    generate_random_dataset,
    replace_interaction_columns,
)
from recbole_stgcan.data.interactions import Split
from recbole_stgcan.data.sequences import SequenceBatch, SequenceRanges
from recbole_stgcan.features.schema import STGCAN_PLUS_FEATURES, STGCAN_PLUS_QUERY_FEATURES
from recbole_stgcan.index.eligibility import Eligibility
from tests.support import train_and_rank

pytestmark = pytest.mark.slow

HOUR_S = 3600
DAY_S = 86400
HISTORY_LENGTH = 14
VENUE_COUNT = 9

Event = namedtuple("Event", "user venue time_s")


def list_events(table):
    return list(map(Event, table.user.tolist(), table.venue.tolist(), table.time_s.tolist(), strict=True))


def compute_decay(age, scale):
    return (1 + age / scale) ** -2


def compute_bell_kernel(offset, width):
    return (1 + (offset / width) ** 2) ** -2


def compute_gap_similarity(first_s, second_s):
    return (4 * (first_s + 120) * (second_s + 120) / (first_s + second_s + 240) ** 2) ** 4


def compute_time_of_day_distance(difference_s):
    return min(difference_s % DAY_S, -difference_s % DAY_S)


def get_weekday(time_s):
    return (time_s // DAY_S + 3) % 7


def compute_history_features(history, query_s, candidate, venues, has_target_time):
    """Return the features of `candidate` that depend on the user's `history`, which is sorted by time."""
    features = Counter()
    last_index = len(history) - 1
    current_venue = history[-1].venue
    previous_venue = history[-2].venue if last_index else None
    query_gap_s = query_s - history[-1].time_s
    visit_indices = [index for index, visit in enumerate(history) if visit.venue == candidate]
    for index, visit in enumerate(history):
        predecessor = history[index - 1] if index else None
        clock_s = visit.time_s if has_target_time or not predecessor else predecessor.time_s
        clock_distance_s = compute_time_of_day_distance(query_s - clock_s)
        hour_similarity = compute_bell_kernel(clock_distance_s, 2 * HOUR_S)
        if venues.category[visit.venue] == venues.category[candidate]:
            features["category_visits"] += 1
            features["category_same_hours"] += hour_similarity
            if predecessor and venues.category[predecessor.venue] == venues.category[current_venue]:
                features["category_followed"] += 1
        if visit.venue != candidate:
            continue
        age_s = query_s - visit.time_s
        time_decay = compute_decay(age_s, 21 * DAY_S)
        step_decay = compute_decay(last_index - index, 40)
        is_same_day_type = (get_weekday(clock_s) >= 5) == (get_weekday(query_s) >= 5)
        is_same_weekday = get_weekday(clock_s) == get_weekday(query_s)
        is_after_current = index > 0 and predecessor.venue == current_venue
        is_two_after_previous = index > 1 and history[index - 2].venue == previous_venue
        gap_similarity = compute_gap_similarity(visit.time_s - predecessor.time_s, query_gap_s) if predecessor else 0
        context_similarity = gap_similarity * (hour_similarity + 0.1)
        proximity = compute_decay(venues.compute_distance_km(predecessor.venue, current_venue), 1) if predecessor else 0
        later_departure_count = sum(later.venue == current_venue for later in history[index:-1])
        departures_s = [earlier.time_s for earlier in history[:index] if earlier.venue == current_venue]
        weights = {
            "visits": 1,
            "last_hours": compute_decay(age_s, 6 * HOUR_S),
            "last_days": compute_decay(age_s, 3 * DAY_S),
            "last_weeks": time_decay,
            "last_months": compute_decay(age_s, 120 * DAY_S),
            "last_steps": compute_decay(last_index - index, 5),
            "last_dozens": step_decay,
            "today": (visit.time_s - 4 * HOUR_S) // DAY_S == (query_s - 4 * HOUR_S) // DAY_S,
            "same_minutes": compute_bell_kernel(clock_distance_s, HOUR_S / 2),
            "same_minutes_lately": compute_bell_kernel(clock_distance_s, 0.75 * HOUR_S)
            * compute_decay(age_s, 7 * DAY_S),
            "same_hours": hour_similarity,
            "same_hours_lately": hour_similarity * time_decay,
            "same_hours_last_dozens": hour_similarity * step_decay,
            "same_hours_and_day_type": hour_similarity * is_same_day_type,
            "same_weekday": is_same_weekday * compute_bell_kernel(clock_distance_s, 5 * HOUR_S),
            "same_day_type": is_same_day_type,
            "similar_gap": gap_similarity,
            "similar_gap_and_hours_lately": gap_similarity * hour_similarity * time_decay,
            "followed": is_after_current,
            "followed_lately": is_after_current * time_decay,
            "followed_last_times": is_after_current * compute_decay(later_departure_count, 2),
            "followed_last_times_alike": is_after_current
            * compute_decay(later_departure_count, 10)
            * context_similarity,
            "followed_after_similar_gap": is_after_current * gap_similarity,
            "followed_at_same_hours": is_after_current * hour_similarity,
            "followed_last_two": is_after_current * is_two_after_previous,
            "followed_previous": is_two_after_previous,
            "followed_within_hours": compute_decay(visit.time_s - departures_s[-1], 4 * HOUR_S) if departures_s else 0,
            "followed_nearby": proximity,
            "followed_nearby_alike": proximity * context_similarity,
            "followed_nearby_last_dozens": proximity * step_decay,
            "preceded": index < last_index and history[index + 1].venue == current_venue,
        }
        if earlier_indices := [earlier for earlier in visit_indices if earlier < index]:
            revisit_gap_s = visit.time_s - history[earlier_indices[-1]].time_s
            elapsed_s = query_s - history[visit_indices[-1]].time_s
            elapsed_steps = len(history) - visit_indices[-1]
            weights["due_by_time"] = compute_gap_similarity(revisit_gap_s, elapsed_s) ** 2
            weights["due_by_steps"] = compute_bell_kernel(
                index - earlier_indices[-1] - elapsed_steps, 0.3 * elapsed_steps
            )
        features.update({name: float(weight) for name, weight in weights.items()})
    if visit_indices:
        features["hours_since_last_visit"] = (query_s - history[visit_indices[-1]].time_s) / HOUR_S
        features["steps_since_last_visit"] = last_index - visit_indices[-1]
        features["days_since_first_visit"] = (query_s - history[visit_indices[0]].time_s) / DAY_S
    features["km_from_here"] = venues.compute_distance_km(current_venue, candidate)
    features["km_from_previous"] = venues.compute_distance_km(previous_venue or current_venue, candidate)
    return dict(features)


def compute_covisit_features(events, history, query_s, candidate):
    """Return the features of `candidate` that depend on other users. `events` is sorted by user and then by time."""
    features = Counter()
    user, current_venue, current_s = history[-1]

    def find_events_at(venue):
        indices = (index for index, event in enumerate(events) if event.venue == venue)
        return sorted(indices, key=lambda index: events[index].time_s)

    for index in find_events_at(current_venue)[-48:]:
        event = events[index]
        if event.user == user:
            continue
        if index + 1 < len(events) and events[index + 1].user == event.user and events[index + 1].venue == candidate:
            gap_s = events[index + 1].time_s - event.time_s
            features["went_next"] += compute_decay(gap_s, DAY_S)
            features["went_next_alike"] += compute_gap_similarity(gap_s, query_s - current_s)
        if index > 0 and events[index - 1].user == event.user and events[index - 1].venue == candidate:
            features["came_from"] += compute_decay(event.time_s - events[index - 1].time_s, DAY_S)
    for visit in history[-24:]:
        covisits = [
            events[index]
            for index in find_events_at(visit.venue)
            if events[index].user != user and abs(events[index].time_s - visit.time_s) <= HOUR_S
        ]
        earlier = [covisit for covisit in covisits if covisit.time_s < visit.time_s]
        later = [covisit for covisit in covisits if covisit.time_s >= visit.time_s]
        for covisit in earlier[-1:] + later[:1]:
            for event in [event for event in events if event.user == covisit.user][-6:]:
                weight = compute_decay(abs(covisit.time_s - visit.time_s), HOUR_S / 4) * (event.venue == candidate)
                features["companions_now"] += weight * compute_decay(query_s - event.time_s, HOUR_S)
                features["companions_lately"] += weight * compute_decay(query_s - event.time_s, 7 * DAY_S)
    for index in find_events_at(candidate)[-12:]:
        if events[index].user != user:
            age_s = query_s - events[index].time_s
            features["others_visits"] += 1
            features["others_last_hour"] += compute_decay(age_s, HOUR_S)
            features["others_last_day"] += compute_decay(age_s, DAY_S)
            features["others_last_weeks"] += compute_decay(age_s, 21 * DAY_S)
            features["others_same_hours"] += compute_bell_kernel(compute_time_of_day_distance(age_s), 3 * HOUR_S)
    return dict(features)


def compute_density_features(visited, shortlist, candidate, venues):
    """Return the user's visit counts at the first 8 shortlisted venues, decayed by the distance to `candidate`."""
    return {
        name: sum(
            visited.count(venue) * compute_decay(venues.compute_distance_km(venue, candidate), scale_km)
            for venue in shortlist[:8]
            if venue != candidate
        )
        for name, scale_km in (("own_places_in_block", 0.3), ("own_places_in_district", 3))
    }


@pytest.mark.parametrize("has_target_time", [True, False])
def test_features_match_reference(has_target_time):
    dataset = generate_random_dataset(20, VENUE_COUNT, 700)
    ranges = SequenceRanges(np.flatnonzero(dataset.checkins.position == 0)[[0, 7]], np.array([20, 6]))
    sequences = SequenceBatch(
        Eligibility.allow_all(dataset), Split.TRAIN, has_target_time, ranges, is_every_step_queried=True
    )
    actual = extract_stgcan_plus_features(sequences, HISTORY_LENGTH, VENUE_COUNT, VENUE_COUNT)
    checkins = list_events(dataset.checkins)
    training_events = list_events(dataset.log.events.take_rows(dataset.log.events.split == Split.TRAIN))

    is_feature_covered = np.zeros(len(STGCAN_PLUS_FEATURES), bool)
    for sequence, step in zip(*np.nonzero(sequences.is_valid_step), strict=True):
        row = ranges.start_row[sequence] + step
        history = checkins[ranges.start_row[sequence] : row + 1][-HISTORY_LENGTH:]
        visited = [visit.venue for visit in history]
        distinct_count = len(set(visited))
        query_s = checkins[row + 1 if has_target_time else row].time_s
        events = [event for event in training_events if event.time_s < query_s]
        shortlist = actual.venues[sequence, step, :VENUE_COUNT]
        assert set(shortlist[:distinct_count]) == set(visited)

        for candidate, actual_features in zip(shortlist, actual.features[sequence, step], strict=False):
            expected = (
                dict.fromkeys(STGCAN_PLUS_FEATURES, 0.0)
                | compute_history_features(history, query_s, candidate, dataset.venue_table, has_target_time)
                | compute_covisit_features(events, history, query_s, candidate)
                | compute_density_features(visited, shortlist, candidate, dataset.venue_table)
            )
            assert dict(zip(STGCAN_PLUS_FEATURES, actual_features, strict=True)) == pytest.approx(
                expected, rel=1e-4, abs=1e-6
            )
            is_feature_covered |= actual_features > 0

        expected_query_features = [
            *actual.features[sequence, step].sum(0)[: len(STGCAN_PLUS_QUERY_FEATURES) - 4],
            (query_s - history[-1].time_s) / HOUR_S,
            (history[-1].time_s - history[-2].time_s) / HOUR_S if len(history) > 1 else 0,
            distinct_count,
            distinct_count,
        ]
        assert actual.query_features[sequence, step] == pytest.approx(expected_query_features, rel=1e-4)
    assert is_feature_covered.all()


def test_recall_is_at_chance_level_for_random_test_targets():
    user = np.repeat(np.arange(400), 8)
    step = np.tile(np.arange(8), 400)
    dataset = build_synthetic_dataset(user, (user + 7 * (step % 2)) % 200, START_S + 30_000 * step + user)
    random_venues = np.random.default_rng(0).integers(1, 201, len(user), np.int32)
    is_test = dataset.checkins.split == Split.TEST
    randomized = replace_interaction_columns(dataset, venue=np.where(is_test, random_venues, dataset.checkins.venue))

    def compute_recall_at_10(data):
        return np.mean(train_and_rank(data, "STGCANPlus", epochs=2)["rank"] <= 10)

    assert compute_recall_at_10(dataset) > 0.9
    assert compute_recall_at_10(randomized) == pytest.approx(10 / 200, abs=0.03)
