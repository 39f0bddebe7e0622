"""Small synthetic datasets, perturbations of them, and a model's scores on them."""

import math
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from recbole_stgcan.config.settings import Settings
from recbole_stgcan.config.split_options import DEFAULT_SPLIT_OPTIONS, SplitOptions
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.data.interactions import EventTable, Split
from recbole_stgcan.data.loading import build_dataset
from recbole_stgcan.data.units import HOUR_S
from recbole_stgcan.dataset_prep.atomic import AtomicFiles
from recbole_stgcan.evaluation.evaluation_set import EvaluationSet, build_protocol_eligibility
from recbole_stgcan.ranking.filters import Filters
from recbole_stgcan.training.experiment import Experiment

START_S = 1_700_000_000
TIME_STEP_S = 1200  # The resolution of the random timestamps. It is coarse, so that many visits share a timestamp.
MAX_SIZE_FACTOR = 20


def build_atomic_files(user: np.ndarray, venue: np.ndarray, time_s: np.ndarray, **extra_columns: Any) -> AtomicFiles:
    """Build RecBole atomic files in memory. Each venue gets seeded coordinates and one of five categories.

    Args:
        user: The user number of each visit. User 7 gets the id `u0007`.
        venue: The venue number of each visit. Venue 7 gets the id `v007`.
        time_s: The Unix time of each visit.
        **extra_columns: Further columns of the interaction table.

    Returns:
        The tables of a prepared dataset, with an empty manifest.
    """
    interactions = pd.DataFrame(
        {"user_id": [f"u{number:04}" for number in user], "item_id": [f"v{number:03}" for number in venue]}
    ).assign(timestamp=np.asarray(time_s, np.int64), utc_offset=0, **extra_columns)
    venue_ids = sorted(set(interactions["item_id"]))
    latitude, longitude = np.random.default_rng(0).normal([[40.7], [-74.0]], 0.03, (2, len(venue_ids)))
    categories = [f"c{index % 5}" for index in range(len(venue_ids))]
    return AtomicFiles(
        manifest={},
        inter=interactions,
        gps=pd.DataFrame({"item_id": venue_ids, "latitude": latitude, "longitude": longitude}),
        item=pd.DataFrame({"item_id": venue_ids, "category": categories}),
        tkg=interactions.rename(columns={"user_id": "head_id", "item_id": "tail_id"}),
        kg=pd.DataFrame({"head_id": venue_ids, "relation_id": "in", "tail_id": categories}),
        link=pd.DataFrame({"item_id": venue_ids, "entity_id": venue_ids}),
    )


def build_synthetic_dataset(
    user: np.ndarray,
    venue: np.ndarray,
    time_s: np.ndarray,
    protocol: str = "leave_one_out",
    fold: int = 0,
    **split_options: Any,
) -> Dataset:
    """Build a dataset from the columns that `build_atomic_files` takes, and split it as `build_dataset` does."""
    return build_dataset(build_atomic_files(user, venue, time_s), protocol, fold, split_options)


def generate_check_datasets(settings: Settings) -> tuple[Dataset, Dataset]:
    """Generate the two datasets of the checks, with the protocol and the split settings of `settings`.

    Returns:
        A dataset under `settings.protocol`, or under `user_ratio` if that is None or `future`; and one under `future`.

    Raises:
        UserError: A split setting does not apply to the protocol, or leaves a split without queries.
    """
    options = dict(settings.split_options)
    train_ratio, *held_out_ratios = settings.split_ratios or DEFAULT_SPLIT_OPTIONS["split_ratios"]
    # A small split needs a larger dataset to have enough queries.
    size_factor = min(math.ceil(max(0.5 / train_ratio, 0.1 / min(held_out_ratios))), MAX_SIZE_FACTOR)
    temporal_options = {name: options[name] for name in options.keys() & {"split_ratios", "split_dates"}}
    options.pop("split_dates", None)
    if settings.protocol == "trajectory":
        dataset = _generate_trajectory_dataset(6 * size_factor, options)
    else:
        protocol = "leave_one_out" if settings.fold or settings.protocol == "leave_one_out" else "user_ratio"
        dataset = generate_random_dataset(row_count=300 * size_factor, protocol=protocol, fold=settings.fold, **options)
    return dataset, generate_temporal_dataset(400 * size_factor, **temporal_options)


