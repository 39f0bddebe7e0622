"""Plausibility checks that detect a table which parses without errors but has been misinterpreted."""

import numpy as np
import pandas as pd

from recbole_stgcan.errors import UserError

from .atomic import COORDINATE_COLUMNS
from .layouts import Layout
from .options import PrepareOptions
from .tables import RawTable
from .timezones import find_timezones, get_utc_offsets

SAMPLE_SIZE = 5000
# Public logs have 2 to 7% of their visits in these hours. An offset error of four hours or more gives about 20%.
NIGHT_HOURS = range(1, 6)
MAX_NIGHT_SHARE = 0.08
MIN_NIGHT_RATIO = 2
MIN_STANDARD_ERRORS = 5
# A log that covers fewer hours of the day, or fewer days, does not show a daily cycle.
MIN_DISTINCT_HOURS = 6
MIN_DAYS = 3
LOW_ACTIVITY_WINDOW_HOURS = 4
VENUE_WIDTH_DEGREES = 0.002
MAX_REVERSED_OFFSET_SHARE = 0.1  # a few travelers keep a home zone that mirrors the venue's


class TimezoneMismatchError(UserError):
    """The distribution of visit hours indicates that local time was read as UTC, or UTC as local time."""


def validate_plausibility(
    table: RawTable, rows: pd.DataFrame, options: PrepareOptions, coordinate_columns: dict[str, str]
) -> None:
    """Check for swapped id columns, reversed offsets, swapped coordinates and a wrong clock.

    An explicit option disables its check, except that of the offsets.

    Args:
        table: The raw visit table.
        rows: Its parsed rows.
        options: The read options.
        coordinate_columns: The source's column names for "latitude" and "longitude".

    Raises:
        TimezoneMismatchError: If the other value of `--clock` puts significantly fewer visits at night.
        UserError: If the user and venue columns, or the latitude and longitude, appear to be swapped, or the UTC
            offsets have the reverse sign.
    """
    explicit_fields = (options.column or {}).keys()
    if table.layout and table.layout.header and explicit_fields.isdisjoint({"user", "venue"}):
        _validate_id_columns(table.label, table.layout, rows.iloc[: 20 * SAMPLE_SIZE])
    rows = _sample_rows(rows)
    if rows.empty:
        return
    time_s, explicit_offsets, is_local, correction_sign = (
        rows[name].to_numpy() for name in ("timestamp", "utc_offset", "is_local", "clock_correction_sign")
    )
    has_offset = ~np.isnan(explicit_offsets)
    venue_offsets = get_utc_offsets(time_s, find_timezones(rows["latitude"], rows["longitude"]))
    swapped_zones = find_timezones(rows["longitude"], rows["latitude"])
    swapped_offsets = get_utc_offsets(time_s, swapped_zones)
    is_inhabited = ~np.asarray(swapped_zones.categories.str.match("Etc/|UTC|Antarctica/"))[swapped_zones.codes]
    may_be_swapped = explicit_fields.isdisjoint({*COORDINATE_COLUMNS, "point"}) and is_inhabited.mean() > 0.8
    latitude, longitude = (coordinate_columns[axis] for axis in COORDINATE_COLUMNS)
    swap_hint = (
        f"pass --column=latitude={longitude} --column=longitude={latitude}"
        if latitude != longitude
        else "write the longitude first"
    )
    if (
        may_be_swapped
        and has_offset.any()
        and (explicit_offsets == swapped_offsets)[has_offset].mean() > 0.8
        and (explicit_offsets == venue_offsets)[has_offset].mean() < 0.2
    ):
        raise UserError(
            f"The latitude and longitude of {table.label} appear swapped: its UTC offsets match only the swapped "
            f"positions. If they are, {swap_hint}; otherwise pass --column=latitude={latitude} "
            f"--column=longitude={longitude}."
        )
    default_offsets = get_utc_offsets(time_s, options.timezone) if options.timezone else venue_offsets
    validate_offset_signs(table, explicit_offsets, default_offsets)
    if options.clock or len(np.unique(time_s // 3600 % 24)) < MIN_DISTINCT_HOURS or np.ptp(time_s) < MIN_DAYS * 86400:
        return
    offset_s = 60 * np.where(has_offset, explicit_offsets, default_offsets)
    local_s = time_s + offset_s * ~is_local
    other_clock_local_s = local_s + offset_s * correction_sign
    finding = f"{_is_night(local_s).mean():.0%} of the visits in {table.label} are between 01:00 and 06:00 local time"
    is_swap_likely = (
        may_be_swapped
        and not options.timezone
        and _reduces_night_visits(local_s, np.where(is_local | has_offset, local_s, time_s + 60 * swapped_offsets))
    )
    if _reduces_night_visits(local_s, other_clock_local_s):
        assumed_clock, other_clock = ("local", "utc") if correction_sign.mean() > 0 else ("utc", "local")
        raise TimezoneMismatchError(
            f"{finding}, against {_is_night(other_clock_local_s).mean():.0%} if {table.column_names['time']} is "
            f"{'UTC' if other_clock == 'utc' else 'local time'}. If it is, pass --clock={other_clock}; if the night "
            f"visits are correct, pass --clock={assumed_clock}."
            + (
                f" The latitude and longitude may be swapped instead: in that case {swap_hint}."
                if is_swap_likely
                else ""
            )
        )
    if is_swap_likely:
        raise UserError(
            f"{finding}, and few would be if its latitude and longitude were swapped. If they are, {swap_hint}; "
            "if the night visits are correct, pass --clock=utc."
        )


def validate_offset_signs(table: RawTable, offsets: np.ndarray, zone_offsets: np.ndarray) -> None:
    """Reject an offset column that has minutes behind UTC, as JavaScript's `getTimezoneOffset` returns them.

    Args:
        table: The raw visit table.
        offsets: The UTC offset in minutes that each row states, or NaN.
        zone_offsets: The UTC offset of each row's time zone.

    Raises:
        UserError: If more than `MAX_REVERSED_OFFSET_SHARE` of the comparable offsets are the negative of their zone's.
    """
    is_comparable = ~np.isnan(offsets) & (zone_offsets != 0)
    is_reversed = is_comparable & (offsets == -zone_offsets)
    if "offset" in table.column_names and is_reversed.sum() > MAX_REVERSED_OFFSET_SHARE * is_comparable.sum():
        zone_offset = zone_offsets[is_reversed][0]
        raise UserError(
            f"The UTC offsets in {table.column_names['offset']} of {table.label} contradict the positions: "
            f"{-zone_offset:+} minutes where the time zone has {zone_offset:+}. Their sign is reversed, as in "
            "JavaScript's getTimezoneOffset(). Negate or omit them, or pass --column=offset= to use each venue's zone."
        )


def describe_least_active_hours(visits: pd.DataFrame) -> str:
    """Return a sentence that names the `LOW_ACTIVITY_WINDOW_HOURS` consecutive local hours with the fewest `visits`."""
    hours = (visits["timestamp"].to_numpy() + 60 * visits["utc_offset"].to_numpy()) // 3600 % 24
    window_hours = (np.arange(24)[:, None] + np.arange(LOW_ACTIVITY_WINDOW_HOURS)) % 24
    window_counts = np.bincount(hours, minlength=24)[window_hours].sum(axis=1)
    start_hour = window_counts.argmin()
    return (
        f"Quietest local hours: {start_hour:02}:00 to {(start_hour + LOW_ACTIVITY_WINDOW_HOURS) % 24:02}:00, "
        f"with {window_counts[start_hour] / len(hours):.1%} of the visits."
    )


def _sample_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Sample about `SAMPLE_SIZE` rows by timestamp hash, so that the sample is independent of the row order."""
    hashes = pd.util.hash_array(rows["timestamp"].to_numpy())
    rows = rows[hashes % np.uint64(len(rows) // SAMPLE_SIZE + 1) == 0].sort_values("timestamp")
    # One row for each user and hour keeps frequent position pings from dominating the sample.
    rows = rows[~rows.assign(hour=rows["timestamp"] // 3600).duplicated(["user_id", "hour"])]
    return rows.iloc[:: len(rows) // (2 * SAMPLE_SIZE) + 1]


def _is_night(local_s: np.ndarray) -> np.ndarray:
    return np.isin(local_s // 3600 % 24, NIGHT_HOURS)


def _reduces_night_visits(local_s: np.ndarray, alternative_local_s: np.ndarray) -> bool:
    """Return whether `local_s` has too many night visits and `alternative_local_s` has significantly fewer."""
    night_count = _is_night(local_s).sum()
    alternative_count = _is_night(alternative_local_s).sum()
    return bool(
        night_count - alternative_count > MIN_STANDARD_ERRORS * np.sqrt(night_count + alternative_count)
        and night_count > max(MAX_NIGHT_SHARE * len(local_s), MIN_NIGHT_RATIO * alternative_count)
    )


def _validate_id_columns(label: str, layout: Layout, rows: pd.DataFrame) -> None:
    """Reject a layout that was detected by column count if positions vary more by venue than by user."""
    user_deviation, venue_deviation = (
        (rows[COORDINATE_COLUMNS] - rows.groupby(name)[COORDINATE_COLUMNS].transform("median")).abs().to_numpy().mean()
        for name in ("user_id", "item_id")
    )
    if venue_deviation > max(user_deviation, VENUE_WIDTH_DEGREES):
        user_column, venue_column = (layout.header.index(field) + 1 for field in ("user", "venue"))
        raise UserError(
            f"{label} has no header. In the {layout.name} layout, column {user_column} is the user and column "
            f"{venue_column} is the venue, but here positions vary more for one id of column {venue_column}. "
            f"Map the columns explicitly, as in --column=user={venue_column} --column=venue={user_column}."
        )
