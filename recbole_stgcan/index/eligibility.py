"""Eligibility: which venues may be recommended to which user, and when."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike

from recbole_stgcan.data.arrays import compute_run_positions, pack_time_keys
from recbole_stgcan.data.interactions import InteractionTable
from recbole_stgcan.data.snapshot import Snapshot
from recbole_stgcan.data.units import ALWAYS_S, NEVER_S
from recbole_stgcan.index.policy import EligibilityPolicy

if TYPE_CHECKING:  # The methods import the kernels on first use, because most torch models do not need Numba.
    from recbole_stgcan.index.spatial_index import SpatialIndex


@dataclass(frozen=True, eq=False)
class Eligibility:
    """A venue is eligible for a user if it is not blocked, and the user has visited it or it is globally eligible."""

    snapshot: Snapshot
    eligible_since_s: np.ndarray  # [venues] the time after which each venue is globally eligible
    suppression_interval_s: np.ndarray  # [venues, 2] an interval in which it is not, because it is classified as a home
    is_blocked: np.ndarray  # [venues] closed, or outside the requested categories
    # If an appendable index maintains the arrays: returns its spatial index for a set of categories.
    get_spatial_index: Callable[[frozenset[str] | None], SpatialIndex] | None = None

    @classmethod
    def from_policy(cls, snapshot: Snapshot, policy: EligibilityPolicy) -> Self:
        """Apply `policy` to `snapshot`. One time per venue suffices, since it applies only to non-visitors."""
        venue_table = snapshot.venue_table
        visits = _SnapshotVisits(snapshot.checkins, len(venue_table))
        return cls(
            snapshot, *policy.compute_times(venue_table, np.arange(len(venue_table)), visits), venue_table.closed
        )

    @classmethod
    def allow_all(cls, snapshot: Snapshot) -> Self:
        """Make every venue eligible unless it is closed, for the papers' protocols and for policy overrides."""
        count = len(snapshot.venue_table)
        return cls(
            snapshot,
            np.r_[NEVER_S, np.full(count - 1, ALWAYS_S)],
            np.full((count, 2), NEVER_S),
            snapshot.venue_table.closed,
        )

    @classmethod
    def from_spatial_index(
        cls, snapshot: Snapshot, get_spatial_index: Callable[[frozenset[str] | None], SpatialIndex]
    ) -> Self:
        """Share the arrays of `get_spatial_index(None)`, which an appendable index keeps up to date."""
        index = get_spatial_index(None)
        return cls(snapshot, index.eligible_since_s, index.suppression_interval_s, index.is_blocked, get_spatial_index)

    def restrict_to_categories(self, names: frozenset[str] | None) -> Eligibility:
        """Block the venues outside the categories `names`, unless it is None. Recent results are cached."""
        if names is None:
            return self
        if get_spatial_index := self.get_spatial_index:
            return self.from_spatial_index(self.snapshot, lambda categories: get_spatial_index(categories or names))
        return self._restrict_cached(names)

    def is_globally_eligible(
        self, venue: np.ndarray | slice, first_s: ArrayLike, last_s: ArrayLike | None = None
    ) -> np.ndarray:
        """Return whether each venue is globally eligible at `first_s`, or from then until `last_s`."""
        interval_s = self.suppression_interval_s[venue]
        is_withheld = (interval_s[..., 0] < (first_s if last_s is None else last_s)) & (interval_s[..., 1] >= first_s)
        return (self.eligible_since_s[venue] < first_s) & ~is_withheld

    def is_open_to_everyone(self, venue: np.ndarray, as_of_s: int) -> np.ndarray:
        """Return whether each venue is eligible at `as_of_s` for a user who has not visited it."""
        return self.is_globally_eligible(venue, as_of_s) & ~self.is_blocked[venue]

    def compute_mask(self, venue: np.ndarray, last_row: np.ndarray, as_of_s: np.ndarray) -> np.ndarray:
        """Return whether `venue` is eligible at `as_of_s` for the history that ends at `last_row`. All broadcast."""
        return (
            self.snapshot.checkins.has_visited(last_row, venue) | self.is_globally_eligible(venue, as_of_s)
        ) & ~self.is_blocked[venue]

    def mask_scores(self, scores: np.ndarray, last_row: np.ndarray, as_of_s: np.ndarray) -> None:
        """Set the scores of ineligible venues to minus infinity. This specializes `compute_mask` for dense scores.

        Args:
            scores: [B, venues], modified in place.
            last_row: [B] the last row of each query's history.
            as_of_s: [B] the time at which eligibility is decided.
        """
        checkins = self.snapshot.checkins
        is_masked = self.is_blocked | ~self.is_globally_eligible(slice(None), as_of_s.min(), as_of_s.max())
        if not is_masked[1:].any():
            return
        # Only these venues can change their status between the earliest and the latest query.
        varying = np.flatnonzero(is_masked & ~self.is_blocked & (self.eligible_since_s < as_of_s.max()))
        is_masked[varying] = False
        penalty = np.where(is_masked, np.float32(-np.inf), np.float32(0))
        for row, last, is_globally_eligible in zip(
            scores, last_row, self.is_globally_eligible(varying, as_of_s[:, None]), strict=True
        ):
            visited = checkins.venue[checkins.get_history_slice(last)]
            visited = visited[~self.is_blocked[visited]]
            visited_scores = row[visited]
            row += penalty
            row[varying[~is_globally_eligible]] = -np.inf
            row[visited] = visited_scores

    def find_nearest(
        self, venue: int, count: int, max_distance_km: float, is_skipped: np.ndarray | None = None
    ) -> np.ndarray:
        """Find the nearest unblocked venues that are globally eligible at some time.

        Args:
            venue: The origin.
            count: The maximum number of results.
            max_distance_km: The maximum chord distance.
            is_skipped: [venues] further venues to omit.

        Returns:
            The venues, ordered by chord distance and then by id.
        """
        from recbole_stgcan.index.distance_ranking import find_nearest_venues

        spatial_index = self.spatial_index
        if is_skipped is not None:
            spatial_index = spatial_index._replace(is_blocked=spatial_index.is_blocked | is_skipped)
        return find_nearest_venues(spatial_index, self.snapshot.venue_table, venue, count, max_distance_km)

    def count_nearer_eligible_venues(
        self, origins: np.ndarray, targets: np.ndarray, catalog_as_of_s: np.ndarray
    ) -> np.ndarray:
        """Count the open, unblocked venues that precede each target by chord distance and then by id.

        Each call also makes one pass over the venues, so large batches are the most efficient.

        Args:
            origins: [B] the venues from which distances are measured.
            targets: [B] the venues to rank.
            catalog_as_of_s: [B] the times at which the counted venues must be open.

        Returns:
            [B] counts.
        """
        from recbole_stgcan.index.distance_ranking import count_nearer_venues

        queries = np.stack(np.broadcast_arrays(origins, targets, catalog_as_of_s), axis=1, dtype=np.int64)
        return count_nearer_venues(self.spatial_index, self.snapshot.venue_table, self._status_changes, queries)

    @cached_property
    def spatial_index(self) -> SpatialIndex:
        """The venues' k-d tree, annotated with this eligibility."""
        from recbole_stgcan.index.spatial_index import build_spatial_index

        if self.get_spatial_index:
            return self.get_spatial_index(None)
        return build_spatial_index(
            self.snapshot.venue_table.kd_tree, self.eligible_since_s, self.suppression_interval_s, self.is_blocked
        )

    @cached_property
    def _status_changes(self) -> np.ndarray:
        from recbole_stgcan.index.distance_ranking import list_status_changes

        return list_status_changes(self.spatial_index)

    @cached_property
    def _restrict_cached(self) -> Callable[[frozenset[str]], Eligibility]:
        # Binds a copy, because binding `self` would create a reference cycle.
        return lru_cache(maxsize=8)(partial(Eligibility._block_other_categories, replace(self)))

    def _block_other_categories(self, names: frozenset[str]) -> Eligibility:
        return replace(self, is_blocked=self.is_blocked | ~self.snapshot.venue_table.match_categories(names))


