"""An ambiguous source is read correctly, or rejected with a message that names the option to pass."""

import logging
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import recbole_stgcan
from recbole_stgcan.api.job_config import JobConfig
from recbole_stgcan.errors import UserError

CITIES = {"Asia/Kolkata": (12.97, 77.59), "America/New_York": (40.7, -74.0), "Asia/Tokyo": (35.7, 139.7)}


def create_daytime_log(zone="Asia/Kolkata", row_count=900):
    """Return a random log whose visits are between 07:00 and 23:00 local time."""
    rng = np.random.default_rng(0)
    latitude, longitude = CITIES[zone]
    venue = rng.integers(15, size=row_count)
    seconds = 86400 * rng.integers(40, size=row_count) + rng.integers(7 * 3600, 23 * 3600, row_count)
    time = (pd.Timestamp("2024-04-01") + pd.to_timedelta(seconds, "s")).tz_localize(zone)
    venue_columns = {
        "latitude": latitude + venue / 256,
        "longitude": longitude + venue % 4 / 128,
        "category": venue % 3,
    }
    return pd.DataFrame({"user": rng.integers(12, size=row_count), "venue": venue, "time": time, **venue_columns})


def convert_with_suggested_options(source, convert_source):
    """Assert that `source` is rejected, and convert it with the first options that the message suggests."""
    with pytest.raises(UserError) as error_info:
        convert_source(source)
    suggestion = re.search(r"--\S+[^\s;.,]( --\S+[^\s;.,])*", str(error_info.value))[0]
    pairs = [argument[2:].split("=", 1) for argument in suggestion.split()]
    return convert_source(source, **dict(pairs) | {"column": [value for key, value in pairs if key == "column"]})


def get_utc_times(log):
    return log.time.dt.tz_convert("UTC")


@pytest.mark.slow
@pytest.mark.parametrize("zone", CITIES)
def test_implausible_clock_is_rejected(zone, convert_source):
    log = create_daytime_log(zone)
    local_times = log.time.dt.tz_localize(None)
    for time in (
        get_utc_times(log).dt.tz_localize(None),
        local_times.dt.strftime("%FT%TZ"),
        local_times.dt.as_unit("s").astype("int64"),
    ):
        assert convert_with_suggested_options(log.assign(time=time), convert_source) == convert_source(log)
    assert (
        convert_source(log.assign(time=local_times))
        == convert_source(log.assign(time=get_utc_times(log)))
        == convert_source(log)
    )


def test_clock_check_skips_explicit_clock_and_small_log(load_tables, caplog):
    log = create_daytime_log().assign(time=lambda log: get_utc_times(log).dt.tz_localize(None))
    caplog.set_level(logging.INFO)
    assert len(load_tables(log, clock="local").inter) == 900
    assert len(load_tables(log[:30]).inter) == 30
    assert "Quietest local hours: 18:00 to 22:00" in caplog.text


@pytest.mark.parametrize(
    ("name", "is_utc"), [("checkoutClock", False), ("UTCTimeOffset", False), ("createdUtc", True), ("GMT time", True)]
)
def test_clock_is_inferred_from_whole_words_only(name, is_utc, convert_source):
    log = create_daytime_log(row_count=20)
    table = log.drop(columns="time").assign(**{name: (get_utc_times(log) if is_utc else log.time).dt.tz_localize(None)})
    assert convert_source(table, column=f"time={name}") == convert_source(log)


@pytest.mark.parametrize("has_offsets", [True, False])
def test_swapped_coordinates_are_rejected(has_offsets, convert_source):
    log = create_daytime_log()
    swapped = log.assign(
        latitude=log.longitude, longitude=log.latitude, time=log.time if has_offsets else get_utc_times(log)
    )
    assert convert_with_suggested_options(swapped, convert_source) == convert_source(log)


def test_ambiguous_columns_are_rejected_or_reported(convert_source, caplog):
    log = create_daytime_log(row_count=40)
    for table, field in (
        (log.rename(columns={"category": "Category_2"}).assign(POI_Type="Mall"), "category"),
        (log.rename(columns={"venue": "store"}).assign(item_id=log.index), "venue"),
    ):
        with pytest.raises(UserError, match=f"could each be the {field}"):
            convert_source(table)
    equivalent = log.rename(columns={"user": "member_id"}).assign(
        device_id=log.user + 50, username="x", category_id=log.index
    )
    assert convert_source(equivalent) == convert_source(log)
    assert "Override with" not in caplog.text
    assert convert_source(log.assign(subcategory=log.index)) == convert_source(log)
    assert "and not subcategory" in caplog.text


