"""Co-visitation scores. They are read from the inverted indexes for each query, so they follow appended visits."""

from collections import namedtuple

import numpy as np

from recbole_stgcan.data.units import DAY_S, HOUR_S
from recbole_stgcan.discovery.workspace import (
    MAX_ENTRIES_PER_SEED,
    NEIGHBOR,
    SECOND_ORDER_COLUMN,
    SEED_COUNT,
    SEED_ENTRY_BUDGET,
    SESSION,
    SESSION_RADIUS,
    SIMILARITY,
    VISITS_PER_CANDIDATE,
    VISITS_PER_NEIGHBOR,
    DiscoveryWorkspace,
    get_or_add_slot,
)
from recbole_stgcan.features.query import QueryContext
from recbole_stgcan.features.weighting import compute_decay
from recbole_stgcan.index.events import EventIndex, find_venue_entries, get_event
from recbole_stgcan.index.jit import inline_jit
from recbole_stgcan.index.prefetch import prefetch_row
from recbole_stgcan.index.primitives import find_lower_bound, insert_top_k
from recbole_stgcan.index.statistics import TOTALS

NeighborhoodFeatures = namedtuple("NeighborhoodFeatures", "co_visitor_count top_similarity last_similarity")
VisitorFeatures = namedtuple(
    "VisitorFeatures", "mean_overlap mean_cosine mean_recent_overlap mean_companion co_visitor_share typical_position"
)


