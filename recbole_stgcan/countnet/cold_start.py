"""Cold-start venues, which nobody has visited yet, and the probability mass of venues outside the candidates.

The network is trained on visited venues. It reads the all-zero counts of a venue without visits as a visit in the last
second, so such a venue gets a prior that depends only on its distance instead.
"""

from weakref import WeakKeyDictionary

import numpy as np

from recbole_stgcan.data.units import NEVER_S
from recbole_stgcan.data.venues import VenueTable
from recbole_stgcan.index.eligibility import Eligibility
from recbole_stgcan.index.events import EventIndex
from recbole_stgcan.index.interaction_index import InteractionIndex

COLD_START_CANDIDATE_COUNT = 64
# In the pretraining logs, the rate of a venue's first visit falls about inversely with distance beyond this scale.
DISTANCE_SCALE_KM = 0.1
# The total weight of the visited venues outside the candidates. A cold-start venue at distance 0 has weight 1.
# The value is conservative: a log shows only the venues that are visited eventually, so it overstates the rate.
VISITED_VENUE_WEIGHT = 50.0

# Each index's public venues and their first visit times, latest first, with the events from which they were read.
_public_venues = WeakKeyDictionary[InteractionIndex, tuple[EventIndex, np.ndarray, np.ndarray, np.ndarray]]()


def get_first_visit_times(events: EventIndex, venues: np.ndarray) -> np.ndarray:
    """Return the time of the first visit to each of `venues`, or `NEVER_S` if it has none."""
    start = events.venue_start[venues]
    return np.where(events.venue_stop[venues] > start, events.time_at_venue_s.take(start, mode="clip"), NEVER_S)


def find_cold_start_venues(
    index: InteractionIndex, eligibility: Eligibility, origins: np.ndarray, as_of_s: np.ndarray
) -> np.ndarray:
    """Find the nearest unblocked public venues that have no earlier visit.

    Args:
        index: The interaction index.
        eligibility: The source of the blocked venues. The policy opens every public venue.
        origins: [B] the venues from which distances are measured.
        as_of_s: [B] the time before which the venues have no visit.

    Returns:
        [B, N] venues in the order of distance and id, padded with 0. N is at most `COLD_START_CANDIDATE_COUNT`.
    """
    table = index.venue_table
    public_venues, negated_first_visit_s, point_km = _get_public_venues(index)
    counts = negated_first_visit_s.searchsorted(-as_of_s, side="right")
    result = np.zeros((len(origins), min(int(counts.max()), COLD_START_CANDIDATE_COUNT)), np.int64)
    is_unblocked = ~eligibility.is_blocked[public_venues[: counts.max()]]
    for row, origin, count in zip(result, origins, counts, strict=True):
        is_selected = is_unblocked[:count]
        if count > len(row):
            # On a sphere, the nearest points have the largest dot products. The margin, in km², exceeds their rounding.
            products = np.where(is_selected, point_km[:count] @ table.point_km[origin], -np.inf)
            is_selected = is_selected & (products >= np.partition(products, -len(row))[-len(row)] - 1e-6)
        venues = public_venues[:count][is_selected]
        nearest = venues[np.lexsort((table.ids.sort_rank[venues], table.compute_chord_km(origin, venues)))][: len(row)]
        row[: len(nearest)] = nearest
    return result


def compute_cold_start_weights(venue_table: VenueTable, origins: np.ndarray, venues: np.ndarray) -> np.ndarray:
    """Return the prior weights in (0, 1] of `venues` [B, N], which fall with the distance from `origins` [B]."""
    return 1 / (1 + venue_table.compute_chord_km(origins[:, None], venues) / DISTANCE_SCALE_KM)


def _get_public_venues(index: InteractionIndex) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the public venues, their negated first visit times in ascending order, and their positions."""
    entry = _public_venues.get(index)
    if entry is None or entry[0] is not index.events:  # Every append replaces `events`.
        venues = np.flatnonzero(index.venue_table.public)
        negated_s = -get_first_visit_times(index.events, venues)
        order = np.argsort(negated_s)
        entry = index.events, venues[order], negated_s[order], index.venue_table.point_km[venues[order]]
        _public_venues[index] = entry
    return entry[1:]
