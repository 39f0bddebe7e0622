"""ROTAN (Feng et al., KDD 2024), without its pre-training."""

import torch
from recbole.data.interaction import Interaction
from torch import Tensor, nn

from recbole_stgcan.config.model_settings import ROTANSettings
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.data.units import DAY_S, HOUR_S
from recbole_stgcan.layers.basics import Dropout, Table, VenueHead, at_steps, build_sinusoidal_encodings
from recbole_stgcan.layers.transformer import PostNormLayer
from recbole_stgcan.models.baselines.tiles import TOKEN_DIGITS, TileModel

HEAD_COUNT = 2
PRIMARY_WEIGHT = 0.7  # Of the time of day against the weekday, and of the user branch against the geographic branch.
QUARTER_HOURS_PER_DAY = 96


class ROTAN(TileModel):
    """Two Transformers whose inputs are rotated by the time of each visit, and their outputs by the query time.

    Attributes:
        tokens: Embedding of the quadkey n-grams.
        geography: Transformer layer over the n-grams of one tile.
        by_user: Branch over (user, venue) vectors.
        by_geography: Branch over (venue, tile) vectors.
        head: The output layers of both branches, concatenated along their input axis.
    """

    zoom = 25
    uses_target_time = True
    requires_user_embedding = True
    settings: ROTANSettings

    def __init__(self, settings: ROTANSettings, training_data: Dataset) -> None:
        super().__init__(settings, training_data)
        size = settings.embedding_size
        self.users = Table(self.scene.users, size, std=0.1)
        self.venues = Table(self.scene.venues, size, std=0.1)
        self.tokens = Table(4**TOKEN_DIGITS, settings.geography_size, std=0.1)
        self.geography = PostNormLayer(settings.geography_size, settings.geography_size, 1, 0, is_causal=False)
        self.geography_out = nn.Sequential(nn.Linear(settings.geography_size, size), nn.LayerNorm(size))
        self.by_user = _RotaryBranch(settings)
        self.by_geography = _RotaryBranch(settings)
        self.head = VenueHead(6 * size, self.scene.venues)

    def encode_tiles(self, tokens: Tensor) -> Tensor:
        """Return the projected mean of the Transformer's outputs over the tokens of each tile."""
        return self.geography_out(self.geography(self.tokens(tokens) * self.tokens.embedding_dim**0.5).mean(1))

    def encode(self, batch: Interaction) -> Tensor:
        """Return the weighted outputs of both branches, concatenated [B, Q, 6E]."""
        venue_vectors = self.venues(batch["item_id_list"])
        tile_vectors = self.embed_tiles(batch["item_id_list"])
        user_vectors = self.users(self.user_dropout(batch["user_id"]))[:, None].expand_as(venue_vectors)
        return torch.cat(
            [
                PRIMARY_WEIGHT * self.by_user(user_vectors, venue_vectors, batch),
                (1 - PRIMARY_WEIGHT) * self.by_geography(venue_vectors, tile_vectors, batch),
            ],
            -1,
        )

    def score(self, hidden: Tensor, candidates: Tensor) -> Tensor:
        """Return the output layer's logits [B, Q, C]."""
        return self.head(hidden, candidates)


class TimeRotation(nn.Module):
    """Rotates complex vectors by the quarter of an hour and by the weekday.

    Args:
        size: Number of complex components, E.

    Attributes:
        frequency: Time2Vec frequencies [2E]: the first half for the time of day, the second for the weekday.
        phase: Time2Vec phases, in the same layout.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.frequency = nn.Parameter(torch.randn(2 * size))
        self.phase = nn.Parameter(torch.randn(2 * size))
        self.scale = torch.pi * size / 26

    def forward(self, vectors: Tensor, week_s: Tensor) -> Tensor:
        """Rotate each vector by its time.

        Args:
            vectors: [..., 2E], the real parts followed by the imaginary parts.
            week_s: [...], the local second of the week.

        Returns:
            The rotated vectors, in the layout of `vectors`.
        """
        real, imaginary = vectors.chunk(2, -1)
        cosine, sine = (
            PRIMARY_WEIGHT * self._compute_rotations(0, QUARTER_HOURS_PER_DAY)[week_s % DAY_S // (HOUR_S // 4)]
            + (1 - PRIMARY_WEIGHT) * self._compute_rotations(1, 7)[week_s // DAY_S]
        ).chunk(2, -1)
        return torch.cat([real * cosine - imaginary * sine, real * sine + imaginary * cosine], -1)

    def _compute_rotations(self, half_index: int, slot_count: int) -> Tensor:
        """Return the cosines and sines [slot_count, 2E] of each slot's angles, from one half of the parameters."""
        slot_time = torch.arange(slot_count, device=self.phase.device)[:, None] / slot_count
        linear = slot_time * self.frequency.chunk(2)[half_index] + self.phase.chunk(2)[half_index]
        angles = self.scale * torch.cat([linear[:, :-1].sin(), linear[:, -1:]], 1)
        return torch.cat([angles.cos(), angles.sin()], 1)


class _RotaryBranch(nn.Module):
    """Causal Transformer. `to_visit` rotates its inputs by the visit time, `to_query` its outputs by the query time."""

    def __init__(self, settings: ROTANSettings) -> None:
        super().__init__()
        self.to_visit = TimeRotation(settings.embedding_size)
        self.to_query = TimeRotation(settings.embedding_size)
        self.dropout = Dropout(settings.dropout_prob)
        self.sequence = nn.Sequential(
            *(
                PostNormLayer(
                    2 * settings.embedding_size, settings.inner_size, HEAD_COUNT, settings.dropout_prob, is_causal=True
                )
                for _ in range(settings.n_layers)
            )
        )

    def forward(self, real: Tensor, imaginary: Tensor, batch: Interaction) -> Tensor:
        """Encode two inputs [B, M, E] as one complex vector, and append `imaginary` to the output [B, Q, 3E]."""
        inputs = self.to_visit(torch.cat([real, imaginary], -1), batch["past_week_s"])
        _, step_count, width = inputs.shape
        states = self.sequence(
            self.dropout(inputs * width**0.5 + build_sinusoidal_encodings(step_count, width, inputs))
        )
        rotated = self.to_query(at_steps(states, batch["asked"]), at_steps(batch["query_week_s"], batch["asked"]))
        return torch.cat([rotated, at_steps(imaginary, batch["asked"])], -1)
