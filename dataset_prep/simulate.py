"""A simulator of visit logs, with homes, workplaces, weekly habits, revisits, exploration and trending venues."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from recbole_stgcan.errors import UserError

from .timezones import convert_times_to_utc, find_timezones

_CITY_CENTERS = np.array([
    (35.68, 139.70), (40.75, -73.95), (51.51, -0.12), (-23.55, -46.63), (-33.82, 151.00), (30.27, -97.74),
    (59.33, 18.03), (28.61, 77.21), (-1.29, 36.82), (19.43, -99.13), (13.76, 100.50), (48.86, 2.35),
    (34.05, -118.24), (30.04, 31.24), (37.57, 126.98), (-33.45, -70.67), (41.88, -87.75), (-26.20, 28.05),
])  # fmt: skip
_PEAK_HOURS = {
    "Home": 22, "Office": 9, "Station": 8, "Café": 10, "Restaurant": 13,
    "Shop": 16, "Park": 14, "Gym": 18, "Bar": 21, "Cinema": 20,
}  # fmt: skip
_HOME_CATEGORY = 0
_OFFICE_CATEGORY = 1
_HOUR_WEIGHTS = np.array([2, 1, 0, 0, 0, 1, 3, 7, 10, 8, 5, 6, 10, 8, 5, 5, 6, 8, 10, 10, 8, 7, 6, 4])
_START_S = 1_672_617_600  # Monday, 2 January 2023
_DAY_COUNT = 182
_DAY_S = 86_400
_SLOTS_PER_DAY = 6
_VENUES_PER_DISTRICT = 20
_DISTRICT_KM = 1.2
_KM_PER_DEGREE = 111.2
_MIN_VISIT_COUNT = 20  # the strictest frequency filter in common use
_BEHAVIOR_PROBABILITIES = {"habit": 0.42, "transition": 0.13, "revisit": 0.15, "trend": 0.12, "explore": 0.18}


@dataclass
class _Geography:
    """Venues grouped into districts, which form a square grid in each city. Both are numbered consecutively."""

    venue_district: np.ndarray  # [venue_count]
    venue_category: np.ndarray  # [venue_count]
    latitude: np.ndarray  # [venue_count]
    longitude: np.ndarray  # [venue_count]
    district_city: np.ndarray  # [district_count]
    city_offsets: np.ndarray  # [city_count + 1], the first district of each city
    grid_size: np.ndarray  # [city_count]
    # [_SLOTS_PER_DAY * venue_count]. The weights of one district in one time slot sum to 1.
    cumulative_weights: np.ndarray

    def sample_venues(self, districts: np.ndarray, time_slot: np.ndarray | int, rng: np.random.Generator) -> np.ndarray:
        """Sample one venue in each of `districts`, by its popularity in `time_slot`."""
        quantiles = time_slot * len(self.district_city) + districts + rng.uniform(1e-6, 1 - 1e-6, districts.shape)
        return np.searchsorted(self.cumulative_weights, quantiles) % len(self.venue_district)

    def sample_nearby_districts(self, districts: np.ndarray, scale: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Displace each of `districts` within its city by Laplace noise with `scale`, in grid cells."""
        cities = self.district_city[districts]
        first_districts = self.city_offsets[cities]
        grid_size = self.grid_size[cities]
        row, column = (
            np.clip(coordinate + np.rint(rng.laplace(0, scale, districts.shape)).astype(int), 0, grid_size - 1)
            for coordinate in np.divmod(districts - first_districts, grid_size)
        )
        destinations = first_districts + row * grid_size + column
        return np.where(destinations < self.city_offsets[cities + 1], destinations, districts)

    def sample_venues_by_category(self, districts: np.ndarray, category: int, rng: np.random.Generator) -> np.ndarray:
        """Sample one venue of `category` in each of `districts`, or take the first venue of a district with none."""
        order = np.lexsort((self.venue_category != category, self.venue_district))
        counts = np.bincount(self.venue_district, self.venue_category == category).astype(int)[districts]
        return order[np.searchsorted(self.venue_district, districts) + rng.integers(0, np.maximum(counts, 1))]


