"""Large and late writes, which are indexed while requests continue, and the columnar log that they produce."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from recbole_stgcan import Recommender
from recbole_stgcan.data.visit_log import VisitLog
from recbole_stgcan.dataset_prep.records import VisitRecord
from recbole_stgcan.index import interaction_index
from recbole_stgcan.index.interaction_index import InteractionIndex
from recbole_stgcan.serving.switch_interval import LARGE_WRITE_INTERVAL_S
from tests.support import simulate_small_log

pytestmark = pytest.mark.slow

LOG = simulate_small_log().astype({"user_id": str, "venue_id": str}).sort_values("time")
LATE_VISIT = LOG[:1].assign(user_id=LOG["user_id"][300:].mode()[0])
MOVED_VENUE = {"venue": "1", "latitude": 35.68, "longitude": 139.7}


def assert_same_results(actual, expected):
    pd.testing.assert_frame_equal(actual.recommend(k=99), expected.recommend(k=99), rtol=1e-5)


@pytest.mark.parametrize(
    ("method", "argument", "expected_options"),
    [
        ("observe", LATE_VISIT.to_dict("records"), {"source": pd.concat([LATE_VISIT, LOG[300:]])}),
        ("observe", LOG[:300], {"source": LOG}),
        ("add_places", MOVED_VENUE, {"source": LOG[300:], "places": [MOVED_VENUE]}),
        ("forget", "3", {"source": LOG[300:][LOG["user_id"][300:] != "3"]}),
    ],
    ids=["late visit", "large batch", "moved venue", "deletion"],
)
def test_requests_read_previous_state_during_slow_write(method, argument, expected_options, monkeypatch):
    recommender = Recommender(source=LOG[300:])
    recommender.warm_up()
    recommender.prepare_fork()
    before = recommender.recommend()
    interval_s = sys.getswitchinterval()
    build_statistics = interaction_index.build_statistics
    concurrent_results = []

    def recommend_and_build(*arguments):
        assert sys.getswitchinterval() == pytest.approx(LARGE_WRITE_INTERVAL_S, rel=0.1)
        concurrent_results.append(pool.submit(recommender.recommend).result(timeout=20))
        return build_statistics(*arguments)

    with ThreadPoolExecutor(1) as pool, monkeypatch.context() as patch:
        patch.setattr(interaction_index, "build_statistics", recommend_and_build)
        getattr(recommender, method)(argument)
    assert len(concurrent_results) == 1
    pd.testing.assert_frame_equal(concurrent_results[0], before)
    assert recommender.index_manager.is_indexed(is_plain=False)
    assert sys.getswitchinterval() == interval_s
    assert_same_results(recommender, Recommender(**expected_options))


def test_repeated_late_visits_reuse_standby_index(monkeypatch):
    recommender = Recommender(source=LOG[6:-60])
    recommender.warm_up()
    recommender.observe(LOG[:1])
    with monkeypatch.context() as patch:
        patch.delattr(InteractionIndex, "build_appendable")
        for index in range(1, 6):
            recommender.observe(LOG[-60:][12 * (index - 1) : 12 * index])
            recommender.recommend(history=LOG[-1:].assign(user_id=f"guest {index}"))  # changes the index temporarily
            manager = recommender.index_manager
            recommender.observe(LOG[index : index + 1])
            assert recommender.index_manager is not manager
    assert_same_results(recommender, Recommender(source=LOG))


def test_columnar_duplicate_check_matches_row_check():
    repeats = LOG[::5].assign(time=LOG["time"][::5] + pd.Timedelta(minutes=9))
    store = Recommender(source=pd.concat([LOG, repeats])).store
    stays = store.dataset.checkins
    users = store.dataset.log.users.id_by_index[stays.user]
    venues = store.dataset.venue_table.ids.id_by_index[stays.venue]
    visits = [
        VisitRecord(user, venue, time_s + shift_s, 0, 1.0, 1.0, None)
        for user, venue, time_s in zip(users, venues, stays.time_s.tolist(), strict=True)
        for shift_s in (-1, 0, 540, 541)
    ]
    visits += [visits[1]._replace(user="new"), visits[1]._replace(venue="new")]
    expected = [visit.time_s for visit in visits if not store.contains_visit(visit)]
    assert len(visits) / 2 < len(expected) < len(visits) * 0.72
    log = VisitLog.concatenate([VisitLog.from_records(visits[:999]), VisitLog.from_records(visits[999:])])
    np.testing.assert_array_equal(log.drop_stored_visits(store.dataset).rows.time_s, expected)
