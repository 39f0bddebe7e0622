"""Tests of ranks and metrics."""

import math

import numpy as np
import pytest

from recbole_stgcan import UserError
from recbole_stgcan.checking.fixtures import generate_random_dataset
from recbole_stgcan.config.registry import build_settings
from recbole_stgcan.evaluation.metrics import compute_metrics
from recbole_stgcan.ranking.pipeline import rank_candidates
from recbole_stgcan.ranking.scorer import ScoredItems
from tests.support import create_experiment


def test_metrics_match_worked_example():
    settings = build_settings("Popular", {"metrics": "recall,ndcg,mrr", "metric_decimal_place": 9})
    metrics = compute_metrics(settings, np.array([1, 3, 10, 40, np.inf]))
    assert [metrics[f"recall@{k}"] for k in (1, 5, 10)] == [1 / 5, 2 / 5, 3 / 5]
    assert metrics["ndcg@10"] == pytest.approx((1 + 1 / 2 + 1 / math.log2(11)) / 5)
    assert metrics["mrr@10"] == pytest.approx((1 + 1 / 3 + 1 / 10) / 5)
    assert metrics["mrr"] == pytest.approx((1 + 1 / 3 + 1 / 10 + 1 / 40) / 5)


def test_ties_break_by_venue_index():
    scores = np.tile([-np.inf, 1, 2, 1, 1], (4, 1))
    assert rank_candidates(ScoredItems(scores), np.arange(1, 5)).tolist() == [2, 1, 3, 4]


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_non_finite_score_is_rejected(value):
    experiment = create_experiment(generate_random_dataset(), "Popular")
    experiment.model.popularity_weight = value
    with pytest.raises(UserError, match="not finite"):
        experiment.test_set.rank_targets(experiment.model)
