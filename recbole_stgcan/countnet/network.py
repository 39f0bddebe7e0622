"""CountNet's forward pass in NumPy. `layers/count_network.py` defines the same network in torch, for training."""

from collections.abc import Mapping

import numpy as np
import safetensors.numpy

from recbole_stgcan.files import get_properties_directory

MASKED_LOGIT = np.float32(-1e4)


def load_pretrained_weights() -> dict[str, np.ndarray]:
    """Return the pretrained weights, keyed as in `CountNetwork.state_dict`."""
    return safetensors.numpy.load_file(get_properties_directory() / "model" / "CountNet.safetensors")


def compute_log_probabilities(
    weights: Mapping[str, np.ndarray],
    features: np.ndarray,
    query_features: np.ndarray,
    is_candidate: np.ndarray,
    normalizer_count: int,
) -> np.ndarray:
    """Run the network.

    Args:
        weights: The network's weights.
        features: [B, C, F] candidate features.
        query_features: [B, S] query features.
        is_candidate: [B, C] false for padding.
        normalizer_count: The number of leading candidates that the softmax normalizes over. Later candidates are
            scored against those, and do not change their scores.

    Returns:
        [B, C] log-probabilities. The remaining probability is that of a venue outside the candidates.
    """
    width = len(weights["first.weight"])

    def apply_linear(name: str, inputs: np.ndarray) -> np.ndarray:
        return inputs @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def apply_layer(name: str, inputs: np.ndarray, modulation: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # A single flat matrix product is faster than one product for each query.
        hidden = (inputs.reshape(-1, inputs.shape[2]) @ weights[f"{name}.weight"].T).reshape(len(inputs), -1, width)
        hidden += modulation[:, None, :width]
        np.maximum(hidden, 0, out=hidden)
        return hidden, (hidden @ (modulation[:, width : 2 * width, None] * width**-0.5))[..., 0]

    context = _apply_silu(apply_linear("context.0", query_features))
    mask = MASKED_LOGIT * ~is_candidate
    hidden, logits = apply_layer("first", features, apply_linear("first_use", context))
    logits += mask
    pooling_logits = np.concatenate([logits[:, None, :normalizer_count], mask[:, None, :normalizer_count]], 1)
    maximum = pooling_logits.max(-1, keepdims=True)
    pooling_weights = np.exp(pooling_logits - maximum)
    totals = pooling_weights.sum(-1, keepdims=True)
    pooled = pooling_weights / totals @ hidden[:, :normalizer_count]
    log_total = maximum[:, 0] + np.log(totals[:, 0])
    list_features = np.concatenate([context, pooled.reshape(len(hidden), -1), np.maximum(log_total, -20) / 4], 1)
    modulation = apply_linear("second_use", _apply_silu(apply_linear("outlook.0", list_features)))
    logits += apply_layer("second", hidden, modulation)[1]
    return logits - _compute_logsumexp(np.concatenate([logits[:, :normalizer_count], modulation[:, -1:]], 1))


def _apply_silu(values: np.ndarray) -> np.ndarray:
    return values * (np.tanh(values / 2) + 1) / 2  # this form of the sigmoid cannot overflow


def _compute_logsumexp(values: np.ndarray) -> np.ndarray:
    maximum = values.max(-1, keepdims=True)
    return maximum + np.log(np.exp(values - maximum).sum(-1, keepdims=True))
