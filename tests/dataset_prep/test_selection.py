"""`since`, `until` and `bbox` equal a naive row-by-row filter that is applied to the source."""

import json
from datetime import date, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest

import recbole_stgcan
from recbole_stgcan.dataset_prep.manifest import get_dropped_row_counts, read_manifest
from recbole_stgcan.errors import UserError
from tests.support import simulate_small_log

VENUES = {
    "tokyo": (35.5, 139.5, "Asia/Tokyo"),
    "new york": (40.75, -74.0, "America/New_York"),
    "suva": (-18.125, 178.45, "Pacific/Fiji"),
    "apia": (-13.85, -171.75, "Pacific/Apia"),
}
TIME_FORMATS = {
    "utc": lambda time: time.astimezone(ZoneInfo("UTC")).isoformat(),
    "local": lambda time: time.replace(tzinfo=None).isoformat(),
    "offset": lambda time: time.isoformat(),
}


def generate_visits():
    """Return hourly visits, with aware local times, around New York's change to daylight saving time."""
    random = np.random.default_rng(0)
    start_time = datetime.fromisoformat("2013-03-09T00:00Z")
    return [
        {
            "user_id": f"u{random.integers(6)}",
            "venue_id": venue,
            "time": (start_time + timedelta(hours=hour)).astimezone(ZoneInfo(zone)),
            "latitude": latitude,
            "longitude": longitude,
        }
        for hour in range(70)
        for venue, (latitude, longitude, zone) in VENUES.items()
    ]


def is_selected(visit, since="1990-01-01", until="2090-01-01", bbox="-180,-90,180,90"):
    def is_before(text):
        bound = datetime.fromisoformat(text)
        return (visit["time"] if bound.tzinfo else visit["time"].replace(tzinfo=None)) < bound

    west, south, east, north = map(float, bbox.split(","))
    is_in_box = west <= visit["longitude"] + 360 * (visit["longitude"] < west) <= east + 360 * (east < west)
    return is_before(until) and not is_before(since) and is_in_box and south <= visit["latitude"] <= north


def build_table(visits, time_format):
    return pd.DataFrame([visit | {"time": TIME_FORMATS[time_format](visit["time"])} for visit in visits])


@pytest.mark.parametrize(
    ("time_format", "selection"),
    [
        *((name, {"since": "2013-03-10", "until": "2013-03-11T05:00"}) for name in TIME_FORMATS),
        *((name, {"since": "2013-03-10T00:00Z", "until": "2013-03-11T05:00+09:00"}) for name in TIME_FORMATS),
        ("utc", {"bbox": "-74,35.5,139.5,40.75"}),
        ("utc", {"bbox": "170,-20,-170,0", "until": "2013-03-11"}),
    ],
)
def test_selection_equals_naive_filter_of_source(convert_source, time_format, selection):
    visits = generate_visits()
    expected_visits = [visit for visit in visits if is_selected(visit, **selection)]
    assert 0 < len(expected_visits) < len(visits)
    options = {"min_user_checkins": 5, "merge_within_minutes": 90}
    expected = convert_source(build_table(expected_visits, time_format), **options)
    assert convert_source(build_table(visits, time_format), **selection, **options) == expected


def test_naive_bound_uses_timezone_option(load_tables, visits):
    assert len(load_tables(visits, until="2012-04-04", timezone="UTC").inter) == 1
    with pytest.raises(UserError, match=r"--until=2012-04-04 selects none of 30 rows.*2012-04-03 to 2012-04-19"):
        load_tables(visits, until="2012-04-04")


def test_bbox_uses_venue_table_and_drops_unvisited_venues_outside(load_tables, visits, venues):
    venues.loc[venues["venue_id"] == "v0", "latitude"] = 34.0
    venues.loc[100] = ["inside", 35.5, 139.5, "Bar"]
    venues.loc[101] = ["outside", 34.5, 139.5, "Bar"]
    files = load_tables(visits, venue_source=venues, bbox=[139, 35, 140, 36])
    assert set(files.gps["item_id"]) == {"v1", "v2", "v3", "v4", "inside"}
    assert len(files.inter) == (visits["venue_id"] != "v0").sum()


def test_manifest_records_selection_steps(create_dataset, visits):
    options = {"since": date(2012, 4, 5), "until": datetime(2012, 4, 15, tzinfo=timezone(timedelta(hours=9)))}
    manifest = read_manifest(create_dataset(visits, **options, bbox="139.5,35,139.6,36"))
    assert [(step["step"], step["checkins"]) for step in manifest["steps"][:5]] == [
        ("read", 30),
        ("readable", 30),
        ("since 2012-04-05", 28),
        ("until 2012-04-15T00:00:00+09:00", 19),
        ("bbox 139.5,35,139.6,36", (visits["venue_id"][2:21] != "v4").sum()),
    ]
    assert get_dropped_row_counts(manifest) == {}
    assert "--since=2012-04-05" in manifest["note"]


@pytest.mark.slow
def test_stored_selection_applies_until_cleared(update_dataset, write_file, visits):
    path = write_file(visits)
    expected = read_manifest(update_dataset(path))
    assert expected["options"].keys().isdisjoint({"since", "until", "bbox", "query", "iterate_filter"})
    directory = update_dataset(since="2012-04-05", bbox="139,35,140,36")
    inode = directory.stat().st_ino
    assert update_dataset().stat().st_ino == inode
    assert read_manifest(directory)["files"] != expected["files"]
    actual = read_manifest(update_dataset(since="", bbox="", iterate_filter=False))
    assert (actual["files"], actual["options"]) == (expected["files"], expected["options"])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("since", "04/03/2012", "ISO 8601"),
        ("until", 2012, "ISO 8601"),
        ("bbox", "1,2,3", "WEST,SOUTH,EAST,NORTH"),
        ("bbox", "35,139,36,140", "SOUTH <= NORTH <= 90"),
        ("bbox", "139,36,140,35", "SOUTH <= NORTH"),
        ("bbox", "nan,35,140,36", "longitudes from -180 to 180"),
        ("bbox", "0,0,1,1", "extent is 139.5,35.5,139.625,35.5625"),
    ],
)
def test_invalid_selection_is_rejected(tmp_path, visits, name, value, message):
    with pytest.raises(UserError, match=f"--{name}.*{message}"):
        recbole_stgcan.prepare("mine", source=visits, data_path=tmp_path, **{name: value})


@pytest.mark.slow
def test_jobs_apply_selection(tmp_path):
    log = simulate_small_log()
    since = log["time"].quantile(0.3).isoformat()
    selection = {"source": log, "since": since, "dataset": "selected", "data_path": tmp_path}
    filtered = {"source": log[log["time"] >= since], "dataset": "filtered", "data_path": tmp_path}
    expected = recbole_stgcan.train("Habit", **filtered, output=tmp_path / "expected").result["test"]
    run = recbole_stgcan.train("Habit", **selection, output=tmp_path / "actual")
    assert run.result["test"] == expected
    assert run.dataset_manifest["options"]["since"] == since
    recbole_stgcan.compare("Habit", **selection, output=tmp_path / "comparison")
    (result_path,) = tmp_path.glob("comparison/Habit*/result.json")
    assert json.loads(result_path.read_text())["test"] == expected
    predictions = recbole_stgcan.export(model="Habit", **selection, output=tmp_path / "export") / "predictions.jsonl"
    scored = recbole_stgcan.score(predictions=predictions, **selection)
    assert scored["test"]["recall@10"] == expected["recall@10"]
    with pytest.raises(UserError, match="--since has no effect on a run"):
        recbole_stgcan.evaluate(run.folder, later=log, since=since)
