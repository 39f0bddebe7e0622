"""The scores of one sequence and one block of candidates. `STGCAN._compute_terms` has the same terms in torch.

The tables of distances are computed once for a block, and all queries of the sequence share them.
"""

import numpy as np

from recbole_stgcan.index.jit import inline_jit
from recbole_stgcan.layers.kernels.arguments import QueryStates, ScoreBatch
from recbole_stgcan.layers.kernels.elementary import ONE, ZERO, compute_exp, compute_log, compute_log1p, write_distances
from recbole_stgcan.layers.kernels.linear_algebra import add_scaled, multiply_matrices, multiply_transposed
from recbole_stgcan.layers.kernels.workspaces import ScoreWorkspace

DECAY_SCALE_KM = 0.02
EPSILON = 1e-6
HERE_FAR_SCALE_KM = 0.3
HERE_NEAR_SCALE_KM = 0.03
MAX_HERE_NEAR_FEATURE = 3.0
ATTENTION_SCALE = 0.01
MIN_NEIGHBOR_WEIGHT = 1e-20  # It keeps the softmax ρ finite if all neighbors are missing.


@inline_jit
def compute_here_features(distance_km: np.float32) -> tuple[np.float32, np.float32]:
    """Return the two distance features of the `here` term."""
    near_feature = compute_log1p(distance_km / np.float32(HERE_NEAR_SCALE_KM))
    return (
        compute_log1p(distance_km / np.float32(HERE_FAR_SCALE_KM)),
        min(near_feature, np.float32(MAX_HERE_NEAR_FEATURE)),
    )


@inline_jit
def compute_repeat_features(visit_count: np.float32, attention: np.float32) -> tuple[np.float32, ...]:
    """Return the three features of the `returns` term."""
    return min(visit_count, ONE), compute_log1p(visit_count), compute_log1p(attention / np.float32(ATTENTION_SCALE))


@inline_jit
def _write_decay(workspace: ScoreWorkspace, row: int, distance_km: np.ndarray, slope: np.float32, count: int) -> None:
    """Fill one row of the table of decays, and of their derivatives."""
    decay = workspace.decay[row]
    slope_derivative = workspace.slope_derivative[row]
    for index in range(count):
        log_base = compute_log1p(distance_km[index] / np.float32(DECAY_SCALE_KM))
        decay[index] = compute_exp(-slope * log_base)
        slope_derivative[index] = -log_base * decay[index]


@inline_jit
def _write_tables(batch: ScoreBatch, workspace: ScoreWorkspace, sequence: int, candidates: np.ndarray) -> int:
    """Fill the tables for a block of `candidates`, and return the number of visited venues without the padding."""
    count = len(candidates)
    slope = batch.distance_slope[sequence]
    visited_count = batch.visited_venues.shape[1]
    visited_index = workspace.visited_index
    for index in range(count):
        visited_index[index] = visited_count
        for axis in range(3):
            workspace.point_km[axis, index] = batch.point_km[np.uint64(candidates[index]), axis]
    distance_km = workspace.distance_km[visited_count]
    for row in range(batch.neighbor_venues.shape[1]):
        venue = batch.neighbor_venues[sequence, row]
        write_distances(batch.point_km[venue], workspace.point_km, count, distance_km)
        _write_decay(workspace, visited_count + row, distance_km, slope, count)
        proximity = workspace.proximity[row]
        for index in range(count):
            proximity[index] = compute_exp(ONE / (ONE + distance_km[index]))
        if venue == 0:  # Missing neighbors refer to the first row of the padding.
            break
    for row in range(visited_count):
        venue = batch.visited_venues[sequence, row]
        if venue == 0:
            return row
        write_distances(batch.point_km[venue], workspace.point_km, count, workspace.distance_km[row])
        _write_decay(workspace, row, workspace.distance_km[row], slope, count)
        for index in range(count):
            visited_index[index] = np.uint32(row) if candidates[index] == venue else visited_index[index]
    return visited_count


@inline_jit
def start_block(
    batch: ScoreBatch,
    states: QueryStates,
    workspace: ScoreWorkspace,
    sequence: int,
    slot: int,
    query_count: int,
    first: int,
    count: int,
) -> int:
    """For `count` candidates from `first` on, write the tables, `preference` and the visits' part of the decay sums.

    Returns:
        The number of visited venues without the padding.
    """
    candidate_row = sequence % len(batch.candidates)
    row_count = _write_tables(batch, workspace, sequence, batch.candidates[candidate_row, first : first + count])
    vectors = batch.candidate_vectors[candidate_row, first : first + count]
    multiply_transposed(states.hidden[slot, :query_count], vectors, workspace.scores, False, workspace.scratch)
    attention = states.venue_attention[slot, :query_count, :row_count]
    multiply_matrices(attention, workspace.decay[:, :count], workspace.decay_sums, False)
    return row_count


@inline_jit
def add_query_scores(
    batch: ScoreBatch,
    states: QueryStates,
    workspace: ScoreWorkspace,
    sequence: int,
    slot: int,
    query: int,
    first: int,
    count: int,
) -> None:
    """Complete the decay sums and the scores of one query, after `start_block`."""
    visited_count = batch.visited_venues.shape[1]
    scores = workspace.scores[query]
    decay_sums = workspace.decay_sums[query]
    normalizer = workspace.normalizer
    affinity_sum = workspace.affinity_sum
    for index in range(count):
        normalizer[index] = MIN_NEIGHBOR_WEIGHT
        affinity_sum[index] = ZERO
        decay_sums[index] += np.float32(EPSILON)
    for neighbor in range(batch.neighbor_index.shape[2]):
        row = batch.neighbor_index[sequence, query, neighbor]
        recency = states.recency[slot, query, neighbor]
        add_scaled(normalizer, recency, workspace.proximity[row], count)
        add_scaled(affinity_sum, recency * states.affinity[slot, query, neighbor], workspace.proximity[row], count)
        add_scaled(decay_sums, states.gate[slot, query, neighbor], workspace.decay[visited_count + row], count)

    by_venue = workspace.by_venue
    attention = states.venue_attention[slot, query]
    visit_counts = states.visit_counts[slot, query]
    visited_weight, count_weight, attention_weight = states.repeat_weights[slot, query]
    for row in range(visited_count):
        is_visited, log_count, log_attention = compute_repeat_features(visit_counts[row], attention[row])
        by_venue[row] = visited_weight * is_visited + count_weight * log_count + attention_weight * log_attention
    by_venue[visited_count] = ZERO
    current = batch.current_index[sequence, query]
    far_weight, near_weight, current_weight = states.here_weights[slot, query]
    by_venue[current] += current_weight
    bias = batch.candidate_bias[sequence % len(batch.candidates), first:]
    visited_index = workspace.visited_index
    for index in range(count):
        scores[index] += by_venue[visited_index[index]]

    current_km = workspace.distance_km[current]
    location_weight = np.float32(batch.location_weight)
    for index in range(count):
        far_feature, near_feature = compute_here_features(current_km[index])
        scores[index] += (
            bias[index]
            + location_weight * compute_log(decay_sums[index])
            + affinity_sum[index] / normalizer[index]
            + far_weight * far_feature
            + near_weight * near_feature
        )
