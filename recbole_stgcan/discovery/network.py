"""The discovery network's forward pass in NumPy. `layers/discovery_network.py` defines the same network in torch.

The network predicts a piecewise constant hazard: the daily rate of a first visit in each interval after the query.
"""

from collections.abc import Mapping

import numpy as np
import safetensors.numpy

from recbole_stgcan.discovery.features import MEAN_FEATURE_COLUMNS
from recbole_stgcan.files import get_properties_directory

INTERVAL_BOUNDS_DAYS = np.array([0, 3, 10, 30, 90], np.float32)
MAX_LOG_HAZARD = 5.0  # keeps the exponential finite; this rate already gives a probability of 1

type Weights = Mapping[str, np.ndarray]


def load_discovery_weights() -> dict[str, np.ndarray]:
    """Return the pretrained weights, keyed as in `DiscoveryNetwork.state_dict`."""
    return safetensors.numpy.load_file(get_properties_directory() / "model" / "CountNetDiscovery.safetensors")


def compute_log_hazards(weights: Weights, features: np.ndarray, query_features: np.ndarray) -> np.ndarray:
    """Return the log-hazards [B, C, intervals] of candidates with `features` [B, C, F] and `query_features` [B, G]."""

    def apply_linear(name: str, inputs: np.ndarray) -> np.ndarray:
        return inputs @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    features = features - query_features[:, None, MEAN_FEATURE_COLUMNS]
    modulation = apply_linear("modulation", np.maximum(apply_linear("context", query_features), 0))[:, None]
    width = len(weights["hidden.bias"])
    hidden = features @ weights["hidden.weight"].T
    hidden += modulation[..., :width] + weights["hidden.bias"]
    log_hazards = np.maximum(hidden, 0, out=hidden) @ (weights["output.weight"] * (1 + modulation[..., width:])).mT
    log_hazards += features @ weights["linear.weight"].T
    log_hazards += apply_linear("activity_output", np.maximum(apply_linear("activity", query_features), 0))[:, None]
    return log_hazards


def compute_visit_probabilities(log_hazards: np.ndarray, within_days: int) -> np.ndarray:
    """Return the probability [...] of a first visit within `within_days` days, given `log_hazards` [..., intervals]."""
    bounds_days = np.minimum(INTERVAL_BOUNDS_DAYS, within_days)
    exposure_days = bounds_days[1:] - bounds_days[:-1]
    return -np.expm1(-np.exp(np.minimum(log_hazards, MAX_LOG_HAZARD)) @ exposure_days)
