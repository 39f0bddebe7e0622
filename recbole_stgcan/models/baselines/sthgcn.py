"""STHGCN (Yan et al., SIGIR 2023), with neighbours that are selected from the query's past only."""

import numpy as np
import torch
from recbole.data.interaction import Interaction
from torch import Tensor, nn
from torch.nn.functional import embedding, leaky_relu, pad

from recbole_stgcan.config.model_settings import STHGCNSettings
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.data.sequences import SequenceBatch
from recbole_stgcan.data.trajectories import build_hypergraph
from recbole_stgcan.data.units import DAY_S, HOUR_S
from recbole_stgcan.layers.aggregation import compute_neighbor_weights
from recbole_stgcan.layers.basics import Dropout, Table, VenueHead
from recbole_stgcan.models.sampled import ConfigurableLossModel

HEAD_COUNT = 4
FREQUENCY_COUNT = 8
MEAN_RRELU_SLOPE = (1 / 8 + 1 / 3) / 2


class STHGCN(ConfigurableLossModel):
    """Two-level hypergraph attention: from visits to trajectories, and from earlier trajectories to the current one.

    Attributes:
        log_frequency: Log frequencies of the encodings of the time gap and of the distance.
        intervals: Projection of those encodings.
        current: Pooling layer of the query's trajectory.
        earlier: Pooling layer of the neighbor trajectories.
        kinds: Edge type embeddings, for the user's own trajectories and for those of other users.
        post: Layer norm, activation and dropout of the output.
    """

    has_expensive_batches = True
    requires_user_embedding = True
    settings: STHGCNSettings

    def __init__(self, settings: STHGCNSettings, training_data: Dataset) -> None:
        super().__init__(settings, training_data)
        width = 5 * settings.embedding_size
        self.users = Table(self.scene.users, settings.embedding_size, std=0.1)
        self.venues = Table(self.scene.venues, settings.embedding_size, std=0.1)
        self.categories = Table(self.scene.categories, settings.embedding_size, std=0.1)
        self.weekdays = Table(7, settings.embedding_size, std=0.1)
        self.hours = Table(24, settings.embedding_size, std=0.1)
        # The frequencies are learned in log space, because an optimizer step is larger than the lowest of them.
        self.log_frequency = nn.Parameter(torch.linspace(0, -9, FREQUENCY_COUNT).repeat(2))
        self.phase = nn.Parameter(torch.zeros(2 * FREQUENCY_COUNT))
        self.intervals = _ZeroInitLinear(2 * FREQUENCY_COUNT, width)
        self.current = _TrajectoryPooling(width, settings.dropout_prob)
        self.earlier = _TrajectoryPooling(width, dropout_prob=0)
        self.kinds = nn.Parameter(torch.zeros(2, width))
        self.query = nn.Linear(width, HEAD_COUNT * width)
        self.value = _ZeroInitLinear(HEAD_COUNT * width, width)
        self.post = _build_output_block(width, settings.dropout_prob)
        self.head = VenueHead(width, self.scene.venues)

    def extra_inputs(self, sequences: SequenceBatch) -> dict[str, np.ndarray]:
        """Return the hypergraph around the queries of the batch."""
        return build_hypergraph(sequences, self.settings.own_trajectories, self.settings.other_trajectories)

    def encode(self, batch: Interaction) -> Tensor:
        """Return the vectors [B, Q, 5E] of the current trajectories after attention over their neighbours."""
        neighbors = batch["neighbour"]
        dropped_users = batch["user_id"] - self.user_dropout(batch["user_id"])
        current = self._pool_visits(self.current, "current", batch, dropped_users).unflatten(0, neighbors.shape[:2])
        earlier = pad(self._pool_visits(self.earlier, "earlier", batch, dropped_users), (0, 0, 1, 0))
        is_other_user = torch.arange(neighbors.shape[2], device=neighbors.device) >= self.settings.own_trajectories
        messages = (
            embedding(neighbors + 1, earlier)
            + self.kinds[is_other_user.long()]
            + self._encode_intervals(batch["neighbour_gaps"])
        )
        logits = self.query(current).unflatten(2, (HEAD_COUNT, -1)) @ messages.mT * current.shape[-1] ** -0.5
        attended = compute_neighbor_weights(logits, (neighbors >= 0)[:, :, None]) @ messages
        return self.post(current + self.value(attended.flatten(2)))

    def score(self, hidden: Tensor, candidates: Tensor) -> Tensor:
        """Return the output layer's logits [B, Q, C]."""
        return self.head(hidden, candidates)

    def _pool_visits(self, layer: nn.Module, prefix: str, batch: Interaction, dropped_users: Tensor) -> Tensor:
        """Return a vector for each trajectory whose batch keys start with `prefix`, with `dropped_users` as OOV."""
        user, venue, week_s, intervals, trajectory_index, lengths = (
            batch[f"{prefix}_{key}"][0] for key in ("user", "venue", "week_s", "gaps", "owner", "length")
        )
        if self.training:
            user = user * (user[:, None] != dropped_users).all(1)
        embeddings = [
            self.users(user),
            self.venues(venue),
            self.categories(venue),
            self.weekdays(week_s // DAY_S),
            self.hours(week_s % DAY_S // HOUR_S),
        ]
        return layer(torch.cat(embeddings, 1) + self._encode_intervals(intervals), trajectory_index, len(lengths))

    def _encode_intervals(self, hours_and_km: Tensor) -> Tensor:
        """Map (time gap, distance) pairs [..., 2] to vectors [..., 5E] through learned cosine features."""
        angles = (hours_and_km[..., None] * self.log_frequency.exp().view(2, -1)).flatten(-2) + self.phase
        return self.intervals(angles.cos())


class _TrajectoryPooling(nn.Module):
    """Multi-head attention pooling of the visits of each trajectory.

    Attributes:
        logits: For each head, the product of its learned query and its key projection, which is a single vector.
        mix: Feed-forward network over the concatenated heads.
        post: Layer norm, activation and dropout of the output.
    """

    def __init__(self, width: int, dropout_prob: float) -> None:
        super().__init__()
        self.logits = nn.Linear(width, HEAD_COUNT)
        self.value = nn.Linear(width, HEAD_COUNT * width // 5, bias=False)
        self.mix = nn.Sequential(
            nn.LayerNorm(self.value.out_features),
            nn.Linear(self.value.out_features, width),
            nn.ReLU(),
            _ZeroInitLinear(width, width),
        )
        self.post = _build_output_block(width, dropout_prob)

    def forward(self, visits: Tensor, trajectory_index: Tensor, trajectory_count: int) -> Tensor:
        """Pool `visits` [visit_count, width] by `trajectory_index` into [trajectory_count, width]."""

        def sum_by_trajectory(values: Tensor) -> Tensor:
            return values.new_zeros(trajectory_count, values.shape[1]).index_add_(0, trajectory_index, values)

        weights = leaky_relu(self.logits(visits), 0.2).clamp(-30, 30).exp()
        weights = weights / sum_by_trajectory(weights).index_select(0, trajectory_index)
        heads = sum_by_trajectory((self.value(visits).unflatten(1, (HEAD_COUNT, -1)) * weights[..., None]).flatten(1))
        return self.post(sum_by_trajectory(visits * weights.mean(1, keepdim=True)) + self.mix(heads))


class _ZeroInitLinear(nn.Linear):
    """Last layer of a residual branch: zero-initialised, and scaled by 1 / `in_features` so that it learns slowly.

    The original's batch norm would leak later steps. Without it, plain linear layers collapse all queries to one
    vector.
    """

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, bias=False)
        nn.init.zeros_(self.weight)

    def forward(self, values: Tensor) -> Tensor:
        """Apply the scaled linear map."""
        return nn.functional.linear(values, self.weight / self.in_features)


def _build_output_block(width: int, dropout_prob: float) -> nn.Module:
    """Build the layer norm, activation and dropout that follow each attention level."""
    return nn.Sequential(nn.LayerNorm(width), nn.LeakyReLU(MEAN_RRELU_SLOPE), Dropout(dropout_prob))
