"""The scorer of a torch model, whose candidates are all venues."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from recbole.data.interaction import Interaction
from torch import Tensor

from recbole_stgcan.data.arrays import compute_run_positions
from recbole_stgcan.data.queries import REQUEST_VENUE, QueryBatch
from recbole_stgcan.data.sequences import SequenceBatch, get_history_ranges
from recbole_stgcan.data.snapshot import Snapshot
from recbole_stgcan.data.units import format_local_times
from recbole_stgcan.index.eligibility import Eligibility
from recbole_stgcan.layers.chunks import get_floats_per_chunk
from recbole_stgcan.models.explanation import Explainable, Explanation
from recbole_stgcan.ranking.filters import Filters
from recbole_stgcan.ranking.pipeline import find_scores_at_least
from recbole_stgcan.ranking.scorer import ScoredItems, Scorer, validate_scores
from recbole_stgcan.threads import map_in_threads, use_torch_threads

if TYPE_CHECKING:
    from recbole_stgcan.models.base import NextPlaceModel

STEPS_PER_BATCH = 1 << 15
SCORES_PER_BATCH = 1 << 24
MIN_FLOATS_FOR_PRUNING = 1 << 22  # a smaller batch is scored faster than it is bounded
MAX_RESCORED_ITEMS = 1 << 21  # bounds the memory when pruning removes few venues
CHUNK_SIZE = 128  # the candidates of one query that are rescored together
BOUND_TOLERANCE = 1e-3  # how far float32 rounding may put a score above its upper bound
MAX_EXPLAINED_VISITS = 3


class TorchScorer(Scorer[Interaction]):
    """Adapts a `NextPlaceModel` to the ranking pipeline.

    Args:
        model: The model.
        thread_count: The number of torch threads, or None to keep the current number.
    """

    def __init__(self, model: NextPlaceModel, thread_count: int | None = None) -> None:
        self.model = model
        self.settings = model.settings
        self.supports_explanations = isinstance(model, Explainable)
        self._thread_count = thread_count

    def split_queries(self, snapshot: Snapshot, queries: QueryBatch, filters: Filters) -> list[np.ndarray]:
        """Group histories of similar length, which minimises padding."""
        max_query_count = max(1, min(self.settings.eval_batch_size, SCORES_PER_BATCH // len(snapshot.venue_table)))
        ranges = get_history_ranges(snapshot.checkins, queries.last_row, self.settings.MAX_ITEM_LIST_LENGTH)
        return ranges.split_into_batches(STEPS_PER_BATCH, max_query_count)

    def map_batches[Result](self, run_batch: Callable[[np.ndarray], Result], batches: list[np.ndarray]) -> list[Result]:
        """Run the batches in sequence, since torch parallelises each, or in threads if Numba does much of the work."""
        with use_torch_threads(self._thread_count):
            if not (self.model.uses_kernels or self.model.has_expensive_batches):
                return [run_batch(batch) for batch in batches]
            return map_in_threads(run_batch, batches)

    def extract_features(self, sequences: SequenceBatch, eligibility: Eligibility, filters: Filters) -> Interaction:
        """Build the model's input batch."""
        return self.model.build_batch(sequences)

    def score_candidates(self, features: Interaction) -> ScoredItems:
        """Score every venue."""
        return DenseScores(self.model, features)

    @torch.no_grad()
    def explain_venues(self, sequences: SequenceBatch, venues: np.ndarray) -> list[dict[str, Any]]:
        """Return the score's terms and the user's most influential visits. Other users are only counted."""
        assert isinstance(self.model, Explainable)
        return [_format_explanation(each, sequences.snapshot) for each in self.model.explain_scores(sequences, venues)]

    def bind_snapshot(self, snapshot: Snapshot) -> None:
        """Map the snapshot's indices to embedding rows, and switch the model to evaluation mode."""
        self.model.bind_snapshot(snapshot)
        if self.model.training:
            self.model.eval()

    def supports_users(self, users: np.ndarray) -> np.ndarray:
        """Return false for unknown users if the model has no trained out-of-vocabulary row."""
        return self.model.supports_users(users)

    def remove_users(self, user_ids: list[str]) -> None:
        """Map the deleted users to the out-of-vocabulary row."""
        self.model.scene.users.mask_ids(user_ids)


