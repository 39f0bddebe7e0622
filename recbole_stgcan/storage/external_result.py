"""The output directory of `score`: the result of an external method, which a comparison treats like a run."""

import json
from pathlib import Path
from typing import Any, Self

import pandas as pd

from recbole_stgcan.errors import UserError
from recbole_stgcan.files import hash_file, write_bytes, write_json
from recbole_stgcan.storage.run import RANKS_FILE, RESULT_FILE, Run

EXTERNAL_MANIFEST_FILE = "scored.json"


class ExternalResult:
    """The stored evaluation of an external method's predictions.

    Attributes:
        folder: The directory.
        result: The content of result.json.
        ranks: One row for each test query, with the rank of its target venue.
        history: An empty list, since there were no training epochs.

    Raises:
        UserError: If `score` did not write the directory, or a file does not match its hash.
    """

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        try:
            is_intact = json.loads((self.folder / EXTERNAL_MANIFEST_FILE).read_bytes()) == _hash_files(self.folder)
        except OSError, ValueError:
            is_intact = False
        if not is_intact:
            raise UserError(f"{folder} is not an intact output directory of `score`. Score the predictions again.")
        self.result = json.loads((self.folder / RESULT_FILE).read_bytes())
        self.ranks = pd.read_parquet(self.folder / RANKS_FILE)
        self.history: list[dict] = []

    @classmethod
    def create(cls, directory: Path, result: dict[str, Any], ranks: pd.DataFrame) -> Self:
        """Write `result`, `ranks` and their hashes to `directory`, and open it."""
        write_result(directory, result, ranks)
        write_json(directory / EXTERNAL_MANIFEST_FILE, _hash_files(directory))
        return cls(directory)


type ComparableResult = Run | ExternalResult


def open_result(directory: Path) -> ComparableResult:
    """Open `directory` as an external result if `score` wrote it, and otherwise as a run."""
    return ExternalResult(directory) if (directory / EXTERNAL_MANIFEST_FILE).exists() else Run(directory)


def write_result(directory: Path, result: dict[str, Any], ranks: pd.DataFrame) -> None:
    """Write result.json and ranks.parquet to `directory`, which is created if necessary."""
    directory.mkdir(parents=True, exist_ok=True)
    write_bytes(directory / RANKS_FILE, ranks.to_parquet(index=False))
    write_json(directory / RESULT_FILE, result)


def _hash_files(directory: Path) -> dict[str, str]:
    return {name: hash_file(directory / name) for name in (RESULT_FILE, RANKS_FILE)}
