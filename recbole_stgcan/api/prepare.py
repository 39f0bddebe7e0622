"""The `prepare` command. It needs neither torch, RecBole nor Ray."""

from pathlib import Path
from typing import Any

from recbole_stgcan.api.job_config import JobConfig
from recbole_stgcan.config.values import validate_option
from recbole_stgcan.dataset_prep.manifest import get_dropped_row_counts, read_manifest
from recbole_stgcan.dataset_prep.options import PrepareOptions
from recbole_stgcan.errors import UserError, format_suggestion
from recbole_stgcan.files import get_properties_directory, read_yaml
from recbole_stgcan.progress import show_status


class DatasetPath(Path):
    """The path of a prepared dataset's directory."""

    @property
    def dropped_rows(self) -> dict[str, int]:
        """The number of source rows that could not be parsed, by cause."""
        return get_dropped_row_counts(read_manifest(self))


def prepare(dataset: str | None = None, **options: Any) -> DatasetPath:
    """Download a dataset, or convert a visit log, into RecBole's atomic files.

    Args:
        dataset: The dataset name: `demo`, `nyc`, `tky` or `gowalla`, or any other name for a `source`.
        **options: `source` is the visit log (files, a directory, a DataFrame, or a database URL with `query`), `places`
            is an optional venue table, and `data_path` is the parent of the dataset's directory. Reader options such
            as `column`, `timezone` and `bbox`, `config_files` and `show_progress` are also accepted.

    Returns:
        The dataset's directory, `DATA_PATH/DATASET`.

    Raises:
        UserError: An option is invalid, or the source cannot be read.
    """
    config = JobConfig.from_arguments(None, dataset, options)
    if "output" in config.overrides:
        raise UserError("prepare has no --output. It writes to DATA_PATH/NAME: set --data_path=DIR --dataset=NAME.")
    if unknown_keys := sorted(config.overrides.keys() - {"data_path", "show_progress"}):
        suggestion = format_suggestion(
            unknown_keys[0], ["data_path", "dataset", "source", "places", *PrepareOptions.model_fields]
        )
        raise UserError(f"prepare has no setting --{unknown_keys[0]}.{suggestion or ' --help lists the options.'}")
    # The defaults are read from their file, because resolving a model's settings requires RecBole to be installed.
    settings = read_yaml(get_properties_directory() / "overall.yaml") | config.overrides
    data_path = validate_option("data_path", settings["data_path"], Path)
    with (
        show_status("preparing the dataset", validate_option("show_progress", settings["show_progress"], bool)),
        config.prepare_dataset(data_path, keep_lock=False) as directory,
    ):
        return DatasetPath(directory)
