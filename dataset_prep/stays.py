"""Detection of stays: consecutive rows of one user at one venue.

If each position ping counted as a visit, predicting the previous venue would almost always be correct.
"""

import numpy as np

_TIMESTAMP_BITS = 35  # 2**35 exceeds every timestamp


def find_stays(
    users: np.ndarray, venues: np.ndarray, time_s: np.ndarray, end_s: np.ndarray, within_minutes: float
) -> tuple[np.ndarray, np.ndarray]:
    """Group rows that are sorted by user and time into stays.

    Args:
        users: The user index of each row.
        venues: The venue index of each row.
        time_s: The start of each row, in Unix seconds.
        end_s: The end of each row, which is after `time_s` if the row is already a merged stay.
        within_minutes: A row continues a stay if it starts less than this long after the stay's end.

    Returns:
        The index of each stay's first row, and each stay's end in Unix seconds.
    """
    is_continuation = np.concatenate([[False], (users[1:] == users[:-1]) & (venues[1:] == venues[:-1])])
    # Adding an increasing offset to each run of equal (user, venue) restarts the cumulative maximum at that run.
    run_offsets = np.cumsum(~is_continuation) << _TIMESTAMP_BITS
    latest_end_s = np.maximum.accumulate(run_offsets + end_s) - run_offsets
    is_continuation[1:] &= time_s[1:] - latest_end_s[:-1] < 60 * within_minutes
    start_rows = np.flatnonzero(~is_continuation)
    return start_rows, np.maximum.reduceat(end_s, start_rows)
