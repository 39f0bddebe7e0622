"""The `compare` and `study` functions."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import recbole_stgcan
from recbole_stgcan.cli.main import main
from recbole_stgcan.reporting.comparison_directory import Comparison
from recbole_stgcan.reporting.statistics import BEYOND_ACCURACY_METRICS
from tests.support import ROOT, run_python, simulate_small_log

pytestmark = pytest.mark.slow

CONFIG_FILE = """
datasets:
  town: {}
  village: {source: village.csv, protocol: leave_one_out}
models:
  STGCAN: {}
  deep & <narrow>: {model: STGCAN, depth: 2, embedding_size: 8}
  PRME: {learning_rate: 0.02}
preset: paper
epochs: 1
metrics: [recall, map]
topk: [3]
"""


def get_result_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in directory.glob("*/result.json")}


def test_compare_adds_habit_writes_tables_and_reuses_finished_runs(small_dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {**small_dataset, "folds": 2, "epochs": 1, "depth": 2}
    initial_mtimes = get_result_mtimes(recbole_stgcan.compare("STGCAN,Popular", **options).folder)
    directory = recbole_stgcan.compare("STGCAN,Popular", **options, seeds=2).folder
    assert len(initial_mtimes) == 6
    assert len(get_result_mtimes(directory)) == 12
    assert initial_mtimes.items() < get_result_mtimes(directory).items()

    results = json.loads((directory / "results.json").read_text())
    metrics = pd.read_csv(directory / "results.csv", index_col="label")
    assert set(metrics.index) == {"STGCAN", "Popular", "Habit"}
    expected_mrr = np.mean([result["test"]["mrr"] for result in results if result["model"] == "Habit"])
    assert metrics["mrr"]["Habit"] == pytest.approx(expected_mrr)
    popular = metrics.loc["Popular"]
    assert popular["difference_low"] < popular["difference"] < popular["difference_high"] < 0
    assert popular["p_value"] < 0.05
    assert popular["improvement_recall@10"] == pytest.approx(metrics["recall@10"]["STGCAN"] / popular["recall@10"] - 1)
    assert "| Habit" in (directory / "results.md").read_text()
    assert r"\begin{tabular}" in (directory / "results.tex").read_text()
    assert json.loads((directory / "grid.json").read_text())["format_version"] == 1


def test_changed_setting_trains_new_run(small_dataset, tmp_path):
    for history_length in (1, 50):
        recbole_stgcan.compare("Habit", **small_dataset, output=tmp_path, MAX_ITEM_LIST_LENGTH=history_length)
    assert len(get_result_mtimes(tmp_path)) == 2


def test_failed_model_does_not_stop_other_models(tmp_path):
    options = {"dataset": "plain", "data_path": str(tmp_path), "source": simulate_small_log().drop(columns="category")}
    comparison = recbole_stgcan.compare("KGCN,STGCANPlus,GETNext", **options, epochs=1, output=tmp_path / "out")
    assert "needs venue categories" in comparison.failures["KGCN"]
    assert set(comparison.metrics["label"]) == {"STGCANPlus", "GETNext", "Habit"}


def test_study_trains_each_distinct_variant_once(small_dataset, tmp_path):
    study = recbole_stgcan.study(**small_dataset, parts="ablation,depth", seeds=1, epochs=1, output=tmp_path)
    differences = study.metrics.set_index("label")["difference"]
    assert list(differences.index) == ["STGCAN", "no TKG", "no ST", "depth=1", "depth=2", "depth=3"]
    assert len(get_result_mtimes(tmp_path)) == 5
    assert differences["depth=1"] == 0
    assert differences["no ST"] != 0
    text = (tmp_path / "report.html").read_text()
    assert "<figcaption>Ablation" in text
    assert "<figcaption>Depth" in text


def test_config_file_defines_datasets_and_variants(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    recbole_stgcan.prepare("town", source=simulate_small_log())
    simulate_small_log()[:900].to_csv("village.csv")
    Path("plan.yaml").write_text(CONFIG_FILE)
    main(["compare", "--config_files=plan.yaml", "--prme.alpha=0.4", "--output=out"])
    runs = Comparison.load(Path("out")).runs
    stgcan, deep, prme = (runs[f"village/{label}"][0].settings for label in ("STGCAN", "deep & <narrow>", "PRME"))
    assert (stgcan.loss_type, stgcan.depth) == ("BCE", 1)
    assert (deep.loss_type, deep.depth) == ("BCE", 2)
    assert (prme.learner, prme.learning_rate, prme.alpha, prme.protocol) == ("adamw", 0.02, 0.4, "leave_one_out")
    assert capsys.readouterr().out.count("map@3") == 2
    assert set(pd.read_csv("out/results.csv")["dataset"]) == {"town", "village"}
    latex = Path("out/results.tex").read_text()
    for expected in (r"\toprule", r"{town} & \multicolumn", r"deep \& \textless{}", "MAP@3", "Cov.@10", "km", "Cat."):
        assert expected in latex
    assert "<h2>village: Metrics" in recbole_stgcan.report("out").read_text()


def test_beyond_accuracy_metrics_match_served_recommendations(trained_run):
    run = trained_run("STGCAN", protocol="leave_one_out")
    recommender = recbole_stgcan.Recommender(run.folder, min_visitors=1, builtin_privacy_rules=False)
    venues = run.load_dataset().venue_table
    recommended_ids = [
        recommender.recommend(query.user, time=pd.Timestamp(query.timestamp, unit="s", tz="UTC"))["venue"]
        for query in run.ranks.itertuples()
    ]
    top_venues = venues.ids.get_indices(ids[0] for ids in recommended_ids)
    targets = venues.ids.get_indices(run.ranks["venue"])
    expected = [
        pd.concat(recommended_ids).nunique() / 40,
        venues.compute_distance_km(top_venues, targets).mean(),
        np.mean(venues.category[top_venues] == venues.category[targets]),
    ]
    actual = [run.result["beyond_accuracy"][name] for name in BEYOND_ACCURACY_METRICS]
    assert actual == pytest.approx(expected, abs=1e-4)


def test_concurrent_comparisons_share_one_directory(small_dataset, tmp_path):
    argv = ["compare", f"--data_path={small_dataset['data_path']}", "--dataset=town", "--epochs=2", "--output=out"]

    def run_compare(models):
        return run_python(ROOT / "run.py", *argv, f"--models={models}", cwd=tmp_path)

    with ThreadPoolExecutor(2) as executor:
        stdout_text = "".join(executor.map(run_compare, ["STGCAN,PRME", "STGCAN"]))
    assert "failed" not in stdout_text
    assert len(get_result_mtimes(tmp_path / "out")) == 3
    assert set(Comparison.load(tmp_path / "out").runs) == set(pd.read_csv(tmp_path / "out/results.csv")["label"])


def test_caption_counts_folds_and_new_comparison_deletes_report(small_dataset, tmp_path):
    comparison = recbole_stgcan.compare("Popular", **small_dataset, folds=3, seeds=2, output=tmp_path)
    assert "120 test queries in 3 folds, 2 seed(s)" in comparison.caption
    assert set(comparison.metrics["runs"]) == {6}
    assert "< 0.001" in comparison.table["p"].tolist()
    report_path = recbole_stgcan.report(tmp_path)
    recbole_stgcan.compare("UserFrequency", **small_dataset, output=tmp_path)
    assert not report_path.exists()
