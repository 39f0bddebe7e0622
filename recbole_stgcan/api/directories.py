"""Output directories. A command never writes into a directory that holds unrelated files."""

import re
from contextlib import suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from recbole_stgcan.config.registry import get_model_label
from recbole_stgcan.config.settings import Settings
from recbole_stgcan.errors import UserError
from recbole_stgcan.files import hash_json

RUNS_DIRECTORY = Path("runs")


def require_empty_directory(directory: Path) -> None:
    """Validate that `directory` is empty or does not exist.

    Raises:
        UserError: The path holds a run or any other file.
    """
    from recbole_stgcan.storage.run import MANIFEST_FILE, RESULT_FILE

    if (directory / RESULT_FILE).exists():
        raise UserError(f"{directory} holds a finished run. Choose another --output, or delete that directory.")
    if (directory / MANIFEST_FILE).exists():
        raise UserError(
            f"{directory} holds an unfinished run. Continue it with --resume={directory}, or choose another --output."
        )
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise UserError(f"{directory} exists and is not an empty directory. Choose another --output.")


def create_run_directory(settings: Settings) -> Path:
    """Create and return `runs/MODEL-DATASET-TIME`, with a numeric suffix if another process has taken that name."""
    stem = sanitize_file_name(f"{get_model_label(settings.model)}-{settings.dataset}-{datetime.now():%Y%m%d-%H%M%S}")
    for attempt in count(1):
        directory = RUNS_DIRECTORY / (stem if attempt == 1 else f"{stem}-{attempt}")
        with suppress(FileExistsError):
            directory.mkdir(parents=True)
            break
    return directory


def open_job_directory(command: str, output: str | Path | None, dataset_name: str, cache_key: Any) -> Path:
    """Create or reopen the output directory of a resumable command.

    Args:
        command: The name of the command. A hidden marker file of this name identifies the directory as the command's.
        output: The directory, or None for `runs/COMMAND-DATASET-HASH`.
        dataset_name: The dataset part of the default name.
        cache_key: A JSON-serializable value whose hash ends the default name, so that equal calls share a directory.

    Returns:
        The directory.

    Raises:
        UserError: The directory is not empty and has no marker file of this command.
    """
    default_name = sanitize_file_name(f"{command}-{dataset_name}-{hash_json(cache_key)[:8]}")
    directory = Path(output or RUNS_DIRECTORY / default_name)
    marker_file = directory / f".{command}"
    try:
        require_empty_directory(directory)
    except UserError:
        # Tested after the listing, because a concurrent process may create the marker file at any time before it.
        if not marker_file.exists():
            raise
    else:
        directory.mkdir(parents=True, exist_ok=True)
        marker_file.touch()
    return directory


def sanitize_file_name(text: str) -> str:
    """Replace each sequence of characters that are unsafe in a file name with an underscore."""
    return re.sub(r"[^\w.=+-]+", "_", text)
