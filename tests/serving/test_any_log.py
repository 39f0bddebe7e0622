"""The pretrained CountNet, beside the best simple rule, on logs that are unlike check-in logs."""

import numpy as np
import pandas as pd
import pytest

import recbole_stgcan
from recbole_stgcan.dataset_prep.simulate import simulate_city

pytestmark = pytest.mark.slow


def simulate_city_pass(user_count=3000, venue_count=16, tour_length=4):
    """Return one-day tours without repeat visits, drawn from a first-order Markov chain."""
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(venue_count, venue_count)) + rng.normal(size=venue_count)
    tours = rng.integers(venue_count, size=(user_count, tour_length))
    for step in range(1, tour_length):
        scores = logits[tours[:, step - 1]] + rng.gumbel(size=(user_count, venue_count))
        np.put_along_axis(scores, tours[:, :step], -np.inf, axis=1)
        tours[:, step] = scores.argmax(1)
    hours = 24 * rng.integers(200, size=(user_count, 1)) + rng.uniform(0.5, 2, tours.shape).cumsum(1)
    latitude, longitude = rng.normal([45, 11], 0.005, (venue_count, 2))[tours.ravel()].T
    return pd.DataFrame(
        {
            "user": np.arange(user_count).repeat(tour_length),
            "venue": tours.ravel(),
            "time": pd.Timestamp("2024-01-01T08:00Z") + pd.to_timedelta(hours.ravel(), "h").round("s"),
            "latitude": latitude,
            "longitude": longitude,
        }
    )


def test_pretrained_weights_approach_markov_on_log_without_repeat_visits():
    result = recbole_stgcan.evaluate(source=simulate_city_pass())
    for metrics in (result, result["without_time"]):
        assert metrics["best_rule"]["model"] == "Markov"
        # Markov is the process that generated the log, so no model can have a higher expected MRR.
        assert metrics["test"]["mrr"] > 0.95 * metrics["best_rule"]["test"]["mrr"]


def test_pretrained_weights_match_best_rule_on_log_with_dates_only():
    log = simulate_city(users=120, venues=900, checkins=9000, seed=2)
    result = recbole_stgcan.evaluate(source=log.assign(time=log["time"].dt.strftime("%Y-%m-%d")).drop_duplicates())
    for metrics in (result, result["without_time"]):
        assert metrics["test"]["mrr"] >= metrics["best_rule"]["test"]["mrr"]
