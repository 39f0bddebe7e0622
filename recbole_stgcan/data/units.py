"""Time units. A time is an int64 number of seconds since 1970, in UTC unless its name says otherwise."""

from typing import Any

import numpy as np

HOUR_S = 3600
DAY_S = 24 * HOUR_S
WEEKEND_START_S = 5 * DAY_S  # as a second of the week
WEEK_HOURS = 168
WEEK_SLOTS = 48
ALWAYS_S = -(1 << 40)  # earlier than any visit
PRESENT_S = 1 << 40  # later than any visit
NEVER_S = 1 << 41  # later than `PRESENT_S`


def compute_week_seconds(time_s: np.ndarray, offset_min: np.ndarray) -> np.ndarray:
    """Return the int32 seconds since Monday 00:00 in local time, given the UTC offsets `offset_min`."""
    local_s = time_s + 60 * offset_min.astype(np.int64)
    return ((local_s + 3 * DAY_S) % (7 * DAY_S)).astype(np.int32)  # 1 January 1970 was a Thursday.


def compute_week_slots(week_s: Any) -> Any:
    """Return the hour of the day, plus 24 on weekends, for an array or a tensor of seconds of the week."""
    return week_s % DAY_S // HOUR_S + 24 * (week_s >= WEEKEND_START_S)


def format_local_times(time_s: np.ndarray, offset_min: np.ndarray) -> np.ndarray:
    """Format times as ISO 8601 strings in local time, with the UTC offsets `offset_min`."""
    timestamps = np.datetime_as_string((time_s + 60 * offset_min.astype(np.int64)).astype("datetime64[s]"))
    return np.array(
        [
            f"{timestamp}{'-' if offset < 0 else '+'}{abs(offset) // 60:02}:{abs(offset) % 60:02}"
            for timestamp, offset in zip(timestamps, offset_min.tolist(), strict=True)
        ],
        object,
    )
