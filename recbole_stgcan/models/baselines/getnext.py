"""GETNext (Yang, Liu and Zhao, SIGIR 2022)."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from recbole.data.interaction import Interaction
from scipy.sparse import csr_array
from torch import Tensor, nn
from torch.nn.functional import embedding, leaky_relu

from recbole_stgcan.config.model_settings import GETNextSettings
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.data.interactions import Split
from recbole_stgcan.data.protocols import TRAJECTORY_GAP_S
from recbole_stgcan.data.units import DAY_S, HOUR_S
from recbole_stgcan.layers.basics import Dropout, Table, VenueHead, at_steps, build_sinusoidal_encodings
from recbole_stgcan.layers.chunks import compute_score_matrix
from recbole_stgcan.layers.losses import average_over_targets, compute_cross_entropy
from recbole_stgcan.layers.sparse import SparseMatrix
from recbole_stgcan.layers.transformer import PostNormLayer
from recbole_stgcan.models.sampled import ConfigurableLossModel

NEGATIVE_SLOPE = 0.2
HEAD_COUNT = 2
TIME_LOSS_WEIGHT = 10


@dataclass
class GETNextState:
    """Encoded queries of `GETNext`."""

    hidden: Tensor  # [B, Q, E]
    last_venue_row: Tensor  # [B, Q]: embedding rows
    attention_terms: Tensor  # [row_count, 2]: each venue's transition attention term as origin and as destination


class GETNext(ConfigurableLossModel):
    """Transformer over venue vectors that a graph convolutional network (GCN) computes from all users' transitions.

    The trajectory flow graph is built from the training rows, and its nodes are the embedding rows of the venues.

    Attributes:
        flow: Row-normalized adjacency matrix of the flow graph. `flow_keys` and `flow_values` list its entries.
        category_features: The part of the first GCN layer that maps the one-hot category.
        number_features: The part of the first GCN layer that maps the visit count and the coordinates.
        second_hop: Second GCN layer.
        third_hop: Third GCN layer.
        time_to_vector: Time2Vec encoding of the time of day.
        sequence: Causal Transformer encoder over the visits.
    """

    weight_dependent_caches = ("_cached_gcn_outputs",)
    node_categories: Tensor
    node_features: Tensor
    flow_keys: Tensor
    flow_values: Tensor
    requires_user_embedding = True
    settings: GETNextSettings

    def __init__(self, settings: GETNextSettings, training_data: Dataset) -> None:
        super().__init__(settings, training_data)
        size = settings.embedding_size
        width = 2 * size + 2 * settings.context_size
        adjacency = _build_flow_graph(training_data)
        edges = adjacency.tocoo()
        self.register_buffer(
            "node_categories", torch.tensor(training_data.venue_table.category).long(), persistent=False
        )
        self.register_buffer("node_features", _compute_node_features(training_data), persistent=False)
        self.flow = SparseMatrix(adjacency)
        self.register_buffer(
            "flow_keys", torch.tensor(edges.row).long() * self.n_items + torch.tensor(edges.col), persistent=False
        )
        self.register_buffer("flow_values", torch.tensor(edges.data).float(), persistent=False)

        # A linear map of (one-hot category, numeric features) equals an embedding plus a small linear layer. Its last
        # two outputs belong to the transition attention, whose two consecutive linear maps reduce to one.
        self.category_features = Table(len(self.scene.categories), size // 2 + 2, std=0.3)
        self.number_features = nn.Linear(3, size // 2 + 2)
        self.second_hop = nn.Linear(size // 2, size // 2)
        self.third_hop = nn.Linear(size // 2, size)
        self.users = Table(self.scene.users, size, std=0.1)
        self.categories = Table(self.scene.categories, settings.context_size, std=0.1)
        self.time_to_vector = nn.Linear(1, settings.context_size)
        nn.init.normal_(self.time_to_vector.weight, std=2 * torch.pi)
        self.fuse_ids = nn.Linear(2 * size, 2 * size)
        self.fuse_context = nn.Linear(2 * settings.context_size, 2 * settings.context_size)
        self.dropout = Dropout(settings.dropout_prob)
        self.sequence = nn.Sequential(
            *(
                PostNormLayer(width, settings.inner_size, HEAD_COUNT, settings.dropout_prob, is_causal=True)
                for _ in range(settings.n_layers)
            )
        )
        self.head = VenueHead(width, self.scene.venues)
        self.time_head = nn.Linear(width, 1)
        self.category_head = nn.Linear(width, len(self.scene.categories))

    def encode(self, batch: Interaction) -> GETNextState:
        """Fuse the user, venue, time and category vectors of each visit, and apply the Transformer."""
        history = batch["item_id_list"]
        history_rows = self.scene.venues(history)
        node_vectors, attention_terms = self._apply_gcn() if self.training else self._cached_gcn_outputs
        venue_vectors = self.third_hop(embedding(history_rows, node_vectors))
        angles = self.time_to_vector(_compute_day_fraction(batch["past_week_s"])[..., None])
        id_vectors = torch.cat(
            [self.users(self.user_dropout(batch["user_id"]))[:, None].expand_as(venue_vectors), venue_vectors], -1
        )
        context = torch.cat([angles[..., :1], angles[..., 1:].sin(), self.categories(history)], -1)
        inputs = leaky_relu(torch.cat([self.fuse_ids(id_vectors), self.fuse_context(context)], -1), NEGATIVE_SLOPE)
        _, step_count, width = inputs.shape
        states = self.sequence(
            self.dropout(inputs * width**0.5 + build_sinusoidal_encodings(step_count, width, inputs))
        )
        return GETNextState(at_steps(states, batch["asked"]), at_steps(history_rows, batch["asked"]), attention_terms)

    def score(self, state: GETNextState, candidates: Tensor) -> Tensor:
        """Return the output layer's logits [B, Q, C] plus the transition attention, scaled by 1 + the edge weight."""
        rows = self.scene.venues(candidates)
        keys = state.last_venue_row[..., None] * len(self.scene.venues) + rows[:, None]
        # The result is always in range, because the largest key is the self-loop of the last venue.
        edge_index = torch.searchsorted(self.flow_keys, keys)
        edge_weights = self.flow_values[edge_index] * ((self.flow_keys[edge_index] == keys) & (keys > 0))
        return self.head.score_rows(state.hidden, rows) + _compute_transition_attention(state, rows) * (
            edge_weights + 1
        )

    def score_all_venues(self, state: GETNextState, batch: Interaction) -> Tensor:
        """Return the scores [B, venue_count]. The edge term is sparse, so it is added for the successors only."""
        row_scores = compute_score_matrix(
            lambda rows: (self.head.score_rows(state.hidden, rows) + _compute_transition_attention(state, rows))[:, 0],
            len(batch),
            len(self.scene.venues),
            self.device,
        )
        successors, edge_weights = self.flow.get_row_entries(state.last_venue_row[:, 0])
        edge_terms = _compute_transition_attention(state, successors)[:, 0] * edge_weights * (successors > 0)
        return row_scores.scatter_add_(1, successors, edge_terms).index_select(1, self.scene.venues.row_by_index)

    def calculate_loss(self, batch: Interaction) -> Tensor:
        """Return the sum of the venue, time-of-day and category losses."""
        state = self.encode(batch)
        target = batch["target_venue"]
        time_error = self.time_head(state.hidden)[..., 0] - _compute_day_fraction(batch["target_week_s"])
        return (
            self.compute_venue_loss(state, batch)
            + TIME_LOSS_WEIGHT * average_over_targets(time_error.square(), target)
            + compute_cross_entropy(self.category_head(state.hidden), self.scene.categories(target), target)
        )

    def _apply_gcn(self) -> tuple[Tensor, Tensor]:
        """Return each node's vector before the last linear map, and its two transition attention terms."""
        features = self.category_features(self.node_categories) + self.number_features(self.node_features)
        features, attention_terms = features.split([features.shape[1] - 2, 2], 1)
        vectors = leaky_relu(self.flow(features), NEGATIVE_SLOPE)
        vectors = leaky_relu(self.second_hop(self.flow(vectors)), NEGATIVE_SLOPE)
        return self.flow(self.dropout(vectors)), attention_terms.contiguous()

    @cached_property
    def _cached_gcn_outputs(self) -> tuple[Tensor, Tensor]:
        """The result of `_apply_gcn`, which is constant in inference."""
        return self._apply_gcn()


