"""`tune` and `compare` on a real Ray, which runs on loopback."""

import json
import os
import shutil

import pandas as pd
import psutil
import pytest
import yaml

import recbole_stgcan
from recbole_stgcan import UserError
from recbole_stgcan.config.registry import build_settings
from recbole_stgcan.tuning.cluster import open_ray_session
from recbole_stgcan.tuning.trial_store import TrialStore
from tests.plugins.example_models import LastVenueModel
from tests.support import simulate_small_log

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_session")]


@pytest.fixture(scope="module")
def ray_session(tmp_path_factory):
    """One Ray for the whole module, because starting it takes longer than the searches."""
    original_environment = os.environ.copy()
    earlier_processes = set(psutil.Process().children(recursive=True))
    with open_ray_session(None, tmp_path_factory.mktemp("ray")) as ray:
        assert os.environ["HOME"] == original_environment["HOME"]
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        ray_processes = set(psutil.Process().children(recursive=True)) - earlier_processes
        assert ray_processes
        yield
    assert os.environ.keys() <= original_environment.keys()
    _, alive_processes = psutil.wait_procs(ray_processes, timeout=20)
    assert not alive_processes


@pytest.fixture
def single_actor(monkeypatch):
    """Run one trial at a time. Each further actor would import torch, which takes longer than its trials."""
    monkeypatch.setattr("recbole_stgcan.tuning.trials.count_available_slots", lambda *_: 1)


def write_space(directory, space):
    (directory / "space.yaml").write_text(yaml.safe_dump(space))
    return directory / "space.yaml"


@pytest.fixture(scope="module")
def search_options(tmp_path_factory):
    return {
        "space": write_space(tmp_path_factory.mktemp("space"), {"learning_rate": {"loguniform": [1e-5, 1e-3]}}),
        "trials": 4,
        "epochs": 8,
        "stopping_step": 8,
        "train_batch_size": 400,
        "protocol": "leave_one_out",
    }


@pytest.fixture(scope="module")
def tuning_result(ray_session, search_options, small_dataset, tmp_path_factory):
    return recbole_stgcan.tune(**small_dataset, **search_options, output=tmp_path_factory.mktemp("search") / "out")


def test_first_trial_has_defaults_and_asha_stops_weak_trials(tuning_result):
    trials = tuning_result.trials.set_index("trial")
    assert trials["learning_rate"][0] == build_settings("STGCAN", {}).learning_rate
    assert (trials["epochs"][trials["status"] == "stopped early"] < 8).any()


def test_only_best_trial_is_tested(tuning_result):
    assert tuning_result.best_run.result["valid"]["mrr"] == tuning_result.trials["valid"].max()
    assert len(list(tuning_result.folder.rglob("ranks.parquet"))) == 1


def test_report_lists_trials(tuning_result):
    assert "<h2>Trials" in recbole_stgcan.report(tuning_result.folder).read_text()


def test_best_yaml_reproduces_validation_metrics(tuning_result, tmp_path):
    run = recbole_stgcan.train(config_files=tuning_result.folder / "best.yaml", output=tmp_path)
    assert run.result["valid"] == tuning_result.best_run.result["valid"]


def test_resumed_search_runs_only_unfinished_trials(tuning_result, search_options, small_dataset, tmp_path):
    directory = shutil.copytree(tuning_result.folder, tmp_path / "out")
    store = json.loads((directory / "search.json").read_text())
    store["trials"][3] |= {"status": "unfinished", "curve": []}
    (directory / "search.json").write_text(json.dumps(store))
    recbole_stgcan.tune(**small_dataset, **search_options, output=directory)
    *completed_trials, resumed_trial = json.loads((directory / "search.json").read_text())["trials"]
    assert completed_trials == store["trials"][:3]  # A repeated trial would have another duration.
    assert resumed_trial["settings"] == store["trials"][3]["settings"]
    assert resumed_trial["curve"]
    with pytest.raises(UserError, match="other settings"):
        recbole_stgcan.tune(**small_dataset, **search_options, output=directory, seed=1)


@pytest.mark.usefixtures("single_actor")
def test_best_trial_is_independent_of_test_rows(tuning_result, search_options, tmp_path):
    log = simulate_small_log().sort_values("time", kind="stable")
    test_rows = log.groupby("user_id").tail(1).index
    venue_columns = ["venue_id", "latitude", "longitude", "category"]
    log.loc[test_rows, venue_columns] = log.loc[test_rows[::-1], venue_columns].set_axis(test_rows)
    options = {"dataset": "town", "data_path": str(tmp_path), "source": log, "output": tmp_path / "out"}
    actual = recbole_stgcan.tune(**options, **search_options).best_run
    expected = tuning_result.best_run
    assert actual.folder.name == expected.folder.name
    assert actual.result["valid"] == expected.result["valid"]
    assert actual.result["test"] != expected.result["test"]


@pytest.mark.usefixtures("single_actor")
def test_diverging_trial_is_recorded_and_raises_if_all_trials_fail(small_dataset, tmp_path):
    options = {**small_dataset, "epochs": 1, "train_batch_size": 200, "output": tmp_path / "out"}
    options |= {"space": write_space(tmp_path, {"learning_rate": [1e30]})}
    recbole_stgcan.tune(trials=2, **options)
    assert pd.read_csv(tmp_path / "out/trials.csv")["status"].tolist() == ["finished", "failed"]
    store = TrialStore.load(tmp_path / "out")
    del store.trials[0]
    store.save()
    with pytest.raises(UserError, match=r"No trial succeeded.*--learning_rate"):
        recbole_stgcan.tune(trials=1, **options)


def test_trial_larger_than_every_node_is_rejected(small_dataset, tmp_path):
    with pytest.raises(UserError, match="No Ray node has 999 CPUs"):
        recbole_stgcan.tune(**small_dataset, cpus_per_trial=999, output=tmp_path)


def test_compare_on_cluster_matches_local_runs(small_dataset, trained_run, tmp_path):
    comparison = recbole_stgcan.compare("BPR", **small_dataset, epochs=2, output=tmp_path, ray_address="auto")
    expected = {model_name: trained_run(model_name).result["test"]["mrr"] for model_name in ("BPR", "Habit")}
    assert comparison.metrics.set_index("label")["mrr"].to_dict() == expected


@pytest.mark.usefixtures("single_actor")
def test_compare_searches_each_trainable_model_including_local_class(small_dataset, tmp_path):
    class Local(LastVenueModel):
        """A class that Ray's workers cannot import."""

    comparison = recbole_stgcan.compare(
        [Local, "PRME"], **small_dataset, trials=2, epochs=2, weight_decay=0.3, output=tmp_path
    )
    assert not comparison.failures
    assert [len(TrialStore.load(directory).trials) for directory in tmp_path.glob("search-*")] == [2, 2]
    (local_directory,) = tmp_path.glob("search-*Local-*")
    settings = comparison.runs["Local"][0].settings
    assert settings.learning_rate == TrialStore.load(local_directory).get_best_trial().settings["learning_rate"]
    assert settings.weight_decay == 0.3
