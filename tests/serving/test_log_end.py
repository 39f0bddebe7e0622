"""A misdated visit does not move "now" for other users."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recbole_stgcan import Recommender
from recbole_stgcan.data.log_end import estimate_log_end, find_last_visit_times
from recbole_stgcan.dataset_prep.simulate import simulate_city

LOG = simulate_city(users=120, venues=300, checkins=6000, seed=3).astype({"user_id": str, "venue_id": str})
POSITION = {"latitude": float(LOG["latitude"].median()), "longitude": float(LOG["longitude"].median())}


def get_rankings(recommender):
    return recommender.recommend().groupby("user")["venue"].agg(tuple)


@pytest.mark.slow
@pytest.mark.parametrize("is_in_source", [True, False])
@pytest.mark.parametrize("user_count", [1, 3])
def test_future_visits_change_few_rankings(user_count, is_in_source):
    future_visits = LOG.drop_duplicates("user_id")[:user_count].assign(time=LOG["time"].max() + pd.Timedelta(days=365))
    recommender = Recommender(source=LOG)
    expected_rankings = get_rankings(recommender)
    expected_nearby = recommender.recommend(**POSITION)["venue"].tolist()
    if is_in_source:
        recommender = Recommender(source=pd.concat([LOG, future_visits]))
    else:
        recommender.observe(future_visits)
    assert (get_rankings(recommender) != expected_rankings).sum() <= 4 * user_count
    assert recommender.recommend(**POSITION)["venue"].tolist() == expected_nearby


def test_log_end_advances_with_enough_recent_users():
    old_times_s = [1000 - 60 * index for index in range(10)]
    new_s = 10**8
    assert estimate_log_end([new_s] * 4 + old_times_s[:6]) == 1000
    assert estimate_log_end([new_s] * 5 + old_times_s[:5]) == new_s
    assert estimate_log_end([1000 + 3600, *old_times_s[:9]]) == 1000 + 3600
    assert estimate_log_end([new_s]) == new_s


@given(st.lists(st.integers(0, 14) | st.just(0), min_size=1, max_size=100), st.integers(0, 400))
def test_last_visit_times_match_definition(users, repeat_count):
    users = np.array(users + users[-1:] * repeat_count)
    expected = sorted((np.flatnonzero(users == user)[-1] for user in set(users)), reverse=True)[:10]
    assert find_last_visit_times(users, np.arange(len(users))) == expected
