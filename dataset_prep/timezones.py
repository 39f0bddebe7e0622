"""Time zone lookup, and conversion between local time and UTC.

Times are seconds since 1970, and a UTC offset is the number of minutes by which local time is ahead of UTC. The scalar
functions define each rule, and the array functions apply them.
"""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import cache
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import tzfpy
from numpy.typing import ArrayLike

type Timezones = str | pd.Categorical  # one IANA zone name for all times, or one for each time

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)  # on Windows, `datetime.fromtimestamp` rejects negative values
_DAY_S = 86_400
_load_timezone = cache(ZoneInfo)  # the cache of `ZoneInfo` holds only eight zones


def find_timezone(latitude: float, longitude: float) -> str:
    """Return the IANA name of the time zone at a position in degrees, or "UTC" if it is NaN or out of range."""
    return (abs(latitude) <= 90 and abs(longitude) <= 180 and tzfpy.get_tz(longitude, latitude)) or "UTC"


def get_utc_offset(utc_s: int, timezone: str) -> int:
    """Return the UTC offset of `timezone`, in minutes, at the instant `utc_s`."""
    offset = (EPOCH + timedelta(seconds=utc_s)).astimezone(_load_timezone(timezone)).utcoffset()
    return (offset or timedelta()) // timedelta(minutes=1)


def convert_time_to_utc(local_s: int, timezone: str) -> int:
    """Return the UTC seconds of the wall-clock time `local_s` in `timezone`.

    A time that is repeated or skipped by a transition uses the offset before that transition.
    """
    return int((datetime(1970, 1, 1, tzinfo=_load_timezone(timezone)) + timedelta(seconds=local_s)).timestamp())


def find_timezones(latitudes: ArrayLike, longitudes: ArrayLike) -> pd.Categorical:
    """Return the time zone name at each position, as defined by `find_timezone`."""
    return pd.Categorical(
        list(map(find_timezone, np.ravel(latitudes).tolist(), np.ravel(longitudes).tolist(), strict=True))
    )


def get_utc_offsets(utc_s: ArrayLike, timezones: Timezones) -> np.ndarray:
    """Return the UTC offset in minutes at each instant of `utc_s`, as defined by `get_utc_offset`."""
    return _evaluate_by_day(get_utc_offset, np.ravel(utc_s).astype(np.int64), timezones)


def convert_times_to_utc(local_s: ArrayLike, timezones: Timezones) -> tuple[np.ndarray, np.ndarray]:
    """Return the UTC seconds and offsets of the wall-clock times `local_s`, as defined by `convert_time_to_utc`."""
    time_s = np.ravel(local_s).astype(np.int64)
    utc_s = time_s + _evaluate_by_day(
        lambda second, zone: convert_time_to_utc(second, zone) - second, time_s, timezones
    )
    return utc_s, get_utc_offsets(utc_s, timezones)


def _evaluate_by_day(get_offset: Callable[[int, str], int], time_s: np.ndarray, timezones: Timezones) -> np.ndarray:
    """Return `get_offset(time, zone)` for each time.

    An offset changes at most once a day, so it is evaluated at both ends of each distinct (day, zone) pair, and for
    individual times only on a day with a transition.
    """
    zones = pd.Categorical([timezones]) if isinstance(timezones, str) else timezones
    names = zones.categories.tolist()
    time_s = np.clip(time_s, -(2**35), 2**37)  # within the range of `datetime`
    inverse, keys = pd.factorize(time_s // _DAY_S * len(names) + zones.codes)
    pairs = [divmod(key, len(names)) for key in keys.tolist()]
    start_offsets, end_offsets = (
        np.array([get_offset(day * _DAY_S + second, names[code]) for day, code in pairs], np.int64)
        for second in (0, _DAY_S - 1)
    )
    offsets = start_offsets[inverse]
    for row in np.flatnonzero((start_offsets != end_offsets)[inverse]):
        offsets[row] = get_offset(int(time_s[row]), names[pairs[inverse[row]][1]])
    return offsets
