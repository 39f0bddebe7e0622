"""The outermost ASGI application: authorization, admission control, metrics and error handling."""

import logging
import time
import traceback
from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import Message, Receive, Scope, Send

from recbole_stgcan.http.auth import PROBE_PATHS, READ_PATHS, Tokens
from recbole_stgcan.http.backend import Backend
from recbole_stgcan.http.limits import MAX_PENDING_READS, MAX_PENDING_WRITES
from recbole_stgcan.http.responses import build_error_response
from recbole_stgcan.http.routing import StrictRoute

logger = logging.getLogger(__name__)

REQUEST_COUNTER_KEY = "request_counter"  # in `scope["state"]`: an iterator that numbers a connection's requests from 0
_UNQUEUED_PATHS = PROBE_PATHS | {"/metrics", "/openapi.json"}


class Gateway:
    """Admits requests to `app`. It adds `Model-Version` to each response, and logs failures without request data.

    Args:
        app: The application with the routes.
        backend: The worker's state.
        tokens: The accepted tokens.
    """

    def __init__(self, app: FastAPI, backend: Backend, tokens: Tokens) -> None:
        self.app = app
        # Starlette's outermost middleware would send a plain-text 500 response before this class sees the exception.
        app.middleware_stack = app.build_middleware_stack().app  # type: ignore[attr-defined]
        self._backend = backend
        self._tokens = tokens
        self._pending_counts = {"read": 0, "write": 0}
        # Calling these directly skips FastAPI's middleware and router, which take a tenth of a request's time.
        self._get_handlers: dict[str, Callable[[Request], Awaitable[Response]]] = {
            route.path: route.get_route_handler()
            for route in app.routes
            if isinstance(route, StrictRoute) and route.methods == {"GET"}
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_s = time.perf_counter()

        async def send_message(message: Message) -> None:
            if message["type"] == "http.response.start":
                if model := self._backend.model:
                    message["headers"] = [*message["headers"], (b"model-version", model.version.encode())]
                self._backend.metrics.record_request(scope["path"], message["status"], time.perf_counter() - start_s)
            await send(message)

        try:
            self._tokens.authorize_request(scope)
            if scope["path"] in _UNQUEUED_PATHS:
                return await self.app(scope, receive, send_message)
            return await self._run_queued_request(scope, receive, send_message)
        except HTTPException as error:
            response = build_error_response(error.status_code, error.detail)
        except Exception as error:
            logger.error("A request failed with %s", describe_error_location(error))
            response = build_error_response(500, f"Internal server error: {type(error).__name__}. See the server log.")
        return await response(scope, receive, send_message)

    async def _run_queued_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Run a request that needs the model. Reads and writes have separate limits, so writes cannot block reads."""
        kind, max_count = ("read", MAX_PENDING_READS) if scope["path"] in READ_PATHS else ("write", MAX_PENDING_WRITES)
        if self._pending_counts[kind] >= max_count:
            raise HTTPException(503, f"The server has reached its limit of {max_count} pending {kind} requests.")
        self._pending_counts[kind] += 1
        try:
            if not self._backend.model:
                await self._backend.wait_for_model()
            # A client whose connection was closed by a reload, or replaced by its pool, must still see its writes.
            request_counter = scope.get("state", {}).get(REQUEST_COUNTER_KEY)
            if request_counter and next(request_counter) == 0:
                await self._backend.wait_for_other_workers_writes()
            if scope["method"] == "GET" and (handler := self._get_handlers.get(scope["path"])):
                response = await handler(Request(scope))
                await response(scope, receive, send)
            else:
                await self.app(scope, receive, send)
        finally:
            self._pending_counts[kind] -= 1


def describe_error_location(error: BaseException) -> str:
    """Return the type and the innermost frames of `error`. Its message may contain an id, a position or a password."""
    frames = (f"{frame.filename}:{frame.lineno}" for frame in traceback.extract_tb(error.__traceback__)[-4:])
    return f"{type(error).__name__} at {' > '.join(frames)}"
