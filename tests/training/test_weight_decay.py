"""The limit that `max_decay_per_epoch` puts on the weight decay."""

import math

import pytest
import torch

from recbole_stgcan.checking.fixtures import generate_random_dataset
from recbole_stgcan.config.registry import build_settings
from recbole_stgcan.training.optimization import compute_weight_decay
from tests.support import create_experiment

BASE_SETTINGS = {"learning_rate": 0.01, "weight_decay": 2.0, "train_batch_size": 100, "max_decay_per_epoch": 0.3}


@pytest.mark.parametrize(
    ("target_count", "overrides", "expected"),
    [
        (10, {}, 2.0),
        (1_000, {}, 2.0),
        (6_000, {}, 0.5),
        (10**7, {}, 0.1),  # max_steps_per_epoch is 300.
        (10**7, {"max_steps_per_epoch": None}, 0.0003),
        (6_000, {"max_decay_per_epoch": None}, 2.0),
        (6_000, {"learner": "adam"}, 2.0),
    ],
)
def test_weight_decay_is_reduced_only_above_epoch_limit(target_count, overrides, expected):
    settings = build_settings("STGCAN", BASE_SETTINGS | overrides)
    assert compute_weight_decay(settings, target_count) == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [5, 15])
def test_decay_of_unused_row_is_independent_of_step_count(batch_size):
    settings = BASE_SETTINGS | {"train_batch_size": batch_size, "weight_decay": 10.0, "MAX_ITEM_LIST_LENGTH": 2}
    experiment = create_experiment(generate_random_dataset(), **settings)
    unused_row = experiment.model.encoder.hours.weight.detach()[0]  # The dataset has no visit in hour 0 of the week.
    initial_row = unused_row.clone()
    experiment.trainer.run_epoch()
    expected = torch.full_like(initial_row, math.exp(-0.3))
    torch.testing.assert_close(unused_row / initial_row, expected, rtol=0.02, atol=0)
