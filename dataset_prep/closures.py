"""The columns of a venue table that state whether a venue has closed: a flag, its inverse, a status or a date."""

import re
import time

import pyarrow as pa

from .columns import normalize_column_name
from .time_parser import parse_times

BOOLEANS = {
    **dict.fromkeys(("true", "yes", "y", "t", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "n", "f", "0", "0.0"), False),
}
# For each field, the valid values, for error messages.
CLOSURE_FIELDS = {
    "closed": "true, false, a closing date or blank",
    "open": "true, false or blank",
    "status": "open, closed or blank",
    "closing_date": "a date such as 2023-03-01, or blank",
}
_CLOSED_STATUS_PATTERN = re.compile(
    r"(?:permanently|temporarily)?closed(?:permanently|temporarily|down)?|inactive|outofbusiness|deleted|removed"
)
_OPEN_STATUS_PATTERN = re.compile(r"open|opened|active|operational|operating")
# Databases write these in place of "no date".
_SENTINEL_DATE_PATTERN = re.compile(r"(?:0000|0001|1900|1970)-0[01]-0[01]|0$|infinity|.*\b[2-9]999\b|99991231")


def parse_closure_values(field: str, values: list[str]) -> dict[str, bool]:
    """Return whether each of `values` means that the venue is closed. An invalid value is omitted.

    Args:
        field: A key of `CLOSURE_FIELDS`.
        values: The distinct, non-blank values of its column.
    """
    closures = _parse_closing_dates(values) if field in ("closed", "closing_date") else {}
    for value in values if field != "closing_date" else ():
        status = normalize_column_name(value)
        if _CLOSED_STATUS_PATTERN.fullmatch(status):
            closures[value] = True
        elif _OPEN_STATUS_PATTERN.fullmatch(status):
            closures[value] = False
        elif field != "status" and value.casefold() in BOOLEANS:
            closures[value] = BOOLEANS[value.casefold()] == (field == "closed")
    return closures


def _parse_closing_dates(values: list[str]) -> dict[str, bool]:
    """Return whether each date has passed, in either order of day and month."""
    closures = {
        value: True for value in values if re.fullmatch(r"19\d\d-\d\d-\d\d.*", value)
    }  # before the parser's range
    for date_order in ("dmy", "mdy"):
        dates = parse_times(pa.chunked_array([values], pa.string()), date_order, "the venue table")
        for value, date_s, is_valid in zip(values, dates.wall_clock_s.tolist(), dates.is_valid, strict=True):
            if is_valid:
                closures[value] = closures.get(value, False) or date_s <= time.time()
    return closures | {value: False for value in values if _SENTINEL_DATE_PATTERN.match(value)}
