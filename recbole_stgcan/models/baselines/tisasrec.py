"""TiSASRec (Li, Wang and McAuley, WSDM 2020)."""

import torch
from recbole.data.interaction import Interaction
from torch import Tensor, nn

from recbole_stgcan.config.model_settings import TiSASRecSettings
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.data.units import HOUR_S
from recbole_stgcan.layers.basics import Dropout, Table, at_steps, build_causal_mask, compute_inner_products
from recbole_stgcan.layers.geometry import compute_time_gaps
from recbole_stgcan.layers.interval_attention import compute_attention_weights
from recbole_stgcan.layers.transformer import build_feed_forward
from recbole_stgcan.models.sampled import ConfigurableLossModel


class TiSASRec(ConfigurableLossModel):
    """Self-attention whose keys and values also embed the relative position and the time interval of two visits.

    Attributes:
        positions: Key and value embeddings [2, max_seq_length, E] of the position, counted back from the query step.
        intervals: Key and value embeddings [2, max_interval + 1, E] of the time interval.
    """

    settings: TiSASRecSettings

    def __init__(self, settings: TiSASRecSettings, training_data: Dataset) -> None:
        super().__init__(settings, training_data)
        size = settings.embedding_size
        self.venues = Table(self.scene.venues, size, std=0.02)
        self.positions = nn.Parameter(0.02 * torch.randn(2, self.max_seq_length, size))
        self.intervals = nn.Parameter(0.02 * torch.randn(2, settings.max_interval + 1, size))
        self.dropout = Dropout(settings.dropout_prob)
        self.blocks = nn.ModuleList(_AttentionBlock(size, settings.dropout_prob) for _ in range(settings.n_layers))
        self.norm = nn.LayerNorm(size)

    def compute_sigmoid_loss(self, hidden: Tensor, batch: Interaction, negative_weight: float = 1.0) -> Tensor:
        """Return a binary loss whose expectation equals the paper's loss with one negative."""
        return super().compute_sigmoid_loss(hidden, batch, negative_weight / self.settings.negatives)

    def encode(self, batch: Interaction) -> Tensor:
        """Return the hidden states [B, Q, E] of the query steps."""
        history = batch["item_id_list"]
        step = torch.arange(history.shape[1], device=history.device)
        relative_positions = (step[:, None] - step).clamp(min=0).expand(len(history), -1, -1)
        relations = [
            (self.dropout(self.positions[:, : len(step)]), relative_positions),
            (self.dropout(self.intervals), self.compute_interval_indices(batch["past_s"])),
        ]
        states = self.dropout(self.venues(history) * self.venues.embedding_dim**0.5)
        causal_mask = build_causal_mask(step[None], len(step))
        for block in self.blocks:
            states = block(states, relations, causal_mask)
        return self.norm(at_steps(states, batch["asked"]))

    def compute_interval_indices(self, visit_s: Tensor) -> Tensor:
        """Quantise the time between each pair of visits.

        The unit is the user's smallest positive gap up to the later visit, and at least `min_time_unit_hours`.

        Args:
            visit_s: Visit times [B, M] in seconds.

        Returns:
            Indices [B, M, M] into `intervals`, from 0 to `max_interval`.
        """
        gap_s = visit_s.diff(prepend=visit_s[:, :1]).float()
        min_gap_s = torch.where(gap_s > 0, gap_s, torch.inf).cummin(1).values
        unit_s = min_gap_s.clamp(min=self.settings.min_time_unit_hours * HOUR_S)
        return (
            (compute_time_gaps(visit_s, visit_s, 1) / unit_s[..., None])
            .round_()
            .clamp_(max=self.settings.max_interval)
            .long()
        )

    def score(self, hidden: Tensor, candidates: Tensor) -> Tensor:
        """Return the inner products [B, Q, C] of the hidden states with the candidate embeddings."""
        return compute_inner_products(hidden, self.venues(candidates))


class _AttentionBlock(nn.Module):
    """Single-head self-attention with relative key and value embeddings, followed by a feed-forward network."""

    def __init__(self, size: int, dropout_prob: float) -> None:
        super().__init__()
        self.query = nn.Linear(size, size)
        self.key = nn.Linear(size, size)
        self.value = nn.Linear(size, size)
        self.first_norm = nn.LayerNorm(size)
        self.second_norm = nn.LayerNorm(size)
        self.dropout = Dropout(dropout_prob)
        self.feed_forward = build_feed_forward(size, size, dropout_prob)

    def forward(self, states: Tensor, relations: list[tuple[Tensor, Tensor]], causal_mask: Tensor) -> Tensor:
        """Update `states` [B, M, E] without materialising a [B, M, M, E] tensor.

        Each relation is an embedding table [2, row_count, E] and the row index [B, M, M] of each pair of steps.
        """
        normalized = self.first_norm(states)
        query = self.query(normalized)
        bias = sum((query @ table[0].T).gather(2, rows) for table, rows in relations) * query.shape[-1] ** -0.5
        weights = self.dropout(compute_attention_weights(query, self.key(states), causal_mask + bias))
        attended = normalized + weights @ self.value(states)
        for table, rows in relations:
            row_weights = weights.new_zeros(*rows.shape[:2], table.shape[1]).scatter_add_(2, rows, weights)
            attended = attended + row_weights @ table[1]
        normalized = self.second_norm(attended)
        return normalized + self.feed_forward(normalized)
