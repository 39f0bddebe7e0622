"""The result of an evaluation: the content of `result.json`, and a row for each test query."""

from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from recbole_stgcan.config.settings import Settings
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.data.units import DAY_S, HOUR_S
from recbole_stgcan.dataset_prep.atomic import NO_CATEGORY
from recbole_stgcan.dataset_prep.manifest import get_dropped_row_counts
from recbole_stgcan.evaluation.evaluation_set import EvaluationSet
from recbole_stgcan.evaluation.metrics import compute_metrics, compute_named_metrics
from recbole_stgcan.evaluation.simple_rules import rank_with_rule
from recbole_stgcan.models.base import NextPlaceModel
from recbole_stgcan.ranking.pipeline import TargetRanks

COVERAGE_K = 10
MIN_PREDICTION_COVERAGE = 0.99  # below this, a method could improve its mean distance by skipping hard queries


class EvaluationResult(NamedTuple):
    """The outcome of ranking a test set.

    Attributes:
        summary: The content of `result.json`.
        ranks: The content of `ranks.parquet`, with a row for each test query.
    """

    summary: dict[str, Any]
    ranks: pd.DataFrame

    def update(self, **fields: Any) -> Self:
        """Return the result with these keys of `summary` added or replaced."""
        return self._replace(summary=self.summary | fields)


def describe_evaluation(settings: Settings, dataset: Dataset, **splits: EvaluationSet) -> dict[str, Any]:
    """Return the keys of `result.json` that identify the model, the data and the queries of `splits`."""
    return {
        **settings.model_dump(include={"model", "dataset", "protocol", "fold", "target_time"}),
        "split_options": settings.custom_split_options,
        "dataset_note": dataset.manifest.get("note"),
        "is_filtered": dataset.is_filtered,
        "dropped_rows": get_dropped_row_counts(dataset.manifest),
        **count_queries(**splits),
    }


def count_queries(**splits: EvaluationSet) -> dict[str, dict[str, int]]:
    """Return the keys `queries` and `sampled_from` of `result.json`."""
    return {
        "queries": {name: len(split) for name, split in splits.items()},
        "sampled_from": {name: split.sampled_from for name, split in splits.items() if split.sampled_from},
    }


def evaluate_model(
    test: EvaluationSet, model: NextPlaceModel, training: Dataset, retained_row_fraction: float
) -> EvaluationResult:
    """Rank the test queries with `model`. The other parameters and the result are those of `summarize_ranks`."""
    return summarize_ranks(test, test.rank_targets(model, COVERAGE_K), model.settings, training, retained_row_fraction)


def summarize_ranks(
    test: EvaluationSet, ranks: TargetRanks, settings: Settings, training: Dataset, retained_row_fraction: float
) -> EvaluationResult:
    """Compute the metrics of a ranking, beside those of the Habit baseline.

    Args:
        test: The test queries.
        ranks: Their ranks, with the top `COVERAGE_K` venues.
        settings: The settings that name the metrics.
        training: The rows on which Habit is built.
        retained_row_fraction: The share of the source's rows that the dataset contains.

    Returns:
        A result whose summary has the keys `test`, `beyond_accuracy`, `habit` and `reach`.
    """
    venues = test.eligibility.snapshot.venue_table
    top_venue = ranks.top_venues[:, 0]
    targets = test.target_venues
    table = build_rank_table(test, ranks).assign(
        **compute_query_context(test, settings, training),
        top_distance_km=np.where(top_venue > 0, venues.compute_distance_km(top_venue, targets), np.nan),
        **({} if ranks.top_probability is None else {"top_probability": ranks.top_probability}),
    )
    has_category = (venues.category[targets] > 0) & ~venues.match_categories([NO_CATEGORY], targets)
    has_distances = np.mean(top_venue > 0) >= MIN_PREDICTION_COVERAGE
    beyond_accuracy = {
        f"coverage@{COVERAGE_K}": np.count_nonzero(np.unique(ranks.top_venues)) / (len(venues) - 1),
        "distance_km": table["top_distance_km"].mean() if has_distances else None,
        "median_distance_km": table["top_distance_km"].median() if has_distances else None,
        "category_accuracy": pd.Series(venues.category[top_venue] == venues.category[targets])[has_category].mean(),
    }
    decimal_places = settings.metric_decimal_place
    summary = {
        "test": compute_metrics(settings, ranks.rank),
        "beyond_accuracy": {
            name: None if pd.isna(value) else round(float(value), decimal_places)
            for name, value in beyond_accuracy.items()
        },
        "habit": compute_named_metrics(["recall"], [1, 10], table["habit_rank"].to_numpy(), decimal_places),
        "reach": {
            "rows_kept": round(retained_row_fraction, 4),
            "answerable": round(float(table["is_answerable"].mean()), 4),
        },
    }
    return EvaluationResult(summary, table)


def build_rank_table(test: EvaluationSet, ranks: TargetRanks) -> pd.DataFrame:
    """Return a row for each query, with its keys, its difficulty and its target's ranks."""
    snapshot = test.eligibility.snapshot
    last_visits = snapshot.checkins.take_rows(test.queries.last_row)
    return test.get_query_keys().assign(
        history_length=last_visits.position + 1,
        gap_hours=(test.queries.time_s - last_visits.time_s) / HOUR_S,
        distance_km=snapshot.venue_table.compute_distance_km(last_visits.venue, test.target_venues),
        is_return=ranks.novel_rank == 0,
        rank=_convert_finite_to_int(ranks.rank),
        rank_among_new=_convert_finite_to_int(ranks.novel_rank),
    )


def compute_query_context(test: EvaluationSet, settings: Settings, training: Dataset) -> dict[str, np.ndarray]:
    """Return the columns of the rank table that are the same for every model, including Habit's ranks."""
    return {
        "hour": test.eligibility.snapshot.checkins.week_s[test.target_rows] % DAY_S // HOUR_S,
        "is_answerable": test.compute_target_eligibility(settings.target_time),
        "habit_rank": rank_with_rule("Habit", test, settings, training),
    }


def _convert_finite_to_int(ranks: np.ndarray) -> np.ndarray:
    return ranks if np.isinf(ranks).any() else ranks.astype(int)
