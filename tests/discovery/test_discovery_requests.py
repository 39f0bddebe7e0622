"""`within_days` in `Recommender`, `evaluate` and `train`."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import recbole_stgcan
from recbole_stgcan import Recommender
from recbole_stgcan.cli.main import main
from recbole_stgcan.config.registry import build_settings
from recbole_stgcan.dataset_prep.simulate import simulate_city
from recbole_stgcan.discovery.network import load_discovery_weights
from recbole_stgcan.errors import UserError
from recbole_stgcan.training import discovery as discovery_training
from tests.http.support import create_client

pytestmark = pytest.mark.slow

LOG = simulate_city(users=50, venues=400, checkins=3000, seed=2).astype({"user_id": str, "venue_id": str})
LOG = LOG.sort_values("time", ignore_index=True)
USER = LOG["user_id"].value_counts().index[10]


@pytest.fixture(scope="module")
def recommender():
    return Recommender(source=LOG)


def get_probabilities(recommender, **options):
    return recommender.recommend(USER, **options).set_index("venue")["probability"]


def test_results_are_unvisited_and_eligible(recommender):
    visitor_counts = LOG.groupby("venue_id")["user_id"].nunique()
    table = recommender.recommend(within_days=30, k=1000)
    assert table["user"].nunique() == LOG["user_id"].nunique()
    assert table.merge(LOG, left_on=["user", "venue"], right_on=["user_id", "venue_id"]).empty
    assert visitor_counts[table["venue"]].min() == 3
    assert not table["category"].str.startswith("Home").any()


def test_probability_grows_with_the_period(recommender):
    candidates = list(get_probabilities(recommender, within_days=30).index)
    table = pd.DataFrame(
        {days: get_probabilities(recommender, within_days=days, candidates=candidates) for days in (1, 7, 30, 90)}
    )
    assert (np.diff(table, prepend=0, append=1) > 0).all()


@pytest.mark.parametrize("options", [{"radius_km": 5}, {"category": "Café"}, {"max_per_category": 1}])
def test_filters_leave_probabilities_unchanged(recommender, options):
    actual = get_probabilities(recommender, within_days=30, k=3, **options)
    expected = get_probabilities(recommender, within_days=30, candidates=list(actual.index))
    assert len(actual) == 3
    pd.testing.assert_series_equal(actual, expected, rtol=1e-4)


def test_observed_visits_equal_a_rebuilt_index(recommender):
    live = Recommender(source=LOG[:-30])
    before = live.recommend(within_days=30)
    for start in range(len(LOG) - 30, len(LOG), 10):
        live.observe(LOG[start : start + 10])
        actual = live.recommend(within_days=30, explain=True)
    assert not actual["score"].equals(before["score"])
    pd.testing.assert_frame_equal(actual, recommender.recommend(within_days=30, explain=True), rtol=1e-4)


def test_time_hides_later_visits(recommender):
    time = LOG["time"].iloc[2000]
    expected = Recommender(source=LOG[LOG["time"] < time]).recommend(USER, within_days=7, time=time)
    actual = recommender.recommend(USER, within_days=7, time=time)
    assert list(actual["venue"][:3]) == list(expected["venue"][:3])


def test_position_without_a_history_gets_nearby_venues(recommender):
    table = recommender.recommend(latitude=35.68, longitude=139.7, within_days=30, radius_km=8, k=3, explain=True)
    assert len(table) == 3
    assert table["probability"].min() > 1e-6


def test_explanations_count_common_visitors(recommender):
    visitors = LOG.groupby("venue_id")["user_id"].agg(set)
    match_count = 0
    for row in recommender.recommend(USER, within_days=30, explain=True).itertuples():
        reasons = row.explanation["reasons"]
        assert f"{len(visitors[row.venue])} other people have been there" in reasons
        if match := re.match(r"(\d+) people who have been to venue (.+), like you", reasons[0]):
            match_count += 1
            assert USER in visitors[match[2]]
            assert int(match[1]) == len(visitors[match[2]] & visitors[row.venue]) >= 3
    assert match_count


@pytest.mark.parametrize("within_days", [0, 91, 1.5])
def test_period_out_of_range_is_rejected(recommender, within_days):
    with pytest.raises(UserError, match="within_days"):
        recommender.recommend(USER, within_days=within_days)
    with pytest.raises(UserError, match="within_days"):
        recbole_stgcan.evaluate(source=LOG, within_days=within_days)


def test_http_request_equals_the_python_request(recommender):
    client = create_client(recommender)
    records = client.get("/recommendations", params={"user": USER, "within_days": 30}).json()
    expected = get_probabilities(recommender, within_days=30).to_dict()
    assert {record["venue"]: record["probability"] for record in records} == pytest.approx(expected, rel=1e-4)
    assert client.get("/recommendations", params={"user": USER, "within_days": 91}).status_code in (400, 422)


def test_other_models_are_rejected():
    with pytest.raises(UserError, match="requires the model CountNet, got Habit"):
        Recommender(source=LOG, model="Habit").recommend(USER, within_days=30)


def test_evaluate_reports_the_baselines_and_calibration(tmp_path, capsys):
    LOG.to_csv(tmp_path / "log.csv", index=False)
    main(["evaluate", f"--source={tmp_path / 'log.csv'}", "--within_days=30", f"--output={tmp_path / 'output'}"])
    result = json.loads((tmp_path / "output" / "result.json").read_text())
    for key in ("test", "popular", "ease"):
        assert result[key].keys() == {"recall@10", "coverage@10", "top_venue_share"}
    assert result["test"]["recall@10"] > result["popular"]["recall@10"]
    assert 0 < result["calibration"]["predicted"] < 1
    assert "EASE" in capsys.readouterr().out


def test_tuned_run_serves_and_evaluates_its_own_weights(tmp_path, monkeypatch, recommender):
    # Pretrained weights that rank in reverse guarantee that an epoch is better.
    weights = load_discovery_weights()
    weights |= {"output.weight": 0 * weights["output.weight"], "linear.weight": 0 * weights["linear.weight"] - 0.01}
    monkeypatch.setattr(discovery_training, "load_discovery_weights", lambda: weights)
    run = recbole_stgcan.train(
        "CountNet", "log", source=LOG, data_path=str(tmp_path), output=tmp_path / "run", within_days=30, epochs=1
    )
    assert not np.array_equal(run.load_weights("discovery.safetensors")["output.weight"], weights["output.weight"])
    assert recbole_stgcan.evaluate(run.folder, within_days=30)["test"] == run.result["discovery"]["test"]
    tuned = get_probabilities(Recommender(run.folder), within_days=30)
    assert not tuned.equals(get_probabilities(recommender, within_days=30))


def test_unset_period_is_not_in_the_cache_key():
    assert "within_days" not in build_settings("CountNet", {}).compute_cache_key()
    assert "within_days" in build_settings("CountNet", {"within_days": 7}).compute_cache_key()
