"""The filters of a request, each defined once as a mask over (query, venue) pairs."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from recbole_stgcan.data.snapshot import Snapshot
from recbole_stgcan.data.venues import UNLIMITED_DISTANCE_KM, convert_arc_to_chord
from recbole_stgcan.index.opening_hours import compute_closed_mask

POSITION_TOLERANCE_KM = 0.03  # about the error of a phone's position


@dataclass(frozen=True)
class Filters:
    """Restrictions on the eligible venues. All venues are indices of the snapshot.

    Attributes:
        radius_km: The maximum distance from the origin.
        categories: The accepted category names. The pipeline pushes these down into the eligibility.
        new_only: Whether the user's visited venues are removed.
        elsewhere: Whether the venues at the origin are removed.
        excluded: Venues that are removed.
        candidates: If given, the only venues that are ranked.
        overrides_policy: Whether `candidates` are ranked even if they are ineligible.
        origin: A virtual venue at the request's position, at most `POSITION_TOLERANCE_KM` from the last visit.
            Without it, the origin is the venue of the last visit.
        excluded_categories: Category names. A venue that has any of them is removed.
        max_per_category: The maximum number of results in one category. It depends on the order of the results, so
            top-k selection applies it, and `compute_mask` does not.
        open_at_s: By each query's `last_row`, the time at which a venue's opening hours must not be closed.
    """

    radius_km: float | None = None
    categories: frozenset[str] | None = None
    new_only: bool = False
    elsewhere: bool = False
    excluded: np.ndarray | None = None
    candidates: np.ndarray | None = None
    overrides_policy: bool = False
    origin: int | None = None
    excluded_categories: frozenset[str] = frozenset()
    max_per_category: int | None = None
    open_at_s: Mapping[int, int] | None = None

    @property
    def max_chord_km(self) -> float:
        """The largest straight-line distance from the last visit's venue that can lie within `radius_km`."""
        if not self.radius_km:
            return UNLIMITED_DISTANCE_KM
        return convert_arc_to_chord(self.radius_km) + (POSITION_TOLERANCE_KM if self.origin else 0)

    def get_origins(self, snapshot: Snapshot, last_row: np.ndarray) -> np.ndarray:
        """Return the venue [B] from which the distances of each query are measured."""
        return np.full_like(last_row, self.origin) if self.origin else snapshot.checkins.venue[last_row]

    def compute_mask(self, snapshot: Snapshot, last_row: np.ndarray, venues: np.ndarray | None) -> np.ndarray:
        """Compute which (query, venue) pairs pass the filters.

        Args:
            snapshot: The visits and venues.
            last_row: [B] the last row of each query's history.
            venues: [B, C] venues, or None for all venues.

        Returns:
            A boolean array that broadcasts to [B, C].
        """
        passes = np.ones((1, 1), bool)
        if self.new_only:
            passes = ~_compute_visited_mask(snapshot, last_row, venues)
        if venues is None:
            venues = np.arange(len(snapshot.venue_table))[None]
        if self.excluded is not None:
            passes = passes & ~np.isin(venues, self.excluded)
        if self.excluded_categories:
            passes = passes & ~snapshot.venue_table.match_categories(self.excluded_categories, venues)
        if self.candidates is not None:
            passes = passes & np.isin(venues, self.candidates)
        if self.elsewhere and not self.origin:
            passes = passes & (venues != self.get_origins(snapshot, last_row)[:, None])
        min_chord_km = POSITION_TOLERANCE_KM if self.elsewhere and self.origin else -1
        if self.radius_km or min_chord_km > 0:
            origins = self.get_origins(snapshot, last_row)[:, None]
            # One axis at a time, which avoids a [B, C, 3] array.
            chord_km = np.sqrt(sum((axis[venues] - axis[origins]) ** 2 for axis in snapshot.venue_table.point_km.T))
            passes = (
                passes
                & (chord_km > min_chord_km)
                & (chord_km <= convert_arc_to_chord(self.radius_km or UNLIMITED_DISTANCE_KM))
            )
        if self.open_at_s is not None:
            time_s = np.array([self.open_at_s[row] for row in last_row.tolist()])
            passes = passes & ~compute_closed_mask(snapshot.venue_table, venues, time_s)
        return passes


def _compute_visited_mask(snapshot: Snapshot, last_row: np.ndarray, venues: np.ndarray | None) -> np.ndarray:
    checkins = snapshot.checkins
    if venues is not None:
        return checkins.has_visited(last_row[:, None], venues)
    is_visited = np.zeros((len(last_row), len(snapshot.venue_table)), bool)
    for mask_row, row in zip(is_visited, last_row, strict=True):
        mask_row[checkins.venue[checkins.get_history_slice(row)]] = True
    return is_visited
