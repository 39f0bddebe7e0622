"""The discovery protocol, its baselines and its calibration report."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from recbole_stgcan.dataset_prep.options import PrepareOptions
from recbole_stgcan.errors import UserError
from recbole_stgcan.evaluation import ease
from recbole_stgcan.evaluation.discovery import build_discovery_tasks, summarize_calibration
from recbole_stgcan.index.eligibility import Eligibility
from recbole_stgcan.index.policy import EligibilityPolicy
from recbole_stgcan.storage.pretrained import load_dataset_from_source

# User -> (day, venue). The log ends on day 20, so the cutoff for 10 days is day 10.
HISTORIES = {
    "query": [*enumerate("ababa"), (10, "c"), (15, "a"), (20, "rare")],
    "short_history": [*enumerate("cdcd"), (19, "a")],
    "no_target": [*enumerate("cdcda"), (20, "c")],
}


@pytest.fixture(scope="module")
def eligibility():
    rows = [(user, venue, 1_700_000_000 + 86_400 * day) for user, visits in HISTORIES.items() for day, venue in visits]
    log = pd.DataFrame(rows, columns=["user", "venue", "time"]).assign(latitude=40.7, longitude=-74.0)
    dataset = load_dataset_from_source(log, None, PrepareOptions(timezone="UTC"), for_serving=True)
    return Eligibility.from_policy(dataset, EligibilityPolicy(2, builtin_privacy_rules=False))


def compute_reference_scores(visits, regularization):
    inverse = np.linalg.inv(visits.T @ visits + regularization * np.eye(visits.shape[1]))
    return visits @ (np.eye(len(inverse)) - inverse / inverse.diagonal())


def test_targets_are_first_visits_and_an_ineligible_target_is_a_miss(eligibility):
    _, task = build_discovery_tasks(eligibility, 10)
    user_ids = eligibility.snapshot.log.users.id_by_index
    venue_ids = eligibility.snapshot.venue_table.ids.id_by_index
    assert set(user_ids[task.users]) == {"query", "no_target"}
    assert list(user_ids[task.query_users]) == ["query"]
    assert set(venue_ids[task.targets[task.query_users].indices]) == {"c", "rare"}
    venues = task.recommend_with_baseline(lambda _: task.visited.sum(0))
    assert set(venue_ids[venues[venues > 0]]) == {"c", "d"}
    assert task.compute_recalls(venues).tolist() == [0.5]


def test_period_without_queries_is_rejected(eligibility):
    with pytest.raises(UserError, match="within_days=18 leaves no query"):
        build_discovery_tasks(eligibility, 18)


@pytest.mark.parametrize("shape", [(12, 30), (30, 12)])
def test_ease_matches_the_closed_form(shape):
    visits = (np.random.default_rng(0).random(shape) < 0.4).astype(np.float32)
    visits[0] = visits[:, 0] = 0
    actual = ease.fit_ease(sparse.csr_array(visits), 5)(np.arange(1, len(visits)))
    is_unvisited = visits[1:] == 0
    assert_allclose(actual[is_unvisited], compute_reference_scores(visits, 5)[1:][is_unvisited], atol=1e-5)


def test_ease_models_only_the_most_visited_venues_of_a_large_log(monkeypatch):
    monkeypatch.setattr(ease, "MAX_MATRIX_SIZE", 4)
    visits = (np.random.default_rng(0).random((40, 9)) < np.repeat([0.1, 0.7], [5, 4])).astype(np.float32)
    actual = ease.fit_ease(sparse.csr_array(visits), 5)(np.arange(40))
    is_unvisited = visits[:, 5:] == 0
    assert not actual[:, :5].any()
    assert_allclose(actual[:, 5:][is_unvisited], compute_reference_scores(visits[:, 5:], 5)[is_unvisited], atol=1e-5)


def test_calibration_error_weights_bins_by_their_size():
    actual = summarize_calibration(np.array([0.5, 0.5, 0.5, 0.02]), np.array([True, False, False, False]))
    assert (actual["predicted"], actual["observed"]) == (0.38, 0.25)
    assert actual["error"] == pytest.approx((3 * (0.5 - 1 / 3) + 0.02) / 4)
