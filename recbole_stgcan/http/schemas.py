"""Pydantic models of the requests and responses. FastAPI generates the OpenAPI document from them."""

from typing import Annotated, Any, Literal

from fastapi import Body
from pydantic import BaseModel, ConfigDict, Field, PlainValidator

from recbole_stgcan.config.values import CASE_INSENSITIVE
from recbole_stgcan.http.limits import MAX_BATCH_ROWS
from recbole_stgcan.serving.request import RecommendationRequest, SimilarVenuesRequest

type Row = dict[str, Any]


class RecommendationOptions(RecommendationRequest):
    """The options of a recommendation request. Without `time`, the query time is now."""

    model_config = ConfigDict(defer_build=False)  # a deferred model emits a warning on the first request

    timezone: str | None = Field(None, description="The time zone of a `time` without UTC offset, such as Asia/Tokyo.")


class SimilarVenuesOptions(SimilarVenuesRequest):
    """The options of a request for similar venues."""

    model_config = ConfigDict(defer_build=False)


class TimestampOptions(BaseModel):
    """The options for parsing the timestamps of a batch. Each defaults to the dataset's value."""

    timezone: str | None = Field(
        None, min_length=1, description="The time zone of times without UTC offset, such as Asia/Tokyo."
    )
    date_order: Literal["dmy", "mdy", "ymd"] | None = Field(
        None, description="The field order of a date like 03/04/12."
    )
    clock: Annotated[Literal["utc", "local"], CASE_INSENSITIVE] | None = Field(
        None, description="utc: times without offset are UTC. local: UTC times are local times."
    )


class DeletionOptions(BaseModel):
    """The users to delete."""

    user: list[str] | str = Field(
        min_length=1, description="One user id, which may contain commas. Repeat the key for several."
    )


class VenueAttributes(BaseModel):
    """The fields that identify and describe a venue."""

    venue: str = Field(min_length=1, description="The venue id.")
    latitude: float | None = Field(None, ge=-90, le=90, description="In degrees. A new venue requires it.")
    longitude: float | None = Field(None, ge=-180, le=180, description="In degrees. A new venue requires it.")
    category: str | list[str] | None = Field(None, description="One name, or a list with the primary category first.")


class VisitRow(VenueAttributes):
    """A visit. Column aliases such as `lat` are accepted; other keys are ignored and listed in the response."""

    user: str = Field(min_length=1, description="The user id.")
    time: str | float = Field(description="An ISO 8601 timestamp, or Unix time.")


class VenueRow(VenueAttributes):
    """A venue and at least one attribute. Column aliases such as `lat` are accepted; other keys are rejected."""

    name: str | None = None
    public: bool | None = Field(None, description="true: eligible for everyone. false: for its visitors only.")
    private: bool | None = Field(None, description="true is equivalent to `public: false`. false has no effect.")
    closed: bool | None = Field(None, description="A closed venue is never recommended.")
    opening_hours: str | None = Field(None, description="In OpenStreetMap's syntax, such as Mo-Fr 09:00-18:00.")


def _validate_object(row: object) -> Row:
    if not isinstance(row, dict):
        raise ValueError("it must be a JSON object")
    return row


# Rows stay dicts: the reader of source files resolves column aliases and parses the values, by the same rules.
VisitBatch = Annotated[
    list[Annotated[Row, PlainValidator(_validate_object, json_schema_input_type=VisitRow)]],
    Body(max_length=MAX_BATCH_ROWS),
]
VenueBatch = Annotated[
    list[Annotated[Row, PlainValidator(_validate_object, json_schema_input_type=VenueRow)]],
    Body(max_length=MAX_BATCH_ROWS),
]


class Recommendation(BaseModel):
    """One recommended venue for one user."""

    user: str | None = Field(description="Null for a request with a position and no user.")
    rank: int = Field(description="Starts at `offset` + 1 for each user.")
    venue: str
    score: float = Field(description="Comparable only among the venues of one user.")
    probability: float | None = Field(None, description="Present for CountNet only.")
    name: str | None = Field(None, description="Present once any venue has a name.")
    category: str | None
    latitude: float
    longitude: float
    distance_km: float = Field(description="From the requested position, or else from the last visited venue.")
    time: str | None = Field(description="The query time, with the local UTC offset.")
    explanation: dict[str, Any] | None = Field(
        None, description="Present with `explain`: `reasons` for CountNet, else `terms`, `visits` and `others`."
    )


class SimilarVenue(BaseModel):
    """One venue that the visitors of the requested venue also visit."""

    rank: int = Field(description="Starts at `offset` + 1.")
    venue: str
    score: float = Field(description="The similarity; higher is more similar.")
    name: str | None = Field(None, description="Present once any venue has a name.")
    category: str | None
    latitude: float
    longitude: float
    distance_km: float = Field(description="From the requested venue.")


class BatchResponse(BaseModel):
    """The row counts of an accepted batch."""

    added: int = Field(description="The number of new visits or venues.")
    already_held: int = Field(description="The number of duplicate visits, or of existing venues that were updated.")
    ignored: int = Field(0, description="The number of visits dated before their user's deletion. Omitted if 0.")
    ignored_keys: list[str] = Field([], description="The keys of the visits that had no effect. Omitted if empty.")


class DeletionResponse(BaseModel):
    """The result of deleting users."""

    visits_removed: int


class HealthResponse(BaseModel):
    """The result of a liveness check."""

    status: Literal["ok"]


class ReadinessResponse(BaseModel):
    """The result of a successful readiness check."""

    status: Literal["ready"]


class ErrorResponse(BaseModel):
    """The body of every error response."""

    error: str = Field(description="The cause, with the name of the invalid field or the number of the invalid row.")


def _describe_headers(descriptions: dict[str, str]) -> dict[str, Any]:
    """Return the OpenAPI objects of `Model-Version` and of the further headers in `descriptions`."""
    descriptions = {
        "Model-Version": "Identifies the weights and the base dataset, once they are loaded."
    } | descriptions
    return {name: {"description": text, "schema": {"type": "string"}} for name, text in descriptions.items()}


COMMON_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"headers": _describe_headers({})},
    "4XX": {
        "model": ErrorResponse,
        "description": "400: invalid request. 401: missing or wrong token. 403: browser request, wrong Host header, "
        "write with the read token, or looser eligibility policy. 404: unknown id. 408: the body timed out. "
        "413, 414: size limit exceeded. 415: the body is not JSON.",
        "headers": _describe_headers({}),
    },
    503: {
        "model": ErrorResponse,
        "description": "The server is not ready, has too many pending requests, or cannot reach the database.",
        "headers": _describe_headers({"Retry-After": "The number of seconds to wait before a retry."}),
    },
    "5XX": {
        "model": ErrorResponse,
        "description": "500: internal error. 507: the journal cannot be written.",
        "headers": _describe_headers({}),
    },
}
RECOMMENDATION_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {
        "model": list[Recommendation],
        "headers": _describe_headers(
            {
                "Left-Out-Users": "The ids of the users who could not be served, URL-encoded and comma-separated.",
                "Unknown-Candidates": "The ids in `candidates` that are not known, URL-encoded and comma-separated.",
            }
        ),
    }
}
METRICS_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"content": {"text/plain": {"schema": {"type": "string"}}}, "headers": _describe_headers({})}
}