class DenseScores(ScoredItems):
    """The scores [B, venues] of a torch model.

    If the model provides upper bounds, `scores` starts with those, and only entries that can change a ranking are
    rescored exactly.
    """

    @torch.inference_mode()
    def __init__(self, model: NextPlaceModel, batch: Interaction) -> None:
        batch = model.move_batch_to_device(batch)
        self._model = model
        self._state = model.encode(batch)
        self._floats_per_score = model.count_floats_per_score(batch)
        is_large = len(batch) * model.n_items * self._floats_per_score > MIN_FLOATS_FOR_PRUNING
        upper_bounds = model.score_ceilings(self._state, batch) if is_large else None
        self.is_exact = upper_bounds is None
        scores = model.score_all_venues(self._state, batch) if upper_bounds is None else upper_bounds
        validate_scores(scores[:, 1:])
        super().__init__(scores.cpu().contiguous().numpy())
        self.scores[:, 0] = -np.inf

    def find_kth_scores(self, k: int) -> np.ndarray:
        """Return the k-th score or, after rescoring around the highest upper bounds, a close lower bound on it."""
        scores = torch.from_numpy(self.scores)
        if self.is_exact:
            return scores.topk(k).values[:, -1].numpy()
        return self._rescore_above_pivots(scores.topk(min(k + CHUNK_SIZE // 2, scores.shape[1])).indices.numpy(), k)

    def rescore_exactly(self, pivot_items: np.ndarray) -> None:
        """Rescore every venue whose upper bound reaches the best exact score of `pivot_items`."""
        if not self.is_exact:
            self._rescore_above_pivots(pivot_items, 1)

    def _rescore_above_pivots(self, pivot_items: np.ndarray, k: int) -> np.ndarray:
        """Rescore the venues whose bounds reach the k-th best score of `pivot_items`, and return those thresholds."""
        queries = np.arange(len(pivot_items))
        is_filtered = np.isneginf(self.scores[queries[:, None], pivot_items])
        thresholds = np.sort(np.where(is_filtered, -np.inf, self._score_exactly(queries, pivot_items)))[:, -k]
        thresholds -= BOUND_TOLERANCE * (1 + abs(thresholds))
        step = max(MAX_RESCORED_ITEMS // self.scores.shape[1], 1)
        for start in range(0, len(thresholds), step):
            query, venue = find_scores_at_least(self.scores[start : start + step], thresholds[start : start + step])
            query += start
            column = compute_run_positions(query) % CHUNK_SIZE
            chunk = np.cumsum(column == 0) - 1
            chunks = np.zeros((np.count_nonzero(column == 0), CHUNK_SIZE), np.int64)
            chunks[chunk, column] = venue
            self.scores[query, venue] = self._score_exactly(query[column == 0], chunks)[chunk, column]
        return thresholds

    @torch.inference_mode()
    def _score_exactly(self, queries: np.ndarray, venues: np.ndarray) -> np.ndarray:
        """Return the scores of `venues` [N, C] for `queries` [N]."""
        device = self._model.device
        scores = np.empty(venues.shape, self.scores.dtype)
        step = max(get_floats_per_chunk(device) // (venues.shape[1] * self._floats_per_score), 1)
        for start in range(0, len(queries), step):
            rows = slice(start, start + step)
            state = _select_state_rows(self._state, torch.from_numpy(queries[rows]).to(device).long())
            candidates = torch.from_numpy(venues[rows]).to(device).long()
            scores[rows] = validate_scores(self._model.score(state, candidates)[:, 0]).cpu()
        return scores


def _select_state_rows(state: Any, rows: Tensor) -> Any:
    if is_dataclass(state) and not isinstance(state, type):
        return replace(
            state, **{each.name: _select_state_rows(getattr(state, each.name), rows) for each in fields(state)}
        )
    return state.index_select(0, rows) if isinstance(state, Tensor) else state


def _format_explanation(explanation: Explanation, snapshot: Snapshot) -> dict[str, Any]:
    weights = dict([item for item in _sort_by_magnitude(explanation.visits) if item[1]][:MAX_EXPLAINED_VISITS])
    visits = snapshot.checkins.take_rows(np.array(list(weights), int))
    columns = (
        snapshot.venue_table.ids.id_by_index[visits.venue],
        format_local_times(visits.time_s, visits.offset_min),
        weights.values(),
    )
    other_weights = [weight for weight in explanation.others.values() if weight]
    return {
        "terms": dict(_sort_by_magnitude(explanation.terms)),
        "visits": [
            {"venue": "here" if venue == REQUEST_VENUE else venue, "time": time, "weight": weight}
            for venue, time, weight in zip(*columns, strict=True)
        ],
        "others": {"count": len(other_weights), "weight": float(sum(other_weights))},
    }


def _sort_by_magnitude[Key](weights: dict[Key, float]) -> list[tuple[Key, float]]:
    return sorted(weights.items(), key=lambda item: -abs(item[1]))
