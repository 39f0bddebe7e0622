"""Embeddings, output layers, masks and dropout that most models use."""

import math
from typing import Any, Self

import torch
from torch import Tensor, nn

from recbole_stgcan.layers.snapshot_binding import EmbeddingRowMap

LOG2_E = math.log2(math.e)  # On a CPU, exp2 is up to four times as fast as exp.
MASKED_LOGIT = -1e4  # The softmax weight of this logit underflows to 0, but a fully masked row stays finite.


def apply_log1p(values: Tensor) -> Tensor:
    """Replace the constant `values` >= 0 with log(1 + values). On a CPU, `log1p_` is up to ten times as slow."""
    return values.add_(1).log2_().mul_(1 / LOG2_E)


def mask_logits(is_allowed: Tensor) -> Tensor:
    """Return an additive mask: 0 where `is_allowed` is True, and `MASKED_LOGIT` elsewhere.

    On a CPU, adding this mask is several times as fast as `masked_fill`.
    """
    return (~is_allowed).to(torch.get_default_dtype()).mul_(MASKED_LOGIT)


def build_causal_mask(query_steps: Tensor, step_count: int) -> Tensor:
    """Return the additive mask [B, Q, M] that hides all later steps from each of `query_steps` [B, Q].

    Sequences are padded on the right, so it hides the padding too. `step_count` is M.
    """
    steps = torch.arange(step_count, device=query_steps.device, dtype=torch.get_default_dtype())
    return (steps - query_steps[..., None].to(steps.dtype)).clamp_(0, 1).mul_(MASKED_LOGIT)


def at_steps(values: Tensor, asked: Tensor) -> Tensor:
    """Gather per-step values at the query steps.

    Args:
        values: One value for each step [B, M, ...].
        asked: The query steps [B, Q], as in `batch["asked"]`.

    Returns:
        The values [B, Q, ...]. If Q equals M, every step is a query and `values` itself is returned.
    """
    if asked.shape[1] == values.shape[1]:
        return values
    return values[torch.arange(len(values), device=values.device)[:, None], asked]


def compute_inner_products(queries: Tensor, vectors: Tensor) -> Tensor:
    """Return the inner products [B, Q, C] of `queries` [B, Q, E] with `vectors` [B, C, E] or [1, C, E]."""
    if len(vectors) == 1:
        return queries @ vectors[0].T  # One large product is faster than a batch of small ones.
    return _SingleQueryProduct.apply(queries, vectors) if queries.shape[1] == 1 else queries @ vectors.mT


class _SingleQueryProduct(torch.autograd.Function):
    """`queries @ vectors.mT` for Q = 1, with a contiguous gradient for `vectors`.

    Autograd's gradient is transposed, which makes the next backward operation 30 times as slow.
    """

    @staticmethod
    def forward(ctx: Any, queries: Tensor, vectors: Tensor) -> Tensor:
        ctx.save_for_backward(queries, vectors)
        return queries @ vectors.mT

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        queries, vectors = ctx.saved_tensors
        gradient = gradient.contiguous()
        return gradient @ vectors, gradient.mT * queries


class Table(nn.Embedding):
    """An embedding whose backward pass accumulates directly into the used rows of `weight.grad`.

    Torch's dense gradient allocates the whole table for each lookup, and its sparse gradient is three times as slow.

    Args:
        rows: The row count, or a row map: `scene.users`, `scene.venues` or `scene.categories`. With a row map, the
            inputs are indices of the bound snapshot, and ids that training never saw share the out-of-vocabulary row.
        size: The embedding size E.
        std: The standard deviation of the normally distributed initial weights.
    """

    def __init__(self, rows: EmbeddingRowMap | int, size: int, std: float) -> None:
        row_count = rows if isinstance(rows, int) else len(rows)
        super().__init__(row_count, size, _weight=std * torch.randn(row_count, size))
        self.row_map = None if isinstance(rows, int) else rows

    @classmethod
    def wrap_weight(cls, weight: Tensor) -> Self:
        """Return a table that uses the existing parameter `weight` [rows, E] without copying it."""
        table = cls(0, weight.shape[1], std=0)
        table.weight = weight
        table.num_embeddings = len(weight)
        return table

    def map_indices(self, indices: Tensor) -> Tensor:
        """Return the rows of `weight` that hold the embeddings of `indices`."""
        return indices if self.row_map is None else self.row_map(indices)

    def forward(self, indices: Tensor) -> Tensor:
        """Return the embeddings [..., E] of `indices` [...]."""
        rows = self.map_indices(indices)
        return _RowLookup.apply(self.weight, rows) if torch.is_grad_enabled() else torch.embedding(self.weight, rows)


class _RowLookup(torch.autograd.Function):
    """An embedding lookup that writes its gradient to `weight.grad` instead of returning it."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, rows: Tensor) -> Tensor:
        ctx.weight = weight
        ctx.rows = rows
        return torch.embedding(weight, rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        if ctx.weight.grad is None:
            ctx.weight.grad = torch.zeros_like(ctx.weight)
        ctx.weight.grad.index_add_(0, ctx.rows.flatten(), gradient.reshape(-1, ctx.weight.shape[1]).contiguous())
        return None, None


def build_sinusoidal_encodings(step_count: int, size: int, reference: Tensor) -> Tensor:
    """Return the Transformer's fixed position encodings [step_count, size], with `reference`'s device and dtype."""
    dimension = torch.arange(size, device=reference.device)
    angle = torch.arange(step_count, device=reference.device)[:, None] * 1e4 ** (-(dimension - dimension % 2) / size)
    return torch.where(dimension % 2 == 0, angle.sin(), angle.cos()).to(reference.dtype)


class Dropout(nn.Module):
    """An equivalent of `nn.Dropout`, whose Bernoulli sampling takes three times as long on a CPU."""

    def __init__(self, probability: float) -> None:
        super().__init__()
        self.probability = probability

    def forward(self, values: Tensor) -> Tensor:
        """In training, zero each element with `probability` and rescale the others."""
        if not self.training or not self.probability:
            return values
        return values * torch.rand_like(values).ge_(self.probability).div_(1 - self.probability)


class UserDropout(Dropout):
    """Dropout of user indices, which trains the out-of-vocabulary row that serves unknown users."""

    def forward(self, user: Tensor) -> Tensor:
        """In training, replace each index in `user` [B] by 0 with `probability`."""
        return user * (torch.rand(user.shape, device=user.device) >= self.probability) if self.training else user


class VenueHead(nn.Module):
    """A linear output layer with one unit for each venue, evaluated only for the candidates.

    Args:
        size: The input size E.
        venues: The row map `scene.venues`.
    """

    def __init__(self, size: int, venues: EmbeddingRowMap) -> None:
        super().__init__()
        self.venues = venues
        self.weight = Table(len(venues), size, std=0.02)
        self.bias = Table(len(venues), 1, std=0)

    def forward(self, hidden: Tensor, candidates: Tensor) -> Tensor:
        """Return the scores [B, Q, C] of the venues `candidates` [B, C] or [1, C] for `hidden` [B, Q, E]."""
        return self.score_rows(hidden, self.venues(candidates))

    def score_rows(self, hidden: Tensor, rows: Tensor) -> Tensor:
        """Return the same scores as `forward`, for weight rows instead of the snapshot's venue indices."""
        return compute_inner_products(hidden, self.weight(rows)) + self.bias(rows).mT
