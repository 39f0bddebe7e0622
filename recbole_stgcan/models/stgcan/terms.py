"""STGCAN's optional terms: time embeddings, and features whose weights depend on h and on the gap Δ to the query.

The term names are those of the NAME_term settings, which docs/models/stgcan.md defines.
"""

from dataclasses import dataclass
from typing import cast

import torch
from recbole.data.interaction import Interaction
from torch import Tensor, nn

from recbole_stgcan.config.model_settings import STGCANSettings
from recbole_stgcan.data.units import DAY_S, HOUR_S
from recbole_stgcan.layers.basics import Table, apply_log1p, at_steps
from recbole_stgcan.layers.geometry import GAP_BUCKET_COUNT, bucketize_gaps, bucketize_query_gaps
from recbole_stgcan.layers.interval_attention import WeightedFeatureSum
from recbole_stgcan.layers.kernels.pair_features import MAX_PREDECESSOR_FEATURE, PREDECESSOR_SCALE_KM, WEEKEND_START_S
from recbole_stgcan.layers.kernels.scores import (
    ATTENTION_SCALE,
    HERE_FAR_SCALE_KM,
    HERE_NEAR_SCALE_KM,
    MAX_HERE_NEAR_FEATURE,
)
from recbole_stgcan.layers.lookups import Lookup
from recbole_stgcan.layers.visited_venues import sum_weighted_rows
from recbole_stgcan.models.stgcan.encoder import INITIAL_STD, EncodedHistory

