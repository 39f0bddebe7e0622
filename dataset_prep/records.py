"""The fast path that parses a few visit records without pandas, whose table setup costs milliseconds.

It accepts only records that match a strict schema. All others, including invalid ones, go to the table reader.
A parity test verifies that both paths return the same visits.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from numbers import Integral
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator

from recbole_stgcan.errors import UserError

from .columns import VISIT_ALIASES, map_columns
from .conversion import AMBIGUOUS_NULL_MARKERS, NULL_MARKERS
from .options import PrepareOptions
from .time_parser import MAX_OFFSET_MINUTES, MAX_TIMESTAMP_S, MIN_TIMESTAMP_S, infer_clock
from .timestamps import are_dates
from .timezones import convert_time_to_utc, find_timezone, get_utc_offset

MAX_FAST_PATH_RECORDS = 2000
_MAX_UNIX_TIME_S = 1_980_010_100  # a larger number could be a date in the format YYYYMMDDHH
_ISO_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d(\.\d{1,9})?)?(Z|[-+]\d\d:[0-5]\d)?", re.ASCII)
# The table reader normalizes outer whitespace, control characters, floats, null markers and category lists.
_NEEDS_NORMALIZATION = re.compile(r"^\s|\s$|[\x00-\x1f\ud800-\udfff]|^-?\d+(?:[.,]\d|[eE]\+)")
_NULL_MARKERS = frozenset(NULL_MARKERS + AMBIGUOUS_NULL_MARKERS)
_CATEGORY_LIST = re.compile(r"^[\[{(]|[,;|]")

type Position = tuple[float, float]  # latitude and longitude, in degrees
type PositionLookup = Callable[[str], Position | None]  # the position of a venue id, or None for a new venue


class VisitRecord(NamedTuple):
    """One parsed visit, with its Unix time in seconds and its UTC offset in minutes."""

    user: str
    venue: str
    time_s: int
    offset_min: int
    latitude: Any  # degrees, or None if the row has no position
    longitude: Any
    category: str | None  # one name, or a JSON list of several


def _parse_label(value: object) -> str:
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if is_integer or (
        isinstance(value, str) and value and value not in _NULL_MARKERS and not _NEEDS_NORMALIZATION.search(value)
    ):
        return str(value)
    raise ValueError("expected an integer or a normalized string")


def _parse_category(value: object) -> str:
    if _CATEGORY_LIST.search(name := _parse_label(value)):
        raise ValueError("expected one category name")
    return name


def _parse_timestamp(value: object) -> datetime:
    if isinstance(value, Integral | float) and MIN_TIMESTAMP_S <= float(value) < _MAX_UNIX_TIME_S:
        return datetime.fromtimestamp(int(value), UTC)
    text = value.isoformat() if isinstance(value, datetime) else value
    if isinstance(text, str) and _ISO_TIMESTAMP.fullmatch(text):
        return datetime.fromisoformat(text)
    raise ValueError("expected Unix time in seconds or an ISO 8601 timestamp")


def _validate_nonzero_float(value: object) -> float:
    if isinstance(value, float) and value:  # the table reader treats (0, 0) as a missing position
        return value
    raise ValueError("expected a nonzero float")


type _Label = Annotated[str, PlainValidator(_parse_label)]


class _VisitSchema(BaseModel):
    """A visit whose values need none of the table reader's format detection or normalization."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    user: _Label
    venue: _Label
    time: Annotated[datetime, PlainValidator(_parse_timestamp)]
    latitude: Annotated[float, Field(ge=-90, le=90), BeforeValidator(_validate_nonzero_float)] | None = None
    longitude: Annotated[float, Field(ge=-180, le=180), BeforeValidator(_validate_nonzero_float)] | None = None
    category: Annotated[str, PlainValidator(_parse_category)] | None = None


def parse_records_fast(
    records: Sequence[Mapping],
    options: PrepareOptions,
    get_position: PositionLookup,
    dataset_columns: Mapping[str, str],
    expects_dates: bool = False,
) -> list[VisitRecord] | None:
    """Parse visit records if all of them match the strict schema.

    Args:
        records: The visits, without unused keys.
        options: The read options. `clock` and `timezone` apply; `column` disables the fast path.
        get_position: Returns the position of a known venue.
        dataset_columns: The dataset's column name for each field.
        expects_dates: Whether the dataset's times are dates without a time of day.

    Returns:
        One visit for each record, or None if the table reader must parse the records.
    """
    if not records:
        return []
    if options.column or len(records) > MAX_FAST_PATH_RECORDS:
        return None
    keys = tuple(dict.fromkeys(key for record in records for key in record))
    new_positions: dict[str, tuple] = {}
    visits = []
    wall_clock_s = []
    try:
        key_by_field = _map_fields_to_keys(keys, tuple(dataset_columns.items()))
        clock = options.clock or infer_clock(key_by_field["time"])
        for record in records:
            row = _VisitSchema.model_validate({field: record.get(key) for field, key in key_by_field.items()})
            row_position = (row.latitude, row.longitude)
            known_position = get_position(row.venue)
            if known_position is None and new_positions.setdefault(row.venue, row_position) != row_position:
                return None  # the table reader chooses among the positions of a new venue
            position: Any = known_position or row_position
            if None in position or row_position.count(None) == 1:
                return None
            time_s, offset_min = _convert_to_utc(row.time, clock, options.timezone or find_timezone(*position))
            wall_clock_s.append(int(row.time.replace(tzinfo=UTC).timestamp()))
            visits.append(VisitRecord(row.user, row.venue, time_s, offset_min, *row_position, row.category))
    except UserError, ValueError, OverflowError:
        return None
    return None if are_dates(np.array(wall_clock_s), expects_dates) else visits


@lru_cache(maxsize=64)
def _map_fields_to_keys(keys: tuple, dataset_columns: tuple[tuple[str, str], ...]) -> dict[str, Any]:
    """Return the key of each field, or raise `ValueError` unless the keys map to fields one to one."""
    mapping = map_columns("", list(map(str, keys)), dict(dataset_columns), VISIT_ALIASES)
    if (
        mapping.ambiguous_columns
        or "time" not in mapping.column_indices
        or sorted(mapping.column_indices.values()) != [*range(len(keys))]
    ):
        raise ValueError("expected exactly one key for each field")
    return {field: keys[index] for field, index in mapping.column_indices.items()}


def _convert_to_utc(timestamp: datetime, clock: str | None, timezone: str) -> tuple[int, int]:
    """Return the Unix time in seconds and the UTC offset in minutes, or raise `ValueError` if out of range."""
    wall_clock_s = int(timestamp.replace(tzinfo=UTC).timestamp())
    offset = timestamp.utcoffset()
    offset_min = int(offset.total_seconds()) // 60 if offset else 0
    if abs(offset_min) > MAX_OFFSET_MINUTES or not MIN_TIMESTAMP_S <= wall_clock_s < MAX_TIMESTAMP_S:
        raise ValueError("the timestamp or its UTC offset is out of range")
    if offset_min:
        return wall_clock_s - 60 * offset_min, offset_min
    is_local = clock == "local" or (offset is None and clock != "utc")
    time_s = convert_time_to_utc(wall_clock_s, timezone) if is_local else wall_clock_s
    return time_s, get_utc_offset(time_s, timezone)
