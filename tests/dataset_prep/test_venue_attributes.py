"""Several categories for one venue, opening hours, closures and invalid positions in a venue table."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from recbole_stgcan import UserError
from recbole_stgcan.data.loading import build_dataset
from recbole_stgcan.data.store import InteractionStore
from recbole_stgcan.data.venues import Venue
from recbole_stgcan.dataset_prep.additions import read_venues, read_visits
from recbole_stgcan.dataset_prep.categories import parse_category_label
from recbole_stgcan.dataset_prep.options import PrepareOptions
from recbole_stgcan.index.policy import CategoryKind, EligibilityPolicy
from recbole_stgcan.storage.serialization import (
    compute_fingerprint,
    deserialize_dataset,
    serialize_arrays,
    serialize_vocabulary,
)

VISIT = {"user": "7", "venue": "a", "time": "2024-01-01T10:00:00+09:00", "latitude": 35.5, "longitude": 139.5}
HOURS = 'Mo-Fr 09:00-18:00; Sa 10:00-14:00 "by appointment"'


def parse_venues(source):
    return {venue: attributes for venue, attributes, _ in read_venues(source, PrepareOptions(), {})}


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"categories": "Restaurants, Pizza"}, ("Restaurants", "Pizza")),
        ({"categories": "Food, Beer, Wine & Spirits, Bar (a, b)"}, ("Food", "Beer, Wine & Spirits", "Bar (a, b)")),
        ({"categories": ["Park, big"]}, ("Park, big",)),
        ({"categories": [{"name": "Bar"}, {"name": "Pub", "primary": True}]}, ("Pub", "Bar")),
        ({"categories": {"primary": "cafe", "alternate": ["bar"]}}, ("cafe", "bar")),
        ({"category": "Pub", "categories": "Bar, Pub"}, ("Pub", "Bar")),
        ({"category": ["Bar", None, "a;b", "Bar"]}, ("Bar", "a;b")),
        ({"category": '["Bar", "Café"]'}, ("Bar", "Café")),
        ({"category": "['Bar', \"Men's Store\"]"}, ("Bar", "Men's Store")),
        ({"category": "['Bar' 'Home (private)']"}, ("Bar", "Home (private)")),
        ({"category": '{Bar,"Park, big"}'}, ("Bar", "Park, big")),
        ({"category": "[Bar, Pub]"}, ("Bar", "Pub")),
        ({"category": "cafe;bar"}, ("cafe", "bar")),
        ({"category": "Cafe | Bar"}, ("Cafe", "Bar")),
        *(({"category": name}, (name,)) for name in ("Park, big", "Gym / Fitness", "Food &amp; Drink", "[old] Bar")),
        *(({"category": blank}, ()) for blank in ([], "[]", r"\N")),
    ],
    ids=str,
)
def test_categories_are_parsed_in_venues_and_visits(attributes, expected):
    venue = parse_venues([{"venue": "a", "name": "A"} | attributes])["a"]
    (visit,) = read_visits([VISIT | attributes], PrepareOptions(), {}.get).visits
    assert parse_category_label(venue.get("category")) == parse_category_label(visit.category) == expected
    if expected:  # a label is read again from a journal or a prepared dataset
        assert parse_venues([{"venue": "a", "category": visit.category}])["a"]["category"] == visit.category


def test_commas_in_singular_column_separate_names_that_change_order():
    venues = parse_venues(pd.DataFrame({"venue": ["a", "b"], "category": ["Food, Pizza", "Pizza, Italian, Food"]}))
    assert parse_category_label(venues["a"]["category"]) == ("Food", "Pizza")


def test_arrow_list_column_keeps_all_categories():
    categories = pd.Series([["Bar", "Pub"], None], dtype=pd.ArrowDtype(pa.list_(pa.string())))
    venues = parse_venues(pd.DataFrame({"venue": ["a", "b"], "category": categories}))
    assert venues == {"a": {"category": '["Bar", "Pub"]'}, "b": {}}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (("Bar", "Home (private)"), CategoryKind.PRIVATE),
        (("Bar", "clinic"), CategoryKind.PRIVATE),
        (("Bar, Home (private)",), CategoryKind.PRIVATE),
        (("Italian", "Restaurants"), CategoryKind.PUBLIC),
        (("University", "Student Housing"), CategoryKind.UNKNOWN),
        (("Home, Garden & DIY",), CategoryKind.UNKNOWN),
    ],
)
def test_policy_classifies_all_categories(names, expected):
    assert EligibilityPolicy(1, frozenset({"Clinic"}))._classify_categories(names) == expected


@pytest.mark.slow
def test_categories_and_hours_survive_storage_and_updates(visits, load_tables):
    places = pd.DataFrame({"venue": ["v1", "v2"], "categories": ["Bar, Pizza", None], "opening_hours": [None, HOURS]})
    dataset = build_dataset(load_tables(visits, venue_source=places), None)
    plain_dataset = build_dataset(load_tables(visits), None)
    restored = deserialize_dataset(serialize_arrays(dataset), serialize_vocabulary(dataset), {}, is_temporal_split=True)
    table = restored.venue_table
    assert table.categories.list_ids() == plain_dataset.venue_table.categories.list_ids()
    assert table.category.tolist() == plain_dataset.venue_table.category.tolist()
    assert serialize_vocabulary(plain_dataset).keys() == {"users", "venues", "categories"}
    assert compute_fingerprint(restored) == compute_fingerprint(dataset)
    assert table.ids.id_by_index[table.match_categories(["pizza"])].tolist() == ["v1"]
    assert table.list_category_names() == ["Bar", "Café", "Gym", "Park, big", "Pizza"]
    assert table.opening_hours.tolist() == [None, None, None, HOURS, None, None]

    store = InteractionStore(restored)
    store.upsert_venues({"v1": {"category": "Bar"}, "v3": {"category": '["Spa", "Pizza"]', "opening_hours": "24/7"}})
    appendable_table = table.reserve_capacity()
    for venue in ("v1", "v3"):
        appendable_table.set_venue(table.ids.get_index(venue), store.get_venue(venue))
    for updated in (store.snapshot.venue_table, appendable_table):
        assert np.flatnonzero(updated.match_categories(["Pizza"])).tolist() == [4]
        assert updated[4] == Venue(*table[4][:2], '["Spa", "Pizza"]', opening_hours="24/7")
        assert updated.describe_venues(np.array([4]))["category"].tolist() == ["Spa"]


def test_invalid_opening_hours_name_the_venue():
    with pytest.raises(UserError, match="opening_hours 'nine to five' for venue b"):
        parse_venues([{"venue": "a", "opening_hours": HOURS}, {"venue": "b", "opening_hours": "nine to five"}])


@pytest.mark.parametrize(
    ("column", "closed_value", "open_value"),
    [
        ("is_open", 0, 1),
        ("active", "no", "yes"),
        ("permanently_closed", True, False),
        ("business_status", "CLOSED_PERMANENTLY", "OPERATIONAL"),
        ("date_closed", "2019-03-01", "9999-12-31"),
        ("closed_at", 1551398400, "0000-00-00 00:00:00"),
        ("closing_date", "13/03/2019", "2098-01-01"),
        ("closed", "1975-03-01", "false"),
    ],
)
def test_closure_columns_set_closed(column, closed_value, open_value):
    values = {"a": closed_value, "b": open_value, "c": None, "d": r"\N"}
    venues = parse_venues([{"venue": venue, "name": "A", column: value} for venue, value in values.items()])
    assert [attributes.get("closed") for attributes in venues.values()] == [True, False, None, None]


@pytest.mark.parametrize("column", ["is_open", "business_status", "date_closed"])
def test_invalid_closure_value_is_rejected(column):
    with pytest.raises(UserError, match="'soon' for venue a"):
        parse_venues([{"venue": "a", column: "soon"}])


@pytest.mark.parametrize("attributes", [{"open": False}, {"status": "closed"}], ids=str)
def test_bare_open_and_status_apply_only_in_tables(attributes):
    records = [{"venue": "a"} | attributes]
    assert parse_venues(pd.DataFrame(records)) == {"a": {"closed": True}}
    with pytest.raises(UserError, match="Unknown key"):
        parse_venues(records)


def test_any_closure_column_closes_a_venue():
    assert parse_venues([{"venue": "a", "closed": True, "is_open": 1}]) == {"a": {"closed": True}}


def test_unrecognized_closure_column_is_reported(visits, venues, load_tables, caplog):
    load_tables(visits, venue_source=venues.assign(shut_down="2019-03-01"))
    assert "pass --column=closed=shut_down" in caplog.text


def test_closure_column_of_visit_table_is_reported(visits, load_tables, caplog):
    load_tables(visits.assign(is_open=0))
    assert "Ignored the column is_open" in caplog.text


@pytest.mark.parametrize("axis", ["latitude", "longitude"])
def test_invalid_position_in_venue_file_is_reported(axis, visits, venues, load_tables, write_file, caplog):
    venues = venues.astype({axis: object})
    venues.loc[1, axis] = "unsure"
    load_tables(visits, venue_source=write_file(venues, "places.csv"))
    assert caplog.text.count(f"line 3 has {axis} 'unsure' for venue v1") == 1
