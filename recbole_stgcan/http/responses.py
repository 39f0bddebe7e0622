"""JSON responses, and the translation of exceptions into error responses."""

import logging
import re
from collections.abc import Container
from itertools import takewhile

from fastapi import Response
from fastapi.exceptions import RequestValidationError
from pydantic_core import to_json

from recbole_stgcan.errors import StorageError, UnavailableError, UserError
from recbole_stgcan.http.limits import MAX_BATCH_ROWS, RETRY_AFTER_S
from recbole_stgcan.serving.results import UnknownUserError
from recbole_stgcan.serving.similar_venues import UnknownVenueError

logger = logging.getLogger(__name__)

MAX_MESSAGE_LENGTH = 2000
# Responses contain personal data, which no cache may store and no web page may load.
SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
}
_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": str(RETRY_AFTER_S)}}
_FLAG = re.compile(r"(?<![\w'\"-])--([A-Za-z]\w*)")
_HISTORY_HINT = re.compile(r",? or (?:a )?history\b")  # no route accepts a history
_SENTENCE_BOUNDARY = re.compile(r"(?<=[.?]) (?=[A-Z`-])")
_CLAUSE_BOUNDARY = re.compile(r"(?=, or |; )")


def build_json_response(content: object, headers: dict[str, str] | None = None, status_code: int = 200) -> Response:
    """Serialize `content` without validating it: the response models are used for the OpenAPI document only."""
    return Response(to_json(content), status_code, SECURITY_HEADERS | (headers or {}), "application/json")


def build_error_response(status_code: int, message: str) -> Response:
    """Return a response with the body `{"error": message}`, truncated to `MAX_MESSAGE_LENGTH` characters."""
    message = message.encode(errors="replace").decode()[:MAX_MESSAGE_LENGTH]
    return build_json_response({"error": message}, _HEADERS_BY_STATUS.get(status_code), status_code)


def translate_user_error(error: UserError, field_names: Container[str]) -> Response:
    """Return the 400, 404, 503 or 507 response for `error`, worded for a route that accepts `field_names`."""
    status_code = 404 if isinstance(error, UnknownUserError | UnknownVenueError) else 400
    if isinstance(error, UnavailableError):  # the journal logs an outage once, not for each request
        status_code = 503
    elif isinstance(error, StorageError):
        logger.error("%s", error)
        status_code = 507
    return build_error_response(status_code, translate_flags(str(error), field_names))


def translate_validation_error(error: RequestValidationError) -> Response:
    """Return the 400 or 413 response that names the first invalid field or row of a request."""
    match error.errors()[0]:
        case {"type": "too_long", "loc": ("body",)}:
            return build_error_response(413, f"The batch exceeds the limit of {MAX_BATCH_ROWS:,} rows.")
        case {"loc": ("body", int(row_index), *_), "msg": message}:
            subject = f"row {row_index + 1} of the batch"
        case {"type": "missing", "loc": (_, field_name)}:
            return build_error_response(400, f"The request must have a value for {field_name}.")
        case {"loc": (_, field_name, *_), "msg": message, "input": value}:
            subject = f"value for {field_name}, {value!r:.100}"
        case detail:
            subject = "request body"
            message = detail["msg"]
    return build_error_response(400, f"Invalid {subject}: {message.removeprefix('Value error, ')}.")


def translate_flags(message: str, field_names: Container[str]) -> str:
    """Reword an error message from shared code, which spells every option as a command-line flag.

    Args:
        message: The cause in its first clause, followed by any hints.
        field_names: The options that the route accepts.

    Returns:
        The message with `--name` replaced by `name`, and without the hints that recommend any other option.
    """

    def is_applicable(clause: str) -> bool:
        return all(name in field_names for name in _FLAG.findall(clause))

    sentences: list[str] = []
    for sentence in _SENTENCE_BOUNDARY.split(_HISTORY_HINT.sub("", message[:MAX_MESSAGE_LENGTH])):
        first_clause, *alternatives = _CLAUSE_BOUNDARY.split(sentence)
        if not sentences or is_applicable(first_clause):
            prefix = "".join([first_clause, *takewhile(is_applicable, alternatives)])
            sentences.append(sentence if prefix == sentence else f"{prefix}.")
    return _FLAG.sub(r"\1", " ".join(sentences))
