"""Evaluation protocols, which assign each check-in to a split and select the prediction targets.

A protocol receives N rows sorted by user and time, with the columns `user`, `venue`, `time_s` and `offset_min`, plus
`split` and `trajectory` if the source has them, and its split settings as keyword arguments. It returns each row's
`Split` [N] and a target mask [N].
"""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from fractions import Fraction
from itertools import accumulate

import numpy as np
import pandas as pd

from recbole_stgcan.config.split_options import DEFAULT_SPLIT_OPTIONS, SplitOptions, validate_split_options
from recbole_stgcan.data.arrays import compute_run_positions
from recbole_stgcan.data.interactions import Split
from recbole_stgcan.data.units import HOUR_S
from recbole_stgcan.errors import UserError

# The default gap. Models that segment a history into trajectories use it under every protocol and setting.
TRAJECTORY_GAP_S = DEFAULT_SPLIT_OPTIONS["trajectory_gap_hours"] * HOUR_S

type SplitFunction = Callable[..., tuple[np.ndarray, np.ndarray]]


def apply_protocol(
    rows: pd.DataFrame, protocol: str, fold: int, options: SplitOptions
) -> tuple[np.ndarray, np.ndarray]:
    """Return the split and the target mask of `rows` under `protocol`, with the split settings in `options`.

    Raises:
        UserError: An option does not apply to the protocol or to these rows.
    """
    validate_split_options(protocol, options)
    return split_leave_one_out(rows, fold) if fold else PROTOCOLS[protocol](rows, **options)


