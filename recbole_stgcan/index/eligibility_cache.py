"""The spatial indexes of an appendable index, one for each recently used policy and category filter."""

from collections import OrderedDict

import numpy as np

from recbole_stgcan.data.units import NEVER_S
from recbole_stgcan.data.venues import VenueTable
from recbole_stgcan.index.home_detection import VenueVisits
from recbole_stgcan.index.policy import EligibilityPolicy
from recbole_stgcan.index.spatial_index import SpatialIndex, build_spatial_index

MAX_CACHED_INDEXES = 16


class EligibilityCache:
    """An LRU cache whose entries are updated in place when venues or their visits change.

    Args:
        venue_table: The venues, with free capacity.
        visits: The source of their visits.
    """

    def __init__(self, venue_table: VenueTable, visits: VenueVisits) -> None:
        self._venue_table = venue_table
        self._visits = visits
        self._indexes = OrderedDict[tuple[EligibilityPolicy, frozenset[str] | None], SpatialIndex]()

    def get_spatial_index(self, policy: EligibilityPolicy, categories: frozenset[str] | None) -> SpatialIndex:
        """Return the index under `policy` in which venues outside `categories` are blocked, unless that is None."""
        key = policy, categories
        if key not in self._indexes:
            venues = np.arange(len(self._venue_table))
            times_s = policy.compute_times(self._venue_table, venues, self._visits)
            index = build_spatial_index(self._venue_table.kd_tree, *times_s, self._compute_blocked(categories, venues))
            self._indexes[key] = index._replace(last_change_s=NEVER_S)  # An append would invalidate cached searches.
            if len(self._indexes) > MAX_CACHED_INDEXES:
                self._indexes.popitem(last=False)
        self._indexes.move_to_end(key)
        return self._indexes[key]

    def update_venues(self, venues: np.ndarray) -> None:
        """Recompute the eligibility of `venues` in every cached index."""
        nodes = self._venue_table.kd_tree.get_ancestors(venues)
        policies = {policy for policy, _ in self._indexes}
        times_s = {policy: policy.compute_times(self._venue_table, venues, self._visits) for policy in policies}
        for (policy, categories), index in self._indexes.items():
            index.eligible_since_s[venues], index.suppression_interval_s[venues] = times_s[policy]
            index.is_blocked[venues] = is_blocked = self._compute_blocked(categories, venues)
            np.minimum.at(
                index.earliest_s, nodes, np.where(is_blocked, NEVER_S, index.eligible_since_s[venues])[:, None]
            )

    def _compute_blocked(self, categories: frozenset[str] | None, venues: np.ndarray) -> np.ndarray:
        is_closed = self._venue_table.closed[venues]
        return is_closed if categories is None else is_closed | ~self._venue_table.match_categories(categories, venues)
