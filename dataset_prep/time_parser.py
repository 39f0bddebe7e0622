"""Vectorized parsing of date and time strings.

A column has millions of values but few templates: a template is a value with each digit replaced by 0, such as
`0000-00-00T00:00:00Z`. Each template is matched once, and the digits of its rows are gathered by offset. Formats may
therefore be mixed, the locale has no effect, and there is no Python call for each row.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from recbole_stgcan.errors import UserError

from .conversion import normalize_strings
from .options import list_timezones
from .timezones import convert_times_to_utc

MAX_OFFSET_MINUTES = 14 * 60
MIN_TIMESTAMP_S = 315_532_800  # 1980-01-01, inclusive
MAX_TIMESTAMP_S = 4_102_444_800  # 2100-01-01, exclusive
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]

# These patterns match templates, so 0 stands for any digit.
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +)?"
_MONTH = rf"(?P<month_name>{'|'.join(_MONTHS)})[a-z]*\.?"
_DAY = r"(?P<day>00?)(?:st|nd|rd|th|\.)?"
_TIME = r"(?P<hour>00?)[:.](?P<minute>00)(?:[:.](?P<second>00)(?:[.,]0+)?)?(?: ?(?P<meridiem>[ap])\.?m\.?)?"
# An abbreviation such as CEST is ambiguous, so it is accepted, and ignored, only after a numeric offset.
_ABBREVIATION = r"(?: (?![ap]m\b)[a-z]{2,5}| [-+]00(?:00)?| ?\([a-z0 :+-]+\))?"
_ZONE_NAME = r"(?:(?: ?\[!?| (?=[a-z]+/))(?P<zone>[a-z][a-z0/_+-]*)\]?)?"
_NUMERIC_OFFSET = rf"(?:(?P<sign>[-+])(?P<offset_hour>00?):?(?P<offset_minute>00)?{_ABBREVIATION})?"
_OFFSET = rf" *(?P<utc>z|utc|gmt)?{_NUMERIC_OFFSET}(?: utc)?{_ZONE_NAME}"
_OPTIONAL_TIME = rf"(?:(?:t|_|,? +(?:at +)?){_TIME}{_OFFSET})?"
_FORMATS = [
    re.compile(rf" *{pattern}\s*".encode(), re.IGNORECASE)
    for pattern in (
        rf"(?P<year>0000)(?:[-/.] ?|年)(?P<month>00?)(?:[-/.] ?|月)(?P<day>00?)(?:\.|日)?{_OPTIONAL_TIME}",
        rf"(?P<left>00?)[-/.] ?(?P<middle>00?)[-/.] ?(?P<right>0000|00){_OPTIONAL_TIME}",
        rf"{_WEEKDAY}{_DAY}[-/ ]?{_MONTH}[-/, ]*(?P<year>0000|00){_OPTIONAL_TIME}",
        rf"{_WEEKDAY}{_MONTH}[- ]+{_DAY}[-, ]+(?P<year>0000){_OPTIONAL_TIME}",
        rf"{_WEEKDAY}{_MONTH} +{_DAY} {_TIME}{_OFFSET} (?P<year>0000)",
        rf"(?P<year>0000)(?P<month>00)(?P<day>00)[t _]?(?P<hour>00):?(?P<minute>00):?(?P<second>00){_OFFSET}",
        rf"(?P<year>0000)(?P<month>00)(?P<day>00){_OPTIONAL_TIME}",
        r"(?P<epoch>0{9,10})(?:000){0,3}(?:[.,]0*)?",  # seconds, milliseconds, microseconds or nanoseconds
    )
]
# The first day of each month from 1970 to 2100, in days since 1970.
_MONTH_START_DAYS = np.arange("1970-01", "2101-01", dtype="datetime64[M]").astype("datetime64[D]").astype(np.int64)


@dataclass
class ParsedTimes:
    """The parsed values of a time column.

    Attributes:
        wall_clock_s: Each date and time as written, in seconds since 1970, without applying its offset.
        offset_minutes: Each UTC offset, or NaN if the value has none.
        is_valid: Whether each value has a supported format and is in range.
        has_time_of_day: False if the column contains only dates.
    """

    wall_clock_s: np.ndarray
    offset_minutes: np.ndarray
    is_valid: np.ndarray
    has_time_of_day: bool = False


def infer_clock(column_name: str) -> str | None:
    """Return "utc" or "local" if a word of `column_name` specifies the clock, otherwise None.

    STHGCN's `UTCTimeOffset` is UTC plus the offset, which is local time.
    """
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", str(column_name)).casefold()
    if re.search(r"\b(utc|gmt)|(utc|gmt)\b", words):
        return "local" if "offset" in words else "utc"
    return "local" if re.search(r"\blocal(?!e\b|ity)|local\b", words) else None


def parse_times(strings: pa.ChunkedArray, date_order: str | None, label: str) -> ParsedTimes:
    """Parse a column of dates, times or Unix timestamps.

    Args:
        strings: The values, without nulls.
        date_order: "dmy", "mdy" or "ymd" for dates such as 03/04/12, or None to infer the order from the column.
        label: The name of the table in messages.

    Returns:
        The parsed values. A value that cannot be parsed is marked invalid.

    Raises:
        UserError: If the date order is ambiguous or inconsistent, or the values could be either Unix seconds or
            YYYYMMDDHH.
    """
    values = strings.cast(pa.large_string()).combine_chunks()
    if not pc.all(pc.string_is_ascii(values)).as_py():
        values = normalize_strings(values)
    row_count = len(values)
    times = ParsedTimes(
        np.zeros(row_count, np.int64), np.full(row_count, np.nan, np.float32), np.zeros(row_count, bool)
    )
    ambiguous_dates = []
    zoned_rows = []
    for match, rows, fields in _extract_fields(values):
        times.has_time_of_day |= "epoch" in fields or "hour" in fields
        times.offset_minutes[rows] = _compute_offset_minutes(match, fields)
        if match.groupdict().get("zone") and not (match["sign"] or match["utc"]):
            zoned_rows.append((rows, match.span("zone")))
        if "epoch" in fields:
            _validate_epochs(fields["epoch"], label)
            times.wall_clock_s[rows] = fields["epoch"]
            times.is_valid[rows] = True
            continue
        times.wall_clock_s[rows], times.is_valid[rows] = _compute_time_of_day_s(match, fields)
        if "left" in fields:
            ambiguous_dates.append(pd.DataFrame({name: fields[name] for name in ("left", "middle", "right")}, rows))
        else:
            month_name = match.groupdict().get("month_name")
            month = _MONTHS.index(month_name.decode().lower()) + 1 if month_name else fields["month"]
            _add_dates(times, rows, *_compute_midnight_s(fields["year"], month, fields["day"]))
    if ambiguous_dates:
        dates = pd.concat(ambiguous_dates).sort_index()
        _add_dates(times, dates.index.to_numpy(), *_resolve_date_order(dates, date_order, values, label))
    for rows, span in zoned_rows:
        _apply_zone_names(times, rows, pc.binary_slice(values.take(rows).cast(pa.binary()), *span).cast(pa.string()))
    is_in_range = (times.wall_clock_s >= MIN_TIMESTAMP_S) & (times.wall_clock_s < MAX_TIMESTAMP_S)
    times.is_valid &= is_in_range & ~(np.abs(times.offset_minutes) > MAX_OFFSET_MINUTES)
    return times


def _apply_zone_names(times: ParsedTimes, rows: np.ndarray, names: pa.Array) -> None:
    """Set the offsets of `rows`, which have an IANA zone name and no offset. An unknown name invalidates its row."""
    zones = pd.Categorical(names.to_pylist())
    zones = zones.set_categories(zones.categories.intersection(list(list_timezones())))
    is_known = zones.codes >= 0
    times.is_valid[rows] &= is_known
    if is_known.any():
        local_s = times.wall_clock_s[rows[is_known]]
        times.offset_minutes[rows[is_known]] = (local_s - convert_times_to_utc(local_s, zones[is_known])[0]) // 60


def _validate_epochs(epochs: np.ndarray, label: str) -> None:
    """Reject Unix seconds that are all valid as YYYYMMDDHH too, such as 2012040318, which would be a time in 2033."""
    if (
        epochs.min() >= 1_980_010_100
        and pd.to_datetime(epochs[:1000].astype(str), format="%Y%m%d%H", errors="coerce").notna().all()
    ):
        raise UserError(
            f"{label}: times such as {epochs[0]} may be Unix seconds, or a date and an hour. "
            "Format them as 2012-04-03 18:00."
        )


def _extract_fields(values: pa.Array) -> Iterator[tuple[re.Match[bytes], np.ndarray, dict[str, np.ndarray]]]:
    """Yield the match, the row indices and the numeric fields of each template that has a supported format."""
    _, offsets, data = values.buffers()
    if not len(values) or data is None:
        return
    characters = np.frombuffer(data, np.uint8)
    value_starts = np.frombuffer(offsets, np.int64)[values.offset :]
    template_data = pa.py_buffer(data.to_pybytes().translate(bytes.maketrans(b"123456789", b"000000000")))
    templates = pc.dictionary_encode(
        pa.Array.from_buffers(pa.large_binary(), len(values), [None, offsets, template_data], offset=values.offset)
    )
    codes = templates.indices.to_numpy()
    order = np.argsort(codes, kind="stable")
    bounds = np.r_[0, np.cumsum(np.bincount(codes))]
    for code, template in enumerate(templates.dictionary.to_pylist()):
        if match := next(filter(None, (pattern.fullmatch(template) for pattern in _FORMATS)), None):
            rows = order[bounds[code] : bounds[code + 1]]
            row_starts = value_starts[rows]
            fields = {
                name: _read_digits(characters, row_starts, *match.span(name))
                for name, group in match.groupdict().items()
                if group and group.isdigit()
            }
            # A field that the format omits, such as the seconds, is zero.
            yield match, rows, defaultdict(lambda: np.zeros(1, np.int32), fields)


def _read_digits(characters: np.ndarray, row_starts: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Return the integer in the bytes from `start` to `stop` of each row."""
    numbers: np.ndarray = np.zeros(len(row_starts), np.int64 if stop - start > 4 else np.int32)
    for offset in range(start, stop):
        numbers *= 10
        numbers += characters[offset:][row_starts] - ord("0")
    return numbers


