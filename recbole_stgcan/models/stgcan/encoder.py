"""The history encoder of STGCAN and STGCANPlus: embeddings, user neighbors and interval-aware attention."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from recbole.data.interaction import Interaction
from torch import Tensor, nn

from recbole_stgcan.config.model_settings import EncoderSettings
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.data.neighborhoods import expand_receptive_field
from recbole_stgcan.data.sequences import SequenceBatch
from recbole_stgcan.data.units import DAY_S, HOUR_S, WEEK_HOURS
from recbole_stgcan.layers.aggregation import NeighborAggregation, compute_neighbor_weights
from recbole_stgcan.layers.basics import Dropout, Table, UserDropout, apply_log1p, at_steps, build_causal_mask
from recbole_stgcan.layers.geometry import compute_time_gaps
from recbole_stgcan.layers.interval_attention import BiasedSelfAttention, IntervalSlope, compute_attention_weights
from recbole_stgcan.layers.snapshot_binding import SnapshotBinding
from recbole_stgcan.layers.visited_venues import build_visited_venue_inputs, sum_by_venue

INITIAL_STD = 0.05


@dataclass
class EncodedHistory:
    """The output of `HistoryEncoder`.

    Attributes:
        step_vectors: x without the optional terms [B, M, E].
        hidden: h [B, Q, E].
        causal_mask: The additive mask of later steps [B, Q, M].
        distance_slope: a_u [B, 1, 1].
        time_slope: b_u [B, 1, 1].
        step_distance_km: The distance from each query step to each step [B, Q, M], or None if `use_st` is off.
    """

    step_vectors: Tensor
    hidden: Tensor
    causal_mask: Tensor
    distance_slope: Tensor
    time_slope: Tensor
    step_distance_km: Tensor | None


class HistoryEncoder(nn.Module):
    """STGCAN's user side, which encodes a history into the state h of each query step.

    Args:
        settings: The model's settings.
        scene: The model's snapshot binding.
        training: The training data, from which each user's interval ranges are computed.

    Attributes:
        depth: The number of graph hops H, or 0 if `use_tkg` is off.
        hours: The embedding of a visit's hour of the week.
        query_hours: The embedding of a query's hour of the week.
        distance_acceptance: The per-user slope a_u on log distance, under the paper's name.
        time_acceptance: The per-user slope b_u on log time gap, under the paper's name.
    """

    def __init__(self, settings: EncoderSettings, scene: SnapshotBinding, training: Dataset) -> None:
        super().__init__()
        size = settings.embedding_size
        self.settings = settings
        self.scene = scene
        self.depth = settings.depth if settings.use_tkg else 0
        self.user_dropout = UserDropout(settings.user_dropout)
        self.users = Table(scene.users, size, INITIAL_STD)
        self.venues = Table(scene.venues, size, INITIAL_STD)
        self.hours = Table(WEEK_HOURS, size, INITIAL_STD)
        self.query_hours = Table(WEEK_HOURS, size, INITIAL_STD)
        self.user_aggregation = NeighborAggregation(size, self.depth, settings.aggregator)
        distance_range, time_range = _compute_interval_ranges(training)
        self.distance_acceptance = IntervalSlope(scene.users, distance_range, size, initial_slope=1.0)
        self.time_acceptance = IntervalSlope(scene.users, time_range, size, initial_slope=0.3)
        self.dropout = Dropout(settings.dropout_prob)
        self.attention = BiasedSelfAttention(size, settings.dropout_prob)

    def build_inputs(self, sequences: SequenceBatch) -> dict[str, np.ndarray]:
        """Build the batch entries that `forward` and `VisitAttention` require.

        Returns:
            The entries of `build_visited_venue_inputs`, and for each hop the user neighbors `visitor_{hop}` and the
            ages of their visits `visitor_age_s_{hop}`, both [B, M, K, ..., K].
        """
        inputs = build_visited_venue_inputs(sequences)
        if self.depth:
            graph = sequences.graph
            find_visitors = partial(graph.find_latest_visitors, count=self.settings.neighbours)
            checkins = sequences.checkins
            roots = (sequences.user[:, None], checkins.venue[sequences.rows], checkins.time_s[sequences.rows])
            for hop, (user, _, age_s) in enumerate(expand_receptive_field(graph, find_visitors, roots, self.depth)):
                inputs |= {f"visitor_{hop}": user, f"visitor_age_s_{hop}": age_s}
        return inputs

    def forward(self, batch: Interaction, context: Tensor | float) -> EncodedHistory:
        """Encode `batch`. `context` [B, M, E] is added to the input of the self-attention."""
        user = self.user_dropout(batch["user_id"])
        venue = batch["item_id_list"]
        query_steps = batch["asked"]
        step_vectors = self.dropout(
            self._aggregate_users(user, batch) + self.venues(venue) + self.hours(batch["past_week_s"] // HOUR_S)
        )
        distance_slope = self.distance_acceptance(user)[:, None, None]
        time_slope = self.time_acceptance(user)[:, None, None]
        bias = causal_mask = build_causal_mask(query_steps, venue.shape[1])
        distance_km = self.scene.distances(at_steps(venue, query_steps), venue) if self.settings.use_st else None
        if distance_km is not None:
            gap_h = compute_time_gaps(at_steps(batch["past_s"], query_steps), batch["past_s"], HOUR_S)
            bias = bias.addcmul(apply_log1p(distance_km.clone()), -distance_slope)
            bias = bias.addcmul(apply_log1p(gap_h), -time_slope)
        hidden = self.attention(
            step_vectors + self.query_hours(batch["query_week_s"] // HOUR_S) + context, query_steps, bias
        )
        return EncodedHistory(step_vectors, hidden, causal_mask, distance_slope, time_slope, distance_km)

    def _aggregate_users(self, user: Tensor, batch: Interaction) -> Tensor:
        """Return r^H [B, M, E]: the user's embedding, aggregated with the earlier visitors of each step's venue."""
        root = self.users(user)[:, None].expand(-1, batch["item_id_list"].shape[1], -1)
        visitors = [batch[f"visitor_{hop}"] for hop in range(self.depth)]
        weights = [
            compute_neighbor_weights(
                (-self.settings.neighbour_decay_per_day * (batch[f"visitor_age_s_{hop}"] / DAY_S)).exp(), visitor > 0
            )
            for hop, visitor in enumerate(visitors)
        ]
        return self.user_aggregation([root, *map(self.users, visitors)], weights)


class VisitAttention(nn.Module):
    """The location side's attention α of a query over past visits, with a penalty on their age."""

    def __init__(self, query_size: int, size: int) -> None:
        super().__init__()
        self.query = nn.Linear(query_size, size, bias=False)
        self.key = nn.Linear(size, size, bias=False)

    def forward(
        self, queries: Tensor, keys: Tensor, bias: Tensor, time_slope: Tensor, batch: Interaction
    ) -> tuple[Tensor, Tensor]:
        """Compute α.

        Args:
            queries: The query vectors [B, Q, query_size].
            keys: The vectors of the visits [B, M, size].
            bias: Additive logits [B, Q, M], which must include the causal mask.
            time_slope: b_u [B, 1, 1].
            batch: The batch.

        Returns:
            The weight of each step [B, Q, M], and the sum of the weights at each visited venue [B, Q, D].
        """
        log_age = apply_log1p(compute_time_gaps(at_steps(batch["query_s"], batch["asked"]), batch["past_s"], HOUR_S))
        weights = compute_attention_weights(self.query(queries), self.key(keys), bias.addcmul(log_age, -time_slope))
        return weights, sum_by_venue(weights, batch)


def _compute_interval_ranges(training: Dataset) -> list[Tensor]:
    """Return each user's hi − lo of log distance (km) and of log time gap (hours) between consecutive check-ins.

    A user with fewer than two check-ins gets the median.
    """
    checkins = training.checkins
    rows = np.flatnonzero(checkins.position > 0)
    users, starts = np.unique(checkins.user[rows], return_index=True)

    def compute_range(interval: np.ndarray) -> Tensor:
        log_ranges = np.log1p(np.maximum.reduceat(interval, starts)) - np.log1p(np.minimum.reduceat(interval, starts))
        range_by_user = np.full(len(training.log.users), np.median(log_ranges))
        range_by_user[users] = log_ranges
        return torch.tensor(range_by_user, dtype=torch.get_default_dtype())

    return [
        compute_range(training.venue_table.compute_distance_km(checkins.venue[rows], checkins.venue[rows - 1])),
        compute_range((checkins.time_s[rows] - checkins.time_s[rows - 1]) / HOUR_S),
    ]
