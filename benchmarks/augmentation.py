"""Random augmentations of a real log, which diversify the pretraining data of `train_countnet.py`."""

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from recbole_stgcan.data.loading import build_dataset
from recbole_stgcan.data.units import DAY_S
from recbole_stgcan.dataset_prep.atomic import AtomicFiles, build_visit_quadruples
from recbole_stgcan.dataset_prep.stays import find_stays
from recbole_stgcan.index.eligibility import Eligibility
from recbole_stgcan.index.policy import EligibilityPolicy

MIN_ROW_COUNT = 1500
WEEK_S = 7 * DAY_S


def encode_log(files: AtomicFiles) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the visit table and the venue table of `files`, with integer indices as ids."""
    venues = files.gps if files.item is None else files.gps.merge(files.item)
    visits = files.inter.filter(["timestamp", "utc_offset"]).assign(
        user_id=files.inter["user_id"].cat.codes.astype(int),
        item_id=pd.Index(venues["item_id"].astype(object)).get_indexer(files.inter["item_id"].astype(object)),
    )
    return visits, venues.drop(columns="item_id")


def augment_log(
    visits: pd.DataFrame, venues: pd.DataFrame, rng: np.random.Generator, has_tours: bool, has_dates: bool
) -> Eligibility:
    """Apply random augmentations to a log.

    Args:
        visits: The visit table of `encode_log`.
        venues: The venue table of `encode_log`.
        rng: The random number generator.
        has_tours: Whether `_convert_to_tours` replaces the augmentations for check-in logs.
        has_dates: Whether the times are truncated to dates.

    Returns:
        A random eligibility, which refers to the augmented dataset.
    """
    if has_tours:
        visits = _convert_to_tours(visits, venues, rng)
    else:
        if rng.random() < 0.3:
            visits = _merge_into_hubs(visits, venues, rng)
        if rng.random() < 0.5:
            visits, venues = _add_long_tail(visits, venues, rng)
        if rng.random() < 0.3:
            visits = _truncate_activity(visits, rng)
        visits = _subsample_visits(visits, rng)
    if has_dates:
        visits = _truncate_to_dates(visits, rng)
    if has_dates or rng.random() < 0.5:
        user, venue, time_s = (visits[name].to_numpy() for name in ("user_id", "item_id", "timestamp"))
        visits = visits.iloc[find_stays(user, venue, time_s, time_s, 30)[0]]
    is_filtered = rng.random() < 0.3
    if is_filtered:
        for column in ("item_id", "user_id"):
            visits = _filter_visits(visits, visits[column].map(visits[column].value_counts()) >= 10)
    venues = venues.assign(item_id=venues.index)
    has_categories = "category" in venues and rng.random() < 0.75
    files = AtomicFiles(
        {}, visits, venues, build_visit_quadruples(visits), venues if has_categories else None, None, None
    )
    dataset = build_dataset(files, None)
    vars(dataset.venue_table)["point_km"] = dataset.venue_table.point_km * np.exp(
        rng.uniform(-1.3, 0.5)
    )  # Rescales all distances.
    if is_filtered:
        return Eligibility.allow_all(dataset)
    return Eligibility.from_policy(
        dataset, EligibilityPolicy(int(rng.choice([1, 3])), frozenset(["Home (private)"][: rng.integers(2)]), False)
    )


def _convert_to_tours(visits: pd.DataFrame, venues: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """Apply a random subset of the traits of a ticket log: a small catalog, short histories and no repeat visits."""
    if rng.random() < 0.75:
        visits = _shrink_catalog(visits, venues, rng)
    if rng.random() < 0.7:
        visits = _split_into_sessions(visits, rng)
    if rng.random() < 0.75:
        is_retained = rng.random(len(visits)) < rng.choice([0, 0.01, 0.05, 0.2])
        visits = _filter_visits(visits, is_retained | ~visits.duplicated(["user_id", "item_id"]))
    return visits


def _shrink_catalog(visits: pd.DataFrame, venues: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """Select the visits around a random one, and move each to the nearest of 8 to 150 venues, drawn by popularity."""
    points = venues[["latitude", "longitude"]].to_numpy()
    venue = visits["item_id"].to_numpy()
    distance = np.linalg.norm(points - points[rng.choice(venue)], axis=1)[venue]
    visits = _filter_visits(visits, distance <= np.quantile(distance, rng.uniform(0.15, 1)))
    counts = visits["item_id"].value_counts()
    size = min(len(counts), int(np.exp(rng.uniform(np.log(8), np.log(150)))))
    catalog = rng.choice(counts.index, size, replace=False, p=counts / counts.sum())
    nearest = KDTree(points[catalog]).query(points)[1]
    if rng.random() < 0.3:  # The transitions then have a structure that distance does not explain.
        catalog = rng.permutation(catalog)
    return visits.assign(item_id=catalog[nearest][visits["item_id"]])


def _split_into_sessions(visits: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """Make a user of each user's period of 1 to 30 days, and shift the periods by whole weeks into a denser log."""
    session = _index_user_periods(visits, rng.choice([1, 1, 3, 7, 30]))
    start_week = visits["timestamp"].groupby(session).transform("min") // WEEK_S
    shift_weeks = start_week - start_week.min() - start_week % rng.choice([8, 26, 52, 520])
    return visits.assign(user_id=session, timestamp=visits["timestamp"] - WEEK_S * shift_weeks)


