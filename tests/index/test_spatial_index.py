"""Spatial queries, compared with scans of all venues."""

from dataclasses import replace

import numpy as np
import pytest

from recbole_stgcan.checking.fixtures import generate_random_dataset
from recbole_stgcan.data.units import NEVER_S
from recbole_stgcan.data.venues import UNLIMITED_DISTANCE_KM
from recbole_stgcan.index.eligibility import Eligibility


@pytest.fixture(scope="module")
def eligibility():
    """Random eligibility times in [0, 100), over venues of which many share their coordinates."""
    rng = np.random.default_rng(0)
    dataset = generate_random_dataset(user_count=150, venue_count=400, row_count=3000, protocol="future")
    venue_count = len(dataset.venue_table)
    sites = rng.integers(1, 150, venue_count)
    venues = replace(
        dataset.venue_table,
        latitude=dataset.venue_table.latitude[sites],
        longitude=dataset.venue_table.longitude[sites],
    )
    times_s = np.where(rng.random((venue_count, 3)) < 0.2, NEVER_S, rng.integers(0, 100, (venue_count, 3)))
    times_s[0] = NEVER_S
    is_blocked = rng.random(venue_count) < 0.1
    return Eligibility(replace(dataset, venue_table=venues), times_s[:, 0].copy(), times_s[:, 1:].copy(), is_blocked)


@pytest.mark.parametrize("min_time_s", [0, 60])
def test_count_nearer_open_matches_scan(eligibility, min_time_s):
    rng = np.random.default_rng(1)
    venue_table = eligibility.snapshot.venue_table
    venues = np.arange(len(venue_table))
    origins, targets = rng.integers(1, len(venues), (2, 300, 1))
    as_of_s = rng.integers(min_time_s, 110, (300, 1))
    distance_km = venue_table.compute_chord_km(origins, venues)
    target_km = venue_table.compute_chord_km(origins, targets)
    is_nearer = (distance_km < target_km) | ((distance_km == target_km) & (venues < targets))
    expected = (is_nearer & eligibility.is_globally_eligible(venues, as_of_s) & ~eligibility.is_blocked).sum(axis=1)
    actual = eligibility.count_nearer_eligible_venues(origins[:, 0], targets[:, 0], as_of_s[:, 0])
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("count", [1, 7, 150, 5000])
@pytest.mark.parametrize("max_distance_km", [3, UNLIMITED_DISTANCE_KM])
def test_find_nearest_matches_scan(eligibility, count, max_distance_km):
    venues = np.flatnonzero((eligibility.eligible_since_s < NEVER_S) & ~eligibility.is_blocked)
    for origin in range(1, 30):
        distance_km = eligibility.snapshot.venue_table.compute_chord_km(origin, venues)
        expected = venues[np.argsort(distance_km, kind="stable")][: min(count, np.sum(distance_km <= max_distance_km))]
        np.testing.assert_array_equal(eligibility.find_nearest(origin, count, max_distance_km), expected)