def _compute_transition_attention(state: GETNextState, rows: Tensor) -> Tensor:
    """Return the attention [B, Q, C] from each query's last venue to the embedding rows [B, C]."""
    origin_terms = embedding(state.last_venue_row, state.attention_terms)[..., :1]
    return leaky_relu(origin_terms + embedding(rows, state.attention_terms)[..., 1:].mT, NEGATIVE_SLOPE)


def _compute_day_fraction(week_s: Tensor) -> Tensor:
    """Convert seconds of the week to the time of day in [0, 1), rounded down to half an hour."""
    return (week_s % DAY_S // (HOUR_S // 2)) / 48


def _compute_node_features(training_data: Dataset) -> Tensor:
    """Return the standardised log visit count, latitude and longitude [row_count, 3] of each venue."""
    features = np.column_stack(
        [
            np.log1p(training_data.training_visit_counts),
            training_data.venue_table.latitude,
            training_data.venue_table.longitude,
        ]
    )
    mean = [features[1:, 0].mean(), *training_data.statistics.mean_degrees]
    std = np.array([features[1:, 0].std(), *training_data.statistics.spread_degrees]) * np.sqrt(1 - 1 / len(features))
    features[~features[:, 1:].any(axis=1)] = mean  # The OOV row and deleted venues have no coordinates.
    return torch.from_numpy((features - mean) / (std + 1e-9)).float()


def _build_flow_graph(training_data: Dataset) -> csr_array:
    """Return the sparse matrix (D + I)⁻¹ (A + I), where A counts the transitions within training trajectories."""
    interactions = training_data.checkins
    nodes = np.arange(len(training_data.venue_table))
    rows = interactions.find_target_rows(Split.TRAIN)
    rows = rows[interactions.time_s[rows] - interactions.time_s[rows - 1] <= TRAJECTORY_GAP_S]
    origins = np.concatenate([interactions.venue[rows - 1], nodes])
    destinations = np.concatenate([interactions.venue[rows], nodes])
    return csr_array((1 / np.bincount(origins)[origins], (origins, destinations)), shape=(len(nodes), len(nodes)))
