"""The `environment` of each kind of result, and the package version that it reports."""

import platform
import re

import numpy as np
import pytest
import torch
import yaml

import recbole_stgcan
from recbole_stgcan.evaluation import environment
from recbole_stgcan.storage.serialization import compute_fingerprint
from recbole_stgcan.version import VERSION
from tests.support import ROOT, simulate_small_log


def test_version_matches_setup_and_citation():
    assert re.search(r'version="(.*)"', (ROOT / "setup.py").read_text())[1] == VERSION
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text())["version"] == VERSION


@pytest.mark.slow
def test_train_evaluate_and_score_record_environment(trained_run, small_dataset, tmp_path):
    run = trained_run("Habit")
    expected = {
        "recbole_stgcan": VERSION,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "recbole": "1.2.0",
        "numpy": np.__version__,
        "device": run.result["device"],
        "dataset_sha256": compute_fingerprint(run.load_dataset()),
    }
    assert run.result["environment"] == expected
    actual = recbole_stgcan.evaluate(source=simulate_small_log().iloc[1:], model="Habit")["environment"]
    assert [key for key in expected if actual[key] != expected[key]] == ["dataset_sha256"]
    predictions = recbole_stgcan.export(run=run.folder, output=tmp_path) / "predictions.jsonl"
    assert recbole_stgcan.score(**small_dataset, predictions=predictions)["environment"] == expected | {"device": "cpu"}


@pytest.mark.slow
def test_reevaluation_separates_its_environment_from_that_of_run(trained_run, monkeypatch):
    run = trained_run("Habit")
    stored = run.result["environment"]
    assert "run_environment" not in recbole_stgcan.evaluate(run.folder)
    assert environment.describe_reevaluation({}, run.load_dataset(), "cpu")["run_environment"] is None

    later_visits = simulate_small_log().tail(20)
    later_visits["time"] += np.timedelta64(400, "D")
    result = recbole_stgcan.evaluate(run.folder, later=later_visits)
    assert result["environment"]["dataset_sha256"] != stored["dataset_sha256"]
    assert result["run_environment"] == stored

    monkeypatch.setattr(environment, "VERSION", "9.9.9")
    result = recbole_stgcan.evaluate(run.folder)
    assert (result["environment"], result["run_environment"]) == (stored | {"recbole_stgcan": "9.9.9"}, stored)
