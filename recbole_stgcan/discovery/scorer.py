"""The scorer of discovery. docs/models/discovery.md describes the model."""

from copy import copy
from typing import Any, Self

import numpy as np

from recbole_stgcan.candidates.extraction import FeatureBatch
from recbole_stgcan.config.model_settings import CountNetSettings
from recbole_stgcan.countnet.scorer import MIN_CANDIDATE_SCORE, CountNetScorer
from recbole_stgcan.data.log_end import estimate_log_end, find_last_visit_times
from recbole_stgcan.data.sequences import SequenceBatch
from recbole_stgcan.discovery.explanations import DiscoveryExplainer
from recbole_stgcan.discovery.extraction import extract_discovery_features
from recbole_stgcan.discovery.network import Weights, compute_log_hazards, compute_visit_probabilities
from recbole_stgcan.index.eligibility import Eligibility
from recbole_stgcan.index.events import EventIndex
from recbole_stgcan.index.interaction_index import get_index_view
from recbole_stgcan.ranking.filters import Filters
from recbole_stgcan.ranking.scorer import ScoredItems, validate_scores


class DiscoveryScorer(CountNetScorer):
    """Scores unvisited venues by the log-probability of a first visit. It batches queries as CountNet does.

    No filter changes the score of a venue. Rank with `Filters(new_only=True)`, which keeps visited venues out of the
    distance fallback.

    Args:
        settings: CountNet's settings.
        weights: The network's weights, keyed as in `DiscoveryNetwork.state_dict`.
        within_days: The length of the period after the query time, from 1 to 90 days.
        thread_count: The number of batches that run concurrently, or None for one on each available core.
    """

    def __init__(
        self, settings: CountNetSettings, weights: Weights, within_days: int, thread_count: int | None = None
    ) -> None:
        # The query time starts the period, so it applies even if the next-visit weights were trained without it.
        super().__init__(settings.model_copy(update={"target_time": True}), weights, thread_count)
        self.within_days = within_days

    def with_period(self, within_days: int) -> Self:
        """Return a scorer with the same weights for another value of `within_days`."""
        scorer = copy(self)
        scorer.within_days = within_days
        return scorer

    def extract_features(self, sequences: SequenceBatch, eligibility: Eligibility, filters: Filters) -> FeatureBatch:
        """Summarize the unfiltered candidates, and return the explicit candidates or those that pass the filters."""
        view = get_index_view(sequences.eligibility, sequences.split)
        queries = sequences.query_rows[:, 0], _get_events_as_of(view.events, sequences), sequences.catalog_as_of_s[:, 0]
        if filters.candidates is not None:
            return extract_discovery_features(view, *queries, explicit_candidates=filters.candidates)
        spatial_index = None if eligibility is sequences.eligibility else eligibility.spatial_index
        return extract_discovery_features(view, *queries, spatial_index, filters.max_chord_km)

    def score_candidates(self, features: FeatureBatch) -> ScoredItems:
        """Return the log-probability of a first visit to each candidate within `within_days` days."""
        log_hazards = validate_scores(compute_log_hazards(self._weights, features.features, features.query_features))
        probabilities = compute_visit_probabilities(log_hazards, self.within_days)
        scores = np.log(np.maximum(probabilities, np.exp(np.float32(MIN_CANDIDATE_SCORE))))
        scores[features.venues == 0] = -np.inf
        return ScoredItems(scores, features.venues)

    def explain_venues(self, sequences: SequenceBatch, venues: np.ndarray) -> list[dict[str, Any]]:
        """Return sentences about each venue."""
        events = get_index_view(sequences.eligibility, sequences.split).events
        explainer = DiscoveryExplainer(sequences, events, int(_get_events_as_of(events, sequences)[0]))
        return [{"reasons": explainer.explain_venue(venue)} for venue in venues]


def _get_events_as_of(events: EventIndex, sequences: SequenceBatch) -> np.ndarray:
    """Return each query's time [B], limited to just after the end of the log or the user's own last visit.

    Without the limit, every user and venue of an old log would look inactive.
    """
    end_s = estimate_log_end(find_last_visit_times(events.user_by_time, events.sorted_time_s))
    last_s = sequences.checkins.time_s[sequences.query_rows[:, 0]]
    return np.minimum(sequences.catalog_as_of_s[:, 0], np.maximum(last_s, end_s) + 1)
