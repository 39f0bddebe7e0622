"""The ranking pipeline: generate candidates, extract features, score, filter, and select the top k."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from tqdm import tqdm

from recbole_stgcan.data.arrays import compute_run_positions
from recbole_stgcan.data.interactions import Split
from recbole_stgcan.data.queries import QueryBatch
from recbole_stgcan.data.sequences import SequenceBatch, get_history_ranges
from recbole_stgcan.index.eligibility import Eligibility
from recbole_stgcan.ranking.category_cap import CategoryCap
from recbole_stgcan.ranking.fallback import rank_fallback_targets, score_fallback_venues
from recbole_stgcan.ranking.filters import Filters
from recbole_stgcan.ranking.scorer import ScoredItems, Scorer

MAX_PAGE_SIZE = 1024  # pages under `max_per_category` grow up to this size


class RankedItems(NamedTuple):
    """Recommendations as flat columns, sorted by query and then by rank."""

    query: np.ndarray
    venue: np.ndarray
    score: np.ndarray

    def take_rows(self, rows: np.ndarray) -> RankedItems:
        """Return the rows that an index array or a mask selects."""
        return RankedItems(self.query[rows], self.venue[rows], self.score[rows])


@dataclass(frozen=True)
class TargetRanks:
    """The rank of each query's target, from 1. A miss has an infinite rank.

    Attributes:
        rank: [Q] the rank among all eligible venues.
        novel_rank: [Q] the rank among unvisited venues, or 0 if the target is a repeat visit.
        top_venues: [Q, k] the best venues, padded with 0.
        top_probability: [Q] the probability of the best venue, if the scorer has probabilities.
    """

    rank: np.ndarray
    novel_rank: np.ndarray
    top_venues: np.ndarray
    top_probability: np.ndarray | None

    @classmethod
    def create_misses(cls, is_repeat: np.ndarray, k: int, has_probabilities: bool = False) -> Self:
        """Return ranks in which every query is a miss. `is_repeat` [Q] marks the targets that were visited before."""
        count = len(is_repeat)
        top_probability = np.zeros(count) if has_probabilities else None
        return cls(
            np.full(count, np.inf), np.where(is_repeat, 0, np.inf), np.zeros((count, k), np.int32), top_probability
        )


@dataclass(frozen=True)
class Pipeline:
    """Ranks venues for queries. Serving runs it on live queries, and evaluation on historical queries.

    A scorer is bound to one snapshot at a time, so pipelines that share a scorer must not run concurrently.

    Attributes:
        scorer: The model.
        eligibility: Which venues may be recommended to whom. It refers to the snapshot.
        split: The last split whose rows the queries may read.
    """

    scorer: Scorer
    eligibility: Eligibility
    split: Split = Split.LATER

    def recommend_top_k(self, queries: QueryBatch, k: int, filters: Filters, offset: int = 0) -> RankedItems:
        """Rank the eligible venues that pass `filters`, and return the ranks `offset` + 1 to `offset` + `k`.

        The ordering does not depend on `k` or `offset`. Ties go to the lower venue id.
        """
        eligibility = self.eligibility.restrict_to_categories(filters.categories)
        depth = min(offset + k, len(eligibility.snapshot.venue_table))
        select = _select_capped_top_k if filters.max_per_category else _select_top_k

        def select_batch(indices: np.ndarray, sequences: SequenceBatch, items: ScoredItems) -> RankedItems:
            ranked = select(eligibility, filters, sequences, items, depth)
            query, venue, score = ranked.take_rows(compute_run_positions(ranked.query) >= offset) if offset else ranked
            return RankedItems(indices[query], venue, score)

        return _merge_by_query(self._run_batches(queries, filters, select_batch))

    def rank_targets(self, queries: QueryBatch, targets: np.ndarray, k: int = 0) -> TargetRanks:
        """Find the rank of each query's target. The scorer never receives the targets.

        Args:
            queries: The queries.
            targets: [Q] the target venues. One that is ineligible, or whose user is unsupported, is a miss.
            k: The number of top venues to keep. With 0, only `rank` is computed.
        """
        snapshot = self.eligibility.snapshot
        is_repeat = snapshot.checkins.has_visited(queries.last_row, targets)
        is_eligible = self.eligibility.compute_mask(targets, queries.last_row, self.get_catalog_times(queries))
        ranks = TargetRanks.create_misses(is_repeat, k, self.scorer.has_probabilities)
        selected = np.flatnonzero((is_eligible | bool(k)) & self.supports_queries(queries))

        def rank_batch(indices: np.ndarray, sequences: SequenceBatch, items: ScoredItems) -> None:
            indices = selected[indices]
            last_row = queries.last_row[indices]
            if k:
                query, venue, score = _select_top_k(self.eligibility, Filters(), sequences, items, k)
                position = compute_run_positions(query)
                ranks.top_venues[indices[query], position] = venue
                if ranks.top_probability is not None:
                    ranks.top_probability[indices[query[position == 0]]] = np.exp(score[position == 0])
            pivots = np.where(is_eligible[indices], targets[indices], ranks.top_venues[indices, 0] if k else 0)
            items.rescore_exactly(pivots[:, None])
            rank = rank_candidates(items, targets[indices])
            novel_rank = rank.copy()
            if k:
                items.apply_mask(Filters(new_only=True).compute_mask(snapshot, last_row, items.venues))
                novel_rank = rank_candidates(items, targets[indices])
            if items.venues is not None and len(rows := np.flatnonzero(is_eligible[indices] & np.isinf(rank))):
                rank[rows], novel_rank[rows] = rank_fallback_targets(
                    self.eligibility,
                    last_row[rows],
                    sequences.catalog_as_of_s[rows, 0],
                    items.venues[rows],
                    targets[indices[rows]],
                )
            ranks.rank[indices] = rank
            if k:
                ranks.novel_rank[indices] = np.where(is_repeat[indices], 0, novel_rank)
            progress.update(len(indices))

        is_hidden = not self.scorer.settings.show_progress or None  # None hides the bar unless stderr is a terminal
        with tqdm(total=len(selected), desc="ranking", unit="query", leave=False, disable=is_hidden) as progress:
            self._run_batches(queries.take_rows(selected), Filters(), rank_batch)
        return ranks

    def explain_venues(self, query: QueryBatch, venues: np.ndarray) -> list[dict[str, Any]]:
        """Return the explanation of each of `venues` for a single query."""
        return self.scorer.explain_venues(self.build_sequences(query), venues)

    def build_sequences(self, queries: QueryBatch) -> SequenceBatch:
        """Return the histories that `queries` may read, and bind the scorer to their snapshot."""
        settings = self.scorer.settings
        ranges = get_history_ranges(self.eligibility.snapshot.checkins, queries.last_row, settings.MAX_ITEM_LIST_LENGTH)
        self.scorer.bind_snapshot(self.eligibility.snapshot)
        return SequenceBatch(self.eligibility, self.split, settings.target_time, ranges, queries)

    def supports_queries(self, queries: QueryBatch) -> np.ndarray:
        """Return whether the scorer supports the user of each query."""
        self.scorer.bind_snapshot(self.eligibility.snapshot)
        return self.scorer.supports_users(self.eligibility.snapshot.checkins.user[queries.last_row])

    def get_catalog_times(self, queries: QueryBatch) -> np.ndarray:
        """Return the time [Q] as of which each query reads eligibility."""
        return queries.get_catalog_times(self.eligibility.snapshot.checkins, self.scorer.settings.target_time)

    def _run_batches[Result](
        self, queries: QueryBatch, filters: Filters, consume: Callable[[np.ndarray, SequenceBatch, ScoredItems], Result]
    ) -> list[Result]:
        """Score and filter the queries a batch at a time, and pass each batch to `consume`."""
        eligibility = self.eligibility.restrict_to_categories(filters.categories)

        def run_batch(indices: np.ndarray) -> Result:
            sequences = self.build_sequences(queries.take_rows(indices))
            items = self.scorer.score_candidates(self.scorer.extract_features(sequences, eligibility, filters))
            _apply_filters(eligibility, filters, sequences, items)
            return consume(indices, sequences, items)

        if not len(queries):
            return []
        return self.scorer.map_batches(run_batch, self.scorer.split_queries(eligibility.snapshot, queries, filters))


def _apply_filters(eligibility: Eligibility, filters: Filters, sequences: SequenceBatch, items: ScoredItems) -> None:
    last_row = sequences.query_rows[:, 0]
    if filters.overrides_policy:
        items.apply_mask(~eligibility.is_blocked[slice(None) if items.venues is None else items.venues])
    elif items.venues is None:
        eligibility.mask_scores(items.scores, last_row, sequences.catalog_as_of_s[:, 0])
    elif filters.candidates is not None:
        items.apply_mask(eligibility.compute_mask(items.venues, last_row[:, None], sequences.catalog_as_of_s))
    elif filters.categories is not None:  # candidate generation has applied the policy, but not to every filter
        items.apply_mask(~eligibility.is_blocked[items.venues])
    items.apply_mask(filters.compute_mask(eligibility.snapshot, last_row, items.venues))


def _merge_by_query(parts: list[RankedItems]) -> RankedItems:
    """Concatenate `parts` and sort the rows by query. The rows of one query keep their order."""
    ranked = RankedItems(*map(np.concatenate, zip(*parts, strict=True)))
    return ranked.take_rows(np.argsort(ranked.query, kind="stable"))


def _select_capped_top_k(
    eligibility: Eligibility, filters: Filters, sequences: SequenceBatch, items: ScoredItems, k: int
) -> RankedItems:
    """Return the top `k` of a batch under `filters.max_per_category`, by reading each ordering a page at a time.

    Each further page excludes the selected venues and the full categories, so that it starts with a selectable venue.
    """
    assert filters.max_per_category
    snapshot = eligibility.snapshot
    caps = [CategoryCap(snapshot.venue_table, filters.max_per_category, k) for _ in items.scores]
    pending = dict.fromkeys(range(len(caps)), filters)
    pages = []
    page_size = 4 * k
    while pending:
        page = _select_top_k(eligibility, filters, sequences, items, page_size, pending)
        bounds = page.query.searchsorted(np.arange(len(caps) + 1))
        for row in list(pending):
            row_filters = pending.pop(row)
            venues = page.venue[bounds[row] : bounds[row + 1]]
            selected = np.array(caps[row].select_venues(venues.tolist()), int)
            pages.append(page.take_rows(bounds[row] + selected))
            if not caps[row].missing_count or len(venues) < page_size:
                items.scores[row] = -np.inf
                continue
            excluded = venues[selected]
            pending[row] = replace(
                row_filters,
                excluded=excluded if row_filters.excluded is None else np.r_[row_filters.excluded, excluded],
                excluded_categories=filters.excluded_categories | caps[row].full_categories,
            )
            row_venues = None if items.venues is None else items.venues[row : row + 1]
            items.scores[
                row, ~pending[row].compute_mask(snapshot, sequences.query_rows[row, :1], row_venues)[0]
            ] = -np.inf
        page_size = min(4 * page_size, max(page_size, MAX_PAGE_SIZE))
    return _merge_by_query(pages)


def _select_top_k(
    eligibility: Eligibility,
    filters: Filters,
    sequences: SequenceBatch,
    items: ScoredItems,
    k: int,
    filters_by_row: Mapping[int, Filters] | None = None,
) -> RankedItems:
    """Return the top `k` of a batch. The distance fallback fills the lists that have too few candidates.

    If `filters_by_row` is given, the fallback fills only its rows, each under its own filters.
    """
    kth_scores = items.find_kth_scores(min(k, items.scores.shape[1]))
    query, column = find_scores_at_least(items.scores, kth_scores)
    parts = [(query, column if items.venues is None else items.venues[query, column], items.scores[query, column])]
    if items.venues is not None and filters.candidates is None:
        for row in np.flatnonzero(np.bincount(query, minlength=len(kth_scores)) < k).tolist():
            if filters_by_row is not None and row not in filters_by_row:
                continue
            venues, scores = score_fallback_venues(
                eligibility,
                filters_by_row[row] if filters_by_row else filters,
                sequences.query_rows[row, 0],
                sequences.catalog_as_of_s[row, 0],
                items.venues[row],
                k,
            )
            parts.append((np.full(len(venues), row), venues, scores))
    query, venue, score = map(np.concatenate, zip(*parts, strict=True))
    order = np.lexsort((eligibility.snapshot.venue_table.ids.sort_rank[venue], -score, query))
    order = order[compute_run_positions(query[order]) < k]
    return RankedItems(query[order], venue[order], score[order])


def find_scores_at_least(scores: np.ndarray, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns of the finite `scores` [B, C] that reach the `thresholds` [B] of their row."""
    thresholds = np.maximum(thresholds, np.finfo(thresholds.dtype).min)
    return np.divmod(np.flatnonzero(scores >= thresholds[:, None]), scores.shape[1])


def rank_candidates(items: ScoredItems, targets: np.ndarray) -> np.ndarray:
    """Return each target's rank among the candidates, or infinity if it is not one or has been filtered out.

    Ties go to the lower venue index, which in an evaluated snapshot is the lower id.
    """
    scores = items.scores
    columns = targets
    if items.venues is not None:
        scores = np.take_along_axis(scores, items.venues.argsort(axis=1), axis=1)
        scores = np.pad(scores, ((0, 0), (0, 1)), constant_values=-np.inf)
        is_candidate = (items.venues == targets[:, None]).any(axis=1)
        columns = np.where(is_candidate, (items.venues < targets[:, None]).sum(axis=1), -1)
    return np.array(
        [
            1 + np.count_nonzero(row[:column] >= row[column]) + np.count_nonzero(row[column:] > row[column])
            if row[column] > -np.inf
            else np.inf
            for row, column in zip(scores, columns, strict=True)
        ],
        float,
    )
