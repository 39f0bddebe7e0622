"""Evaluation of the venues' opening hours. Each schedule is evaluated once for each local minute."""

import re
from contextlib import suppress
from datetime import datetime, timedelta
from functools import cache, lru_cache
from importlib import resources
from threading import Lock
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary
from zoneinfo import ZoneInfo

import numpy as np

from recbole_stgcan.data.units import NEVER_S
from recbole_stgcan.data.venues import VenueTable
from recbole_stgcan.dataset_prep.timezones import find_timezone, get_utc_offset

_SOLAR_EVENT = re.compile("sunrise|sunset|dawn|dusk", re.IGNORECASE)
_HOLIDAY = re.compile("PH|SH", re.IGNORECASE)
_UNEVALUATED, _OPEN, _CLOSED = range(3)
MAX_CACHED_MINUTES = 512  # exceeds the number of time zones, so that the local minutes of one instant always fit


class _Schedule(NamedTuple):
    """Everything on which the state of a venue depends, apart from its local time."""

    expression: str
    timezone: str | None  # None unless the expression has a holiday or a solar event
    position: tuple[float, float] | None  # rounded to 0.1 degrees; None unless the expression has a solar event


class _ScheduleIndex:
    """Maps the venues of one table to schedules and time zones on first use, and caches the schedules' states."""

    def __init__(self, venue_count: int) -> None:
        self._is_assigned = np.zeros(venue_count, bool)
        self._schedule_index = np.zeros(venue_count, int)  # 0 for a venue that is unassigned or has no opening hours
        self._zone_index = np.zeros(venue_count, int)
        self._schedules = [_Schedule("", None, None)]
        self._index_by_schedule = {self._schedules[0]: 0}
        self._index_by_zone = {"UTC": 0}
        self._states = np.zeros((MAX_CACHED_MINUTES, 1), np.int8)  # [local minutes, schedules and free capacity]
        self._row_by_local_minute: dict[int, int] = {}
        self._minute = NEVER_S  # the Unix minute to which `_row_by_zone` applies
        self._row_by_zone = np.zeros(0, int)

    def compute_closed_mask(self, table: VenueTable, venues: np.ndarray, minute: int) -> np.ndarray:
        if len(unassigned := venues[~self._is_assigned[venues]]):
            self._assign_schedules(table, np.unique(unassigned))
        cells = self._find_cells(venues, minute)
        states = self._states.ravel()
        if len(unevaluated := cells[states[cells] == _UNEVALUATED]):
            local_minutes = list(self._row_by_local_minute)
            for cell in set(unevaluated.tolist()):
                row, index = divmod(cell, self._states.shape[1])
                is_closed = index > 0 and _is_schedule_closed(self._schedules[index], local_minutes[row])
                states[cell] = _CLOSED if is_closed else _OPEN
        return states[cells] == _CLOSED

    def get_cached_closed_mask(self, minute: int) -> np.ndarray:
        cells = self._find_cells(slice(None), minute)
        return self._states.take(cells) == _CLOSED

    def invalidate_venues(self, venues: list[int]) -> None:
        self._is_assigned[venues] = False
        self._schedule_index[venues] = 0

    def _find_cells(self, venues: np.ndarray | slice, minute: int) -> np.ndarray:
        """Return the flat index in `_states` of each of `venues` at the Unix `minute`."""
        if minute != self._minute or len(self._row_by_zone) < len(self._index_by_zone):
            local_minutes = [minute + get_utc_offset(60 * minute, zone) for zone in self._index_by_zone]
            rows = self._row_by_local_minute
            if len(rows) + len(set(local_minutes)) > MAX_CACHED_MINUTES:
                rows.clear()
                self._states[:] = _UNEVALUATED
            self._row_by_zone = np.array([rows.setdefault(local_minute, len(rows)) for local_minute in local_minutes])
            self._minute = minute
        cells = (self._row_by_zone * self._states.shape[1]).take(self._zone_index[venues])
        cells += self._schedule_index[venues]
        return cells

    def _assign_schedules(self, table: VenueTable, venues: np.ndarray) -> None:
        with_hours = venues[table.opening_hours[venues].astype(bool)]
        columns = table.opening_hours[with_hours], table.latitude[with_hours], table.longitude[with_hours]
        schedule_indices = []
        zone_indices = []
        for expression, latitude, longitude in zip(*(column.tolist() for column in columns), strict=True):
            zone = _find_cached_timezone(latitude, longitude)
            schedule_indices.append(self._get_or_add_schedule(expression, zone, latitude, longitude))
            zone_indices.append(self._index_by_zone.setdefault(zone, len(self._index_by_zone)))
        if len(self._schedules) > self._states.shape[1]:
            self._states = np.pad(self._states, ((0, 0), (0, len(self._schedules))))
        self._schedule_index[with_hours] = schedule_indices
        self._zone_index[with_hours] = zone_indices
        self._is_assigned[venues] = True

    def _get_or_add_schedule(self, expression: str, zone: str, latitude: float, longitude: float) -> int:
        has_solar_event, has_holiday = _classify_expression(expression)
        position = (round(latitude, 1), round(longitude, 1)) if has_solar_event else None
        schedule = _Schedule(expression, zone if has_solar_event or has_holiday else None, position)
        if schedule not in self._index_by_schedule:
            self._index_by_schedule[schedule] = len(self._schedules)
            self._schedules.append(schedule)
        return self._index_by_schedule[schedule]


