"""Causal attention weights with a bias of weighted pair features, and their gradient, for one sequence."""

import numpy as np

from recbole_stgcan.index.jit import inline_jit
from recbole_stgcan.layers.kernels.elementary import ONE, ZERO, compute_exp, compute_log
from recbole_stgcan.layers.kernels.linear_algebra import add_scaled, compute_dot, multiply_matrices, multiply_transposed
from recbole_stgcan.layers.kernels.workspaces import EncoderWorkspace

MIN_LOGIT = np.float32(-1e30)
MAX_LOGIT_RANGE = np.float32(40)  # Smaller weights become 0, since their products would be slow subnormal numbers.


@inline_jit
def apply_softmax(row: np.ndarray, count: int) -> np.float32:
    """Replace the first `count` logits of `row` with their softmax and the rest with 0, and return their logsumexp."""
    max_logit = MIN_LOGIT
    for index in range(len(row)):
        logit = row[index] if index < count else MIN_LOGIT
        row[index] = logit
        max_logit = logit if logit > max_logit else max_logit
    total = ZERO
    for index in range(len(row)):
        weight = compute_exp(row[index] - max_logit)
        row[index] = weight if row[index] >= max_logit - MAX_LOGIT_RANGE else ZERO
        total += row[index]
    scale = ONE / total
    for index in range(len(row)):
        row[index] *= scale
    return max_logit + compute_log(total)


@inline_jit
def write_attention(
    queries: np.ndarray,
    keys: np.ndarray,
    workspace: EncoderWorkspace,
    first_feature: int,
    end_feature: int,
    attention: np.ndarray,
) -> None:
    """Compute softmax(queries · keys + Σ feature weight · feature) over the steps up to each query.

    Args:
        queries: The query vectors [Q, E] of the last Q steps.
        keys: The key vectors [M, E].
        workspace: It has the pair features and their weights.
        first_feature: The first feature of the sum.
        end_feature: The feature after its last one.
        attention: Receives the weights [Q, M], with 0 for later steps and for padding.
    """
    multiply_transposed(queries, keys, attention, False, workspace.scratch)
    for query in range(len(queries)):
        count = len(keys) - len(queries) + query + 1
        for feature in range(first_feature, end_feature):
            weight = workspace.feature_weights[query, feature]
            add_scaled(attention[query], weight, workspace.features[query, feature], count)
        apply_softmax(attention[query], count)


@inline_jit
def write_attention_gradients(
    queries: np.ndarray,
    keys: np.ndarray,
    workspace: EncoderWorkspace,
    first_feature: int,
    end_feature: int,
    attention: np.ndarray,
    key_gradient: np.ndarray,
) -> None:
    """Backpropagate `workspace.attention_gradient`, which must be finite, through `write_attention` with Q = M.

    The gradient of the queries is written to `workspace.temporary`, and that of the feature weights replaces them.
    That of the keys is added to `key_gradient`.
    """
    for query in range(len(queries)):
        row = workspace.attention_gradient[query]
        mean = compute_dot(attention[query], row, query + 1)
        for step in range(len(row)):
            row[step] = attention[query, step] * (row[step] - mean)
        for feature in range(first_feature, end_feature):
            workspace.feature_weights[query, feature] = compute_dot(row, workspace.features[query, feature], query + 1)
    logit_gradient = workspace.attention_gradient[: len(queries), : len(keys)]
    multiply_matrices(logit_gradient, keys, workspace.temporary, False)
    multiply_matrices(logit_gradient.T, queries, key_gradient, True)