def test_headerless_file_requires_column_numbers(write_file, convert_source):
    log = create_daytime_log(row_count=60)
    source = write_file(log.to_csv(header=False, index=False))
    first_row = log.astype(str).iloc[0]
    assert convert_source(source, column={field: number for number, field in enumerate(log, 1)}) == convert_source(log)
    with pytest.raises(UserError, match="no header line"):
        convert_source(source, column=first_row.to_dict())
    snap_like = log.assign(time=get_utc_times(log))[["venue", "time", "latitude", "longitude", "user"]]
    assert convert_with_suggested_options(
        write_file(snap_like.to_csv(sep="\t", header=False, index=False)), convert_source
    ) == convert_source(log.drop(columns="category"))


def test_float_ids_are_normalized_or_rejected(write_file, convert_source):
    log = create_daytime_log(row_count=40)
    float_ids = log.astype({"user": float, "venue": float})
    assert (
        convert_source(write_file(float_ids))
        == convert_source([write_file(float_ids[:20], "a.csv"), write_file(log[20:], "b.csv")])
        == convert_source(log)
    )
    large_ids = log.assign(user=log.user + 1.7e18)
    for source in (
        large_ids,
        large_ids.astype({"user": object}),
        write_file(large_ids),
        log.assign(user=np.float32(log.user + 2e7)),
    ):
        with pytest.raises(UserError, match="rounded"):
            convert_source(source)


@pytest.mark.parametrize("id_format", ["{}", "{}.0"])
@pytest.mark.slow
def test_history_matches_float_formatted_user_id(id_format, write_file):
    log = create_daytime_log(row_count=90).assign(
        user=lambda log: log.user.map(id_format.format).where(log.user > 0, "guest")
    )
    history = write_file("user,venue,time\n7.0,2.0,2024-06-01 10:00\n")
    table = recbole_stgcan.recommend(source=log, history=history, radius_km=0.001)
    assert table[["user", "venue"]].to_numpy().tolist() == [[id_format.format(7), "2"]]


@pytest.mark.slow
def test_duplicates_are_kept_only_under_trajectory_protocol(tmp_path):
    log = create_daytime_log().sort_values("time", ignore_index=True)
    log = log.assign(split=np.repeat(["train", "valid", "test"], [700, 100, 100]), trajectory=log.time.dt.date)

    def train_and_get_result(name, source, protocol):
        options = {"data_path": str(tmp_path), "output": tmp_path / f"{name} {protocol}", "protocol": protocol}
        return recbole_stgcan.train("Habit", name, source=source, **options).result

    duplicated = pd.concat([log, log[800:]])
    assert "100 check-ins repeat" in train_and_get_result("repeated", duplicated, "trajectory")["dataset_note"]
    assert (
        train_and_get_result("repeated", duplicated, "leave_one_out")["test"]
        == train_and_get_result("plain", log, "leave_one_out")["test"]
    )


@pytest.mark.slow
def test_python_api_reports_dropped_rows(tmp_path, caplog):
    log = create_daytime_log().assign(user=lambda log: log.user.mask(log.index < 7))
    expected_counts = {"a missing id": 7}
    options = {"dataset": "mine", "source": log, "data_path": str(tmp_path)}
    assert recbole_stgcan.prepare(**options).dropped_rows == expected_counts
    assert [record.levelname for record in caplog.records if "Dropped 7" in record.message] == ["WARNING"]
    assert recbole_stgcan.train("Habit", **options, output=tmp_path / "run").result["dropped_rows"] == expected_counts
    assert recbole_stgcan.recommend(source=log).attrs["dropped_rows"] == expected_counts


@pytest.mark.slow
def test_concurrent_loads_with_same_name_get_own_data(tmp_path):
    def count_loaded_rows(row_count):
        request = JobConfig.from_arguments(
            "Habit",
            "mine",
            {"source": create_daytime_log(row_count=row_count), "data_path": str(tmp_path), "merge_within_minutes": 0},
        )
        return len(request.load_dataset(request.resolve_settings())[1].checkins)

    row_counts = [100, 200, 300, 400] * 3
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count_loaded_rows, row_counts)) == row_counts
