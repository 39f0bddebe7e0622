"""Prequential evaluation: whether a visit's venue was in its user's top 10 just before the visit was added."""

from contextlib import suppress
from datetime import timedelta

from recbole_stgcan.dataset_prep.options import PrepareOptions
from recbole_stgcan.dataset_prep.records import VisitRecord
from recbole_stgcan.dataset_prep.timezones import EPOCH
from recbole_stgcan.errors import UserError
from recbole_stgcan.http.metrics import WorkerMetrics
from recbole_stgcan.serving.recommender import Recommender
from recbole_stgcan.serving.request import RecommendationRequest

SAMPLING_INTERVAL = 10
MAX_QUERIES_PER_BATCH = 10
TOP_K = 10


class OnlineEvaluator:
    """Evaluates one new visit in `SAMPLING_INTERVAL`, and counts the results in `metrics`."""

    def __init__(self, metrics: WorkerMetrics) -> None:
        self._metrics = metrics
        self._visit_count = 0

    def evaluate_visits(self, recommender: Recommender, visits: list[VisitRecord]) -> None:
        """Query `recommender` at the time of each sampled visit.

        A visit is skipped if its user has no earlier visit, or if a model that cannot append would rebuild its index.

        Args:
            recommender: The recommender, which does not contain `visits` yet.
            visits: The new visits of one batch.
        """
        step = max(SAMPLING_INTERVAL, -(-len(visits) // MAX_QUERIES_PER_BATCH))
        sample = visits[-self._visit_count % step :: step]
        self._visit_count += len(visits)
        for visit in sample:
            with suppress(UserError):
                time = EPOCH + timedelta(seconds=visit.time_s)
                request = RecommendationRequest.pop_from({"user": [visit.user], "time": time, "k": TOP_K})
                if recommender.index_manager.is_indexed(True) or recommender.scorer.supports_appends:
                    (result,) = recommender.runner.stream_results(request, PrepareOptions())
                    is_hit = visit.venue in result.columns["venue"]
                    self._metrics.increment_counters(online_queries=1, online_hits=is_hit)
