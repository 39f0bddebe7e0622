"""The temporal graph's lookups against a brute-force search."""

from collections import namedtuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recbole_stgcan.data.graph import NO_EVENT, TemporalGraph
from recbole_stgcan.data.interactions import EventTable
from recbole_stgcan.data.neighborhoods import find_location_neighbors

pytestmark = pytest.mark.slow

Event = namedtuple("Event", "user time_s venue split")

# The ranges are small, so that equal timestamps and repeat visits are frequent.
SPLITS = st.integers(0, 2)
EVENT_LOGS = st.lists(st.builds(Event, st.integers(1, 6), st.integers(-5, 12), st.integers(1, 3), SPLITS), max_size=60)
QUERIES = np.array([(user, venue, time_s) for user in (0, 1, 4) for venue in range(5) for time_s in range(-6, 14, 2)])


def build_graph(log, latest_split):
    user, time_s, venue, split = np.array(sorted(log), dtype=np.int64).reshape(-1, 4).T
    return TemporalGraph(EventTable(user, venue, time_s, split), latest_split)


def index_visible_events(log, latest_split):
    """Return the events of the graph by their index, which starts at 1."""
    return dict(enumerate(sorted(event for event in log if event.split <= latest_split), 1))


def search_latest_visitors(events, user, venue, before_s, count):
    matches = [
        (event.time_s, index)
        for index, event in events.items()
        if event.venue == venue and event.time_s < before_s and event.user != user
    ]
    latest_by_user = {}
    for _, index in sorted(matches, reverse=True):
        latest_by_user.setdefault(events[index].user, index)
    return [*latest_by_user.values(), *[NO_EVENT] * count][:count]


def search_location_neighbor(events, visit_index, before_s, mode):
    if visit_index == NO_EVENT:
        return NO_EVENT
    history = [
        index for index, event in events.items() if event.user == events[visit_index].user and event.time_s < before_s
    ]
    if mode == "latest":
        return max(history)
    return min((index for index in history if index > visit_index), default=NO_EVENT)


@given(EVENT_LOGS, SPLITS, st.integers(1, 5))
def test_latest_visitors_match_brute_force_search(log, latest_split, count):
    events = index_visible_events(log, latest_split)
    expected = [search_latest_visitors(events, *query, count) for query in QUERIES.tolist()]
    actual = build_graph(log, latest_split).find_latest_visitors(*QUERIES.T, count)
    assert actual.tolist() == expected


@given(EVENT_LOGS, SPLITS, st.sampled_from(["latest", "next"]))
def test_location_neighbors_match_brute_force_search(log, latest_split, mode):
    events = index_visible_events(log, latest_split)
    expected = [
        [
            search_location_neighbor(events, visit_index, before_s, mode)
            for visit_index in search_latest_visitors(events, user, venue, before_s, 3)
        ]
        for user, venue, before_s in QUERIES.tolist()
    ]
    actual = find_location_neighbors(build_graph(log, latest_split), *QUERIES.T, 3, mode)
    assert actual.tolist() == expected