EMBEDDING_ROW_COUNTS = {"gap": GAP_BUCKET_COUNT, "clock": DAY_S // HOUR_S}
# The initial weight of each feature of each term. The order is that of the outputs of `TermWeights.linear`.
INITIAL_WEIGHTS = {
    "clock": (-0.5, 0),
    "before": (-0.3,),
    "again": (0,),
    "pace": (-0.15,),
    "here": (-0.5, 0, 0),
    "returns": (0, 0, 0),
}


class TimeEmbeddings(nn.Module):
    """The embeddings of the `gap` term (bucketed time gap) and the `clock` term (hour of the day).

    Attributes:
        of_visit: The embedding tables for the time of a visit, by term.
        of_query: The embedding tables for the time of a query, by term.
    """

    def __init__(self, settings: STGCANSettings) -> None:
        super().__init__()
        terms = list(filter(settings.has_term, EMBEDDING_ROW_COUNTS))
        self.of_visit, self.of_query = (
            nn.ModuleDict(
                {term: Table(EMBEDDING_ROW_COUNTS[term], settings.embedding_size, INITIAL_STD) for term in terms}
            )
            for _ in range(2)
        )

    def list_lookups(self, batch: Interaction) -> tuple[list[Lookup], list[Lookup]]:
        """Return the lookups [B, M] of the enabled terms for each step's visit, and those for its query."""
        visit_rows = {
            "gap": bucketize_gaps(_compute_visit_gaps_s(batch)),
            "clock": batch["past_week_s"] % DAY_S // HOUR_S,
        }
        query_rows = {"gap": bucketize_query_gaps(batch), "clock": batch["query_week_s"] % DAY_S // HOUR_S}
        return (
            [Lookup(cast(Table, table), visit_rows[term]) for term, table in self.of_visit.items()],
            [Lookup(cast(Table, table), query_rows[term]) for term, table in self.of_query.items()],
        )

    def forward(self, batch: Interaction) -> list[Tensor | float]:
        """Return the summed embeddings [B, M, E] of each step's visit and of its query, or 0 if both terms are off."""
        return [sum(lookup.table(lookup.indices) for lookup in lookups) for lookups in self.list_lookups(batch)]


class TermWeights(nn.Module):
    """One linear layer that maps [h; log(1 + Δ)] to the feature weights of all enabled terms."""

    def __init__(self, settings: STGCANSettings) -> None:
        super().__init__()
        self.input_size = settings.embedding_size + 1
        self.feature_counts = {term: len(values) for term, values in INITIAL_WEIGHTS.items() if settings.has_term(term)}
        bias = [weight for term in self.feature_counts for weight in INITIAL_WEIGHTS[term]]
        self.linear = nn.Linear(self.input_size, len(bias)) if bias else None
        if self.linear:
            nn.init.zeros_(self.linear.weight)
            self.linear.bias.data.copy_(torch.tensor(bias))

    def forward(self, hidden: Tensor, batch: Interaction) -> dict[str, Tensor]:
        """Return the weights [B, Q, features] of each enabled term, for the states `hidden` [B, Q, E]."""
        if self.linear is None:
            return {}
        weights = self.linear(torch.cat([hidden, _compute_log_query_gaps(batch)[..., None]], -1))
        return dict(zip(self.feature_counts, weights.split(list(self.feature_counts.values()), -1), strict=True))

    def build_matrix(self) -> Tensor:
        """Return the layer as a matrix whose last column is the bias, with rows of zeros for the disabled terms."""
        rows = [term in self.feature_counts for term, values in INITIAL_WEIGHTS.items() for _ in values]
        matrix = torch.zeros(len(rows), self.input_size + 1)
        if self.linear is None:
            return matrix
        enabled_rows = torch.cat([self.linear.weight, self.linear.bias[:, None]], 1)
        return enabled_rows if all(rows) else matrix.index_put((torch.tensor(rows),), enabled_rows)


def compute_attention_bias(weights: dict[str, Tensor], history: EncodedHistory, batch: Interaction) -> Tensor:
    """Compute the additive logits of α.

    Args:
        weights: The result of `TermWeights`.
        history: The encoded batch. `use_st` must be on.
        batch: The batch.

    Returns:
        The causal mask plus the enabled terms among `clock`, `before`, `again` and `pace` [B, Q, M].
    """
    features = []
    if "clock" in weights:
        features += _compute_clock_features(batch)
    if "before" in weights and history.step_distance_km is not None:
        # The distance from the current venue to the venue before each visit.
        predecessor_km = nn.functional.pad(history.step_distance_km[..., :-1], (1, 0), value=torch.inf)
        features.append(apply_log1p(predecessor_km.div_(PREDECESSOR_SCALE_KM)).clamp_(max=MAX_PREDECESSOR_FEATURE))
    if "again" in weights:
        venue_index = batch["visited_index"].to(history.hidden.dtype)
        features.append(_compute_absolute_differences(at_steps(venue_index, batch["asked"]), venue_index).eq_(0))
    if "pace" in weights:
        log_visit_gaps = (_compute_visit_gaps_s(batch) / HOUR_S).log1p_()
        features.append(_compute_absolute_differences(_compute_log_query_gaps(batch), log_visit_gaps))
    if not features:
        return history.causal_mask
    feature_weights = torch.cat([weights[term] for term in ("clock", "before", "again", "pace") if term in weights], -1)
    return WeightedFeatureSum.apply(history.causal_mask, feature_weights, *features)


def compute_repeat_scores(weights: Tensor, visit_counts: Tensor, venue_attention: Tensor | None) -> Tensor:
    """Compute the `returns` term, which scores repeat visits.

    Args:
        weights: The weights [B, Q, 3] of having visited a venue, of its log visit count, and of its log attention.
        visit_counts: The number of visits to each visited venue [B, Q, D].
        venue_attention: α summed by visited venue [B, Q, D], or None to omit the third feature.

    Returns:
        The score of each visited venue [B, Q, D].
    """
    visited_weight, count_weight, attention_weight = weights.split(1, -1)
    scores = visited_weight * visit_counts.sign() + count_weight * apply_log1p(visit_counts.clone())
    if venue_attention is None:
        return scores
    return scores + attention_weight * (venue_attention / ATTENTION_SCALE + 1).log()


@dataclass
class CurrentVenueTerm:
    """The `here` term, which scores a candidate by its distance from the current venue l_n.

    Attributes:
        venue_index: The index of l_n among the sequence's visited venues [B, Q].
        weights: The weights [B, Q, 3] of the two distance features, and of the candidate being l_n itself.
    """

    venue_index: Tensor
    weights: Tensor

    def compute_scores(self, distance_km: Tensor, visited_venues: Tensor, candidates: Tensor) -> Tensor:
        """Return the term [B, Q, C], from the distances [B, D, C] between `visited_venues` and `candidates`."""
        index = self.venue_index
        if index.shape[1] == 1:  # A single query needs the features of one visited venue only.
            distance_km = at_steps(distance_km, index)
            visited_venues = at_steps(visited_venues, index)
            index = torch.zeros_like(index)
        is_same_venue = (visited_venues[..., None] == candidates[:, None]).to(distance_km.dtype)
        features = torch.cat([*_compute_distance_features(distance_km), is_same_venue], 1)
        feature_rows = index[..., None] + visited_venues.shape[1] * torch.arange(3, device=index.device)
        return sum_weighted_rows(feature_rows, self.weights, features)

    def compute_upper_bounds(self, min_km: Tensor, max_km: Tensor) -> Tensor:
        """Return an upper bound [B, 1, C] on the two distance features' part, for distances within the bounds.

        Each feature is monotonic in the distance, so its maximum is at `min_km` or at `max_km` [B, 1, C].
        """
        at_min, at_max = (
            torch.stack(_compute_distance_features(distance_km), -1) * self.weights[..., None, :2]
            for distance_km in (min_km, max_km)
        )
        return torch.maximum(at_min, at_max).sum(-1)


def _compute_distance_features(distance_km: Tensor) -> list[Tensor]:
    """Return the log distance on a scale of 300 m, and the clipped log distance on a scale of 30 m."""
    return [
        apply_log1p(distance_km / HERE_FAR_SCALE_KM),
        apply_log1p(distance_km / HERE_NEAR_SCALE_KM).clamp_(max=MAX_HERE_NEAR_FEATURE),
    ]


def _compute_clock_features(batch: Interaction) -> list[Tensor]:
    """Return the log time-of-day difference in hours, and whether only one time is on a weekend, both [B, Q, M].

    A visit has the time of the query that predicted it. Without the target time, that is the previous visit's time.
    """
    query_s = at_steps(batch["query_week_s"], batch["asked"])
    visit_s = torch.cat([batch["past_week_s"][:, :1], batch["query_week_s"][:, :-1]], 1)
    difference_h = _compute_absolute_differences(query_s % DAY_S / HOUR_S, visit_s % DAY_S / HOUR_S)
    is_weekend = [(week_s >= WEEKEND_START_S).to(difference_h.dtype) for week_s in (query_s, visit_s)]
    return [apply_log1p(12 - difference_h.sub_(12).abs_()), _compute_absolute_differences(*is_weekend)]


def _compute_log_query_gaps(batch: Interaction) -> Tensor:
    """Return log(1 + Δ) [B, Q], where Δ is the hours from a query step's visit to its query."""
    return (at_steps(batch["query_s"] - batch["past_s"], batch["asked"]).clamp(min=0) / HOUR_S).log1p_()


def _compute_visit_gaps_s(batch: Interaction) -> Tensor:
    """Return the seconds since the previous step [B, M], with 0 for the first step."""
    return batch["past_s"].diff(prepend=batch["past_s"][:, :1])


def _compute_absolute_differences(query_values: Tensor, step_values: Tensor) -> Tensor:
    """Return the pairwise absolute differences [B, Q, M] of `query_values` [B, Q] and `step_values` [B, M]."""
    return (query_values[..., None] - step_values[:, None]).abs_()
