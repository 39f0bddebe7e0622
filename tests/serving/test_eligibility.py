"""Eligibility, and how added visits and venue updates change it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import recbole_stgcan
from recbole_stgcan import Recommender, UserError
from recbole_stgcan.checking.fixtures import generate_temporal_dataset
from recbole_stgcan.index.eligibility import Eligibility
from recbole_stgcan.index.policy import EligibilityPolicy
from tests.support import run_python, simulate_small_log

pytestmark = pytest.mark.slow

LOG = simulate_small_log().astype({"user_id": str, "venue_id": str})
END_TIME = LOG["time"].max()
USERS = sorted(LOG["user_id"].unique())
POSITION = {"latitude": LOG["latitude"].iloc[0], "longitude": LOG["longitude"].iloc[0]}
DATASET = generate_temporal_dataset()


def make_visit(user, venue, hours=1, **fields):
    return {"user": user, "venue": venue, "time": END_TIME + pd.Timedelta(hours=hours), **fields}


def get_eligible_venues(recommender, user, **options):
    return set(recommender.recommend(user, k=999, **options)["venue"])


@pytest.fixture(params=["STGCAN", "STGCANPlus", "CountNet", "Habit"])
def recommender(request, trained_run):
    return Recommender(trained_run(request.param).folder)


@given(st.lists(st.integers(0, len(DATASET.checkins) - 1), min_size=1, max_size=4), st.integers(1, 4))
def test_eligibility_matches_definition(rows, min_visitors):
    checkins = DATASET.checkins
    venues = np.arange(len(DATASET.venue_table))
    eligibility = Eligibility.from_policy(DATASET, EligibilityPolicy(min_visitors, frozenset(["C1"]), False))
    scores = np.zeros((len(rows), len(venues)), np.float32)
    eligibility.mask_scores(scores, np.array(rows), checkins.time_s[rows])
    for row, as_of_s, masked_scores in zip(rows, checkins.time_s[rows], scores, strict=True):
        is_same_user = checkins.user == checkins.user[row]
        other_visits = checkins.take_rows(~is_same_user & (checkins.time_s < as_of_s))
        expected = [
            venue in checkins.venue[: row + 1][is_same_user[: row + 1]]
            or (len(set(other_visits.user[other_visits.venue == venue])) >= min_visitors and category != "c1")
            for venue, category in enumerate(DATASET.venue_table.describe_venues(venues)["category"])
        ]
        assert (masked_scores == 0).tolist() == expected
        assert eligibility.compute_mask(venues, np.array(row), as_of_s).tolist() == expected


def test_new_venue_is_eligible_for_visitors_only_until_min_visitors(recommender):
    for index, user in enumerate(USERS[:3]):
        assert "new" not in get_eligible_venues(recommender, USERS[-1]) | get_eligible_venues(recommender, user)
        recommender.observe([make_visit(user, "new", hours, **POSITION) for hours in (1 + index, 10 + index)])
        assert recommender.recommend(user, k=999).set_index("venue")["distance_km"]["new"] == 0
    assert "new" in get_eligible_venues(recommender, USERS[-1])
    assert "new" not in get_eligible_venues(recommender, USERS[-1], min_visitors=4)
    assert "new" not in get_eligible_venues(recommender, USERS[-1], time=END_TIME + pd.Timedelta(hours=3))


@pytest.mark.parametrize("category", ["Home (private)", "HOME", "Apartment"])
def test_private_category_is_eligible_for_visitors_only(category, recommender):
    recommender.observe([make_visit(user, "home", category=category, **POSITION) for user in USERS[:5]])
    table = recommender.recommend(k=999)
    assert set(table["user"][table["venue"] == "home"]) == set(USERS[:5])
    assert "home" in get_eligible_venues(recommender, USERS[-1], builtin_privacy_rules=False)


def test_add_places_creates_names_closes_and_reopens_venues(recommender):
    recommender.add_places([{"id": "shop", "name": "Shop", "public": True, **POSITION}, {"id": "hut", **POSITION}])
    table = recommender.recommend(USERS[0], k=999).set_index("venue")
    assert table["name"]["shop"] == "Shop"
    assert "hut" not in table.index
    visited_venue = LOG["venue_id"][LOG["user_id"] == USERS[0]].iloc[0]
    recommender.add_places(pd.DataFrame({"venue": ["shop", visited_venue], "closed": True}))
    assert get_eligible_venues(recommender, USERS[0]) == set(table.index) - {"shop", visited_venue}
    recommender.add_places(pd.DataFrame({"venue": ["shop", visited_venue], "closed": "no"}))
    pd.testing.assert_frame_equal(recommender.recommend(USERS[0], k=999).set_index("venue"), table)


def test_history_equals_observe_for_one_request(recommender):
    visits = pd.DataFrame([make_visit("new", "new", **POSITION)])
    expected_without_history = recommender.recommend(USERS[0])
    with_history = recommender.recommend(history=visits)
    assert recommender.recommend(USERS[0]).equals(expected_without_history)
    recommender.observe(visits)
    pd.testing.assert_frame_equal(recommender.recommend("new"), with_history)


@pytest.mark.parametrize(
    ("invalid_visit", "message"),
    [
        (make_visit("a", "unlocated"), "Venue unlocated is new, and has no position"),
        (make_visit(None, "x", **POSITION), "a missing id"),
    ],
)
def test_invalid_row_rejects_whole_batch(invalid_visit, message, trained_run):
    recommender = Recommender(trained_run("Habit").folder)
    with pytest.raises(UserError, match=message):
        recommender.observe([*(make_visit("b", "x", hours, **POSITION) for hours in range(30)), invalid_visit])
    assert recommender.store.snapshot is recommender.store.dataset


def test_concurrent_requests_are_isolated(trained_run):
    recommender = Recommender(trained_run("STGCAN").folder)
    histories = [
        pd.DataFrame([make_visit(f"{length}", f"{length} {hours}", hours, **POSITION) for hours in range(length)])
        for length in range(1, 9)
    ]
    expected_tables = [recommender.recommend(history=history) for history in histories]
    with ThreadPoolExecutor(4) as executor:
        actual_tables = list(executor.map(lambda history: recommender.recommend(history=history), histories))
    for actual, expected in zip(actual_tables, expected_tables, strict=True):
        pd.testing.assert_frame_equal(actual, expected, check_exact=True)


def test_repeated_checkins_within_stay_do_not_change_metrics(tmp_path):
    log = LOG.sort_values(["user_id", "time"])
    gaps = (log.groupby("user_id")["time"].shift(-1) - log["time"]).fillna(pd.Timedelta(days=1))
    long_stays = log[gaps > pd.Timedelta(minutes=80)]  # after a shorter gap, the next visit could join the stay
    repeats = [long_stays.assign(time=long_stays["time"] + pd.Timedelta(minutes=minute)) for minute in range(1, 45)]
    expected, actual = (
        recbole_stgcan.train(
            "STGCAN", name, source=source, data_path=str(tmp_path), epochs=1, output=tmp_path / f"{name}-run"
        ).result
        for name, source in (("original", log), ("repeated", pd.concat([log, *repeats])))
    )
    for key in ("queries", "valid", "test", "habit"):
        assert actual[key] == expected[key]


def test_rare_users_and_venues_are_retained_by_default(tmp_path):
    users = (USERS[0], "single visit")
    remote_visits = [
        {"user_id": user, "venue_id": f"remote {user}", "time": END_TIME, "latitude": 37.8, "longitude": -122.4}
        for user in users
    ]
    source = pd.concat([LOG, pd.DataFrame(remote_visits)])
    run = recbole_stgcan.train("BPR", "log", source=source, data_path=str(tmp_path), epochs=1, output=tmp_path / "run")
    table = Recommender(run.folder).recommend(k=999)
    assert set(table["user"]) == set(source["user_id"])
    for user in users:
        distance_km = table[table["user"] == user].set_index("venue")["distance_km"]
        assert distance_km.pop(f"remote {user}") == 0
        assert distance_km.min() > 8000


@pytest.mark.parametrize(("min_user_checkins", "expected"), [(1, False), (2, False), (30, True)])
def test_is_filtered_only_if_frequency_filter_removed_rows(min_user_checkins, expected):
    recommender = Recommender(source=LOG, min_user_checkins=min_user_checkins)
    assert (len(recommender.store.list_users()) < len(USERS)) is expected
    assert recommender.store.dataset.is_filtered is expected


def test_serving_imports_no_training_or_config_module(trained_run, tmp_path):
    script = """