@dataclass(frozen=True)
class _SnapshotVisits:
    """Implements `VenueVisits` on the check-ins of a snapshot."""

    checkins: InteractionTable
    venue_count: int

    def find_threshold_times(self, venues: np.ndarray, visitor_count: int) -> np.ndarray:
        rows = self._first_visits[compute_run_positions(self.checkins.venue[self._first_visits]) == visitor_count - 1]
        threshold_s = np.full(self.venue_count, NEVER_S)
        threshold_s[self.checkins.venue[rows]] = self.checkins.time_s[rows]
        return threshold_s[venues]

    def select_visits(self, venues: np.ndarray, before_s: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        limit_s = np.full(self.venue_count, ALWAYS_S)
        limit_s[venues] = before_s
        rows = self._sort_by_venue(np.flatnonzero(self.checkins.time_s < limit_s[self.checkins.venue]))
        return venues.searchsorted(self.checkins.venue[rows]), self.checkins.user[rows], self.checkins.time_s[rows]

    @cached_property
    def _first_visits(self) -> np.ndarray:
        return self._sort_by_venue(self.checkins.first_visit_rows)

    def _sort_by_venue(self, rows: np.ndarray) -> np.ndarray:
        return rows[np.argsort(pack_time_keys(self.checkins.venue[rows], self.checkins.time_s[rows]))]
