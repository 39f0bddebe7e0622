"""The `compare` command: several models evaluated on the same queries."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recbole_stgcan.api.directories import open_job_directory, sanitize_file_name
from recbole_stgcan.api.job_config import merge_config_files
from recbole_stgcan.api.plan import ComparisonPlan, build_plans
from recbole_stgcan.config.registry import compute_source_hashes
from recbole_stgcan.config.split_options import format_protocol
from recbole_stgcan.config.values import Count, validate_option
from recbole_stgcan.errors import UserError
from recbole_stgcan.files import hash_json
from recbole_stgcan.tuning.search_space import load_search_space

if TYPE_CHECKING:
    from recbole_stgcan.config.settings import Settings
    from recbole_stgcan.reporting.comparison_directory import Comparison
    from recbole_stgcan.storage.external_result import ComparableResult

logger = logging.getLogger(__name__)


def compare(
    models: Any = None,
    dataset: Any = None,
    *,
    seeds: int | None = None,
    folds: int | None = None,
    trials: int | None = None,
    output: str | Path | None = None,
    ray_address: str | None = None,
    **settings: Any,
) -> Comparison:
    """Train several models and the Habit baseline, and evaluate them on the same queries.

    A repeated call reuses the finished runs. A model that fails is reported, and does not stop the others.

    Args:
        models: The models to compare, as comma-separated names, `paper` (the default), `all`, or paths of external
            predictions. Python and config files also accept a list, or a mapping from labels to settings.
        dataset: The datasets to use, as comma-separated names. Python and config files also accept a list, or a
            mapping from names to options.
        seeds: Each model is trained with this many consecutive seeds. The default is 1.
        folds: Each model is trained on this many folds; more than 1 implies the `leave_one_out` protocol. The default
            is 1.
        trials: Each trainable model is first tuned on the validation split with this many trials. By default no model
            is tuned.
        output: The runs and the result tables are written to this directory. The default is a directory under `runs/`
            that is named after the datasets and a hash of the settings.
        ray_address: The runs are distributed over the Ray cluster at this address. By default they run sequentially
            in this process.
        **settings: A setting applies to every model that has it, and `LABEL.setting` applies to one model. Dataset
            options such as `source` and `config_files` are also accepted.

    Returns:
        The metrics, the runs and the failures of the models.

    Raises:
        UserError: An argument is invalid, `output` holds other files, or every run failed.
    """
    overrides = merge_config_files(settings, seeds=seeds, folds=folds, trials=trials)
    seed_count = validate_option("seeds", overrides.pop("seeds", 1), Count)
    fold_count = validate_option("folds", overrides.pop("folds", 1), Count)
    trial_count = validate_option("trials", overrides.pop("trials", None), Count | None)
    plans = [_enable_folds(plan) if fold_count > 1 else plan for plan in build_plans(models, dataset, overrides)]
    if trial_count:
        for plan in plans:
            for label, model_settings in plan.settings.items():
                load_search_space(
                    None, model_settings, plan.fixed_keys[label]
                )  # Rejects an invalid space before training.
    # The hash of this key names the directory, so a change to its format makes finished comparisons train again.
    cache_key = [model_settings.compute_cache_key() for plan in plans for model_settings in plan.settings.values()]
    dataset_names = "+".join(plan.config.dataset for plan in plans)[:100]
    output_directory = open_job_directory("compare", output, dataset_names, [*cache_key, *filter(None, [trial_count])])

    from recbole_stgcan.api.grid import run_grid
    from recbole_stgcan.reporting.comparison_directory import Comparison

    for plan in plans[1:]:  # Reports an error in a later dataset before training on the first.
        plan.config.load_dataset(plan.settings["Habit"])
    comparisons = {}
    for plan in plans:
        directory = output_directory / sanitize_file_name(plan.config.dataset) if len(plans) > 1 else output_directory
        directory.mkdir(exist_ok=True)
        external_results = _import_external_results(plan, directory) if plan.prediction_paths else {}
        settings_by_label, tuning_failures = (
            _tune_models(plan, trial_count, directory, ray_address) if trial_count else (plan.settings, {})
        )
        runs, failures = run_grid(plan.config, settings_by_label, seed_count, fold_count, directory, ray_address)
        comparisons[plan.config.dataset] = Comparison.from_runs(
            directory, "Comparison", {**runs, **external_results}, tuning_failures | failures, trial_count
        ).save()
    return (
        Comparison.from_children(output_directory, comparisons).save() if len(plans) > 1 else comparisons.popitem()[1]
    )


def _enable_folds(plan: ComparisonPlan) -> ComparisonPlan:
    """Return the plan with the `leave_one_out` protocol, which is the only one that defines folds."""
    if plan.prediction_paths:
        raise UserError("External predictions cover one set of queries, so --folds must be 1.")
    plan.settings["Habit"].replace(fold=1)  # Raises UserError if another protocol is set.
    return replace(
        plan, settings={label: settings.replace(protocol="leave_one_out") for label, settings in plan.settings.items()}
    )


def _tune_models(
    plan: ComparisonPlan, trial_count: int, directory: Path, ray_address: str | None
) -> tuple[dict[str, Settings], dict[str, str]]:
    """Return the settings of each label's best trial, and the error message of each label whose search failed."""
    from recbole_stgcan.api.search import has_trainable_parameters, run_search
    from recbole_stgcan.storage.serialization import compute_fingerprint
    from recbole_stgcan.tuning.cluster import open_lazy_ray_session

    habit_settings, dataset = plan.config.load_dataset(plan.settings["Habit"])
    dataset_hash = compute_fingerprint(dataset)
    tuned_settings = {}
    failures = {}
    with open_lazy_ray_session(ray_address, directory) as connect:
        for label, settings in plan.settings.items():
            base = settings.replace(protocol=habit_settings.protocol, threads=settings.threads or 1, eval_step=1)
            space = load_search_space(None, base, plan.fixed_keys[label])
            digest = hash_json(
                [base.compute_cache_key(), space, dataset_hash, trial_count, *compute_source_hashes(base.model)]
            )[:8]
            search_directory = directory / sanitize_file_name(f"search-{base.model}-{digest}")
            try:
                if has_trainable_parameters(base, dataset):
                    logger.info("Tuning %s", label)
                    trial_store = run_search(search_directory, base, space, dataset, trial_count, None, None, connect)
                    settings = settings.replace(**trial_store.get_best_trial().settings)
                tuned_settings[label] = settings
            except UserError as error:
                failures[label] = str(error)
    return tuned_settings, failures


