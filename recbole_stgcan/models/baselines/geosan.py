"""GeoSAN (Lian et al., KDD 2020)."""

from functools import cached_property

import numpy as np
import torch
from recbole.data.interaction import Interaction
from torch import Tensor, nn

from recbole_stgcan.config.model_settings import GeoSANSettings
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.layers.basics import (
    Dropout,
    Table,
    at_steps,
    build_causal_mask,
    build_sinusoidal_encodings,
    compute_inner_products,
    mask_logits,
)
from recbole_stgcan.layers.interval_attention import compute_attention_weights
from recbole_stgcan.layers.losses import compute_binary_loss, sample_negatives
from recbole_stgcan.layers.transformer import PostNormLayer
from recbole_stgcan.models.baselines.tiles import TOKEN_DIGITS, TileModel

# Neighbours stored per venue. They are evenly spaced by rank among `nearest_venues`, which bounds the table's size.
MAX_STORED_NEIGHBORS = 256


class GeoSAN(TileModel):
    """Self-attention over venue embeddings that include a map-tile encoding, trained with nearby negatives.

    Attributes:
        tokens: Embedding of the quadkey n-grams.
        geography: Transformer encoder over the n-grams of one tile.
        sequence: Causal Transformer encoder over the visits.
        decoder_norm: Layer norm of the target-aware attention decoder, or None if `use_decoder` is false.
    """

    zoom = 17
    settings: GeoSANSettings

    def __init__(self, settings: GeoSANSettings, training_data: Dataset) -> None:
        super().__init__(settings, training_data)
        tile_size = settings.geography_size
        width = settings.embedding_size + tile_size
        self.venues = Table(self.scene.venues, settings.embedding_size, std=0.02)
        self.tokens = Table(4**TOKEN_DIGITS, tile_size, std=0.1)
        self.token_positions = nn.Parameter(0.1 * torch.randn(self.zoom - TOKEN_DIGITS + 1, tile_size))
        self.geography = nn.Sequential(
            *(PostNormLayer(tile_size, tile_size, 1, 0, is_causal=False) for _ in range(settings.n_layers))
        )
        self.dropout = Dropout(settings.dropout_prob)
        self.sequence = nn.Sequential(
            *(PostNormLayer(width, width, 1, settings.dropout_prob, is_causal=True) for _ in range(settings.n_layers))
        )
        self.decoder_norm = nn.LayerNorm(width) if settings.use_decoder else None

    @property
    def softmax_negative_count(self) -> int:
        """Negative count of the sampled softmax. The `negatives` setting applies to GeoSAN's own loss."""
        return self.settings.softmax_draws

    def encode(self, batch: Interaction) -> tuple[Tensor, Tensor]:
        """Return the encoder states [B, M, E] and the query steps [B, Q]."""
        return self._encode_sequence(self._embed_venues(batch["item_id_list"])), batch["asked"]

    def score(self, state: tuple[Tensor, Tensor], candidates: Tensor) -> Tensor:
        """Return the inner products [B, Q, C] of the query states with the candidate embeddings."""
        states, query_steps = state
        vectors = self._embed_venues(candidates)
        if self.decoder_norm is None:
            return compute_inner_products(at_steps(states, query_steps), vectors)
        return self._score_vectors(states, query_steps, vectors[:, None].expand(*query_steps.shape, -1, -1))

    def count_floats_per_score(self, batch: Interaction) -> int:
        """Return the temporary memory of `score` for one query and one candidate, in floats."""
        return 1 if self.decoder_norm is None else self.max_seq_length

    def calculate_loss(self, batch: Interaction) -> Tensor:
        """Return the sampled softmax loss, or with `loss_type=BCE` the paper's importance-weighted binary loss."""
        if self.settings.loss_type == "CE":
            return super().calculate_loss(batch)
        target = batch["target_venue"]
        negatives = self._sample_negatives(target)
        candidates = torch.cat([target[..., None], negatives], -1)
        step_count = batch["item_id_list"].shape[1]
        # One call for the history and the candidates encodes each distinct tile once.
        vectors = self._embed_venues(torch.cat([batch["item_id_list"], candidates.flatten(1)], 1))
        scores = self._score_vectors(
            self._encode_sequence(vectors[:, :step_count]),
            batch["asked"],
            vectors[:, step_count:].unflatten(1, candidates.shape[1:]),
        )
        is_negative = negatives != target[..., None]
        weights = (scores[..., 1:] / self.settings.temperature + mask_logits(is_negative)).softmax(-1) * is_negative
        return compute_binary_loss(scores[..., 0], scores[..., 1:], weights, target)

    def encode_tiles(self, tokens: Tensor) -> Tensor:
        """Return the mean of the Transformer's outputs over the tokens of each tile."""
        return self.geography(self.tokens(tokens) * self.tokens.embedding_dim**0.5 + self.token_positions).mean(1)

    def _sample_negatives(self, target: Tensor) -> Tensor:
        """Sample [B, Q, negatives] venues near the target; `uniform_share` are uniform, to train distant ones too."""
        uniform = sample_negatives(target, self.n_items, self.settings.negatives)
        nearby = self._neighbor_table[target[..., None], torch.randint_like(uniform, self._neighbor_table.shape[1])]
        is_uniform = torch.rand(uniform.shape, device=target.device) < self.settings.uniform_share
        return torch.where(is_uniform, uniform, nearby)

    @cached_property
    def _neighbor_table(self) -> Tensor:
        """Nearby venues of each venue. It is never invalidated: only training reads it, always on the same venues."""
        max_rank = min(self.settings.nearest_venues + 1, self.n_items - 1)
        ranks = np.unique(np.linspace(2, max_rank, MAX_STORED_NEIGHBORS).astype(int))
        return torch.from_numpy(self.scene.snapshot.venue_table.find_neighbors(ranks, torch.get_num_threads())).to(
            self.device
        )

    def _embed_venues(self, venues: Tensor) -> Tensor:
        """Concatenate the id embedding and the tile encoding of each venue."""
        return torch.cat([self.venues(venues) * self.venues.embedding_dim**0.5, self.embed_tiles(venues)], -1)

    def _encode_sequence(self, vectors: Tensor) -> Tensor:
        """Apply the causal Transformer to the visit vectors [B, M, E]."""
        _, step_count, width = vectors.shape
        return self.sequence(
            self.dropout(vectors * width**0.5 + build_sinusoidal_encodings(step_count, width, vectors))
        )

    def _score_vectors(self, states: Tensor, query_steps: Tensor, vectors: Tensor) -> Tensor:
        """Score candidate vectors [B, Q, C, E]. With the decoder, each one first attends over the history."""
        hidden = at_steps(states, query_steps)[:, :, None]
        if self.decoder_norm is not None:
            causal_mask = build_causal_mask(query_steps.repeat_interleave(vectors.shape[2], 1), states.shape[1])
            attended = compute_attention_weights(vectors.flatten(1, 2), states, causal_mask) @ states
            hidden = self.decoder_norm(hidden + attended.view(vectors.shape))
        return (hidden * vectors).sum(-1)
