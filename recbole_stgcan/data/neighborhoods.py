"""STGCAN's receptive fields: trees of temporal graph events, rooted at the steps of a batch."""

from collections.abc import Callable, Iterator

import numpy as np

from recbole_stgcan.data.graph import TemporalGraph


def find_location_neighbors(
    graph: TemporalGraph, user: np.ndarray, venue: np.ndarray, before_s: np.ndarray, count: int, mode: str
) -> np.ndarray:
    """Find where the latest other visitors of venues went.

    Args:
        graph: The temporal graph.
        user: The user to exclude from each lookup [...].
        venue: The venue of each lookup [...].
        before_s: The exclusive upper bound on the event time [...].
        count: The number of visitors K.
        mode: "next" for each visitor's event directly after `venue`, or "latest" for their latest event.

    Returns:
        Event indices [..., K], with `NO_EVENT` for a missing neighbor.
    """
    visitor_events = graph.find_latest_visitors(user, venue, before_s, count)
    if mode == "next":
        return graph.find_next_event(visitor_events, before_s[..., None])
    return graph.find_latest_event(graph.user[visitor_events], before_s[..., None])


def expand_receptive_field(
    graph: TemporalGraph,
    find_neighbors: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray],
    roots: tuple[np.ndarray, np.ndarray, np.ndarray],
    depth: int,
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Expand visits into trees of neighbors.

    Args:
        graph: The temporal graph.
        find_neighbors: Maps users, venues and timestamps [...] to neighbor events [..., K].
        roots: The users, the venues and the timestamps [...] at the roots of the trees.
        depth: The number of hops.

    Yields:
        For each hop, the users and the venues of its events [..., K, ..., K], and the seconds by which each event
        precedes its parent. All three are 0 for a missing neighbor.
    """
    user, venue, time_s = roots
    for _ in range(depth):
        events = find_neighbors(user, venue, time_s).astype(np.intp)
        parent_s = time_s[..., None]
        user, venue, time_s = (column.take(events) for column in (graph.user, graph.venue, graph.time_s))
        yield user, venue, (parent_s - time_s) * (events > 0)
