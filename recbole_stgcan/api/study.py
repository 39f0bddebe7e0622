"""The `study` command: the ablations and hyperparameter sweeps of the STGCAN paper."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import PositiveInt

from recbole_stgcan.api.directories import open_job_directory
from recbole_stgcan.api.job_config import JobConfig, Overrides
from recbole_stgcan.config.values import NonEmptyNameList, validate_option
from recbole_stgcan.errors import UserError
from recbole_stgcan.files import get_properties_directory, read_yaml

if TYPE_CHECKING:
    from recbole_stgcan.reporting.comparison_directory import Comparison


def study(
    dataset: str | None = None,
    *,
    parts: str | Sequence[str] | None = None,
    seeds: int = 3,
    output: str | Path | None = None,
    ray_address: str | None = None,
    **settings: Any,
) -> Comparison:
    """Run the paper's ablations and hyperparameter sweeps, and compare each variant with STGCAN as configured.

    The plots are written to `report.html`. A repeated call reuses the finished runs.

    Args:
        dataset: The dataset name: `demo`, `nyc`, `tky` or `gowalla`, or a custom dataset's name.
        parts: The experiments to run are chosen from `ablation`, `terms`, `embedding_size`, `depth` and `neighbours`.
            The default is all of them.
        seeds: Each variant is trained with this many consecutive seeds.
        output: The runs, the result tables and the report are written to this directory. The default is a directory
            under `runs/` that is named after the dataset and a hash of the settings.
        ray_address: The runs are distributed over the Ray cluster at this address. By default they run sequentially
            in this process.
        **settings: These values override STGCAN's default settings in every variant. Dataset options such as `source`
            and `config_files` are also accepted.

    Returns:
        The metrics, the runs and the failures of the variants.

    Raises:
        UserError: An argument is invalid, `output` holds other files, or every run failed.
    """
    config = JobConfig.from_arguments(None, dataset, settings)
    seed_count = validate_option("seeds", seeds, PositiveInt)
    reference = config.resolve_settings()
    if reference.model != "STGCAN":
        raise UserError(f"study supports only STGCAN, got --model={reference.model}. Omit --model.")
    settings_by_label = {"STGCAN": reference} | {
        label: config.resolve_settings("STGCAN", config.overrides | overrides)
        for label, overrides in _load_variants(parts).items()
    }
    output_directory = open_job_directory("study", output, config.dataset, reference.compute_cache_key())

    from recbole_stgcan.api.grid import run_grid
    from recbole_stgcan.api.report import report
    from recbole_stgcan.reporting.comparison_directory import Comparison

    runs, failures = run_grid(config, settings_by_label, seed_count, 1, output_directory, ray_address)
    comparison = Comparison.from_runs(output_directory, "Study", runs, failures).save()
    report(output_directory)
    return comparison


def _load_variants(parts: str | Sequence[str] | None) -> dict[str, Overrides]:
    """Return the overrides of each variant in the given parts of `study.yaml`, by label."""
    definitions = read_yaml(get_properties_directory() / "study.yaml")
    variants: dict[str, Overrides] = {}
    for part in validate_option("parts", parts or list(definitions), NonEmptyNameList):
        if (values := definitions.get(part)) is None:
            raise UserError(f"Unknown part {part}. Choose --parts from: {', '.join(definitions)}.")
        # A part is either a mapping from labels to overrides, or the list of values of the setting that it names.
        variants |= values if isinstance(values, dict) else {f"{part}={value}": {part: value} for value in values}
    return variants
