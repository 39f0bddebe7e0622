"""The location side of one sequence, from h to the term weights, α and the location neighbors, and its gradient."""

import numpy as np

from recbole_stgcan.data.units import HOUR_S
from recbole_stgcan.index.jit import inline_jit
from recbole_stgcan.layers.kernels.arguments import (
    GATE_COLUMN,
    HERE_COLUMN,
    NEIGHBOR_DECAY,
    NEIGHBOR_QUERY,
    REPEAT_COLUMN,
    VISIT_QUERY,
    Embeddings,
    EncoderBatch,
    QueryStates,
    SharedWeights,
)
from recbole_stgcan.layers.kernels.attention import write_attention, write_attention_gradients
from recbole_stgcan.layers.kernels.elementary import ONE, ZERO, compute_exp, compute_sigmoid
from recbole_stgcan.layers.kernels.linear_algebra import (
    add_linear_gradients,
    add_scaled,
    compute_dot,
    multiply_matrices,
)
from recbole_stgcan.layers.kernels.pair_features import compute_log_hours
from recbole_stgcan.layers.kernels.workspaces import (
    FEATURE_COUNT,
    FIRST_TERM_FEATURE,
    FIRST_VISIT_FEATURE,
    EncoderWorkspace,
)


@inline_jit
def write_location_side(
    batch: EncoderBatch,
    embeddings: Embeddings,
    weights: SharedWeights,
    workspace: EncoderWorkspace,
    states: QueryStates,
    sequence: int,
    slot: int,
) -> None:
    """Write the states that depend on h."""
    length = batch.length[sequence]
    hidden = states.hidden[slot, :length]
    query_count, size = hidden.shape
    head = workspace.head
    multiply_matrices(hidden, weights.head_matrix[:size], head, False)
    multiply_matrices(workspace.head_inputs[:query_count], weights.head_matrix[size:], head, True)
    for query in range(query_count):
        workspace.feature_weights[query, FIRST_VISIT_FEATURE] = -weights.slopes[sequence, 1]
        for column in range(HERE_COLUMN):
            workspace.feature_weights[query, FIRST_TERM_FEATURE + column] = head[query, column]
        for column in range(3):
            states.here_weights[slot, query, column] = head[query, HERE_COLUMN + column]
            states.repeat_weights[slot, query, column] = head[query, REPEAT_COLUMN + column]

    queries = workspace.visit_queries[:query_count]
    attention = workspace.step_attention
    multiply_matrices(hidden, weights.matrices[VISIT_QUERY], queries, False)
    write_attention(queries, workspace.keys[:length], workspace, FIRST_VISIT_FEATURE, FEATURE_COUNT, attention)
    venue_attention = states.venue_attention[slot]
    visit_counts = states.visit_counts[slot]
    for query in range(query_count):
        for index in range(visit_counts.shape[1]):
            venue_attention[query, index] = visit_counts[query, index] = ZERO
    # With the queries in the inner loop, consecutive additions do not wait for each other.
    for step in range(length):
        column_index = np.uint64(batch.visited_index[sequence, step])  # An unsigned index needs no wraparound.
        first_query = max(step - length + query_count, 0)
        visit_counts[first_query, column_index] += ONE
        for query in range(first_query, query_count):
            venue_attention[np.uint64(query), column_index] += attention[np.uint64(query), step]
    for query in range(1, query_count):
        add_scaled(visit_counts[query], ONE, visit_counts[query - 1], visit_counts.shape[1])

    multiply_matrices(hidden, weights.matrices[NEIGHBOR_QUERY], workspace.neighbor_queries, False)
    for query in range(query_count):
        for neighbor in range(batch.neighbor_venue.shape[2]):
            key = (sequence, query, neighbor)
            presence = ONE if batch.neighbor_venue[key] else ZERO
            age_s = np.float32(batch.neighbor_age_s[key])
            vector = embeddings.neighbor_vectors[sequence, batch.neighbor_index[key]]
            gate_logit = head[query, GATE_COLUMN] - weights.scalars[NEIGHBOR_DECAY] * compute_log_hours(age_s)
            states.affinity[slot, query, neighbor] = compute_dot(workspace.neighbor_queries[query], vector, size)
            states.recency[slot, query, neighbor] = presence * compute_exp(ONE / (ONE + age_s / np.float32(HOUR_S)))
            states.gate[slot, query, neighbor] = presence * compute_sigmoid(gate_logit)


