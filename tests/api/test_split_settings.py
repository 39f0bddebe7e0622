"""The split settings in `train`, `compare`, `tune`, `export`, `score` and `check`."""

import json

import numpy as np
import pytest

import recbole_stgcan
from recbole_stgcan import Run, UserError
from recbole_stgcan.checking.model_checks import ModelChecks
from recbole_stgcan.cli.main import main
from recbole_stgcan.config.registry import build_settings
from recbole_stgcan.reporting.glossary import describe_protocol
from tests.plugins.example_models import LEAKY_MODELS
from tests.support import simulate_small_log

pytestmark = pytest.mark.slow

RATIOS = [0.7, 0.1, 0.2]
TRAJECTORY_SETTINGS = {"protocol": "trajectory", "trajectory_gap_hours": 6, "min_trajectory_length": 2}


def test_run_stores_and_prints_split_settings(small_dataset, tmp_path, capsys):
    flags = [f"--{name}={value}" for name, value in small_dataset.items()]
    main(["train", "--model=Habit", *flags, "--split_ratios=0.7,0.1,0.2", f"--output={tmp_path}"])
    assert "(future --split_ratios=0.7,0.1,0.2, " in capsys.readouterr().out
    run = Run(tmp_path)
    split = run.load_dataset().checkins.split
    assert np.bincount(split) / len(split) == pytest.approx(RATIOS, abs=0.002)
    assert run.settings.split_ratios == run.result["split_options"]["split_ratios"] == RATIOS
    assert recbole_stgcan.evaluate(tmp_path) == run.result
    assert "first 70% of visits, and each of the last 20%" in describe_protocol(run.result)


def test_setting_is_rejected_under_default_protocol_of_dataset(small_dataset, tmp_path):
    with pytest.raises(UserError, match=r"--trajectory_gap_hours needs --protocol=trajectory.*'future'"):
        recbole_stgcan.train("Habit", **small_dataset, trajectory_gap_hours=6, output=tmp_path)


def test_export_score_and_compare_need_same_split(small_dataset, tmp_path):
    def export_query_ids(name, **settings):
        recbole_stgcan.export(**small_dataset, model="Habit", output=tmp_path / name, **settings)
        return {json.loads(line)["query"] for line in (tmp_path / name / "queries.jsonl").read_text().splitlines()}

    # These ratios select the default test queries, but other training rows.
    settings = {"split_ratios": [0.6, 0.3, 0.1]}
    default_ids = export_query_ids("default")
    assert export_query_ids("explicit", split_ratios="0.8,0.1,0.1") == default_ids
    custom_ids = export_query_ids("custom", **settings)
    assert len(custom_ids - default_ids) == len(default_ids)

    predictions = tmp_path / "custom" / "predictions.jsonl"
    with pytest.raises(UserError, match="--split_ratios"):
        recbole_stgcan.score(**small_dataset, predictions=predictions)
    result = recbole_stgcan.score(**small_dataset, predictions=predictions, output=tmp_path / "scored", **settings)
    with pytest.raises(UserError, match="another split"):
        recbole_stgcan.compare([tmp_path / "scored"], **small_dataset, output=tmp_path / "rejected")
    comparison = recbole_stgcan.compare([tmp_path / "scored"], **small_dataset, output=tmp_path / "out", **settings)
    assert comparison.runs["Habit"][0].result["test"] == result["test"]
    assert "future --split_ratios=0.6,0.3,0.1," in comparison.caption


def test_split_setting_cannot_vary_between_rows_or_trials(small_dataset, tmp_path):
    with pytest.raises(UserError, match="split_ratios defines what is measured"):
        recbole_stgcan.compare({"Popular": {"split_ratios": RATIOS}}, **small_dataset, output=tmp_path / "out")
    (tmp_path / "space.yaml").write_text("min_trajectory_length: [2, 3]")
    with pytest.raises(UserError, match="min_trajectory_length cannot be searched"):
        recbole_stgcan.tune(**small_dataset, space=tmp_path / "space.yaml", output=tmp_path / "out")


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("PRME", TRAJECTORY_SETTINGS),
        ("Habit", {"protocol": "trajectory", "split_ratios": RATIOS}),
        ("Habit", {"split_dates": "2012-10-01,2012-11-01"}),
        ("Habit", {"split_ratios": "0.2,0.75,0.05"}),
        ("Habit", {"fold": 1}),
    ],
)
def test_model_passes_checks_with_split_settings(model, settings):
    assert recbole_stgcan.check(model, **settings).failures == {}


def test_check_detects_leakage_under_trajectory_protocol():
    for name_fragment, model_class in list(LEAKY_MODELS.values())[:2]:
        failures = recbole_stgcan.check(model_class, **TRAJECTORY_SETTINGS).failures
        assert any(name_fragment in name and message.startswith("failed in") for name, message in failures.items())


def test_check_datasets_follow_split_settings():
    checks = ModelChecks(build_settings("Habit", TRAJECTORY_SETTINGS | {"split_ratios": RATIOS}))
    for checkins in (checks.dataset.checkins, checks.temporal_dataset.checkins):
        assert np.bincount(checkins.split) / len(checkins) == pytest.approx(RATIOS, abs=0.01)
    checkins = checks.dataset.checkins
    assert (checkins.is_target[1:] <= (np.diff(checkins.time_s) <= 6 * 3600)).all()
    checkins = ModelChecks(build_settings("Habit", {"split_dates": "2012-10-01,2012-11-01"})).temporal_dataset.checkins
    assert set(checkins.time_s[checkins.split == 1].astype("M8[s]").astype("M8[M]").astype(str)) == {"2012-10"}
    with pytest.raises(UserError, match="needs --protocol=trajectory"):
        recbole_stgcan.check("Habit", min_trajectory_length=2)


def test_shorter_training_period_warns_of_conflicting_venue_attributes(tmp_path, caplog):
    log = simulate_small_log()
    log.loc[log.index[-1], "latitude"] += 0.001
    options = {"dataset": "conflicts", "data_path": str(tmp_path), "source": log}
    for name, ratios, has_warning in [("default", None, False), ("shorter", RATIOS, True)]:
        recbole_stgcan.export(**options, split_ratios=ratios, output=tmp_path / name)
        assert ("include held-out rows" in caplog.text) == has_warning