def simulate_city(users: int, venues: int, checkins: int, seed: int, cities: int = 1) -> pd.DataFrame:
    """Simulate a visit log of 26 weeks.

    With at least 40 visits per user and per venue on average, each user and venue gets at least 20, so the common
    frequency filters keep them all.

    Args:
        users: The number of users.
        venues: The number of venues.
        checkins: The number of visits.
        seed: The seed of the random number generator.
        cities: The number of cities.

    Returns:
        One row per visit, with the columns `user_id`, `venue_id`, `time` (UTC), `latitude`, `longitude` and
        `category`. `attrs["simulated"]` is True.

    Raises:
        UserError: If `cities` is not between 1 and `min(users, venues)`, or `checkins` is less than `users`.
    """
    if not (1 <= cities <= min(users, venues) and checkins >= users):
        raise UserError(
            "A simulation requires 1 <= cities <= min(users, venues) and checkins >= users, "
            f"got {cities=}, {users=}, {venues=} and {checkins=}."
        )
    rng = np.random.default_rng(seed)
    geography = _build_geography(venues, cities, rng)
    min_user_visits = max(1, min(_MIN_VISIT_COUNT, checkins // users // 2))
    activity = rng.lognormal(0, 1.1, users)
    visit_counts = min_user_visits + rng.multinomial(checkins - min_user_visits * users, activity / activity.sum())
    visit_users = np.repeat(np.arange(users), visit_counts)
    local_s = _sample_visit_times(visit_users, visit_counts, rng)
    visit_venues = _sample_visit_venues(geography, visit_counts, local_s, rng)
    for venue_areas in (geography.venue_district, geography.district_city[geography.venue_district]):
        _rebalance_visits(visit_venues, venue_areas, min(_MIN_VISIT_COUNT, checkins // venues // 2), rng)
    utc_s, _ = convert_times_to_utc(local_s, find_timezones(geography.latitude, geography.longitude).take(visit_venues))
    frame = pd.DataFrame(
        {
            "user_id": visit_users + 1,
            "venue_id": rng.permutation(venues)[visit_venues] + 1,  # an id must not leak the position or category
            "time": pd.DatetimeIndex(utc_s.astype("datetime64[s]"), tz="UTC"),
            "latitude": geography.latitude[visit_venues],
            "longitude": geography.longitude[visit_venues],
            "category": pd.Categorical.from_codes(geography.venue_category[visit_venues], list(_PEAK_HOURS)),
        },
        copy=False,
    )
    frame.attrs["simulated"] = True
    return frame


def _build_geography(venue_count: int, city_count: int, rng: np.random.Generator) -> _Geography:
    district_count = max(city_count, venue_count // _VENUES_PER_DISTRICT)
    venue_district = np.arange(venue_count) * district_count // venue_count
    district_city = np.arange(district_count) * city_count // district_count
    city_offsets = np.searchsorted(district_city, np.arange(city_count + 1))
    grid_size = np.ceil(np.sqrt(np.diff(city_offsets))).astype(int)
    # A center that is used more than once is displaced by up to 4 degrees.
    reuse_count, center_index = np.divmod(np.arange(city_count), len(_CITY_CENTERS))
    centers = _CITY_CENTERS[center_index] + (reuse_count > 0)[:, None] * rng.uniform(-4, 4, (city_count, 2))
    venue_city = district_city[venue_district]
    venue_grid_size = grid_size[venue_city]
    cells = np.stack(np.divmod(venue_district - city_offsets[venue_city], venue_grid_size)) - (venue_grid_size - 1) / 2
    north, east = (cells + rng.normal(0, 0.25, cells.shape)) * _DISTRICT_KM / _KM_PER_DEGREE
    latitude = centers[venue_city, 0] + north
    venue_category = np.arange(venue_count) % len(_PEAK_HOURS)
    hours_from_peak = (np.arange(_SLOTS_PER_DAY)[:, None] + 0.5) * 24 / _SLOTS_PER_DAY - list(_PEAK_HOURS.values())
    weights = rng.lognormal(0, 0.7, venue_count) * np.exp(2 * np.cos(hours_from_peak[:, venue_category] * np.pi / 12))
    weights /= np.stack([np.bincount(venue_district, slot_weights)[venue_district] for slot_weights in weights])
    return _Geography(
        venue_district=venue_district,
        venue_category=venue_category,
        latitude=latitude.round(6),
        longitude=(centers[venue_city, 1] + east / np.cos(np.radians(latitude))).round(6),
        district_city=district_city,
        city_offsets=city_offsets,
        grid_size=grid_size,
        cumulative_weights=weights.cumsum(),
    )


def _sample_visit_times(visit_users: np.ndarray, visit_counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return local seconds, ascending within each user. A user with few visits is active for part of the period."""
    active_days = np.clip(visit_counts * rng.uniform(0.4, 1.2, len(visit_counts)), 1, _DAY_COUNT).astype(int)
    days = rng.integers(0, _DAY_COUNT - active_days + 1)[visit_users] + rng.integers(0, active_days[visit_users])
    hours = rng.choice(24, len(visit_users), p=_HOUR_WEIGHTS / _HOUR_WEIGHTS.sum())
    seconds = days * _DAY_S + hours * 3600 + rng.integers(0, 3600, len(visit_users))
    return _START_S + np.sort((visit_users << 32) + seconds) - (visit_users << 32)


def _sample_habits(geography: _Geography, travel_scale: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the habitual venues [user_count, 2, _SLOTS_PER_DAY], indexed by user, is_weekend and time slot.

    A user is at home at night, at work on weekday mornings, and otherwise at a favorite venue near either.
    """
    user_count = len(travel_scale)
    home_districts = rng.permutation(user_count) * len(geography.district_city) // user_count
    work_districts = geography.sample_nearby_districts(home_districts, 2 * travel_scale, rng)
    habits = np.empty((user_count, 2, _SLOTS_PER_DAY), int)
    for is_weekend, time_slot in np.ndindex(2, _SLOTS_PER_DAY):
        districts = geography.sample_nearby_districts(
            home_districts if is_weekend else work_districts, travel_scale / 2, rng
        )
        habits[:, is_weekend, time_slot] = geography.sample_venues(districts, time_slot, rng)
    habits[:, :, [0, -1]] = geography.sample_venues_by_category(home_districts, _HOME_CATEGORY, rng)[:, None, None]
    habits[:, 0, 2] = geography.sample_venues_by_category(work_districts, _OFFICE_CATEGORY, rng)
    return habits


def _sample_visit_venues(
    geography: _Geography, visit_counts: np.ndarray, local_s: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return the venue of each visit. It depends on earlier visits, so each step is vectorized over users."""
    first_rows = np.cumsum(visit_counts) - visit_counts
    travel_scale = rng.lognormal(-0.6, 0.5, len(visit_counts))  # in districts
    habits = _sample_habits(geography, travel_scale, rng)
    venue_district = geography.venue_district
    successors = geography.sample_venues(venue_district, rng.integers(0, _SLOTS_PER_DAY, len(venue_district)), rng)
    weekly_districts = np.tile(np.arange(len(geography.district_city)), (_DAY_COUNT // 7 + 1, 1))
    trending_venues = geography.sample_venues(weekly_districts, _SLOTS_PER_DAY - 2, rng)
    visit_venues = np.zeros(len(local_s), int)
    users = np.arange(len(visit_counts))
    for step in range(visit_counts.max()):
        users = users[visit_counts[users] > step]
        rows = first_rows[users] + step
        previous_venues = visit_venues[rows - 1] if step else habits[users, 0, 0]
        districts = venue_district[previous_venues]
        days, seconds = np.divmod(local_s[rows] - _START_S, _DAY_S)
        time_slots = seconds * _SLOTS_PER_DAY // _DAY_S
        candidates = {
            "habit": habits[users, (days % 7 >= 5).astype(int), time_slots],
            "transition": successors[previous_venues],
            "revisit": visit_venues[rows - rng.integers(1, step + 1, len(rows))] if step else previous_venues,
            "trend": trending_venues[days // 7, districts],
            "explore": geography.sample_venues(
                geography.sample_nearby_districts(districts, travel_scale[users], rng), time_slots, rng
            ),
        }
        behaviors = rng.choice(len(candidates), len(rows), p=[_BEHAVIOR_PROBABILITIES[name] for name in candidates])
        visit_venues[rows] = np.choose(behaviors, list(candidates.values()))
    return visit_venues


def _rebalance_visits(
    visit_venues: np.ndarray, venue_areas: np.ndarray, min_count: int, rng: np.random.Generator
) -> None:
    """Reassign random visits, in place, from venues above `min_count` to venues below it in the same area."""
    deficits = np.maximum(min_count - np.bincount(visit_venues, minlength=len(venue_areas)), 0)
    recipients = np.repeat(np.arange(len(venue_areas)), deficits)
    recipient_areas = venue_areas[recipients]
    rows = np.flatnonzero(np.isin(venue_areas, recipient_areas)[visit_venues])
    rows = rows[np.argsort(visit_venues[rows] + rng.random(len(rows)))]  # sorted by venue, shuffled within each
    surplus_rows = rows[_rank_within_groups(visit_venues[rows]) >= min_count]
    surplus_rows = surplus_rows[np.argsort(venue_areas[visit_venues[surplus_rows]] + rng.random(len(surplus_rows)))]
    surplus_areas = venue_areas[visit_venues[surplus_rows]]
    donor_indices = np.searchsorted(surplus_areas, recipient_areas) + _rank_within_groups(recipient_areas)
    has_donor = donor_indices < np.searchsorted(surplus_areas, recipient_areas, side="right")
    visit_venues[surplus_rows[donor_indices[has_donor]]] = recipients[has_donor]


def _rank_within_groups(sorted_values: np.ndarray) -> np.ndarray:
    """Return the number of equal values that precede each value."""
    return np.arange(len(sorted_values)) - np.searchsorted(sorted_values, sorted_values)