@inline_jit
def accumulate_covisits(
    events: EventIndex, venue_totals: np.ndarray, query: QueryContext, workspace: DiscoveryWorkspace, visited_count: int
) -> NeighborhoodFeatures:
    """Fill `workspace.sums` with the item-item and user-kNN scores of the venues that co-visitors have visited."""
    seed_count = min(visited_count, SEED_COUNT)
    entry_count = min(SEED_ENTRY_BUDGET // seed_count, MAX_ENTRIES_PER_SEED)
    user_count = 0
    for seed in range(1, 1 + seed_count):
        user_count = _scan_seed(events, venue_totals, query, workspace, seed, entry_count, user_count)
    count = 0
    is_log_visible = events.sorted_time_s[-1] < query.events_as_of_s  # This saves a cache miss for each co-visitor.
    for user in workspace.co_visitors[:user_count]:
        start = events.user_start[user]
        stop = events.user_stop[user]
        if not is_log_visible:
            stop = find_lower_bound(events.time_s, start, stop, query.events_as_of_s)
        length = stop - start
        similarity = workspace.similarities[user]
        score = (similarity[SIMILARITY.overlap] + similarity[SIMILARITY.companion]) / np.sqrt(np.sqrt(8.0 + length))
        similarity[SIMILARITY.cosine] = similarity[SIMILARITY.overlap] / np.sqrt(8.0 + length)
        count = insert_top_k(workspace.neighbors, workspace.scores, count, user, score, events.user_sort_rank)
    for rank in range(count):
        _prefetch_latest_visits(events, workspace.neighbors[min(rank + 2, count - 1)])
        _scan_neighbor(events, query, workspace, rank, visited_count)
    for rank in range(count):
        _propagate_scores(workspace, rank)
    workspace.co_visitor_count[0] = user_count
    return NeighborhoodFeatures(
        float(user_count), workspace.scores[0] if count else 0.0, workspace.scores[count - 1] if count else 0.0
    )


@inline_jit
def prefetch_latest_entries(events: EventIndex, venue_totals: np.ndarray, venues: np.ndarray) -> None:
    """Start loading the ends of the entries of all `venues`, so that their cache misses overlap."""
    for venue in venues:
        entry = events.venue_stop[venue] - 1
        prefetch_row(events.time_at_venue_s, entry)
        prefetch_row(events.user_at_venue, entry)
        prefetch_row(events.position_at_venue, entry)
        prefetch_row(venue_totals, entry)


@inline_jit
def compute_visitor_features(events: EventIndex, similarities: np.ndarray, venue: int, as_of_s: int) -> VisitorFeatures:
    """Average the `similarities` of the latest visitors of `venue`, who need not be among the top neighbors."""
    start, stop = find_venue_entries(events, venue, as_of_s)
    overlap = cosine = recent_overlap = companion = co_visitors = root_position = count = 0.0
    for entry in range(max(start, stop - VISITS_PER_CANDIDATE), stop):
        user = events.user_at_venue[entry]
        if entry > start and user == events.user_at_venue[entry - 1]:
            continue
        overlap += similarities[user, SIMILARITY.overlap]
        cosine += similarities[user, SIMILARITY.cosine]
        recent_overlap += similarities[user, SIMILARITY.recent_overlap]
        companion += similarities[user, SIMILARITY.companion]
        co_visitors += similarities[user, SIMILARITY.overlap] > 0
        root_position += np.sqrt(np.float32(events.position_at_venue[entry]))
        count += 1
    scale = 1 / (count + 1)
    return VisitorFeatures(
        2 * scale * overlap,
        10 * scale * cosine,
        4 * scale * recent_overlap,
        4 * scale * companion,
        scale * co_visitors,
        0.1 * scale * (root_position + 4),
    )


@inline_jit
def _scan_seed(
    events: EventIndex,
    venue_totals: np.ndarray,
    query: QueryContext,
    workspace: DiscoveryWorkspace,
    seed: int,
    entry_count: int,
    user_count: int,
) -> int:
    """Read the latest `entry_count` visits to the venue in slot `seed`, and return the new number of co-visitors."""
    as_of_s = query.events_as_of_s
    start, stop = find_venue_entries(events, workspace.slot_venue[seed], as_of_s)
    if stop == start:
        return user_count
    weight = 1 / np.sqrt(2.0 + venue_totals[stop - 1, TOTALS.visitors])  # A rare venue says more about a user.
    last_age_s = workspace.own_visits[seed, 1]
    first_age_s = workspace.own_visits[seed, 2]
    recency = compute_decay(last_age_s - workspace.own_visits[1, 1], 14.0 * DAY_S)
    start = max(start, stop - entry_count)
    for entry in range(stop - 1, start - 1, -1):
        event = get_event(events, entry)
        for other in range(event - SESSION_RADIUS, event + SESSION_RADIUS + 1, 2 * SESSION_RADIUS):
            prefetch_row(events.time_s, other)
            prefetch_row(events.venue, other)
        prefetch_row(events.user_stop, events.user_at_venue[entry])
        prefetch_row(workspace.similarities, events.user_at_venue[entry])
    for entry in range(stop - 1, start - 1, -1):
        user = events.user_at_venue[entry]
        if user == query.user:
            continue
        time_s = events.time_at_venue_s[entry]
        similarity = workspace.similarities[user]
        gap_s = min(abs(as_of_s - time_s - last_age_s), abs(as_of_s - time_s - first_age_s))
        similarity[SIMILARITY.companion] += 2 * weight * compute_decay(gap_s, 2.0 * HOUR_S)
        if similarity[SIMILARITY.last_seed] == seed:
            continue
        if similarity[SIMILARITY.last_seed] == 0:
            workspace.co_visitors[user_count] = user
            user_count += 1
        similarity[SIMILARITY.last_seed] = seed
        similarity[SIMILARITY.overlap] += weight
        similarity[SIMILARITY.recent_overlap] += weight * recency
        event = get_event(events, entry)
        first_event = max(event - SESSION_RADIUS, events.user_start[user])
        for other in range(first_event, min(event + SESSION_RADIUS + 1, events.user_stop[user])):
            if events.time_s[other] < as_of_s:
                sums = workspace.sums[get_or_add_slot(workspace, events.venue[other])]
                closeness = weight * compute_decay(float(abs(events.time_s[other] - time_s)), 12.0 * HOUR_S)
                sums[SESSION.session] += closeness
                sums[SESSION.session_recent] += closeness * recency
                sums[SESSION.adjacent] += weight
    return user_count


@inline_jit
def _prefetch_latest_visits(events: EventIndex, user: int) -> None:
    stop = events.user_stop[user]
    for event in range(stop - 1, max(events.user_start[user], stop - VISITS_PER_NEIGHBOR) - 8, -8):  # 8 times per line
        prefetch_row(events.time_s, event)
        prefetch_row(events.venue, event)


@inline_jit
def _scan_neighbor(
    events: EventIndex, query: QueryContext, workspace: DiscoveryWorkspace, rank: int, visited_count: int
) -> None:
    """Add the latest visits of the neighbor at `rank` to the sums, once for each venue."""
    user = workspace.neighbors[rank]
    stop = find_lower_bound(events.time_s, events.user_start[user], events.user_stop[user], query.events_as_of_s)
    start = max(events.user_start[user], stop - VISITS_PER_NEIGHBOR)
    similarity = workspace.similarities[user]
    norm = 1 / np.sqrt(4.0 + stop - start)
    cosine = 100 * (similarity[SIMILARITY.overlap] * norm) ** 2 / np.sqrt(visited_count)
    companion = similarity[SIMILARITY.companion] ** 2
    slots = workspace.neighbor_slots[rank]
    count = 0
    for event in range(stop - 1, start - 1, -1):
        slot = get_or_add_slot(workspace, events.venue[event])
        sums = workspace.sums[slot]
        if workspace.slot_neighbor[slot] == rank + 1:
            sums[NEIGHBOR.repeat] += cosine
            continue
        workspace.slot_neighbor[slot] = rank + 1
        count += 1
        slots[count] = slot
        recency = compute_decay(float(query.events_as_of_s - events.time_s[event]), 21.0 * DAY_S)
        sums[NEIGHBOR.neighbor_count] += 1
        sums[NEIGHBOR.overlap] += similarity[SIMILARITY.overlap] * norm
        sums[NEIGHBOR.cosine] += cosine
        sums[NEIGHBOR.cosine_recent] += cosine * recency
        sums[NEIGHBOR.recent_overlap] += 5 * similarity[SIMILARITY.recent_overlap] * norm * recency
        sums[NEIGHBOR.companion] += companion
        sums[NEIGHBOR.companion_recent] += companion * recency
    slots[0] = count


@inline_jit
def _propagate_scores(workspace: DiscoveryWorkspace, rank: int) -> None:
    """Add the mean score of a neighbor's venues to each of them. This is the second term of the series of EASE."""
    slots = workspace.neighbor_slots[rank, 1 : 1 + workspace.neighbor_slots[rank, 0]]
    total = 0.0
    for slot in slots:
        total += workspace.sums[slot, NEIGHBOR.overlap]
    for slot in slots:
        workspace.sums[slot, SECOND_ORDER_COLUMN] += total / (4.0 + len(slots))
