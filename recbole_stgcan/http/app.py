"""The FastAPI application and its routes."""

from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException

from recbole_stgcan.config.values import convert_to_list
from recbole_stgcan.dataset_prep.record_keys import is_blank, select_visit_keys
from recbole_stgcan.errors import UserError
from recbole_stgcan.http import schemas
from recbole_stgcan.http.auth import PROBE_PATHS, Tokens
from recbole_stgcan.http.backend import Backend
from recbole_stgcan.http.gateway import Gateway
from recbole_stgcan.http.limits import LIMITS_DESCRIPTION, MAX_USERS, enforce_limit
from recbole_stgcan.http.recommendations import RecommendationHandler
from recbole_stgcan.http.responses import SECURITY_HEADERS, build_error_response, build_json_response
from recbole_stgcan.http.routing import StrictRoute

_BEARER_SCHEME = {"type": "http", "scheme": "bearer", "description": "STGCAN_TOKEN or STGCAN_READ_TOKEN, if set."}


class _Application(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Return the OpenAPI document, with the bearer scheme that `Gateway` enforces."""
        document = super().openapi()
        document["components"]["securitySchemes"] = {"bearer": _BEARER_SCHEME}
        for path, operations in document["paths"].items():
            for operation in operations.values():
                operation["security"] = [] if path in PROBE_PATHS else [{"bearer": []}]
        return document


def create_app(backend: Backend, tokens: Tokens) -> Gateway:
    """Create the HTTP application of one worker.

    Args:
        backend: The worker's model and metrics.
        tokens: The accepted bearer tokens.

    Returns:
        The ASGI application.
    """
    app = _Application(
        title="stgcan",
        description=LIMITS_DESCRIPTION,
        responses=schemas.COMMON_RESPONSES,
        redirect_slashes=False,
        # The documentation pages would load their scripts from a CDN.
        docs_url=None,
        redoc_url=None,
        # Spans contain the query string, and log records the exception messages: both can include ids and positions.
        telemetry={"tracing": False, "logs": False, "metrics": False, "auto_configure": False},
    )

    @app.exception_handler(HTTPException)
    async def handle_http_error(request: Request, error: HTTPException) -> Response:
        response = build_error_response(error.status_code, error.detail)
        if error.status_code == 405:  # Starlette lists the methods of the first matching route only
            operations = app.openapi()["paths"].get(request.scope["path"], ["get"])
            response.headers["Allow"] = ", ".join(operations).upper()
        return response

    _add_monitoring_routes(app, backend)
    app.router.route_class = StrictRoute  # only now, because the monitoring routes ignore their query string
    _add_read_routes(app, backend)
    _add_write_routes(app, backend)
    return Gateway(app, backend, tokens)


def _add_monitoring_routes(app: FastAPI, backend: Backend) -> None:
    @app.get("/health", response_model=schemas.HealthResponse)
    async def get_health() -> Response:
        """Report that the server is alive."""
        return build_json_response({"status": "ok"})

    @app.get("/ready", response_model=schemas.ReadinessResponse)
    async def get_readiness() -> Response:
        """Report whether the model is loaded, warmed up and caught up with the journal."""
        backend.require_ready()
        return build_json_response({"status": "ready"})

    @app.get("/metrics", response_class=Response, responses=schemas.METRICS_RESPONSES)
    async def get_metrics() -> Response:
        """Return the metrics of all workers in the Prometheus text format."""
        backend.update_journal_lag()
        return Response(backend.metrics.table.render_text(), 200, SECURITY_HEADERS, CONTENT_TYPE_PLAIN_0_0_4)


def _add_read_routes(app: FastAPI, backend: Backend) -> None:
    handler = RecommendationHandler(backend)

    @app.get("/recommendations", responses=schemas.RECOMMENDATION_RESPONSES)
    async def get_recommendations(query: Annotated[schemas.RecommendationOptions, Query()]) -> Response:
        """Recommend the next venues for users or for a position. A list is `a,b`, or a repeated key."""
        return await handler.handle_request(query)

    @app.post("/recommendations", responses=schemas.RECOMMENDATION_RESPONSES)
    async def post_recommendations(options: schemas.RecommendationOptions) -> Response:
        """Recommend as the GET route does, for lists that are too long for a query string."""
        return await handler.handle_request(options)

    @app.get("/similar", response_model=list[schemas.SimilarVenue])
    async def get_similar_venues(query: Annotated[schemas.SimilarVenuesOptions, Query()]) -> Response:
        """List the venues that the visitors of `venue` also visit. Only venues that are eligible for everyone occur."""
        return await handler.handle_similar_request(query)


def _add_write_routes(app: FastAPI, backend: Backend) -> None:
    def store_visits(rows: list[schemas.Row], options: dict[str, Any]) -> Response:
        recommender = backend.recommender
        # Removing the unused keys here reports them to the client instead of the server log.
        visits, ignored_keys = select_visit_keys(rows, recommender.store.options.column or {})
        # The reader would skip an empty row, as it does in files.
        if empty_rows := [index for index, visit in enumerate(visits) if all(map(is_blank, visit.values()))]:
            raise UserError(f"Invalid row {empty_rows[0] + 1} of the batch: it has no user, venue or time.")
        counts = recommender.observe(visits, **options)
        backend.metrics.increment_counters(visits=counts.added)
        return build_json_response(counts._asdict() | ({"ignored_keys": ignored_keys} if ignored_keys else {}))

    @app.post("/visits", response_model=schemas.BatchResponse)
    async def add_visits(rows: schemas.VisitBatch, query: Annotated[schemas.TimestampOptions, Query()]) -> Response:
        """Add visits atomically, and respond once they are in the journal."""
        return await backend.run_write(store_visits, rows, query.model_dump(exclude_none=True))

    @app.post("/places", response_model=schemas.BatchResponse)
    async def upsert_venues(rows: schemas.VenueBatch) -> Response:
        """Add, update, close or reopen venues atomically. An omitted attribute keeps its value."""
        counts = await backend.run_write(backend.recommender.add_places, rows)
        return build_json_response(counts._asdict())

    @app.delete("/users", response_model=schemas.DeletionResponse)
    async def delete_users(query: Annotated[schemas.DeletionOptions, Query()]) -> Response:
        """Delete the data of users permanently."""
        users = convert_to_list(query.user)
        enforce_limit("The request", len(users), MAX_USERS, "users")
        return build_json_response({"visits_removed": await backend.run_write(backend.recommender.forget, users)})
