"""Runs a request for similar venues, and maps the result to the user's ids."""

import numpy as np

from recbole_stgcan.data.units import PRESENT_S
from recbole_stgcan.errors import UserError
from recbole_stgcan.index.eligibility import Eligibility
from recbole_stgcan.ranking.similarity import rank_similar_venues
from recbole_stgcan.serving.filter_builder import build_venue_filters
from recbole_stgcan.serving.id_parsing import parse_ids
from recbole_stgcan.serving.request import SimilarVenuesRequest
from recbole_stgcan.serving.results import RecommendationResult


class UnknownVenueError(UserError):
    """The venue does not exist, or is not eligible for everyone. A caller cannot distinguish the two."""


def run_similar_request(
    eligibility: Eligibility, min_visitors: int, request: SimilarVenuesRequest
) -> RecommendationResult:
    """Find the venues that are similar to `request.venue`.

    Args:
        eligibility: The eligibility on the current data.
        min_visitors: The minimum number of common visitors of a pair of venues.
        request: The request's options.

    Raises:
        UserError: If `request.venue` is not one id, or a category is unknown.
        UnknownVenueError: If the venue is unknown, closed or not eligible for everyone.
    """
    table = eligibility.snapshot.venue_table
    # A string is never split: whether it is a stored id, which decides that, could reveal an ineligible venue.
    venue_ids = parse_ids("venue", [request.venue] if isinstance(request.venue, str) else request.venue, table.ids)
    if request.venue is None or len(venue_ids) != 1:
        raise UserError(f"Bad value for --venue: expected one venue id, got {request.venue!r}.")
    venue = table.ids.get_index(venue_ids[0])
    if not eligibility.is_open_to_everyone(np.array(venue), PRESENT_S):
        raise UnknownVenueError(f"Venue {request.venue} is unknown, closed or not eligible for everyone. Check the id.")
    filters = build_venue_filters(eligibility, np.array([PRESENT_S]), request)
    venues, scores = rank_similar_venues(eligibility, venue, min_visitors, filters, request.depth)
    venues = venues[request.offset :]
    venue_columns = table.describe_venues(venues)
    return RecommendationResult(
        {
            "rank": np.arange(len(venues)) + (request.offset + 1),
            "venue": venue_columns.pop("venue"),
            "score": scores[request.offset :],
            **venue_columns,
            "distance_km": table.compute_distance_km(np.array(venue), venues),
        }
    )
