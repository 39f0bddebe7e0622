"""Explanations in sentences that a product can display. Each sentence is a count from the log."""

from collections.abc import Iterator

import numpy as np

from recbole_stgcan.data.interactions import InteractionTable
from recbole_stgcan.data.queries import QueryBatch
from recbole_stgcan.data.sequences import SequenceBatch
from recbole_stgcan.data.units import DAY_S, HOUR_S
from recbole_stgcan.index.interaction_index import get_index_view

WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
DAY_PART_HOURS = {"mornings": (5, 12), "afternoons": (12, 17), "evenings": (17, 23), "nights": (23, 24 + 5)}
DAY_START_S = 5 * HOUR_S
ROUTINE_WEEK_COUNT = 5
MIN_OTHER_USERS = 3  # a smaller group could be identified
FREQUENT_TRANSITION_SHARE = 0.05  # of other users' departures from the last venue


class TextExplainer:
    """Explains venues for the single query in `sequences`. Other users appear only as counts."""

    def __init__(self, sequences: SequenceBatch) -> None:
        assert sequences.queries
        self._venue_table = sequences.snapshot.venue_table
        self._query = sequences.queries
        self._events = events = get_index_view(sequences.eligibility, sequences.split).events
        self._history = sequences.checkins.take_rows(sequences.checkins.get_history_slice(self._query.last_row[0]))
        self._has_time = sequences.has_target_time and not self._query.is_live_query[0]
        self._as_of_s = sequences.catalog_as_of_s[0, 0]
        entries = self._find_other_visits(self._history.venue[-1])
        users = events.user_at_venue[entries]
        next_events = events.user_start[users] + events.position_at_venue[entries] + 1
        has_departed = next_events < events.user_stop[users]
        has_departed[has_departed] = events.time_s[next_events[has_departed]] < self._as_of_s
        self._departed_users = users[has_departed]
        self._destinations = events.venue[next_events[has_departed]]

    def explain_venue(self, venue: int) -> list[str]:
        """Return sentences about the user's visits to `venue`, other users' visits, and its distance."""
        return [*self._describe_history(venue), *self._describe_other_users(venue), self._describe_distance(venue)]

    def _describe_history(self, venue: int) -> Iterator[str]:
        visited = self._history.venue
        is_venue = visited == venue
        if self._has_time and (routine := self._describe_routine(is_venue)):
            yield routine
        if venue != visited[-1] and (count := np.sum(is_venue[1:] & (visited[:-1] == visited[-1]))):
            yield f"you have gone there from here {_format_count(count)}"
        category_count = np.sum(self._venue_table.category[visited] == self._venue_table.category[venue])
        if is_venue.any():
            yield f"you have been there {_format_count(is_venue.sum())}"
        elif category_count and self._venue_table.has_category(venue):
            yield f"you have been to a place of this kind {_format_count(category_count)}"

    def _describe_routine(self, is_venue: np.ndarray) -> str | None:
        """Count the recent weeks, within the history, with a visit on the query's weekday and part of the day."""
        day, second = divmod(int(_get_local_times(self._query)[0]) - DAY_START_S, DAY_S)
        name = next(name for name, (_, stop_h) in DAY_PART_HOURS.items() if DAY_START_S + second < stop_h * HOUR_S)
        start_h, stop_h = DAY_PART_HOURS[name]
        arrival_s = _get_local_times(self._history)
        midnight_s = DAY_S * (day - 7 * np.arange(1, ROUTINE_WEEK_COUNT + 1))
        midnight_s = midnight_s[midnight_s + stop_h * HOUR_S > arrival_s[0], None]
        has_arrived = arrival_s[is_venue] < midnight_s + stop_h * HOUR_S
        has_stayed = (arrival_s + self._history.stay_s)[is_venue] >= midnight_s + start_h * HOUR_S
        count = (has_arrived & has_stayed).any(1).sum()
        return f"{count} of your last {len(midnight_s)} {WEEKDAYS[(day + 3) % 7]} {name}" if count > 1 else None

    def _describe_other_users(self, venue: int) -> Iterator[str]:
        users = self._departed_users[self._destinations == venue]
        if venue != self._history.venue[-1] and len(set(users)) >= MIN_OTHER_USERS:
            is_frequent = len(users) >= FREQUENT_TRANSITION_SHARE * len(self._departed_users)
            yield "people often go there from here" if is_frequent else "others have gone there from here"
        if (count := len(np.unique(self._events.user_at_venue[self._find_other_visits(venue)]))) >= MIN_OTHER_USERS:
            yield f"{count:,} other people have been there"

    def _describe_distance(self, venue: int) -> str:
        if venue == self._history.venue[-1]:
            return "where you were last"
        distance_km = float(self._venue_table.compute_distance_km(self._history.venue[-1], np.array(venue)))
        if distance_km < 0.995:
            return f"{round(1000 * distance_km, -1 if distance_km >= 0.1 else 0):.0f} m away"
        return f"{distance_km:,.1f} km away"

    def _find_other_visits(self, venue: int) -> np.ndarray:
        entries = np.arange(self._events.venue_start[venue], self._events.venue_stop[venue])
        is_earlier = self._events.time_at_venue_s[entries] < self._as_of_s
        return entries[is_earlier & (self._events.user_at_venue[entries] != self._history.user[0])]


def _get_local_times(rows: InteractionTable | QueryBatch) -> np.ndarray:
    return rows.time_s + 60 * rows.offset_min.astype(int)


def _format_count(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count:,} times")