def _import_external_results(plan: ComparisonPlan, directory: Path) -> dict[str, list[ComparableResult]]:
    """Score each predictions file, or read each output directory of `score`, and save the result in `directory`."""
    from recbole_stgcan.data.interactions import Split
    from recbole_stgcan.evaluation.evaluation_set import EvaluationSet, build_protocol_eligibility
    from recbole_stgcan.evaluation.evaluators import evaluate_predictions
    from recbole_stgcan.evaluation.metrics import compute_metrics
    from recbole_stgcan.storage.external_result import ExternalResult

    settings, dataset = plan.config.load_dataset(plan.settings["Habit"])
    test_set = EvaluationSet.from_split(build_protocol_eligibility(dataset, settings), Split.TEST)
    expected_queries = test_set.get_query_keys().assign(
        is_answerable=test_set.compute_target_eligibility(settings.target_time)
    )
    protocol = format_protocol({"protocol": settings.protocol, "split_options": settings.custom_split_options})
    results: dict[str, list[ComparableResult]] = {}
    for label, path in plan.prediction_paths.items():
        saved = ExternalResult(path) if path.is_dir() else None
        result, ranks = (saved.result, saved.ranks) if saved else evaluate_predictions(path, label, settings, dataset)
        if format_protocol(result) != protocol or not ranks[expected_queries.columns].equals(expected_queries):
            raise UserError(
                f"{path} does not match this comparison (protocol={protocol!r}, min_visitors={settings.min_visitors}): "
                "it was scored on another split or other queries, or their eligibility differs. "
                "Pass its predictions file in --models to score it again."
            )
        result |= {"test": compute_metrics(settings, ranks["rank"].to_numpy())}
        name = sanitize_file_name(f"{label}-{hash_json(result)[:8]}")
        results[label] = [ExternalResult.create(directory / name, result, ranks)]
    return results
