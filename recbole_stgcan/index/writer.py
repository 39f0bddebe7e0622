"""The storage of an appendable index. A change rewrites only the rows that are not earlier than it."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from recbole_stgcan.data.arrays import concatenate_ranges, pack_keys, pack_time_keys, pad_array
from recbole_stgcan.data.graph import TemporalGraph
from recbole_stgcan.data.ids import IdMap
from recbole_stgcan.data.interactions import InteractionTable, Split
from recbole_stgcan.data.units import NEVER_S
from recbole_stgcan.data.venues import VenueTable
from recbole_stgcan.index.events import EventIndex
from recbole_stgcan.index.ragged_array import RaggedArray
from recbole_stgcan.index.statistics import (
    CATEGORY_STRIDE,
    MIN_POPULARITY,
    TOTALS,
    TREND_STRIDE,
    CumulativeStatistics,
    TransitionIndex,
    accumulate_trend_sums,
    compute_row_popularity,
    compute_running_totals,
    mark_first_visits,
)

HISTORY_COLUMNS = ("venue", "time_s", "offset_min", "stay_s")
ALL_ROWS = np.iinfo(np.int32).max
USER_RANK_BITS = 28  # leaves 35 bits of a packed key for the time

type Entry = tuple[int, int, int]  # time, user, and position in that user's history


class HistoryUpdate(NamedTuple):
    """A user's new history, whose first `prefix_length` rows are already indexed."""

    prefix_length: int
    history: InteractionTable


