"""The STGCAN model: its location side, its score terms, their upper bounds, and explanations."""

import math
from functools import cached_property, partial

import numpy as np
import torch
from recbole.data.interaction import Interaction
from torch import Tensor, nn

from recbole_stgcan.config.model_settings import STGCANSettings
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.data.sequences import SequenceBatch
from recbole_stgcan.data.units import HOUR_S
from recbole_stgcan.layers.aggregation import NeighborAggregation, compute_neighbor_weights
from recbole_stgcan.layers.basics import Table, at_steps, compute_inner_products
from recbole_stgcan.layers.interval_attention import DecaySource, compute_distance_decay, sum_distance_decay
from recbole_stgcan.layers.kernels.arguments import SharedWeights
from recbole_stgcan.layers.kernels.scores import DECAY_SCALE_KM, EPSILON
from recbole_stgcan.layers.lookups import convert_to_array
from recbole_stgcan.layers.visited_venues import gather_candidate_values, sum_by_venue, sum_weighted_rows
from recbole_stgcan.models.explanation import Explainable, Explanation
from recbole_stgcan.models.sampled import ConfigurableLossModel
from recbole_stgcan.models.stgcan.encoder import INITIAL_STD, HistoryEncoder, VisitAttention
from recbole_stgcan.models.stgcan.fused import compute_fused_loss, encode_last_steps, score_last_steps
from recbole_stgcan.models.stgcan.kernel_inputs import combine_weights, sum_candidate_embeddings
from recbole_stgcan.models.stgcan.neighbors import LocationNeighbors, build_neighbor_inputs
from recbole_stgcan.models.stgcan.state import STGCANState
from recbole_stgcan.models.stgcan.terms import (
    CurrentVenueTerm,
    TermWeights,
    TimeEmbeddings,
    compute_attention_bias,
    compute_repeat_scores,
)


