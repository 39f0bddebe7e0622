"""The distance fallback: eligible venues that are not candidates rank after all candidates, nearest first."""

from dataclasses import replace

import numpy as np

from recbole_stgcan.data.snapshot import Snapshot
from recbole_stgcan.index.eligibility import Eligibility
from recbole_stgcan.index.opening_hours import get_cached_closed_mask
from recbole_stgcan.ranking.filters import Filters

FALLBACK_SCORE = -30.0  # the score at distance 0; every candidate's score is higher
MAX_SEARCHED_SHARE = 1 / 64  # to find a larger share of the venues, a scan is faster than the k-d tree
MIN_SCANNED_COUNT = 512


def score_fallback_venues(
    eligibility: Eligibility,
    filters: Filters,
    last_row: np.ndarray,
    catalog_as_of_s: np.ndarray,
    candidates: np.ndarray,
    k: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Find and score at least the `k` nearest fallback venues of one query, or all if there are fewer.

    Args:
        eligibility: The eligibility, restricted to the categories of `filters`.
        filters: The request's filters.
        last_row: The last row of the query's history.
        catalog_as_of_s: The time as of which eligibility is read.
        candidates: The query's candidates, which are excluded.
        k: The number of venues that is needed.

    Returns:
        The venues and their scores, in no order.
    """
    snapshot = eligibility.snapshot
    visited = snapshot.checkins.venue[snapshot.checkins.get_history_slice(int(last_row))]
    count = k + len(candidates)
    while count < max(MAX_SEARCHED_SHARE * len(snapshot.venue_table), MIN_SCANNED_COUNT):
        is_closed = _get_cached_closed_mask(snapshot, filters, last_row)
        nearest = eligibility.find_nearest(visited[-1], count, filters.max_chord_km, is_closed)
        venues = np.setdiff1d(np.union1d(visited, nearest), candidates)
        passes = filters.compute_mask(snapshot, last_row[None], venues[None])[0]
        venues = venues[passes & eligibility.compute_mask(venues, last_row, catalog_as_of_s)]
        if len(nearest) < count or np.isin(venues, nearest).sum() > k:
            break
        count *= 4
    else:
        passes = eligibility.is_globally_eligible(slice(None), catalog_as_of_s)
        passes[visited] = True
        passes[candidates] = False
        if (is_closed := _get_cached_closed_mask(snapshot, filters, last_row)) is not None:
            passes &= ~is_closed
        venues = np.flatnonzero(passes & ~eligibility.is_blocked)
        venues = _filter_nearest_first(snapshot, filters, last_row, venues, k)
    scores = FALLBACK_SCORE - np.log1p(snapshot.venue_table.compute_chord_km(visited[-1], venues))
    is_kept = scores >= np.partition(scores, -k)[-k] if len(scores) > k else slice(None)
    return venues[is_kept], scores[is_kept]


def _get_cached_closed_mask(snapshot: Snapshot, filters: Filters, last_row: np.ndarray) -> np.ndarray | None:
    """Return the venues that are already known to be closed, which at night may be all within hundreds of km."""
    if filters.open_at_s is None:
        return None
    return get_cached_closed_mask(snapshot.venue_table, filters.open_at_s[int(last_row)])


def _filter_nearest_first(
    snapshot: Snapshot, filters: Filters, last_row: np.ndarray, venues: np.ndarray, k: int
) -> np.ndarray:
    """Return at least the `k` nearest of `venues` that pass `filters`. Opening hours are evaluated only that far."""
    passes = replace(filters, open_at_s=None).compute_mask(snapshot, last_row[None], venues[None])[0]
    venues = venues[np.broadcast_to(passes, venues.shape)]
    if filters.open_at_s is None or not len(venues):
        return venues
    distance_km = snapshot.venue_table.compute_chord_km(snapshot.checkins.venue[last_row], venues)
    count = MIN_SCANNED_COUNT + k
    while True:
        nearest = venues[distance_km <= np.partition(distance_km, count)[count]] if count < len(venues) else venues
        passes = Filters(open_at_s=filters.open_at_s).compute_mask(snapshot, last_row[None], nearest[None])[0]
        if count >= len(venues) or passes.sum() >= k:
            return nearest[passes]
        count *= 4


def rank_fallback_targets(
    eligibility: Eligibility,
    last_row: np.ndarray,
    catalog_as_of_s: np.ndarray,
    candidates: np.ndarray,
    targets: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Rank eligible targets that are not candidates, by counting the nearer venues in the spatial index.

    Args:
        eligibility: The eligibility.
        last_row: [B] the last row of each query's history.
        catalog_as_of_s: [B] the time as of which eligibility is read.
        candidates: [B, C] each query's candidates, padded with 0.
        targets: [B] the target venues.

    Returns:
        Each target's rank [B] among all eligible venues, and its rank [B] among the unvisited ones.
    """
    checkins = eligibility.snapshot.checkins
    venue_table = eligibility.snapshot.venue_table
    origins = checkins.venue[last_row]
    # The index counts the nearer venues that are globally eligible. Candidates and visited venues correct that count.
    query_indices = np.arange(len(targets))
    history_rows, history_query = checkins.select_history_rows(last_row)
    pairs = np.concatenate(
        [history_query << 32 | checkins.venue[history_rows], (query_indices[:, None] << 32 | candidates).ravel()]
    )
    pairs, first_index = np.unique(pairs, return_index=True)
    query, venue = np.divmod(pairs, 1 << 32)
    is_visited = first_index < len(history_rows)
    is_candidate = (candidates[query] == venue[:, None]).any(axis=1) & (venue > 0)
    excess_km = (
        venue_table.compute_chord_km(origins[query], venue) - venue_table.compute_chord_km(origins, targets)[query]
    )
    is_nearer = (excess_km < 0) | (
        (excess_km == 0) & (venue_table.ids.sort_rank[venue] < venue_table.ids.sort_rank[targets[query]])
    )
    is_nearer &= ~eligibility.is_blocked[venue]
    is_counted = is_nearer & eligibility.is_globally_eligible(venue, catalog_as_of_s[query])
    is_higher = is_candidate | (is_nearer & is_visited)
    rank = (
        1 + eligibility.count_nearer_eligible_venues(origins, targets, catalog_as_of_s) - np.bincount(query, is_counted)
    )
    return rank + np.bincount(query, is_higher), rank + np.bincount(query, is_higher & ~is_visited)
