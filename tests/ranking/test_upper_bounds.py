"""Pruning by upper bounds gives the same results as scoring every venue."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from recbole_stgcan import Recommender, UserError
from recbole_stgcan.checking.fixtures import (
    START_S,
    build_evaluation_set,
    build_synthetic_dataset,
    generate_random_dataset,
)
from recbole_stgcan.data.interactions import Split
from recbole_stgcan.evaluation.result import build_rank_table
from recbole_stgcan.models import scorer as scoring
from tests.support import build_test_batch, create_experiment, train_experiment

pytestmark = pytest.mark.slow

DATASET = generate_random_dataset(user_count=20, venue_count=150, row_count=900)
SMALL_CANDIDATE_COUNTS = {"own_places": 4, "new_places": 4}
MODELS_WITH_UPPER_BOUNDS = [
    ("STGCAN", {}),
    ("STGCAN", {"use_tkg": False}),
    ("STGCAN", {"use_st": False}),
    ("STGCANPlus", SMALL_CANDIDATE_COUNTS),
    ("STAN", {}),
]


@pytest.fixture
def force_pruning(monkeypatch):
    def enable_pruning():
        monkeypatch.setattr(scoring, "MIN_FLOATS_FOR_PRUNING", 0)
        monkeypatch.setattr(scoring, "CHUNK_SIZE", 4)
        monkeypatch.setattr(scoring, "MAX_RESCORED_ITEMS", 1000)
        monkeypatch.setattr(scoring, "get_floats_per_chunk", lambda _: 1000)

    return enable_pruning


@pytest.mark.parametrize(("name", "options"), MODELS_WITH_UPPER_BOUNDS, ids=str)
@settings(max_examples=20)
@given(
    seed=st.integers(0, 1000), spread_degrees=st.sampled_from([0, 1e-5, 1e-3, 0.05, 80]), city_count=st.integers(1, 4)
)
@torch.no_grad()
def test_scores_never_exceed_upper_bounds(name, options, seed, spread_degrees, city_count):
    rng = np.random.default_rng(seed)
    venue_count = len(DATASET.venue_table)
    position = rng.uniform(-9, 9, (2, city_count))[:, rng.integers(city_count, size=venue_count)]
    position += rng.uniform(-spread_degrees, spread_degrees, (2, venue_count))
    experiment = create_experiment(
        replace(DATASET, venue_table=replace(DATASET.venue_table, latitude=position[0], longitude=position[1])),
        name,
        seed=seed,
        **options,
    )
    model = experiment.model.eval()
    batch = build_test_batch(experiment, 20)
    for parameter in model.parameters():  # so that slopes and gates take both signs
        parameter += (0.3 if parameter.dim() else 2) * torch.randn_like(parameter)
    state = model.encode(batch)
    scores = model.score_all_venues(state, batch)[:, 1:]
    upper_bounds = model.score_ceilings(state, batch)[:, 1:]
    assert (scores <= upper_bounds + scoring.BOUND_TOLERANCE * (1 + scores.abs())).all()


@pytest.mark.parametrize(("name", "options"), MODELS_WITH_UPPER_BOUNDS, ids=str)
def test_pruning_preserves_ranks_and_skips_venues(name, options, force_pruning):
    rng = np.random.default_rng(0)
    user = np.arange(900) // 45
    venue = np.where(rng.random(900) < 0.6, 7 * user + rng.integers(2, size=900), rng.integers(150, size=900))
    dataset = build_synthetic_dataset(
        user, venue, START_S + 5000 * np.arange(900)
    )  # repeat visits make pruning effective
    experiment = train_experiment(dataset, name, epochs=3, train_batch_size=100, **options)
    evaluation_set = build_evaluation_set(experiment, dataset.checkins.find_target_rows(Split.TRAIN)[::4])
    expected = build_rank_table(evaluation_set, evaluation_set.rank_targets(experiment.model, 1))
    force_pruning()
    assert build_rank_table(evaluation_set, evaluation_set.rank_targets(experiment.model, 1)).equals(expected)
    scores = scoring.DenseScores(experiment.model, build_test_batch(experiment, 20))
    upper_bounds = scores.scores.copy()
    scores.find_kth_scores(1)
    assert not scores.is_exact and np.mean(scores.scores == upper_bounds) > 0.2


@pytest.mark.parametrize("name", ["STGCAN", "STGCANPlus", "STAN"])
def test_pruning_preserves_recommendations(name, trained_run, force_pruning):
    recommender = Recommender(trained_run(name, **SMALL_CANDIDATE_COUNTS if name == "STGCANPlus" else {}).folder)
    requests = [{"k": 3}, {"k": 99}, {"k": 5, "radius_km": 1}, {"k": 5, "new_only": True, "category": "Café"}]
    expected = [recommender.recommend(**request) for request in requests]
    force_pruning()
    for request, table in zip(requests, expected, strict=True):
        actual = recommender.recommend(**request)
        assert len(table) and actual[["user", "venue"]].equals(table[["user", "venue"]])
        np.testing.assert_allclose(actual["score"], table["score"], atol=1e-4)


def test_diverged_venue_is_rejected_even_if_pruned(force_pruning):
    experiment = create_experiment(DATASET)
    experiment.model.venue_bias.weight.data[7] = -torch.inf
    force_pruning()
    with pytest.raises(UserError, match="not finite"):
        build_rank_table(experiment.test_set, experiment.test_set.rank_targets(experiment.model, 1))
