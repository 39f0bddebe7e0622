"""Cumulative statistics of the log, so that an aggregate over all earlier visits costs one lookup."""

from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from recbole_stgcan.data.arrays import TIME_KEY_BITS, TIME_KEY_OFFSET_S, pack_time_keys
from recbole_stgcan.data.graph import TemporalGraph
from recbole_stgcan.data.interactions import InteractionTable
from recbole_stgcan.data.kd_tree import reduce_by_node
from recbole_stgcan.data.units import DAY_S, HOUR_S, WEEKEND_START_S, compute_week_seconds
from recbole_stgcan.data.venues import VenueTable
from recbole_stgcan.index.events import EventIndex, get_event
from recbole_stgcan.index.jit import cached_jit, inline_jit
from recbole_stgcan.index.primitives import assign_column_indices, compute_chord_km, find_lower_bound
from recbole_stgcan.index.references import make_reference

TIME_BIN_COUNT = 12
TIME_BIN_S = DAY_S // TIME_BIN_COUNT
WEEK_S = 7.0 * DAY_S
POPULARITY_DECAY_S = 45.0 * DAY_S
CATEGORY_STRIDE = 8  # a category's totals are stored once per this many visits
TREND_STRIDE = 32  # the trend sums are stored once per this many visits
TREND_WINDOW_STRIDES = 128
TREND_SCALE = 256  # the trend sums are fixed-point numbers, so that their differences are exact
MIN_POPULARITY = 0.5

# A row of totals has these columns and then a histogram of the time of day: one cache line in all.
Totals = namedtuple("Totals", "visitors visits_this_week new_visitors_this_season weekend_visits")
TOTALS = assign_column_indices(Totals)
FIRST_BIN_COLUMN = len(TOTALS)
GlobalTrendFeatures = namedtuple(
    "GlobalTrendFeatures", "share_new_to_user share_new_to_all share_staying typical_gap_hours typical_km"
)


class TransitionIndex(NamedTuple):
    """The direct transitions between venues, or between categories, grouped by origin."""

    start: np.ndarray  # [origins]
    stop: np.ndarray  # [origins]
    key: np.ndarray  # `pack_time_keys` of the destination and the arrival time, sorted for each origin


class CumulativeStatistics(NamedTuple):
    """Prefix aggregates of the visits by venue, by category and by time."""

    venue_totals: np.ndarray  # one row of totals per entry of the `EventIndex`
    max_popularity: np.ndarray  # [venues] an upper bound over all times
    max_node_popularity: np.ndarray  # [nodes] its maximum over each subtree of the k-d tree
    category_totals: np.ndarray  # rows of totals, sorted by category and time
    category_time_s: np.ndarray  # the time of each of those rows
    category_start: np.ndarray
    category_stop: np.ndarray
    trend_sums: np.ndarray  # [strides, GlobalTrendFeatures] prefix sums over all visits, in time order
    venue_transitions: TransitionIndex
    category_transitions: TransitionIndex