def _truncate_to_dates(visits: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """Move each visit to midnight, in local time or in UTC, and shuffle each day, as the log reader does with ties."""
    offset_s = 60 * visits["utc_offset"].astype(int) * (rng.random() < 0.9)
    dated = visits.assign(timestamp=(visits["timestamp"] + offset_s) // DAY_S * DAY_S - offset_s)
    dated = dated.drop_duplicates(["user_id", "item_id", "timestamp"]).sample(frac=1, random_state=rng)
    # A target needs a visit on an earlier date, which one-day sessions lack.
    target_count = (dated["timestamp"] > dated.groupby("user_id")["timestamp"].transform("min")).sum()
    return dated.sort_values(["user_id", "timestamp"]) if target_count >= MIN_ROW_COUNT // 3 else visits


def _index_user_periods(visits: pd.DataFrame, day_count: int) -> np.ndarray:
    """Return an index for each pair of a user and a period of `day_count` local days."""
    local_s = visits["timestamp"] + 60 * visits["utc_offset"].astype(int)
    return pd.factorize(visits["user_id"] * 100_000 + local_s // (DAY_S * day_count))[0]


def _subsample_visits(visits: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """Drop a random fraction of the users, of the user-days and of the visits."""
    user_day = _index_user_periods(visits, 1)
    is_kept = np.ones(len(visits), bool)
    for group_index in (visits["user_id"].to_numpy(), user_day, np.arange(len(visits))):
        is_kept &= rng.random(group_index.max() + 1)[group_index] < rng.choice([1, 1, 1, 1, 0.6, 0.3])
    return _filter_visits(visits, is_kept)


def _truncate_activity(visits: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """Limit each user to a random period of days or weeks, since public logs omit their low-activity users."""
    user = visits["user_id"].to_numpy()
    time_s = visits["timestamp"].to_numpy()
    center_s = np.zeros(user.max() + 1)
    user_count = user.max() + 1
    order = rng.permutation(len(user))
    center_s[user[order]] = time_s[order]
    return _filter_visits(
        visits, np.abs(time_s - center_s[user]) < DAY_S * np.exp(rng.uniform(0, 5.5, user_count))[user]
    )


def _add_long_tail(
    visits: pd.DataFrame, venues: pd.DataFrame, rng: np.random.Generator
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Move some (user, venue) pairs to new venues nearby, since public logs omit their rare venues."""
    pair_index, pairs = pd.factorize(visits["user_id"] * len(venues) + visits["item_id"])
    is_moved = rng.random(len(pairs)) < rng.uniform(0.05, 0.6) / np.sqrt(np.bincount(pair_index))
    new_venues = venues.iloc[pairs[is_moved] % len(venues)].copy()
    new_venues[["latitude", "longitude"]] += rng.normal(0, 0.003, (len(new_venues), 2))
    venue = np.where(is_moved[pair_index], len(venues) + np.cumsum(is_moved)[pair_index] - 1, visits["item_id"])
    return visits.assign(item_id=venue), pd.concat([venues, new_venues], ignore_index=True)


def _merge_into_hubs(visits: pd.DataFrame, venues: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """Reassign some venues' visits to the most visited venue of their grid cell, such as a station or a mall."""
    cell_degrees = rng.uniform(0.005, 0.03)
    cells = [venues[axis] // cell_degrees for axis in ("latitude", "longitude")]
    hub = visits["item_id"].value_counts().reindex(venues.index, fill_value=0).groupby(cells).transform("idxmax")
    venue = np.where(rng.random(len(venues)) < rng.uniform(0.3, 0.9), hub, venues.index)
    return visits.assign(item_id=venue[visits["item_id"]])


def _filter_visits(visits: pd.DataFrame, is_kept: np.ndarray) -> pd.DataFrame:
    """Apply the mask `is_kept`, unless fewer than `MIN_ROW_COUNT` visits would remain."""
    return visits[is_kept] if is_kept.sum() >= MIN_ROW_COUNT else visits
