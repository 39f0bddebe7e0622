"""Tests of the queries that a protocol selects."""

import numpy as np
import pytest

import recbole_stgcan
from recbole_stgcan.checking.fixtures import START_S, build_synthetic_dataset
from recbole_stgcan.cli.main import main
from recbole_stgcan.evaluation import evaluation_set
from tests.support import create_experiment, simulate_small_log


def test_ineligible_target_counts_as_miss():
    visits = [(user, 0) for user in (1, 2, 3, 4)] * 8 + [(user, 1) for user in (1, 2, 3)] + [(1, 2)]
    visits += [(4, 1), (4, 2), (4, 2), (5, 0)]  # three other visitors; one other visitor; a repeat visit; no history
    experiment = create_experiment(
        build_synthetic_dataset(*np.array(visits).T, START_S + np.arange(40), "future"), "UserFrequency"
    )
    assert experiment.test_set.rank_targets(experiment.model).rank.tolist() == [2, np.inf, 3]
    assert experiment.test_set.compute_metrics(experiment.model)["mrr"] == pytest.approx((1 / 2 + 1 / 3) / 3, abs=1e-4)


def test_large_test_set_is_sampled_evenly(small_dataset, trained_run, tmp_path, monkeypatch, capsys):
    all_ranks = trained_run("Habit").ranks
    monkeypatch.setattr(evaluation_set, "MAX_TEMPORAL_QUERIES", 50)
    main(["--model=Habit", f"--output={tmp_path}", *(f"--{key}={value}" for key, value in small_dataset.items())])
    assert f"test queries are an even sample of {len(all_ranks)}" in capsys.readouterr().out
    assert (
        recbole_stgcan.Run(tmp_path).ranks["rank"].tolist()
        == all_ranks["rank"][np.arange(50) * len(all_ranks) // 50].tolist()
    )


@pytest.mark.parametrize(
    ("dataset", "has_split", "expected"),
    [
        ("mine", False, ("future", 1, 30)),
        ("tky", False, ("leave_one_out", 10, 0)),
        ("mine", True, ("trajectory", 1, 0)),
    ],
)
def test_dataset_kind_selects_protocol_filter_and_merging(dataset, has_split, expected, tmp_path, capsys):
    log = simulate_small_log().sort_values("time", ignore_index=True)
    if has_split:
        log = log.assign(split=np.repeat(["train", "valid", "test"], 600), trajectory=log["time"].dt.date)
    log.loc[0, "venue_id"] = log["venue_id"].max() + 1  # a rare venue, for the frequency filter to remove
    log.to_csv(tmp_path / "log.csv", index=False)
    path_options = f"--source={tmp_path}/log.csv --data_path={tmp_path} --output={tmp_path}/r"
    main(["--model=Habit", f"--dataset={dataset}", *path_options.split()])
    run = recbole_stgcan.Run(tmp_path / "r")
    stdout_text = capsys.readouterr().out
    options = run.load_dataset().manifest["options"]
    assert (run.result["protocol"], options["min_venue_checkins"], options["merge_within_minutes"]) == expected
    assert "Habit, test" in stdout_text and "Reach:" in stdout_text
    assert ("comparable with papers" in stdout_text) == (dataset == "tky")