class STGCAN(ConfigurableLossModel, Explainable):
    """The spatio-temporal graph convolutional attention network, as docs/models/stgcan.md defines it.

    The attribute names are the keys of saved weights.

    Attributes:
        encoder: The user side, which computes h.
        visit_attention: The attention α over past visits.
        location_weight: ω, the weight of the distance-decay term.
        location_aggregation: The graph convolution that computes z, with the gate g_l.
        last_hop: W', the linear map of the last location hop.
        pull: w_β and b_β, the projection of h in the neighbor gate β.
        pull_decay: c, the slope of the neighbor gate β on a neighbor's log age.
        step_terms: The time embeddings of the `gap` and `clock` terms.
        term_weights: The feature weights w of the optional terms.
        is_unmodified: Whether the class has STGCAN's own layers and methods, which the kernels implement. A subclass
            does not inherit the value, since the kernels would ignore its changes.
    """

    uses_target_time = True
    is_unmodified = True
    weight_dependent_caches = ("_combined_weights", "_venue_embeddings")
    venue_dependent_caches = ("_venue_embeddings",)
    settings: STGCANSettings

    def __init__(self, settings: STGCANSettings, training: Dataset) -> None:
        super().__init__(settings, training)
        size = settings.embedding_size
        self.encoder = HistoryEncoder(settings, self.scene, training)
        self.venue_bias = Table(self.scene.venues, 1, std=0)
        self.visit_attention = VisitAttention(size, size)
        self.location_weight = nn.Parameter(torch.ones(()))
        self.location_aggregation = NeighborAggregation(size, max(self.encoder.depth - 1, 0), settings.aggregator)
        self.last_hop = nn.Linear(size, size, bias=False)
        self.pull = nn.Linear(size, 1)
        nn.init.zeros_(self.pull.weight)
        nn.init.constant_(self.pull.bias, math.log(0.05 / 0.95))  # β starts at 0.05 for a neighbor of age 0.
        self.pull_decay = nn.Parameter(torch.tensor(0.3))
        self.categories = Table(self.scene.categories, size, INITIAL_STD) if settings.has_term("category") else None
        self.step_terms = TimeEmbeddings(settings)
        self.term_weights = TermWeights(settings)

    @property
    def uses_kernels(self) -> bool:
        """Whether training and ranking can use the fused kernels, which implement the default architecture on a CPU."""
        settings = self.settings
        is_default_architecture = (
            settings.use_st and self.encoder.depth == 1 and settings.aggregator == "sum" and settings.loss_type == "CE"
        )
        weight = self.location_weight
        is_unmodified = vars(type(self)).get("is_unmodified", False)
        return is_default_architecture and is_unmodified and weight.is_cpu and weight.dtype == torch.float32

    def extra_inputs(self, sequences: SequenceBatch) -> dict[str, np.ndarray]:
        """Return the encoder's batch entries and, if `use_tkg` is on, those of the location neighbors."""
        return self.encoder.build_inputs(sequences) | (
            build_neighbor_inputs(self.settings, sequences) if self.settings.use_tkg else {}
        )

    def calculate_loss(self, batch: Interaction) -> Tensor:
        """Return the loss that `loss_type` selects."""
        if self.uses_kernels and batch["asked"].shape == batch["past_s"].shape:
            return compute_fused_loss(self, batch)
        return super().calculate_loss(batch)

    def encode(self, batch: Interaction) -> STGCANState:
        """Compute everything that does not depend on the candidates."""
        if self.uses_kernels and batch["asked"].shape[1] == 1 and not (self.training or torch.is_grad_enabled()):
            return encode_last_steps(self, batch, self._combined_weights)
        return self._encode_with_torch(batch)

    def score(self, state: STGCANState, candidates: Tensor) -> Tensor:
        """Return the venue bias plus all score terms [B, Q, C]."""
        if state.is_from_kernel:
            venues = convert_to_array(candidates)
            return score_last_steps(self, state, venues, *(array.take(venues, 0) for array in self._venue_embeddings))
        return sum(self._compute_terms(state, candidates).values(), start=self.venue_bias(candidates).mT)

    def score_all_venues(self, state: STGCANState, batch: Interaction) -> Tensor:
        """Return the scores of all venues [B, venues]. The kernel needs no chunks, since it has its own blocks."""
        if not state.is_from_kernel:
            return super().score_all_venues(state, batch)
        vectors, bias = self._venue_embeddings
        return score_last_steps(self, state, np.arange(self.n_items)[None], vectors[None], bias[None])[:, 0]

    def count_floats_per_score(self, batch: Interaction) -> int:
        """Return D, because a score needs the distance from every visited venue."""
        return batch["places"].shape[1]

    def score_ceilings(self, state: STGCANState, batch: Interaction) -> Tensor:
        """Bound the distance-dependent terms for each bounding sphere, and add the other terms exactly."""
        bounds = self.scene.bounding_spheres.compute_score_bounds(
            partial(self._bound_distance_terms, state),
            partial(self._score_embeddings, state),
            len(batch),
            self.count_floats_per_score(batch),
        )
        if term := state.current_venue_term:
            bounds.scatter_add_(1, state.visited_venues.gather(1, term.venue_index), term.weights[..., 2])
        if state.repeat_weights is not None:
            repeat_scores = compute_repeat_scores(state.repeat_weights, state.visit_counts, state.venue_attention)
            bounds.scatter_add_(1, state.visited_venues, repeat_scores[:, 0])
        return bounds

    def explain_scores(self, sequences: SequenceBatch, venues: np.ndarray) -> list[Explanation]:
        """Return the score terms, and each visit's and neighbor's share of the sum in the distance-decay term."""
        batch = self.build_batch(sequences).to(self.device)
        candidates = torch.tensor(venues[None], device=self.device)
        state = self._encode_with_torch(batch)
        terms = self._compute_terms(state, candidates) | {"popularity": self.venue_bias(candidates).mT}
        rows = sequences.rows[0].tolist()
        neighbor_users = []
        shares = torch.zeros(len(venues), len(rows))
        if state.step_attention is not None:
            sources = batch["item_id_list"]
            weights = state.step_attention[0, 0]
            if state.neighbors:
                sources = torch.cat([sources, batch["nearby_0"][0]], 1)
                weights = torch.cat([weights, state.neighbors.gate[0, 0]])
                neighbor_users = batch["nearby_user_0"][0, 0].tolist()
            decay, _ = compute_distance_decay(
                self.scene.distances(candidates, sources), state.distance_slope, DECAY_SCALE_KM
            )
            shares = weights * decay[0] / (decay[0] @ weights + EPSILON)[:, None]
        return [
            Explanation(
                terms={name: term[0, 0, index].item() for name, term in terms.items()},
                visits=dict(zip(rows, venue_shares, strict=False)),
                others=dict(zip(neighbor_users, venue_shares[len(rows) :], strict=True)),
            )
            for index, venue_shares in enumerate(shares.tolist())
        ]

    @cached_property
    def _combined_weights(self) -> SharedWeights:
        """The result of `combine_weights` for all rows of the user embedding."""
        return SharedWeights._make(map(convert_to_array, combine_weights(self, torch.arange(len(self.scene.users)))))

    @cached_property
    def _venue_embeddings(self) -> list[np.ndarray]:
        """The arrays of `sum_candidate_embeddings` for all venues."""
        return [lookup_sum.vectors for lookup_sum in sum_candidate_embeddings(self, torch.arange(self.n_items))]

    def _encode_with_torch(self, batch: Interaction) -> STGCANState:
        """Return the state of `batch` for any settings and device, with gradients."""
        visit_context, query_context = self.step_terms(batch)
        visit_context = visit_context + self._embed_categories(batch["item_id_list"])
        history = self.encoder(batch, visit_context + query_context)
        weights = self.term_weights(history.hidden, batch)
        step_attention = venue_attention = None
        if self.settings.use_st:
            bias = compute_attention_bias(weights, history, batch)
            step_attention, venue_attention = self.visit_attention(
                history.hidden, history.step_vectors + visit_context, bias, history.time_slope, batch
            )
        return STGCANState(
            history.hidden,
            history.distance_slope,
            batch["places"],
            sum_by_venue(history.causal_mask.sign().add_(1), batch),
            step_attention,
            venue_attention,
            self._encode_location_neighbors(history.hidden, batch) if self.settings.use_tkg else None,
            current_venue_term=(
                CurrentVenueTerm(at_steps(batch["visited_index"], batch["asked"]), weights["here"])
                if "here" in weights
                else None
            ),
            repeat_weights=weights.get("returns"),
        )

    def _encode_location_neighbors(self, hidden: Tensor, batch: Interaction) -> LocationNeighbors:
        """Aggregate the location neighbors over the deeper hops, and relate them to `hidden` [B, Q, E]."""
        venues = [batch[f"nearby_{hop}"] for hop in range(self.encoder.depth)]
        ages_h = [batch[f"nearby_age_s_{hop}"] / HOUR_S for hop in range(self.encoder.depth)]
        weights = [
            compute_neighbor_weights(
                1 / (1 + age_h) + 1 / (1 + self.scene.distances(parent[..., None], venue)[..., 0, :]), venue > 0
            )
            for parent, venue, age_h in zip(venues, venues[1:], ages_h[1:], strict=False)
        ]
        aggregated = self.location_aggregation([self.encoder.venues(venue) for venue in venues], weights)  # z
        is_present = venues[0] > 0
        return LocationNeighbors(
            venues=batch["nearby_venues"],
            venue_index=batch["nearby_index"],
            recency=(1 / (1 + ages_h[0])).exp() * is_present,
            affinity=self.location_aggregation.gate
            * (aggregated * (hidden @ self.last_hop.weight)[:, :, None]).sum(-1),
            gate=(self.pull(hidden) - self.pull_decay * ages_h[0].log1p()).sigmoid() * is_present,
        )

    def _compute_terms(self, state: STGCANState, candidates: Tensor) -> dict[str, Tensor]:
        """Return the enabled score terms [B, Q, C], under the names that explanations show."""
        terms = {"preference": self._score_preference(state, candidates)}
        neighbor_km = None
        if state.neighbors:
            neighbor_km = self.scene.distances(state.neighbors.venues, candidates)
            terms["neighbours"] = state.neighbors.compute_scores(neighbor_km)
        if state.venue_attention is not None:
            visited_km = self.scene.distances(state.visited_venues, candidates)
            if state.current_venue_term:
                terms["here"] = state.current_venue_term.compute_scores(visited_km, state.visited_venues, candidates)
            terms["nearness"] = self._score_distance_decay(state, visited_km, neighbor_km)
        if state.repeat_weights is not None:
            repeat_scores = compute_repeat_scores(state.repeat_weights, state.visit_counts, state.venue_attention)
            terms["returns"] = gather_candidate_values(repeat_scores, state.visited_venues, candidates)
        return terms

    def _score_embeddings(self, state: STGCANState, venues: Tensor) -> Tensor:
        """Return the `preference` term plus the bias [B, C] of the venues [1, C], for Q = 1."""
        if not state.is_from_kernel:
            return self._score_preference(state, venues)[:, 0].add_(self.venue_bias(venues)[..., 0])
        vectors, bias = (torch.from_numpy(array.take(venues[0].numpy(), 0)) for array in self._venue_embeddings)
        return torch.addmm(bias.T, state.hidden[:, 0], vectors.T)

    def _score_preference(self, state: STGCANState, candidates: Tensor) -> Tensor:
        """Return λ h·(e_p + category) [B, Q, C]."""
        vectors = self.encoder.venues(candidates) + self._embed_categories(candidates)
        return compute_inner_products(state.hidden * self.settings.preference_scale, vectors)

    def _embed_categories(self, venues: Tensor) -> Tensor | float:
        """Return the category embeddings of `venues`, or 0 if the `category` term is off."""
        return self.categories(venues) if self.categories else 0.0

    def _score_distance_decay(self, state: STGCANState, visited_km: Tensor, neighbor_km: Tensor | None) -> Tensor:
        """Return ω log(ε + Σ α near + Σ β near) [B, Q, C]. Both distance tensors are overwritten."""
        assert state.venue_attention is not None
        sources: list[DecaySource] = [(state.venue_attention, torch.bmm, visited_km)]
        if state.neighbors and neighbor_km is not None:
            pool = partial(sum_weighted_rows, state.neighbors.venue_index)
            sources.append((state.neighbors.gate, pool, neighbor_km))
        return (
            self.location_weight * (sum_distance_decay(sources, state.distance_slope, DECAY_SCALE_KM) + EPSILON).log()
        )

    def _bound_distance_terms(self, state: STGCANState, sphere_indices: Tensor) -> Tensor:
        """Return an upper bound [B, C] on the distance-dependent terms of all venues in each sphere."""
        spheres = self.scene.bounding_spheres
        bounds = state.hidden.new_zeros(len(state.hidden), 1, sphere_indices.shape[1])
        # The distance-decay term is monotonic in every distance, and the learned signs determine the direction.
        radius_sign = -(self.location_weight * state.distance_slope).sign()
        neighbor_km = None
        if neighbors := state.neighbors:
            bounds += neighbors.compute_upper_bounds(*spheres.compute_distance_bounds(neighbors.venues, sphere_indices))
            neighbor_km = spheres(neighbors.venues, sphere_indices, radius_sign)
        if state.venue_attention is not None:
            visited_km = spheres(state.visited_venues, sphere_indices, radius_sign)
            bounds += self._score_distance_decay(state, visited_km, neighbor_km)
        if term := state.current_venue_term:
            current_venue = state.visited_venues.gather(1, term.venue_index)
            bounds += term.compute_upper_bounds(*spheres.compute_distance_bounds(current_venue, sphere_indices))
        return bounds[:, 0]