@inline_jit
def add_location_gradients(
    batch: EncoderBatch,
    embeddings: Embeddings,
    weights: SharedWeights,
    workspace: EncoderWorkspace,
    states: QueryStates,
    state_gradients: QueryStates,
    embedding_gradients: Embeddings,
    weight_gradients: SharedWeights,
    sequence: int,
) -> None:
    """Backpropagate the other `state_gradients` through `write_location_side`, and add to that of h."""
    length = batch.length[sequence]
    hidden = states.hidden[0, :length]
    size = hidden.shape[1]
    gradient = state_gradients.hidden[0]
    head_gradient = workspace.head[:length]
    query_gradient = workspace.temporary[:length]
    for query in range(length):
        for index in range(size):
            query_gradient[query, index] = ZERO
        head_gradient[query, GATE_COLUMN] = ZERO
        for neighbor in range(batch.neighbor_venue.shape[2]):
            row = batch.neighbor_index[sequence, query, neighbor]
            affinity_gradient = state_gradients.affinity[0, query, neighbor]
            add_scaled(query_gradient[query], affinity_gradient, embeddings.neighbor_vectors[sequence, row], size)
            vector_gradient = embedding_gradients.neighbor_vectors[sequence, row]
            add_scaled(vector_gradient, affinity_gradient, workspace.neighbor_queries[query], size)
            gate = states.gate[0, query, neighbor]
            logit_gradient = state_gradients.gate[0, query, neighbor] * gate * (ONE - gate)
            head_gradient[query, GATE_COLUMN] += logit_gradient
            log_age = compute_log_hours(np.float32(batch.neighbor_age_s[sequence, query, neighbor]))
            weight_gradients.scalars[NEIGHBOR_DECAY] -= logit_gradient * log_age
    matrix_gradient = weight_gradients.matrices[NEIGHBOR_QUERY]
    add_linear_gradients(
        hidden, weights.matrices[NEIGHBOR_QUERY], query_gradient, gradient, matrix_gradient, workspace.scratch
    )

    visited_index = batch.visited_index[sequence]
    for query in range(length):
        venue_gradient = state_gradients.venue_attention[0, query]
        for step in range(query + 1):
            workspace.attention_gradient[query, step] = venue_gradient[np.uint64(visited_index[step])]
    write_attention_gradients(
        workspace.visit_queries[:length],
        workspace.keys[:length],
        workspace,
        FIRST_VISIT_FEATURE,
        FEATURE_COUNT,
        workspace.step_attention,
        embedding_gradients.visit_context[sequence],
    )
    matrix_gradient = weight_gradients.matrices[VISIT_QUERY]
    add_linear_gradients(
        hidden, weights.matrices[VISIT_QUERY], query_gradient, gradient, matrix_gradient, workspace.scratch
    )

    for query in range(length):
        weight_gradients.slopes[sequence, 1] -= workspace.feature_weights[query, FIRST_VISIT_FEATURE]
        for column in range(HERE_COLUMN):
            head_gradient[query, column] = workspace.feature_weights[query, FIRST_TERM_FEATURE + column]
        for column in range(3):
            head_gradient[query, HERE_COLUMN + column] = state_gradients.here_weights[0, query, column]
            head_gradient[query, REPEAT_COLUMN + column] = state_gradients.repeat_weights[0, query, column]
    add_linear_gradients(
        hidden, weights.head_matrix[:size], head_gradient, gradient, weight_gradients.head_matrix, workspace.scratch
    )
    multiply_matrices(workspace.head_inputs[:length].T, head_gradient, weight_gradients.head_matrix[size:], True)
