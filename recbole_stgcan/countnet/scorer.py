"""CountNet's scorer. docs/models/countnet.md describes the model."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import batched
from typing import Any

import numpy as np

from recbole_stgcan.candidates.countnet import CANDIDATE_COUNT
from recbole_stgcan.candidates.extraction import FeatureBatch, build_query_arrays
from recbole_stgcan.config.model_settings import CountNetSettings
from recbole_stgcan.countnet.cold_start import (
    VISITED_VENUE_WEIGHT,
    compute_cold_start_weights,
    find_cold_start_venues,
    get_first_visit_times,
)
from recbole_stgcan.countnet.explanations import TextExplainer
from recbole_stgcan.countnet.network import compute_log_probabilities
from recbole_stgcan.countnet.parallel import extract_log_features
from recbole_stgcan.data.log_end import estimate_log_end, find_last_visit_times
from recbole_stgcan.data.queries import QueryBatch
from recbole_stgcan.data.sequences import SequenceBatch
from recbole_stgcan.data.snapshot import Snapshot
from recbole_stgcan.data.units import compute_week_seconds
from recbole_stgcan.features.query import QueryArrays
from recbole_stgcan.index.eligibility import Eligibility
from recbole_stgcan.index.events import EventIndex
from recbole_stgcan.index.interaction_index import get_index_view
from recbole_stgcan.ranking.fallback import FALLBACK_SCORE
from recbole_stgcan.ranking.filters import Filters
from recbole_stgcan.ranking.scorer import ScoredItems, Scorer, validate_scores

QUERIES_PER_BATCH = 96  # their features stay in the CPU cache
MAX_EXPLICIT_CANDIDATES_PER_BATCH = 1 << 14
MIN_CANDIDATE_SCORE = FALLBACK_SCORE + 1
UNASSIGNED_PROBABILITY = 1e-5  # exceeds float32 rounding plus the total of the distance fallback


@dataclass(frozen=True, kw_only=True)
class ColdStartFeatureBatch(FeatureBatch):
    """A batch with cold-start venues, which the network does not score. A column of `venues` has 0 in their place.

    Attributes:
        cold_start_venues: [B, N] distinct venues without visits, padded with 0.
        cold_start_weights: [B, N] their prior weights, or 0 for padding.
        unfiltered_count: The number of leading cold-start columns that do not depend on the filters.
    """

    cold_start_venues: np.ndarray
    cold_start_weights: np.ndarray
    unfiltered_count: int


class CountNetScorer(Scorer[FeatureBatch]):
    """Scores a candidate set for each query, with no torch.

    Args:
        settings: The model's settings.
        weights: The network's weights, keyed as in `CountNetwork.state_dict`.
        thread_count: The number of batches that run concurrently, or None for one on each available core.
    """

    settings: CountNetSettings
    has_probabilities = True
    needs_query_time = False
    supports_appends = True
    supports_explanations = True

    def __init__(
        self, settings: CountNetSettings, weights: Mapping[str, np.ndarray], thread_count: int | None = None
    ) -> None:
        self.settings = settings
        self._weights = weights
        self._thread_count = thread_count or os.process_cpu_count() or 1

    def split_queries(self, snapshot: Snapshot, queries: QueryBatch, filters: Filters) -> list[np.ndarray]:
        """Group users who are near each other, since they read the same parts of the index."""
        order = np.argsort(snapshot.venue_table.latitude[snapshot.checkins.venue[queries.last_row]])
        size = QUERIES_PER_BATCH
        if filters.candidates is not None:
            size = min(size, MAX_EXPLICIT_CANDIDATES_PER_BATCH // (len(filters.candidates) + 1) + 1)
        return [order[start : start + size] for start in range(0, len(order), size)]

    def map_batches[Result](self, run_batch: Callable[[np.ndarray], Result], batches: list[np.ndarray]) -> list[Result]:
        """Run whole batches in parallel, which uses the cores better than parallel matrix products do."""
        if len(batches) == 1:
            return [run_batch(batches[0])]
        from threadpoolctl import threadpool_limits

        with threadpool_limits(1, "blas"), ThreadPoolExecutor(self._thread_count) as pool:
            # The first batch runs alone, since it builds the indexes that all batches share.
            return [run_batch(batches[0]), *pool.map(run_batch, batches[1:])]

    def extract_features(self, sequences: SequenceBatch, eligibility: Eligibility, filters: Filters) -> FeatureBatch:
        """Generate the unfiltered candidates, followed by the explicit ones or by those that pass the filters."""
        # Full batches already run concurrently with each other.
        thread_count = self._thread_count if len(sequences.ranges) < QUERIES_PER_BATCH else 1
        base = extract_countnet_features(self.settings, sequences, sequences.eligibility, thread_count)
        extras = []
        if filters.candidates is not None:
            chunks = batched(filters.candidates, CANDIDATE_COUNT, strict=False)
            extras = [
                extract_countnet_features(self.settings, sequences, eligibility, explicit_candidates=chunk)
                for chunk in chunks
            ]
        elif filters.categories is not None or filters.radius_km:
            extras = [
                extract_countnet_features(self.settings, sequences, eligibility, max_distance_km=filters.max_chord_km)
            ]
        if extras:
            venues = np.hstack([extra.venues for extra in extras])
            is_kept = ~(venues[:, :, None] == base.venues[:, None]).any(2)
            if not filters.overrides_policy:  # A venue that is ineligible for this user must not affect their scores.
                is_kept &= eligibility.compute_mask(venues, sequences.query_rows, sequences.catalog_as_of_s)
            features = np.hstack([base.features, *(extra.features for extra in extras)])
            base = FeatureBatch(np.hstack([base.venues, venues * is_kept]), features, base.query_features)
        return _separate_cold_start_venues(self.settings, base, sequences, eligibility, filters)

    def score_candidates(self, features: FeatureBatch) -> ScoredItems:
        """Return log-probabilities. Those of the unfiltered candidates do not depend on the filters.

        The network normalises over the unfiltered candidates and one class for any other venue. The nearest cold-start
        venues get a part of that class's probability. The venues that a filter or a candidate list adds keep their
        own estimates if those fit into the remainder, and are otherwise scaled down by a common factor.
        """
        venues = features.venues
        scores = validate_scores(
            compute_log_probabilities(
                self._weights, features.features, features.query_features, venues > 0, CANDIDATE_COUNT
            )
        )
        has_cold_start = isinstance(features, ColdStartFeatureBatch)
        if has_cold_start or venues.shape[1] > CANDIDATE_COUNT:
            venues, scores = _share_remaining_probability(features, scores)
        scores = scores.clip(MIN_CANDIDATE_SCORE, 0)
        scores[venues == 0] = -np.inf
        return ScoredItems(scores, venues)

    def explain_venues(self, sequences: SequenceBatch, venues: np.ndarray) -> list[dict[str, Any]]:
        """Return sentences about each venue."""
        explainer = TextExplainer(sequences)
        return [{"reasons": explainer.explain_venue(venue)} for venue in venues]


def extract_countnet_features(
    settings: CountNetSettings,
    sequences: SequenceBatch,
    eligibility: Eligibility,
    thread_count: int = 1,
    **candidate_options: Any,
) -> FeatureBatch:
    """Generate CountNet's candidates, and extract their log-scaled features.

    Args:
        settings: The model's settings.
        sequences: The queries' histories. In training, a share `share_without_time` of the queries has no time.
        eligibility: The venues from which candidates are drawn.
        thread_count: The maximum number of threads.
        **candidate_options: A maximum distance, or explicit candidates.
    """
    index = get_index_view(eligibility, sequences.split)
    queries = build_countnet_queries(settings, sequences, index.events, **candidate_options)
    return extract_log_features(index, queries, settings.counted_history, thread_count)


def build_countnet_queries(
    settings: CountNetSettings, sequences: SequenceBatch, events: EventIndex, **candidate_options: Any
) -> QueryArrays:
    """Return the times of each query, in the form that the kernels read. See `extract_countnet_features`."""
    last_row = sequences.query_rows[:, 0]
    last_s = sequences.checkins.time_s[last_row]
    catalog_as_of_s = sequences.catalog_as_of_s[:, 0]
    if sequences.queries is None:  # seeded by the batch, since any thread may build it
        is_time_hidden = np.random.default_rng(last_row[:4]).random(len(last_row)) < settings.share_without_time
        catalog_as_of_s = np.where(is_time_hidden, last_s, catalog_as_of_s)
    else:
        is_time_hidden = sequences.queries.is_live_query
    if sequences.queries is not None and sequences.has_target_time and not is_time_hidden.any():
        # The common case of serving needs no array over the steps of the histories.
        time_s = sequences.queries.time_s
        week_s = compute_week_seconds(time_s, sequences.queries.offset_min)
    else:
        time_s = np.where(is_time_hidden, last_s, sequences.query_s[:, -1])
        week_s = np.where(is_time_hidden, sequences.checkins.week_s[last_row], sequences.query_week_s[:, -1])
    events_as_of_s = time_s
    if sequences.queries is not None and is_time_hidden.any():
        # The present is just after the end of the log. If the user's own visit is later, it is that visit's time.
        end_s = estimate_log_end(find_last_visit_times(events.user_by_time, events.sorted_time_s))
        events_as_of_s = np.where(is_time_hidden & (time_s < end_s), end_s + 1, time_s)
    has_time = sequences.has_target_time & ~is_time_hidden
    return build_query_arrays(last_row, has_time, time_s, week_s, events_as_of_s, catalog_as_of_s, **candidate_options)


def _separate_cold_start_venues(
    settings: CountNetSettings,
    batch: FeatureBatch,
    sequences: SequenceBatch,
    eligibility: Eligibility,
    filters: Filters,
) -> FeatureBatch:
    """Remove the venues without visits from `batch`, and list them after the nearest public ones without visits."""
    table = sequences.snapshot.venue_table
    if filters.candidates is None and not table.public.any():
        return batch
    view = get_index_view(eligibility, sequences.split)
    as_of_s = build_countnet_queries(settings, sequences, view.events).events_as_of_s
    origins = sequences.checkins.venue[sequences.query_rows[:, 0]]
    is_cold = (get_first_visit_times(view.events, batch.venues) >= as_of_s[:, None]) & (batch.venues > 0)
    # The protocols from papers rank venues before their first visit, and their stored results must not change.
    is_cold[:, :CANDIDATE_COUNT] &= table.public[batch.venues[:, :CANDIDATE_COUNT]]
    is_cold[is_cold] = ~sequences.checkins.has_visited(
        sequences.query_rows[is_cold.nonzero()[0], 0], batch.venues[is_cold]
    )
    venues = batch.venues * ~is_cold
    lists = [find_cold_start_venues(view.interaction_index, sequences.eligibility, origins, as_of_s)]
    if filters.candidates is not None:
        lists.append((batch.venues * is_cold)[:, is_cold.any(0)])
        lists[1] *= np.isin(lists[1], filters.candidates)
    elif filters.categories is not None:
        lists.append(find_cold_start_venues(view.interaction_index, eligibility, origins, as_of_s))
    cold_venues = np.hstack(lists)
    if not cold_venues.size and not is_cold.any():
        return batch
    unfiltered_count = lists[0].shape[1]
    added = cold_venues[:, unfiltered_count:]
    added *= ~(added[:, :, None] == lists[0][:, None]).any(2)
    cold_venues *= ~(cold_venues[:, :, None] == venues[:, None, :CANDIDATE_COUNT]).any(2)
    extras = venues[:, CANDIDATE_COUNT:]
    extras *= ~(extras[:, :, None] == lists[0][:, None]).any(2)
    return ColdStartFeatureBatch(
        venues,
        batch.features,
        batch.query_features,
        cold_start_venues=cold_venues,
        cold_start_weights=compute_cold_start_weights(table, origins, cold_venues) * (cold_venues > 0),
        unfiltered_count=unfiltered_count,
    )


def _share_remaining_probability(batch: FeatureBatch, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return all venues of `batch` and their log-probabilities, given the network's `scores`."""
    venues = batch.venues
    probabilities = np.exp(scores.clip(max=0), dtype=float) * (venues > 0)
    remainder = np.maximum(1 - UNASSIGNED_PROBABILITY - probabilities[:, :CANDIDATE_COUNT].sum(1, keepdims=True), 0)
    is_added = np.arange(venues.shape[1]) >= CANDIDATE_COUNT
    if isinstance(batch, ColdStartFeatureBatch):
        weights = batch.cold_start_weights
        unit = remainder / (VISITED_VENUE_WEIGHT + weights[:, : batch.unfiltered_count].sum(1, keepdims=True))
        remainder = VISITED_VENUE_WEIGHT * unit
        venues = np.hstack([venues, batch.cold_start_venues])
        probabilities = np.hstack([probabilities, unit * weights])
        is_added = np.r_[is_added, np.arange(weights.shape[1]) >= batch.unfiltered_count]
    total = probabilities[:, is_added].sum(1, keepdims=True)
    probabilities[:, is_added] *= np.divide(remainder, total, out=np.ones_like(total), where=total > remainder)
    with np.errstate(divide="ignore"):
        other_scores = np.log(probabilities[:, CANDIDATE_COUNT:])
    return venues, np.hstack([scores[:, :CANDIDATE_COUNT], other_scores], dtype=scores.dtype)
