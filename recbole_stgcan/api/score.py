"""The `score` job."""

from pathlib import Path
from typing import Any, Literal

from recbole_stgcan.api.directories import require_empty_directory
from recbole_stgcan.api.job_config import JobConfig
from recbole_stgcan.config.values import validate_option
from recbole_stgcan.errors import UserError


def score(
    dataset: str | None = None,
    *,
    predictions: str | Path | None = None,
    output: str | Path | None = None,
    split: str = "test",
    name: str | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Compute the metrics of an external method's predictions for exported queries.

    Args:
        dataset: The name of the dataset that was exported.
        predictions: A JSON Lines file with a query id and a ranked list of venues on each line.
        output: A new directory for the result, which `compare` accepts in place of a model.
        split: The split that was exported: valid or test.
        name: The method's name in tables. The default is the name of the predictions file.
        **settings: The settings of the export, such as `protocol` and `target_time`.

    Returns:
        The content of result.json.

    Raises:
        UserError: If an option is invalid, or the file is malformed or contains none of the queries.
    """
    split = validate_option("split", split, Literal["valid", "test"])
    job = JobConfig.from_arguments("Habit", dataset, settings)
    if not predictions:
        raise UserError('score needs --predictions=FILE, with lines of {"query": ID, "venues": [best first]}.')
    if output:
        require_empty_directory(Path(output))
    path = Path(predictions).expanduser()
    resolved_settings, data = job.load_dataset(job.resolve_settings())

    from recbole_stgcan.evaluation.evaluators import evaluate_predictions
    from recbole_stgcan.storage.external_result import ExternalResult

    result = evaluate_predictions(path, name or path.stem, resolved_settings, data, split)
    if output:
        ExternalResult.create(Path(output), *result)
    return result.summary
