"""The interface between the ranking pipeline and a model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from recbole_stgcan.config.settings import Settings
from recbole_stgcan.data.queries import QueryBatch
from recbole_stgcan.data.sequences import SequenceBatch
from recbole_stgcan.data.snapshot import Snapshot
from recbole_stgcan.errors import UserError
from recbole_stgcan.index.eligibility import Eligibility
from recbole_stgcan.ranking.filters import Filters


@dataclass
class ScoredItems:
    """The scores of a batch of queries.

    Attributes:
        scores: [B, C] scores. A filtered pair, like padding, has minus infinity.
        venues: [B, C] candidate venues, padded with 0; or None if column `c` is venue `c`. Eligible venues that are
            not candidates rank after all candidates, in order of distance.
    """

    scores: np.ndarray
    venues: np.ndarray | None = None

    def apply_mask(self, passes: np.ndarray) -> None:
        """Remove the pairs at which `passes`, which broadcasts to [B, C], is false."""
        if not passes.all():
            np.copyto(self.scores, -np.inf, where=~passes)

    def find_kth_scores(self, k: int) -> np.ndarray:
        """Return each query's k-th highest score [B], or a lower bound on it. Scores that reach it are then exact."""
        return np.sort(self.scores)[:, -k]

    def rescore_exactly(self, pivot_items: np.ndarray) -> None:
        """Make exact every score that may reach the best of each query's `pivot_items` [B, N].

        A subclass whose scores start as upper bounds overrides this.
        """


class Scorer[Features](ABC):
    """Generates candidates, extracts their features and scores them.

    Attributes:
        settings: The model's settings.
        has_probabilities: Whether scores are log-probabilities.
        needs_query_time: Whether a request without a time needs a default gap. Otherwise it predicts the next visit,
            whenever that happens.
        supports_appends: Whether the scorer can read an index that is updated incrementally.
        supports_explanations: Whether `explain_venues` is implemented.
    """

    settings: Settings
    has_probabilities = False
    needs_query_time = True
    supports_appends = False
    supports_explanations = False

    @abstractmethod
    def split_queries(self, snapshot: Snapshot, queries: QueryBatch, filters: Filters) -> list[np.ndarray]:
        """Return the query indices of each batch."""

    @abstractmethod
    def map_batches[Result](self, run_batch: Callable[[np.ndarray], Result], batches: list[np.ndarray]) -> list[Result]:
        """Call `run_batch` on each batch, with the threading that suits this scorer."""

    @abstractmethod
    def extract_features(self, sequences: SequenceBatch, eligibility: Eligibility, filters: Filters) -> Features:
        """Generate the candidates of a batch, and return what `score_candidates` needs to know about them.

        Args:
            sequences: The queries' histories, with the unfiltered eligibility.
            eligibility: The eligibility, restricted to the categories of `filters`.
            filters: The request's filters, which candidate generation may push down.
        """

    @abstractmethod
    def score_candidates(self, features: Features) -> ScoredItems:
        """Score the candidates of a batch.

        Raises:
            UserError: If a score is not finite.
        """

    def explain_venues(self, sequences: SequenceBatch, venues: np.ndarray) -> list[dict[str, Any]]:
        """Return the explanation of each of `venues`, for the single query in `sequences`."""
        raise NotImplementedError

    def bind_snapshot(self, snapshot: Snapshot) -> None:  # noqa: B027
        """Prepare for queries whose indices refer to `snapshot`."""

    def supports_users(self, users: np.ndarray) -> np.ndarray:
        """Return whether each user index of the bound snapshot gets meaningful scores."""
        return np.ones(len(users), bool)

    def remove_users(self, user_ids: list[str]) -> None:  # noqa: B027
        """Stop using the embeddings of these users, if the model has any."""


def validate_scores[Scores: Any](scores: Scores) -> Scores:
    """Return the array or tensor `scores`.

    Raises:
        UserError: If a score is not finite.
    """
    if not math.isfinite(scores.sum()):
        raise UserError("The model returned a score that is not finite: training has diverged. Lower --learning_rate.")
    return scores
