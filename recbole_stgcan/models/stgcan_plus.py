"""STGCANPlus, this project's extension of STGCAN. The symbols are those of docs/models/stgcan-plus.md."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from recbole.data.interaction import Interaction
from torch import Tensor, nn

from recbole_stgcan.candidates.extraction import (
    LOG_OFFSET,
    LOG_REFERENCE,
    LOG_SCALE,
    FeatureBatch,
    apply_log_transform,
    extract_stgcan_plus_features,
)
from recbole_stgcan.config.model_settings import STGCANPlusSettings
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.data.sequences import SequenceBatch
from recbole_stgcan.data.units import DAY_S, HOUR_S
from recbole_stgcan.features.covisit_features import OUTGOING
from recbole_stgcan.features.history_features import RECENCY
from recbole_stgcan.features.schema import FEATURE_GROUPS, STGCAN_PLUS_FEATURES, STGCAN_PLUS_QUERY_FEATURES
from recbole_stgcan.features.shared_features import LAST_VISIT
from recbole_stgcan.layers.basics import Dropout, Table, apply_log1p, at_steps, compute_inner_products, mask_logits
from recbole_stgcan.layers.losses import compute_candidate_loss, sample_uniform_negatives
from recbole_stgcan.models.explanation import Explainable, Explanation
from recbole_stgcan.models.sampled import ConfigurableLossModel
from recbole_stgcan.models.stgcan.encoder import INITIAL_STD, EncodedHistory, HistoryEncoder, VisitAttention

ATTENTION_SCALE = 7.0  # This scales a venue's attention weight to the range of the count features.
FALLBACK_SCORE_OFFSET = -5.0


@dataclass
class STGCANPlusState:
    """The N = B · Q encoded queries of a batch, each with R candidate venues.

    Attributes:
        queries_per_sequence: Q.
        user_vector: z [N, E].
        anchors: The current venue and the first generated candidate [N, 2].
        fallback_weights: The intercept and the three distance weights of the fallback score [N, 4].
        generated_venues: The generated candidates, padded with 0 [N, R].
        generated_scores: Their scores [N, R].
    """

    queries_per_sequence: int
    user_vector: Tensor
    anchors: Tensor
    fallback_weights: Tensor
    generated_venues: Tensor
    generated_scores: Tensor


class STGCANPlus(ConfigurableLossModel, Explainable):
    """Scores the generated candidates from count features, and all other venues with a cheaper fallback score.

    The fallback score uses only embeddings and distances. The attribute names are the keys of saved weights.

    Attributes:
        clock: The embedding of the hour of the day.
        context: W_c, which computes the query context c.
        taste: W_z, which computes the user vector z.
        predecessor: The projection of the previous visit that is added to each attention key.
        evidence_in: W_φ, the first layer over the candidate features.
        attention_in: w_A, the first layer's weights for a candidate's attention.
        evidence_shift: W_s, which computes the first layer's bias from c.
        evidence_out: W_o, which computes the output layer's weights from c.
        unlisted_weights: W_u, which computes the weights of the fallback score from c.
        feature_mask: 0 for each feature whose group is in the `without` setting, and 1 for the others.
    """

    uses_target_time = True
    has_expensive_batches = True
    settings: STGCANPlusSettings

    def __init__(self, settings: STGCANPlusSettings, training: Dataset) -> None:
        super().__init__(settings, training)
        size = settings.embedding_size
        context_size = 2 * settings.hidden_size
        self.feature_mask = nn.Buffer(
            torch.tensor([group not in settings.without for group in FEATURE_GROUPS.values()]).float(), persistent=False
        )
        self.encoder = HistoryEncoder(settings, self.scene, training)
        self.categories = Table(self.scene.categories, size, INITIAL_STD)
        self.clock = Table(24, size, INITIAL_STD)
        self.dropout = Dropout(settings.dropout_prob)
        self.context = nn.Sequential(nn.Linear(size + len(STGCAN_PLUS_QUERY_FEATURES), context_size), nn.SiLU())
        self.taste = nn.Linear(size + context_size, size)
        self.predecessor = nn.Linear(size, size, bias=False)
        self.visit_attention = None if "attention" in settings.without else VisitAttention(size + context_size, size)
        self.evidence_in = nn.Linear(len(STGCAN_PLUS_FEATURES), settings.hidden_size, bias=False)
        self.attention_in = nn.Linear(1, settings.hidden_size, bias=False)
        self.evidence_shift, self.evidence_out = (nn.Linear(context_size, settings.hidden_size) for _ in range(2))
        self.unlisted_weights = nn.Linear(context_size, 4)
        self.venue_bias = Table(self.scene.venues, 1, std=0)

    def extra_inputs(self, sequences: SequenceBatch) -> dict[str, np.ndarray]:
        """Return the encoder's batch entries, and each query's candidate set [B, Q, R] with its log-scaled features."""
        extracted = self._extract_features(sequences)
        last_visit_step = sequences.query_steps[..., None] - extracted.features[..., LAST_VISIT.steps_since_last_visit]
        return self.encoder.build_inputs(sequences) | {
            "shortlist": extracted.venues,
            # This is negative for a candidate that the sequence does not contain.
            "last_visit_step": np.where(extracted.features[..., RECENCY.visits] > 0, last_visit_step, -1).astype(int),
            # The log scaling works in place, so it must come after all reads of the raw features.
            "candidate_features": apply_log_transform(extracted.features),
            "query_features": apply_log_transform(extracted.query_features),
        }

    def encode(self, batch: Interaction) -> STGCANPlusState:
        """Encode the queries and score their generated candidates."""
        generated_venues = batch["shortlist"].flatten(0, 1)
        category_vectors = self.categories(batch["item_id_list"])
        history = self.encoder(batch, category_vectors + self.clock(batch["query_week_s"] % DAY_S // HOUR_S))
        hidden = self.dropout(history.hidden)
        context = self.context(torch.cat([hidden, batch["query_features"]], -1))
        query_vector = torch.cat([hidden, context], -1)
        context = context.flatten(0, 1)
        user_vector = self.taste(query_vector).flatten(0, 1)

        activations = batch["candidate_features"].flatten(0, 2) @ (self.evidence_in.weight * self.feature_mask).T
        if self.visit_attention:
            attention = self._compute_attention_feature(query_vector, category_vectors, history, batch)
            activations.addr_(attention.flatten(), self.attention_in.weight[:, 0])
        activations = (activations.unflatten(0, generated_venues.shape) + self.evidence_shift(context)[:, None]).relu_()
        scores = (
            compute_inner_products(self.evidence_out(context)[:, None], activations)[:, 0]
            + self._score_preference(user_vector, generated_venues)
            + (user_vector @ self.categories.weight.T).gather(1, self.scene.categories(generated_venues))
            + mask_logits(generated_venues > 0)
        )
        anchors = torch.stack([at_steps(batch["item_id_list"], batch["asked"]).flatten(), generated_venues[:, 0]], 1)
        return STGCANPlusState(
            hidden.shape[1], user_vector, anchors, self.unlisted_weights(context), generated_venues, scores
        )

    def score(self, state: STGCANPlusState, candidates: Tensor) -> Tensor:
        """Return the network score of each generated candidate, and the fallback score of the others."""
        candidates = candidates.repeat_interleave(len(state.user_vector) // len(candidates), 0)
        is_shortlisted, index = (candidates[:, :, None] == state.generated_venues[:, None]).max(2)
        return torch.where(
            is_shortlisted, state.generated_scores.gather(1, index), self._score_fallback(state, candidates)
        ).unflatten(0, (-1, state.queries_per_sequence))

    def count_floats_per_score(self, batch: Interaction) -> int:
        """Return the number of distance features."""
        return 3

    def score_all_venues(self, state: STGCANPlusState, batch: Interaction) -> Tensor:
        """Compute the fallback score of every venue, and overwrite it for the generated candidates."""
        scores = self.score_venues_in_chunks(
            batch, partial(self._score_fallback, state), self.count_floats_per_score(batch)
        )
        return scores.scatter_(1, state.generated_venues, state.generated_scores)

    def score_ceilings(self, state: STGCANPlusState, batch: Interaction) -> Tensor:
        """Bound the fallback score for each bounding sphere. The generated candidates have exact scores."""

        def compute_sphere_bounds(spheres: Tensor) -> Tensor:
            # Each distance feature is monotonic, so its maximum is at the nearest or the farthest point of a sphere.
            at_min, at_max = (
                state.fallback_weights[:, 1:, None] * _compute_distance_features(distance_km)
                for distance_km in self.scene.bounding_spheres.compute_distance_bounds(state.anchors, spheres)
            )
            return torch.maximum(at_min, at_max).sum(1) + state.fallback_weights[:, :1] + FALLBACK_SCORE_OFFSET

        return self.scene.bounding_spheres.compute_score_bounds(
            compute_sphere_bounds,
            partial(self._score_preference, state.user_vector),
            len(batch),
            self.count_floats_per_score(batch),
        ).scatter_(1, state.generated_venues, state.generated_scores)

    def calculate_loss(self, batch: Interaction) -> Tensor:
        """Return the loss over the generated candidates, the target, and uniform negatives for all other venues."""
        state = self.encode(batch)
        target = batch["target_venue"].view(-1, 1)
        candidates = torch.cat([state.generated_venues, target], 1)
        negatives, corrections = sample_uniform_negatives(candidates, self.n_items, self.settings.negatives)
        # `max` returns the first match. If that is a generated candidate, the appended copy of the target is masked.
        target_index = (candidates == target).max(1).indices
        logits = [
            state.generated_scores,
            self._score_fallback(state, target) + mask_logits(target_index == state.generated_venues.shape[1])[:, None],
            self._score_fallback(state, negatives[None]) + corrections,
        ]
        return compute_candidate_loss(self.settings.loss_type, torch.cat(logits, 1), target_index, target[:, 0])

    def explain_scores(self, sequences: SequenceBatch, venues: np.ndarray) -> list[Explanation]:
        """Attribute each score to the feature groups, and each count to the visits or users that it sums over.

        The score is locally linear in the log-scaled features. The contribution of a feature is therefore its gradient
        times its difference from the log-scaled value of 0.
        """
        batch = self.build_batch(sequences).to(self.device)
        extracted = self._extract_features(sequences, is_traced=True)
        with torch.enable_grad():
            log_features = batch["candidate_features"].requires_grad_()
            state = self.encode(batch)
            (gradient,) = torch.autograd.grad(state.generated_scores.sum(), log_features)
        contributions = (gradient * (log_features - apply_log_transform(np.zeros(1))[0]))[0, 0].tolist()
        candidates = torch.tensor(venues[None], device=self.device)
        generated_venues = extracted.venues[0, 0].tolist()

        explanations = []
        for venue, score, distance_score in zip(
            venues.tolist(),
            self.score(state, candidates)[0, 0].tolist(),
            self._score_distance(state, candidates)[0].tolist(),
            strict=True,
        ):
            explanation = (
                _attribute_features(
                    extracted, generated_venues.index(venue), contributions[generated_venues.index(venue)]
                )
                if venue in generated_venues
                else Explanation({"distance": distance_score}, {}, {})
            )
            explanation.terms["taste and context"] = score - sum(explanation.terms.values())
            explanations.append(explanation)
        return explanations

    def _extract_features(self, sequences: SequenceBatch, is_traced: bool = False) -> FeatureBatch:
        """Generate the candidates and their raw features. With `is_traced`, record the source of each count."""
        return extract_stgcan_plus_features(
            sequences, self.settings.counted_history, self.settings.own_places, self.settings.new_places, is_traced
        )

    def _compute_attention_feature(
        self, query_vector: Tensor, category_vectors: Tensor, history: EncodedHistory, batch: Interaction
    ) -> Tensor:
        """Return the log-scaled A(p) [B, Q, R]: STGCAN's α, summed over the visits to each generated candidate."""
        assert self.visit_attention is not None
        keys = history.step_vectors + category_vectors + self.clock(batch["past_week_s"] % DAY_S // HOUR_S)
        keys = keys + nn.functional.pad(self.predecessor(keys[:, :-1]), (0, 0, 1, 0))
        _, venue_attention = self.visit_attention(query_vector, keys, history.causal_mask, history.time_slope, batch)
        last_step = batch["last_visit_step"]
        visited_index = batch["visited_index"].gather(1, last_step.flatten(1).clamp(min=0)).view_as(last_step)
        attention = venue_attention.gather(2, visited_index) * (last_step >= 0)
        return LOG_SCALE * ((ATTENTION_SCALE * attention + LOG_OFFSET) / LOG_REFERENCE).log()

    def _score_preference(self, user_vector: Tensor, venues: Tensor) -> Tensor:
        """Return z·e_p + bias_p [N, C]."""
        return (
            compute_inner_products(user_vector[:, None], self.encoder.venues(venues))[:, 0]
            + self.venue_bias(venues)[..., 0]
        )

    def _score_distance(self, state: STGCANPlusState, venues: Tensor) -> Tensor:
        """Return the distance part of the fallback score [N, C]."""
        features = _compute_distance_features(self.scene.distances(state.anchors, venues))
        return (state.fallback_weights[:, None, 1:] @ features)[:, 0]

    def _score_fallback(self, state: STGCANPlusState, venues: Tensor) -> Tensor:
        """Return the scores [N, C] that `venues` have when they are not generated candidates."""
        intercept = state.fallback_weights[:, :1] + FALLBACK_SCORE_OFFSET
        return self._score_preference(state.user_vector, venues) + self._score_distance(state, venues) + intercept


def _compute_distance_features(anchor_km: Tensor) -> Tensor:
    """Return log distances [N, 3, C]: from both anchors on a scale of 100 m, and from the current venue on 3 km."""
    return apply_log1p(torch.cat([anchor_km * 10, anchor_km[:, :1] / 3], 1))


def _attribute_features(extracted: FeatureBatch, index: int, contributions: list[float]) -> Explanation:
    """Sum the feature `contributions` of candidate `index` by group, and divide them among the traced sources."""
    explanation = Explanation(defaultdict(float), defaultdict(float), defaultdict(float))
    for group, contribution in zip(FEATURE_GROUPS.values(), contributions, strict=True):
        explanation.terms[group] += contribution
    trace = extracted.trace  # Its columns are the venue, the feature column, the source and the weight.
    for _, column, source, weight in trace[(trace[:, 0] == extracted.venues[0, 0, index]) & (trace[:, 3] > 0)].tolist():
        total_weight = extracted.features[0, 0, index, int(column)].item() or 1
        # The columns before `went_next` sum over the user's own visits, and the later ones over other users.
        sources = explanation.visits if column < OUTGOING.went_next else explanation.others
        sources[int(source)] += contributions[int(column)] * weight / total_weight
    return explanation