import sys, recbole_stgcan
for run in sys.argv[1:]:
    recbole_stgcan.recommend(run)
print([name for name in sys.modules if "stgcan.training" in name or "stgcan.integration.config" in name])
"""
    assert run_python("-c", script, trained_run("STGCAN").folder, trained_run("BPR").folder, cwd=tmp_path) == "[]\n"


def test_float_ids_and_non_list_collections_are_accepted(trained_run):
    recommender = Recommender(trained_run("Habit").folder, private_categories={"Bar"})
    visit = {"user": float(USERS[0]), "venue": float(LOG["venue_id"].iloc[0]), "time": END_TIME.timestamp() + 9000}
    recommender.observe(pd.Series(visit))
    store = recommender.store
    assert store.snapshot.vocabulary == store.dataset.vocabulary
    assert len(store.snapshot.checkins) == len(store.dataset.checkins) + 1
    assert recommender.settings.private_categories == ["Bar"]
    assert recommender.recommend(np.array(USERS[:2]), k=1)["user"].tolist() == USERS[:2]
    with pytest.raises(UserError, match="has no rows"):
        recommender.recommend(history=[])


def test_history_inherits_reader_options_of_dataset(tmp_path):
    log = LOG.assign(
        venue_id="店" + LOG["venue_id"], time=LOG["time"].dt.tz_convert("Asia/Tokyo").dt.strftime("%d/%m/%Y %H:%M:%S")
    )
    log = log.drop(columns="category").rename(columns={"user_id": "who"})
    log.to_csv(tmp_path / "log.csv", encoding="shift_jis")
    log[:1].assign(time="01/02/2030 08:00").to_csv(tmp_path / "history.csv", encoding="shift_jis")
    options = {"encoding": "shift_jis", "date_order": "dmy", "column": "user=who", "data_path": str(tmp_path)}
    run = recbole_stgcan.train("Habit", "log", source=tmp_path / "log.csv", output=tmp_path / "run", **options)
    table = recbole_stgcan.recommend(run.folder, history=tmp_path / "history.csv", radius_km=1e-6)
    assert table["venue"].tolist() == [log["venue_id"].iloc[0]]
    assert table["time"][0].startswith("2030-02-0")
