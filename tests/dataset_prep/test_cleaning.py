"""The cleaning steps, and the parity of the readers for added visits."""

import itertools
from collections import Counter
from datetime import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recbole_stgcan.dataset_prep.additions import read_visit_tables, read_visits
from recbole_stgcan.dataset_prep.options import PrepareOptions
from recbole_stgcan.dataset_prep.records import parse_records_fast
from recbole_stgcan.dataset_prep.stays import find_stays


def test_duplicates_are_dropped_and_repeat_visits_kept(visits, load_tables):
    visit_one_second_later = visits[:1].assign(time=visits.time[0] + pd.Timedelta(seconds=1))
    table = pd.concat([visits, visits[:2], visit_one_second_later])
    assert len(load_tables(table).inter) == 31
    assert len(load_tables(table, keep_duplicates=True).inter) == 33


def test_frequency_filter_runs_once_over_venues_then_users(visits, load_tables):
    table = visits[:7].assign(user_id=list("aabbccd"), venue_id=list("xxxyzwy"))
    files = load_tables(table, min_venue_checkins=2, min_user_checkins=2)
    assert list(files.inter.user_id) == list("aabb")
    assert list(files.gps.item_id) == ["x", "y"]  # y has one visit left, so a second pass would drop it
    assert [step["checkins"] for step in files.manifest["steps"]] == [7, 7, 7, 5, 4]


def test_venue_gets_most_frequent_position_and_category(visits, load_tables):
    table = visits[:7].assign(
        venue_id=list("xxxxyyy"),
        latitude=[35.1, 35.4, 35.4, 35.2, 35.9, 35.1, 35.5],
        longitude=139.5,
        category=["Bar", "Gym", "Gym", "", "", "", ""],
    )
    files = load_tables(pd.concat([table, visits[7:9].assign(venue_id="z", latitude=35.0, longitude=139.5)]))
    assert files.gps.latitude.tolist()[:2] == [35.4, 35.5]
    assert files.item.category.tolist()[:2] == ["Gym", "unknown"]


def test_held_out_rows_do_not_change_venue_attributes(visits, load_tables):
    late_visits = visits[24:].assign(venue_id=["v4"] * 3 + ["new"] * 3, latitude=[36.0] * 4 + [37.0] * 2)
    files = load_tables(
        pd.concat(
            [visits[:24].replace({"venue_id": {"v4": "v0"}}).drop(4), visits[4:5], late_visits.assign(category="Zoo")]
        )
    )
    venues = files.gps.merge(files.item).set_index("item_id")
    assert venues.loc["v4", ["latitude", "category"]].tolist() == [visits.latitude[4], "Bar"]
    assert venues.latitude["new"] == 36


def test_output_is_independent_of_row_order(visits, convert_source):
    first = visits.assign(utc_offset=540)
    second = visits.assign(utc_offset=480, latitude=35.1, category="Zoo")
    table = pd.concat([first, second, first.assign(venue_id="other")])
    for seed in range(3):
        assert convert_source(table.sample(frac=1, random_state=seed)) == convert_source(table)


def test_simultaneous_visits_are_not_ordered_by_id(visits, load_tables):
    inter = load_tables(pd.concat([visits.assign(venue_id="a"), visits.assign(venue_id="b")])).inter
    assert inter.equals(inter.sort_values(["user_id", "timestamp"], kind="stable"))
    assert 8 <= (inter.item_id[::2] == "a").sum() <= 22


def test_utc_offset_precedence_is_row_then_option_then_venue(visits, load_tables):
    table = visits[:2].assign(user_id="u", time="2012-04-03 12:00", utc_offset=[-60, None])
    noon_s = 1333454400
    for timezone, minutes in (("Asia/Kolkata", 330), (None, 540)):
        inter = load_tables(table, timezone=timezone).inter
        assert inter[["timestamp", "utc_offset"]].to_numpy().tolist() == [
            [noon_s - minutes * 60, minutes],
            [noon_s + 3600, -60],
        ]


def create_position_lookup(files):
    return {venue: (latitude, longitude) for venue, latitude, longitude in files.gps.to_numpy()}.get


def test_added_visits_are_parsed_like_dataset(visits, load_tables, write_file):
    files = load_tables(visits)
    visits["time"] = visits.time.dt.tz_convert("Asia/Tokyo").dt.tz_localize(None)
    added = read_visits(
        write_file(visits[["user_id", "venue_id", "time"]][::-1]), PrepareOptions(), create_position_lookup(files)
    )
    assert sorted(list(visit[:4]) for visit in added.visits) == sorted(files.inter.to_numpy().tolist())


