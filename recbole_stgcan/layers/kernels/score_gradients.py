"""The gradient of the scores of one sequence, whose states are in slot 0 and whose candidates are one block."""

import numpy as np

from recbole_stgcan.index.jit import inline_jit
from recbole_stgcan.layers.kernels.arguments import QueryStates, ScoreBatch
from recbole_stgcan.layers.kernels.elementary import ZERO, compute_log
from recbole_stgcan.layers.kernels.linear_algebra import compute_dot, multiply_matrices, multiply_transposed
from recbole_stgcan.layers.kernels.scores import ATTENTION_SCALE, compute_here_features, compute_repeat_features
from recbole_stgcan.layers.kernels.workspaces import ScoreWorkspace


@inline_jit
def write_query_gradients(
    batch: ScoreBatch, states: QueryStates, workspace: ScoreWorkspace, gradients: QueryStates, sequence: int, query: int
) -> tuple[np.float32, np.float32]:
    """Backpropagate through the latest call of `add_query_scores`, to `gradients` and to the query's decay sums.

    The query's row of `workspace.scores` must contain the gradient of the scores.

    Returns:
        The gradients of ω and of a_u.
    """
    upstream = workspace.scores[query]
    count = len(upstream)
    visited_count = batch.visited_venues.shape[1]
    mean_gradient = workspace.normalizer
    sum_gradient = workspace.decay_sums[query]
    current = batch.current_index[sequence, query]
    current_km = workspace.distance_km[current]
    location_weight = np.float32(batch.location_weight)
    location_gradient = slope_gradient = far_gradient = near_gradient = ZERO
    for index in range(count):
        far_feature, near_feature = compute_here_features(current_km[index])
        far_gradient += upstream[index] * far_feature
        near_gradient += upstream[index] * near_feature
        location_gradient += upstream[index] * compute_log(sum_gradient[index])
        sum_gradient[index] = upstream[index] * location_weight / sum_gradient[index]
        mean_gradient[index] = upstream[index] / mean_gradient[index]
    for neighbor in range(batch.neighbor_index.shape[2]):
        key = (0, query, neighbor)
        row = batch.neighbor_index[sequence, query, neighbor]
        gradients.affinity[key] = states.recency[key] * compute_dot(mean_gradient, workspace.proximity[row], count)
        gradients.gate[key] = compute_dot(sum_gradient, workspace.decay[visited_count + row], count)
        derivative = compute_dot(sum_gradient, workspace.slope_derivative[visited_count + row], count)
        slope_gradient += states.gate[key] * derivative

    by_venue = workspace.by_venue
    visited_index = workspace.visited_index
    for row in range(visited_count):
        by_venue[row] = ZERO
    for index in range(count):
        if visited_index[index] < visited_count:
            by_venue[visited_index[index]] += upstream[index]
    gradients.here_weights[0, query, 0] = far_gradient
    gradients.here_weights[0, query, 1] = near_gradient
    gradients.here_weights[0, query, 2] = by_venue[current]
    attention = states.venue_attention[0, query]
    attention_gradient = gradients.venue_attention[0, query]
    visit_counts = states.visit_counts[0, query]
    attention_weight = states.repeat_weights[0, query, 2]
    visited_gradient = count_gradient = log_attention_gradient = ZERO
    for row in range(visited_count):
        is_visited, log_count, log_attention = compute_repeat_features(visit_counts[row], attention[row])
        visited_gradient += by_venue[row] * is_visited
        count_gradient += by_venue[row] * log_count
        log_attention_gradient += by_venue[row] * log_attention
        attention_gradient[row] = by_venue[row] * attention_weight / (np.float32(ATTENTION_SCALE) + attention[row])
    gradients.repeat_weights[0, query, 0] = visited_gradient
    gradients.repeat_weights[0, query, 1] = count_gradient
    gradients.repeat_weights[0, query, 2] = log_attention_gradient
    return location_gradient, slope_gradient


@inline_jit
def write_block_gradients(
    vectors: np.ndarray,
    states: QueryStates,
    workspace: ScoreWorkspace,
    gradients: QueryStates,
    vector_gradient: np.ndarray,
    query_count: int,
    row_count: int,
) -> np.float32:
    """Backpropagate through `start_block`, after `write_query_gradients` for each query.

    Args:
        vectors: The candidates' vectors [C, E].
        states: The states.
        workspace: It has the gradients of the scores and of the decay sums.
        gradients: That of h is written, and that of α is completed.
        vector_gradient: Receives the gradient of `vectors`.
        query_count: The number of queries.
        row_count: The result of `start_block`.

    Returns:
        The gradient of a_u through the visited venues.
    """
    score_gradient = workspace.scores[:query_count]
    multiply_matrices(score_gradient, vectors, gradients.hidden[0], False)
    multiply_matrices(score_gradient.T, states.hidden[0, :query_count], vector_gradient, False)
    sum_gradient = workspace.decay_sums[:query_count]
    decay = workspace.decay[:row_count]
    multiply_transposed(sum_gradient, decay, gradients.venue_attention[0], True, workspace.scratch)
    # The gradient of the decays replaces them.
    multiply_matrices(states.venue_attention[0, :query_count, :row_count].T, sum_gradient, decay, False)
    slope_gradient = ZERO
    for row in range(row_count):
        slope_gradient += compute_dot(decay[row], workspace.slope_derivative[row], len(vectors))
    return slope_gradient
