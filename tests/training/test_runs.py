"""Training runs: resuming, early stopping, refitting, and the files of the run directory."""

import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import recbole_stgcan
from recbole_stgcan import Run, UserError
from recbole_stgcan.checking.fixtures import generate_random_dataset
from tests.support import build_environment, create_experiment, simulate_small_log

# Sends itself SIGKILL after a partial write of the third epoch's checkpoint.
KILL_DURING_WRITE_SCRIPT = """
import itertools, os, pathlib, signal, sys, recbole_stgcan
write_bytes = pathlib.Path.write_bytes
checkpoint_numbers = itertools.count(1)
def write_or_kill(path, content):
    if "checkpoint" in path.name and next(checkpoint_numbers) == 3:
        write_bytes(path, content[:1000])
        os.kill(os.getpid(), signal.SIGKILL)
    write_bytes(path, content)
pathlib.Path.write_bytes = write_or_kill
recbole_stgcan.train(dataset="town", data_path=sys.argv[1], output=sys.argv[2], epochs=4, train_batch_size=400)
"""


@pytest.mark.slow
def test_resumed_run_has_same_weights_as_uninterrupted_run(small_dataset, tmp_path):
    run_directory = tmp_path / "killed"
    command = [sys.executable, "-c", KILL_DURING_WRITE_SCRIPT, small_dataset["data_path"], run_directory]
    assert subprocess.run(command, env=build_environment()).returncode == -signal.SIGKILL
    with pytest.raises(UserError, match="--resume"):
        recbole_stgcan.evaluate(run_directory)
    with pytest.raises(UserError, match="--resume"):
        recbole_stgcan.train(**small_dataset, output=run_directory)
    actual = recbole_stgcan.train(resume=run_directory)
    expected = recbole_stgcan.train(**small_dataset, output=tmp_path / "uninterrupted", epochs=4, train_batch_size=400)
    assert [record["loss"] for record in actual.history] == [record["loss"] for record in expected.history]
    expected_weights = (expected.folder / "weights.safetensors").read_bytes()
    assert (run_directory / "weights.safetensors").read_bytes() == expected_weights


@pytest.mark.slow
def test_result_json_has_documented_keys(trained_run):
    run = trained_run("STGCAN")
    result = run.result
    assert result.keys() >= {"model", "dataset", "protocol", "target_time", "seed", "queries", "valid", "test"}
    assert result.keys() >= {"epochs", "seconds", "peak_memory_mb", "train_targets_per_second"}
    assert result["test"].keys() >= {"recall@1", "recall@5", "recall@10", "ndcg@10", "mrr"}
    assert result["protocol"] == "future"
    assert result["habit"].keys() == {"recall@1", "recall@10", "mrr"}
    assert result["habit"].items() <= trained_run("Habit").result["test"].items()
    assert result["reach"]["answerable"] == round(np.isfinite(run.ranks["rank"]).mean(), 4)
    assert result["reach"]["rows_kept"] == round(len(run.load_dataset().checkins) / len(simulate_small_log()), 4)
    assert "simulated" in result["dataset_note"].lower()


@pytest.mark.slow
def test_training_stops_early_and_keeps_best_epoch(small_dataset, tmp_path):
    run = recbole_stgcan.train(
        **small_dataset, output=tmp_path, learning_rate=0.03, train_batch_size=200, stopping_step=1
    )
    assert run.result["epochs"] == run.result["best_epoch"] + 2 < 30
    assert recbole_stgcan.evaluate(tmp_path)["valid"]["mrr"] == max(record["valid"]["mrr"] for record in run.history)


@pytest.mark.slow
def test_finished_run_is_not_overwritten(small_dataset, trained_run):
    with pytest.raises(UserError, match="finished run"):
        recbole_stgcan.train(**small_dataset, output=trained_run("Habit").folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    "file_name", ["run.json", "weights.safetensors", "data.safetensors", "vocabulary.json", "result.json"]
)
def test_corrupted_file_is_rejected_by_name(file_name, trained_run, tmp_path):
    path = shutil.copytree(trained_run("STGCAN").folder, tmp_path / "run") / file_name
    path.write_bytes(path.read_bytes()[:-9] + b"123456789")
    with pytest.raises(UserError, match=f"damaged: {file_name}"):
        recbole_stgcan.evaluate(path.parent)


def test_newer_run_format_is_rejected(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match="format 99"):
        Run(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file_name", "edit_lines"),
    [
        ("town.tkg", lambda lines: lines[::2]),
        ("town.gps", lambda lines: [line.replace("\t139.", "\t138.", index % 2) for index, line in enumerate(lines)]),
    ],
)
def test_editing_graph_or_coordinates_changes_training_loss(
    file_name, edit_lines, small_dataset, trained_run, tmp_path
):
    path = shutil.copytree(small_dataset["data_path"], tmp_path / "data") / "town" / file_name
    path.write_text("".join(edit_lines(path.read_text().splitlines(keepends=True))))
    run = recbole_stgcan.train(dataset="town", data_path=str(tmp_path / "data"), epochs=1, output=tmp_path / "run")
    assert run.history[0]["loss"] != trained_run("STGCAN").history[0]["loss"]


@pytest.mark.slow
def test_refit_keeps_test_metrics_and_serves_weights_trained_on_all_rows(tmp_path):
    visits = simulate_small_log().sort_values("time")
    visits["venue_id"] = visits["venue_id"].mask(np.arange(len(visits)) >= len(visits) - 5, "new venue")
    options = {"source": visits, "data_path": str(tmp_path), "epochs": 2}
    plain_run = recbole_stgcan.train("STGCAN", "log", output=tmp_path / "plain", **options)
    refit_run = recbole_stgcan.train("STGCAN", "log", refit=True, output=tmp_path / "refit", **options)
    assert recbole_stgcan.evaluate(refit_run.folder)["test"] == refit_run.result["test"] == plain_run.result["test"]
    assert "new venue" not in recbole_stgcan.Recommender(plain_run.folder).scorer.model.scene.venues.trained_ids
    assert "new venue" in recbole_stgcan.Recommender(refit_run.folder).scorer.model.scene.venues.trained_ids


@pytest.mark.slow
@pytest.mark.parametrize("dropout", [0, 0.3])
def test_oov_rows_are_trained_only_with_id_dropout(dropout):
    experiment = create_experiment(
        generate_random_dataset(), "PRME", user_dropout=dropout, venue_dropout=3 * dropout, weight_decay=0
    )
    oov_rows = [experiment.model.users.weight.detach()[0], experiment.model.preference_space.weight.detach()[0]]
    initial_rows = [row.clone() for row in oov_rows]
    experiment.trainer.run_epoch()
    assert [row.equal(initial) for row, initial in zip(oov_rows, initial_rows, strict=True)] == [dropout == 0] * 2