def _compute_time_of_day_s(match: re.Match[bytes], fields: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the seconds since midnight, and whether each time of day is valid."""
    hour = fields["hour"]
    meridiem = match.groupdict().get("meridiem")
    is_valid = (hour <= (12 if meridiem else 23)) & (fields["minute"] < 60) & (fields["second"] <= 60)
    if meridiem:
        hour = hour % 12 + (12 if meridiem.lower() == b"p" else 0)
    return hour * 3600 + fields["minute"] * 60 + fields["second"], is_valid


def _compute_offset_minutes(match: re.Match[bytes], fields: dict[str, np.ndarray]) -> np.ndarray | float:
    if sign := match.groupdict().get("sign"):
        return (fields["offset_hour"] * 60 + fields["offset_minute"]) * (-1 if sign == b"-" else 1)
    return 0 if "epoch" in fields or match["utc"] else np.nan


def _compute_midnight_s(year: np.ndarray, month: np.ndarray | int, day: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start of each date in seconds since 1970, and whether the date exists."""
    year = np.where(year < 100, year + np.where(year < 69, 2000, 1900), year)  # the POSIX rule for two-digit years
    month_index = np.clip((year - 1970) * 12 + month - 1, 0, len(_MONTH_START_DAYS) - 2)
    is_valid = (month >= 1) & (month <= 12) & (day >= 1) & (day <= np.diff(_MONTH_START_DAYS)[month_index])
    return (_MONTH_START_DAYS[month_index] + day - 1) * 86_400, is_valid


def _add_dates(times: ParsedTimes, rows: np.ndarray, midnight_s: np.ndarray, is_valid: np.ndarray) -> None:
    times.wall_clock_s[rows] += midnight_s
    times.is_valid[rows] &= is_valid


def _resolve_date_order(
    dates: pd.DataFrame, date_order: str | None, values: pa.Array, label: str
) -> tuple[np.ndarray, np.ndarray]:
    """Parse dates such as 03/04/2012 in `date_order`, or else in the one order that fits every parsable date."""
    left, middle, right = (dates[name].to_numpy() for name in ("left", "middle", "right"))
    candidates = {
        "dmy": _compute_midnight_s(right, middle, left),
        "mdy": _compute_midnight_s(right, left, middle),
        "ymd": _compute_midnight_s(left, middle, right),
    }
    if date_order:
        return candidates[date_order]
    is_parsable = np.any([is_valid for _, is_valid in candidates.values()], axis=0)
    valid_orders = [order for order, (_, is_valid) in candidates.items() if is_valid[is_parsable].all()]
    if not valid_orders:
        examples = [values[dates.index[np.argmax(is_parsable & ~candidates[order][1])]] for order in ("dmy", "mdy")]
        raise UserError(
            f"{label} mixes orders of day and month, as in '{examples[0]}' and '{examples[1]}'. "
            "Correct the dates, or pass --date_order=dmy or --date_order=mdy to drop those that do not match."
        )
    midnight_s, is_valid = candidates[valid_orders[0]]
    is_ambiguous = np.any([candidates[order][0] != midnight_s for order in valid_orders], axis=0) & is_parsable
    if is_ambiguous.any():
        raise UserError(
            f"The dates in {label}, such as '{values[dates.index[np.argmax(is_ambiguous)]]}', are valid in more than "
            f"one order. Pass {' or '.join(f'--date_order={order}' for order in valid_orders)}."
        )
    return midnight_s, is_valid