_indexes = WeakKeyDictionary[VenueTable, _ScheduleIndex]()
_lock = Lock()  # batches run in threads
# A model without an appendable index gets a new venue table after every change.
_find_cached_timezone = lru_cache(maxsize=1 << 17)(find_timezone)


def compute_closed_mask(venue_table: VenueTable, venues: np.ndarray, time_s: np.ndarray) -> np.ndarray:
    """Compute which venues are closed according to their `opening_hours`, in the time zone of their position.

    A venue without opening hours, or whose state is "unknown", is not closed.

    Args:
        venue_table: The venues' attributes.
        venues: [B, C] or [1, C] venues.
        time_s: [B] Unix times.

    Returns:
        [B, C] booleans.
    """
    is_closed = np.zeros((len(time_s), venues.shape[1]), bool)
    minutes = time_s // 60
    with _lock:
        index = _get_schedule_index(venue_table)
        for minute in set(minutes.tolist()):
            rows = minutes == minute
            row_venues = venues if len(venues) == 1 else venues[rows]
            is_closed[rows] = index.compute_closed_mask(venue_table, row_venues, minute)
    return is_closed


def get_cached_closed_mask(venue_table: VenueTable, time_s: int) -> np.ndarray:
    """Return the venues [venues] that earlier evaluations prove to be closed at `time_s`. It evaluates nothing."""
    with _lock:
        return _get_schedule_index(venue_table).get_cached_closed_mask(time_s // 60)


def invalidate_opening_hours(venue_table: VenueTable, venues: list[int]) -> None:
    """Discard the schedules and time zones of `venues`. Call this after `venue_table.set_venue`."""
    with _lock:
        if venues and venue_table in _indexes:
            _indexes[venue_table].invalidate_venues(venues)


def _get_schedule_index(venue_table: VenueTable) -> _ScheduleIndex:
    if venue_table not in _indexes:
        _indexes[venue_table] = _ScheduleIndex(len(venue_table))
    return _indexes[venue_table]


def _is_schedule_closed(schedule: _Schedule, local_minute: int) -> bool:
    local_time = datetime(1970, 1, 1) + timedelta(minutes=local_minute)
    return _parse_schedule(*schedule).is_closed(local_time)


@lru_cache(maxsize=1 << 16)
def _classify_expression(expression: str) -> tuple[bool, bool]:
    """Return whether `expression` has a solar event, and whether it has a holiday."""
    return bool(_SOLAR_EVENT.search(expression)), bool(_HOLIDAY.search(expression))


@lru_cache(maxsize=1 << 16)
def _parse_schedule(expression: str, timezone: str | None, position: tuple[float, float] | None) -> Any:
    from opening_hours import OpeningHours, UnknownCountryError  # type: ignore[attr-defined]  # not in its stubs

    options: dict[str, Any] = {"auto_country": False}
    if timezone and position:
        options |= {"coords": position, "timezone": ZoneInfo(timezone)}
    if timezone and _HOLIDAY.search(expression):
        with suppress(UnknownCountryError):  # The library has no holiday calendar for that country.
            return OpeningHours(expression, country=_load_countries().get(timezone), **options)
    return OpeningHours(expression, **options)


@cache
def _load_countries() -> dict[str, str]:
    """Return the ISO 3166 code of the country of each IANA time zone."""
    lines = (resources.files("tzdata.zoneinfo") / "zone.tab").read_text("utf-8").splitlines()
    return {fields[2]: fields[0] for line in lines if not line.startswith("#") and (fields := line.split("\t"))}
