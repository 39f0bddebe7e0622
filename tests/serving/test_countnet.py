"""Serving and evaluating the pretrained CountNet on a log, without a run."""

import json
import re
from functools import cache

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

import recbole_stgcan
from recbole_stgcan import Recommender, UserError
from recbole_stgcan.cli.main import main
from recbole_stgcan.dataset_prep.simulate import simulate_city
from recbole_stgcan.files import get_properties_directory
from tests.support import simulate_small_log

WEIGHTS_PATH = get_properties_directory() / "model" / "CountNet.safetensors"
LOG = simulate_city(users=120, venues=900, checkins=9000, seed=2).astype({"user_id": str, "venue_id": str})
LOG = LOG.sort_values(["user_id", "time"]).drop_duplicates(["user_id", "time"])
USERS = sorted(LOG["user_id"].unique())[::12]


@cache
def get_recommender():
    return Recommender(source=LOG, merge_within_minutes=0, min_visitors=1, builtin_privacy_rules=False)


def test_pretrained_weights_are_small_and_have_no_embeddings():
    assert WEIGHTS_PATH.stat().st_size < 400_000
    assert max(max(weight.shape) for weight in safetensors.numpy.load_file(WEIGHTS_PATH).values()) < 400


@pytest.mark.slow
def test_evaluate_source_outperforms_habit_and_writes_only_output(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    LOG.to_csv("log.csv", index=False)
    main(["evaluate", "--source=log.csv", "--output=out"])
    result = json.loads((tmp_path / "out/result.json").read_text())
    for metrics in (result, result["without_time"]):
        assert metrics["test"]["mrr"] > metrics["habit"]["mrr"]
    assert result["test"]["mrr"] > result["without_time"]["test"]["mrr"]
    stdout_text = capsys.readouterr().out
    assert "Habit, time hidden" in stdout_text
    assert f"best rule ({result['best_rule']['model']}), test" in stdout_text
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log.csv", "out"]


@pytest.mark.slow
def test_zero_epoch_run_equals_pretrained_model(small_dataset, tmp_path):
    run = recbole_stgcan.train("CountNet", **small_dataset, epochs=0, output=tmp_path)
    assert run.result["test"] == recbole_stgcan.evaluate(source=simulate_small_log())["test"]
    pd.testing.assert_frame_equal(
        recbole_stgcan.recommend(run.folder), recbole_stgcan.recommend(source=simulate_small_log())
    )


@pytest.mark.slow
def test_tuning_without_validation_gain_keeps_pretrained_weights(small_dataset, tmp_path):
    run = recbole_stgcan.train("CountNet", **small_dataset, epochs=1, learning_rate=1.0, output=tmp_path)
    actual = safetensors.numpy.load_file(tmp_path / "weights.safetensors")
    assert run.result["best_epoch"] == 0
    for name, expected in safetensors.numpy.load_file(WEIGHTS_PATH).items():
        np.testing.assert_array_equal(actual[f"network.{name}"], expected)


@pytest.mark.slow
def test_gowalla_result_notes_pretraining_overlap(tmp_path):
    options = {"source": simulate_small_log(), "data_path": str(tmp_path), "min_user_checkins": 1, "epochs": 1}
    comparison = recbole_stgcan.compare("CountNet", "gowalla", output=tmp_path / "out", **options)
    assert "saw part of" in comparison.runs["CountNet"][0].result["dataset_note"]
    assert "saw part of" in comparison.caption
    assert "saw" not in comparison.runs["Habit"][0].result["dataset_note"]


@pytest.mark.parametrize("row_count", [1, 2, 40])
def test_minimal_logs_are_served(row_count):
    table = recbole_stgcan.recommend(source=LOG[:row_count].drop(columns="category"), explain=True, k=99)
    assert set(table["venue"]) == set(LOG["venue_id"][:row_count])
    assert table["time"].isna().all()


@pytest.mark.slow
@pytest.mark.parametrize("time", [None, "2024-01-01T08:30"])
def test_filters_return_k_eligible_venues_with_unchanged_scores(time):
    unfiltered = get_recommender().recommend(USERS, k=999, time=time)
    assert (unfiltered.groupby("user").size() == LOG["venue_id"].nunique()).all()
    assert unfiltered.groupby("user")["probability"].sum().between(0.2, 1).all()
    expected_top_k = unfiltered[unfiltered["rank"] <= 150].reset_index(drop=True)
    assert get_recommender().recommend(USERS, k=150, time=time).equals(expected_top_k)
    visited_pairs = set(zip(LOG["user_id"], LOG["venue_id"], strict=True))
    filters = {"new_only": True, "category": "Café", "radius_km": 1.5}
    masks = {
        "new_only": [pair not in visited_pairs for pair in zip(unfiltered["user"], unfiltered["venue"], strict=True)],
        "category": unfiltered["category"] == "Café",
        "radius_km": unfiltered["distance_km"] <= 1.5,
    }
    for names in (*([name] for name in filters), list(filters)):
        expected = unfiltered[np.all([masks[name] for name in names], axis=0)]
        for k in (5, 200):
            actual = get_recommender().recommend(USERS, k=k, time=time, **{name: filters[name] for name in names})
            assert actual.groupby("user").size().equals(expected.groupby("user").size().clip(upper=k))
            joined = actual.merge(expected, on=["user", "venue"])
            is_candidate = joined["probability_y"] > 1e-12
            assert len(joined) == len(actual)
            assert is_candidate.any()
            assert np.allclose(joined["score_x"][is_candidate], joined["score_y"][is_candidate], atol=1e-4)


@pytest.mark.slow
def test_category_filter_scores_venues_outside_unfiltered_candidates():
    unfiltered = get_recommender().recommend(USERS, k=999)
    joined = get_recommender().recommend(USERS, k=200, category="Café").merge(unfiltered, on=["user", "venue"])
    assert ((joined["probability_x"] > 1e-12) & (joined["probability_y"] < 1e-12)).any()


@pytest.mark.slow
def test_visits_of_other_users_affect_untimed_request_immediately():
    recommender = Recommender(source=LOG)
    last_visit = LOG[LOG["user_id"] == USERS[0]].iloc[-1]
    new_venue = {"venue_id": "new", "latitude": last_visit["latitude"] + 0.01, "longitude": last_visit["longitude"]}
    probabilities = []
    for user_indices in (range(3), range(3, 40)):
        start = LOG["time"].max() + pd.Timedelta(hours=user_indices.stop)
        visits = [
            {"user_id": f"user {index}", "time": start + pd.Timedelta(minutes=minutes), **venue}
            for index in user_indices
            for venue, minutes in (({"venue_id": last_visit["venue_id"]}, 0), (new_venue, 40))
        ]
        recommender.observe(visits)
        probabilities.append(recommender.recommend(USERS[0], k=999).set_index("venue")["probability"]["new"])
    assert probabilities[1] > 2 * probabilities[0]


@pytest.mark.slow
def test_explanations_match_log():
    """Few venues and long histories produce routines and shared transitions, so every template occurs."""
    log = simulate_city(users=24, venues=60, checkins=12_000, seed=3).astype({"user_id": str, "venue_id": str})
    log = log.sort_values(["user_id", "time"]).drop_duplicates(["user_id", "time"])
    time = log["time"].max().tz_convert("Asia/Tokyo").normalize() - pd.Timedelta(days=3, hours=15.5)
    table = Recommender(source=log, merge_within_minutes=0).recommend(time=time, k=60, explain=True)[::5]
    history = log[log["time"] < time].assign(
        local_time=lambda visits: visits["time"].dt.tz_convert("Asia/Tokyo"),
        previous_venue=lambda visits: visits.groupby("user_id")["venue_id"].shift(),
    )
    seen_templates = set()
    for row in table.itertuples():
        user_visits = history[history["user_id"] == row.user]
        other_visits = history[history["user_id"] != row.user]
        user_venue_visits = user_visits[user_visits["venue_id"] == row.venue]
        other_venue_visits = other_visits[other_visits["venue_id"] == row.venue]
        last_venue = user_visits["venue_id"].iloc[-1]
        local_times = user_venue_visits["local_time"]
        morning_dates = set(local_times.dt.date[local_times.dt.hour.between(5, 11)])
        user_transition_count = (user_venue_visits["previous_venue"] == last_venue).sum()
        category_visit_count = (user_visits["category"] == row.category).sum()
        transition_users = other_venue_visits["user_id"][other_venue_visits["previous_venue"] == last_venue]
        has_common_transition = transition_users.nunique() >= 3
        is_frequent = 20 * len(transition_users) >= (other_visits["previous_venue"] == last_venue).sum()
        for sentence in row.explanation["reasons"]:
            text = re.sub(r"\bonce\b", "1 times", sentence).replace("twice", "2 times")
            template = re.sub(r"[\d.]+", "N", text)
            numbers = [float(number) for number in re.findall(r"[\d.]+", text)]
            week_count = int(numbers[-1]) if numbers else 0
            weekly_dates = {(time - pd.Timedelta(weeks=week + 1)).date() for week in range(week_count)}
            is_correct = {
                f"N of your last N {time.day_name()} mornings": numbers[:1] == [len(morning_dates & weekly_dates)],
                "you have gone there from here N times": numbers == [user_transition_count],
                "you have been there N times": numbers == [len(user_venue_visits)],
                "you have been to a place of this kind N times": numbers == [category_visit_count],
                "people often go there from here": has_common_transition and is_frequent,
                "others have gone there from here": has_common_transition,
                "N other people have been there": numbers == [max(other_venue_visits["user_id"].nunique(), 3)],
                "N m away": numbers == [pytest.approx(1000 * row.distance_km, abs=5)],
                "N km away": numbers == [pytest.approx(row.distance_km, abs=0.05)],
                "where you were last": row.venue == last_venue,
            }
            assert is_correct[template], (sentence, row)
            seen_templates.add(template)
    assert seen_templates == is_correct.keys()


@pytest.mark.parametrize(
    ("options", "message"), [({}, "Give either"), ({"source": "absent.csv"}, "no file or directory")]
)
def test_run_or_source_is_required(options, message):
    for function in (recbole_stgcan.recommend, recbole_stgcan.evaluate):
        with pytest.raises(UserError, match=message):
            function(**options)


@pytest.mark.parametrize(
    ("local_times", "sentence"),
    [
        (["11:50", "12:10", "12:30"], "3 of your last 3 Monday afternoons"),
        (["01:00"], "3 of your last 3 Sunday nights"),
    ],
)
def test_routine_covers_whole_stay_and_assigns_night_to_previous_day(local_times, sentence):
    times = [f"2023-01-{day:02} {local_time}" for day in (2, 9, 16) for local_time in local_times]
    log = pd.DataFrame({"user": "a", "venue": "x", "time": times, "latitude": 51.5, "longitude": -0.1})
    table = recbole_stgcan.recommend(source=log, time=f"2023-01-23T{local_times[-1]}", explain=True)
    assert table["explanation"][0]["reasons"][0] == sentence
