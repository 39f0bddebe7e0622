"""The inputs and outputs of the kernels. The symbols are those of STGCAN's equations."""

from typing import NamedTuple, Self

import numpy as np

# The indices of `SharedWeights.matrices`.
AGGREGATION, SELF_QUERY, SELF_VALUE, VISIT_QUERY, NEIGHBOR_QUERY = range(5)
# The indices of `SharedWeights.vectors`.
AGGREGATION_BIAS, NORM_WEIGHT, NORM_BIAS = range(3)
# The indices of `SharedWeights.scalars`.
USER_GATE, NEIGHBOR_DECAY, LOCATION_WEIGHT = range(3)
# The columns of the head: five weights of α's features, three of `here`, three of `returns`, and the logit of β.
HERE_COLUMN = 5
REPEAT_COLUMN = 8
GATE_COLUMN = 11
HEAD_SIZE = 12


class EncoderBatch(NamedTuple):
    """The encoder's inputs that have no gradient. `recbole_stgcan.models.batches` documents the times.

    Attributes:
        length: The number of steps of each sequence [B]. If Q > 1, every step is a query.
        venue: The venue of each step [B, M].
        visited_index: The index of that venue on axis D [B, M].
        neighbor_venue: The venue of each location neighbor, or 0 if it is missing [B, Q, K].
        neighbor_index: The index of that venue on axis N [B, Q, K].
        neighbor_age_s: The age of the neighbor's visit [B, Q, K].
        point_km: The Cartesian coordinates of all venues [venues, 3].
        dropout_noise: Uniform 16-bit integers for the two dropout layers [B, 2, M, E].
        dropout_probability: The probability of both layers.
    """

    length: np.ndarray
    venue: np.ndarray
    past_s: np.ndarray
    query_s: np.ndarray
    past_week_s: np.ndarray
    query_week_s: np.ndarray
    visited_index: np.ndarray
    neighbor_venue: np.ndarray
    neighbor_index: np.ndarray
    neighbor_age_s: np.ndarray
    point_km: np.ndarray
    dropout_noise: np.ndarray
    dropout_probability: float


class Embeddings(NamedTuple):
    """The encoder's summed embeddings, or their gradients.

    Attributes:
        step_vectors: The sum for the user, the venue and the hour [B, M, E].
        pooled_users: The user's embedding plus the weighted embeddings of the user neighbors [B, M, E].
        visit_context: The embeddings that are added to both x and y [B, M, E].
        query_context: The embeddings that are added to y only [B, M, E].
        neighbor_vectors: The embeddings of the distinct neighbor venues [B, N, E].
    """

    step_vectors: np.ndarray
    pooled_users: np.ndarray
    visit_context: np.ndarray
    query_context: np.ndarray
    neighbor_vectors: np.ndarray


class SharedWeights(NamedTuple):
    """The weights other than embeddings, or their gradients.

    Attributes:
        slopes: a_u and b_u of each sequence's user [B, 2].
        matrices: The right operands of the linear maps [5, E, E]. A query matrix includes its key matrix.
        head_matrix: Maps [h; log(1 + Δ); 1] to the head [E + 2, HEAD_SIZE].
        vectors: The biases, and the scale of the layer norm [3, E].
        scalars: g_u, c and ω [3].
    """

    slopes: np.ndarray
    matrices: np.ndarray
    head_matrix: np.ndarray
    vectors: np.ndarray
    scalars: np.ndarray


class QueryStates(NamedTuple):
    """The encoder's outputs, or their gradients. `STGCANState` and its parts document the fields.

    The first axis has a slot for each sequence, or one slot that the sequences use in turn.
    """

    hidden: np.ndarray
    venue_attention: np.ndarray
    visit_counts: np.ndarray
    here_weights: np.ndarray
    repeat_weights: np.ndarray
    recency: np.ndarray
    affinity: np.ndarray
    gate: np.ndarray

    @classmethod
    def allocate_arrays(cls, slot_count: int, batch: EncoderBatch, visited_count: int) -> Self:
        """Return uninitialized states for the queries of `batch`, with D = `visited_count`."""
        _, query_count, neighbor_count = batch.neighbor_index.shape
        widths = (batch.dropout_noise.shape[-1], visited_count, visited_count, 3, 3, *[neighbor_count] * 3)
        return cls._make(np.empty((slot_count, query_count, width), np.float32) for width in widths)


class ScoreBatch(NamedTuple):
    """The inputs of the scores besides the `QueryStates`.

    Attributes:
        candidates: Venue indices [B, C], or [1, C] if all sequences share them.
        candidate_vectors: λ (e_p + category) for each candidate [B or 1, C, E].
        candidate_bias: The additive constant of each candidate [B or 1, C].
        visited_venues: The distinct venues of each sequence [B, D], in descending order and padded with 0.
        current_index: The index of the current venue in `visited_venues` [B, Q].
        neighbor_venues: The distinct neighbor venues [B, N], in descending order and padded with 0.
        neighbor_index: The index of each neighbor in `neighbor_venues` [B, Q, K].
        distance_slope: a_u [B].
        point_km: The Cartesian coordinates of all venues [venues, 3].
        location_weight: ω.
    """

    candidates: np.ndarray
    candidate_vectors: np.ndarray
    candidate_bias: np.ndarray
    visited_venues: np.ndarray
    current_index: np.ndarray
    neighbor_venues: np.ndarray
    neighbor_index: np.ndarray
    distance_slope: np.ndarray
    point_km: np.ndarray
    location_weight: float


class Gradients(NamedTuple):
    """The gradients of the summed loss.

    Attributes:
        embeddings: Those of the encoder's embeddings.
        weights: Those of the other weights. Each thread needs its own.
        candidate_vectors: That of `ScoreBatch.candidate_vectors`.
        candidate_bias: That of `ScoreBatch.candidate_bias`.
        states: A buffer with one slot for those of the states. Each thread needs its own.
    """

    embeddings: Embeddings
    weights: SharedWeights
    candidate_vectors: np.ndarray
    candidate_bias: np.ndarray
    states: QueryStates
