"""Detection of homes from visit patterns. A venue's status at any time depends only on the visits before that time."""

from typing import Protocol

import numpy as np

from recbole_stgcan.data.arrays import compute_run_positions, pack_keys, pack_time_keys
from recbole_stgcan.data.units import NEVER_S

MIN_RESIDENT_VISITS = 3
MIN_RESIDENT_SHARE = 1 / 3
MIN_PUBLIC_VISITORS = 8
MAX_HOME_VISITORS = 20


class VenueVisits(Protocol):
    """The visits of each venue, as the eligibility policy reads them."""

    def find_threshold_times(self, venues: np.ndarray, visitor_count: int) -> np.ndarray:
        """Return the time [N] at which each venue reached `visitor_count` distinct visitors, or `NEVER_S`."""

    def select_visits(self, venues: np.ndarray, before_s: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each venue's visits before its `before_s`: the index in `venues`, user and time, by venue and time."""


def find_home_intervals(venues: np.ndarray, visits: VenueVisits) -> np.ndarray:
    """Find the interval in which each venue is classified as a home.

    A resident is a user with at least `MIN_RESIDENT_VISITS` visits and `MIN_RESIDENT_SHARE` of all the venue's visits.
    The interval starts when the venue first has a resident. It ends for good when the venue has no resident and at
    least `MIN_PUBLIC_VISITORS` visitors, or when it has `MAX_HOME_VISITORS` visitors.

    Args:
        venues: [N] sorted, distinct venue indices.
        visits: The source of the venues' visits.

    Returns:
        [N, 2] start and end times, either of which may be `NEVER_S`. The interval is empty if the start is later.
    """
    end_s = visits.find_threshold_times(venues, MAX_HOME_VISITORS)
    public_since_s = visits.find_threshold_times(venues, MIN_PUBLIC_VISITORS)
    index, user, time_s = visits.select_visits(venues, end_s)
    offset = pack_keys(index, 0)
    order = np.argsort(offset | user, kind="stable")
    user_count = np.empty(len(order), np.int64)
    user_count[order] = compute_run_positions((offset | user)[order]) + 1
    # Visits of the same second count together, so that their order does not matter.
    keys = pack_time_keys(index, time_s)
    stop = keys.searchsorted(keys, side="right")
    max_user_count = np.maximum.accumulate(offset + user_count)[stop - 1] - offset
    visit_count = stop - index.searchsorted(index)
    has_resident = max_user_count >= np.maximum(MIN_RESIDENT_VISITS, MIN_RESIDENT_SHARE * visit_count)
    is_public = ~has_resident & (time_s >= public_since_s[index])
    start_s = np.full(len(venues), NEVER_S)
    np.minimum.at(start_s, index[has_resident], time_s[has_resident])
    np.minimum.at(end_s, index[is_public], time_s[is_public])
    return np.stack([start_s, end_s], axis=1)
