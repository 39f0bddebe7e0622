"""Features of other users' visits, strictly before the query's `events_as_of_s`."""

from collections import namedtuple

from recbole_stgcan.data.units import DAY_S, HOUR_S
from recbole_stgcan.features.buffers import FeatureAccumulator, add_features
from recbole_stgcan.features.history_features import PERIODICITY
from recbole_stgcan.features.query import HistoryArrays, QueryContext
from recbole_stgcan.features.weighting import compute_decay, compute_gap_similarity
from recbole_stgcan.index.events import EventIndex, find_venue_entries, get_event
from recbole_stgcan.index.jit import inline_jit
from recbole_stgcan.index.primitives import assign_column_indices, find_lower_bound

CURRENT_VENUE_VISITS = 48  # the number of latest visits to the current venue that are read
CO_VISIT_HISTORY_LENGTH = 24  # the number of the user's latest visits that are searched for co-visitors
CO_VISIT_WINDOW_S = HOUR_S
VISITS_PER_CO_VISITOR = 6
MAX_CO_VISITORS = 2 * CO_VISIT_HISTORY_LENGTH

OutgoingFeatures = namedtuple("OutgoingFeatures", "went_next went_next_alike")
IncomingFeatures = namedtuple("IncomingFeatures", "came_from")
CoVisitorFeatures = namedtuple("CoVisitorFeatures", "companions_now companions_lately")
OUTGOING = assign_column_indices(OutgoingFeatures, after=PERIODICITY)
INCOMING = assign_column_indices(IncomingFeatures, after=OUTGOING)
CO_VISITOR = assign_column_indices(CoVisitorFeatures, after=INCOMING)
SUM_COLUMN_COUNT = CO_VISITOR[-1] + 1  # the columns up to here are the sums of a `FeatureAccumulator`


@inline_jit
def accumulate_transition_features(events: EventIndex, query: QueryContext, accumulator: FeatureAccumulator) -> None:
    """Add the venues that the current venue's latest other visitors visited directly after and before it."""
    start, stop = find_venue_entries(events, query.venue, query.events_as_of_s)
    for entry in range(max(start, stop - CURRENT_VENUE_VISITS), stop):
        visitor = events.user_at_venue[entry]
        if visitor == query.user:
            continue
        event = get_event(events, entry)
        if event + 1 < events.user_stop[visitor] and events.time_s[event + 1] < query.events_as_of_s:
            gap_s = float(events.time_s[event + 1] - events.time_s[event])
            outgoing = OutgoingFeatures(compute_decay(gap_s, 1.0 * DAY_S), compute_gap_similarity(gap_s, query.gap_s))
            add_features(accumulator, events.venue[event + 1], OUTGOING, outgoing, visitor)
        if event > events.user_start[visitor]:
            incoming = IncomingFeatures(
                compute_decay(float(events.time_s[event] - events.time_s[event - 1]), 1.0 * DAY_S)
            )
            add_features(accumulator, events.venue[event - 1], INCOMING, incoming, visitor)


@inline_jit
def accumulate_co_visitor_features(
    history: HistoryArrays, events: EventIndex, query: QueryContext, accumulator: FeatureAccumulator
) -> None:
    """Add the latest venues of co-visitors, who checked in directly before or after one of the user's visits."""
    count = 0
    for row in range(max(query.first_row, query.last_row + 1 - CO_VISIT_HISTORY_LENGTH), query.last_row + 1):
        start, middle = find_venue_entries(events, history.venue[row], history.time_s[row])
        for first, limit, step in ((middle - 1, start - 1, -1), (middle, events.venue_stop[history.venue[row]], 1)):
            for entry in range(first, limit, step):
                visitor = events.user_at_venue[entry]
                offset_s = abs(events.time_at_venue_s[entry] - history.time_s[row])
                if offset_s > CO_VISIT_WINDOW_S or events.time_at_venue_s[entry] >= query.events_as_of_s:
                    break
                if visitor != query.user:
                    if accumulator.user_weights[visitor] == 0:
                        accumulator.co_visitors[count] = visitor
                        count += 1
                    accumulator.user_weights[visitor] += compute_decay(float(offset_s), 0.25 * HOUR_S)
                    break
    for index in range(count):
        visitor = accumulator.co_visitors[index]
        weight = accumulator.user_weights[visitor]
        start = events.user_start[visitor]
        stop = find_lower_bound(events.time_s, start, events.user_stop[visitor], query.events_as_of_s)
        for event in range(max(start, stop - VISITS_PER_CO_VISITOR), stop):
            age_s = float(query.events_as_of_s - events.time_s[event])
            weights = CoVisitorFeatures(
                weight * compute_decay(age_s, 1.0 * HOUR_S), weight * compute_decay(age_s, 7.0 * DAY_S)
            )
            add_features(accumulator, events.venue[event], CO_VISITOR, weights, visitor)
        accumulator.user_weights[visitor] = 0
