"""`exclude_category`, `max_per_category` and `offset`, checked against a naive pass over the full ordering."""

import json
from collections import Counter
from functools import cache

import pandas as pd
import pytest

from recbole_stgcan import Recommender, UserError
from recbole_stgcan.cli.main import main
from recbole_stgcan.config.registry import MODEL_GROUPS
from recbole_stgcan.dataset_prep.simulate import simulate_city
from recbole_stgcan.models import scorer as torch_scorer
from recbole_stgcan.ranking import fallback

LOG = simulate_city(users=120, venues=900, checkins=9000, seed=2).astype({"user_id": str, "venue_id": str})
USERS = sorted(LOG["user_id"].unique())[::40]


@cache
def get_recommender():
    return Recommender(source=LOG, min_visitors=1)


def select_naively(ordering, k, offset=0, exclude_category=(), max_per_category=None):
    """Return the expected (user, rank, venue) rows, given each user's complete ordering."""
    rows = []
    for user, table in ordering.groupby("user", sort=False):
        counts = Counter()
        venues = []
        for venue, category in zip(table["venue"], table["category"], strict=True):
            if category.upper() not in exclude_category and counts[category] != max_per_category:
                counts[category] += 1
                venues.append(venue)
        rows += [(user, rank, venue) for rank, venue in enumerate(venues, 1)][offset : offset + k]
    return rows


def assert_options_match_definition(recommender, users, k_values, **base_options):
    ordering = recommender.recommend(users, k=9999, **base_options)
    excluded = ordering["category"].str.upper().value_counts().index[:2].tolist()
    cases = [
        {"offset": 3},
        {"offset": 9999},
        {"exclude_category": excluded},
        {"max_per_category": 1},
        {"max_per_category": 30, "offset": 4, "exclude_category": excluded[:1]},
    ]
    for options in cases:
        for k in k_values:
            table = recommender.recommend(users, k=k, **options, **base_options)
            actual = list(zip(table["user"], table["rank"], table["venue"], strict=True))
            assert actual == select_naively(ordering, k, **options), (k, options)


@pytest.mark.slow
@pytest.mark.parametrize("model", MODEL_GROUPS["all"])
def test_options_match_definition_for_every_model(model, trained_run, monkeypatch):
    monkeypatch.setattr(torch_scorer, "MIN_FLOATS_FOR_PRUNING", 0)
    recommender = Recommender(trained_run(model).folder)
    assert_options_match_definition(recommender, recommender.store.list_users()[:3], [4])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"new_only": True, "radius_km": 6}, {"candidates": LOG["venue_id"].unique()[:200]}],
    ids=["plain", "filters", "candidates"],
)
def test_options_match_definition_beyond_countnet_candidates(options):
    assert_options_match_definition(get_recommender(), USERS, [2, 20, 150], **options)


@pytest.mark.slow
def test_fallback_scan_equals_tree_search(monkeypatch):
    tables = []
    for min_scanned_count in (0, 10**9):
        monkeypatch.setattr(fallback, "MIN_SCANNED_COUNT", min_scanned_count)
        tables.append(get_recommender().recommend(USERS, k=300, exclude_category="Café"))
    assert len(tables[0]) == 300 * len(USERS)
    pd.testing.assert_frame_equal(*tables)


def test_cap_ignores_letter_case_and_venues_without_category():
    venues = {"a": "Bar", "b": "BAR", "c": None, "d": None}
    visits = [
        {"user": "u", "venue": venue, "category": category, "time": f"2023-01-0{day}", "latitude": 50, "longitude": day}
        for day, (venue, category) in enumerate(venues.items(), 1)
    ]
    actual = set(Recommender(source=pd.DataFrame(visits)).recommend("u", max_per_category=1)["venue"])
    assert actual in ({"a", "c", "d"}, {"b", "c", "d"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offset": -1}, "--offset"),
        ({"max_per_category": 0}, "--max_per_category"),
        ({"exclude_category": "Cafè"}, "Café"),
    ],
)
def test_invalid_value_is_rejected(options, message):
    with pytest.raises(UserError, match=message):
        get_recommender().recommend(USERS[0], **options)


def test_empty_exclude_category_excludes_nothing():
    assert get_recommender().recommend(USERS, exclude_category=[]).equals(get_recommender().recommend(USERS))


@pytest.mark.slow
def test_command_line_accepts_options(tmp_path, capsys):
    LOG.to_csv(tmp_path / "log.csv", index=False)
    options = {"user": USERS[0], "offset": 2, "max_per_category": 1, "exclude_category": "Café", "min_visitors": 1}
    main(["recommend", f"--source={tmp_path}/log.csv", "--format=json", *(f"--{k}={v}" for k, v in options.items())])
    actual = [(row["rank"], row["venue"]) for row in json.loads(capsys.readouterr().out)]
    expected = get_recommender().recommend(**options)
    assert actual == list(zip(expected["rank"], expected["venue"], strict=True))
    assert actual[0][0] == 3


def test_options_see_every_category_of_a_venue():
    recommender = Recommender(source=LOG[:1])
    categories = {"a": ["Pizza", "Pub"], "b": ["Diner", "pub"], "c": ["Pizza"], "d": ["Diner"]}
    position = LOG.loc[LOG.index[0], ["latitude", "longitude"]]
    recommender.add_places(
        [
            {"venue": venue, "category": names, "public": True, **(position + index / 100)}
            for index, (venue, names) in enumerate(categories.items())
        ]
    )
    request = {"user": LOG["user_id"].iloc[0], "new_only": True}
    assert recommender.recommend(**request, exclude_category="Pub")["venue"].tolist() == ["c", "d"]
    assert recommender.recommend(**request, max_per_category=1)["venue"].tolist() == ["a", "d"]


@pytest.mark.slow
def test_category_validation_follows_venue_updates():
    visit = {"user": "u", "venue": "a", "time": "2023-01-01T12:00", "latitude": 51.5, "longitude": -0.1}
    recommender = Recommender(source=pd.DataFrame([visit]))
    recommender.add_places({"venue": "a", "category": "Bar"})
    assert recommender.recommend("u", category="bar")["venue"].tolist() == ["a"]
    recommender.add_places({"venue": "a", "category": "Park"})
    with pytest.raises(UserError, match="No venue has the category bar"):
        recommender.recommend("u", category="bar")
    assert recommender.recommend("u", category="park")["venue"].tolist() == ["a"]