def _generate_trajectory_dataset(user_count: int, options: SplitOptions) -> Dataset:
    """Generate 20 trajectories of random visits for each user. About a quarter are too short, and are dropped."""
    rng = np.random.default_rng(0)
    resolved_options = {**DEFAULT_SPLIT_OPTIONS, **options}
    gap_s = int(resolved_options["trajectory_gap_hours"] * HOUR_S)
    lengths = np.maximum(resolved_options["min_trajectory_length"] + rng.integers(-1, 3, 20 * user_count), 1)
    user = np.repeat(np.arange(len(lengths)) // 20, lengths)
    intervals_s = np.minimum(TIME_STEP_S * rng.integers(1, 4, len(user)), gap_s)
    intervals_s[np.cumsum(lengths) - lengths] = gap_s + TIME_STEP_S * rng.integers(1, 40, len(lengths))
    time_s = START_S + pd.Series(intervals_s).groupby(user).cumsum().to_numpy()
    return build_synthetic_dataset(user, rng.integers(15, size=len(user)), time_s, "trajectory", **options)


def generate_random_dataset(
    user_count: int = 12, venue_count: int = 15, row_count: int = 300, protocol: str = "leave_one_out", **options: Any
) -> Dataset:
    """Generate a dataset of uniformly random visits, with a fixed seed.

    Args:
        user_count: The number of users to sample from.
        venue_count: The number of venues to sample from.
        row_count: The number of visits.
        protocol: The name of the split protocol.
        **options: The fold and the split settings.

    Returns:
        The dataset with its split.
    """
    rng = np.random.default_rng(0)
    time_s = START_S + TIME_STEP_S * rng.integers(row_count, size=row_count)
    return build_synthetic_dataset(
        rng.integers(user_count, size=row_count), rng.integers(venue_count, size=row_count), time_s, protocol, **options
    )


def generate_temporal_dataset(row_count: int = 400, **split_options: Any) -> Dataset:
    """Generate a dataset in which new users and venues appear up to the last visit, in random order of their ids.

    Args:
        row_count: The number of visits.
        **split_options: `split_ratios`, or `split_dates`, around which the visits are then placed.

    Returns:
        The dataset, split by the `future` protocol.
    """
    rng = np.random.default_rng(0)
    growth = 0.2 + np.arange(row_count) / row_count
    user = rng.permutation(28)[(rng.random(row_count) * growth * 14).astype(int)]
    venue = rng.permutation(120)[(rng.random(row_count) * growth * 60).astype(int)]
    venue = np.where(rng.random(row_count) < 0.5, venue, rng.integers(6, size=row_count))
    time_s = START_S + TIME_STEP_S * np.sort(rng.integers(row_count, size=row_count))
    if split_dates := split_options.get("split_dates"):
        # The visits have a UTC offset of 0, so a local date is in UTC.
        dates = map(datetime.fromisoformat, split_dates)
        valid_s, test_s = (date.replace(tzinfo=date.tzinfo or UTC).timestamp() for date in dates)
        knots_s = np.quantile(time_s, [0, 0.8, 0.9, 1])
        moved_knots_s = [valid_s - (knots_s[1] - knots_s[0]), valid_s, test_s, test_s + (knots_s[3] - knots_s[2])]
        time_s = np.interp(time_s, knots_s, moved_knots_s)
    return build_synthetic_dataset(user, venue, time_s, "future", **split_options)


def replace_interaction_columns(dataset: Dataset, **columns: np.ndarray) -> Dataset:
    """Return a copy of `dataset` with `columns` replaced, in both its interactions and its graph events."""
    interactions = replace(dataset.checkins, **columns)
    events = EventTable(interactions.user, interactions.venue, interactions.time_s, interactions.split)
    return replace(dataset, log=replace(dataset.log, checkins=interactions, events=events))


def perturb_visits(dataset: Dataset, is_perturbed: np.ndarray) -> Dataset:
    """Give some visits a different venue and a longer stay.

    Args:
        dataset: The original dataset.
        is_perturbed: A boolean mask over its interactions.

    Returns:
        A modified copy.
    """
    venue = dataset.checkins.venue
    venue_count = len(dataset.venue_table) - 1
    offset = np.random.default_rng(0).integers(venue_count - 1, size=len(venue), dtype=venue.dtype)
    return replace_interaction_columns(
        dataset,
        venue=np.where(is_perturbed, (venue + offset) % venue_count + 1, venue),
        stay_s=dataset.checkins.stay_s + is_perturbed * np.int32(607),  # The increase is below TIME_STEP_S.
    )


def truncate_dataset(dataset: Dataset, row: int) -> tuple[Dataset, int]:
    """Keep one row and the visits that are strictly earlier, with only the ids that occur in them.

    Args:
        dataset: The original dataset.
        row: The index of the last interaction to keep.

    Returns:
        The truncated dataset, and the index of `row` in it.
    """
    is_kept = dataset.checkins.time_s < dataset.checkins.time_s[row]
    is_kept[row] = True
    truncated = replace_interaction_columns(
        dataset, split=np.where(is_kept, Split.TRAIN, Split.TEST)
    ).select_training_rows()
    return replace_interaction_columns(truncated, split=dataset.checkins.split[is_kept]), int(
        np.count_nonzero(is_kept[:row])
    )


def build_evaluation_set(experiment: Experiment, rows: ArrayLike, dataset: Dataset | None = None) -> EvaluationSet:
    """Build an evaluation set from selected targets.

    Args:
        experiment: The experiment whose settings apply.
        rows: The interaction index of each target, or a single index. The first one determines the split.
        dataset: A perturbed dataset to use instead of the experiment's.

    Returns:
        An evaluation set with one query for each row.
    """
    dataset = dataset or experiment.dataset
    targets = np.atleast_1d(rows)
    eligibility = build_protocol_eligibility(dataset, experiment.settings)
    return replace(EvaluationSet.from_split(eligibility, dataset.checkins.split[targets[0]]), target_rows=targets)


def score_queries(experiment: Experiment, rows: ArrayLike, dataset: Dataset | None = None) -> np.ndarray:
    """Score all venues for selected targets, through the code path of evaluation.

    Args:
        experiment: The experiment whose model scores.
        rows: The interaction index of each target, or a single index.
        dataset: A perturbed dataset to use instead of the experiment's.

    Returns:
        Scores [row_count, venue_count] without the padding column. Ineligible venues have minus infinity.
    """
    evaluation_set = build_evaluation_set(experiment, rows, dataset)
    venue_count = len(evaluation_set.eligibility.snapshot.venue_table)
    ranked = evaluation_set.create_pipeline(experiment.model).recommend_top_k(
        evaluation_set.queries, venue_count, Filters()
    )
    matrix = np.full((len(evaluation_set), venue_count), -np.inf, np.float32)
    matrix[ranked.query, ranked.venue] = ranked.score
    return matrix[:, 1:]
