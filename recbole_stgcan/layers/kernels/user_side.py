"""The user side of one sequence, from the embeddings to h, and its gradient. In training, every step is a query."""

import numpy as np

from recbole_stgcan.index.jit import inline_jit
from recbole_stgcan.layers.kernels.arguments import (
    AGGREGATION,
    AGGREGATION_BIAS,
    NORM_BIAS,
    NORM_WEIGHT,
    SELF_QUERY,
    SELF_VALUE,
    USER_GATE,
    Embeddings,
    EncoderBatch,
    SharedWeights,
)
from recbole_stgcan.layers.kernels.attention import write_attention, write_attention_gradients
from recbole_stgcan.layers.kernels.elementary import ONE, ZERO, compute_sigmoid
from recbole_stgcan.layers.kernels.linear_algebra import (
    add_linear_gradients,
    add_scaled,
    compute_dot,
    multiply_matrices,
    multiply_transposed,
)
from recbole_stgcan.layers.kernels.workspaces import FIRST_VISIT_FEATURE, EncoderWorkspace

NORM_EPSILON = np.float32(1e-5)  # the default of `torch.nn.LayerNorm`
NOISE_LEVEL_COUNT = 1 << 16
TWO = np.float32(2)


@inline_jit
def write_step_vectors(
    batch: EncoderBatch, embeddings: Embeddings, weights: SharedWeights, workspace: EncoderWorkspace, sequence: int
) -> None:
    """Write the dropout masks, aggregate the user neighbors, and write x and y."""
    length = batch.length[sequence]
    size = weights.vectors.shape[1]
    min_kept_noise = np.uint16(batch.dropout_probability * NOISE_LEVEL_COUNT)
    kept_factor = np.float32(1 / (1 - batch.dropout_probability))
    for layer in range(2):
        noise = batch.dropout_noise[sequence, layer].reshape(-1)
        mask = workspace.dropout_masks[layer].reshape(-1)
        for index in range(length * size):
            mask[index] = kept_factor if noise[index] >= min_kept_noise else ZERO

    pooled_users = embeddings.pooled_users[sequence, :length]
    multiply_matrices(pooled_users, weights.matrices[AGGREGATION], workspace.aggregation, False)
    for step in range(length):
        add_scaled(workspace.aggregation[step], ONE, weights.vectors[AGGREGATION_BIAS], size)
    gate = weights.scalars[USER_GATE]
    tanh = workspace.aggregation.reshape(-1)
    mask = workspace.dropout_masks[0].reshape(-1)
    step_vectors = embeddings.step_vectors[sequence].reshape(-1)
    visit_context = embeddings.visit_context[sequence].reshape(-1)
    query_context = embeddings.query_context[sequence].reshape(-1)
    keys = workspace.keys.reshape(-1)
    inputs = workspace.inputs.reshape(-1)
    for index in range(length * size):
        tanh[index] = TWO * compute_sigmoid(TWO * tanh[index]) - ONE
        keys[index] = (step_vectors[index] + gate * tanh[index]) * mask[index] + visit_context[index]
        inputs[index] = keys[index] + query_context[index]


@inline_jit
def add_step_vector_gradients(
    embeddings: Embeddings,
    weights: SharedWeights,
    workspace: EncoderWorkspace,
    embedding_gradients: Embeddings,
    weight_gradients: SharedWeights,
    sequence: int,
    length: int,
) -> None:
    """Backpropagate through `write_step_vectors`.

    In `embedding_gradients`, `visit_context` must contain the gradient of x as keys, and `query_context` that of y.
    """
    size = weights.vectors.shape[1]
    gate = weights.scalars[USER_GATE]
    tanh = workspace.aggregation.reshape(-1)
    mask = workspace.dropout_masks[0].reshape(-1)
    input_gradient = embedding_gradients.query_context[sequence].reshape(-1)
    key_gradient = embedding_gradients.visit_context[sequence].reshape(-1)
    step_gradient = embedding_gradients.step_vectors[sequence].reshape(-1)
    linear_gradient = workspace.temporary.reshape(-1)
    for index in range(length * size):
        key_gradient[index] += input_gradient[index]
        step_gradient[index] = key_gradient[index] * mask[index]
        linear_gradient[index] = step_gradient[index] * gate * (ONE - tanh[index] * tanh[index])
    weight_gradients.scalars[USER_GATE] += compute_dot(step_gradient, tanh, length * size)
    for step in range(length):
        add_scaled(weight_gradients.vectors[AGGREGATION_BIAS], ONE, workspace.temporary[step], size)
    add_linear_gradients(
        embeddings.pooled_users[sequence, :length],
        weights.matrices[AGGREGATION],
        workspace.temporary[:length],
        embedding_gradients.pooled_users[sequence],
        weight_gradients.matrices[AGGREGATION],
        workspace.scratch,
    )


