"""Download of a published dataset, verified by its SHA-256 hash."""

import logging
import sys
from pathlib import Path
from typing import Any

import pooch
import requests

from recbole_stgcan.errors import UserError

logger = logging.getLogger(__name__)

TIMEOUT_S = 30


def download_dataset(name: str, download: dict[str, Any], cache_directory: Path) -> Path:
    """Return the path of a dataset's verified file, downloading it unless it is cached.

    Args:
        name: The name of the dataset.
        download: The `download` entry of its properties: `file`, `bytes`, `sha256`, and `urls`, tried in order.
        cache_directory: The directory of downloaded files.

    Raises:
        UserError: If no URL returns a file with the expected hash.
    """
    file_name = download["file"]
    logger.info(
        "Fetching %s (%.0f MB) into %s, unless it is cached.", file_name, download["bytes"] / 1e6, cache_directory
    )
    pooch.get_logger().setLevel(logging.WARNING)
    downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=TIMEOUT_S, chunk_size=1 << 16)
    failures = []
    for url in download["urls"]:
        try:
            return Path(pooch.retrieve(url, download["sha256"], file_name, cache_directory, downloader=downloader))
        except (requests.RequestException, ValueError) as error:
            failures.append(f"  {url}: {_describe_failure(error)}\n")
    raise UserError(
        f"Could not download {name}. Tried:\n{''.join(failures)}"
        f"Download {file_name} manually, then pass --dataset={name} --source={file_name}"
    )


def _describe_failure(error: Exception) -> str:
    match error:
        case requests.HTTPError(response=response) if response is not None:
            return f"HTTP status {response.status_code}"
        case requests.exceptions.ChunkedEncodingError():
            return "the response was truncated"
        case requests.RequestException():
            return f"no response ({type(error).__name__})"
    return "the file's SHA-256 hash differs from the published one"
