"""The geographic features of discovery: the user's venues around a candidate, and the popularity of its competitors.

The competitors separate the only popular venue of an area from one of many. They also show whether the user's density
there is higher than that of all users.
"""

from collections import namedtuple

import numpy as np

from recbole_stgcan.discovery.workspace import COMPETITOR, COMPETITOR_COUNT, SEED, SEED_COUNT, DiscoveryWorkspace
from recbole_stgcan.features.query import QueryContext
from recbole_stgcan.index.events import EventIndex, find_venue_entries
from recbole_stgcan.index.jit import inline_jit
from recbole_stgcan.index.statistics import TOTALS

GeographicFeatures = namedtuple(
    "GeographicFeatures",
    "km_from_last km_from_visited street_density district_density city_density recent_street_density "
    "recent_district_density recent_city_density frequent_street_density frequent_district_density",
)
CompetitionFeatures = namedtuple("CompetitionFeatures", "street_visitors district_visitors city_visitors")


@inline_jit
def compute_geographic_features(seeds: np.ndarray, offset_km: tuple) -> GeographicFeatures:
    """Return the distances from a venue at `offset_km` to the `seeds`, and their kernel densities at three scales."""
    x, y, z = offset_km
    min_squared_km = np.float32(1e9)
    street = district = city = recent_street = recent_district = recent_city = np.float32(0)
    frequent_street = frequent_district = np.float32(0)
    for seed in range(SEED_COUNT):
        squared_km = _compute_squared_distance(seeds, seed, offset_km)
        min_squared_km = min(min_squared_km, squared_km)
        street_weight, district_weight, city_weight = _compute_area_weights(squared_km)
        street += seeds[SEED.uniform, seed] * street_weight
        district += seeds[SEED.uniform, seed] * district_weight
        city += seeds[SEED.uniform, seed] * city_weight
        recent_street += seeds[SEED.recency, seed] * street_weight
        recent_district += seeds[SEED.recency, seed] * district_weight
        recent_city += seeds[SEED.recency, seed] * city_weight
        frequent_street += seeds[SEED.visits, seed] * street_weight
        frequent_district += seeds[SEED.visits, seed] * district_weight
    return GeographicFeatures(
        0.1 * np.sqrt(x * x + y * y + z * z),
        1.0 * np.sqrt(min_squared_km),
        20.0 * street,
        5.0 * district,
        2.0 * city,
        20.0 * recent_street,
        5.0 * recent_district,
        2.0 * recent_city,
        20.0 * frequent_street,
        5.0 * frequent_district,
    )


@inline_jit
def fill_competitors(
    events: EventIndex,
    venue_totals: np.ndarray,
    query: QueryContext,
    workspace: DiscoveryWorkspace,
    candidates: np.ndarray,
    visited_count: int,
) -> None:
    """Make the seeds and the unfiltered `candidates` the competitors, so that no filter changes a feature."""
    competitors = workspace.competitors
    for index in range(COMPETITOR_COUNT):
        if index < SEED_COUNT:
            venue = workspace.slot_venue[1 + index] * (index < visited_count)
        else:
            venue = candidates[index - SEED_COUNT]
        workspace.competitor_venues[index] = venue
        for axis in range(3):
            competitors[axis, index] = events.point_km[venue, axis] - events.point_km[query.venue, axis]
        start, stop = find_venue_entries(events, venue, query.events_as_of_s)
        competitors[COMPETITOR.visitors, index] = venue_totals[stop - 1, TOTALS.visitors] if stop > start else 0


@inline_jit
def compute_competition_features(workspace: DiscoveryWorkspace, offset_km: tuple, venue: int) -> CompetitionFeatures:
    """Sum the visitors of the competitors other than `venue`, which is at `offset_km`, at three distance scales."""
    competitors = workspace.competitors
    street = district = city = np.float32(0)
    for index in range(COMPETITOR_COUNT):
        visitors = competitors[COMPETITOR.visitors, index] * np.float32(workspace.competitor_venues[index] != venue)
        weights = _compute_area_weights(_compute_squared_distance(competitors, index, offset_km))
        street += visitors * weights[0]
        district += visitors * weights[1]
        city += visitors * weights[2]
    return CompetitionFeatures(0.01 * street, 0.003 * district, 0.001 * city)


@inline_jit
def compute_offset(point_km: np.ndarray, origin: int, venue: int) -> tuple:
    """Return the position of `venue` relative to `origin`, as three float32 values in km."""
    return (
        np.float32(point_km[venue, 0] - point_km[origin, 0]),
        np.float32(point_km[venue, 1] - point_km[origin, 1]),
        np.float32(point_km[venue, 2] - point_km[origin, 2]),
    )


@inline_jit
def _compute_squared_distance(offsets_km: np.ndarray, column: int, offset_km: tuple) -> float:
    """Return the squared distance in km² from `offset_km` to a `column` of the first three rows of `offsets_km`."""
    x, y, z = offset_km
    return (offsets_km[0, column] - x) ** 2 + (offsets_km[1, column] - y) ** 2 + (offsets_km[2, column] - z) ** 2


@inline_jit
def _compute_area_weights(squared_km: float) -> tuple:
    """Return the float32 kernel weights of a squared distance at the scales of a street, a district and a city."""
    one = np.float32(1)
    return (
        one / (one + np.float32(0.15**-2) * squared_km),
        one / (one + np.float32(1.2**-2) * squared_km),
        one / (one + np.float32(12.0**-2) * squared_km),
    )
