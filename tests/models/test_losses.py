"""The loss functions, each model's non-default loss, and `loss_type` in the search space."""

from typing import get_args

import numpy as np
import pytest
import torch

from recbole_stgcan.checking.fixtures import START_S, build_synthetic_dataset, generate_random_dataset
from recbole_stgcan.config.registry import MODEL_GROUPS, build_settings, get_settings_class
from recbole_stgcan.layers.losses import compute_single_target_loss, sample_uniform_negatives
from recbole_stgcan.training.batches import create_batch_builders
from recbole_stgcan.tuning.search_space import load_search_space
from tests.support import create_experiment, train_and_rank

MODELS_WITH_LOSS_TYPE = [
    name for name in MODEL_GROUPS["all"] if name not in ("CountNet", "Popular", "UserFrequency", "Habit", "Markov")
]


def get_loss_types(model_name):
    return set(get_args(get_settings_class(model_name).model_fields["loss_type"].annotation))


@pytest.mark.slow
@pytest.mark.parametrize("model_name", MODELS_WITH_LOSS_TYPE)
def test_non_default_loss_learns_most_frequent_venue_of_each_user(model_name):
    rng = np.random.default_rng(0)
    user = np.repeat(np.arange(30), 12)
    step = np.tile(np.arange(12), 30)
    venue = np.where(rng.random(len(user)) < 0.9, user % 10, rng.integers(10, size=len(user)))
    (loss_type,) = get_loss_types(model_name) - {build_settings(model_name, {}).loss_type}
    settings = {"loss_type": loss_type, "epochs": 12, "eval_step": 12, "learning_rate": 0.01, "train_batch_size": 50}
    if "negatives" in get_settings_class(model_name).model_fields:
        settings["negatives"] = 4  # There are only 10 venues.
    if model_name == "GETNext":  # It predicts global popularity for many epochs before it personalizes.
        settings |= {"learning_rate": 0.003, "epochs": 24}
    ranks = train_and_rank(build_synthetic_dataset(user, venue, START_S + 3600 * step + user), model_name, **settings)
    assert np.mean(ranks["rank"] == 1) > 0.6  # A random ranking gives 0.1.


@pytest.mark.slow
def test_cygnet_sigmoid_loss_ignores_negatives_that_duplicate_sequence_venues():
    dataset = generate_random_dataset(2, 3, 60)  # Both sequences contain all 3 venues.

    def compute_loss(negative_count):
        experiment = create_experiment(
            dataset, "CyGNet", loss_type="BCE", negatives=negative_count, MAX_ITEM_LIST_LENGTH=99
        )
        model = experiment.model.eval()
        (build_batch,) = create_batch_builders(model, experiment.trainer.eligibility, np.random.default_rng(0))
        return model.calculate_loss(build_batch()).item()

    assert compute_loss(100) == pytest.approx(compute_loss(1))


def test_single_target_softmax_equals_full_softmax_when_all_venues_are_sampled():
    scores = torch.randn(5, 9)
    target = torch.tensor([1, 8, 3, 3, 2])
    actual = compute_single_target_loss(
        scores[range(5), target], lambda negatives: scores[:, negatives], target, 9, 100
    )
    expected = torch.nn.functional.cross_entropy(scores[:, 1:], target - 1)
    torch.testing.assert_close(actual, expected)


@pytest.mark.slow
def test_sampled_softmax_denominator_is_unbiased():
    torch.manual_seed(0)
    exponentials = torch.rand(41) + 0.5
    samples = (sample_uniform_negatives(torch.tensor([3, 9, 0]), 41, 8) for _ in range(2000))
    estimates = [
        exponentials[[3, 9]].sum() + exponentials[negatives] @ corrections.exp() for negatives, corrections in samples
    ]
    assert np.mean(estimates) == pytest.approx(exponentials[1:].sum().item(), rel=0.01)


@pytest.mark.parametrize("model_name", MODELS_WITH_LOSS_TYPE)
def test_default_search_space_includes_loss_type_unless_it_is_fixed(model_name):
    settings = build_settings(model_name, {})
    assert set(load_search_space(None, settings, ())["loss_type"][1]) == get_loss_types(model_name)
    assert "loss_type" not in load_search_space(None, settings, {"loss_type"})
