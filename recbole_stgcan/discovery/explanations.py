"""Explanations of discovery in sentences that a product can display. Each sentence is a count from the log."""

from collections.abc import Iterator

import numpy as np

from recbole_stgcan.countnet.explanations import MIN_OTHER_USERS
from recbole_stgcan.data.arrays import concatenate_ranges, pack_keys
from recbole_stgcan.data.sequences import SequenceBatch
from recbole_stgcan.data.units import DAY_S
from recbole_stgcan.index.events import EventIndex

RECENT_DAYS = 30


class DiscoveryExplainer:
    """Explains unvisited venues for one query. Other users appear only as counts of at least `MIN_OTHER_USERS`.

    Args:
        sequences: A batch with a single query.
        events: The index of all users' visits.
        as_of_s: The time strictly before which visits are counted.
    """

    def __init__(self, sequences: SequenceBatch, events: EventIndex, as_of_s: int) -> None:
        self._venue_table = sequences.snapshot.venue_table
        self._events = events
        self._as_of_s = as_of_s
        history_slice = sequences.checkins.get_history_slice(sequences.query_rows[0, 0])
        self._visited = np.unique(sequences.checkins.venue[history_slice])
        # A sentence never says where the visitors of a private venue go.
        public = self._visited[
            sequences.eligibility.is_globally_eligible(self._visited, sequences.catalog_as_of_s[0, 0])
        ]
        self._public_venues = public = public[np.argsort(events.venue_sort_rank[public])]
        entries = concatenate_ranges(events.venue_start[public], events.venue_stop[public])
        venue_index = np.repeat(np.arange(len(public)), events.venue_stop[public] - events.venue_start[public])
        pairs = pack_keys(venue_index, events.user_at_venue[entries])[events.time_at_venue_s[entries] < as_of_s]
        self._pair_venue_index, self._pair_user = np.divmod(np.unique(pairs), 1 << 32)

    def explain_venue(self, venue: int) -> list[str]:
        """Return sentences about the visitors of `venue`, its category and its distance."""
        return [*self._describe_visitors(venue), *self._describe_category(venue), self._describe_distance(venue)]

    def _describe_visitors(self, venue: int) -> Iterator[str]:
        entries = slice(self._events.venue_start[venue], self._events.venue_stop[venue])
        time_s = self._events.time_at_venue_s[entries]
        visitors, first_entries = np.unique(self._events.user_at_venue[entries][time_s < self._as_of_s], True)
        common_counts = np.bincount(self._pair_venue_index, np.isin(self._pair_user, visitors))
        if (common_counts >= MIN_OTHER_USERS).any():
            cosines = common_counts / np.sqrt(np.bincount(self._pair_venue_index).clip(min=1))
            index = np.argmax(cosines * (common_counts >= MIN_OTHER_USERS))
            related = self._public_venues[index]
            name = self._venue_table.name[related] or f"venue {self._venue_table.ids.id_by_index[related]}"
            yield f"{common_counts[index]:,.0f} people who have been to {name}, like you, have been there"
        if (count := np.sum(time_s[first_entries] >= self._as_of_s - RECENT_DAYS * DAY_S)) >= MIN_OTHER_USERS:
            yield f"{count:,} people went there for the first time in the last {RECENT_DAYS} days"
        if len(visitors) >= MIN_OTHER_USERS:
            yield f"{len(visitors):,} other people have been there"

    def _describe_category(self, venue: int) -> Iterator[str]:
        count = np.sum(self._venue_table.category[self._visited] == self._venue_table.category[venue])
        if count and self._venue_table.has_category(venue):
            yield f"you have been to {count:,} {'place' if count == 1 else 'places'} of this kind"

    def _describe_distance(self, venue: int) -> str:
        distance_km = self._venue_table.compute_distance_km(self._visited, np.array(venue)).min()
        distance = f"{round(1000 * distance_km, -1):.0f} m" if distance_km < 0.995 else f"{distance_km:,.1f} km"
        return f"{distance} from a place where you have been"
