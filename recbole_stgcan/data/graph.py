"""The temporal knowledge graph, with point-in-time lookups."""

from functools import cached_property

import numpy as np

from recbole_stgcan.data.arrays import TIME_KEY_BITS, pack_time_keys
from recbole_stgcan.data.interactions import EventTable

NO_EVENT = 0


class TemporalGraph:
    """Events (user, venue, time), indexed by venue and by user. A lookup reads only events strictly before a time.

    Event 0 is the sentinel `NO_EVENT`. It has user 0 and venue 0, so a result can index the columns without a mask.

    Args:
        events: All events, sorted by user and then by time.
        latest_split: The last split to include.
    """

    def __init__(self, events: EventTable, latest_split: int) -> None:
        is_visible = events.split <= latest_split
        self.user, self.venue, self.time_s = (
            np.insert(column[is_visible], NO_EVENT, 0) for column in (events.user, events.venue, events.time_s)
        )
        self._visitor_tables: dict[int, np.ndarray] = {}

    def find_latest_visitors(self, user: np.ndarray, venue: np.ndarray, before_s: np.ndarray, count: int) -> np.ndarray:
        """Find the most recent distinct visitors of venues.

        Args:
            user: The user to exclude from each lookup [...].
            venue: The venue of each lookup [...].
            before_s: The exclusive upper bound on the event time [...].
            count: The number of visitors.

        Returns:
            Each visitor's latest event at `venue` [..., count], newest first and padded with `NO_EVENT`.
        """
        if count not in self._visitor_tables:
            # The table has one extra column, because `user` may be one of the visitors.
            self._visitor_tables[count] = self._build_visitor_table(count + 1)
        latest = _find_last_before(self._venue_time_keys, venue, before_s)
        # `take` is several times as fast as indexing, for rows and for int32 indices.
        is_found = self._venue_time_keys.take(latest) >> TIME_KEY_BITS == venue
        events = self._visitor_tables[count].take(latest * is_found, 0)
        is_shifted = self.user.take(events[..., :-1]) == user[..., None]
        for rank in range(1, count):  # `np.logical_or.accumulate` is slow along a short axis.
            is_shifted[..., rank] |= is_shifted[..., rank - 1]
        return np.where(is_shifted, events[..., 1:], events[..., :-1])

    def find_latest_event(self, user: np.ndarray, before_s: np.ndarray) -> np.ndarray:
        """Return each user's latest event strictly before `before_s`, or `NO_EVENT`."""
        latest = _find_last_before(self.user_time_keys, user, before_s)
        return latest * (self.user[latest] == user)

    def find_next_event(self, event: np.ndarray, before_s: np.ndarray) -> np.ndarray:
        """Return the same user's event after each `event` if it is strictly before `before_s`, or else `NO_EVENT`."""
        successor = np.where(event < len(self.user) - 1, event + 1, NO_EVENT)
        is_same_user = self.user.take(successor) == self.user.take(event)
        return successor * (is_same_user & (self.time_s.take(successor) < before_s))

    @cached_property
    def events_by_venue(self) -> np.ndarray:
        """The event indices, including `NO_EVENT`, sorted by venue and then by time."""
        return np.argsort(pack_time_keys(self.venue, self.time_s), kind="stable").astype(np.int32)

    @cached_property
    def events_by_time(self) -> np.ndarray:
        """The event indices, excluding `NO_EVENT`, sorted by time."""
        return np.argsort(self.time_s[1:], kind="stable").astype(np.int32) + 1

    @cached_property
    def user_time_keys(self) -> np.ndarray:
        """The packed (user, time) key of each event, which is in ascending order."""
        return pack_time_keys(self.user, self.time_s)

    @cached_property
    def _venue_time_keys(self) -> np.ndarray:
        """The packed (venue, time) keys in ascending order."""
        return pack_time_keys(self.venue, self.time_s)[self.events_by_venue]

    def _build_visitor_table(self, count: int) -> np.ndarray:
        """For each entry of `events_by_venue`, list the latest events of the venue's last `count` distinct users.

        This is a move-to-front list, vectorized one column at a time. A visit shifts column k − 1 into column k, unless
        the visitor was already in an earlier column. In that case column k keeps its value, which is a forward fill.
        """
        user = self.user[self.events_by_venue]
        venue = self.venue[self.events_by_venue]
        table = np.empty((len(user), count), dtype=np.int32)
        column = np.arange(len(user), dtype=np.int32)
        is_listed = np.zeros(len(user), dtype=bool)
        for rank in range(count):
            table[:, rank] = self.events_by_venue[column] * (venue[column] == venue)
            previous = np.insert(column[:-1], 0, NO_EVENT)
            is_listed |= (user[previous] == user) & (venue[previous] == venue)
            column = np.maximum.accumulate(previous * ~is_listed)
        return table


def _find_last_before(sorted_keys: np.ndarray, group: np.ndarray, before_s: np.ndarray) -> np.ndarray:
    """Return the index of the last key below (`group`, `before_s`). That key may belong to an earlier group."""
    search_keys = pack_time_keys(group, before_s)
    order = np.argsort(search_keys, axis=None)  # Searching in sorted order has better cache locality.
    indices = np.empty(search_keys.size, dtype=np.int64)
    # side="left" excludes events in the same second as the query, which could leak the target.
    indices[order] = np.searchsorted(sorted_keys, search_keys.ravel()[order], side="left")
    return np.maximum(indices.reshape(search_keys.shape) - 1, NO_EVENT)