def build_statistics(
    events: EventIndex, graph: TemporalGraph, checkins: InteractionTable, venue_table: VenueTable
) -> CumulativeStatistics:
    """Compute the cumulative statistics, with no free capacity.

    Args:
        events: The index of `graph`.
        graph: The visible events.
        checkins: The source of the events' UTC offsets.
        venue_table: The venues and their categories.
    """
    by_time = graph.events_by_time
    offset_min = checkins.offset_min[
        np.minimum(np.searchsorted(checkins.sort_keys, graph.user_time_keys), len(checkins) - 1)
    ]
    week_s = compute_week_seconds(graph.time_s, offset_min)
    category = events.category[graph.venue]
    category_count = len(venue_table.categories)
    is_first = mark_first_visits(graph)

    def compute_totals(order: np.ndarray, key: np.ndarray, stride: int) -> tuple[np.ndarray, np.ndarray]:
        # NumPy gathers the columns faster than the kernel would.
        rows, indices = compute_running_totals(key[order], graph.time_s[order], week_s[order], is_first[order], stride)
        return rows, order[indices]

    arrivals = by_time[np.r_[False, np.diff(graph.user) == 0][by_time]]
    trend_sums = np.zeros((len(by_time) // TREND_STRIDE + 1, len(GlobalTrendFeatures._fields)), np.int64)
    with ThreadPoolExecutor(1) as pool:
        venue_transitions = pool.submit(_index_transitions, graph.venue, arrivals, graph.time_s, len(venue_table))
        category_transitions = pool.submit(
            _index_transitions, category, arrivals[category[arrivals] > 0], graph.time_s, category_count
        )
        trend_task = pool.submit(accumulate_trend_sums, events, events.user_by_time, by_time, is_first, trend_sums)
        venue_totals = compute_totals(graph.events_by_venue, graph.venue, 1)[0]
        max_popularity = np.full(len(venue_table), MIN_POPULARITY, np.float32)
        np.maximum.at(max_popularity, graph.venue[graph.events_by_venue], compute_row_popularity(venue_totals[:-1]))
        sort_keys = category[by_time].astype(np.min_scalar_type(category_count))  # Small integers are radix-sorted.
        by_category = by_time[np.argsort(sort_keys, kind="stable")][np.count_nonzero(sort_keys == 0) :]
        category_totals, row_events = compute_totals(by_category, category, CATEGORY_STRIDE)
        bounds = np.searchsorted(category[row_events], np.arange(category_count + 1))
        trend_task.result()
    return CumulativeStatistics(
        venue_totals=venue_totals,
        max_popularity=max_popularity,
        max_node_popularity=reduce_by_node(max_popularity[venue_table.kd_tree.members], np.maximum),
        category_totals=category_totals,
        category_time_s=graph.time_s[row_events],
        category_start=bounds[:-1],
        category_stop=bounds[1:],
        trend_sums=trend_sums,
        venue_transitions=venue_transitions.result(),
        category_transitions=category_transitions.result(),
    )


def mark_first_visits(graph: TemporalGraph) -> np.ndarray:
    """Return whether each event of `graph` is its user's first visit to its venue."""
    is_first = np.zeros(len(graph.user), bool)
    _mark_first_visits(
        graph.events_by_venue, graph.user, graph.venue, np.full(graph.user[-1] + 1, -1, np.int32), is_first
    )
    return is_first


def compute_running_totals(
    key: np.ndarray,
    time_s: np.ndarray,
    week_s: np.ndarray,
    is_first: np.ndarray,
    stride: int,
    initial: tuple[np.ndarray, int] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Accumulate the totals of each key over visits that are sorted by key and time.

    Args:
        key: [N] the venue or category of each visit.
        time_s: [N] its time.
        week_s: [N] its local second of the week.
        is_first: [N] whether it is the user's first visit to the venue.
        stride: The number of a key's visits per stored row.
        initial: The first key's row of totals before these visits, and the time of that row.

    Returns:
        The rows of totals followed by one scratch row, and the index of the last visit that each row includes.
    """
    row_count = (np.bincount(key) // stride).sum()
    rows = np.zeros((row_count + 1, FIRST_BIN_COLUMN + TIME_BIN_COUNT), np.float32)
    indices = np.zeros(row_count, np.int32)
    rows[-1], previous_s = initial or (0, time_s[0] if len(time_s) else 0)
    _accumulate_totals(key, time_s, week_s, is_first, stride, int(previous_s), rows, indices)
    return rows, indices


def compute_row_popularity(rows: np.ndarray) -> np.ndarray:
    """Apply `compute_popularity` to each row of totals."""
    return compute_popularity.py_func(rows[:, TOTALS.visitors], rows[:, TOTALS.new_visitors_this_season])


@inline_jit
def compute_popularity(visitors: float, new_visitors_this_season: float) -> float:
    """Return a score roughly proportional to the probability of being a user's next novel venue, at equal distance."""
    return MIN_POPULARITY + 0.3 * visitors + new_visitors_this_season


@inline_jit
def interpolate_time_bins(totals: np.ndarray, week_s: int) -> float:
    """Return the number of visits in a row of totals within about two hours around the time of day of `week_s`."""
    time_bin, fraction = _get_time_bin(week_s)
    next_bin = (time_bin + 1) % TIME_BIN_COUNT
    return (1 - fraction) * totals[FIRST_BIN_COLUMN + time_bin] + fraction * totals[FIRST_BIN_COLUMN + next_bin]


@inline_jit
def count_transitions(transitions: TransitionIndex, origin: int, destination: int, before_s: int) -> float:
    """Return the number of transitions from `origin` that reach `destination` strictly before `before_s`."""
    stop = transitions.stop[origin]
    min_key = destination << TIME_KEY_BITS
    start = find_lower_bound(transitions.key, transitions.start[origin], stop, min_key)
    if start == stop or transitions.key[start] >> TIME_KEY_BITS != destination:
        return 0.0
    return float(find_lower_bound(transitions.key, start, stop, min_key + before_s + TIME_KEY_OFFSET_S) - start)


@inline_jit
def compute_global_trend(trend_sums: np.ndarray, visit_count: int) -> GlobalTrendFeatures:
    """Average over the last `TREND_WINDOW_STRIDES` complete strides among the log's first `visit_count` visits."""
    stop = visit_count // TREND_STRIDE
    start = max(stop - TREND_WINDOW_STRIDES, 0)
    divisor = TREND_SCALE * TREND_STRIDE * max(stop - start, 1)
    return GlobalTrendFeatures(
        (trend_sums[stop, 0] - trend_sums[start, 0]) / divisor,
        (trend_sums[stop, 1] - trend_sums[start, 1]) / divisor,
        (trend_sums[stop, 2] - trend_sums[start, 2]) / divisor,
        np.expm1((trend_sums[stop, 3] - trend_sums[start, 3]) / divisor),
        np.expm1((trend_sums[stop, 4] - trend_sums[start, 4]) / divisor),
    )


@cached_jit
def accumulate_trend_sums(
    events: EventIndex, users: np.ndarray, by_time: np.ndarray, is_first: np.ndarray, trend_sums: np.ndarray
) -> None:
    """Fill each row of `trend_sums` after the first from its predecessor and the next stride of visits.

    Args:
        events: The event index.
        users: [N] the user of each visit, in time order.
        by_time: [N] the event of each visit.
        is_first: [events] whether each event is its user's first visit to its venue.
        trend_sums: [N // TREND_STRIDE + 1, GlobalTrendFeatures] modified in place.
    """
    events = make_reference(events)
    for stride in range(len(trend_sums) - 1):
        for column in range(trend_sums.shape[1]):
            trend_sums[stride + 1, column] = trend_sums[stride, column]
        for index in range(stride * TREND_STRIDE, (stride + 1) * TREND_STRIDE):
            event = by_time[index]
            venue = events.venue[event]
            previous = event - (event > events.user_start[users[index]])
            trend = GlobalTrendFeatures(
                share_new_to_user=1.0 * is_first[event],
                share_new_to_all=1.0 * (get_event(events, events.venue_start[venue]) == event),
                share_staying=1.0 * (previous < event and events.venue[previous] == venue),
                typical_gap_hours=np.log1p((events.time_s[event] - events.time_s[previous]) / HOUR_S),
                typical_km=np.log1p(compute_chord_km(events.point_km, events.venue[previous], venue)),
            )
            for column in range(len(trend)):
                trend_sums[stride + 1, column] += int(TREND_SCALE * trend[column])


@inline_jit
def _get_time_bin(week_s: int) -> tuple[int, float]:
    """Return the bin of the time of day, and the fraction of the weight that goes to the next bin."""
    return week_s % DAY_S // TIME_BIN_S, week_s % TIME_BIN_S / TIME_BIN_S


@cached_jit
def _mark_first_visits(
    by_venue: np.ndarray, user: np.ndarray, venue: np.ndarray, last_venue: np.ndarray, is_first: np.ndarray
) -> None:
    for event in by_venue:
        is_first[event] = last_venue[user[event]] != venue[event]
        last_venue[user[event]] = venue[event]


@cached_jit
def _accumulate_totals(
    key: np.ndarray,
    time_s: np.ndarray,
    week_s: np.ndarray,
    is_first: np.ndarray,
    stride: int,
    previous_s: int,
    rows: np.ndarray,
    indices: np.ndarray,
) -> None:
    """Implement `compute_running_totals`. The last of `rows` is the accumulator."""
    totals = rows[-1]
    visit_count = row_count = 0
    for index in range(len(key)):
        if index and key[index] != key[index - 1]:
            visit_count = 0
            previous_s = time_s[index]
            for column in range(len(totals)):
                totals[column] = 0
        gap_s = time_s[index] - previous_s
        time_bin, fraction = _get_time_bin(week_s[index])
        totals[TOTALS.visitors] += is_first[index]
        totals[TOTALS.visits_this_week] = totals[TOTALS.visits_this_week] * np.exp(-gap_s / WEEK_S) + 1
        totals[TOTALS.new_visitors_this_season] *= np.exp(-gap_s / POPULARITY_DECAY_S)
        totals[TOTALS.new_visitors_this_season] += is_first[index]
        totals[TOTALS.weekend_visits] += week_s[index] >= WEEKEND_START_S
        totals[FIRST_BIN_COLUMN + time_bin] += 1 - fraction
        totals[FIRST_BIN_COLUMN + (time_bin + 1) % TIME_BIN_COUNT] += fraction
        visit_count += 1
        previous_s = time_s[index]
        if visit_count % stride == 0:
            for column in range(len(totals)):
                rows[row_count, column] = totals[column]
            indices[row_count] = index
            row_count += 1


def _index_transitions(node: np.ndarray, arrivals: np.ndarray, time_s: np.ndarray, node_count: int) -> TransitionIndex:
    """Index the transitions that end at the time-sorted events `arrivals`. `node` is each event's venue or category."""
    pairs = node[arrivals - 1].astype(np.int64) * node_count + node[arrivals]
    arrivals = arrivals[np.argsort(pairs.astype(np.min_scalar_type(node_count**2)), kind="stable")]
    bounds = np.r_[0, np.cumsum(np.bincount(node[arrivals - 1], minlength=node_count))]
    return TransitionIndex(bounds[:-1], bounds[1:], pack_time_keys(node[arrivals], time_s[arrivals]))
