"""STAN (Luo, Liu and Liu, WWW 2021), with the matching rule of its reference code."""

from dataclasses import dataclass

import torch
from recbole.data.interaction import Interaction
from torch import Tensor, nn

from recbole_stgcan.config.model_settings import STANSettings
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.data.units import HOUR_S, WEEK_HOURS
from recbole_stgcan.layers.basics import Dropout, Table, at_steps, build_causal_mask
from recbole_stgcan.layers.geometry import compute_time_gaps
from recbole_stgcan.models.sampled import ConfigurableLossModel


@dataclass
class STANState:
    """Encoded queries of `STAN`."""

    history: Tensor  # [B, M]: venue indices
    step_vectors: Tensor  # [B, M, E]: attention outputs, multiplied by their position weights
    causal_mask: Tensor  # [B, Q, M]: 1 up to the query step, 0 after it
    time_bias: Tensor  # [B, Q, M]: 0 after the query step


class STAN(ConfigurableLossModel):
    """Self-attention with time and distance biases, followed by a matching layer.

    The matching layer sums, over the history, the inner product of each step with the candidate times an interval bias.

    Attributes:
        candidates: Embedding of the candidate venues, separate from `venues`, which embeds the history.
    """

    uses_target_time = True
    requires_user_embedding = True
    settings: STANSettings

    def __init__(self, settings: STANSettings, training_data: Dataset) -> None:
        super().__init__(settings, training_data)
        size = settings.embedding_size
        self.users = Table(self.scene.users, size, std=0.1)
        self.venues = Table(self.scene.venues, size, std=0.1)
        self.candidates = Table(self.scene.venues, size, std=0.1)
        self.hours = Table(WEEK_HOURS, size, std=0.1)
        self.query = nn.Linear(size, size, bias=False)
        self.key = nn.Linear(size, size, bias=False)
        self.value = nn.Linear(size, size, bias=False)
        self.dropout = Dropout(settings.dropout_prob)
        self.position_weights = nn.Parameter(torch.full((self.max_seq_length,), 1 / self.max_seq_length**0.5))
        self.distance_bias = _IntervalBias(size, training_data.statistics.diagonal_km)
        self.time_bias = _IntervalBias(
            size, (training_data.statistics.last_s - training_data.statistics.first_s) / HOUR_S
        )

    def encode(self, batch: Interaction) -> STANState:
        """Apply the self-attention layer, and compute the time bias from each visit to each query."""
        history = batch["item_id_list"]
        visit_s = batch["past_s"]
        inputs = self.dropout(
            self.users(self.user_dropout(batch["user_id"]))[:, None]
            + self.venues(history)
            + self.hours(batch["past_week_s"] // HOUR_S)
        )
        step = torch.arange(history.shape[1], device=history.device)
        bias = self.distance_bias(self.scene.distances(history, history)) + self.time_bias(
            compute_time_gaps(visit_s, visit_s, HOUR_S)
        )
        logits = torch.baddbmm(bias + build_causal_mask(step[None], len(step)), self.query(inputs), self.key(inputs).mT)
        causal_mask = (step <= batch["asked"][..., None]).to(inputs.dtype)
        return STANState(
            history=history,
            step_vectors=logits.softmax(-1) @ self.value(inputs) * self.position_weights[: len(step), None],
            causal_mask=causal_mask,
            time_bias=self.time_bias(compute_time_gaps(at_steps(batch["query_s"], batch["asked"]), visit_s, HOUR_S))
            * causal_mask,
        )

    def score(self, state: STANState, candidates: Tensor) -> Tensor:
        """Return the matching layer's scores [B, Q, C]."""
        vectors = self.candidates(candidates).mT
        spatial = state.step_vectors @ vectors * self.distance_bias(self.scene.distances(state.history, candidates))
        return state.causal_mask @ spatial + state.time_bias @ state.step_vectors @ vectors

    def score_ceilings(self, state: STANState, batch: Interaction) -> Tensor:
        """Return upper bounds [B, venue_count] of the scores.

        A bound is the score of the venue at the centre of its bounding sphere, plus the maximum change that a
        displacement by the sphere's radius can cause.
        """
        spheres = self.scene.bounding_spheres
        step_vectors = state.step_vectors * state.causal_mask.mT
        center_km = spheres(
            state.history, torch.arange(len(spheres.member_venues), device=step_vectors.device)[None], 0
        )
        center_queries = self.distance_bias(center_km).mT @ step_vectors + state.time_bias @ state.step_vectors
        margin = self.distance_bias.slope.abs() * step_vectors.norm(dim=-1).sum(1, keepdim=True) * spheres.radius_km
        vectors = self.candidates(spheres.member_venues)
        bounds = torch.matmul(
            torch.cat([vectors, vectors.norm(dim=-1, keepdim=True)], -1),
            torch.cat([center_queries, margin[..., None]], -1).permute(1, 2, 0),
        )
        return self.score_venues_in_chunks(
            batch, lambda venues: bounds[spheres.sphere_index[venues], spheres.member_index[venues]][0].T
        )

    def count_floats_per_score(self, batch: Interaction) -> int:
        """Return the temporary memory of `score` for one query and one candidate, in floats."""
        return batch["item_id_list"].shape[1]


class _IntervalBias(nn.Module):
    """Sum of the components of a vector interpolated between `lower` and `upper`, which is affine in the interval."""

    def __init__(self, size: int, max_interval: float) -> None:
        super().__init__()
        self.max_interval = max(max_interval, 1.0)
        self.lower = nn.Parameter(torch.full((size,), 0.5 / size))
        self.upper = nn.Parameter(torch.zeros(size))

    def forward(self, interval: Tensor) -> Tensor:
        """Return the bias of each interval."""
        return self.lower.sum() + interval * self.slope

    @property
    def slope(self) -> Tensor:
        """Change of the bias per unit of the interval."""
        return (self.upper - self.lower).sum() / self.max_interval
