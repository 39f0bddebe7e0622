"""The end of the log, which is "now" for a request without a time. A few misdated visits do not move it."""

import heapq
from collections.abc import Iterable, Mapping

import numpy as np

from recbole_stgcan.data.units import DAY_S

MIN_RECENT_USER_COUNT = 5  # the number of users whose visits establish that the log has advanced
TRACKED_USER_COUNT = 2 * MIN_RECENT_USER_COUNT
MIN_OUTLIER_GAP_S = 3 * DAY_S  # longer than a weekend without data


def estimate_log_end(last_visit_times_s: Iterable[int]) -> int:
    """Return the time of the latest visit that is not an outlier.

    The anchor is the last visit of the `MIN_RECENT_USER_COUNT`-th most recent user. A visit is an outlier if it follows
    the anchor by more than `MIN_OUTLIER_GAP_S`, and by more than four times the span from the earliest of the given
    visits to the anchor.

    Args:
        last_visit_times_s: The time of the last visit of each of the `TRACKED_USER_COUNT` most recent users.
    """
    times_s = sorted(last_visit_times_s, reverse=True)
    anchor_s = times_s[len(times_s) // 2 - (len(times_s) > 3)]
    limit_s = anchor_s + max(MIN_OUTLIER_GAP_S, 4 * (anchor_s - times_s[-1]))
    return next(time_s for time_s in times_s if time_s <= limit_s)


def find_last_visit_times(user_by_time: np.ndarray, sorted_time_s: np.ndarray) -> list[int]:
    """Return the time of the last visit of each of the `TRACKED_USER_COUNT` most recent users of a time-sorted log."""
    last_visit_s: dict[int, int] = {}
    row_count = 4 * TRACKED_USER_COUNT
    while len(last_visit_s) < TRACKED_USER_COUNT and row_count < 8 * (len(sorted_time_s) + TRACKED_USER_COUNT):
        last_visit_s = dict(zip(user_by_time[-row_count:].tolist(), sorted_time_s[-row_count:].tolist(), strict=True))
        row_count *= 8
    return heapq.nlargest(TRACKED_USER_COUNT, last_visit_s.values())


def select_recent_users(last_visit_s: Mapping[str, int]) -> dict[str, int]:
    """Return the entries of the `TRACKED_USER_COUNT` users whose last visit is latest."""
    return dict(heapq.nlargest(TRACKED_USER_COUNT, last_visit_s.items(), key=lambda item: item[1]))
