"""CountNet's probabilities under filters and candidate lists, and for venues without visits."""

import numpy as np
import pandas as pd
import pytest

from recbole_stgcan import Recommender
from recbole_stgcan.countnet.cold_start import COLD_START_CANDIDATE_COUNT
from recbole_stgcan.data.interactions import Split
from recbole_stgcan.dataset_prep.options import PrepareOptions
from recbole_stgcan.dataset_prep.simulate import simulate_city
from recbole_stgcan.evaluation.evaluation_set import EvaluationSet, build_protocol_eligibility
from recbole_stgcan.ranking.pipeline import Pipeline
from recbole_stgcan.storage.pretrained import load_dataset_from_source

pytestmark = pytest.mark.slow

LOG = simulate_city(users=120, venues=900, checkins=9000, seed=2).astype({"user_id": str, "venue_id": str})
USERS = sorted(LOG["user_id"].unique())[::12]
VENUES = LOG["venue_id"].unique().tolist()
POSITION = {"latitude": float(LOG["latitude"].median()), "longitude": float(LOG["longitude"].median())}
OPTIONS = {"min_visitors": 1, "builtin_privacy_rules": False}


def make_cafe(venue, distance_km):
    latitude = POSITION["latitude"] + distance_km / 111.2
    return {"venue": venue, "category": "Café", "public": True, **POSITION, "latitude": latitude}


def get_probabilities(recommender, *users, **options):
    return recommender.recommend(*users, k=9999, **options).set_index("venue")["probability"]


@pytest.mark.parametrize("cafe_count", [0, 3 * COLD_START_CANDIDATE_COUNT])
def test_probabilities_sum_to_at_most_one_and_candidates_keep_their_scores(cafe_count):
    recommender = Recommender(source=LOG, **OPTIONS)
    cafes = [make_cafe(f"new{index}", index / 100) for index in range(cafe_count)]
    if cafes:
        recommender.add_places(cafes)
    candidates = VENUES + [cafe["venue"] for cafe in cafes]
    for request in ({"user": USERS}, {"user": "new user", "time": "2027-01-07T12:00Z", **POSITION}):
        unfiltered = recommender.recommend(k=9999, **request)
        for options in ({}, {"candidates": candidates}, {"category": "Café"}, {"radius_km": 5}):
            table = recommender.recommend(k=9999, **request, **options)
            assert not table.duplicated(["user", "venue"]).any()
            assert table.groupby("user")["probability"].sum().max() <= 1
            joined = table.merge(unfiltered[unfiltered["probability"] > 1e-12], on=["user", "venue"])
            assert len(joined)
            np.testing.assert_allclose(joined["score_x"], joined["score_y"], atol=1e-4)


def test_probability_of_new_public_venue_is_plausible_and_smooth_in_distance():
    recommender = Recommender(source=LOG)
    before = get_probabilities(recommender, **POSITION)
    probabilities = []
    for distance_km in np.geomspace(0.014, 50, 20):
        recommender.add_places(make_cafe("new", distance_km))
        after = get_probabilities(recommender, **POSITION)
        probabilities.append(after["new"])
        assert after[before.idxmax()] == pytest.approx(before.max(), rel=0.1)
    for options in ({"candidates": "new"}, {"category": "Café"}):
        assert get_probabilities(recommender, **POSITION, **options)["new"] == pytest.approx(after["new"], rel=1e-3)
    assert 1e-3 < probabilities[0] < 0.02
    ratios = np.divide(probabilities[1:], probabilities[:-1])
    assert ((ratios > 0.5) & (ratios < 1)).all()


def test_nearest_new_venues_are_candidates_in_static_and_appended_index():
    cafes = [make_cafe(f"new{index}", index // 3 / 10) for index in range(2 * COLD_START_CANDIDATE_COUNT)]
    appended = Recommender(source=LOG)
    appended.recommend(USERS[0])
    for start in range(0, len(cafes), 16):
        appended.add_places(cafes[::-1][start : start + 16])
        actual = get_probabilities(appended, **POSITION)
    expected = get_probabilities(Recommender(source=LOG, places=pd.DataFrame(cafes)), **POSITION)
    pd.testing.assert_series_equal(actual, expected, rtol=1e-3)
    scored = set(actual[actual > 1e-12].filter(like="new").index)
    assert len(scored) == COLD_START_CANDIDATE_COUNT
    assert scored >= {cafe["venue"] for cafe in cafes[: COLD_START_CANDIDATE_COUNT - 1]}


def test_evaluation_agrees_with_serving_on_first_visits_to_public_venues():
    log = simulate_city(users=60, venues=3000, checkins=2000, seed=2).astype({"venue_id": str}).drop_duplicates("time")
    places = pd.DataFrame({"venue": log["venue_id"].unique(), "public": True})
    recommender = Recommender(source=log, places=places, merge_within_minutes=0)
    dataset = load_dataset_from_source(log, places, PrepareOptions(merge_within_minutes=0), for_serving=False)
    test = EvaluationSet.from_split(build_protocol_eligibility(dataset, recommender.settings), Split.TEST)
    ranks = Pipeline(recommender.scorer, test.eligibility, test.split).rank_targets(test.queries, test.target_venues)
    snapshot = test.eligibility.snapshot
    first_visit_s = pd.Series(snapshot.checkins.time_s).groupby(snapshot.checkins.venue).min()
    rows = np.flatnonzero(first_visit_s[test.target_venues].to_numpy() == test.queries.time_s)[:8]
    assert len(rows) == 8
    for row in rows:
        user = snapshot.log.users.id_by_index[snapshot.checkins.user[test.queries.last_row[row]]]
        time = pd.Timestamp(test.queries.time_s[row], unit="s", tz="UTC")
        venues = get_probabilities(recommender, user, time=time).index
        assert venues.get_loc(snapshot.venue_table.ids.id_by_index[test.target_venues[row]]) + 1 == ranks.rank[row]
