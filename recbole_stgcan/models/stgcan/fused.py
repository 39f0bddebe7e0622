"""STGCAN's training loss, and its states and scores for ranking, through the fused CPU kernels."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from recbole.data.interaction import Interaction
from torch import Tensor

from recbole_stgcan.layers.basics import at_steps
from recbole_stgcan.layers.kernels.arguments import Embeddings, Gradients, QueryStates, ScoreBatch, SharedWeights
from recbole_stgcan.layers.kernels.entry_points import encode_sequences, write_losses_and_gradients, write_scores
from recbole_stgcan.layers.kernels.workspaces import EncoderWorkspace, ScoreWorkspace
from recbole_stgcan.layers.lookups import convert_to_array
from recbole_stgcan.models.stgcan.kernel_inputs import (
    build_encoder_batch,
    combine_weights,
    sum_candidate_embeddings,
    sum_step_embeddings,
)
from recbole_stgcan.models.stgcan.neighbors import LocationNeighbors
from recbole_stgcan.models.stgcan.state import STGCANState
from recbole_stgcan.models.stgcan.terms import CurrentVenueTerm
from recbole_stgcan.threads import map_ranges

if TYPE_CHECKING:
    from recbole_stgcan.models.stgcan.model import STGCAN

RANKING_BLOCK_SIZE = 128  # The tables for this many candidates stay in the CPU's first-level or second-level cache.


def compute_fused_loss(model: STGCAN, batch: Interaction) -> Tensor:
    """Return the mean sampled softmax loss of a training batch. The kernel computes its gradients at the same time."""
    user = model.encoder.user_dropout(batch["user_id"])
    encoder_batch = build_encoder_batch(model, batch)
    step_sums = sum_step_embeddings(model, batch, user)
    embeddings = Embeddings._make(lookup_sum.vectors for lookup_sum in step_sums)
    weight_tensors = combine_weights(model, model.scene.users(user))
    weights = SharedWeights._make(map(convert_to_array, weight_tensors))
    candidates, corrections = model.sample_candidates(batch)
    vector_sum, bias_sum = sum_candidate_embeddings(model, candidates)
    score_batch = ScoreBatch(
        candidates.numpy(),
        vector_sum.vectors,
        bias_sum.vectors[..., 0] + corrections[:, 0].numpy(),
        visited_venues=convert_to_array(batch["places"]),
        current_index=encoder_batch.visited_index,
        neighbor_venues=convert_to_array(batch["nearby_venues"]),
        neighbor_index=encoder_batch.neighbor_index,
        distance_slope=weights.slopes[:, 0].copy(),
        point_km=encoder_batch.point_km,
        location_weight=model.location_weight.item(),
    )
    target_index = np.where(batch["target_venue"].numpy() > 0, batch["target_slot"].numpy(), -1)
    losses = np.zeros(len(batch), np.float32)
    embedding_gradients = Embeddings._make(map(_allocate_zeros, embeddings))
    vector_gradient = _allocate_zeros(vector_sum.vectors)
    bias_gradient = _allocate_zeros(score_batch.candidate_bias)

    def compute_weight_gradients(start: int, stop: int) -> SharedWeights:
        weight_gradients = SharedWeights._make(map(_allocate_zeros, weights))
        states, state_gradients = (
            QueryStates.allocate_arrays(1, encoder_batch, score_batch.visited_venues.shape[1]) for _ in range(2)
        )
        write_losses_and_gradients(
            encoder_batch,
            embeddings,
            weights,
            EncoderWorkspace.allocate_buffers(encoder_batch),
            states,
            score_batch,
            ScoreWorkspace.allocate_buffers(score_batch, candidates.shape[1]),
            target_index,
            losses,
            Gradients(embedding_gradients, weight_gradients, vector_gradient, bias_gradient, state_gradients),
            start,
            stop,
        )
        return weight_gradients

    gradients_by_thread = map_ranges(compute_weight_gradients, len(batch))
    target_count = np.count_nonzero(target_index >= 0)

    def apply_gradients(loss_gradient: float) -> list[np.ndarray]:
        scale = loss_gradient / int(target_count)
        sums = [*step_sums, vector_sum, bias_sum]
        for lookup_sum, gradient in zip(sums, [*embedding_gradients, vector_gradient, bias_gradient], strict=True):
            lookup_sum.add_gradients(gradient, scale)
        return [scale * np.sum(gradients, 0) for gradients in zip(*gradients_by_thread, strict=True)]

    return _PrecomputedLoss.apply(float(losses.sum() / target_count), apply_gradients, *weight_tensors)


def encode_last_steps(model: STGCAN, batch: Interaction, user_weights: SharedWeights) -> STGCANState:
    """Return the state of a batch with Q = 1, without `step_attention` and without gradients.

    Args:
        model: The model.
        batch: The batch.
        user_weights: The weights, with the slopes of each row of the user embedding.
    """
    user = batch["user_id"]
    encoder_batch = build_encoder_batch(model, batch)
    embeddings = Embeddings._make(lookup_sum.vectors for lookup_sum in sum_step_embeddings(model, batch, user))
    weights = user_weights._replace(slopes=user_weights.slopes[model.scene.users(user).numpy()])
    states = QueryStates.allocate_arrays(len(batch), encoder_batch, batch["places"].shape[1])
    workspace = EncoderWorkspace.allocate_buffers(encoder_batch)
    encode_sequences(encoder_batch, embeddings, weights, workspace, states)
    hidden, venue_attention, visit_counts, here_weights, repeat_weights, *neighbor_values = map(
        torch.from_numpy, states
    )
    current_index = at_steps(batch["visited_index"], batch["asked"])
    return STGCANState(
        hidden,
        torch.from_numpy(weights.slopes[:, :1, None]),
        batch["places"],
        visit_counts,
        None,
        venue_attention,
        LocationNeighbors(batch["nearby_venues"], batch["nearby_index"], *neighbor_values),
        CurrentVenueTerm(current_index, here_weights),
        repeat_weights,
        is_from_kernel=True,
    )


def score_last_steps(
    model: STGCAN, state: STGCANState, candidates: np.ndarray, vectors: np.ndarray, bias: np.ndarray
) -> Tensor:
    """Return the scores [B, 1, C] for the result of `encode_last_steps`, without gradients.

    Args:
        model: The model.
        state: The encoded queries.
        candidates: Venue indices [B, C] or [1, C].
        vectors: Their vectors [B or 1, C, E], from `sum_candidate_embeddings`.
        bias: Their biases [B or 1, C, 1].
    """
    neighbors = state.neighbors
    here = state.current_venue_term
    assert neighbors and here and state.venue_attention is not None and state.repeat_weights is not None
    state_tensors = (state.hidden, state.venue_attention, state.visit_counts, here.weights, state.repeat_weights)
    neighbor_tensors = (neighbors.recency, neighbors.affinity, neighbors.gate)
    score_batch = ScoreBatch(
        candidates,
        vectors,
        bias[..., 0],
        visited_venues=convert_to_array(state.visited_venues),
        current_index=convert_to_array(here.venue_index),
        neighbor_venues=convert_to_array(neighbors.venues),
        neighbor_index=convert_to_array(neighbors.venue_index),
        distance_slope=convert_to_array(state.distance_slope).ravel(),
        point_km=model.scene.snapshot.venue_table.point_km,
        location_weight=model.location_weight.item(),
    )
    states = QueryStates._make(map(convert_to_array, state_tensors + neighbor_tensors))
    scores = np.empty((len(state.hidden), candidates.shape[1]), np.float32)
    write_scores(score_batch, states, ScoreWorkspace.allocate_buffers(score_batch, RANKING_BLOCK_SIZE), scores)
    return torch.from_numpy(scores[:, None])


def _allocate_zeros(array: np.ndarray) -> np.ndarray:
    """Return float32 zeros in the shape of `array`. Unlike `np.zeros_like`, this needs no pass over fresh memory."""
    return np.zeros(array.shape, np.float32)


class _PrecomputedLoss(torch.autograd.Function):
    """Connects a loss to autograd. `apply_gradients` maps the loss's gradient to those of `tensors`."""

    @staticmethod
    def forward(
        ctx: Any, loss: float, apply_gradients: Callable[[float], list[np.ndarray]], *tensors: Tensor
    ) -> Tensor:
        ctx.apply_gradients = apply_gradients
        return torch.tensor(loss)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *map(torch.from_numpy, ctx.apply_gradients(gradient.item()))
