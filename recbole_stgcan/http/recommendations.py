"""Authorization and execution of a request for recommendations or for similar venues."""

from dataclasses import dataclass, field
from urllib.parse import quote

from fastapi import Response
from starlette.exceptions import HTTPException

from recbole_stgcan.dataset_prep.options import PrepareOptions
from recbole_stgcan.errors import UserError
from recbole_stgcan.http.backend import Backend
from recbole_stgcan.http.batching import RequestBatcher
from recbole_stgcan.http.limits import MAX_EXPLAINED_ROWS, MAX_K, MAX_SCORED_PAIRS, MAX_USERS, enforce_limit
from recbole_stgcan.http.responses import build_json_response
from recbole_stgcan.http.schemas import RecommendationOptions
from recbole_stgcan.serving.id_parsing import parse_ids
from recbole_stgcan.serving.request import DEFAULT_K, RankingOptions, RecommendationRequest, SimilarVenuesRequest
from recbole_stgcan.serving.results import RecommendationResult

MAX_HEADER_LENGTH = 4000
MAX_INLINE_ROWS = 1000  # up to this size a request runs in the event loop
_UNBATCHABLE_OPTIONS = {"latitude", "longitude", "candidates", "explain"}
_DEFAULT_READ_OPTIONS = PrepareOptions()


@dataclass
class RecommendationHandler:
    """Serves /recommendations and /similar for one worker.

    Its handlers raise `HTTPException` if a request loosens the eligibility policy without permission (403) or exceeds
    a limit, and `UserError` if an option is invalid or an id is unknown.
    """

    backend: Backend
    batcher: RequestBatcher = field(default_factory=RequestBatcher)

    async def handle_request(self, options: RecommendationOptions) -> Response:
        """Return the response with the recommendations for `options`."""
        is_single_user = isinstance(options.user, str) and options.user in self.backend.recommender.store
        if is_single_user and options.model_fields_set.isdisjoint(_UNBATCHABLE_OPTIONS):
            batch_key = options.model_dump_json(exclude={"user"}, exclude_unset=True)
            records = await self.batcher.submit_request(
                options.user, batch_key, lambda users: self._run_request(options, user=users)
            )
            if records:
                return build_json_response(records)
        results = await self._run_request(options)
        ids_by_header = {
            "Left-Out-Users": [user for result in results for user in result.skipped_users],
            "Unknown-Candidates": results[0].unknown_candidates,
        }
        return build_json_response(
            [record for result in results for record in result.to_records()],
            {header: _encode_ids(ids) for header, ids in ids_by_header.items() if ids},
        )

    async def handle_similar_request(self, request: SimilarVenuesRequest) -> Response:
        """Return the response with the venues that are similar to `request.venue`."""
        self._validate_ranking_options(request)
        runner = self.backend.recommender.runner
        result = await self.backend.run_read(lambda: runner.run_similar_request(request), False)
        return build_json_response(result.to_records())

    async def _run_request(self, options: RecommendationOptions, **overrides: object) -> list[RecommendationResult]:
        """Validate and run `options`, in which `overrides` replace fields."""
        recommender = self.backend.recommender
        runner = recommender.runner
        values = {name: getattr(options, name) for name in options.model_fields_set}
        values |= {"time": options.time or "now"} | overrides
        request = RecommendationRequest.pop_from(values)
        read_options = PrepareOptions.parse_strict("recommend", values) if values else _DEFAULT_READ_OPTIONS
        if request.user is None and request.latitude is None:
            raise UserError("The request must have a user, or a latitude and a longitude.")
        self._validate_ranking_options(request)
        is_single_id = request.user is None or (isinstance(request.user, str) and request.user.isalnum())
        user_count = 1 if is_single_id else len(parse_ids("user", request.user, recommender.store))
        candidate_count = len(parse_ids("candidates", request.candidates, ())) if request.candidates else 0
        enforce_limit("The request", user_count, MAX_USERS, "users")
        enforce_limit("The product of user and candidates", user_count * candidate_count, MAX_SCORED_PAIRS, "pairs")
        if request.explain:
            explained_count = user_count * (request.k or candidate_count or DEFAULT_K)
            enforce_limit("With explain, the response", explained_count, MAX_EXPLAINED_ROWS, "rows")
        is_fast = user_count * max(request.depth, candidate_count) <= MAX_INLINE_ROWS and runner.is_warm(request)
        return await self.backend.run_read(lambda: list(runner.stream_results(request, read_options)), is_fast)

    def _validate_ranking_options(self, request: RankingOptions) -> None:
        recommender = self.backend.recommender
        if not recommender.runner.allow_policy_overrides and recommender.runner.loosens_policy(request):
            raise HTTPException(
                403,
                "min_visitors and builtin_privacy_rules may only tighten the server's eligibility policy, but the "
                f"request loosens it. The server has min_visitors={recommender.settings.min_visitors} and does "
                "not allow policy overrides.",
            )
        enforce_limit("offset + k" if request.offset else "k", request.depth, MAX_K, "venues")


def _encode_ids(ids: list[str]) -> str:
    return ",".join(quote(item, safe="", errors="replace") for item in ids)[:MAX_HEADER_LENGTH]