@inline_jit
def write_hidden(
    weights: SharedWeights, workspace: EncoderWorkspace, sequence: int, length: int, hidden: np.ndarray
) -> None:
    """Apply the self-attention, the residual connection and the layer norm, and write h to `hidden` [Q, E]."""
    query_count, size = hidden.shape
    inputs = workspace.inputs[:length]
    query_inputs = inputs[length - query_count :]
    queries = workspace.self_queries[:query_count]
    multiply_matrices(query_inputs, weights.matrices[SELF_QUERY], queries, False)
    for query in range(query_count):
        for feature in range(FIRST_VISIT_FEATURE):
            workspace.feature_weights[query, feature] = -weights.slopes[sequence, feature]
    write_attention(queries, inputs, workspace, 0, FIRST_VISIT_FEATURE, workspace.self_attention)
    multiply_matrices(workspace.self_attention[:query_count, :length], inputs, workspace.attended, False)
    multiply_matrices(workspace.attended[:query_count], weights.matrices[SELF_VALUE], workspace.normalized, False)
    for query in range(query_count):
        row = workspace.normalized[query]
        total = ZERO
        for index in range(size):
            row[index] = query_inputs[query, index] + row[index] * workspace.dropout_masks[1, query, index]
            total += row[index]
        mean = total / np.float32(size)
        for index in range(size):
            row[index] -= mean
        inverse_std = ONE / np.sqrt(compute_dot(row, row, size) / np.float32(size) + NORM_EPSILON)
        workspace.inverse_std[query] = inverse_std
        for index in range(size):
            row[index] *= inverse_std
            hidden[query, index] = row[index] * weights.vectors[NORM_WEIGHT, index] + weights.vectors[NORM_BIAS, index]


@inline_jit
def add_hidden_gradients(
    weights: SharedWeights,
    workspace: EncoderWorkspace,
    weight_gradients: SharedWeights,
    sequence: int,
    gradient: np.ndarray,
    input_gradient: np.ndarray,
) -> None:
    """Backpropagate the `gradient` [M, E] of h, which is overwritten, through `write_hidden` to that of y."""
    length, size = gradient.shape
    inputs = workspace.inputs[:length]
    for query in range(length):
        row = gradient[query]
        normalized = workspace.normalized[query]
        add_scaled(weight_gradients.vectors[NORM_BIAS], ONE, row, size)
        total = ZERO
        for index in range(size):
            weight_gradients.vectors[NORM_WEIGHT, index] += row[index] * normalized[index]
            row[index] *= weights.vectors[NORM_WEIGHT, index]
            total += row[index]
        mean = total / np.float32(size)
        projection = compute_dot(row, normalized, size) / np.float32(size)
        inverse_std = workspace.inverse_std[query]
        for index in range(size):
            input_gradient[query, index] = (row[index] - mean - normalized[index] * projection) * inverse_std
            row[index] = input_gradient[query, index] * workspace.dropout_masks[1, query, index]

    attended_gradient = workspace.temporary[:length]
    multiply_transposed(gradient, weights.matrices[SELF_VALUE], attended_gradient, False, workspace.scratch)
    multiply_matrices(workspace.attended[:length].T, gradient, weight_gradients.matrices[SELF_VALUE], True)
    multiply_transposed(attended_gradient, inputs, workspace.attention_gradient, False, workspace.scratch)
    multiply_matrices(workspace.self_attention[:length, :length].T, attended_gradient, input_gradient, True)
    write_attention_gradients(
        workspace.self_queries[:length],
        inputs,
        workspace,
        0,
        FIRST_VISIT_FEATURE,
        workspace.self_attention,
        input_gradient,
    )
    for query in range(length):
        for feature in range(FIRST_VISIT_FEATURE):
            weight_gradients.slopes[sequence, feature] -= workspace.feature_weights[query, feature]
    add_linear_gradients(
        inputs,
        weights.matrices[SELF_QUERY],
        workspace.temporary[:length],
        input_gradient,
        weight_gradients.matrices[SELF_QUERY],
        workspace.scratch,
    )
