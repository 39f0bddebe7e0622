"""The `evaluate` job."""

from pathlib import Path
from typing import Any

from recbole_stgcan.api.directories import require_empty_directory
from recbole_stgcan.config.settings import pop_device_settings
from recbole_stgcan.config.values import WithinDays, validate_option
from recbole_stgcan.dataset_prep.inputs import Records, format_source_name, normalize_sources
from recbole_stgcan.dataset_prep.options import PrepareOptions
from recbole_stgcan.errors import UserError
from recbole_stgcan.progress import show_status
from recbole_stgcan.serving.reader_options import VISIT_OPTIONS, reject_unused_options, select_applicable_options


def evaluate(
    run: str | Path | None = None,
    *,
    source: Records | None = None,
    places: Records | None = None,
    later: Records | None = None,
    output: str | Path | None = None,
    model: str | type | None = None,
    target_time: bool | None = None,
    within_days: int | None = None,
    min_visitors: int | None = None,
    private_categories: str | list[str] | None = None,
    builtin_privacy_rules: bool | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Evaluate a finished run, or the pretrained CountNet on a log.

    Args:
        run: The directory of a finished run, whose validation and test queries are ranked again.
        source: A visit log on which to evaluate the pretrained CountNet, instead of a run.
        places: A venue table for `source` or `later`.
        later: Visits that followed the run's data. They are replayed in order, and replace its test queries.
        output: A new directory for result.json and ranks.parquet.
        model: The class of a run's custom model; or with `source`, a model that needs no training.
        target_time: Whether queries know the time of the next visit. It applies to --source only.
        within_days: Evaluates discovery on the last this many days, from 1 to 90, beside Popular and a tuned EASE.
        min_visitors: The number of other users who must have visited a venue before it is eligible.
        private_categories: Additional categories whose venues are eligible for their visitors only.
        builtin_privacy_rules: Whether the built-in private categories and home detection apply.
        **options: Read options such as `column` and `timezone`, and `threads`, `use_gpu` and `gpu_id`.

    Returns:
        The content of result.json.

    Raises:
        UserError: If an option or an input file is invalid, or the run has not finished.
    """
    from recbole_stgcan.storage.external_result import write_result
    from recbole_stgcan.storage.migrations import get_serving_settings
    from recbole_stgcan.storage.pretrained import (
        build_pretrained_settings,
        load_dataset_from_source,
        require_run_or_source,
    )
    from recbole_stgcan.storage.run import Run

    device_settings = pop_device_settings(options)
    read_options = PrepareOptions.parse_strict("evaluate", options, ["source", "later", "output"])
    require_run_or_source(run, source)
    stored = Run(run, model) if run else None
    if within_days is not None:
        within_days = validate_option("within_days", within_days, WithinDays)
        if later is not None or target_time is not None:
            raise UserError("--within_days tests the end of the log. Remove --later and --target_time.")
    settings = stored.settings if stored else build_pretrained_settings(model, device_settings)
    if later is not None or builtin_privacy_rules is not None or within_days:
        settings = get_serving_settings(settings)
    settings = settings.override_eligibility(min_visitors, private_categories, builtin_privacy_rules)
    if stored:
        stored.require_finished()
        if target_time is not None:
            raise UserError("A run is evaluated with the --target_time that it was trained with. Remove the option.")
        if places is not None and later is None:
            raise UserError("With --run, --places describes the venues of --later. Add --later, or remove --places.")
        tables = [table for group in (later, places) for table in (group if isinstance(group, list) else [group])]
        applicable = set() if later is None else select_applicable_options(VISIT_OPTIONS, tables)
        reject_unused_options("a run", read_options.get_explicit_values(), applicable)
        if later is None and not within_days and settings != stored.settings and settings.protocol != "future":
            raise UserError(
                f"The {settings.protocol} protocol ranks every venue. The policy applies only with --later."
            )
    elif later is not None:
        raise UserError("--later needs --run. With --source, append the later visits to the log, whose end is tested.")
    elif target_time is not None:
        settings = settings.replace(target_time=target_time)
    if output:
        require_empty_directory(Path(output))
    with show_status("evaluating", settings.show_progress):
        if not stored:
            # Reading the log first reports its errors before the slow import of torch.
            dataset = load_dataset_from_source(source, places, read_options, for_serving=bool(within_days))
            settings = settings.replace(dataset=", ".join(map(format_source_name, normalize_sources(source))))
        if within_days:
            from recbole_stgcan.evaluation.discovery import evaluate_discovery_on_dataset
            from recbole_stgcan.serving.scorer_loading import load_discovery_scorer

            scorer = load_discovery_scorer(settings, stored, within_days, device_settings)
            summary, table = evaluate_discovery_on_dataset(stored.load_dataset() if stored else dataset, scorer)
        else:
            from recbole_stgcan.evaluation.evaluators import evaluate_pretrained, evaluate_replay, evaluate_run
            from recbole_stgcan.threads import use_torch_threads

            with use_torch_threads(settings.replace(**device_settings).threads):
                if stored and later is not None:
                    summary, table = evaluate_replay(stored, settings, later, places, read_options, device_settings)
                elif stored:
                    summary, table = evaluate_run(stored, settings, device_settings)
                else:
                    summary, table = evaluate_pretrained(dataset, settings)
    if output:
        write_result(Path(output), summary, table)
    return summary
