"""The candidates and features of discovery, compared with direct computations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from recbole_stgcan.candidates.extraction import apply_log_transform
from recbole_stgcan.data.arrays import pack_time_keys
from recbole_stgcan.data.interactions import Split
from recbole_stgcan.data.units import DAY_S
from recbole_stgcan.dataset_prep.options import PrepareOptions
from recbole_stgcan.dataset_prep.simulate import simulate_city
from recbole_stgcan.discovery import features, workspace
from recbole_stgcan.discovery.extraction import extract_discovery_features
from recbole_stgcan.index.eligibility import Eligibility
from recbole_stgcan.index.interaction_index import get_index_view
from recbole_stgcan.index.policy import EligibilityPolicy
from recbole_stgcan.storage.pretrained import load_dataset_from_source

pytestmark = pytest.mark.slow

LOG = simulate_city(users=80, venues=900, checkins=7000, seed=3)
CUTOFF = LOG["time"].quantile(0.8).ceil("s")
CUTOFF_S = int(CUTOFF.timestamp())


def build_eligibility(log):
    dataset = load_dataset_from_source(log, None, PrepareOptions(merge_within_minutes=0), for_serving=True)
    return Eligibility.from_policy(dataset, EligibilityPolicy(2))


def extract_at_cutoff(eligibility, users, **options):
    time_s = np.full(len(users), CUTOFF_S)
    last_row = eligibility.snapshot.checkins.sort_keys.searchsorted(pack_time_keys(users, time_s)) - 1
    return extract_discovery_features(get_index_view(eligibility, Split.LATER), last_row, time_s, time_s, **options)


@pytest.fixture(scope="module")
def eligibility():
    return build_eligibility(LOG)


@pytest.fixture(scope="module")
def past(eligibility):
    checkins = eligibility.snapshot.checkins
    return checkins.take_rows(checkins.time_s < CUTOFF_S)


@pytest.fixture(scope="module")
def users(past):
    return np.unique(past.user)[:20]


def test_candidates_are_distinct_eligible_and_unvisited(eligibility, past, users):
    for user, venues in zip(users, extract_at_cutoff(eligibility, users).venues, strict=True):
        assert len(set(venues) - {0}) == workspace.CANDIDATE_COUNT
        assert eligibility.is_globally_eligible(venues, CUTOFF_S).all()
        assert not np.isin(venues, past.venue[past.user == user]).any()


def test_radius_returns_every_venue_within_it(eligibility, past, users):
    venue_table = eligibility.snapshot.venue_table
    is_globally_eligible = eligibility.is_globally_eligible(slice(None), CUTOFF_S)
    batch = extract_at_cutoff(eligibility, users, max_distance_km=1.5)
    assert batch.venues.any()
    for user, venues in zip(users, batch.venues, strict=True):
        visited = past.venue[past.user == user]
        is_near = venue_table.compute_chord_km(visited[-1], np.arange(len(venue_table))) <= 1.5
        assert set(venues) - {0} == set(np.flatnonzero(is_globally_eligible & is_near)) - set(visited)


def test_features_ignore_later_visits(eligibility, users):
    truncated = build_eligibility(LOG[LOG["time"] < CUTOFF])
    user_ids = eligibility.snapshot.log.users.id_by_index[users]
    expected = extract_at_cutoff(truncated, truncated.snapshot.log.users.get_indices(user_ids))
    actual = extract_at_cutoff(eligibility, users)
    assert_array_equal(
        eligibility.snapshot.venue_table.ids.id_by_index[actual.venues],
        truncated.snapshot.venue_table.ids.id_by_index[expected.venues],
    )
    assert_allclose(actual.features, expected.features, atol=1e-5)
    assert_allclose(actual.query_features, expected.query_features, atol=1e-5)


def test_features_do_not_depend_on_earlier_queries(eligibility, users):
    expected = extract_at_cutoff(eligibility, users)
    actual = extract_at_cutoff(eligibility, users[::-1])
    assert_array_equal(actual.features[::-1], expected.features)
    assert_array_equal(actual.query_features[::-1], expected.query_features)


def test_explicit_candidates_have_the_same_features(eligibility, past, users):
    expected = extract_at_cutoff(eligibility, users[:1])
    visited = past.venue[past.user == users[0]][0]
    actual = extract_at_cutoff(eligibility, users[:1], explicit_candidates=[visited, *expected.venues[0]])
    assert actual.venues[0, 0] == 0
    assert_array_equal(actual.features[:, 1:], expected.features)


def test_counts_match_a_direct_computation(eligibility, past, users):
    first_s = np.full((len(eligibility.snapshot.log.users), len(eligibility.snapshot.venue_table)), np.inf)
    np.minimum.at(first_s, (past.user, past.venue), past.time_s)
    has_visited = np.isfinite(first_s)
    is_recent = has_visited & (first_s >= CUTOFF_S - 30 * DAY_S)
    batch = extract_at_cutoff(eligibility, users)
    expected = apply_log_transform(0.05 * is_recent.sum(0)[batch.venues])
    assert_allclose(batch.features[..., features.POPULARITY.new_visitors_30_days], expected, atol=1e-5)
    # The limits on the work of a query can only lower the number of co-visitors, and rarely do in a log this small.
    is_co_visitor = has_visited[users].astype(int) @ has_visited.T > 0
    upper_bounds = apply_log_transform(np.take_along_axis(1.0 * is_co_visitor @ has_visited, batch.venues, 1))
    actual = batch.features[..., workspace.NEIGHBOR.neighbor_count]
    assert (actual <= upper_bounds + 1e-5).all()
    assert np.isclose(actual, upper_bounds, atol=1e-5).mean() > 0.5


def test_competition_matches_a_direct_computation(eligibility, past, users):
    visitor_counts = np.bincount(past.venue[past.first_visit_rows])
    batch = extract_at_cutoff(eligibility, users[:1])
    candidates = batch.venues[0]
    seeds = list(dict.fromkeys(past.venue[past.user == users[0]][::-1]))[: workspace.SEED_COUNT]
    competitors = np.r_[seeds, candidates]
    distance_km = eligibility.snapshot.venue_table.compute_chord_km(candidates[:, None], competitors)
    weights = (candidates[:, None] != competitors) / (1 + (distance_km / 1.2) ** 2)
    expected = apply_log_transform(0.003 * weights @ visitor_counts[competitors])
    assert_allclose(batch.features[0, :, features.COMPETITION.district_visitors], expected, atol=1e-4)


def test_radius_changes_no_feature(eligibility, users):
    expected = extract_at_cutoff(eligibility, users)
    actual = extract_at_cutoff(eligibility, users, max_distance_km=1.5)
    query, column, expected_column = np.nonzero(actual.venues[:, :, None] == expected.venues[:, None])
    assert len(query) > len(users)
    assert_array_equal(actual.features[query, column], expected.features[query, expected_column])
    assert_array_equal(actual.query_features, expected.query_features)