def test_new_venue_position_determines_timezone(visits, load_tables, write_file):
    source = write_file("user,venue,time,lat,lon\n9,new,2012-05-01 10:00,40.7,-74.0\n9,lost,2012-05-02 10:00,,\n")
    added = read_visits(source, PrepareOptions(), create_position_lookup(load_tables(visits))).visits
    assert [(visit.venue, visit.offset_min, visit.latitude) for visit in added] == [
        ("new", -240, 40.7),
        ("lost", 0, None),
    ]


LOCAL_TIMES = st.datetimes(datetime(1979, 12, 31), datetime(2100, 1, 2)) | st.sampled_from(
    [datetime(2021, 3, 14, 2, 30), datetime(2021, 11, 7, 1, 30)]  # nonexistent and ambiguous in New York
)
RECORDS = st.fixed_dictionaries(
    {
        "user": st.sampled_from(["7", 7, 7.0, "7.0", " 7", "é", "007", "a\tb", "1e+18", True, None]),
        "venue": st.sampled_from(["known", "known", "new", 3]),
        "time": st.builds("{}{}".format, LOCAL_TIMES, st.sampled_from(["", "", "Z", "+00:00", "+05:45", "-04:00"]))
        | LOCAL_TIMES
        | st.integers(10**9, 2 * 10**9),
    },
    optional={"category": st.sampled_from(["Bar", " Bar", None, 4])},
).map(lambda record: record | {"lat": 35.5, "lon": 139.5})


@pytest.mark.slow
@settings(max_examples=300)
@given(
    st.lists(RECORDS, min_size=1, max_size=2),
    st.sampled_from([{}, {"clock": "utc"}, {"clock": "local"}, {"timezone": "Europe/Paris"}]),
)
def test_fast_path_matches_table_reader(records, options):
    options = PrepareOptions(max_dropped_share=0, **options)
    get_position = {"known": (40.7, -74.0)}.get
    if (fast_path_visits := parse_records_fast(records, options, get_position, {})) is not None:
        assert fast_path_visits == read_visit_tables(records, options, get_position).visits


def test_typical_record_uses_fast_path():
    record = {"user": 7, "venue": "a", "time": "2012-04-03T18:00:09+09:00", "latitude": 35.5, "longitude": 139.5}
    assert parse_records_fast([record], PrepareOptions(), {}.get, {}) == [
        ("7", "a", 1333443609, 540, 35.5, 139.5, None)
    ]


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 300), st.integers(0, 2)), min_size=1), st.integers(0, 60))
def test_find_stays_matches_reference(log, minutes):
    log = sorted(log)
    user, minute, venue = np.array(log).T
    continues_stay = [
        previous[::2] == current[::2] and current[1] - previous[1] < minutes
        for previous, current in itertools.pairwise(log)
    ]
    starts, _ = find_stays(user, venue, 60 * minute, 60 * minute, minutes)
    assert starts.tolist() == [
        row for row, is_continuation in enumerate([False, *continues_stay]) if not is_continuation
    ]


def compute_naive_k_core(pairs, min_user_count, min_venue_count):
    """Remove one offending (user, venue) pair at a time, until none remains."""
    pairs = list(pairs)
    while True:
        user_counts = Counter(user for user, _ in pairs)
        venue_counts = Counter(venue for _, venue in pairs)
        rare = [
            pair for pair in pairs if user_counts[pair[0]] < min_user_count or venue_counts[pair[1]] < min_venue_count
        ]
        if not rare:
            return sorted(pairs)
        pairs.remove(rare[0])


@pytest.mark.parametrize("seed", range(3))
def test_iterate_filter_matches_naive_k_core(seed, load_tables):
    ids = np.random.default_rng(seed).integers(60, size=(250, 2)).astype(str)
    log = pd.DataFrame(ids, columns=["user", "venue"]).assign(time=1677661200 + np.arange(250), lat=52.5, lon=13.4)
    options = {"min_user_checkins": 4, "min_venue_checkins": 3}
    files = load_tables(log, iterate_filter=True, **options)
    one_pass = load_tables(log, **options)
    actual = sorted(zip(files.inter["user_id"], files.inter["item_id"], strict=True))
    assert actual == compute_naive_k_core(map(tuple, ids), 4, 3)
    assert files.manifest["steps"][-1]["checkins"] == len(actual) < len(one_pass.inter)
    assert files.manifest["options"]["iterate_filter"]
    assert "iterate_filter" not in one_pass.manifest["options"]
