"""The features of discovery. All are non-negative, and the pretrained weights depend on their order."""

from collections import namedtuple

import numpy as np

from recbole_stgcan.data.units import DAY_S, WEEKEND_START_S
from recbole_stgcan.discovery.collaborative import NeighborhoodFeatures, VisitorFeatures, prefetch_latest_entries
from recbole_stgcan.discovery.geography import CompetitionFeatures, GeographicFeatures
from recbole_stgcan.discovery.workspace import (
    SECOND_ORDER_COLUMN,
    SEED,
    SEED_COUNT,
    DiscoveryWorkspace,
    get_or_add_slot,
)
from recbole_stgcan.features.query import HistoryArrays, QueryContext
from recbole_stgcan.features.weighting import compute_decay
from recbole_stgcan.index.events import EventIndex, find_venue_entries
from recbole_stgcan.index.jit import inline_jit
from recbole_stgcan.index.primitives import assign_column_indices, compute_chord_km, find_lower_bound
from recbole_stgcan.index.statistics import (
    FIRST_BIN_COLUMN,
    POPULARITY_DECAY_S,
    TIME_BIN_COUNT,
    TIME_BIN_S,
    TOTALS,
    TREND_SCALE,
    TREND_STRIDE,
    WEEK_S,
    CumulativeStatistics,
    GlobalTrendFeatures,
)

PRIOR_COUNT = 5.0  # the pseudo-count that smooths each lift toward 1

PopularityFeatures = namedtuple(
    "PopularityFeatures",
    "visits visitors visits_this_week new_visitors_this_season new_visitors_10_days new_visitors_30_days "
    "new_visitors_120_days age_months idle_weeks median_age_months time_of_day_lift weekend_lift",
)
CategoryFeatures = namedtuple("CategoryFeatures", "category_lift category_visit_lift category_novelty")
POPULARITY = assign_column_indices(PopularityFeatures, after=(SECOND_ORDER_COLUMN,))
GEOGRAPHIC = assign_column_indices(GeographicFeatures, after=POPULARITY)
CATEGORY = assign_column_indices(CategoryFeatures, after=GEOGRAPHIC)
VISITOR = assign_column_indices(VisitorFeatures, after=CATEGORY)
COMPETITION = assign_column_indices(CompetitionFeatures, after=VISITOR)
FEATURE_COUNT = COMPETITION[-1] + 1

UserFeatures = namedtuple(
    "UserFeatures",
    "visits venues idle_days tenure_months visits_this_week visits_this_season new_venues_this_week "
    "new_venues_this_season typical_visitors typical_km_from_last",
)
LogFeatures = namedtuple("LogFeatures", "week_share month_share season_share age_months")
USER = assign_column_indices(UserFeatures)
LOG = assign_column_indices(LogFeatures, after=USER)
NEIGHBORHOOD = assign_column_indices(NeighborhoodFeatures, after=LOG)
GLOBAL_TREND = assign_column_indices(GlobalTrendFeatures, after=NEIGHBORHOOD)
QUERY_FEATURE_COUNT = GLOBAL_TREND[-1] + 1
# The network subtracts the candidates' mean features, so that it compares candidates alike in logs of any density.
MEAN_FEATURE_COLUMNS = slice(QUERY_FEATURE_COUNT, QUERY_FEATURE_COUNT + FEATURE_COUNT)


