"""Loss functions and negative sampling.

In every function, `target` holds venue indices, and 0 marks a step that has no target. `venue_count` includes the
padding venue 0, which is never sampled.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import softplus

from recbole_stgcan.layers.basics import mask_logits


def average_over_targets(losses: Tensor, target: Tensor) -> Tensor:
    """Return the mean of `losses` over the steps that have a target. Both arguments have the same shape."""
    return (losses * (target > 0)).sum() / (target > 0).sum()


def compute_cross_entropy(logits: Tensor, target_index: Tensor, target: Tensor) -> Tensor:
    """Return the mean cross-entropy of `logits` [B, Q, C]. `target_index` [B, Q] locates each target on axis C."""
    return average_over_targets(-logits.log_softmax(-1).gather(-1, target_index[..., None])[..., 0], target)


def compute_binary_loss(
    target_scores: Tensor, negative_scores: Tensor, negative_weights: Tensor | float, target: Tensor
) -> Tensor:
    """Compute the binary cross-entropy −log σ(target score) − Σ weight · log(1 − σ(negative score)).

    Args:
        target_scores: The logits of the targets [B, Q].
        negative_scores: The logits of the negatives [B, Q, C].
        negative_weights: Weights that broadcast to `negative_scores`.
        target: The target venues [B, Q].

    Returns:
        The mean loss.
    """
    return average_over_targets(
        softplus(-target_scores) + (negative_weights * softplus(negative_scores)).sum(-1), target
    )


def compute_candidate_loss(loss_type: str, logits: Tensor, target_index: Tensor, target: Tensor) -> Tensor:
    """Compute a loss in which every candidate except the target is a negative.

    Args:
        loss_type: "CE" for the softmax cross-entropy, or "BCE" for the binary cross-entropy.
        logits: The logits of the candidates [..., C].
        target_index: The index of each target on axis C [...].
        target: The target venues [...].

    Returns:
        The mean loss.
    """
    if loss_type == "CE":
        return compute_cross_entropy(logits, target_index, target)
    is_negative = torch.arange(logits.shape[-1], device=logits.device) != target_index[..., None]
    return compute_binary_loss(logits.gather(-1, target_index[..., None])[..., 0], logits, is_negative, target)


def compute_single_target_loss(
    target_scores: Tensor,
    score_negatives: Callable[[Tensor], Tensor],
    target: Tensor,
    venue_count: int,
    negative_count: int,
) -> Tensor:
    """Compute the sampled softmax loss of sequences that have one target each and share their negatives.

    Args:
        target_scores: The logits of the targets [B].
        score_negatives: Maps venues [N] to logits [B, N].
        target: The target venues [B].
        venue_count: The number of venues.
        negative_count: The maximum N.

    Returns:
        The mean loss.
    """
    negatives, corrections = sample_uniform_negatives(target[:, None], venue_count, negative_count)
    logits = torch.cat([target_scores[:, None], score_negatives(negatives) + corrections], 1)
    return compute_cross_entropy(logits, torch.zeros_like(target), target)


def sample_negatives(target: Tensor, venue_count: int, negative_count: int) -> Tensor:
    """Sample venues [..., negative_count] uniformly, with replacement, from all venues except `target` [...].

    The user's visited venues are not excluded.
    """
    offset = torch.randint(1, max(venue_count - 1, 2), (*target.shape, negative_count), device=target.device)
    return (target[..., None] - 1 + offset) % (venue_count - 1) + 1


def sample_uniform_negatives(excluded: Tensor, venue_count: int, negative_count: int) -> tuple[Tensor, Tensor]:
    """Sample one set of negatives for a whole batch, uniformly and without replacement.

    Args:
        excluded: The venues [..., D] that each softmax already contains.
        venue_count: The number of venues.
        negative_count: The sample size N. If there are fewer venues, all are returned.

    Returns:
        The negatives [N], and the corrections [..., N] to add to their logits. A correction masks a negative that is
        in `excluded`, and weights any other by venues / N, so the estimate of the softmax denominator is unbiased.
    """
    device = excluded.device
    negatives = torch.randperm(venue_count - 1, device=device)[:negative_count] + 1
    # Venues outside the sample map to an extra last column, which is dropped.
    column_by_venue = excluded.new_full((venue_count,), len(negatives))
    column_by_venue.index_copy_(0, negatives, torch.arange(len(negatives), device=device))
    is_negative = torch.ones((*excluded.shape[:-1], len(negatives) + 1), dtype=torch.bool, device=device)
    is_negative.scatter_(-1, column_by_venue[excluded], False)
    return negatives, mask_logits(is_negative[..., :-1]) + math.log((venue_count - 1) / len(negatives))
