"""Evaluations of a run's own queries, of later visits, of the pretrained weights and of external predictions."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from recbole_stgcan.config.settings import Settings
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.data.ingestion import validate_venues, validate_visits
from recbole_stgcan.data.interactions import Split
from recbole_stgcan.data.protocols import has_earlier_visit
from recbole_stgcan.data.store import InteractionStore
from recbole_stgcan.dataset_prep.inputs import Records
from recbole_stgcan.dataset_prep.options import PrepareOptions
from recbole_stgcan.errors import UserError
from recbole_stgcan.evaluation.environment import describe_environment, describe_reevaluation
from recbole_stgcan.evaluation.evaluation_set import EvaluationSet, build_protocol_eligibility
from recbole_stgcan.evaluation.prediction_io import read_prediction_ranks
from recbole_stgcan.evaluation.result import (
    EvaluationResult,
    count_queries,
    describe_evaluation,
    evaluate_model,
    summarize_ranks,
)
from recbole_stgcan.evaluation.simple_rules import evaluate_best_rule
from recbole_stgcan.index.eligibility import Eligibility
from recbole_stgcan.index.policy import EligibilityPolicy
from recbole_stgcan.models.base import NextPlaceModel
from recbole_stgcan.models.loading import build_untrained_model, load_model
from recbole_stgcan.storage.run import Run

logger = logging.getLogger(__name__)


def evaluate_run(run: Run, settings: Settings, device_settings: dict[str, Any]) -> EvaluationResult:
    """Rank a finished run's validation and test queries again, under the eligibility policy of `settings`."""
    model, dataset = load_model(run, False, device_settings)
    valid, test = _build_evaluation_sets(dataset, settings)
    summary, ranks = evaluate_model(test, model, dataset, dataset.retained_row_fraction)
    queries = run.result["queries"] | count_queries(valid=valid, test=test)["queries"]
    return EvaluationResult(run.result | summary, ranks).update(
        queries=queries, valid=valid.compute_metrics(model), **describe_reevaluation(run.result, dataset, model.device)
    )


def evaluate_replay(
    run: Run,
    settings: Settings,
    later: Records,
    places: Records | None,
    read_options: PrepareOptions,
    device_settings: dict[str, Any],
) -> EvaluationResult:
    """Predict each visit that follows a run's data, as serving would after observing all earlier visits.

    Args:
        run: A finished run.
        settings: The settings that define the eligibility policy.
        later: The later visits.
        places: A venue table for those visits.
        read_options: How the tables are read.
        device_settings: Overrides of `threads`, `use_gpu` and `gpu_id`.

    Raises:
        UserError: If `later` has no visit that can be a target.
    """
    model, dataset = load_model(run, True, device_settings)
    store = InteractionStore(dataset)
    if places is not None:
        store.upsert_venues(validate_venues(store, places, read_options.model_copy(update={"column": None})))
    batch = validate_visits(store, later, read_options)
    store.add_visits(batch.new_visits)
    checkins = store.snapshot.checkins
    end_s = InteractionStore(dataset).end_s
    is_added = checkins.split == Split.LATER
    is_later = is_added & (checkins.time_s >= end_s)
    if earlier_count := np.count_nonzero(is_added & ~is_later):
        logger.warning("%d visit(s) precede the end of the run's data. They are history, not queries.", earlier_count)
    rows = np.flatnonzero(is_later & has_earlier_visit(checkins.time_s, checkins.position))
    if not len(rows):
        raise UserError(
            f"--later holds no query: no user with an earlier visit has a new one after {np.datetime64(end_s, 's')} "
            "UTC, where the run's data ends. Pass the visits that followed that time."
        )
    eligibility = Eligibility.from_policy(store.snapshot, EligibilityPolicy.from_settings(settings))
    test = EvaluationSet.from_temporal_targets(eligibility, Split.LATER, rows)
    summary, ranks = evaluate_model(test, model, dataset, np.count_nonzero(is_added) / batch.row_count)
    replayed_dataset = replace(dataset, venue_table=store.snapshot.venue_table, log=store.snapshot.log)
    return EvaluationResult(run.result | summary | count_queries(test=test), ranks).update(
        later=True,
        queries=run.result["queries"] | {"test": len(test)},
        run_queries=run.result["queries"]["test"],
        run_test=run.result["test"],
        **describe_reevaluation(run.result, replayed_dataset, model.device),
    )


def evaluate_pretrained(dataset: Dataset, settings: Settings) -> EvaluationResult:
    """Evaluate a model that needs no training, beside the best simple rule (`best_rule` in the summary).

    `without_time` in the summary has the metrics of both with the time hidden.
    """
    valid, test = _build_evaluation_sets(dataset, settings)
    training = dataset.select_training_rows()

    def evaluate_beside_rule(model: NextPlaceModel) -> EvaluationResult:
        result = evaluate_model(test, model, dataset, dataset.retained_row_fraction)
        habit_ranks = result.ranks["habit_rank"].to_numpy()
        return result.update(best_rule=evaluate_best_rule(valid, test, model.settings, dataset, habit_ranks))

    model = build_untrained_model(settings, training)
    summary, ranks = evaluate_beside_rule(model)
    timeless_model = build_untrained_model(settings.replace(target_time=False), training)
    return EvaluationResult(describe_evaluation(settings, dataset, valid=valid, test=test) | summary, ranks).update(
        valid=valid.compute_metrics(model),
        without_time=evaluate_beside_rule(timeless_model).summary,
        environment=describe_environment(dataset, model.device),
    )


def evaluate_predictions(
    path: Path, name: str, settings: Settings, dataset: Dataset, split: str = "test"
) -> EvaluationResult:
    """Evaluate the predictions file of the external method `name`. `predictions` in the summary counts its errors."""
    test = EvaluationSet.from_split(build_protocol_eligibility(dataset, settings), Split[split.upper()])
    target_ranks, error_counts = read_prediction_ranks(path, test, settings)
    if errors := [f"{count:,} {kind.replace('_', ' ')}" for kind, count in error_counts.items() if count]:
        logger.warning("In %s: %s.", path, ", ".join(errors))
    summary, ranks = summarize_ranks(
        test, target_ranks, settings, dataset.select_training_rows(), dataset.retained_row_fraction
    )
    return EvaluationResult(describe_evaluation(settings, dataset, test=test) | summary, ranks).update(
        model=name,
        split=split,
        uses_target_time=settings.target_time,
        predictions=error_counts,
        environment=describe_environment(dataset),
    )


def _build_evaluation_sets(dataset: Dataset, settings: Settings) -> tuple[EvaluationSet, EvaluationSet]:
    eligibility = build_protocol_eligibility(dataset, settings)
    return EvaluationSet.from_split(eligibility, Split.VALID), EvaluationSet.from_split(eligibility, Split.TEST)
