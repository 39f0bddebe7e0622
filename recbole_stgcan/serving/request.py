"""The requests for recommendations and for similar venues, shared by the command line, Python and HTTP."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, field_validator

from recbole_stgcan.config.values import Count, PositiveFloat, WithinDays, translate_validation_errors
from recbole_stgcan.errors import UserError

DEFAULT_K = 10
StringList = Annotated[Any, Field(json_schema_extra={"type": "array", "items": {"type": "string"}})]


class RankingOptions(BaseModel):
    """The options of every request for a list of venues. The field descriptions are the `--help` and OpenAPI texts."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    k: PositiveInt | None = Field(None, description=f"Number of venues. The default is {DEFAULT_K}.")
    offset: int = Field(0, ge=0, le=10**9, description="Number of ranks to skip, for paging.")
    radius_km: PositiveFloat | None = Field(None, description="Maximum distance from the venue, in km.")
    category: StringList = Field(None, description="Return only venues in these categories.")
    exclude_category: StringList = Field(None, description="Exclude the venues that have any of these categories.")
    max_per_category: Count | None = Field(
        None, description="Maximum number of venues in one category, counted over all pages."
    )
    exclude: StringList = Field(None, description="Ids of venues to exclude.")
    min_visitors: Count | None = Field(
        None, description="Minimum number of other users who must have visited a venue for it to be eligible."
    )
    private_categories: StringList = Field(
        None, description="Additional categories that are eligible for their visitors only."
    )
    builtin_privacy_rules: bool | None = Field(
        None, description="Whether the built-in private categories and home detection apply."
    )

    @classmethod
    def pop_from(cls, options: dict[str, Any]) -> Self:
        """Remove the request's fields from `options` and return them as a validated request.

        Raises:
            UserError: A value is invalid.
        """
        with translate_validation_errors():
            return cls(**{key: options.pop(key) for key in options.keys() & cls.model_fields.keys()})

    @property
    def depth(self) -> int:
        """The last requested rank, if `k` defaults to `DEFAULT_K`."""
        return self.offset + (self.k or DEFAULT_K)


class SimilarVenuesRequest(RankingOptions):
    """The options of a request for the venues that are similar to one venue."""

    venue: Annotated[Any, Field(json_schema_extra={"type": "string"})] = Field(
        description="Id of the venue. One that is not eligible for everyone is treated as an unknown id."
    )


class RecommendationRequest(RankingOptions):
    """The options of a recommendation request."""

    user: StringList = Field(None, description="Ids of the users to recommend for.")
    time: datetime | Literal["now"] | None = Field(
        None, description="Time of the next visit: a local time such as 2013-02-18T08:30, one with an offset, or now."
    )
    k: PositiveInt | None = Field(
        None, description=f"Number of venues per user. The default is {DEFAULT_K}, or all candidates if specified."
    )
    latitude: float | None = Field(
        None, ge=-90, le=90, description="Latitude of the user's current position, in degrees. No history is required."
    )
    longitude: float | None = Field(
        None, ge=-180, le=180, description="Longitude of the user's current position, in degrees. Requires latitude."
    )
    radius_km: PositiveFloat | None = Field(
        None, description="Maximum distance from the position, or else from the user's last venue, in km."
    )
    new_only: bool = Field(False, description="Recommend only venues that the user has not visited.")
    within_days: WithinDays | None = Field(
        None, description="Rank unvisited venues by the probability of a first visit within this many days, 1 to 90."
    )
    elsewhere: bool = Field(False, description="Exclude the venue at which the user currently is.")
    candidates: StringList = Field(
        None, description="Rank only these venues. An ineligible venue is treated as an unknown id."
    )
    explain: bool = Field(False, description="Include an explanation of each score.")

    @classmethod
    def pop_from(cls, options: dict[str, Any]) -> Self:
        """Remove the request's fields from `options` and return them as a validated request.

        Raises:
            UserError: A value is invalid, only one coordinate is specified, or the position is (0, 0).
        """
        request = super().pop_from(options)
        if (request.latitude is None) != (request.longitude is None):
            raise UserError(
                f"Specify both --latitude and --longitude, or neither; got {request.latitude} and {request.longitude}."
            )
        if request.latitude == request.longitude == 0:
            raise UserError("The position (0, 0) denotes a missing GPS fix. Omit --latitude and --longitude.")
        return request

    @field_validator("time", mode="before")
    @classmethod
    def _parse_time(cls, time: Any) -> Any:
        """Parse an ISO 8601 string and validate its year. None and "now" are returned unchanged."""
        if time is None or time == "now":
            return time
        try:
            timestamp = time if isinstance(time, datetime) else datetime.fromisoformat(str(time))
        except ValueError as error:
            raise UserError(f"Bad value for --time: {time}. Expected a local time such as 2013-02-18T08:30.") from error
        if not 1900 <= timestamp.year <= 2200:
            raise UserError(f"Bad value for --time: {time}. The year must be between 1900 and 2200.")
        return timestamp
