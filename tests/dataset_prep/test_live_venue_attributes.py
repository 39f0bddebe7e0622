"""Several categories and other programs' conventions, from an HTTP request to the journal and the recommendations."""

import pytest

from recbole_stgcan import Recommender
from tests.http.support import create_client
from tests.support import simulate_small_log

pytestmark = pytest.mark.slow

TOKYO = {"latitude": 35.68, "longitude": 139.7}


def test_all_categories_apply_live_after_replay_and_after_retraining(tmp_path):
    log = simulate_small_log()
    journal = tmp_path / "live.db"
    visit = {"user": {"id": "guest"}, "time": "2012-04-03T12:00:00Z", **TOKYO}

    def assert_only_public_venues_match(recommender):
        table = recommender.recommend(str(log["user_id"][0]), category="pizza", min_visitors=1)
        assert sorted(zip(table["venue"], table["category"], strict=True)) == [("diner", "Diner"), ("pub", "Pub")]
        assert recommender.store.get_venue("diner").opening_hours == "24/7"

    with Recommender(source=log, journal=journal) as recommender:
        client = create_client(recommender)
        places = [
            {"venue": "diner", "categories": "Diner, Pizza", "opening_hours": "24/7", "public": True, **TOKYO},
            {"venue": "gone", "category": "Pizza", "is_open": 0, "public": True, **TOKYO},
        ]
        visits = [
            visit | {"venue": {"id": "pub", "categories": [{"name": "Pub"}, {"name": "Pizza"}]}},
            visit | {"venue": {"id": "home", "categories": ["Pizza", "Home (private)"]}},
        ]
        assert client.post("/places", json=places).json()["added"] == 2
        assert client.post("/visits", json=visits).json()["added"] == 2
        response = client.post("/visits", json=[visit | {"venue": "pub", "timezoneOffset": -540}])
        assert response.status_code == 400
        assert "contradict the positions" in response.json()["error"]
        assert_only_public_venues_match(recommender)
    with Recommender(source=log, journal=journal) as recommender:
        assert_only_public_venues_match(recommender)
    with Recommender(source=[log, journal]) as recommender:
        assert_only_public_venues_match(recommender)
