"""The datasets, runs and journal that earlier releases stored open with the same results.

| Directory | Release | Commit | Notes |
|---|---|---|---|
| format_1 | 0.1.0 | a8053a7 | 3 epochs, embedding size 8; a second STGCAN run was interrupted after 2 epochs |
| format_1 | 0.2.0 | 291781c | Added BPR, and Habit without the target time |
| format_2 | 0.3.0 | e2cabb7 | STGCAN has `refit=True` |
| format_3 | 0.4.0 | 2c0a05b | |
| format_4 | 0.5.0 | e63a344 | Python 3.11 and pandas 2; Habit has an empty `private_categories` |

The source is `LOG`, as those releases simulated it. The files are never regenerated: if a test fails, fix the code.
A new format gets a new directory. `format_4/pretrained.safetensors` has the pretrained CountNet weights of 0.5.0.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import safetensors.numpy

import recbole_stgcan
from recbole_stgcan import Recommender, Run
from recbole_stgcan.dataset_prep.atomic import read_atomic_files
from recbole_stgcan.dataset_prep.simulate import simulate_city

FIXTURES = Path(__file__).parent
LOG = simulate_city(users=15, venues=20, checkins=600, seed=7)
NO_POLICY = {"min_visitors": 1, "builtin_privacy_rules": False}
MODELS_BY_VERSION = {
    1: ["STGCAN", "STGCANPlus", "BPR", "Habit"],
    2: ["STGCAN", "STGCANPlus", "CountNet", "BPR", "Habit"],
    3: ["STGCAN", "GeoSAN", "DeepMove", "PRME", "KGCN"],
    4: ["STGCAN", "STGCANPlus", "CountNet", "CountGRU", "BPR", "Habit"],
}
RUNS = [(version, model) for version, models in MODELS_BY_VERSION.items() for model in models]


@pytest.fixture
def enter_release(tmp_path, monkeypatch):
    """Return a function that makes a copy of one format's files the working directory."""
    return lambda version: monkeypatch.chdir(shutil.copytree(FIXTURES / f"format_{version}", tmp_path / "copy"))


def read_json(path):
    return json.loads(Path(path).read_bytes())


def read_recommendations(name):
    return pd.read_csv(f"recommendations/{name}.csv", dtype={"user": str, "venue": str})


def assert_recommendations_equal(actual, expected):
    pd.testing.assert_frame_equal(actual[expected.columns], expected, check_dtype=False, rtol=0, atol=1e-4)


def assert_dataset_unchanged(version):
    actual, expected = (
        {path.name: path.read_bytes() for path in (root / "dataset/town").iterdir()}
        for root in (Path(), FIXTURES / f"format_{version}")
    )
    assert actual == expected


def is_home_recommended_to_other_user(recommender):
    position = LOG[["latitude", "longitude"]].median().to_dict()
    visit = {"venue": "flat", "time": LOG["time"].max() + pd.Timedelta(days=1), "category": "Zuhause", **position}
    recommender.observe([{"user": user, **visit} for user in "567"])
    return "flat" in set(recommender.recommend("1", k=99)["venue"])


@pytest.mark.slow
@pytest.mark.parametrize(("version", "model"), RUNS)
def test_evaluate_reproduces_stored_metrics(version, model, enter_release):
    enter_release(version)
    shutil.rmtree("dataset")  # A run is self-contained.
    expected = read_json(f"runs/{model}/result.json")
    actual = recbole_stgcan.evaluate(f"runs/{model}")
    if version == 1:  # Later releases compute additional metrics.
        assert actual["valid"].items() >= expected["valid"].items()
        assert actual["test"].items() >= expected["test"].items()
    else:
        assert actual.items() >= expected.items()


@pytest.mark.slow
@pytest.mark.parametrize(("version", "model"), RUNS)
def test_recommend_reproduces_stored_scores(version, model, enter_release):
    enter_release(version)
    expected = read_recommendations(model)
    actual = recbole_stgcan.recommend(f"runs/{model}", user=expected["user"].unique(), k=5, **NO_POLICY)
    assert_recommendations_equal(actual, expected)


@pytest.mark.parametrize("suffix", ["inter", "gps", "tkg", "item", "kg", "link"])
def test_format_1_dataset_loads_every_column(suffix):
    directory = FIXTURES / "format_1/dataset/town"
    expected = pd.read_csv(directory / f"town.{suffix}", sep="\t", dtype=str)
    actual = getattr(read_atomic_files(directory), suffix)
    for header, column in expected.items():
        name, field_type = header.split(":")
        assert actual[name].tolist() == column.astype(float if field_type == "float" else str).tolist()


