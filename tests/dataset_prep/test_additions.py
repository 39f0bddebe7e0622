"""Tests of the readers for added visits and venues: unknown keys, and the public and private flags."""

import pandas as pd
import pytest

from recbole_stgcan import UserError, prepare
from recbole_stgcan.dataset_prep.additions import read_venues, read_visits
from recbole_stgcan.dataset_prep.options import PrepareOptions
from recbole_stgcan.dataset_prep.record_keys import select_visit_keys
from recbole_stgcan.dataset_prep.simulate import simulate_city

VISIT = {"user": "7", "venue": "a", "time": "2024-01-01T10:00:00+09:00", "latitude": 35.5, "longitude": 139.5}


def parse_visits(source, **options):
    return read_visits(source, PrepareOptions(**options), {}.get).visits


def parse_venues(source):
    return {venue: attributes for venue, attributes, _ in read_venues(source, PrepareOptions(), {})}


@pytest.mark.parametrize("convert", [list, pd.DataFrame, lambda rows: rows[0], lambda rows: pd.Series(rows[0])])
@pytest.mark.parametrize("visit", [VISIT, VISIT | {"latitude": "35.5"}], ids=["fast path", "table reader"])
def test_unused_visit_key_is_logged(visit, convert, caplog):
    expected = parse_visits(convert([visit]))
    assert caplog.messages == []
    assert parse_visits(convert([visit | {"event": "dismiss"}])) == expected
    assert ["'event'" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("keys", "column"),
    [
        ({"user": "7", "geometry": "POINT (139.5 35.5)"}, None),
        ({"patron": "7", "lat": 35.5, "lng": 139.5}, "user=patron"),
        ({"patron": "7", "lat": 35.5, "lng": 139.5}, "user=3"),
    ],
)
def test_aliased_configured_and_point_keys_are_used(keys, column, caplog):
    assert parse_visits([{"venue": "a", "time": VISIT["time"]} | keys], column=column) == parse_visits([VISIT])
    assert caplog.messages == []


def test_distinct_extra_keys_never_become_columns(monkeypatch):
    records = [VISIT | {f"extra_{index}": 1} for index in range(2001)]  # too many for the fast path
    assert select_visit_keys(records, {}) == ([VISIT] * 2001, [f"extra_{index}" for index in range(2001)])
    shapes = []

    def create_table(rows):
        shapes.append((table := pd.DataFrame(rows, dtype=object)).shape)
        return [table]

    monkeypatch.setattr("recbole_stgcan.dataset_prep.additions.normalize_sources", create_table)
    assert len(parse_visits(records)) == 2001
    assert shapes == [(2001, len(VISIT))]


def test_distinct_spellings_of_one_field_are_limited():
    with pytest.raises(UserError, match="different keys"):
        parse_visits([VISIT | {"uid" + "_" * index: 1} for index in range(200)])


@pytest.mark.parametrize("convert", [list, pd.DataFrame])
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"public": True}, {"public": True}),
        ({"public": False}, {"public": False}),
        ({"private": True}, {"public": False}),
        ({"private": "yes", "public": "no"}, {"public": False}),
        ({"private": False}, {}),
        ({"private": False, "public": True}, {"public": True}),
        ({"private": None, "public": ""}, {}),
    ],
    ids=str,
)
def test_public_and_private_flags(flags, expected, convert):
    assert parse_venues(convert([{"venue": "a", "name": "A"} | flags])) == {"a": {"name": "A"} | expected}


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        ({"venue": "a", "public": True, "private": True}, "contradicts"),
        ({"venue": "a", "private": "maybe"}, "has private 'maybe'"),
        ({"venue": "a", "closd": True}, "Did you mean closed"),
        (pd.DataFrame({"venue": ["a"], "closd": True}), "no column with a venue attribute.*'closd'"),
        ({"venue": "a", "latitude": 51.1, "longitude": "east"}, "has longitude 'east'"),
        ({"venue": "a", "latitude": 51.1}, "has longitude ''"),
        ({"venue": "a", "latitude": 0, "longitude": 0}, r"\(0, 0\)"),
    ],
)
def test_invalid_venue_is_rejected(source, expected_message):
    with pytest.raises(UserError, match=expected_message):
        parse_venues(source)


def test_unused_venue_column_is_logged(caplog):
    assert parse_venues(pd.DataFrame({"venue": ["a"], "name": "A", "rating": 4})) == {"a": {"name": "A"}}
    assert "'rating'" in caplog.text


def test_prepared_venue_file_keeps_blank_flags_blank(tmp_path):
    log = simulate_city(users=10, venues=10, checkins=300, seed=1)
    venues = pd.DataFrame({"venue": log["venue_id"].unique()[:3].astype(str), "public": [True, False, None]})
    directory = prepare("city", source=log, places=venues, data_path=str(tmp_path))
    actual = parse_venues(directory / "city.place")
    assert [actual[venue].get("public") for venue in venues["venue"]] == [True, False, None]
