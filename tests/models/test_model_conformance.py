"""Tests that every model must pass, above all for data leakage."""

import json

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from recbole.model.abstract_recommender import SequentialRecommender

import recbole_stgcan
from recbole_stgcan.checking.fixtures import START_S, build_synthetic_dataset, perturb_visits, score_queries
from recbole_stgcan.checking.model_checks import PREDICT_CHECK, TRAINING_STEP_CHECK, ModelChecks
from recbole_stgcan.config.registry import MODEL_GROUPS, build_settings
from recbole_stgcan.data.interactions import Split
from tests.support import run_python, train_and_rank

pytestmark = pytest.mark.slow

MODEL_NAMES = [*MODEL_GROUPS["all"], "SASRec", "GRU4Rec", "FPMC", "RepeatNet", "LightGCN"]


def get_overrides(model_name):
    """Shorten the sequences of RecBole's sequential models, which compute every padded step."""
    return {"MAX_ITEM_LIST_LENGTH": 6} if model_name in ("SASRec", "GRU4Rec", "RepeatNet") else {}


@pytest.fixture(scope="module", params=MODEL_NAMES)
def model_checks(request):
    """The checks of one model. The tests that use this fixture share its trained experiments."""
    return ModelChecks(build_settings(request.param, {"dataset": "check", **get_overrides(request.param)}))


def test_model_passes_leakage_checks(model_checks):
    assert model_checks.skipped_checks == {}
    assert [name for name, run_check in model_checks.get_checks().items() if not all(run_check())] == []


@pytest.mark.parametrize("target_time", [True, False])
def test_scores_ignore_later_training_rows(model_checks, target_time):
    dataset = model_checks.dataset
    interactions = dataset.checkins
    experiment = model_checks.get_trained_experiment(dataset, target_time)
    for row in [*interactions.find_target_rows(Split.TRAIN)[[5, 14, -2]], *model_checks.target_rows]:
        query_s = interactions.time_s[row if target_time else row - 1]
        is_hidden = np.where(
            interactions.user == interactions.user[row],
            np.arange(len(interactions)) >= row,
            (interactions.time_s >= query_s) | (interactions.split > interactions.split[row]),
        )
        # The count-based models fit their popularity on the training rows, as the others fit their weights.
        if experiment.settings.model in ("Popular", "UserFrequency", "Habit", "Markov"):
            is_hidden &= interactions.split != Split.TRAIN
        assert_array_equal(
            score_queries(experiment, row, perturb_visits(dataset, is_hidden)), score_queries(experiment, row)
        )


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_model_learns_synthetic_pattern(model_name):
    rng = np.random.default_rng(0)
    user = np.repeat(np.arange(60), 16)
    step = np.tile(np.arange(16), 60)
    if model_name == "Popular":
        # One venue gets 90% of all visits.
        venue = np.where(rng.random(len(user)) < 0.9, 7, rng.integers(20, size=len(user)))
    elif model_name in ("BPR", "KGCN", "LightGCN", "CyGNet", "STAN", "UserFrequency", "Habit"):
        # One venue gets 90% of each user's visits.
        venue = np.where(rng.random(len(user)) < 0.9, user % 20, rng.integers(20, size=len(user)))
    elif model_name in ("PRME", "PRMEG", "TransRec"):
        # For the metric embeddings, all users alternate between the two venues of a pair.
        venue = 2 * rng.integers(10, size=60 * 4).repeat(4) + step % 2
    else:
        # All users follow one cycle of venues, from different offsets.
        venue = (user + step) % 20
    ranks = train_and_rank(
        build_synthetic_dataset(user, venue, START_S + 3600 * step + 7 * user),
        model_name,
        epochs=10,
        stopping_step=10,
        learning_rate=0.01,
        train_batch_size=120,
        **get_overrides(model_name),
    )
    assert np.mean(ranks["rank"] <= 2) > 0.6  # A random ranking has 0.1.


@pytest.fixture(scope="module")
def subprocess_results(trained_run, tmp_path_factory):
    """By model name, the result of `evaluate` on its run directory in one new process."""
    script = "import json, sys, recbole_stgcan as r; print(json.dumps([r.evaluate(run) for run in sys.argv[1:]]))"
    run_directories = [trained_run(model_name, **get_overrides(model_name)).folder for model_name in MODEL_NAMES]
    stdout_text = run_python("-c", script, *run_directories, cwd=tmp_path_factory.mktemp("empty"))
    return dict(zip(MODEL_NAMES, json.loads(stdout_text), strict=True))


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_new_process_reproduces_result_from_run_directory(model_name, trained_run, subprocess_results):
    assert subprocess_results[model_name] == trained_run(model_name, **get_overrides(model_name)).result


@pytest.mark.parametrize("model_name", [name for name in MODEL_NAMES if name != "Popular"])
def test_model_has_same_test_queries_as_popular(model_name, trained_run):
    columns = ["user", "venue", "timestamp", "history_length"]
    expected = trained_run("Popular").ranks[columns]
    assert not expected.empty
    assert trained_run(model_name, **get_overrides(model_name)).ranks[columns].equals(expected)


class FullSortOnly(SequentialRecommender):
    """A plain RecBole model that implements `full_sort_predict` but not `predict`."""

    def __init__(self, config, dataset):
        super().__init__(config, dataset)
        self.items = torch.nn.Embedding(self.n_items, 8, padding_idx=0)

    def full_sort_predict(self, interaction):
        vectors = self.items(interaction[self.ITEM_SEQ])
        return self.gather_indexes(vectors, interaction[self.ITEM_SEQ_LEN] - 1) @ self.items.weight.T

    def calculate_loss(self, interaction):
        return torch.nn.functional.cross_entropy(self.full_sort_predict(interaction), interaction[self.POS_ITEM_ID])


class FailingPredict(FullSortOnly):
    def predict(self, interaction):
        raise ValueError("invalid shape")


def test_check_skips_predict_checks_if_predict_is_not_implemented():
    report = recbole_stgcan.check(FullSortOnly)
    assert report.failures == {}
    assert len(report.checks) == 10
    assert report.skipped.keys() == {TRAINING_STEP_CHECK, PREDICT_CHECK}
    assert all("it needs predict" in reason for reason in report.skipped.values())


def test_check_reports_error_in_predict_as_failure():
    failures = recbole_stgcan.check(FailingPredict).failures
    assert failures.keys() == {TRAINING_STEP_CHECK, PREDICT_CHECK}
    assert "invalid shape" in failures[PREDICT_CHECK]
