"""Item-to-item similarity from co-visitation. The work for one venue does not grow with the log."""

from dataclasses import replace

import numpy as np

from recbole_stgcan.data.arrays import concatenate_ranges, pack_keys
from recbole_stgcan.data.interactions import Split
from recbole_stgcan.data.units import PRESENT_S
from recbole_stgcan.index.eligibility import Eligibility
from recbole_stgcan.index.events import EventIndex
from recbole_stgcan.index.interaction_index import get_index_view
from recbole_stgcan.ranking.category_cap import CategoryCap
from recbole_stgcan.ranking.filters import Filters

MAX_VENUE_VISITS = 4096  # the number of the venue's latest visits in which its visitors are found
MAX_VISITORS = 256
MAX_VISITS_PER_VISITOR = 256  # those nearest to the visitor's last visit to the venue


def rank_similar_venues(
    eligibility: Eligibility, venue: int, min_visitors: int, filters: Filters, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """Rank the venues that are eligible for everyone and have `min_visitors` visitors in common with `venue`.

    The score is the number of common visitors. In benchmarks/similar.py, discounts for popularity or distance predict
    held-out co-visits worse.

    Args:
        eligibility: The eligibility on the current data.
        venue: The venue, from which `filters.radius_km` is measured.
        min_visitors: The minimum number of common visitors.
        filters: Filters that do not depend on a user.
        k: The maximum number of results.

    Returns:
        The venues and their scores, best first. Ties go to the nearer venue, and then to the lower id.
    """
    snapshot = eligibility.snapshot
    table = snapshot.venue_table
    events = get_index_view(eligibility, Split.LATER).events
    venues, visitor_counts = _count_common_visitors(events, venue, max(MAX_VISITORS, 4 * min_visitors))
    passes = (visitor_counts >= min_visitors) & (venues != venue) & eligibility.is_open_to_everyone(venues, PRESENT_S)
    passes &= replace(filters, origin=venue).compute_mask(snapshot, np.zeros(1, int), venues[None])[0]
    if filters.categories is not None:
        passes &= table.match_categories(filters.categories, venues)
    venues = venues[passes]
    scores = visitor_counts[passes].astype(float)
    order = np.lexsort((table.ids.sort_rank[venues], table.compute_chord_km(np.array(venue), venues), -scores))
    if filters.max_per_category:
        order = order[CategoryCap(table, filters.max_per_category, k).select_venues(venues[order].tolist())]
    return venues[order[:k]], scores[order[:k]]


def _count_common_visitors(events: EventIndex, venue: int, max_visitor_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the venues that the latest visitors of `venue` have visited, and the number of those visitors at each."""
    stop = events.venue_stop[venue]
    entries = np.arange(max(events.venue_start[venue], stop - MAX_VENUE_VISITS), stop)[::-1]
    entries = entries[np.sort(np.unique(events.user_at_venue[entries], return_index=True)[1])[:max_visitor_count]]
    visitors = events.user_at_venue[entries]
    user_start = events.user_start[visitors]
    user_stop = events.user_stop[visitors]
    centered_start = user_start + events.position_at_venue[entries] - MAX_VISITS_PER_VISITOR // 2
    start = np.maximum(np.minimum(centered_start, user_stop - MAX_VISITS_PER_VISITOR), user_start)
    stop = np.minimum(start + MAX_VISITS_PER_VISITOR, user_stop)
    keys = pack_keys(events.venue[concatenate_ranges(start, stop)], np.repeat(np.arange(len(visitors)), stop - start))
    return np.unique(np.unique(keys) >> 32, return_counts=True)
