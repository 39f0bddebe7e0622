"""Builds, from a request's users, time and position, the same kind of queries that evaluation ranks."""

import time as clock
from datetime import UTC, datetime, timedelta
from typing import Literal

import numpy as np

from recbole_stgcan.data.queries import REQUEST_VENUE, QueryBatch
from recbole_stgcan.data.snapshot import Snapshot
from recbole_stgcan.data.store import InteractionStore
from recbole_stgcan.data.units import PRESENT_S
from recbole_stgcan.data.venues import convert_to_cartesian
from recbole_stgcan.dataset_prep.records import VisitRecord
from recbole_stgcan.dataset_prep.timezones import EPOCH, convert_time_to_utc, find_timezone, get_utc_offset
from recbole_stgcan.ranking.filters import POSITION_TOLERANCE_KM

VIRTUAL_VISIT_AGE_S = 15 * 60  # a request's position was reached this long before the request's time

type RequestTime = datetime | Literal["now"]


def build_next_visit_queries(snapshot: Snapshot, users: np.ndarray, gap_s: int) -> QueryBatch:
    """Return a live query for each user index, timed `gap_s` after the last visit or at its stay's end."""
    checkins = snapshot.checkins
    last_row = checkins.user.searchsorted(users, side="right") - 1
    time_s = checkins.time_s[last_row] + np.maximum(checkins.stay_s[last_row], gap_s)
    return QueryBatch(last_row, time_s, checkins.offset_min[last_row], np.ones(len(users), bool))


def build_timed_queries(
    snapshot: Snapshot, users: np.ndarray, time: RequestTime, timezone: str | None
) -> tuple[np.ndarray, QueryBatch]:
    """Build queries at a given time.

    Args:
        snapshot: The visits and venues.
        users: [U] user indices.
        time: The time. One without an offset is local to each user.
        timezone: The dataset's time zone, or None to look up that of each user's last venue.

    Returns:
        Whether each user has an earlier visit [U], and a query for each user who has.
    """
    checkins = snapshot.checkins
    now_s = get_now_s()
    starts, stops = (checkins.user.searchsorted(users, side).tolist() for side in ("left", "right"))
    has_history = np.zeros(len(users), bool)
    queries = []
    for index, (start, stop) in enumerate(zip(starts, stops, strict=True)):
        visit_s = checkins.time_s[start:stop]
        row = stop - 1
        if time != "now":
            clock_s = visit_s if time.tzinfo else visit_s + 60 * checkins.offset_min[start:stop].astype(int)
            if not len(earlier := np.flatnonzero(clock_s <= _convert_to_seconds(time))):
                continue
            row = start + earlier[-1]
        venue = checkins.venue[row]
        last_s = int(checkins.time_s[row])
        zone = timezone or find_timezone(snapshot.venue_table.latitude[venue], snapshot.venue_table.longitude[venue])
        # The zone supplies daylight saving. Where the data's own offset disagrees with the zone, the data wins.
        correction_min = int(checkins.offset_min[row]) - get_utc_offset(last_s, zone)
        # For "now", a visit in this second, or from a fast clock, belongs to the history.
        query_s = max(now_s, last_s + 1) if time == "now" else max(_convert_to_utc(time, zone, correction_min), last_s)
        # A visit in the query's own second is the target, and not part of the history.
        if history_length := visit_s.searchsorted(query_s):
            has_history[index] = True
            queries.append((start + history_length - 1, query_s, get_utc_offset(query_s, zone) + correction_min))
    last_row, time_s, offset_min = np.array(queries, np.int64).reshape(-1, 3).T
    return has_history, QueryBatch(last_row, time_s, offset_min.astype(np.int16), np.zeros(len(queries), bool))


def add_virtual_visit(
    overlay: InteractionStore, user: str, latitude: float, longitude: float, time: RequestTime | None
) -> datetime | None:
    """Add a virtual visit of `user` at a position, for one request.

    The position becomes the closed venue `REQUEST_VENUE`. If one of the user's visited venues is there, the visit is to
    that venue instead, which is more predictive of the next visit. No other known venue is used: it may be another
    user's home, which a visit would make eligible.

    Args:
        overlay: The request's overlay of the data.
        user: The user id.
        latitude: The latitude in degrees.
        longitude: The longitude in degrees.
        time: The request's time, or None for just after the end of the log.

    Returns:
        The time of the query, or None if the request has none.
    """
    zone = overlay.options.timezone or find_timezone(latitude, longitude)
    query_s = _convert_to_utc(time, zone) if isinstance(time, datetime) else None
    history = overlay.get_visits_before(user, PRESENT_S if query_s is None else query_s)
    last_s, last_venue = history[0] if history else (0, None)
    if time == "now":
        query_s = max(get_now_s(), last_s + 1)
    arrival_s = max(overlay.end_s if query_s is None else query_s - VIRTUAL_VISIT_AGE_S - 1, last_s) + 1
    overlay.upsert_venues({REQUEST_VENUE: {"latitude": latitude, "longitude": longitude, "closed": True}})
    venues = list(dict.fromkeys([REQUEST_VENUE, *(venue for _, venue in history)]))
    point_km = convert_to_cartesian(*np.array([overlay.get_position(venue) for venue in venues]).T)
    is_near = np.linalg.norm(point_km[1:] - point_km[0], axis=1) <= POSITION_TOLERANCE_KM
    if (venue := venues[1 + is_near.argmax()] if is_near.any() else REQUEST_VENUE) != last_venue:
        overlay.virtual_visit = VisitRecord(
            user, venue, arrival_s, get_utc_offset(arrival_s, zone), latitude, longitude, None
        )
        query_s = query_s and max(query_s, arrival_s + 1)
    return None if query_s is None else EPOCH + timedelta(seconds=query_s)


def _convert_to_utc(time: datetime, zone: str, correction_min: int = 0) -> int:
    seconds = _convert_to_seconds(time)
    return seconds if time.tzinfo else convert_time_to_utc(seconds - 60 * correction_min, zone)


def _convert_to_seconds(time: datetime) -> int:
    """Return the Unix time of `time`, reading one without an offset as UTC."""
    return int((time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp())


def get_now_s() -> int:
    """Return the next whole second, since a query reads only strictly earlier visits."""
    return int(clock.time()) + 1
