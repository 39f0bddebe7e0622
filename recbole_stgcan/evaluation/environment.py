"""The `environment` of a result: the software, the device and the data from which its metrics were computed."""

import platform
import sys
from importlib import metadata
from typing import Any

from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.storage.serialization import compute_fingerprint
from recbole_stgcan.version import VERSION


def describe_environment(dataset: Dataset, device: object = "cpu") -> dict[str, str | None]:
    """Return the value of `environment` in `result.json`, for this process.

    Args:
        dataset: The evaluated dataset. Its hash covers the ids, the rows and their split.
        device: The device on which the queries were scored.
    """
    return {
        "recbole_stgcan": VERSION,
        "python": platform.python_version(),
        **{name: _get_installed_version(name) for name in ("torch", "recbole", "numpy")},
        "device": str(device),
        "dataset_sha256": compute_fingerprint(dataset),
    }


def describe_reevaluation(run_result: dict[str, Any], dataset: Dataset, device: object) -> dict[str, Any]:
    """Return the keys that replace the environment of a stored run's result when the run is evaluated again.

    Args:
        run_result: The run's stored result.
        dataset: The evaluated dataset.
        device: The device on which the queries were scored.

    Returns:
        `environment` for this process. If the run's differs, it is `run_environment`, which is None for a run that
        recorded none.
    """
    environment = describe_environment(dataset, device)
    run_environment = run_result.get("environment")
    return {"environment": environment} | (
        {} if run_environment == environment else {"run_environment": run_environment}
    )


def _get_installed_version(distribution: str) -> str | None:
    """Return the version of `distribution` without importing it, or None if it is not installed."""
    if module := sys.modules.get(distribution):
        return str(module.__version__)  # Unlike the metadata, it includes torch's build, such as "+cu132".
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
