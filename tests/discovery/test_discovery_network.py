"""The discovery network in NumPy and in torch, and its loss."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from recbole_stgcan.discovery.network import compute_log_hazards, compute_visit_probabilities, load_discovery_weights
from recbole_stgcan.layers.discovery_network import DiscoveryNetwork, compute_discovery_loss


def test_numpy_network_matches_torch():
    weights = load_discovery_weights()
    network = DiscoveryNetwork(len(weights["hidden.weight"])).eval()
    network.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    features = torch.randn(3, 5, network.hidden.in_features)
    query_features = torch.randn(3, network.context.in_features)
    expected = network(features, query_features).detach()
    assert_allclose(compute_log_hazards(weights, features.numpy(), query_features.numpy()), expected, atol=1e-4)
    assert sum(array.nbytes for array in weights.values()) < 400_000


@pytest.mark.parametrize(("within_days", "expected_hazard"), [(1, 0.1), (5, 0.34), (30, 0.64), (90, 0.7)])
def test_probability_integrates_the_hazard(within_days, expected_hazard):
    actual = compute_visit_probabilities(np.log([0.1, 0.02, 0.01, 0.001]), within_days)
    assert actual == pytest.approx(1 - np.exp(-expected_hazard))


def test_loss_is_stationary_at_the_observed_rate():
    # In the first interval there is 1 visit in 1 + 3 * 3 days of exposure. The log ends after that interval.
    log_hazard = torch.tensor(np.log(0.1), requires_grad=True)
    compute_discovery_loss(
        log_hazard.expand(1, 2, 4),
        delay_days=torch.tensor([[1.0, torch.inf]]),
        candidate_weights=torch.tensor([[1.0, 3.0]]),
        observed_days=torch.tensor([3.0]),
        query_weights=torch.ones(1),
        target_counts=torch.ones(1, 4),
    ).backward()
    assert log_hazard.grad.item() == pytest.approx(0, abs=1e-6)
