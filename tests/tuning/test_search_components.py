"""The search space, the trial store, the searcher and the slot count. No test here starts Ray."""

import json

import pytest
import yaml

import recbole_stgcan
from recbole_stgcan import UserError
from recbole_stgcan.config.registry import build_settings
from recbole_stgcan.tuning.cluster import count_available_slots
from recbole_stgcan.tuning.search_space import Dimension
from recbole_stgcan.tuning.trial_store import TrialStore

# The layout that release 0.5.0 wrote, which has no format version.
UNVERSIONED_STORE = {
    "identity": "key",
    "winner": "winner-trial-1",
    "trials": [
        {"number": number, "settings": {"depth": 1}, "status": status, "curve": scores}
        | {"seconds": 1.5, "node": "ab", "error": ""}
        for number, (status, scores) in enumerate(
            [("stopped early", [0.1]), ("finished", [0.3, 0.2]), ("failed", [0.9]), ("unfinished", [0.3])]
        )
    ],
}


@pytest.mark.parametrize(
    ("space", "expected_message"),
    [
        ({}, "empty"),
        ({"dept": [1, 2]}, "Did you mean depth"),
        ({"depth": [0, 1]}, "--depth"),
        ({"depth": {"uniform": [1, 3]}}, "use randint"),
        ({"learning_rate": {"randint": [1, 3]}}, "use uniform"),
        ({"learning_rate": {"normal": [1, 2]}}, "list of choices"),
        ({"learning_rate": 0.1}, "list of choices"),
        ({"learning_rate": {"uniform": [0.2, 0.1]}}, "low < high"),
        ({"weight_decay": {"loguniform": [0, 1]}}, "greater than 0"),
        ({"seed": [1, 2]}, "cannot be searched"),
    ],
)
def test_invalid_space_is_rejected_before_output_is_created(space, expected_message, tmp_path):
    (tmp_path / "space.yaml").write_text(yaml.safe_dump(space))
    with pytest.raises(UserError, match=expected_message):
        recbole_stgcan.tune(dataset="missing", space=tmp_path / "space.yaml", output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_store_reads_unversioned_file_and_saves_format_version(tmp_path):
    (tmp_path / "search.json").write_text(json.dumps(UNVERSIONED_STORE))
    store = TrialStore.load(tmp_path, "key")
    assert store.get_best_trial().number == 1
    assert store.build_table()["trial"].tolist() == [1, 3, 0, 2]
    store.save()
    assert json.loads((tmp_path / "search.json").read_text()) == UNVERSIONED_STORE | {"format_version": 1}


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"format_version": 2}, "has format 2"),
        ({"trials": [{}]}, "is corrupt"),
        ({"identity": "other"}, "other settings"),
    ],
)
def test_store_rejects_incompatible_file(changes, expected_message, tmp_path):
    (tmp_path / "search.json").write_text(json.dumps(UNVERSIONED_STORE | changes))
    with pytest.raises(UserError, match=expected_message):
        TrialStore.load(tmp_path, "key")


@pytest.mark.slow
def test_searcher_reports_each_trial_to_optuna_once(tmp_path):
    from recbole_stgcan.tuning.searcher import ResumableSearcher

    space = {"learning_rate": Dimension("loguniform", [1e-5, 1.0]), "depth": Dimension("randint", [1, 3])}
    searcher = ResumableSearcher(TrialStore.load(tmp_path, "key"), build_settings("STGCAN", {}), space)
    expected_scores = [index / 10 for index in range(1, 8)]
    for score in expected_scores:
        searcher.suggest(str(score))
        searcher.on_trial_complete(str(score), {"validation_scores": [score], "seconds": 1.0, "node": "ab"})
    assert [trial.value for trial in searcher.study.trials] == expected_scores
    resumed = ResumableSearcher(TrialStore.load(tmp_path, "key"), build_settings("STGCAN", {}), space)
    assert [trial.value for trial in resumed.study.trials] == expected_scores


@pytest.mark.parametrize(
    ("cpu_count", "gpu_count", "expected"), [(1, 0, 20), (1, 1, 2), (1, 0.25, 8), (8, 0.25, 2), (1, 4, 0)]
)
def test_slot_count_is_limited_by_cpus_and_gpus(cpu_count, gpu_count, expected):
    nodes = [{"Alive": True, "Resources": resources} for resources in ({"CPU": 16, "GPU": 2}, {"CPU": 4})]
    assert count_available_slots(nodes, cpu_count, gpu_count) == expected