@pytest.mark.slow
def test_format_1_dataset_trains_without_rebuild(enter_release):
    enter_release(1)
    expected = read_json("runs/STGCAN/result.json")
    run = recbole_stgcan.train("STGCAN", "town", protocol="leave_one_out", epochs=1, embedding_size=8, output="new")
    assert run.result["queries"] == expected["queries"]
    assert run.result["dataset_note"] == expected["dataset_note"]
    assert_dataset_unchanged(1)


@pytest.mark.slow
@pytest.mark.parametrize("version", [2, 3])
def test_dataset_reproduces_habit_metrics_without_rebuild(version, enter_release):
    enter_release(version)
    recbole_stgcan.prepare("town", source=LOG)
    actual = recbole_stgcan.train("Habit", "town", output="new").result["test"]
    assert actual.items() >= read_json("runs/STGCAN/result.json")["habit"].items()
    assert_dataset_unchanged(version)


def test_format_4_dataset_is_reused(enter_release):
    enter_release(4)
    recbole_stgcan.prepare("town", source=LOG)
    assert_dataset_unchanged(4)


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS_BY_VERSION[1])
def test_format_1_report_shows_stored_metrics(model, enter_release):
    enter_release(1)
    html = recbole_stgcan.report(f"runs/{model}").read_text("utf-8")
    assert f"{model} on town" in html
    assert f">{read_json(f'runs/{model}/result.json')['test']['mrr']:.3f}" in html


@pytest.mark.slow
def test_format_1_run_resumes_from_checkpoint(enter_release):
    enter_release(1)
    run = recbole_stgcan.train(resume="runs/unfinished")
    actual = [epoch["loss"] for epoch in run.history]
    expected = [epoch["loss"] for epoch in read_json("runs/STGCAN/history.json")]
    assert run.is_finished
    assert actual[:2] == expected[:2]
    # A later release may sample other batches, but reinitialized weights would far exceed this tolerance.
    assert actual[2:] == pytest.approx(expected[2:], abs=(expected[0] - expected[2]) / 4)


@pytest.mark.parametrize(
    ("model", "expected_loss"), [("GeoSAN", "BCE"), ("DeepMove", "CE"), ("PRME", "BPR"), ("KGCN", "BCE")]
)
def test_format_3_run_keeps_original_loss(model, expected_loss):
    assert Run(FIXTURES / "format_3/runs" / model).settings.loss_type == expected_loss


@pytest.mark.slow
def test_forget_preserves_upgraded_format_3_settings(enter_release):
    enter_release(3)
    run = Run("runs/STGCAN")
    expected_settings = run.settings
    deleted_user, remaining_user = run.ranks["user"].unique()[:2]
    recbole_stgcan.forget(run.folder, user=deleted_user)
    assert Run(run.folder).settings == expected_settings
    assert not expected_settings.here_term
    assert len(recbole_stgcan.recommend(run.folder, user=remaining_user, k=3)) == 3


@pytest.mark.slow
def test_journal_reproduces_stored_scores(enter_release, monkeypatch):
    enter_release(4)
    released_weights = safetensors.numpy.load_file("pretrained.safetensors")
    monkeypatch.setattr("recbole_stgcan.serving.scorer_loading.load_pretrained_weights", lambda: released_weights)
    with Recommender(source=LOG, journal="live.db") as recommender:
        assert_recommendations_equal(recommender.recommend(k=5, **NO_POLICY), read_recommendations("journal"))


@pytest.mark.slow
@pytest.mark.parametrize("is_rewritten", [False, True])
def test_format_4_run_serves_with_builtin_privacy_rules(is_rewritten, enter_release):
    enter_release(4)
    if is_rewritten:
        recbole_stgcan.forget("runs/CountNet", user="9")
    assert not is_home_recommended_to_other_user(Recommender("runs/CountNet"))


@pytest.mark.slow
def test_format_4_empty_private_categories_disable_privacy_rules(enter_release):
    enter_release(4)
    assert_recommendations_equal(recbole_stgcan.recommend("runs/Habit", k=20), read_recommendations("Habit_default"))
    assert is_home_recommended_to_other_user(Recommender("runs/Habit"))
