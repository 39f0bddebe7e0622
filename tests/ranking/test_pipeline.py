"""The pipeline's sparse path, against scoring every venue with the torch model."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from recbole_stgcan.countnet.network import compute_log_probabilities, load_pretrained_weights
from recbole_stgcan.data.arrays import compute_run_positions
from recbole_stgcan.data.interactions import Split
from recbole_stgcan.dataset_prep.options import PrepareOptions
from recbole_stgcan.dataset_prep.simulate import simulate_city
from recbole_stgcan.evaluation.evaluation_set import EvaluationSet, build_protocol_eligibility
from recbole_stgcan.layers.count_network import CountNetwork
from recbole_stgcan.models.loading import build_untrained_model
from recbole_stgcan.models.scorer import TorchScorer
from recbole_stgcan.ranking.filters import Filters
from recbole_stgcan.ranking.pipeline import Pipeline
from recbole_stgcan.storage.pretrained import build_pretrained_settings, load_dataset_from_source


@pytest.fixture(scope="module")
def city():
    """Return a 900-venue test set and CountNet. Pairs of venues share a position, so that distances tie."""
    log = simulate_city(users=120, venues=900, checkins=9000, seed=2)
    log[["latitude", "longitude"]] = log.groupby(log["venue_id"].astype(int) // 2)[["latitude", "longitude"]].transform(
        "first"
    )
    dataset = load_dataset_from_source(log, None, PrepareOptions(), for_serving=False)
    model = build_untrained_model(build_pretrained_settings(None, {"use_gpu": False}), dataset.select_training_rows())
    return EvaluationSet.from_split(build_protocol_eligibility(dataset, model.settings), Split.TEST), model


def test_numpy_network_matches_torch_network():
    weights = load_pretrained_weights()
    width, feature_count = weights["first.weight"].shape
    network = CountNetwork(feature_count, weights["context.0.weight"].shape[1], width)
    network.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    rng = np.random.default_rng(0)
    features = rng.standard_normal((5, 30, feature_count), np.float32)
    query_features = rng.standard_normal((5, weights["context.0.weight"].shape[1]), np.float32)
    is_candidate = rng.random((5, 30)) < 0.8
    expected = network(*map(torch.from_numpy, (features, query_features, is_candidate))).detach().numpy()[:, :-1]
    actual = compute_log_probabilities(weights, features, query_features, is_candidate, 30)
    np.testing.assert_allclose(actual[is_candidate], expected[is_candidate], atol=1e-4)


def test_sparse_target_ranks_match_dense_ranks(city):
    test, model = city
    actual = test.rank_targets(model, 10)
    dense_pipeline = Pipeline(TorchScorer(model), test.eligibility, test.split)
    expected = dense_pipeline.rank_targets(test.queries, test.target_venues, 10)
    assert np.count_nonzero(np.isfinite(expected.rank) & (expected.rank > 112)) > 10
    for name in ("rank", "novel_rank", "top_venues"):
        # The dense fallback scores are float32, which merges a few distinct distances.
        assert np.mean(getattr(actual, name) == getattr(expected, name)) > 0.99


@pytest.mark.parametrize("new_only", [False, True])
def test_target_ranks_match_recommendations(city, new_only):
    test, model = city
    ranks = test.rank_targets(model, 1)
    ranked = test.create_pipeline(model).recommend_top_k(test.queries, 900, Filters(new_only=new_only))
    is_target = ranked.venue == test.target_venues[ranked.query]
    expected = np.where((ranks.novel_rank == 0) & new_only, 0, np.inf)
    expected[ranked.query[is_target]] = compute_run_positions(ranked.query)[is_target] + 1
    np.testing.assert_array_equal(ranks.novel_rank if new_only else ranks.rank, expected)


@settings(max_examples=25)
@given(
    st.sampled_from([None, 0.5, 3.0]),
    st.booleans(),
    st.booleans(),
    st.none() | st.lists(st.integers(1, 400), max_size=5),
)
def test_filter_mask_matches_definition(city, radius_km, new_only, elsewhere, excluded):
    snapshot = city[0].eligibility.snapshot
    last_row = city[0].queries.last_row[::200]
    venues = np.arange(len(snapshot.venue_table))
    filters = Filters(radius_km, None, new_only, elsewhere, None if excluded is None else np.array(excluded, int))
    expected = np.ones((len(last_row), len(venues)), bool)
    for passes, row in zip(expected, last_row, strict=True):
        history = snapshot.checkins.venue[snapshot.checkins.get_history_slice(row)]
        passes &= snapshot.venue_table.compute_distance_km(history[-1], venues) <= (radius_km or np.inf)
        passes[[*(history if new_only else []), *(history[-1:] if elsewhere else []), *(excluded or [])]] = False
    for columns in (None, np.tile(venues, (len(last_row), 1))):
        assert (filters.compute_mask(snapshot, last_row, columns) == expected).all()
