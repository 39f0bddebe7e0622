"""Combination of a table's time, date and offset columns into timestamps and UTC offsets."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from .conversion import convert_to_strings, parse_numbers, parse_optional_labels
from .options import list_timezones
from .tables import RawTable
from .time_parser import MAX_OFFSET_MINUTES, infer_clock, parse_times
from .timezones import convert_times_to_utc, get_utc_offsets

_OFFSET_PATTERN = re.compile(r"(?:utc|gmt)?([-+]?)(?:(\d\d?):|(?<=[-+])(0\d|1[0-4]))(\d\d)(?::00)?", re.IGNORECASE)
DATES_NOTE = "dates with no time of day, so the order of a day's visits is unknown"
_MIN_MIDNIGHT_DAYS = 3  # fewer distinct times may all be midnight by chance
_DAY_S = 86_400
_MIDNIGHT_PATTERN = r"(?i)[T ]0?0:00(:00(\.0+)?)? ?(Z|UTC|GMT)?([-+]\d\d(:?\d\d)?)?\s*$"
_TIME_OF_DAY_PATTERN = r"^\s*\d\d?[:.]\d\d([:.]\d\d([.,]\d{1,9})?)?\s*([a-zA-Z+-].*)?$"


def parse_timestamps(table: RawTable, date_order: str | None, clock: str | None, expects_dates: bool) -> pd.DataFrame:
    """Parse the time fields of `table`.

    Args:
        table: The raw visit table. A note is appended to it if its values have no time of day.
        date_order: The value of `--date_order`.
        clock: The value of `--clock`, or None to infer it from the name of the time column.
        expects_dates: Whether the table is appended to a dataset whose times are dates without a time of day.

    Returns:
        A DataFrame with one row for each row of `table`, and these columns:

        - `timestamp`: Seconds since 1970, in local time if `is_local` and otherwise in UTC.
        - `is_local`: Whether the timestamp must still be converted with the venue's time zone.
        - `utc_offset`: Minutes, or NaN if the venue's time zone must supply the offset.
        - `clock_correction_sign`: The multiple of the UTC offset (-1, 0 or 1) by which the local time would change
          under the other value of `clock`.
        - `has_invalid_time` and `has_invalid_offset`.

    Raises:
        UserError: If the format of the time column is ambiguous.
    """
    strings = convert_to_strings(table.cells["time"])
    if "date" in table.cells:
        dates = _format_dates(convert_to_strings(table.cells["date"]), table.label)
        lacks_date = pc.match_substring_regex(strings, _TIME_OF_DAY_PATTERN)
        strings = pc.if_else(lacks_date, pc.binary_join_element_wise(dates, strings, " "), strings)
    times = parse_times(strings, date_order, table.label)
    offsets = times.offset_minutes
    if clock != "utc" and not table.is_journal and are_dates(times.wall_clock_s[times.is_valid], expects_dates):
        clock = "local"
        times.has_time_of_day = False
        if (offsets == 0).all(where=times.is_valid) and not expects_dates:
            table.warnings.append(
                "Every time is midnight UTC, so they were read as local dates. If they are exact, pass --clock=utc."
            )
    if not times.has_time_of_day:
        table.notes.append(DATES_NOTE)
    match clock or infer_clock(table.column_names["time"]):
        case "utc":
            offsets = np.nan_to_num(offsets)
        case "local":  # GETNext marks its local times with +00:00
            offsets = np.where(offsets == 0, np.nan, offsets)
    is_local = np.isnan(offsets)
    correction_sign = (is_local.astype(np.int8) - (offsets == 0)) * times.has_time_of_day
    timestamps = np.where(times.is_valid, times.wall_clock_s - np.nan_to_num(offsets).astype(np.int64) * 60, 0)
    offsets = np.where(offsets == 0, np.nan, offsets)  # a UTC time does not determine the local offset
    has_invalid_offset = np.zeros(len(offsets), bool)
    if "offset" in table.cells:
        labels = parse_optional_labels(table.cells["offset"])
        column_offsets = _parse_offset_column(labels, timestamps, is_local)
        has_offset = ~np.isnan(column_offsets)
        has_invalid_offset = ~has_offset & (labels.codes >= 0)
        timestamps -= np.where(has_offset & is_local, column_offsets, 0).astype(np.int64) * 60
        offsets = np.where(has_offset, column_offsets, offsets)
        is_local &= ~has_offset
    return pd.DataFrame(
        {
            "timestamp": timestamps,
            "is_local": is_local,
            "utc_offset": offsets,
            "clock_correction_sign": correction_sign,
            "has_invalid_time": ~times.is_valid,
            "has_invalid_offset": has_invalid_offset,
        },
        copy=False,
    )


def are_dates(wall_clock_s: np.ndarray, expects_dates: bool) -> bool:
    """Return whether times are dates that were exported as midnight. `expects_dates` is as in `parse_timestamps`."""
    if not len(wall_clock_s) or (wall_clock_s % _DAY_S).any():
        return False
    return expects_dates or len(np.unique(wall_clock_s)) >= _MIN_MIDNIGHT_DAYS


def _format_dates(dates: pa.ChunkedArray, label: str) -> pa.ChunkedArray:
    """Remove the time from each date that is written as midnight, in text or as Unix time."""
    is_epoch = pc.match_substring_regex(dates, r"^\d{9,10}(000)*$")
    if pc.any(is_epoch).as_py():
        epoch_s = parse_times(pc.if_else(is_epoch, dates, ""), None, label).wall_clock_s
        dates = pc.if_else(is_epoch, pa.array(epoch_s, pa.timestamp("s")).cast(pa.string()), dates)
    return pc.replace_substring_regex(dates, _MIDNIGHT_PATTERN, "")


def _parse_offset_column(labels: pd.Categorical, time_s: np.ndarray, is_local: np.ndarray) -> np.ndarray:
    """Return each row's offset in minutes, from a number, a form such as +09:00 or a zone name; NaN if invalid."""
    label_minutes = _parse_offset_labels(labels.categories.to_series())
    offsets = np.append(label_minutes, np.nan)[labels.codes].astype(np.float32)  # an empty value has code -1
    if np.isnan(label_minutes).any():
        zones = labels.set_categories(labels.categories.intersection(list(list_timezones())))
        local_rows = is_local & (zones.codes >= 0)
        offsets[local_rows] = (
            time_s[local_rows] - convert_times_to_utc(time_s[local_rows], zones[local_rows])[0]
        ) // 60
        utc_rows = ~is_local & (zones.codes >= 0)
        offsets[utc_rows] = get_utc_offsets(time_s[utc_rows], zones[utc_rows])
    return offsets


def _parse_offset_labels(labels: pd.Series) -> np.ndarray:
    numbers = parse_numbers(labels)
    # No zone is 1 to 14 minutes, or 900 minutes or more, from UTC, so the magnitude determines the unit.
    magnitudes = np.abs(numbers)
    minutes = np.select([magnitudes <= 14, magnitudes <= MAX_OFFSET_MINUTES], [numbers * 60, numbers], numbers / 60)
    with np.errstate(invalid="ignore"):
        minutes[minutes % 15 != 0] = np.nan
    for index, label in enumerate(labels):
        if match := _OFFSET_PATTERN.fullmatch(label):
            minutes[index] = (int(match[2] or match[3]) * 60 + int(match[4])) * (-1 if match[1] == "-" else 1)
    return np.where(np.abs(minutes) <= MAX_OFFSET_MINUTES, minutes, np.nan)