def split_by_global_time(
    rows: pd.DataFrame, split_ratios: Sequence[float] | None = None, split_dates: Sequence[str] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Split all users at two global time cutoffs. Each row with a strictly earlier visit of its user is a target.

    Raises:
        UserError: `split_dates` leaves a split without rows.
    """
    time_s = rows["time_s"].to_numpy()
    if split_dates:
        cutoffs_s = _find_date_cutoffs(rows, split_dates)
    else:
        ranks = _compute_split_boundaries(len(time_s), split_ratios)
        cutoffs_s = np.partition(time_s, ranks)[ranks]
    split = np.searchsorted(cutoffs_s, time_s, side="right")
    return split, has_earlier_visit(time_s, compute_run_positions(rows["user"].to_numpy()))


def has_earlier_visit(time_s: np.ndarray, position: np.ndarray) -> np.ndarray:
    """Return a mask [N] of the rows whose history contains a strictly earlier timestamp.

    Args:
        time_s: The timestamps [N], sorted within each history.
        position: Each row's index in its history [N].
    """
    return time_s > time_s[np.arange(len(time_s)) - position]


def split_leave_one_out(rows: pd.DataFrame, fold: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Drop each user's last `fold` rows, then hold out the last row for test and the previous one for validation."""
    user = rows["user"].to_numpy()
    reverse_position = compute_run_positions(user[::-1])[::-1] - fold
    return np.clip(Split.TEST - reverse_position, Split.TRAIN, Split.DROPPED), compute_run_positions(user) > 0


def split_by_user_ratio(
    rows: pd.DataFrame, split_ratios: Sequence[float] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Split each user's history by `split_ratios` in time order."""
    user = rows["user"].to_numpy()
    position = compute_run_positions(user)
    return _assign_ratio_splits(position, np.bincount(user)[user], split_ratios), position > 0


def split_by_trajectory(
    rows: pd.DataFrame,
    split_ratios: Sequence[float] | None = None,
    trajectory_gap_hours: float | None = None,
    min_trajectory_length: int | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Split trajectories by `split_ratios` in global time order, or as the source specifies.

    The first row of a trajectory is never a target. Outside training, only its last row is, and only if both its
    user and its venue occur among the training targets.

    Raises:
        UserError: The source's own split is not chronological for some user, or a setting is given that the source's
            own `split` or `trajectory` column overrides.
    """
    _reject_overridden_options(rows, "trajectory", trajectory_gap_hours=trajectory_gap_hours)
    _reject_overridden_options(rows, "split", split_ratios=split_ratios, min_trajectory_length=min_trajectory_length)
    user, venue, time_s = (rows[name].to_numpy() for name in ("user", "venue", "time_s"))
    if "trajectory" in rows:
        trajectory = rows.groupby(["user", "trajectory"], sort=False).ngroup().to_numpy()
    else:
        # Comparing in hours is exact for a decimal such as 4.1, whose product with HOUR_S is rounded down.
        gap_hours = np.diff(time_s, prepend=time_s[0]) / HOUR_S
        max_gap_hours = trajectory_gap_hours or DEFAULT_SPLIT_OPTIONS["trajectory_gap_hours"]
        trajectory = np.cumsum((compute_run_positions(user) == 0) | (gap_hours > max_gap_hours))
    if "split" in rows:
        split = _validate_source_split(rows)
    else:
        min_length = min_trajectory_length or DEFAULT_SPLIT_OPTIONS["min_trajectory_length"]
        split = _assign_trajectory_splits(time_s, trajectory, min_length, split_ratios)

    has_predecessor = pd.Index(trajectory).duplicated()
    is_last = ~pd.Index(trajectory).duplicated(keep="last")
    is_training_target = has_predecessor & (split == Split.TRAIN)
    is_known = np.isin(user, user[is_training_target]) & np.isin(venue, venue[is_training_target])
    return split, is_training_target | (has_predecessor & is_last & is_known)


def _reject_overridden_options(rows: pd.DataFrame, column: str, **options: object) -> None:
    """Raise `UserError` if `rows` has the source's own `column` and one of `options` is not None."""
    if column in rows and (names := [name for name, value in options.items() if value is not None]):
        raise UserError(
            f"--{names[0]} has no effect, because the source has its own {column} column. "
            "Omit the setting, or remove that column from the source."
        )


def _find_date_cutoffs(rows: pd.DataFrame, split_dates: Sequence[str]) -> np.ndarray:
    """Return the Unix times [2] of the first row at or after each date. A date without a UTC offset is local time.

    Each cutoff is one instant for all rows, even across time zones, so that no training row follows a held-out row.
    """
    time_s = rows["time_s"].to_numpy()
    cutoffs_s = []
    for date in map(datetime.fromisoformat, split_dates):
        clock_s = time_s if date.tzinfo else time_s + rows["offset_min"].to_numpy(np.int64) * 60
        is_reached = clock_s >= date.replace(tzinfo=date.tzinfo or UTC).timestamp()
        cutoffs_s.append(time_s.min(where=is_reached, initial=time_s.max() + 1))
    if not time_s.min() < cutoffs_s[0] < cutoffs_s[1] <= time_s.max():
        raise UserError(
            f"--split_dates={','.join(split_dates)} leaves a split without check-ins. The dataset covers "
            f"{time_s.min().astype('M8[s]')}Z to {time_s.max().astype('M8[s]')}Z."
        )
    return np.array(cutoffs_s)


def _compute_split_boundaries(row_count: np.ndarray | int, ratios: Sequence[float] | None) -> list:
    """Return the indices among `row_count` rows at which validation and test begin, rounded down."""
    # In floating point, (0.7 + 0.1) * 10 is less than 8, so the sums are converted to exact fractions.
    cumulative_ratios = accumulate((ratios or DEFAULT_SPLIT_OPTIONS["split_ratios"])[:2])
    fractions = [Fraction(ratio).limit_denominator(10**6) for ratio in cumulative_ratios]
    return [row_count * fraction.numerator // fraction.denominator for fraction in fractions]


def _assign_ratio_splits(
    position: np.ndarray, row_count: np.ndarray | int, ratios: Sequence[float] | None
) -> np.ndarray:
    """Return the split of each `position` among `row_count` rows."""
    valid_start, test_start = _compute_split_boundaries(row_count, ratios)
    return (position >= valid_start).astype(np.int8) + (position >= test_start)


def _assign_trajectory_splits(
    time_s: np.ndarray, trajectory: np.ndarray, min_length: int, ratios: Sequence[float] | None
) -> np.ndarray:
    """Drop trajectories shorter than `min_length`, and split the remaining rows by `ratios` in time order."""
    retained_rows = np.flatnonzero(np.bincount(trajectory)[trajectory] >= min_length)
    split = np.full(len(trajectory), Split.DROPPED)
    split[retained_rows[np.argsort(time_s[retained_rows], kind="stable")]] = _assign_ratio_splits(
        np.arange(len(retained_rows)), len(retained_rows), ratios
    )
    return split


def _validate_source_split(rows: pd.DataFrame) -> np.ndarray:
    """Return the source's own split, which must be non-decreasing in each history."""
    split = rows["split"].to_numpy()
    is_out_of_order = (np.diff(split) < 0) & (np.diff(rows["user"].to_numpy()) == 0)
    if is_out_of_order.any():
        raise UserError(
            f"In the source's own split, {is_out_of_order.sum():,} check-ins follow a check-in of the same user in a "
            "later split, so training would see held-out visits. Correct the split, or use --protocol=leave_one_out."
        )
    return split


PROTOCOLS: dict[str, SplitFunction] = {
    "future": split_by_global_time,
    "leave_one_out": split_leave_one_out,
    "user_ratio": split_by_user_ratio,
    "trajectory": split_by_trajectory,
}
# The keys are the dataset kinds of properties/dataset/defaults.yaml.
DEFAULT_PROTOCOLS = {"log": "future", "benchmark": "leave_one_out", "trajectories": "trajectory"}
