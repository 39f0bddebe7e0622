"""The discovery protocol: predict each user's first visits after a cutoff, beside Popular and a tuned EASE."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from recbole_stgcan.data.arrays import compute_run_positions, pack_time_keys
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.data.interactions import InteractionTable
from recbole_stgcan.data.log_end import TRACKED_USER_COUNT, estimate_log_end
from recbole_stgcan.data.queries import QueryBatch
from recbole_stgcan.data.units import DAY_S
from recbole_stgcan.dataset_prep.manifest import get_dropped_row_counts
from recbole_stgcan.discovery.scorer import DiscoveryScorer
from recbole_stgcan.errors import UserError
from recbole_stgcan.evaluation.ease import fit_ease
from recbole_stgcan.index.eligibility import Eligibility
from recbole_stgcan.index.policy import EligibilityPolicy
from recbole_stgcan.ranking.filters import Filters
from recbole_stgcan.ranking.pipeline import Pipeline

TOP_K = 10
MIN_HISTORY_LENGTH = 5
EASE_REGULARIZATIONS = (300, 100, 1000, 30, 3000, 10)  # a tie goes to the earlier value
SCORES_PER_BATCH = 1 << 22
CALIBRATION_BOUNDS = (0.003, 0.01, 0.03, 0.1, 0.3)  # between the bins of the predicted probability


class DiscoveryTask:
    """The users, the visible visits and the targets of the `within_days` days that end at `end_s`, inclusive.

    Attributes:
        cutoff_s: The start of the period. Only earlier visits are visible.
        visited: [users, venues] 1 for each pair with a visit before the cutoff.
        targets: [users, venues] 1 for each pair whose first visit is in the period.
        users: The users with at least `MIN_HISTORY_LENGTH` visible visits.
        query_users: Those of `users` who have a target.
    """

    def __init__(self, eligibility: Eligibility, within_days: int, end_s: int) -> None:
        self.eligibility = eligibility
        self.cutoff_s = end_s - within_days * DAY_S
        checkins = eligibility.snapshot.checkins
        first_visits = checkins.take_rows(checkins.first_visit_rows)
        shape = len(eligibility.snapshot.log.users), len(eligibility.snapshot.venue_table)

        def build_matrix(is_included: np.ndarray) -> sparse.csr_array:
            pairs = first_visits.user[is_included], first_visits.venue[is_included]
            return sparse.csr_array((np.ones(len(pairs[0]), np.float32), pairs), shape)

        self.visited = build_matrix(first_visits.time_s < self.cutoff_s)
        self.targets = build_matrix((first_visits.time_s >= self.cutoff_s) & (first_visits.time_s <= end_s))
        self.users = np.flatnonzero(np.bincount(checkins.user[checkins.time_s < self.cutoff_s]) >= MIN_HISTORY_LENGTH)
        self.query_users = self.users[self.targets.sum(1)[self.users] > 0]

    def recommend_with_scorer(self, scorer: DiscoveryScorer, users: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the top venues [U, TOP_K] of `users`, padded with 0, and their probabilities."""
        checkins = self.eligibility.snapshot.checkins
        time_s = np.full(len(users), self.cutoff_s)
        last_row = checkins.sort_keys.searchsorted(pack_time_keys(users, time_s)) - 1
        queries = QueryBatch(last_row, time_s, checkins.offset_min[last_row], np.zeros(len(users), bool))
        ranked = Pipeline(scorer, self.eligibility).recommend_top_k(queries, TOP_K, Filters(new_only=True))
        venues = np.zeros((len(users), TOP_K), int)
        probabilities = np.zeros(venues.shape)
        cells = ranked.query, compute_run_positions(ranked.query)
        venues[cells] = ranked.venue
        probabilities[cells] = np.exp(ranked.score)
        return venues, probabilities

    def recommend_with_baseline(self, score_users: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return the top eligible unvisited venues [Q, TOP_K] of the query users, in no order and padded with 0.

        Args:
            score_users: A function from user indices [B] to scores that broadcast to [B, venues].
        """
        is_eligible = self.eligibility.is_globally_eligible(slice(None), self.cutoff_s) & ~self.eligibility.is_blocked
        batch_size = SCORES_PER_BATCH // len(is_eligible) + 1
        parts = []
        for users in np.split(self.query_users, range(batch_size, len(self.query_users), batch_size)):
            scores = np.where(is_eligible & (self.visited[users].toarray() == 0), score_users(users), -np.inf)
            scores = np.pad(scores, ((0, 0), (0, TOP_K)), constant_values=-np.inf)
            venues = np.argpartition(-scores, TOP_K)[:, :TOP_K]
            parts.append(venues * np.isfinite(np.take_along_axis(scores, venues, 1)))
        return np.concatenate(parts)

    def find_hits(self, users: np.ndarray, venues: np.ndarray) -> np.ndarray:
        """Return whether each of `venues` [U, K] is a target of its user."""
        return self.targets[users.repeat(venues.shape[1]), venues.ravel()].reshape(venues.shape) > 0

    def compute_recalls(self, venues: np.ndarray) -> np.ndarray:
        """Return the share [Q] of each query user's targets that are among their `venues` [Q, K]."""
        return self.find_hits(self.query_users, venues).sum(1) / self.targets.sum(1)[self.query_users]


def find_log_end(checkins: InteractionTable) -> int:
    """Return the time of the last visit that is not an outlier."""
    last_rows = np.flatnonzero(np.diff(checkins.user, append=-1))
    return estimate_log_end(np.sort(checkins.time_s[last_rows])[-TRACKED_USER_COUNT:].tolist())


def build_discovery_tasks(eligibility: Eligibility, within_days: int) -> tuple[DiscoveryTask, DiscoveryTask]:
    """Return the validation task and the test task, which cover the last two periods of `within_days` days.

    Raises:
        UserError: If the test task has no query. The validation task may have none.
    """
    test = DiscoveryTask(eligibility, within_days, find_log_end(eligibility.snapshot.checkins))
    if not len(test.query_users):
        raise UserError(
            f"--within_days={within_days} leaves no query: no user has {MIN_HISTORY_LENGTH} visits before "
            f"{np.datetime64(test.cutoff_s, 's')} UTC and a first visit afterwards. Use another value or a longer log."
        )
    return DiscoveryTask(eligibility, within_days, test.cutoff_s - 1), test


def evaluate_discovery(eligibility: Eligibility, scorer: DiscoveryScorer) -> tuple[dict[str, Any], pd.DataFrame]:
    """Evaluate `scorer`, Popular and EASE on the last `scorer.within_days` days of a log.

    Args:
        eligibility: The log, and the policy that applies to all three models.
        scorer: The discovery model.

    Returns:
        The keys of `result.json`, and a table with each query user's number of targets and recalls.

    Raises:
        UserError: If there is no query.
    """
    valid, test = build_discovery_tasks(eligibility, scorer.within_days)
    regularization = EASE_REGULARIZATIONS[0]
    if len(valid.query_users):
        regularization = max(EASE_REGULARIZATIONS, key=partial(_compute_ease_recall, valid))
    # Calibration includes the users without a target. Leaving them out would condition on the future.
    venues, probabilities = test.recommend_with_scorer(scorer, test.users)
    top_venues = {
        "test": venues[np.isin(test.users, test.query_users)],
        "popular": test.recommend_with_baseline(lambda _: test.visited.sum(0)),
        "ease": test.recommend_with_baseline(fit_ease(test.visited, regularization)),
    }
    summary = {
        "within_days": scorer.within_days,
        "cutoff": f"{np.datetime64(test.cutoff_s, 's')}Z",
        "queries": {"valid": len(valid.query_users), "test": len(test.query_users)},
        **{name: _summarize_lists(test, lists) for name, lists in top_venues.items()},
        "ease_regularization": regularization,
        "calibration": summarize_calibration(probabilities[venues > 0], test.find_hits(test.users, venues)[venues > 0]),
    }
    table = {
        "user": eligibility.snapshot.log.users.id_by_index[test.query_users],
        "targets": test.targets.sum(1)[test.query_users].astype(int),
        **{f"{name}_recall": test.compute_recalls(lists) for name, lists in top_venues.items()},
    }
    return summary, pd.DataFrame(table)


def evaluate_discovery_on_dataset(dataset: Dataset, scorer: DiscoveryScorer) -> tuple[dict[str, Any], pd.DataFrame]:
    """Run `evaluate_discovery` under the scorer's policy, and add the keys that identify the model and the data."""
    settings = scorer.settings
    eligibility = Eligibility.from_policy(dataset, EligibilityPolicy.from_settings(settings))
    summary, table = evaluate_discovery(eligibility, scorer)
    description = {"model": settings.model, "dataset": settings.dataset, "min_visitors": settings.min_visitors}
    return description | {"dropped_rows": get_dropped_row_counts(dataset.manifest)} | summary, table


def summarize_calibration(probabilities: np.ndarray, is_hit: np.ndarray) -> dict[str, Any]:
    """Compare the predicted `probabilities` [N] with the outcomes `is_hit` [N], overall and in bins."""
    pairs = pd.DataFrame({"predicted": probabilities, "observed": is_hit.astype(float)})
    groups = pairs.groupby(np.digitize(probabilities, CALIBRATION_BOUNDS))
    bins = groups.mean().assign(count=groups.size())
    pair_count = max(len(pairs), 1)
    error = ((bins["predicted"] - bins["observed"]).abs() * bins["count"]).sum() / pair_count
    return {
        **(pairs.sum() / pair_count).round(5).to_dict(),
        "error": round(float(error), 5),
        "bins": bins.round(5).to_dict("records"),
    }


def _compute_ease_recall(task: DiscoveryTask, regularization: float) -> float:
    return task.compute_recalls(task.recommend_with_baseline(fit_ease(task.visited, regularization))).mean()


def _summarize_lists(task: DiscoveryTask, venues: np.ndarray) -> dict[str, float]:
    """Return the recall, the catalog coverage, and the share of the lists that contain the most frequent venue."""
    list_counts = np.bincount(venues.ravel(), minlength=task.visited.shape[1])[1:]
    metrics = {
        f"recall@{TOP_K}": task.compute_recalls(venues).mean(),
        f"coverage@{TOP_K}": np.mean(list_counts > 0),
        "top_venue_share": list_counts.max() / len(venues),
    }
    return {name: round(float(value), 4) for name, value in metrics.items()}
