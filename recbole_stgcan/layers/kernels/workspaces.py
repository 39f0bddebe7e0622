"""The buffers that one thread reuses for each of its sequences."""

from typing import NamedTuple, Self

import numpy as np

from recbole_stgcan.layers.kernels.arguments import HEAD_SIZE, EncoderBatch, ScoreBatch

# The pair features: log distance and log time gap for the self-attention, and then log age and the terms for α.
FEATURE_COUNT = 8
FIRST_VISIT_FEATURE = 2
FIRST_TERM_FEATURE = 3
STEP_ALIGNMENT = 16  # A loop over a multiple of this has no scalar remainder.


class EncoderWorkspace(NamedTuple):
    """The encoder's intermediate results. Axis M is padded to a multiple of `STEP_ALIGNMENT`.

    Attributes:
        point_km: The coordinates of each step's venue [3, M], in float64.
        past_s: The timestamp of each step [M], in float64.
        columns: Other values of each step [5, 1 + M].
        features: The pair features [Q, FEATURE_COUNT, M].
        feature_weights: Their weights, or the gradient of those [Q, FEATURE_COUNT].
        head_inputs: log(1 + Δ) and 1 [Q, 2].
        head: The head, or its gradient [Q, HEAD_SIZE].
        inverse_std: The factor of the layer norm [Q].
        scratch: The buffer for `multiply_transposed`.
        dropout_masks: The factors of the two dropout layers [2, M, E].
        aggregation: The tanh of the user aggregation [M, E].
        keys: x [M, E].
        inputs: y [M, E].
        temporary: Gradients of short duration [M, E].
        self_queries: The queries of the self-attention [Q, E].
        visit_queries: The queries of α [Q, E].
        neighbor_queries: g_l · h W' [Q, E].
        attended: The attention-weighted sum of y [Q, E].
        normalized: h before the scale and the bias of the layer norm [Q, E].
        self_attention: The weights of the self-attention [Q, M].
        step_attention: α [Q, M].
        attention_gradient: The gradient of either [Q, M].
    """

    point_km: np.ndarray
    past_s: np.ndarray
    columns: np.ndarray
    features: np.ndarray
    feature_weights: np.ndarray
    head_inputs: np.ndarray
    head: np.ndarray
    inverse_std: np.ndarray
    scratch: np.ndarray
    dropout_masks: np.ndarray
    aggregation: np.ndarray
    keys: np.ndarray
    inputs: np.ndarray
    temporary: np.ndarray
    self_queries: np.ndarray
    visit_queries: np.ndarray
    neighbor_queries: np.ndarray
    attended: np.ndarray
    normalized: np.ndarray
    self_attention: np.ndarray
    step_attention: np.ndarray
    attention_gradient: np.ndarray

    @classmethod
    def allocate_buffers(cls, batch: EncoderBatch) -> Self:
        """Return buffers for the sequences of `batch`."""
        query_count = batch.neighbor_index.shape[1]
        size = batch.dropout_noise.shape[-1]
        step_count = -(-batch.venue.shape[1] // STEP_ALIGNMENT) * STEP_ALIGNMENT
        return cls(
            np.zeros((3, step_count)),
            np.zeros(step_count),
            np.zeros((5, 1 + step_count), np.float32),
            np.empty((query_count, FEATURE_COUNT, step_count), np.float32),
            np.empty((query_count, FEATURE_COUNT), np.float32),
            np.ones((query_count, 2), np.float32),
            np.empty((query_count, HEAD_SIZE), np.float32),
            np.empty(query_count, np.float32),
            np.empty(size * max(size, HEAD_SIZE, step_count), np.float32),
            np.empty((2, step_count, size), np.float32),
            *np.empty((4, step_count, size), np.float32),
            *np.empty((5, query_count, size), np.float32),
            *np.zeros((3, query_count, step_count), np.float32),
        )


class ScoreWorkspace(NamedTuple):
    """The intermediate results of the scores, for one block of W candidates.

    Attributes:
        point_km: The Cartesian coordinates of the candidates [3, W].
        visited_index: Each candidate's index in the visited venues, or D if it is not visited [W].
        by_venue: A value for each visited venue, and one for all other venues [D + 1].
        scratch: The buffer for `multiply_transposed`.
        distance_km: The distances [D + 1, W] from the visited venues, and from one neighbor venue.
        proximity: The distance factor of ρ [N, W].
        decay: near(p, l) [D + N, W] for the visited venues, and then for the neighbor venues.
        slope_derivative: The derivative of `decay` with respect to a_u [D + N, W].
        scores: The scores, or their gradient [Q, W].
        decay_sums: The sums in `nearness`, or their gradient [Q, W].
        normalizer: The denominator of ρ for one query [W].
        affinity_sum: The numerator of `neighbours` for one query [W].
    """

    point_km: np.ndarray
    visited_index: np.ndarray
    by_venue: np.ndarray
    scratch: np.ndarray
    distance_km: np.ndarray
    proximity: np.ndarray
    decay: np.ndarray
    slope_derivative: np.ndarray
    scores: np.ndarray
    decay_sums: np.ndarray
    normalizer: np.ndarray
    affinity_sum: np.ndarray

    @classmethod
    def allocate_buffers(cls, batch: ScoreBatch, block_size: int) -> Self:
        """Return uninitialized buffers for the sequences of `batch`, with W = `block_size`."""
        query_count = batch.current_index.shape[1]
        visited_count = batch.visited_venues.shape[1]
        neighbor_count = batch.neighbor_venues.shape[1]
        size = batch.candidate_vectors.shape[-1]
        return cls(
            np.empty((3, block_size)),
            np.empty(block_size, np.uint32),
            np.empty(visited_count + 1, np.float32),
            np.empty(block_size * max(size, visited_count), np.float32),
            np.empty((visited_count + 1, block_size), np.float32),
            np.empty((neighbor_count, block_size), np.float32),
            *np.empty((2, visited_count + neighbor_count, block_size), np.float32),
            *np.empty((2, query_count, block_size), np.float32),
            *np.empty((2, block_size), np.float32),
        )
