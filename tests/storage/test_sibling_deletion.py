"""User deletion from the other results of a run's comparison, study or search."""

import shutil

import pytest
from filelock import FileLock

import recbole_stgcan
from recbole_stgcan import Recommender, Run, UserError
from recbole_stgcan.api.directories import open_job_directory
from recbole_stgcan.files import hash_json, write_json
from recbole_stgcan.storage.external_result import ExternalResult
from recbole_stgcan.storage.run import get_training_lock_path
from tests.storage.support import LOG, MARKERS, USER, find_markers, train_run

pytestmark = pytest.mark.slow


def create_job_runs(command, directory):
    """Return two equal runs in the directory of a job that has not written its index file."""
    job_directory = open_job_directory(command, directory / "job", "log", None)
    run = train_run("Habit", directory, name="job/first")
    return run, Run(shutil.copytree(run.folder, job_directory / "second"))


def test_forget_deletes_user_from_whole_comparison(tmp_path):
    options = {"source": LOG, "data_path": str(tmp_path), "epochs": 1, "output": tmp_path / "comparison"}
    comparison = recbole_stgcan.compare("Habit,PRME", "log", protocol="leave_one_out", **options)
    with pytest.raises(UserError, match="No run here"):
        recbole_stgcan.report(comparison.folder, user=USER, model="STGCAN")
    report_path = recbole_stgcan.report(comparison.folder, user=USER)
    checkpoint_path = comparison.folder / "search/checkpoints/trial-3.safetensors"
    checkpoint_path.parent.mkdir(parents=True)
    checkpoint_path.touch()
    (run,) = comparison.runs["Habit"]
    ExternalResult.create(comparison.folder / "external", run.result, run.ranks)
    assert USER in set(run.ranks["user"])
    expected_count = Recommender(run.folder).store.count_visits(USER)
    assert recbole_stgcan.forget(run.folder, user=USER) == expected_count
    assert not report_path.exists()
    assert not checkpoint_path.exists()
    assert find_markers(tmp_path) == []
    expected_users = Run(run.folder).ranks["user"].tolist()
    assert ExternalResult(comparison.folder / "external").ranks["user"].tolist() == expected_users
    assert Run(comparison.runs["PRME"][0].folder).ranks["user"].tolist() == expected_users


@pytest.mark.parametrize("command", ["study", "tune"])
def test_recommender_deletes_user_from_sibling_runs(command, tmp_path):
    run, sibling = create_job_runs(command, tmp_path)
    Recommender(run.folder).forget(USER)
    assert find_markers(tmp_path) == []
    assert USER in Run(sibling.folder).tombstones


def test_forget_ignores_runs_outside_job_directory(tmp_path):
    run = train_run("Habit", tmp_path, name="runs/first")
    other_directory = shutil.copytree(run.folder, tmp_path / "runs/second")
    (tmp_path / "search.json").touch()
    recbole_stgcan.forget(run.folder, user=USER)
    assert find_markers(other_directory) == list(MARKERS)


def test_forget_updates_only_datasets_with_same_users(tmp_path):
    sources = {"log": LOG, "shorter": LOG[:-20], "other": LOG.assign(time=LOG["time"].dt.floor("D"))}
    datasets = {name: {"source": source} for name, source in sources.items()}
    comparison = recbole_stgcan.compare("Habit", datasets, data_path=str(tmp_path), output=tmp_path / "comparison")
    recbole_stgcan.forget(comparison.runs["log/Habit"][0].folder, user=USER)
    for parent in (tmp_path, comparison.folder):
        assert find_markers(parent / "log") == find_markers(parent / "shorter") == []
        assert find_markers(parent / "other") == list(MARKERS)


def test_unfinished_sibling_is_deleted_unless_it_is_being_trained(tmp_path):
    run, sibling = create_job_runs("compare", tmp_path)
    (sibling.folder / "result.json").unlink()
    with FileLock(get_training_lock_path(sibling.folder)), pytest.raises(UserError, match=r"second .* being trained"):
        recbole_stgcan.forget(run.folder, user=USER)
    assert find_markers(run.folder) == find_markers(tmp_path / "dataset") == []
    assert recbole_stgcan.forget(run.folder, user=USER) > 0
    assert find_markers(tmp_path) == []


def test_sibling_with_unavailable_model_is_reported_and_does_not_stop_others(tmp_path, caplog):
    run, sibling = create_job_runs("compare", tmp_path)
    custom_directory = shutil.copytree(run.folder, run.folder.with_name("custom"))
    manifest = Run(custom_directory).manifest
    manifest["settings"]["model"] = "absent_module:Model"
    write_json(custom_directory / "run.json", manifest | {"own_sha256": hash_json(manifest)})
    with pytest.raises(UserError, match=r"incomplete.*custom may still contain a deleted user.*absent_module"):
        recbole_stgcan.forget(run.folder, user=USER)
    assert find_markers(sibling.folder) == []
    assert Recommender(run.folder).forget("2") > 0
    assert "custom may still contain a deleted user" in caplog.text