@inline_jit
def summarize_history(
    history: HistoryArrays,
    events: EventIndex,
    venue_totals: np.ndarray,
    query: QueryContext,
    workspace: DiscoveryWorkspace,
) -> UserFeatures:
    """Give each visited venue a slot, fill the seeds and the user's profiles, and return the user's features."""
    own_visits = workspace.own_visits
    week_visits = season_visits = 0.0
    for row in range(query.last_row, query.first_row - 1, -1):
        slot = get_or_add_slot(workspace, history.venue[row])
        age_s = float(max(query.events_as_of_s - history.time_s[row], 0))
        category = events.category[history.venue[row]]
        if own_visits[slot, 0] == 0:
            own_visits[slot, 1] = age_s
            workspace.category_counts[category, 0] += 1
            workspace.time_profile[
                FIRST_BIN_COLUMN + (history.week_s[row] + TIME_BIN_S // 2) % DAY_S // TIME_BIN_S
            ] += 1
            workspace.time_profile[TOTALS.weekend_visits] += history.week_s[row] >= WEEKEND_START_S
        own_visits[slot, 0] += 1
        own_visits[slot, 2] = age_s
        workspace.category_counts[category, 1] += 1
        week_visits += compute_decay(age_s, 2 * WEEK_S)
        season_visits += compute_decay(age_s, 2 * POPULARITY_DECAY_S)
    visited_count = workspace.slot_count[0] - 1
    week_venues = season_venues = log_visitors = log_km = 0.0
    for slot in range(1, 1 + visited_count):
        week_venues += compute_decay(own_visits[slot, 2], 2 * WEEK_S)
        season_venues += compute_decay(own_visits[slot, 2], 2 * POPULARITY_DECAY_S)
    seed_count = min(visited_count, SEED_COUNT)
    prefetch_latest_entries(events, venue_totals, workspace.slot_venue[1 : 1 + seed_count])
    for venue in workspace.slot_venue[1 : 1 + seed_count]:
        start, stop = find_venue_entries(events, venue, query.events_as_of_s)
        log_visitors += np.log1p(venue_totals[stop - 1, TOTALS.visitors]) if stop > start else 0.0
        log_km += np.log1p(compute_chord_km(events.point_km, venue, query.venue))
    _fill_seeds(events.point_km, query, workspace, seed_count)
    return UserFeatures(
        visits=0.1 * (query.last_row - query.first_row + 1),
        venues=0.1 * visited_count,
        idle_days=0.1 * own_visits[1, 1] / DAY_S,
        tenure_months=age_s / (30 * DAY_S),
        visits_this_week=week_visits,
        visits_this_season=season_visits,
        new_venues_this_week=week_venues,
        new_venues_this_season=season_venues,
        typical_visitors=0.1 * np.expm1(log_visitors / seed_count),
        typical_km_from_last=np.expm1(log_km / seed_count),
    )


@inline_jit
def _fill_seeds(point_km: np.ndarray, query: QueryContext, workspace: DiscoveryWorkspace, seed_count: int) -> None:
    """Write the seeds' positions, and weights that sum to 1. Unused seeds repeat the last one with a weight of 0."""
    seeds = workspace.seeds
    for seed in range(SEED_COUNT):
        slot = min(seed + 1, seed_count)
        for axis in range(3):
            seeds[axis, seed] = point_km[workspace.slot_venue[slot], axis] - point_km[query.venue, axis]
        seeds[SEED.uniform, seed] = is_used = seed < seed_count
        age_s = workspace.own_visits[slot, 1] - workspace.own_visits[1, 1]
        seeds[SEED.recency, seed] = is_used * compute_decay(age_s, 2 * WEEK_S)
        seeds[SEED.visits, seed] = is_used * workspace.own_visits[slot, 0]
    for row in range(SEED.uniform, SEED.mixture):
        total = 0.0
        for seed in range(SEED_COUNT):
            total += seeds[row, seed]
        for seed in range(SEED_COUNT):
            seeds[row, seed] /= total
    for seed in range(SEED_COUNT):
        seeds[SEED.mixture, seed] = seeds[SEED.uniform, seed] + seeds[SEED.recency, seed] + seeds[SEED.visits, seed]


@inline_jit
def compute_log_features(sorted_time_s: np.ndarray, visit_count: int, as_of_s: int) -> LogFeatures:
    """Return the shares of the `visit_count` visible visits that are recent, and the age of the log."""
    scale = 3 / (visit_count + 1)
    return LogFeatures(
        scale * (visit_count - find_lower_bound(sorted_time_s, 0, visit_count, as_of_s - 10 * DAY_S)),
        scale * (visit_count - find_lower_bound(sorted_time_s, 0, visit_count, as_of_s - 30 * DAY_S)),
        scale * (visit_count - find_lower_bound(sorted_time_s, 0, visit_count, as_of_s - 120 * DAY_S)),
        # A quantile, so that a few misdated visits do not count.
        (as_of_s - sorted_time_s[visit_count // 50]) / (30 * DAY_S) if visit_count else 0.0,
    )


@inline_jit
def compute_popularity_features(
    events: EventIndex, venue_totals: np.ndarray, time_profile: np.ndarray, venue: int, as_of_s: int, visited_count: int
) -> PopularityFeatures:
    """Return the visit statistics of `venue`, and how well its visiting times match the user's `time_profile`."""
    start, stop = find_venue_entries(events, venue, as_of_s)
    if stop == start:
        return PopularityFeatures(0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0, 1.0)
    totals = venue_totals[stop - 1]
    count = float(stop - start)
    idle_s = as_of_s - events.time_at_venue_s[stop - 1]
    match = 0.0
    for column in range(FIRST_BIN_COLUMN, FIRST_BIN_COLUMN + TIME_BIN_COUNT):
        match += totals[column] * (TIME_BIN_COUNT * time_profile[column] + PRIOR_COUNT)
    user_weekend_share = (time_profile[TOTALS.weekend_visits] + 0.3 * PRIOR_COUNT) / (visited_count + PRIOR_COUNT)
    weekend_share = (totals[TOTALS.weekend_visits] + 0.3 * PRIOR_COUNT) / (count + PRIOR_COUNT)
    return PopularityFeatures(
        visits=0.05 * count,
        visitors=0.05 * totals[TOTALS.visitors],
        visits_this_week=0.2 * totals[TOTALS.visits_this_week] * np.exp(-idle_s / WEEK_S),
        new_visitors_this_season=0.1 * totals[TOTALS.new_visitors_this_season] * np.exp(-idle_s / POPULARITY_DECAY_S),
        new_visitors_10_days=0.05 * _count_new_visitors(events, venue_totals, start, stop, as_of_s - 10 * DAY_S),
        new_visitors_30_days=0.05 * _count_new_visitors(events, venue_totals, start, stop, as_of_s - 30 * DAY_S),
        new_visitors_120_days=0.05 * _count_new_visitors(events, venue_totals, start, stop, as_of_s - 120 * DAY_S),
        age_months=0.2 * (as_of_s - events.time_at_venue_s[start]) / (30 * DAY_S),
        idle_weeks=0.2 * idle_s / WEEK_S,
        median_age_months=0.2 * (as_of_s - events.time_at_venue_s[(start + stop) // 2]) / (30 * DAY_S),
        time_of_day_lift=(match / (visited_count + PRIOR_COUNT) + PRIOR_COUNT) / (count + PRIOR_COUNT),
        weekend_lift=user_weekend_share * weekend_share / 0.3 + (1 - user_weekend_share) * (1 - weekend_share) / 0.7,
    )


@inline_jit
def _count_new_visitors(events: EventIndex, venue_totals: np.ndarray, start: int, stop: int, since_s: int) -> float:
    """Return the number of first visits since `since_s` among a venue's entries [start, stop)."""
    first = find_lower_bound(events.time_at_venue_s, start, stop, since_s)
    return venue_totals[stop - 1, TOTALS.visitors] - (
        venue_totals[first - 1, TOTALS.visitors] if first > start else 0.0
    )


@inline_jit
def compute_category_features(
    statistics: CumulativeStatistics,
    query: QueryContext,
    category_counts: np.ndarray,
    category: int,
    visit_count: int,
    visited_count: int,
) -> CategoryFeatures:
    """Return how much more often the user chooses `category` than all users do. Without a category, all are 1."""
    if category == 0:
        return CategoryFeatures(1.0, 1.0, 1.0)
    start = statistics.category_start[category]
    stop = find_lower_bound(statistics.category_time_s, start, statistics.category_stop[category], query.events_as_of_s)
    first_visits = 4.0 + (statistics.category_totals[stop - 1, TOTALS.visitors] if stop > start else 0.0)
    all_first_visits = 4.0 + statistics.trend_sums[visit_count // TREND_STRIDE, 0] / TREND_SCALE
    share = min(first_visits / all_first_visits, 1.0)
    visit_share = (8.0 * (stop - start) + 6) / (visit_count + 6)
    return CategoryFeatures(
        (category_counts[category, 0] + 1) / (share * visited_count + 1),
        (category_counts[category, 1] + 2) / (visit_share * (query.last_row - query.first_row + 1) + 2),
        share / visit_share,
    )
