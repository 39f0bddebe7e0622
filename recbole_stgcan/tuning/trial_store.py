"""The trial store, `search.json`. Together with the trials' checkpoints, it is all that resuming a search needs."""

import json
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, Self

import pandas as pd
from pydantic import BaseModel, Field

from recbole_stgcan.errors import UserError
from recbole_stgcan.files import write_json
from recbole_stgcan.storage.run import SEARCH_FILE

FORMAT_VERSION = 1  # A file without a "format_version" key has version 1.


class TrialStatus(StrEnum):
    """The state of a trial, as `search.json` and `trials.csv` store it."""

    UNFINISHED = "unfinished"
    FINISHED = "finished"
    STOPPED_EARLY = "stopped early"
    FAILED = "failed"


class Trial(BaseModel, extra="forbid"):
    """One trial. The field names, or their aliases, are keys in `search.json`."""

    number: int
    settings: dict[str, Any]  # The searched settings only.
    status: TrialStatus = TrialStatus.UNFINISHED
    validation_scores: list[float] = Field(default=[], alias="curve")  # The value of `valid_metric` after each epoch.
    seconds: float = 0.0
    node: str = ""  # A prefix of the id of the Ray node.
    error: str = ""

    @property
    def best_score(self) -> float | None:
        """The highest validation score, or None if the trial failed or has not completed an epoch."""
        return max(self.validation_scores) if self.validation_scores and self.status != TrialStatus.FAILED else None


@dataclass
class TrialStore:
    """The trials of one search.

    Attributes:
        directory: The search's output directory.
        cache_key: A hash of the settings, the search space and the dataset.
        trials: All trials, by number.
        best_run_name: The name of the best trial's run directory, once that run is finished.
    """

    directory: Path
    cache_key: str
    trials: list[Trial] = field(default_factory=list)
    best_run_name: str | None = None

    @classmethod
    def load(cls, directory: Path, cache_key: str | None = None) -> Self:
        """Load the store of a search.

        Args:
            directory: The search's output directory.
            cache_key: The expected cache key. If it is given and the directory has no store, an empty one is returned.

        Raises:
            UserError: If the file is corrupt, has a newer format, or has another cache key.
        """
        path = directory / SEARCH_FILE
        if cache_key and not path.exists():
            return cls(directory, cache_key)
        try:
            content = {"format_version": 1} | json.loads(path.read_bytes())
            if (version := content["format_version"]) > FORMAT_VERSION:
                raise UserError(
                    f"{path} has format {version}, but this release reads formats up to {FORMAT_VERSION}. "
                    "Upgrade recbole-stgcan."
                )
            store = cls(directory, content["identity"], [Trial(**row) for row in content["trials"]], content["winner"])
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is corrupt. Restore it, or choose another --output.") from error
        if cache_key and cache_key != store.cache_key:
            raise UserError(f"{directory} contains a search with other settings, space or data. Use another --output.")
        return store

    @property
    def completed_trials(self) -> list[Trial]:
        """The trials that have finished, were stopped early or have failed."""
        return [trial for trial in self.trials if trial.status != TrialStatus.UNFINISHED]

    def save(self) -> None:
        """Write `search.json` atomically."""
        trials = [trial.model_dump(by_alias=True) for trial in self.trials]
        content = {
            "format_version": FORMAT_VERSION,
            "identity": self.cache_key,
            "winner": self.best_run_name,
            "trials": trials,
        }
        write_json(self.directory / SEARCH_FILE, content)

    def get_best_trial(self) -> Trial:
        """Return the trial with the highest validation score. Ties go to the earliest, and so to the defaults.

        Raises:
            UserError: If no trial has a score.
        """
        if scored_trials := [trial for trial in self.trials if trial.best_score is not None]:
            return max(scored_trials, key=lambda trial: trial.best_score or 0)
        errors = [trial.error for trial in self.trials if trial.error]
        cause = f"The first error: {errors[0]}" if errors else "None completed an epoch: increase --time_budget."
        raise UserError(f"No trial succeeded. {cause}")

    def build_table(self) -> pd.DataFrame:
        """Return one row per trial, with its status, score and settings, in descending order of score."""
        return pd.DataFrame(
            {
                "trial": trial.number,
                "status": trial.status.value,
                "valid": trial.best_score and round(trial.best_score, 4),
                "epochs": len(trial.validation_scores),
                "seconds": round(trial.seconds, 1),
                **trial.settings,
                "error": trial.error,
            }
            for trial in sorted(self.trials, key=lambda trial: (trial.best_score is None, -(trial.best_score or 0)))
        )


def get_checkpoint_path(directory: Path, trial_number: int) -> Path:
    """Return the absolute path of a trial's checkpoint within a search's output `directory`."""
    return directory.resolve() / "checkpoints" / f"trial-{trial_number}.safetensors"
