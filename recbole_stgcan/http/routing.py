"""The route class that adds strict parsing, size limits and error translation to FastAPI's request handling."""

import asyncio
import codecs
import re
from collections.abc import AsyncGenerator, Callable, Collection, Coroutine, Iterable
from typing import Any, get_type_hints, override
from urllib.parse import parse_qs

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from recbole_stgcan.errors import UserError, format_suggestion
from recbole_stgcan.http.limits import BODY_TIMEOUT_S, MAX_BODY_BYTES, MAX_QUERY_STRING_BYTES, enforce_limit
from recbole_stgcan.http.responses import translate_user_error, translate_validation_error
from recbole_stgcan.serving.request import RecommendationRequest

_REPEATABLE_KEYS = {
    name
    for name, field in RecommendationRequest.model_fields.items()
    if isinstance(field.json_schema_extra, dict) and field.json_schema_extra.get("type") == "array"
}


class JsonRequest(Request):
    """A request whose body must be JSON of at most `MAX_BODY_BYTES`.

    FastAPI's `max_body_size` is not used, because it responds in plain text.
    """

    @override
    async def stream(self) -> AsyncGenerator[bytes]:
        """Yield the chunks of the body, or raise `HTTPException` with status 413 or 415."""
        enforce_limit("The body", int(self.headers.get("content-length", 0)), MAX_BODY_BYTES, "bytes", 413)
        # An HTML form, which any web page can submit, cannot have this content type.
        if self.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise HTTPException(415, "Send JSON, with the header 'Content-Type: application/json'.")
        byte_count = 0
        async for chunk in super().stream():
            byte_count += len(chunk)
            enforce_limit("The body", byte_count, MAX_BODY_BYTES, "bytes", 413)
            yield chunk

    @override
    async def body(self) -> bytes:
        """Return the body. Without the timeout, a stalled client would remain a pending request indefinitely."""
        try:
            async with asyncio.timeout(BODY_TIMEOUT_S):
                return await super().body()
        except TimeoutError:
            raise HTTPException(408, f"The body did not arrive within {BODY_TIMEOUT_S} seconds.") from None

    @override
    async def json(self) -> Any:
        """Parse the body. Unlike `json.loads`, this rejects lone surrogates, which cannot be stored as UTF-8."""
        try:
            return from_json((await self.body()).removeprefix(codecs.BOM_UTF8))
        except (ValueError, ClientDisconnect) as error:
            raise HTTPException(400, f"The body is not valid JSON: {error}.") from error


class StrictRoute(APIRoute):
    """A route that rejects unknown and repeated options, and words its errors in terms of its own fields.

    The endpoint declares its query model in a parameter named `query`, and a body of options in one named `options`.
    """

    @override
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        """Return the function that validates a request and calls the endpoint."""
        default_handler = super().get_route_handler()
        annotations = get_type_hints(self.endpoint)
        query_fields = list(annotations["query"].model_fields) if "query" in annotations else []
        body_fields = list(annotations["options"].model_fields) if "options" in annotations else []

        async def handle_request(request: Request) -> Response:
            try:
                query = _parse_query_string(request, query_fields)
                if self.body_field is None:
                    # FastAPI's dependency resolution visits every declared field, which slows down each GET request.
                    return await self.endpoint(_validate_query(query, annotations["query"]))
                request = JsonRequest(request.scope, request.receive)
                if body_fields and isinstance(body := await request.json(), dict):
                    _reject_unknown_options(body, body_fields)
                return await default_handler(request)
            except RequestValidationError as error:
                return translate_validation_error(error)
            except UserError as error:
                return translate_user_error(error, query_fields + body_fields)

        return handle_request


def _parse_query_string(request: Request, field_names: Collection[str]) -> dict[str, Any]:
    """Return the query parameters, with a list of values for a repeated key."""
    enforce_limit("The query string", len(request.scope["query_string"]), MAX_QUERY_STRING_BYTES, "bytes", 414)
    values_by_key = parse_qs(request.scope["query_string"].decode("latin-1"), keep_blank_values=True)
    _reject_unknown_options(values_by_key, field_names)
    query: dict[str, Any] = {}
    for key, values in values_by_key.items():
        if len(values) > 1 and key not in _REPEATABLE_KEYS:
            raise UserError(f"The query string has {len(values)} values for {key}, which accepts only one.")
        query[key] = values if len(values) > 1 else values[0]
    # The unescaped + of a UTC offset is decoded as a space. An empty value means now.
    if "time" in query:
        query["time"] = re.sub(r"(?<=.{11}) (?=\d\d:\d\d$)", "+", query["time"]) or None
    return query


def _validate_query(query: dict[str, Any], model: type[BaseModel]) -> BaseModel:
    """Validate `query`, and report errors as FastAPI does."""
    try:
        return model.model_validate(query)
    except ValidationError as error:
        details = [{**detail, "loc": ("query", *detail["loc"])} for detail in error.errors()]
        raise RequestValidationError(details) from error


def _reject_unknown_options(keys: Iterable[str], field_names: Collection[str]) -> None:
    if (key := next((key for key in keys if key not in field_names), None)) is not None:
        raise UserError(f"This route has no option {key[:100]}.{format_suggestion(key[:100], field_names)}")
