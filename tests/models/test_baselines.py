"""Unit tests of the count-based baselines, GeoSAN and TiSASRec, and of the memory guard for RecBole's models."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from recbole_stgcan import UserError
from recbole_stgcan.checking.fixtures import START_S, build_synthetic_dataset, generate_random_dataset, score_queries
from recbole_stgcan.models.baselines.tiles import compute_quadkey_tokens
from tests.support import create_experiment, train_experiment

VISIT_HOURS = np.array([0, 2, 24, 27, 48, 50])


def score_last_visit_with_habit(**settings):
    dataset = build_synthetic_dataset([1] * 6, [0, 1, 0, 2, 0, 1], START_S + 3600 * VISIT_HOURS)
    return score_queries(create_experiment(dataset, "Habit", **settings), 5)[0]


def test_habit_weights_visits_by_age_time_of_day_and_previous_venue():
    def compute_weight(step):
        age_hours = VISIT_HOURS[5] - VISIT_HOURS[step]
        offset_hours = min(age_hours % 24, -age_hours % 24)
        return (math.exp(-age_hours / 24 / 14) + 0.05) * (math.exp(-(offset_hours**2) / 4) + 0.1)

    # Steps 1 and 3 follow a visit to the user's last venue, which multiplies their weights by 4.
    expected = [sum(map(compute_weight, (0, 2, 4))), 4 * compute_weight(1), 4 * compute_weight(3)]
    assert score_last_visit_with_habit() == pytest.approx(expected, abs=1e-5)


def test_habit_ignores_time_of_day_without_target_time():
    weights = np.exp(-(48 - VISIT_HOURS) / 24 / 14) + 0.05
    expected = [weights[[0, 2, 4]].sum(), 4 * weights[1], 4 * weights[3]]
    assert score_last_visit_with_habit(target_time=False) == pytest.approx(expected, abs=1e-5)


def test_user_frequency_counts_visits_and_breaks_ties_by_popularity():
    dataset = build_synthetic_dataset([1] * 5 + [2] * 7, [0, 0, 1, 2, 3, 2, 2, 2, 2, 2, 3, 3], range(12))
    assert np.argsort(-score_queries(create_experiment(dataset, "UserFrequency"), 4)[0]).tolist() == [0, 2, 1, 3]


def test_quadkey_digits_interleave_tile_coordinate_bits():
    # Just south-east of the map's centre the tile is (2^16, 2^16), whose quadkey is the digit 3 followed by zeros.
    venues = SimpleNamespace(latitude=np.array([-1e-4, 1e-4]), longitude=np.array([1e-4, -1e-4]))
    assert compute_quadkey_tokens(venues, 17).tolist() == [[3 * 4**5] + [0] * 11, [4**5 - 1] + [4**6 - 1] * 11]


def test_tisasrec_interval_unit_is_running_minimum_gap_with_lower_bound():
    model = create_experiment(generate_random_dataset(), "TiSASRec").model
    actual = model.compute_interval_indices(torch.tensor([[0, 7200, 21600, 21601]]))
    assert actual[0].tolist() == [[0, 0, 0, 0], [1, 0, 0, 0], [3, 2, 0, 0], [6, 4, 0, 0]]


@pytest.mark.slow
def test_geosan_decoder_scores_are_independent_of_batch():
    experiment = train_experiment(generate_random_dataset(), "GeoSAN", use_decoder=True, epochs=1)
    rows = experiment.test_set.target_rows
    assert score_queries(experiment, rows[0])[0] == pytest.approx(score_queries(experiment, rows)[0], abs=1e-4)


@pytest.mark.slow
def test_dense_model_that_exceeds_memory_is_rejected_with_its_size(monkeypatch):
    dataset = build_synthetic_dataset(np.arange(25_000) // 10, np.arange(25_000), START_S + np.arange(25_000))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=2**33))
    with pytest.raises(UserError, match=r"EASE needs at least 9 GB .* has 8 GB"):
        create_experiment(dataset, "EASE")
