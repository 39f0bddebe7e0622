"""Request options: positions, exclusions, candidates, several users and streaming."""

import json
from functools import cache

import numpy as np
import pandas as pd
import pytest

import recbole_stgcan
from recbole_stgcan import Recommender, UserError
from recbole_stgcan.cli.main import main
from recbole_stgcan.dataset_prep.simulate import simulate_city
from tests.support import simulate_small_log

pytestmark = pytest.mark.slow

LOG = simulate_small_log().astype({"user_id": str, "venue_id": str}).sort_values("time")
USER, OTHER_USER = LOG["user_id"].unique()[:2]
LAST_VISIT = LOG[LOG["user_id"] == USER].iloc[-1]
VENUES = LOG.groupby("venue_id").first()
POSITION = {"latitude": float(VENUES["latitude"].median()), "longitude": float(VENUES["longitude"].median())}
parametrize_models = pytest.mark.parametrize("model", ["CountNet", "STGCAN", "STGCANPlus", "Habit"])


@pytest.fixture(scope="module")
def get_recommender(trained_run):
    """Return a function that gives each model's shared recommender, which tests must not write to."""
    return cache(lambda model: Recommender(trained_run(model).folder))


def compute_distances_km(table, latitude, longitude):
    north_radians = np.radians(table["latitude"] - latitude)
    east_radians = np.radians(table["longitude"] - longitude) * np.cos(np.radians(latitude))
    return (6371 * np.hypot(north_radians, east_radians)).tolist()


def recommend_venues(recommender, user=None, **options):
    return recommender.recommend(user, **options)["venue"].tolist()


def read_output(path):
    match path.suffix:
        case ".csv":
            return pd.read_csv(path, dtype={"user": str, "venue": str})
        case ".json":
            return pd.DataFrame(json.loads(path.read_bytes()))
        case ".geojson":
            return pd.DataFrame(feature["properties"] for feature in json.loads(path.read_bytes())["features"])
    return pd.read_parquet(path)


@parametrize_models
@pytest.mark.parametrize(
    "options", [{}, {"user": USER}, {"user": "new user", "time": "now"}, {"time": LAST_VISIT["time"]}], ids=str
)
def test_distance_and_radius_are_relative_to_position(model, options, get_recommender):
    recommender = get_recommender(model)
    expected_without_position = recommender.recommend(USER)
    table = recommender.recommend(**options, **POSITION, k=99)
    assert table["distance_km"].tolist() == pytest.approx(compute_distances_km(table, **POSITION), rel=1e-3)
    assert set(table["user"]) == {options.get("user")}
    assert table["venue"].isin(VENUES.index).all()
    radius_km = table["distance_km"].median()
    actual = recommend_venues(recommender, **options, **POSITION, k=99, radius_km=radius_km)
    assert set(actual) == set(table["venue"][table["distance_km"] <= radius_km])
    pd.testing.assert_frame_equal(recommender.recommend(USER), expected_without_position, rtol=1e-5)


@parametrize_models
def test_position_at_visited_venue_equals_visit(model, trained_run):
    recommender = Recommender(trained_run(model).folder)
    time = LOG["time"].max() + pd.Timedelta(days=1)
    earlier_visit = LOG[(LOG["user_id"] == USER) & (LOG["venue_id"] != LAST_VISIT["venue_id"])].iloc[-1]
    new_visit = {"user": USER, "venue": earlier_visit["venue_id"], "time": time - pd.Timedelta(minutes=15)}
    for venue, history in ((LAST_VISIT, None), (earlier_visit, new_visit)):
        position = {"latitude": venue["latitude"] + 1e-4, "longitude": venue["longitude"]}
        table = recommender.recommend(USER, time=time, **position, k=3)
        assert table["venue"].tolist() == recommend_venues(recommender, USER, time=time, history=history, k=3)
        assert table["distance_km"].tolist() == pytest.approx(compute_distances_km(table, **position), rel=1e-3)


@parametrize_models
def test_position_does_not_reveal_home_of_other_user(model, trained_run):
    recommender = Recommender(trained_run(model).folder)
    recommender.observe({"user": OTHER_USER, "venue": "home", "time": LAST_VISIT["time"], **POSITION})
    assert "home" in recommend_venues(recommender, OTHER_USER, **POSITION, k=99)
    assert "home" not in recommend_venues(recommender, **POSITION, k=99)


@parametrize_models
def test_exclude_and_elsewhere_preserve_order(model, get_recommender):
    recommender = get_recommender(model)
    ranking = recommend_venues(recommender, USER, k=99)
    assert recommend_venues(recommender, USER, k=5, exclude=[*ranking[:2], "unknown"]) == ranking[2:7]
    ranking.remove(LAST_VISIT["venue_id"])
    assert recommend_venues(recommender, USER, k=99, elsewhere=True) == ranking
    position = {"latitude": VENUES["latitude"][ranking[0]] + 1e-4, "longitude": VENUES["longitude"][ranking[0]]}
    actual = recommend_venues(recommender, USER, k=99, elsewhere=True, **position)
    assert ranking[0] not in actual
    assert LAST_VISIT["venue_id"] in actual


