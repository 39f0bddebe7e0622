"""The kernels that Python calls: two for ranking, and one for training."""

import numpy as np

from recbole_stgcan.index.jit import compact_cached_jit, inline_jit
from recbole_stgcan.index.references import make_reference
from recbole_stgcan.layers.kernels.arguments import (
    LOCATION_WEIGHT,
    Embeddings,
    EncoderBatch,
    Gradients,
    QueryStates,
    ScoreBatch,
    SharedWeights,
)
from recbole_stgcan.layers.kernels.attention import apply_softmax
from recbole_stgcan.layers.kernels.elementary import ONE, ZERO
from recbole_stgcan.layers.kernels.linear_algebra import add_scaled
from recbole_stgcan.layers.kernels.location_side import add_location_gradients, write_location_side
from recbole_stgcan.layers.kernels.pair_features import write_pair_features
from recbole_stgcan.layers.kernels.score_gradients import write_block_gradients, write_query_gradients
from recbole_stgcan.layers.kernels.scores import add_query_scores, start_block
from recbole_stgcan.layers.kernels.user_side import (
    add_hidden_gradients,
    add_step_vector_gradients,
    write_hidden,
    write_step_vectors,
)
from recbole_stgcan.layers.kernels.workspaces import EncoderWorkspace, ScoreWorkspace


@inline_jit
def _encode_sequence(
    batch: EncoderBatch,
    embeddings: Embeddings,
    weights: SharedWeights,
    workspace: EncoderWorkspace,
    states: QueryStates,
    sequence: int,
    slot: int,
) -> None:
    """Write the states of one sequence to `slot`."""
    hidden = states.hidden[slot, : batch.length[sequence]]
    write_pair_features(batch, workspace, sequence, batch.length[sequence] - len(hidden))
    write_step_vectors(batch, embeddings, weights, workspace, sequence)
    write_hidden(weights, workspace, sequence, batch.length[sequence], hidden)
    write_location_side(batch, embeddings, weights, workspace, states, sequence, slot)


@compact_cached_jit
def encode_sequences(
    batch: EncoderBatch,
    embeddings: Embeddings,
    weights: SharedWeights,
    workspace: EncoderWorkspace,
    states: QueryStates,
) -> None:
    """Write the states of each sequence to its own slot. Those of padding steps are not written."""
    batch = make_reference(batch)
    embeddings = make_reference(embeddings)
    weights = make_reference(weights)
    workspace = make_reference(workspace)
    states = make_reference(states)
    for sequence in range(len(batch.length)):
        _encode_sequence(batch, embeddings, weights, workspace, states, sequence, sequence)


@compact_cached_jit
def write_scores(batch: ScoreBatch, states: QueryStates, workspace: ScoreWorkspace, scores: np.ndarray) -> None:
    """Write the `scores` [B, C] of one query for each sequence, one block of candidates at a time."""
    batch = make_reference(batch)
    states = make_reference(states)
    workspace = make_reference(workspace)
    block_size = len(workspace.normalizer)
    for first in range(0, scores.shape[1], block_size):
        count = min(block_size, scores.shape[1] - first)
        for sequence in range(len(scores)):
            start_block(batch, states, workspace, sequence, sequence, 1, first, count)
            add_query_scores(batch, states, workspace, sequence, sequence, 0, first, count)
            for index in range(count):
                scores[sequence, np.uint64(first + index)] = workspace.scores[0, index]


@compact_cached_jit
def write_losses_and_gradients(
    batch: EncoderBatch,
    embeddings: Embeddings,
    weights: SharedWeights,
    workspace: EncoderWorkspace,
    states: QueryStates,
    score_batch: ScoreBatch,
    score_workspace: ScoreWorkspace,
    target_index: np.ndarray,
    losses: np.ndarray,
    gradients: Gradients,
    start: int,
    stop: int,
) -> None:
    """Compute the softmax cross-entropy over the candidates, and its gradients, for a range of sequences.

    Args:
        batch: The encoder's inputs, in which every step is a query.
        embeddings: The summed embeddings.
        weights: The other weights.
        workspace: The encoder's buffers.
        states: A buffer with one slot.
        score_batch: The inputs of the scores, with separate candidates for each sequence.
        score_workspace: Buffers whose block holds all candidates.
        target_index: The index of each query's target among the candidates, or −1 if it has none [B, Q].
        losses: Zeros [B], to which the losses of each sequence are added.
        gradients: Zeros, to which the gradients are added.
        start: The first sequence.
        stop: The sequence after the last one.
    """
    batch = make_reference(batch)
    embeddings = make_reference(embeddings)
    weights = make_reference(weights)
    workspace = make_reference(workspace)
    states = make_reference(states)
    score_batch = make_reference(score_batch)
    score_workspace = make_reference(score_workspace)
    embedding_gradients = make_reference(gradients.embeddings)
    weight_gradients = make_reference(gradients.weights)
    state_gradients = make_reference(gradients.states)
    count = score_batch.candidates.shape[1]
    for sequence in range(start, stop):
        length = batch.length[sequence]
        _encode_sequence(batch, embeddings, weights, workspace, states, sequence, 0)
        row_count = start_block(score_batch, states, score_workspace, sequence, 0, length, 0, count)
        for query in range(length):
            add_query_scores(score_batch, states, score_workspace, sequence, 0, query, 0, count)
            row = score_workspace.scores[query]
            target = target_index[sequence, query]
            target_score = row[max(target, 0)]
            log_normalizer = apply_softmax(row, count)
            if target >= 0:
                losses[sequence] += log_normalizer - target_score
                row[target] -= ONE  # The row is now the gradient of the scores.
            else:
                row.fill(ZERO)
            add_scaled(gradients.candidate_bias[sequence], ONE, row, count)
            location_gradient, slope_gradient = write_query_gradients(
                score_batch, states, score_workspace, state_gradients, sequence, query
            )
            weight_gradients.scalars[LOCATION_WEIGHT] += location_gradient
            weight_gradients.slopes[sequence, 0] += slope_gradient
        weight_gradients.slopes[sequence, 0] += write_block_gradients(
            score_batch.candidate_vectors[sequence],
            states,
            score_workspace,
            state_gradients,
            gradients.candidate_vectors[sequence],
            length,
            row_count,
        )
        add_location_gradients(
            batch,
            embeddings,
            weights,
            workspace,
            states,
            state_gradients,
            embedding_gradients,
            weight_gradients,
            sequence,
        )
        hidden_gradient = state_gradients.hidden[0, :length]
        add_hidden_gradients(
            weights, workspace, weight_gradients, sequence, hidden_gradient, embedding_gradients.query_context[sequence]
        )
        add_step_vector_gradients(
            embeddings, weights, workspace, embedding_gradients, weight_gradients, sequence, length
        )
