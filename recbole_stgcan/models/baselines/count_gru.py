"""CountGRU: a GRU with two score terms that the published baselines lack, the distance and the user's visit count."""

from dataclasses import dataclass

import numpy as np
from recbole.data.interaction import Interaction
from torch import Tensor, nn

from recbole_stgcan.config.model_settings import RecurrentSettings
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.data.sequences import SequenceBatch
from recbole_stgcan.data.units import HOUR_S, WEEK_HOURS
from recbole_stgcan.layers.basics import Dropout, Table, VenueHead, apply_log1p, at_steps, build_causal_mask
from recbole_stgcan.layers.geometry import GAP_BUCKET_COUNT, bucketize_query_gaps
from recbole_stgcan.layers.visited_venues import build_visited_venue_inputs, gather_candidate_values, sum_by_venue
from recbole_stgcan.models.sampled import ConfigurableLossModel

DISTANCE_SCALE_KM = 0.3


@dataclass
class CountGRUState:
    """Encoded queries of `CountGRU`."""

    hidden: Tensor  # [B, Q, H]
    last_venue: Tensor  # [B, Q]
    distance_weight: Tensor  # [B, Q, 1]
    visited_venues: Tensor  # [B, D]
    count_term: Tensor  # [B, Q, D]


class CountGRU(ConfigurableLossModel):
    """GRU over the user, the venue, the hour of the query and the time gap.

    Attributes:
        gaps: Embedding of the bucketed time between a visit and its query.
        weights: Projection from the hidden state to the weights of the distance term and of the count term.
    """

    uses_target_time = True
    requires_user_embedding = True
    settings: RecurrentSettings

    def __init__(self, settings: RecurrentSettings, training_data: Dataset) -> None:
        super().__init__(settings, training_data)
        self.users = Table(self.scene.users, settings.embedding_size, std=0.1)
        self.venues = Table(self.scene.venues, settings.embedding_size, std=0.1)
        self.query_hours = Table(WEEK_HOURS, settings.embedding_size, std=0.1)
        self.gaps = Table(GAP_BUCKET_COUNT, settings.embedding_size, std=0.1)
        self.rnn = nn.GRU(settings.embedding_size, settings.hidden_size, batch_first=True)
        self.dropout = Dropout(settings.dropout_prob)
        self.head = VenueHead(settings.hidden_size, self.scene.venues)
        self.weights = nn.Linear(settings.hidden_size, 2)
        nn.init.ones_(self.weights.bias)

    def extra_inputs(self, sequences: SequenceBatch) -> dict[str, np.ndarray]:
        """Return the distinct venues of each sequence, and each step's index among them."""
        return build_visited_venue_inputs(sequences)

    def encode(self, batch: Interaction) -> CountGRUState:
        """Run the GRU, and count the visits to each venue up to each query step."""
        history = batch["item_id_list"]
        visit_vectors = self.dropout(self.users(self.user_dropout(batch["user_id"]))[:, None] + self.venues(history))
        time_vectors = self.query_hours(batch["query_week_s"] // HOUR_S) + self.gaps(bucketize_query_gaps(batch))
        hidden = at_steps(self.rnn(visit_vectors + time_vectors)[0], batch["asked"])
        distance_weight, count_weight = self.weights(hidden).split(1, -1)
        visit_counts = sum_by_venue((build_causal_mask(batch["asked"], history.shape[1]) == 0).to(hidden.dtype), batch)
        return CountGRUState(
            hidden=self.dropout(hidden),
            last_venue=at_steps(history, batch["asked"]),
            distance_weight=distance_weight,
            visited_venues=batch["places"],
            count_term=count_weight * visit_counts.log1p(),
        )

    def score(self, state: CountGRUState, candidates: Tensor) -> Tensor:
        """Return the output layer's logits [B, Q, C] plus the distance and count terms."""
        log_distance = apply_log1p(self.scene.distances(state.last_venue, candidates).div_(DISTANCE_SCALE_KM))
        count_term = gather_candidate_values(state.count_term, state.visited_venues, candidates)
        return self.head(state.hidden, candidates) - state.distance_weight * log_distance + count_term

    def count_floats_per_score(self, batch: Interaction) -> int:
        """Return the temporary memory of `score` for one query and one candidate, in floats."""
        return 4
