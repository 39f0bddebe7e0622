"""The Markov baseline, and the selection of the best simple rule."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

import recbole_stgcan
from recbole_stgcan.checking.fixtures import generate_random_dataset, score_queries
from recbole_stgcan.data.interactions import Split
from tests.support import create_experiment

VENUE_COUNT = 12


def compute_expected_scores(dataset, target_row, target_time):
    """Compute the scores of all venues but the padding venue by a scan of the log."""
    checkins = dataset.checkins
    as_of_s = checkins.time_s[target_row if target_time else target_row - 1]

    def classify_transition(last_row, venue):
        history = checkins.venue[checkins.get_history_slice(last_row)]
        return "same" if venue == history[-1] else "visited" if venue in history else "novel"

    is_counted = checkins.time_s < as_of_s if dataset.is_temporal_split else checkins.split == Split.TRAIN
    rows = np.flatnonzero(is_counted & (checkins.position > 0))
    type_counts = Counter(classify_transition(row - 1, checkins.venue[row]) for row in rows)
    successors = checkins.venue[rows[checkins.venue[rows - 1] == checkins.venue[target_row - 1]]]
    popularity = dataset.compute_popularity(np.array([as_of_s]))[0]
    weights = pd.Series(popularity + np.bincount(successors, minlength=len(popularity)))[1:]
    types = weights.index.map(lambda venue: classify_transition(target_row - 1, venue))
    rates = np.array([(type_counts[name] + 1) / (len(rows) + 3) for name in types])
    return (rates * weights / weights.groupby(types).transform("sum")).to_numpy()


@pytest.mark.parametrize("target_time", [True, False])
@pytest.mark.parametrize("protocol", ["future", "user_ratio"])
def test_markov_scores_equal_scan_of_log(protocol, target_time):
    dataset = generate_random_dataset(user_count=20, venue_count=VENUE_COUNT, row_count=200, protocol=protocol)
    experiment = create_experiment(dataset, "Markov", target_time=target_time)
    for row in dataset.checkins.find_target_rows(Split.TEST)[::5]:
        expected = compute_expected_scores(dataset, row, target_time)
        assert score_queries(experiment, row)[0] == pytest.approx(expected, rel=1e-3)


def build_log(venues):
    """Return a log in which user `u` visits `venues[u]` at hourly steps on day `u`."""
    user, step = np.indices(venues.shape).reshape(2, -1)
    time = pd.Timestamp("2024-01-01T09:00Z") + pd.to_timedelta(24 * user + step, "h")
    venue = venues.ravel()
    return pd.DataFrame({"user": user, "venue": venue, "time": time, "latitude": 45 + venue / 1000, "longitude": 11.0})


@pytest.mark.slow
def test_markov_recommends_from_observed_transitions():
    log = build_log((np.arange(24)[:, None] + np.arange(3)) % VENUE_COUNT)
    recommender = recbole_stgcan.Recommender(source=log, model="Markov")
    assert recommender.recommend("0", k=1)["venue"].tolist() == ["3"]
    later = build_log(np.tile([2, 9], (40, 1)))
    recommender.observe(later[later["user"] >= 30])
    assert recommender.recommend("0", k=1)["venue"].tolist() == ["9"]


@pytest.mark.slow
def test_best_rule_is_selected_on_validation_queries():
    # The users up to the end of validation follow one cycle. The test users stay at one venue, which favors Habit.
    users = np.arange(100)[:, None]
    log = build_log((users + np.arange(5) * (users < 90)) % VENUE_COUNT)
    result = recbole_stgcan.evaluate(source=log, model="Popular")
    markov = recbole_stgcan.evaluate(source=log, model="Markov")
    assert markov["valid"]["mrr"] == 1
    for actual, expected in ((result, markov), (result["without_time"], markov["without_time"])):
        assert actual["best_rule"]["model"] == "Markov"
        assert actual["best_rule"]["test"].items() <= expected["test"].items()
        assert actual["best_rule"]["test"]["mrr"] < actual["habit"]["mrr"]


@pytest.mark.slow
def test_best_rule_is_habit_if_users_repeat_own_venues():
    venues = np.tile(np.random.default_rng(0).integers(VENUE_COUNT, size=(100, 1)), 5)
    result = recbole_stgcan.evaluate(source=build_log(venues), model="Popular")
    assert result["best_rule"] == {"model": "Habit", "test": result["habit"]}
