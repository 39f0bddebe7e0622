"""CountNet's candidates and features, compared with scans of the log."""

from dataclasses import replace

import numpy as np
import pytest

from recbole_stgcan.candidates.countnet import CUMULATIVE_QUOTAS
from recbole_stgcan.candidates.extraction import build_query_arrays, extract_countnet_counts
from recbole_stgcan.checking.fixtures import generate_random_dataset
from recbole_stgcan.data.interactions import Split
from recbole_stgcan.data.units import DAY_S, NEVER_S
from recbole_stgcan.features.buffers import TOP_VENUE_COUNT
from recbole_stgcan.features.schema import COUNTNET_FEATURES, COUNTNET_QUERY_FEATURES
from recbole_stgcan.index.eligibility import Eligibility
from recbole_stgcan.index.interaction_index import get_index_view
from recbole_stgcan.index.policy import EligibilityPolicy

DATASET = generate_random_dataset(user_count=150, venue_count=400, row_count=3000, protocol="future")
CHECKINS = DATASET.checkins
ELIGIBILITY = Eligibility.from_policy(DATASET, EligibilityPolicy(2, frozenset(["c3"])))
TARGET_ROWS = CHECKINS.find_target_rows(Split.TEST)[::60]


def extract_features(target_rows, eligibility=ELIGIBILITY):
    rows = np.atleast_1d(target_rows)
    time_s = CHECKINS.time_s[rows]
    queries = build_query_arrays(rows - 1, np.ones(len(rows), bool), time_s, CHECKINS.week_s[rows], time_s, time_s)
    return extract_countnet_counts(get_index_view(eligibility, Split.LATER), queries, 500)


def compute_geographic_scores(batch):
    """Return the product of popularity and proximity of each novel candidate, in candidate order."""
    features = dict(zip(COUNTNET_FEATURES, batch.features[0].T, strict=True))
    idle_seasons = features["hours_since_any_visit"] / 24 / 45
    new_visitors = features["new_visitors_this_season"] * np.exp(idle_seasons) / (1 + idle_seasons / 2) ** 2
    scores = (0.5 + 0.3 * features["visitors"] + new_visitors) * features["proximity"]
    is_novel = (features["visits"] == 0) & (batch.venues[0] > 0)
    return dict(zip(batch.venues[0][is_novel], scores[is_novel], strict=True))


@pytest.mark.parametrize("row", TARGET_ROWS)
def test_cumulative_features_count_strictly_earlier_visits(row):
    batch = extract_features(row)
    current_venue = CHECKINS.venue[row - 1]
    is_earlier = CHECKINS.time_s < CHECKINS.time_s[row]
    is_first_visit = np.isin(np.arange(len(CHECKINS)), CHECKINS.first_visit_rows)
    previous_venue = np.roll(CHECKINS.venue, 1) * (CHECKINS.position > 0)
    visited = CHECKINS.venue[CHECKINS.get_history_slice(row - 1)]
    for venue, features in zip(batch.venues[0], batch.features[0], strict=True):
        is_counted = is_earlier & (CHECKINS.venue == venue)
        age_days = (CHECKINS.time_s[row] - CHECKINS.time_s[is_counted]) / DAY_S
        expected = {
            "all_visits": is_counted.sum(),
            "visitors": len(set(CHECKINS.user[is_counted])),
            "visits_this_week": np.exp(-age_days / 7).sum(),
            "new_visitors_this_season": np.exp(-age_days / 45) @ is_first_visit[is_counted],
            "age_days": age_days.max(),
            "hours_since_any_visit": 24 * age_days.min(),
            "transitions_from_here": np.sum(is_counted & (previous_venue == current_venue)),
            "transitions_to_here": np.sum(is_earlier & (CHECKINS.venue == current_venue) & (previous_venue == venue)),
            "same_category": int(DATASET.venue_table.category[venue] == DATASET.venue_table.category[current_venue]),
        }
        if len(set(visited)) <= TOP_VENUE_COUNT:
            expected["km_from_visited"] = DATASET.venue_table.compute_distance_km(
                visited[visited != venue], venue
            ).min()
        actual = {name: features[COUNTNET_FEATURES.index(name)] for name in expected}
        assert actual == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert batch.query_features[0, COUNTNET_QUERY_FEATURES.index("visits_here")] == np.sum(
        is_earlier & (CHECKINS.venue == current_venue)
    )


@pytest.mark.parametrize("row", TARGET_ROWS)
def test_candidates_are_distinct_and_eligible(row):
    candidates = extract_features(row).venues[0]
    assert len(set(candidates)) == len(candidates)
    assert ELIGIBILITY.compute_mask(candidates, row - 1, CHECKINS.time_s[row]).all()


@pytest.mark.parametrize("row", TARGET_ROWS)
def test_geographic_candidates_have_highest_scores(row):
    # With only 20 open venues at a time, every one of them becomes a candidate and reveals its score.
    scores = {}
    group = np.arange(len(DATASET.venue_table)) // 20
    for index in range(group.max() + 1):
        eligibility = replace(
            ELIGIBILITY, eligible_since_s=np.where(group == index, ELIGIBILITY.eligible_since_s, NEVER_S)
        )
        scores |= compute_geographic_scores(extract_features(row, eligibility))
    quota = CUMULATIVE_QUOTAS[1] - CUMULATIVE_QUOTAS[0]
    actual = list(compute_geographic_scores(extract_features(row)))[:quota]
    assert len(scores) > 200
    assert set(actual) == set(sorted(scores, key=scores.get)[-quota:])


def test_features_do_not_depend_on_query_order():
    rows = CHECKINS.find_target_rows(Split.TEST)[:40]
    expected = extract_features(rows)
    actual = extract_features(rows[::-1])
    np.testing.assert_array_equal(actual.features[::-1], expected.features)
    np.testing.assert_array_equal(actual.query_features[::-1], expected.query_features)
