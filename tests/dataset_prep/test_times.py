"""Parsing of timestamps, and time zone conversion."""

from datetime import UTC, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recbole_stgcan.dataset_prep.time_parser import parse_times
from recbole_stgcan.dataset_prep.timezones import convert_times_to_utc, find_timezones, get_utc_offsets
from recbole_stgcan.errors import UserError

fast_settings = settings(max_examples=50, derandomize=True, deadline=None)
datetimes = st.datetimes(datetime(1990, 1, 1), datetime(2036, 1, 1)).map(
    lambda value: value.replace(microsecond=0, fold=0)
)
FORMATS = [
    "%Y-%m-%dT%H:%M:%S",
    "%Y/%m/%d %H:%M:%S.%f",
    "%Y年%m月%d日 %H:%M:%S",
    "%Y%m%d%H%M%S",
    "%d.%m.%Y %H:%M:%S",
    "%d/%m/%y, %I:%M:%S\u202f%p",
    "%d-%b-%Y %H:%M:%S",
    "%A, %B %d, %Y at %I:%M:%S %p",
    "%a %b %d %H:%M:%S %Y",
]


def parse_strings(values, date_order=None):
    return parse_times(pa.chunked_array([values], pa.string()), date_order, "log.csv")


def convert_to_epoch(local_time):
    return int(local_time.replace(tzinfo=UTC).timestamp())


@fast_settings
@given(st.lists(st.tuples(datetimes, st.sampled_from(FORMATS)), min_size=1, max_size=8))
def test_mixed_formats_are_parsed(cases):
    times = parse_strings([value.strftime(time_format) for value, time_format in cases], "dmy")
    assert times.wall_clock_s.tolist() == [convert_to_epoch(value) for value, _ in cases]
    assert times.is_valid.all()
    assert np.isnan(times.offset_minutes).all()


@fast_settings
@given(datetimes, st.integers(-48, 56), st.sampled_from(["%Y-%m-%d %H:%M:%S%z", "%a, %d %b %Y %H:%M:%S %z"]))
def test_utc_offsets_are_parsed(value, quarter_hours, time_format):
    times = parse_strings([value.replace(tzinfo=timezone(timedelta(minutes=15 * quarter_hours))).strftime(time_format)])
    assert (times.wall_clock_s[0], times.offset_minutes[0]) == (convert_to_epoch(value), 15 * quarter_hours)


def test_epoch_unit_is_detected():
    times = parse_strings(["1333476009", "1333476009.9", "1333476009123", "1333476009123456", "1333476009123456789"])
    assert set(times.wall_clock_s) == {1333476009}
    assert set(times.offset_minutes) == {0}


@pytest.mark.parametrize(
    "value",
    ["", "soon", "17", "201204031800", "2013-02-29", "2012-13-01", "2012-04-03 24:00", "2012-04-03 13:00 PM",
     "2012-04-03 10:00 EST", "2012-04-03 10:00+25:00", "9999-12-31", "1970-01-01", "31/31/2012"],
)  # fmt: skip
def test_invalid_time_is_flagged(value):
    assert not parse_strings([value]).is_valid[0]


def test_date_order_is_inferred_from_column():
    assert parse_strings(["03/04/2012", "13/04/2012"]).wall_clock_s[0] == convert_to_epoch(datetime(2012, 4, 3))
    assert parse_strings(["3/4/12", "4/13/12"]).wall_clock_s[0] == convert_to_epoch(datetime(2012, 3, 4))
    assert parse_strings(["12/04/03"], "ymd").wall_clock_s[0] == convert_to_epoch(datetime(2012, 4, 3))
    assert parse_strings(["04/04/2012"]).is_valid[0]
    with pytest.raises(UserError, match="--date_order=dmy or --date_order=ymd"):
        parse_strings(["13/04/12"])
    with pytest.raises(UserError, match="mixes orders"):
        parse_strings(["13/04/2012", "04/13/2012"])


@fast_settings
@given(st.lists(datetimes, min_size=3, max_size=3))
def test_timezone_conversion_matches_zoneinfo(local_times):
    zones = find_timezones([40.7, 28.6, -33.8], [-74.0, 77.2, 151.0])
    assert list(zones) == ["America/New_York", "Asia/Kolkata", "Australia/Sydney"]
    aware = [local_time.replace(tzinfo=ZoneInfo(zone)) for local_time, zone in zip(local_times, zones, strict=True)]
    assert convert_times_to_utc(np.array(local_times, "datetime64[s]"), zones)[0].tolist() == [
        value.timestamp() for value in aware
    ]


def test_daylight_saving_transitions():
    nonexistent, ambiguous = np.array(["2012-03-11T02:30", "2012-11-04T01:30"], "datetime64[s]")
    utc_s, offsets = convert_times_to_utc([nonexistent, ambiguous], "America/New_York")
    assert utc_s.tolist() == [
        convert_to_epoch(datetime(2012, 3, 11, 7, 30)),
        convert_to_epoch(datetime(2012, 11, 4, 5, 30)),
    ]
    assert offsets.tolist() == [-240, -240]
    assert get_utc_offsets(utc_s[1] + 3600, find_timezones(40.7, -74.0)).tolist() == [-300]


def test_ten_digit_date_and_hour_is_rejected():
    with pytest.raises(UserError, match="a date and an hour"):
        parse_strings(["2012040318", "2012113007"])
