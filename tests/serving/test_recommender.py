"""`Recommender.recommend` on trained runs: defaults, filters, histories, errors and output formats."""

import io
import json
import shutil
from functools import cache

import numpy as np
import pandas as pd
import pytest

import recbole_stgcan
from recbole_stgcan import Recommender, UserError
from recbole_stgcan.cli.main import main
from recbole_stgcan.config.registry import MODEL_GROUPS
from tests.support import simulate_small_log

pytestmark = pytest.mark.slow

LOG = simulate_small_log().astype({"user_id": str, "venue_id": str}).sort_values("time")
USER = LOG["user_id"].iloc[0]
PERMISSIVE_POLICY = {"min_visitors": 1, "builtin_privacy_rules": False}
USER_VISITS = LOG[LOG["user_id"] == USER][["user_id", "venue_id", "time"]]


@pytest.fixture(scope="module")
def get_recommender(trained_run):
    return cache(
        lambda model="STGCAN", **settings: Recommender(trained_run(model, **settings).folder, **PERMISSIVE_POLICY)
    )


def test_default_time_is_last_visit_plus_median_gap(get_recommender):
    table = get_recommender().recommend(USER, k=40)
    expected_gap = pd.Timedelta(seconds=get_recommender().store.dataset.median_gap_s)
    assert pd.Timestamp(table["time"][0]) - USER_VISITS["time"].max() == expected_gap
    assert table.set_index("venue")["distance_km"][USER_VISITS["venue_id"].iloc[-1]] == 0
    assert table["rank"].tolist() == list(range(1, 41))
    assert table["score"].is_monotonic_decreasing


def test_batch_equals_single_user_requests(get_recommender):
    actual = get_recommender("STGCANPlus").recommend(k=3)
    expected = pd.concat([get_recommender("STGCANPlus").recommend(user, k=3) for user in actual["user"].unique()])
    assert len(actual) == 120
    pd.testing.assert_frame_equal(actual, expected.reset_index(drop=True), atol=1e-4)


def test_filters_preserve_order(get_recommender):
    unfiltered = get_recommender().recommend(USER, k=40)
    category = unfiltered["category"][3]
    radius_km = unfiltered["distance_km"].median()
    cases = [
        ({"radius_km": radius_km}, unfiltered["distance_km"] <= radius_km),
        ({"category": category.upper()}, unfiltered["category"] == category),
        ({"new_only": True}, ~unfiltered["venue"].isin(USER_VISITS["venue_id"])),
    ]
    for options, is_included in cases:
        assert 0 < is_included.sum() < 40
        assert (
            get_recommender().recommend(USER, k=40, **options)["venue"].tolist()
            == unfiltered["venue"][is_included].tolist()
        )
    assert get_recommender().recommend(USER, radius_km=1e-6, new_only=True).empty


def test_history_is_deduplicated_and_unknown_venues_are_counted(get_recommender):
    recommender = get_recommender("UserFrequency")
    time = USER_VISITS["time"].max() + pd.Timedelta(days=1)
    new_visits = pd.DataFrame({"user_id": USER, "venue_id": [USER_VISITS["venue_id"].iloc[0], "unknown"], "time": time})
    before = recommender.recommend(USER, k=40)
    after = recommender.recommend(history=pd.concat([USER_VISITS, new_visits]), k=40)
    score_change = after.set_index("venue")["score"] - before.set_index("venue")["score"]
    assert score_change[score_change.abs() > 1e-3].round().to_dict() == {USER_VISITS["venue_id"].iloc[0]: 1}
    assert after.attrs["skipped_visits"] == 1


@pytest.mark.parametrize("model", MODEL_GROUPS["all"])
def test_new_user_is_served(model, get_recommender):
    assert (
        get_recommender(model).recommend(history=USER_VISITS.assign(user_id="new-id"))["user"].tolist()
        == ["new-id"] * 10
    )


def test_new_user_is_rejected_without_oov_embedding(get_recommender):
    with pytest.raises(UserError, match=r"cannot serve the new user new-id.*--user_dropout"):
        get_recommender("PRME", user_dropout=0).recommend(history=USER_VISITS.assign(user_id="new-id"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"user": "missing-id"}, "User missing-id is not in this run"),
        ({"user": USER, "time": "1999-01-01"}, "no check-in before"),
        ({"time": "tomorrow"}, "Bad value for --time"),
        ({"k": 0}, "Bad value for --k"),
        ({"category": "Stasion"}, "Did you mean Station"),
    ],
)
def test_invalid_request_error_names_cause(options, message, get_recommender):
    with pytest.raises(UserError, match=message):
        get_recommender().recommend(**options)


@pytest.mark.parametrize("model", ["STGCAN", "STGCANPlus"])
def test_explanation_terms_sum_to_score(model, get_recommender):
    table = get_recommender(model).recommend(USER, k=40, explain=True)
    assert [sum(explanation["terms"].values()) for explanation in table["explanation"]] == pytest.approx(
        list(table["score"]), abs=1e-3
    )
    top_venue = USER_VISITS["venue_id"].mode()[0]
    assert table.set_index("venue")["explanation"][top_venue]["visits"][0]["venue"] == top_venue
    assert all(explanation.keys() == {"terms", "visits", "others"} for explanation in table["explanation"])
    assert all(explanation["others"].keys() == {"count", "weight"} for explanation in table["explanation"])
    assert any(explanation["others"]["count"] for explanation in table["explanation"])


def test_output_formats_agree(trained_run, capsys):
    def run_command(output_format):
        main(
            [
                "recommend",
                f"--run={trained_run('STGCAN').folder}",
                f"--user={USER}",
                "--explain",
                f"--format={output_format}",
            ]
        )
        return capsys.readouterr().out

    rows = json.loads(run_command("json"))
    features = json.loads(run_command("geojson"))["features"]
    assert [feature["geometry"]["coordinates"] for feature in features] == [
        [row["longitude"], row["latitude"]] for row in rows
    ]
    assert np.allclose(pd.read_csv(io.StringIO(run_command("csv")))["score"], [row["score"] for row in rows])
    assert run_command("table").count("past visits:") == 10


def test_moved_run_is_served_without_dataset_directory(tmp_path, capsys):
    run = recbole_stgcan.train(
        dataset="log", source=LOG, data_path=str(tmp_path / "data"), epochs=1, output=tmp_path / "a"
    )
    expected = Recommender(run.folder).recommend(USER)["venue"].tolist()
    shutil.rmtree(tmp_path / "data")
    run.folder.rename(tmp_path / "b")
    main(["recommend", f"--run={tmp_path / 'b'}", f"--user={USER}", "--format=json"])
    assert [row["venue"] for row in json.loads(capsys.readouterr().out)] == expected
