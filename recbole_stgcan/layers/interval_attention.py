"""Attention and distance decay that depend on the spatial and temporal intervals between visits."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from recbole_stgcan.layers.basics import LOG2_E, Dropout, Table, apply_log1p, at_steps
from recbole_stgcan.layers.snapshot_binding import EmbeddingRowMap

# Weights [B, Q, ...]; a function that maps them and a table [B, D, C] to weighted sums of the table's rows
# [B, Q, C]; and distances in km [B, D, C].
type DecaySource = tuple[Tensor, Callable[[Tensor, Tensor], Tensor], Tensor]


class IntervalSlope(nn.Module):
    """The paper's "acceptance": a user's slope on a log interval, ⟨v_lower − v_upper, inv[u]⟩ / (hi[u] − lo[u]).

    The paper interpolates between two vectors and takes the inner product with inv[u]. That is affine in the
    interval, so only the slope affects a softmax. Here inv[u] = (hi[u] − lo[u]) · shared + personal[u], so that weight
    decay shrinks a user's slope toward the shared slope instead of toward 0.

    Args:
        users: The row map of the users.
        interval_range: hi − lo for each user row. It is stored as the buffer `span`.
        size: The size of the vectors.
        initial_slope: Every user's slope before training.
    """

    def __init__(self, users: EmbeddingRowMap, interval_range: Tensor, size: int, initial_slope: float) -> None:
        super().__init__()
        self.users = users
        self.span = nn.Buffer(interval_range.clamp(min=1))  # The clamp also prevents a division by 0 when hi = lo.
        self.lower = nn.Parameter(torch.full((size,), 0.5 / size**0.5))
        self.upper = nn.Parameter(torch.full((size,), -0.5 / size**0.5))
        self.shared = nn.Parameter(torch.full((size,), initial_slope / size**0.5))
        self.personal = Table(len(interval_range), size, std=0)

    def forward(self, user: Tensor) -> Tensor:
        """Return the slopes [B] of the users `user` [B]."""
        return self.compute_row_slopes(self.users(user))

    def compute_row_slopes(self, row: Tensor) -> Tensor:
        """Return the slopes [B] of the embedding rows `row` [B]."""
        return (self.shared + self.personal(row) / self.span[row, None]) @ (self.lower - self.upper)


class BiasedSelfAttention(nn.Module):
    """Single-head self-attention with an additive bias, a residual connection and layer normalization."""

    def __init__(self, size: int, dropout: float) -> None:
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(size, size, bias=False) for _ in range(3))
        self.dropout = Dropout(dropout)
        self.norm = nn.LayerNorm(size)

    def forward(self, inputs: Tensor, query_steps: Tensor, bias: Tensor) -> Tensor:
        """Return the outputs [B, Q, E] at `query_steps` [B, Q], from `inputs` [B, M, E] and `bias` [B, Q, M]."""
        query_inputs = at_steps(inputs, query_steps)
        weights = compute_attention_weights(self.query(query_inputs), self.key(inputs), bias)
        return self.norm(query_inputs + self.dropout(weights @ self.value(inputs)))


def compute_attention_weights(queries: Tensor, keys: Tensor, bias: Tensor) -> Tensor:
    """Return softmax(queries · keys / √E + bias) [B, Q, M], for `queries` [B, Q, E] and `keys` [B, M, E]."""
    return torch.baddbmm(bias, queries, keys.mT, alpha=keys.shape[-1] ** -0.5).softmax(-1)


class WeightedFeatureSum(torch.autograd.Function):
    """Adds F features [B, Q, M], multiplied by weights [B, Q, F], to a mask. Only the weights get a gradient.

    Autograd would allocate four tensors for each feature.
    """

    @staticmethod
    def forward(ctx: Any, mask: Tensor, weights: Tensor, *features: Tensor) -> Tensor:
        """Return the logits [B, Q, M]."""
        ctx.save_for_backward(*features)
        logits = mask.clone()
        for weight, feature in zip(weights.split(1, -1), features, strict=True):
            logits.addcmul_(weight, feature)
        return logits

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradient of `weights`, and None for the other inputs."""
        scratch = torch.empty_like(gradient)
        weight_gradients = [torch.mul(gradient, feature, out=scratch).sum(-1) for feature in ctx.saved_tensors]
        return None, torch.stack(weight_gradients, -1), *(None for _ in weight_gradients)


def compute_distance_decay(distance_km: Tensor, slope: Tensor, scale_km: float) -> tuple[Tensor, Tensor]:
    """Return (1 + distance_km / scale_km) ^ −slope and the log of its base, which overwrites `distance_km`."""
    log_base = apply_log1p(distance_km.div_(scale_km))
    return (log_base * (-LOG2_E * slope)).exp2_(), log_base


def sum_distance_decay(sources: list[DecaySource], slope: Tensor, scale_km: float) -> Tensor:
    """Compute the weighted sum of the distance decay from source venues to each candidate.

    Autograd would derive the gradient of `slope` from that of every decay value. Instead the sum is computed at a
    detached slope, and its first-order term in the slope is added: that term is 0, but has the correct gradient.

    Args:
        sources: One entry for each type of source venue. The distances are overwritten.
        slope: The exponent [B, 1, 1].
        scale_km: The distance scale.

    Returns:
        The sums [B, Q, C].
    """
    sums = []
    negative_derivatives = []
    for weights, pool, distance_km in sources:
        decay, log_base = compute_distance_decay(distance_km, slope.detach(), scale_km)
        sums.append(pool(weights, decay))
        if slope.requires_grad:
            negative_derivatives.append(pool(weights.detach(), log_base.mul_(decay)))
    total = reduce(torch.add, sums)
    return (
        total + (slope.detach() - slope) * reduce(Tensor.add_, negative_derivatives) if slope.requires_grad else total
    )