class IndexWriter:
    """Holds the arrays of an `EventIndex` and its `CumulativeStatistics` with free capacity, and updates them.

    It also implements `VenueVisits`.

    Args:
        events: The index to copy.
        statistics: Its statistics.
        graph: The events from which it was built.
        checkins: The histories, which must equal those events.
        venue_table: The venues, with free capacity.
        users: The user ids, with free capacity.
    """

    def __init__(
        self,
        events: EventIndex,
        statistics: CumulativeStatistics,
        graph: TemporalGraph,
        checkins: InteractionTable,
        venue_table: VenueTable,
        users: IdMap,
    ) -> None:
        self._venue_table = venue_table
        self._users = users
        category_count = len(venue_table.categories)
        # The graph's event 0 is a sentinel, so its events are the check-in rows shifted by one.
        self.by_user = RaggedArray(
            np.maximum(events.user_start - 1, 0),
            events.user_stop - 1,
            len(users),
            **_get_history_columns(checkins),
            is_first=mark_first_visits(graph)[1:],
        )
        self.by_venue = RaggedArray(
            np.maximum(events.venue_start, 1),
            events.venue_stop,
            len(venue_table),
            user=events.user_at_venue,
            position=events.position_at_venue,
            time_s=events.time_at_venue_s,
            totals=statistics.venue_totals,
        )
        self.by_time = RaggedArray.from_single_group(
            user=events.user_by_time,
            position=checkins.position[graph.events_by_time - 1],
            time_s=events.sorted_time_s,
            venue=events.venue_by_time,
        )
        self._by_category = RaggedArray(
            statistics.category_start,
            statistics.category_stop,
            category_count,
            totals=statistics.category_totals,
            time_s=statistics.category_time_s,
        )
        self._category_visit_counts = np.bincount(venue_table.category[checkins.venue], minlength=category_count)
        self._venue_transitions = _copy_transitions(statistics.venue_transitions, len(venue_table))
        self._category_transitions = _copy_transitions(statistics.category_transitions, category_count)
        self._trend = RaggedArray.from_single_group(sums=statistics.trend_sums)
        self._max_popularity = pad_array(statistics.max_popularity, len(venue_table), MIN_POPULARITY)
        self._max_node_popularity = statistics.max_node_popularity.copy()
        self._prefix_length = np.full(len(users), ALL_ROWS, np.int32)  # of each history, during `update_histories`

    def get_events(self) -> EventIndex:
        """Return views of the event arrays, which are valid until the next update."""
        return EventIndex(
            point_km=self._venue_table.point_km,
            category=self._venue_table.category,
            venue_sort_rank=self._venue_table.ids.sort_rank,
            user_sort_rank=self._users.sort_rank,
            venue=self.by_user["venue"],
            time_s=self.by_user["time_s"],
            user_start=self.by_user.start,
            user_stop=self.by_user.stop,
            user_at_venue=self.by_venue["user"],
            position_at_venue=self.by_venue["position"],
            time_at_venue_s=self.by_venue["time_s"],
            venue_start=self.by_venue.start,
            venue_stop=self.by_venue.stop,
            user_by_time=self.by_time.get_group(0, "user"),
            venue_by_time=self.by_time.get_group(0, "venue"),
            sorted_time_s=self.by_time.get_group(0, "time_s"),
        )

    def get_statistics(self) -> CumulativeStatistics:
        """Return views of the statistics, which are valid until the next update."""
        return CumulativeStatistics(
            venue_totals=self.by_venue["totals"],
            max_popularity=self._max_popularity,
            max_node_popularity=self._max_node_popularity,
            category_totals=self._by_category["totals"],
            category_time_s=self._by_category["time_s"],
            category_start=self._by_category.start,
            category_stop=self._by_category.stop,
            trend_sums=self._trend.get_group(0, "sums"),
            venue_transitions=_view_transitions(self._venue_transitions),
            category_transitions=_view_transitions(self._category_transitions),
        )

    def get_histories(self, users: np.ndarray) -> InteractionTable:
        """Return a copy of the histories of `users`, which must be sorted and distinct."""
        start = self.by_user.start[users]
        stop = self.by_user.stop[users]
        rows = concatenate_ranges(start, stop)
        return InteractionTable(
            **{name: self.by_user[name][rows] for name in HISTORY_COLUMNS},
            user=np.repeat(users, stop - start),
            position=(rows - np.repeat(start, stop - start)).astype(np.int32),
            split=np.full(len(rows), Split.LATER, np.int8),
            is_target=np.ones(len(rows), bool),
        )

    def count_unchanged_rows(self, user: int, history: InteractionTable) -> int:
        """Return the length of the common prefix of `history` and the indexed history of `user`, ignoring `stay_s`."""
        count = min(len(history), self.by_user.count_rows(user))
        is_different = np.zeros(count, bool)
        for name in ("venue", "time_s", "offset_min"):
            is_different |= self.by_user.get_group(user, name)[:count] != getattr(history, name)[:count]
        count = int(is_different.argmax()) if is_different.any() else count
        # The visits of one second share a `week_s`, so they are rewritten together.
        return min(count, int(history.time_s.searchsorted(history.time_s[count]))) if count < len(history) else count

    def update_histories(self, updates: Mapping[int, HistoryUpdate]) -> list[int]:
        """Apply `updates`, which are keyed by user, and return the venues whose visits have changed."""
        venue_since_s: dict[int, int] = defaultdict(lambda: NEVER_S)
        added: dict[int, list[Entry]] = defaultdict(list)
        for user, (prefix_length, history) in updates.items():
            for _, venue, time_s in self._update_tail_counts(user, prefix_length, -1):
                venue_since_s[venue] = min(time_s, venue_since_s[venue])
            is_first = np.zeros(len(history), bool)
            is_first[np.unique(history.venue, return_index=True)[1]] = True
            self.by_user.replace_tail(user, 0, **_get_history_columns(history), is_first=is_first)
            for position, venue, time_s in self._update_tail_counts(user, prefix_length, 1):
                venue_since_s[venue] = min(time_s, venue_since_s[venue])
                added[venue].append((time_s, user, position))
            self._prefix_length[user] = prefix_length
        category_since_s: dict[int, int] = {}
        for venue, time_s in venue_since_s.items():
            self._rewrite_venue(venue, time_s, added[venue])
            if category := self._venue_table.category[venue]:
                category_since_s[category] = min(time_s, category_since_s.get(category, NEVER_S))
        if venue_since_s:
            self._rewrite_time_order(
                min(venue_since_s.values()), [entry for entries in added.values() for entry in entries]
            )
        for category, time_s in category_since_s.items():
            self._rewrite_category(category, time_s)
        self._prefix_length[list(updates)] = ALL_ROWS
        return list(venue_since_s)

    def update_node_popularity(self, venues: np.ndarray) -> None:
        """Raise the popularity bounds of the k-d tree's nodes that contain `venues`."""
        nodes = self._venue_table.kd_tree.get_ancestors(venues)
        np.maximum.at(self._max_node_popularity, nodes, self._max_popularity[venues, None])

    def find_threshold_times(self, venues: np.ndarray, visitor_count: int) -> np.ndarray:
        """Implement `VenueVisits.find_threshold_times` by binary search."""
        entry = self._find_lower_bounds(venues, self.by_venue["totals"][:, TOTALS.visitors], visitor_count)
        return np.where(entry < self.by_venue.stop[venues], self.by_venue["time_s"][entry], NEVER_S)

    def select_visits(self, venues: np.ndarray, before_s: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Implement `VenueVisits.select_visits`."""
        start = self.by_venue.start[venues]
        stop = self._find_lower_bounds(venues, self.by_venue["time_s"], before_s)
        rows = concatenate_ranges(start, stop)
        return (
            np.repeat(np.arange(len(venues)), stop - start),
            self.by_venue["user"][rows],
            self.by_venue["time_s"][rows],
        )

    def _find_lower_bounds(self, venues: np.ndarray, column: np.ndarray, value: np.ndarray | int) -> np.ndarray:
        """Return each venue's first entry at which the non-decreasing `column` reaches `value`."""
        low = self.by_venue.start[venues]
        high = self.by_venue.stop[venues]
        while (is_active := low < high).any():
            middle = (low + high) // 2
            is_below = is_active & (column[middle] < value)
            low = np.where(is_below, middle + 1, low)
            high = np.where(is_below, high, middle)
        return low

    def _update_tail_counts(self, user: int, start: int, sign: int) -> list[tuple[int, int, int]]:
        """Add (`sign` 1) or remove (-1) the user's rows from `start` in the transition and category counts.

        Returns:
            The position, venue and time of each of those rows.
        """
        venues = self.by_user.get_group(user, "venue")
        times_s = self.by_user.get_group(user, "time_s")
        update = RaggedArray.insert_sorted if sign > 0 else RaggedArray.remove_sorted
        for row in range(start, len(venues)):
            category = self._venue_table.category[venues[row]]
            self._category_visit_counts[category] += sign
            if row:
                update(self._venue_transitions, venues[row - 1], "key", pack_time_keys(venues[row], times_s[row]))
                if category:
                    update(
                        self._category_transitions,
                        self._venue_table.category[venues[row - 1]],
                        "key",
                        pack_time_keys(category, times_s[row]),
                    )
        return list(zip(range(start, len(venues)), venues[start:].tolist(), times_s[start:].tolist(), strict=True))

    def _rewrite_entries(
        self, entries: RaggedArray, key: int, since_s: int, added: list[Entry]
    ) -> tuple[int, np.ndarray]:
        """Drop the stale entries of `key` and merge in `added`. Return the first new row and the new events."""
        first = int(entries.get_group(key, "time_s").searchsorted(since_s))
        tail = {name: entries.get_group(key, name)[first:] for name in ("time_s", "user", "position")}
        is_current = tail["position"] < self._prefix_length[tail["user"]]
        time_s, user, position = (
            np.concatenate([column[is_current], new_values])
            for column, new_values in zip(
                tail.values(), np.array(sorted(added), np.int64).reshape(-1, 3).T, strict=True
            )
        )
        order = np.argsort(pack_keys(time_s, self._users.sort_rank[user], USER_RANK_BITS), kind="stable")
        entries.replace_tail(key, first, time_s=time_s[order], user=user[order], position=position[order])
        return first, (self.by_user.start[user] + position)[order]

    def _rewrite_venue(self, venue: int, since_s: int, added: list[Entry]) -> None:
        first, events = self._rewrite_entries(self.by_venue, venue, since_s, added)
        rows, _ = self._compute_tail_totals(self.by_venue, venue, first, events, stride=1)
        self.by_venue.get_group(venue, "totals")[first:] = rows
        self._max_popularity[venue] = compute_row_popularity(rows).max(initial=self._max_popularity[venue])

    def _rewrite_time_order(self, since_s: int, added: list[Entry]) -> None:
        first, events = self._rewrite_entries(self.by_time, 0, since_s, added)
        self.by_time.get_group(0, "venue")[first:] = self.by_user["venue"][events]
        self._trend.resize_group(0, self.by_time.count_rows(0) // TREND_STRIDE + 1)
        if len(sums := self._trend.get_group(0, "sums")[first // TREND_STRIDE :]) > 1:
            rows = slice(first // TREND_STRIDE * TREND_STRIDE, None)
            events = self._get_events_by_time(rows).astype(np.int32)
            accumulate_trend_sums(
                self.get_events(), self.by_time.get_group(0, "user")[rows], events, self.by_user["is_first"], sums
            )

    def _rewrite_category(self, category: int, since_s: int) -> None:
        """Recompute the totals from `since_s`. No index lists a category's visits, so the log's tail is scanned."""
        totals_time_s = self._by_category.get_group(category, "time_s")
        prefix_length = int(totals_time_s.searchsorted(since_s))
        visit_count = self._category_visit_counts[category] - CATEGORY_STRIDE * prefix_length
        if visit_count < CATEGORY_STRIDE:
            self._by_category.resize_group(category, prefix_length)
            return
        first = (
            self.by_time.get_group(0, "time_s").searchsorted(totals_time_s[prefix_length - 1]) if prefix_length else 0
        )
        rows = first + np.flatnonzero(
            self._venue_table.category[self.by_time.get_group(0, "venue")[first:]] == category
        )
        events = self._get_events_by_time(rows[-visit_count:])
        totals, time_s = self._compute_tail_totals(self._by_category, category, prefix_length, events, CATEGORY_STRIDE)
        self._by_category.replace_tail(category, prefix_length, totals=totals, time_s=time_s)

    def _compute_tail_totals(
        self, table: RaggedArray, key: int, prefix_length: int, events: np.ndarray, stride: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the totals over `events` that follow the first `prefix_length` rows of `key`, and their times."""
        last = table.start[key] + prefix_length - 1
        initial = (table["totals"][last], table["time_s"][last]) if prefix_length else None
        time_s, week_s, is_first = (self.by_user[name][events] for name in ("time_s", "week_s", "is_first"))
        rows, indices = compute_running_totals(
            np.zeros(len(events), np.int32), time_s, week_s, is_first, stride, initial
        )
        return rows[:-1], time_s[indices]

    def _get_events_by_time(self, rows: slice | np.ndarray) -> np.ndarray:
        return self.by_user.start[self.by_time.get_group(0, "user")[rows]] + self.by_time.get_group(0, "position")[rows]


def _get_history_columns(checkins: InteractionTable) -> dict[str, np.ndarray]:
    """Return the columns of `by_user`. As in `build_statistics`, visits of one second take the first one's `week_s`."""
    week_s = checkins.week_s.copy()
    tied = np.flatnonzero(checkins.sort_keys[1:] == checkins.sort_keys[:-1]) + 1
    week_s[tied] = week_s[checkins.sort_keys.searchsorted(checkins.sort_keys[tied])]
    return {name: getattr(checkins, name) for name in HISTORY_COLUMNS} | {"week_s": week_s}


def _copy_transitions(transitions: TransitionIndex, origin_count: int) -> RaggedArray:
    return RaggedArray(transitions.start, transitions.stop, origin_count, key=transitions.key)


def _view_transitions(transitions: RaggedArray) -> TransitionIndex:
    return TransitionIndex(transitions.start, transitions.stop, transitions["key"])