@parametrize_models
def test_policy_override_ranks_all_candidates_except_closed(model, trained_run):
    recommender = Recommender(trained_run(model).folder, min_visitors=99, allow_policy_overrides=True)
    recommender.add_places({"venue": VENUES.index[0], "closed": True})
    table = recommender.recommend(USER, candidates=[*VENUES.index, "unknown"])
    assert sorted(table["venue"]) == sorted(VENUES.index[1:])
    assert table["score"].is_monotonic_decreasing
    expected = recommender.recommend(USER, k=3)
    actual_scores = table.set_index("venue")["score"][expected["venue"]]
    assert actual_scores.tolist() == pytest.approx(expected["score"].tolist(), abs=1e-4)
    assert recommender.recommend(USER, candidates=[]).empty


def test_countnet_scores_every_explicit_candidate():
    log = simulate_city(users=60, venues=600, checkins=6000, seed=2)
    recommender = Recommender(source=log, allow_policy_overrides=True)
    venues = log["venue_id"].unique()
    scores = recommender.recommend(log["user_id"][0], candidates=venues).set_index("venue")["score"]
    assert len(scores) == len(venues) > 250
    assert scores.min() > -30
    # A long list scales all venues outside the unfiltered candidates by one factor, so that its total is at most 1.
    unfiltered = recommender.recommend(log["user_id"][0], k=999).set_index("venue")["score"]
    added_venues = scores.index.difference(unfiltered.index[unfiltered > -30], sort=False)[[0, 100, -1]]
    shifts = [
        recommender.recommend(log["user_id"][0], candidates=venue)["score"][0] - scores[venue] for venue in added_venues
    ]
    assert shifts == pytest.approx([max(shifts[0], 0)] * 3, abs=1e-4)


def test_unknown_user_is_logged_and_other_users_are_served(trained_run, capsys):
    run_option = f"--run={trained_run('Habit').folder}"
    main(["recommend", run_option, f"--user={USER},missing-id,{OTHER_USER}", "--format=json", "--k=1"])
    captured = capsys.readouterr()
    assert [row["user"] for row in json.loads(captured.out)] == [USER, OTHER_USER]
    assert "missing-id" in captured.err


@pytest.mark.parametrize("collection_type", [pd.Series, np.array, pd.Index, tuple])
@pytest.mark.parametrize("id_type", [str, int, float])
def test_user_accepts_any_collection_of_ids(collection_type, id_type, get_recommender):
    users = collection_type([id_type(USER), id_type(OTHER_USER)])
    assert get_recommender("Habit").recommend(users, k=1)["user"].tolist() == [USER, OTHER_USER]


def test_empty_history_is_ignored(get_recommender, tmp_path):
    (tmp_path / "empty.csv").write_text("user,venue,time\n")
    recommender = get_recommender("Habit")
    for history in (tmp_path / "empty.csv", [], pd.DataFrame()):
        assert recommender.recommend(USER, history=history).equals(recommender.recommend(USER))


def test_history_without_matching_ids_is_rejected(get_recommender):
    visit = {"user": OTHER_USER, "venue": LAST_VISIT["venue_id"], "time": LAST_VISIT["time"]}
    with pytest.raises(UserError, match=f"no visit of user {USER}"):
        get_recommender("Habit").recommend(USER, history=visit)
    with pytest.raises(UserError, match="only venues, such as missing-id"):
        get_recommender("Habit").recommend(history=visit | {"venue": "missing-id"})


def test_timezone_applies_to_time(trained_run):
    for options in ({"run": trained_run("STGCAN").folder}, {"source": LOG.assign(utc_offset=540)}):
        table = recbole_stgcan.recommend(**options, user=USER, time="2030-01-01T00:00", timezone="Europe/Paris")
        assert set(table["time"]) == {"2030-01-01T08:00:00+09:00"}


@pytest.mark.parametrize("suffix", ["csv", "json", "geojson", "parquet"])
def test_chunked_output_equals_single_table(suffix, trained_run, get_recommender, monkeypatch, tmp_path):
    expected = get_recommender("CountNet").recommend(k=2)
    monkeypatch.setattr("recbole_stgcan.serving.request_runner.MAX_CHUNK_ROWS", 70)
    assert len(list(get_recommender("CountNet").stream(k=2))) == 6
    path = tmp_path / f"all.{suffix}"
    main(["recommend", f"--run={trained_run('CountNet').folder}", "--k=2", f"--output={path}"])
    columns = ["user", "rank", "venue", "score"]
    pd.testing.assert_frame_equal(read_output(path)[columns], expected[columns], check_dtype=False, atol=1e-4)


def test_deletion_between_chunks_rebuilds_overlay(monkeypatch):
    monkeypatch.setattr("recbole_stgcan.serving.request_runner.MAX_CHUNK_ROWS", 1)
    recommender = Recommender(source=LOG)
    history = {"user": USER, "venue": LAST_VISIT["venue_id"], "time": LOG["time"].max()}
    chunks = recommender.stream([USER, OTHER_USER], history=history)
    assert set(next(chunks)["user"]) == {USER}
    recommender.forget(OTHER_USER)
    assert list(chunks) == []
