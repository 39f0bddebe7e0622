"""Recommendations from an index that is appended to, compared with those from a bulk build."""

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recbole_stgcan import Recommender
from recbole_stgcan.data import ids
from recbole_stgcan.data.store import InteractionStore
from recbole_stgcan.dataset_prep.simulate import simulate_city
from tests.support import simulate_small_log

pytestmark = pytest.mark.slow

LOG = simulate_small_log().astype({"user_id": str, "venue_id": str}).sort_values("time")[:900]
END_S = int(LOG["time"].max().timestamp())
NEW_VENUES = {f"{index}new": (35.66 + index / 300, 139.70 + index % 3 / 200) for index in range(6)}
REQUESTS = [
    {"k": 60},
    {"time": LOG["time"].iloc[-40]},
    {"category": "Café", "min_visitors": 1},
    {"user": LOG["user_id"].iloc[0], "latitude": 35.7, "longitude": 139.7, "time": LOG["time"].iloc[-90]},
    {"user": "zlast", "latitude": 35.68, "longitude": 139.7, "radius_km": 3, "explain": True},
]

user_ids = st.sampled_from([*LOG["user_id"].unique()[:5], "0first", "15between", "zlast"])
venue_ids = st.sampled_from([*LOG["venue_id"].value_counts().index[[0, 1, -2, -1]], *NEW_VENUES])
times_s = st.one_of(*(st.integers(-lag, 12).map(lambda step: END_S + 600 * step) for lag in (0, 12, 1500)))
categories = st.sampled_from([None, "Café", "Novel", "Home"])


@st.composite
def draw_visit(draw):
    venue = draw(venue_ids)
    latitude, longitude = NEW_VENUES.get(venue, (35.7, 139.7))
    return {
        "user": draw(user_ids),
        "venue": venue,
        "time": draw(times_s),
        "latitude": latitude + draw(st.sampled_from([0, 0, 0.001])),
        "longitude": longitude,
        "category": draw(categories),
    }


venue_updates = st.fixed_dictionaries(
    {"venue": venue_ids, "latitude": st.sampled_from([35.65, 35.7]), "longitude": st.just(139.71)},
    optional={"category": categories, "public": st.booleans(), "closed": st.booleans(), "name": st.just("Name")},
)
operations = st.one_of(
    *[st.tuples(st.just("observe"), st.lists(draw_visit(), min_size=1, max_size=6))] * 4,
    st.tuples(st.just("add_places"), venue_updates),
    st.tuples(st.just("overlay"), st.lists(draw_visit(), min_size=1, max_size=2)),
)


@pytest.fixture(scope="module")
def recommenders():
    """One recommender that appends, and one that `assert_same_recommendations` rebuilds for each request."""
    return Recommender(source=LOG), Recommender(source=LOG)


def assert_same_recommendations(appending, rebuilding, **request):
    rebuilding.store = rebuilding.store  # The setter discards the indexes.
    pd.testing.assert_frame_equal(appending.recommend(**request), rebuilding.recommend(**request), rtol=1e-6)
    assert not is_appending(rebuilding)


def is_appending(recommender):
    return recommender.index_manager._active_index is not None


@settings(max_examples=40)
@given(st.lists(operations, min_size=4, max_size=12))
def test_random_appends_match_bulk_build(recommenders, operation_list):
    for recommender in recommenders:
        recommender.store = InteractionStore(recommender.store.dataset)
    recommenders[0].recommend(k=1)
    for recommender in recommenders:
        recommender.observe({"user": "0first", "venue": LOG["venue_id"].iloc[0], "time": END_S + 1})
    assert_same_recommendations(*recommenders, k=1)
    assert is_appending(recommenders[0])
    for index, (operation, rows) in enumerate(operation_list):
        if operation == "overlay":
            assert_same_recommendations(*recommenders, history=rows)
            continue
        for recommender in recommenders:
            getattr(recommender, operation)(rows)
        assert_same_recommendations(*recommenders, **REQUESTS[index % len(REQUESTS)])
    for request in REQUESTS:
        assert_same_recommendations(*recommenders, **request)


def test_appends_match_bulk_build_past_the_candidate_limit():
    log = simulate_city(users=120, venues=900, checkins=9000, seed=2).sort_values("time").drop(columns="category")
    recommender = Recommender(source=log[:-400])
    recommender.recommend(k=1)
    for visit in log[-400:].to_dict("records"):
        recommender.observe(visit)
        recommender.recommend(visit["user_id"], k=1)
    assert recommender.recommend(k=150)["probability"].min() < 1e-12  # The distance fallback is reached.
    for request in ({"k": 150}, {"new_only": True, "radius_km": 2, "k": 150}):
        assert_same_recommendations(recommender, Recommender(source=log), **request)
    assert is_appending(recommender)


@pytest.mark.parametrize(("min_free_capacity", "max_snapshot_count"), [(256, 2), (0, 6)])
def test_replayed_log_matches_bulk_build(min_free_capacity, max_snapshot_count, monkeypatch):
    monkeypatch.setattr(ids, "MIN_FREE_CAPACITY", min_free_capacity)
    repeated_visits = LOG[::7].assign(time=LOG["time"][::7] + pd.Timedelta(minutes=9))
    log = pd.concat([LOG, repeated_visits]).sort_values("time")
    recommender = Recommender(source=log[:30])
    snapshots = set()
    for visit in log[30:].to_dict("records"):
        recommender.observe(visit)
        recommender.recommend(visit["user_id"], k=1)
        snapshots.add(recommender.index_manager._snapshot_eligibility)
    assert_same_recommendations(recommender, Recommender(source=log), k=40, explain=True)
    assert is_appending(recommender)
    assert len(snapshots) <= max_snapshot_count
