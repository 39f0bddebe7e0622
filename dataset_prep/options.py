"""The options for reading and cleaning a source. Their defaults are in properties/dataset/."""

from collections.abc import Iterable
from datetime import date, datetime
from functools import cache
from typing import Annotated, Any, Literal, Self
from zoneinfo import available_timezones

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from recbole_stgcan.config.values import CASE_INSENSITIVE, COMMA_SEPARATED, convert_validation_error
from recbole_stgcan.errors import UserError, format_suggestion

from .urls import redact_password

QUERY_OPTIONS = frozenset({"query", "places_query"})
# The fields that `--column` can map. "place" is the id column of a venue table.
FIELDS = (
    "user", "venue", "time", "latitude", "longitude", "point", "category", "name", "date", "offset", "split",
    "trajectory", "place", "public", "private", "closed", "opening_hours", "categories", "open", "status",
    "closing_date",
)  # fmt: skip


@cache
def list_timezones() -> frozenset[str]:
    """Return the IANA time zone names, without the two files of the database that are not zones."""
    return frozenset(available_timezones() - {"localtime", "Factory"})


class PrepareOptions(BaseModel):
    """Options for reading and cleaning. If one is None, the dataset's stored value applies, or else the default."""

    model_config = ConfigDict(extra="forbid", defer_build=True, str_strip_whitespace=True)

    query: str | None = Field(
        default=None, min_length=1, description="The SQL query that selects the visits from the database in --source."
    )
    places_query: str | None = Field(
        default=None,
        min_length=1,
        description="The SQL query that selects a venue table from the database in --places, or else in --source.",
    )
    since: str | None = Field(
        default=None,
        description="Keep visits at or after this ISO 8601 date or time. Without a UTC offset it is local time.",
    )
    until: str | None = Field(
        default=None,
        description="Keep visits strictly before this ISO 8601 date or time. Without a UTC offset it is local time.",
    )
    bbox: Annotated[list[float], COMMA_SEPARATED] | None = Field(
        default=None,
        description="Keep visits within WEST,SOUTH,EAST,NORTH, in degrees. WEST > EAST crosses the antimeridian.",
    )
    min_user_checkins: int | None = Field(default=None, ge=0, description="Drop users with fewer check-ins than this.")
    min_venue_checkins: int | None = Field(
        default=None, ge=0, description="Drop venues with fewer check-ins than this."
    )
    iterate_filter: bool | None = Field(
        default=None, description="Repeat the frequency filter until it drops no row, which gives the k-core."
    )
    merge_within_minutes: float | None = Field(
        default=None,
        ge=0,
        allow_inf_nan=False,
        description="Merge a row into the user's previous row if it has the same venue and is less than this many "
        "minutes later. 0 disables merging.",
    )
    keep_duplicates: bool | None = Field(default=None, description="Keep rows with the same user, venue and second.")
    max_dropped_share: float | None = Field(
        default=None, ge=0, le=1, description="Fail if the share of invalid rows exceeds this value, from 0 to 1."
    )
    column: dict[str, str] | None = Field(
        default=None,
        description=f"Map a role to a column name or number. May be repeated. Roles: {', '.join(FIELDS)}.",
    )
    timezone: str | None = Field(
        default=None,
        description="The time zone, such as Asia/Tokyo, of rows without a UTC offset. Default: each venue's zone.",
    )
    clock: Annotated[Literal["utc", "local"], CASE_INSENSITIVE] | None = Field(
        default=None, description="utc: read times without a zone as UTC. local: read times marked as UTC as local."
    )
    date_order: Literal["dmy", "mdy", "ymd"] | None = Field(
        default=None, description="The order of day, month and year in a date such as 03/04/12: dmy, mdy or ymd."
    )
    encoding: str | None = Field(default=None, description="The text encoding of the source, such as shift_jis.")

    @field_validator("since", "until", mode="before")
    @classmethod
    def _normalize_bound(cls, value: Any) -> str | None:
        """Return one spelling for each bound. An empty string is kept, because it clears a dataset's stored bound."""
        if value is None or value == "":
            return value
        try:
            bound = datetime.fromisoformat(value.isoformat() if isinstance(value, date) else str(value).strip())
        except ValueError:
            raise ValueError("expected an ISO 8601 date or time, such as 2012-04-03 or 2012-04-03T18:00Z") from None
        return bound.isoformat().removesuffix("T00:00:00")

    @field_validator("bbox")
    @classmethod
    def _validate_bbox(cls, value: list[float] | None) -> list[float] | None:
        match value:
            case None | []:
                return value
            case [west, south, east, north] if abs(west) <= 180 and abs(east) <= 180 and -90 <= south <= north <= 90:
                return value
        raise ValueError(
            "expected WEST,SOUTH,EAST,NORTH, with longitudes from -180 to 180 and -90 <= SOUTH <= NORTH <= 90"
        )

    @field_validator("column", mode="before")
    @classmethod
    def _parse_column_pairs(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return {field: str(name) if isinstance(name, int) else name for field, name in value.items()}
        pairs = [value] if isinstance(value, str) else value
        if not isinstance(pairs, list | tuple):
            return value
        if not all(isinstance(pair, str) and "=" in pair for pair in pairs):
            raise ValueError("expected ROLE=NAME, such as user=customer_no")
        return dict(pair.split("=", 1) for pair in pairs)

    @field_validator("column")
    @classmethod
    def _validate_fields(cls, value: dict[str, str] | None) -> dict[str, str] | None:
        if unknown_fields := [field for field in value or {} if field not in FIELDS]:
            raise ValueError(f"{unknown_fields[0]} is not a role; the roles are {', '.join(FIELDS)}")
        return value or None

    @field_validator("timezone")
    @classmethod
    def _validate_timezone(cls, value: str | None) -> str | None:
        if value is not None and value not in list_timezones():
            raise ValueError("expected an IANA time zone name, such as Asia/Tokyo or UTC")
        return value

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, value: str | None) -> str | None:
        try:
            "a".encode("utf-8" if value is None else value)
        except LookupError:
            raise ValueError("expected a text encoding, such as utf-8, cp1252 or shift_jis") from None
        return value

    @classmethod
    def pop_from(cls, values: dict[str, Any]) -> Self:
        """Remove this model's options from `values` and return them, validated.

        Raises:
            UserError: If an option has an invalid value.
        """
        try:
            return cls(**{key: values.pop(key) for key in cls.model_fields if key in values})
        except ValidationError as error:
            raise convert_validation_error(error) from error

    @classmethod
    def parse_strict(cls, command: str, values: dict[str, Any], other_options: Iterable[str] = ()) -> Self:
        """Return the options in `values`, which must contain no other key.

        Args:
            command: The name of the calling command or method, for the error message.
            values: The options by name. The recognized ones are removed.
            other_options: The caller's own option names, which are suggested for a misspelled key.

        Raises:
            UserError: If a key is unknown or a value is invalid.
        """
        if not values:  # the common case on the request path, where validation would add latency
            return _EMPTY_OPTIONS  # type: ignore[return-value]
        options = cls.pop_from(values)
        if values:
            key = next(iter(values))
            raise UserError(
                f"{command} has no option --{key}.{format_suggestion(key, [*other_options, *cls.model_fields])}"
            )
        return options

    def get_explicit_values(self) -> dict[str, Any]:
        """Return the options that are not None, by name."""
        return self.model_dump(exclude_none=True)

    def get_stored_values(self) -> dict[str, Any]:
        """Return the explicit values for a manifest. A password in a query, as `dblink` takes one, is redacted."""
        return {
            name: redact_password(value) if name in QUERY_OPTIONS else value
            for name, value in self.get_explicit_values().items()
        }


_EMPTY_OPTIONS = PrepareOptions.model_construct()


class ResolvedOptions(PrepareOptions):
    """Options whose cleaning defaults have been filled in."""

    min_user_checkins: int
    min_venue_checkins: int
    merge_within_minutes: float
    keep_duplicates: bool
    max_dropped_share: float
