"""The inverted indexes of the visits, in the form that kernels read."""

from typing import NamedTuple

import numpy as np

from recbole_stgcan.data.interactions import Split
from recbole_stgcan.data.snapshot import Snapshot
from recbole_stgcan.index.jit import inline_jit
from recbole_stgcan.index.primitives import find_lower_bound


class EventIndex(NamedTuple):
    """Venue attributes, and the visits sorted by user, by venue and by time.

    An *event* is an index into the arrays sorted by user, and an *entry* is an index into those sorted by venue.
    The rows of a user or venue are [start, stop). An appendable index has free capacity between these ranges.
    """

    point_km: np.ndarray  # [venues, 3]
    category: np.ndarray  # [venues]
    venue_sort_rank: np.ndarray  # [venues] `IdMap.sort_rank`
    user_sort_rank: np.ndarray  # [users]
    # Sorted by user and time.
    venue: np.ndarray
    time_s: np.ndarray
    user_start: np.ndarray
    user_stop: np.ndarray
    # Sorted by venue and time.
    user_at_venue: np.ndarray
    position_at_venue: np.ndarray  # the visit's position among its user's events
    time_at_venue_s: np.ndarray
    venue_start: np.ndarray
    venue_stop: np.ndarray
    # Sorted by time.
    user_by_time: np.ndarray
    venue_by_time: np.ndarray
    sorted_time_s: np.ndarray


def build_event_index(snapshot: Snapshot, split: Split) -> EventIndex:
    """Index the events of `snapshot` that are visible to the queries of `split`, with no free capacity."""
    graph = snapshot.get_graph(split)
    user_bounds = np.searchsorted(graph.user, np.arange(len(snapshot.log.users) + 1))
    venue_bounds = np.r_[0, np.cumsum(np.bincount(graph.venue, minlength=len(snapshot.venue_table)))]
    user_at_venue = graph.user[graph.events_by_venue]
    return EventIndex(
        point_km=snapshot.venue_table.point_km,
        category=snapshot.venue_table.category,
        venue_sort_rank=snapshot.venue_table.ids.sort_rank,
        user_sort_rank=snapshot.log.users.sort_rank,
        venue=graph.venue,
        time_s=graph.time_s,
        user_start=user_bounds[:-1],
        user_stop=user_bounds[1:],
        user_at_venue=user_at_venue,
        position_at_venue=graph.events_by_venue - user_bounds.astype(np.int32)[user_at_venue],
        time_at_venue_s=graph.time_s[graph.events_by_venue],
        venue_start=venue_bounds[:-1],
        venue_stop=venue_bounds[1:],
        user_by_time=graph.user[graph.events_by_time],
        venue_by_time=graph.venue[graph.events_by_time],
        sorted_time_s=graph.time_s[graph.events_by_time],
    )


@inline_jit
def find_venue_entries(events: EventIndex, venue: int, before_s: int) -> tuple[int, int]:
    """Return the range [start, stop) of the entries of `venue` that are strictly earlier than `before_s`."""
    start = events.venue_start[venue]
    return start, find_lower_bound(events.time_at_venue_s, start, events.venue_stop[venue], before_s)


@inline_jit
def get_event(events: EventIndex, entry: int) -> int:
    """Convert an entry (sorted by venue) to an event (sorted by user)."""
    return events.user_start[events.user_at_venue[entry]] + events.position_at_venue[entry]
