"""The read path. A request becomes a `RequestContext` (users and overlay), and is ranked in chunks of users."""

from collections.abc import Callable, Iterator
from datetime import datetime
from functools import cache
from zoneinfo import ZoneInfo

from tqdm import tqdm

from recbole_stgcan.config.settings import Settings
from recbole_stgcan.dataset_prep.inputs import Records
from recbole_stgcan.dataset_prep.options import PrepareOptions
from recbole_stgcan.discovery.scorer import DiscoveryScorer
from recbole_stgcan.errors import UserError
from recbole_stgcan.index.policy import EligibilityPolicy
from recbole_stgcan.progress import show_status
from recbole_stgcan.ranking.pipeline import Pipeline
from recbole_stgcan.serving.request import DEFAULT_K, RankingOptions, RecommendationRequest, SimilarVenuesRequest
from recbole_stgcan.serving.request_context import RequestContext, build_request_context
from recbole_stgcan.serving.results import RecommendationResult, UnknownUserError, run_request
from recbole_stgcan.serving.similar_venues import run_similar_request
from recbole_stgcan.serving.state import ServingState

MAX_CHUNK_ROWS = 1 << 17


class RequestRunner:
    """Runs the parsed requests of a `Recommender`. It is thread-safe.

    Args:
        state: The state to read.
        settings: The model's settings, including the default eligibility policy.
        allow_policy_overrides: Whether `candidates` ranks ineligible venues.
        load_discovery_scorer: Returns the scorer for `within_days`. It is called by the first such request.
    """

    def __init__(
        self,
        state: ServingState,
        settings: Settings,
        allow_policy_overrides: bool,
        load_discovery_scorer: Callable[[], DiscoveryScorer],
    ) -> None:
        self.allow_policy_overrides = allow_policy_overrides
        self._state = state
        self._settings = settings
        self._get_discovery_scorer = cache(load_discovery_scorer)

    @property
    def default_gap_s(self) -> int:
        """The interval from a user's last visit to a query that has no time."""
        return self._state.store.dataset.median_gap_s if self._state.scorer.needs_query_time else 0

    def is_warm(self, request: RecommendationRequest) -> bool:
        """Return whether `request` can start without building an index or waiting over 2 ms for another thread."""
        overrides = (request.latitude, request.min_visitors, request.private_categories, request.builtin_privacy_rules)
        is_default = all(value is None for value in overrides)
        if not self._state.index_manager.is_indexed(is_default) or not self._state.lock.acquire(timeout=0.002):
            return False
        self._state.lock.release()
        return True

    def get_policy(self, request: RankingOptions | None = None) -> EligibilityPolicy:
        """Return the default eligibility policy, with the overrides of `request`."""
        overrides = (request.min_visitors, request.private_categories, request.builtin_privacy_rules) if request else ()
        return EligibilityPolicy.from_settings(self._settings.override_eligibility(*overrides))

    def loosens_policy(self, request: RankingOptions) -> bool:
        """Return whether `request` could make a venue eligible that the default policy excludes."""
        disables_rules = request.builtin_privacy_rules is False and self._settings.builtin_privacy_rules
        return disables_rules or (request.min_visitors or self._settings.min_visitors) < self._settings.min_visitors

    def stream_results(
        self, request: RecommendationRequest, read_options: PrepareOptions, history: Records | None = None
    ) -> Iterator[RecommendationResult]:
        """Run a parsed request. It logs no id, except in the warnings from reading `history`.

        Args:
            request: The request's options.
            read_options: The reader options for `history`, and the time zone of a local `request.time`.
            history: Visits that apply to this request only.

        Yields:
            A result for each chunk of users. The state is unlocked between chunks.

        Raises:
            UserError: If the request is invalid for this model or data.
            UnknownUserError: If no user can be served.
        """
        if request.explain and not self._state.scorer.supports_explanations:
            raise UserError(f"--explain requires the model CountNet, STGCAN or STGCANPlus, got {self._settings.model}.")
        policy = self.get_policy(request)
        time = request.time
        if isinstance(time, datetime) and not time.tzinfo and read_options.timezone:
            time = time.replace(tzinfo=ZoneInfo(read_options.timezone))
        with self._state.lock:
            index_manager = self._state.index_manager
            context = build_request_context(self._state.store, request, time, history, read_options)
        first_error = None
        has_served_user = False
        for users, is_last in self._split_users(context.users, request.depth):
            with self._state.lock:
                if (
                    context.overlay and index_manager is not self._state.index_manager
                ):  # the overlay's store has been replaced
                    index_manager = self._state.index_manager
                    context = build_request_context(self._state.store, request, context.time, history, read_options)
                is_first = not self._state.index_manager.has_served_request
                with show_status("building the index and ranking", is_first and self._settings.show_progress):
                    result = self._run_pipeline(users, request, context, policy)
            first_error = first_error or next(iter(result.skipped_users.values()), None)
            has_served_user |= bool(result.columns)
            if is_last and not has_served_user:
                raise UnknownUserError(first_error)
            yield result

    def run_similar_request(self, request: SimilarVenuesRequest) -> RecommendationResult:
        """Run a parsed request of `find_similar_venues`."""
        policy = self.get_policy(request)
        with self._state.lock:
            return run_similar_request(
                self._state.index_manager.get_eligibility(policy, []), policy.min_visitors, request
            )

    def _split_users(self, users: list[str], k: int | None) -> Iterator[tuple[list[str], bool]]:
        """Yield each chunk of `users` and whether it is the last, with a progress bar if there are several."""
        chunk_size = max(MAX_CHUNK_ROWS // max(k or 0, DEFAULT_K), 1)
        starts = range(0, len(users), chunk_size)
        has_progress_bar = len(starts) > 1 and self._settings.show_progress
        for start in (
            tqdm(starts, "recommending", unit="chunk", leave=False, disable=None) if has_progress_bar else starts
        ):
            yield users[start : start + chunk_size], start == starts[-1]

    def _run_pipeline(
        self, users: list[str], request: RecommendationRequest, context: RequestContext, policy: EligibilityPolicy
    ) -> RecommendationResult:
        """Rank venues for one chunk of users. The caller holds the state's lock."""
        store = context.overlay or self._state.store
        scorer = self._state.scorer
        if request.within_days:
            scorer = self._get_discovery_scorer().with_period(request.within_days)
        result = RecommendationResult()
        if known_users := [user for user in users if user in store]:
            result = run_request(
                Pipeline(scorer, self._state.index_manager.get_eligibility(policy, known_users, context.overlay)),
                known_users,
                request,
                time=context.time,
                timezone=store.options.timezone,
                default_gap_s=self.default_gap_s,
                allow_policy_overrides=self.allow_policy_overrides,
            )
        if len(known_users) < len(users):
            reason = "is not in this run or log, or was filtered out. Check the id, or pass a position or a history."
            result.skipped_users |= {user: f"User {user} {reason}" for user in users if user not in store}
        result.skipped_visit_count = context.skipped_visit_count
        return result
