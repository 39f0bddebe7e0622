"""Similar venues, checked against a naive count of common visitors."""

import json

import pandas as pd
import pytest

import recbole_stgcan
from recbole_stgcan import Recommender, UserError
from recbole_stgcan.cli.main import main
from recbole_stgcan.ranking import similarity
from recbole_stgcan.serving.similar_venues import UnknownVenueError
from tests.support import simulate_small_log

LOG = simulate_small_log().astype({"user_id": str, "venue_id": str})
VISITORS = LOG.groupby("venue_id")["user_id"].agg(set)
VENUE = VISITORS.map(len).idxmax()
POSITION = {"latitude": float(LOG["latitude"].median()), "longitude": float(LOG["longitude"].median())}


@pytest.fixture(scope="module")
def recommender():
    return Recommender(source=LOG, merge_within_minutes=0, builtin_privacy_rules=False)


def make_visits(venue, users, day):
    start = LOG["time"].max() + pd.Timedelta(days=day)
    return [
        {"user": user, "venue": venue, "time": start + pd.Timedelta(minutes=index), "category": "Café", **POSITION}
        for index, user in enumerate(users)
    ]


@pytest.mark.parametrize("min_visitors", [1, 3, 6])
def test_scores_match_definition(recommender, min_visitors):
    table = recommender.find_similar_venues(VENUE, k=999, min_visitors=min_visitors).set_index("venue")
    common = VISITORS.drop(VENUE).map(VISITORS[VENUE].intersection)
    assert set(table.index) == set(common.index[common.map(len) >= min_visitors]) != set()
    assert table["score"].tolist() == common[table.index].map(len).tolist()
    assert table.equals(table.sort_values(["score", "distance_km"], ascending=[False, True]))


def test_options_select_from_one_ordering(recommender):
    ordering = recommender.find_similar_venues(VENUE, k=999)
    category = ordering["category"][0]
    radius_km = ordering["distance_km"].mean()
    cases = [
        ({"offset": 2}, ordering[2:]),
        ({"category": category}, ordering[ordering["category"] == category]),
        ({"exclude_category": category}, ordering[ordering["category"] != category]),
        ({"max_per_category": 1, "offset": 1}, ordering.drop_duplicates("category")[1:]),
        ({"radius_km": radius_km}, ordering[ordering["distance_km"] <= radius_km]),
        ({"exclude": ordering["venue"][0]}, ordering[1:]),
    ]
    for options, expected in cases:
        actual = recommender.find_similar_venues(VENUE, k=8, **options)
        assert actual["venue"].tolist() == expected["venue"][:8].tolist(), options
        assert actual["rank"][0] == options.get("offset", 0) + 1


@pytest.mark.slow
def test_result_follows_new_visits_and_deletions():
    recommender = Recommender(source=LOG)
    recommender.find_similar_venues(VENUE)
    recommender.observe(make_visits("first", "abcd", 1) + make_visits("second", "abxy", 2))
    assert recommender.find_similar_venues("first").empty
    recommender.observe(make_visits("second", "c", 3))
    assert recommender.find_similar_venues("first")["venue"].tolist() == ["second"]
    recommender.forget("a")
    assert recommender.find_similar_venues("first").empty


@pytest.mark.parametrize("fields", [{"public": False}, {"closed": True}, {"category": "Home"}], ids=str)
def test_ineligible_venue_is_indistinguishable_from_unknown_id(fields):
    recommender = Recommender(source=LOG)
    with pytest.raises(UnknownVenueError) as expected:
        recommender.find_similar_venues("flat")
    recommender.observe(make_visits("flat", sorted(VISITORS[VENUE])[:5], 1))
    assert "flat" in set(recommender.find_similar_venues(VENUE, k=999)["venue"])
    recommender.add_places({"venue": "flat", **fields})
    assert "flat" not in set(recommender.find_similar_venues(VENUE, k=999)["venue"])
    with pytest.raises(UnknownVenueError) as actual:
        recommender.find_similar_venues("flat")
    assert str(actual.value) == str(expected.value)


def test_work_is_bounded(recommender, monkeypatch):
    monkeypatch.setattr(similarity, "MAX_VISITORS", 4)
    monkeypatch.setattr(similarity, "MAX_VISITS_PER_VISITOR", 3)
    assert 0 < len(recommender.find_similar_venues(VENUE, k=999, min_visitors=1)) <= 4 * 2


@pytest.mark.parametrize(
    ("venue", "options", "message"),
    [([1, 2], {}, "one venue id"), (None, {}, "one venue id"), (VENUE, {"user": "1"}, "no option --user")],
)
def test_invalid_request_is_rejected(recommender, venue, options, message):
    with pytest.raises(UserError, match=message):
        recommender.find_similar_venues(venue, **options)


@pytest.mark.slow
def test_result_is_equal_for_every_model_and_interface(trained_run, capsys):
    expected = recbole_stgcan.similar(source=LOG, venue=VENUE, k=5)
    assert len(expected) == 5
    pd.testing.assert_frame_equal(recbole_stgcan.similar(trained_run("STGCAN").folder, venue=VENUE, k=5), expected)
    directory = trained_run("Habit").folder
    capsys.readouterr()
    main(["similar", f"--run={directory}", f"--venue={VENUE}", "--k=5", "--format=json"])
    assert json.loads(capsys.readouterr().out) == expected.to_dict("records")
