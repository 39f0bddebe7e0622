"""CountNet as a torch model, for training and for RecBole. `countnet/scorer.py` evaluates and serves its weights."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from recbole.data.interaction import Interaction
from torch import Tensor

from recbole_stgcan.config.model_settings import CountNetSettings
from recbole_stgcan.countnet.network import load_pretrained_weights
from recbole_stgcan.countnet.scorer import MIN_CANDIDATE_SCORE, CountNetScorer, extract_countnet_features
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.data.sequences import SequenceBatch
from recbole_stgcan.features.schema import COUNTNET_FEATURES, COUNTNET_QUERY_FEATURES
from recbole_stgcan.layers.count_network import CountNetwork, compute_candidate_loss
from recbole_stgcan.models.base import NextPlaceModel
from recbole_stgcan.ranking.fallback import FALLBACK_SCORE


@dataclass
class CandidateScores:
    """The last venue [B, 1], the candidates [B, C] and their scores [B, C]."""

    last_venue: Tensor
    venues: Tensor
    scores: Tensor


class CountNet(NextPlaceModel):
    """A ranker of count features, which starts from the pretrained weights."""

    trains_on_every_step = False  # features are extracted for each query, so a shared sequence would save nothing
    uses_target_time = True
    has_expensive_batches = True
    is_pretrained = True
    settings: CountNetSettings

    def __init__(self, settings: CountNetSettings, training: Dataset) -> None:
        super().__init__(settings, training)
        weights = load_pretrained_weights()
        self.network = CountNetwork(
            len(COUNTNET_FEATURES), len(COUNTNET_QUERY_FEATURES), width=len(weights["first.weight"])
        )
        self.network.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})

    def create_scorer(self, thread_count: int | None = None) -> CountNetScorer:
        """Export the current weights to the NumPy scorer."""
        weights = {name: tensor.cpu().numpy() for name, tensor in self.network.state_dict().items()}
        return CountNetScorer(self.settings, weights, thread_count or torch.get_num_threads())

    def extra_inputs(self, windows: SequenceBatch) -> dict[str, np.ndarray]:
        """Add the candidates and their features to a batch."""
        batch = extract_countnet_features(self.settings, windows, windows.eligibility)
        return {"candidates": batch.venues, "features": batch.features, "query_features": batch.query_features}

    def calculate_loss(self, batch: Interaction) -> Tensor:
        """Return the cross-entropy over the candidates and one class for any other venue."""
        return compute_candidate_loss(self._run_network(batch), batch["candidates"], batch["target_venue"][:, 0])

    def encode(self, batch: Interaction) -> CandidateScores:
        """Score the candidates."""
        scores = self._run_network(batch)[:, :-1].clip(MIN_CANDIDATE_SCORE, 0)
        return CandidateScores(batch["item_id_list"].gather(1, batch["asked"]), batch["candidates"], scores)

    def score(self, state: CandidateScores, candidates: Tensor) -> Tensor:
        """Look up the scores of `candidates`. Other venues get the distance fallback."""
        is_scored, column = (candidates[:, :, None] == state.venues[:, None]).max(2)
        return torch.where(is_scored, state.scores.gather(1, column), self._score_fallback(state, candidates))[:, None]

    def score_all_venues(self, state: CandidateScores, batch: Interaction) -> Tensor:
        """Return the scores of all venues, which RecBole's `full_sort_predict` requires."""
        return self.score_venues_in_chunks(batch, partial(self._score_fallback, state)).scatter_(
            1, state.venues, state.scores
        )

    def _run_network(self, batch: Interaction) -> Tensor:
        return self.network(batch["features"], batch["query_features"], batch["candidates"] > 0)

    def _score_fallback(self, state: CandidateScores, venues: Tensor) -> Tensor:
        return self.scene.distances(state.last_venue, venues)[:, 0].log1p_().neg_().add_(FALLBACK_SCORE)
