"""User deletion from the files of runs."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import safetensors.numpy

import recbole_stgcan
from recbole_stgcan import Recommender, Run, UserError
from recbole_stgcan.cli.main import main
from recbole_stgcan.config.registry import MODEL_GROUPS
from recbole_stgcan.models.factory import build_model
from tests.storage.support import (
    MARKERS,
    SIMULATED_LOG,
    USER,
    compute_scores,
    find_markers,
    read_files,
    train_run,
)
from tests.support import ROOT, run_python


@pytest.mark.slow
@pytest.mark.parametrize("model", [*MODEL_GROUPS["all"], "FPMC"])
def test_forget_removes_user_from_files_and_keeps_other_scores(model, tmp_path):
    run = train_run(model, tmp_path, refit=model == "STGCAN")
    assert find_markers(run.folder) == find_markers(tmp_path / "dataset") == list(MARKERS)
    expected_queries = run.ranks.loc[run.ranks["user"] != USER, "user"]
    original_dataset = run.load_dataset()
    recommender = Recommender(run.folder)
    # FPMC cannot serve a user who has no training row.
    expected_users = set(recommender.recommend(k=1)["user"]) - {USER}
    expected_count = recommender.store.count_visits(USER)
    assert recommender.forget(USER) == expected_count
    assert find_markers(tmp_path) == []
    if model == "GETNext":
        # Its transition graph is computed from the training rows at load time, so reloading removes the user's edges.
        training = original_dataset.drop_users([USER]).apply_training_schema(
            original_dataset.select_training_rows().training_schema
        )
        weights = recommender.scorer.model.state_dict()
        recommender.scorer.model = build_model(run.settings, training).eval()
        recommender.scorer.model.load_state_dict(weights)
    expected_scores = compute_scores(recommender)
    assert set(expected_scores.index.get_level_values("user")) == expected_users
    pd.testing.assert_series_equal(compute_scores(Recommender(run.folder)), expected_scores, atol=1e-4)
    assert Run(run.folder).ranks["user"].tolist() == expected_queries.tolist()


@pytest.mark.slow
def test_forget_in_countnet_run_imports_no_training_library(tmp_path):
    shutil.copytree(ROOT / "tests/released/format_4/runs/CountNet", tmp_path / "run")
    script = "import sys, recbole_stgcan; recbole_stgcan.forget('run', user='1'); print(*sys.modules)"
    assert not {"torch", "recbole", "ray"} & set(run_python("-c", script, cwd=tmp_path).split())
    assert "1" not in Run(tmp_path / "run").vocabulary.users


@pytest.mark.slow
def test_evaluate_after_forget_equals_mrr_of_remaining_ranks(tmp_path):
    # BPR's scores depend on the weights alone, and with no exclusive venue the candidates stay the same.
    run = train_run("BPR", tmp_path, SIMULATED_LOG, protocol="leave_one_out")
    expected_mrr = (1 / run.ranks.loc[run.ranks["user"] != "2", "rank"]).mean()
    assert expected_mrr != pytest.approx(run.result["test"]["mrr"], abs=1e-3)
    recbole_stgcan.forget(run.folder, user="2")
    assert recbole_stgcan.evaluate(run.folder)["test"]["mrr"] == pytest.approx(expected_mrr, abs=1e-4)


@pytest.mark.slow
def test_forget_overwrites_user_embedding_and_deletes_report(tmp_path):
    run = train_run("STGCAN", tmp_path)
    report_path = recbole_stgcan.report(run.folder)
    weights_path = run.folder / "weights.safetensors"
    user_index = run.load_dataset().select_training_rows().log.users.get_index(USER)
    embedding = safetensors.numpy.load_file(weights_path)["encoder.users.weight"][user_index].tobytes()
    for name in ("checkpoint.safetensors", ".checkpoint.safetensors.1.part"):  # left by a killed process
        shutil.copyfile(weights_path, run.folder / name)
    main(["forget", f"--run={run.folder}", f"--user={USER}"])
    assert embedding not in read_files(run.folder)
    assert not report_path.exists()
    with pytest.raises(UserError, match=f"{USER} is not in the run"):
        recbole_stgcan.forget(run.folder, user=USER)
    recbole_stgcan.forget(run.folder, user=[2, 3])
    assert len(Recommender(run.folder).recommend(k=1)) == 12


@pytest.mark.slow
def test_forget_is_atomic_at_every_rename(tmp_path, monkeypatch):
    project_directory = tmp_path / "project"
    run_directory = train_run("Habit", project_directory).folder
    crash_directories = []

    def wrap_with_snapshot(rename):
        def copy_and_rename(path, target):
            crash_directories.append(shutil.copytree(project_directory, tmp_path / f"crash-{len(crash_directories)}"))
            return rename(path, target)

        return copy_and_rename

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", wrap_with_snapshot(Path.replace))
        patch.setattr(Path, "rename", wrap_with_snapshot(Path.rename))
        recbole_stgcan.forget(run_directory, user=USER)
    assert len(crash_directories) >= 9
    for rename_count, crash_directory in enumerate(crash_directories):
        shutil.rmtree(project_directory)
        crash_directory.rename(project_directory)
        assert len(Recommender(run_directory).recommend(k=1)) == (14 if rename_count else 15)
        recbole_stgcan.forget(run_directory, user=USER)
        assert find_markers(project_directory) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "run", ["format_1/runs/STGCAN", "format_1/runs/Habit", "format_1/runs/BPR", "format_2/runs/STGCAN"]
)
def test_released_run_supports_forget(run, tmp_path, caplog):
    recommender = Recommender(shutil.copytree(ROOT / "tests/released" / run, tmp_path / "run"))
    recommender.forget("1")
    pd.testing.assert_frame_equal(Recommender(tmp_path / "run").recommend(), recommender.recommend(), atol=1e-4)
    assert "1" not in set(Run(tmp_path / "run").ranks["user"])
    assert "Found no dataset directory" in caplog.text
