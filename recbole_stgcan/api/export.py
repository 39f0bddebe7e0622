"""The `export` job."""

from pathlib import Path
from typing import Any, Literal

from recbole_stgcan.api.directories import require_empty_directory
from recbole_stgcan.api.job_config import JobConfig
from recbole_stgcan.config.values import Count, validate_option
from recbole_stgcan.errors import UserError


def export(
    dataset: str | None = None,
    *,
    output: str | Path | None = None,
    split: str = "test",
    model: str | type | None = None,
    run: str | Path | None = None,
    k: int = 100,
    **settings: Any,
) -> Path:
    """Write the queries of a split without their targets, or the training rows, for an external method.

    Args:
        dataset: The name of the dataset.
        output: A new directory for the JSON Lines files.
        split: The split to export: train, valid or test.
        model: A model that needs no training, whose predictions are exported too; or the class of a run's model.
        run: The directory of a finished run, whose queries and predictions are exported.
        k: The number of venues in each exported prediction.
        **settings: Settings such as `protocol`, and the options that prepare the dataset.

    Returns:
        The output directory.

    Raises:
        UserError: If an option is invalid, or `output` is not empty.
    """
    split = validate_option("split", split, Literal["train", "valid", "test"])
    k = validate_option("k", k, Count)
    if not output:
        raise UserError("export needs --output=DIR.")
    if run and (dataset or settings):
        raise UserError("A run is exported with its own data and settings. Remove --dataset and the settings.")
    require_empty_directory(directory := Path(output))

    from recbole_stgcan.data.interactions import Split
    from recbole_stgcan.evaluation import prediction_io
    from recbole_stgcan.evaluation.evaluation_set import EvaluationSet, build_protocol_eligibility
    from recbole_stgcan.models.loading import build_untrained_model, load_model
    from recbole_stgcan.storage.run import Run

    if run:
        ranker, data = load_model(Run(run, model), for_serving=False)
    else:
        job = JobConfig.from_arguments(model or "Habit", dataset, settings)
        resolved_settings, data = job.load_dataset(job.resolve_settings())
        ranker = build_untrained_model(resolved_settings, data.select_training_rows())
    queries = EvaluationSet.from_split(build_protocol_eligibility(data, ranker.settings), Split[split.upper()])
    if split == "train":
        files = {"visits": prediction_io.generate_training_records(queries)}
    else:
        files = {
            "queries": prediction_io.generate_query_records(queries, ranker.settings),
            "venues": prediction_io.generate_venue_records(queries, ranker.settings),
        }
        if run or model:
            top_venues = queries.rank_targets(ranker, min(k, len(data.venue_table))).top_venues
            files["predictions"] = prediction_io.generate_prediction_records(queries, ranker.settings, top_venues)
    directory.mkdir(parents=True, exist_ok=True)
    for name, records in files.items():
        prediction_io.write_json_lines(directory / f"{name}.jsonl", records)
    return directory
