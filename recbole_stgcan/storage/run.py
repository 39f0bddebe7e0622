"""The self-contained run directory, whose loading executes no code. docs/reference/files.md lists its files."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pandas as pd
import safetensors.numpy

from recbole_stgcan.config.registry import get_model_label, resolve_model_name, restore_settings
from recbole_stgcan.config.settings import Settings
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.data.ids import Vocabulary
from recbole_stgcan.dataset_prep.tombstones import Tombstones
from recbole_stgcan.errors import UserError
from recbole_stgcan.files import encode_json, hash_file, hash_json, write_bytes, write_json
from recbole_stgcan.progress import show_status
from recbole_stgcan.storage import migrations
from recbole_stgcan.storage.serialization import (
    deserialize_dataset,
    deserialize_training_schema,
    serialize_arrays,
    serialize_vocabulary,
)

MANIFEST_FILE = "run.json"
DATA_FILE = "data.safetensors"
VOCABULARY_FILE = "vocabulary.json"
TRAINING_SCHEMA_FILE = "basis.json"
WEIGHTS_FILE = "weights.safetensors"
REFIT_WEIGHTS_FILE = "refit.safetensors"
DISCOVERY_WEIGHTS_FILE = "discovery.safetensors"
CHECKPOINT_FILE = "checkpoint.safetensors"
REFIT_CHECKPOINT_FILE = "refit-checkpoint.safetensors"
RANKS_FILE = "ranks.parquet"
HISTORY_FILE = "history.json"
RESULT_FILE = "result.json"
REPORT_FILE = "report.html"
# These two are in a parent directory, if the run is part of a comparison or a search.
GRID_FILE = "grid.json"
SEARCH_FILE = "search.json"

_RESULT_SECTIONS = {"queries", "valid", "test"}
_RESULT_KEYS = {"model", "dataset", "dataset_note", "protocol", "target_time", "uses_target_time", *_RESULT_SECTIONS}


class Run:
    """A run directory. Each file is verified against its hash, and upgraded to the current format, when it is read.

    Args:
        folder: The run directory.
        model: The run's model class or its import path. It is required for a custom model that is neither an
            installed plug-in nor already registered in this process.

    Attributes:
        folder: The run directory.
        manifest: The content of run.json.
        format_version: The format of the stored files.

    Raises:
        UserError: If the directory is not a run, is damaged, has a newer format, or was trained with another model.
    """

    def __init__(self, folder: str | Path, model: str | type | None = None) -> None:
        self.folder = Path(folder)
        if not (self.folder / MANIFEST_FILE).is_file():
            raise UserError(
                f"{self.folder} is not a run directory: it has no {MANIFEST_FILE}. Pass the --output of training."
            )
        self.manifest = self._read_json(self.folder / MANIFEST_FILE)
        version = self.manifest.get("format_version") if isinstance(self.manifest, dict) else None
        if not isinstance(version, int) or version < 1:
            raise self._build_corruption_error(MANIFEST_FILE)
        if version > migrations.FORMAT_VERSION:
            raise UserError(
                f"{self.folder} has run format {version}, and this release reads up to {migrations.FORMAT_VERSION}. "
                "Upgrade recbole-stgcan."
            )
        if self.manifest.pop("own_sha256", None) != hash_json(self.manifest):
            raise self._build_corruption_error(MANIFEST_FILE)
        self.format_version = version
        if model:
            name = resolve_model_name(model)
            if not self.matches_model(model):
                stored_name = self.manifest["settings"]["model"]
                raise UserError(f"The run in {self.folder} has --model={stored_name}, not {name}.")
            self.manifest["settings"]["model"] = name

    @classmethod
    def create(cls, directory: Path, settings: Settings, dataset: Dataset) -> Self:
        """Write an unfinished run with `settings` and `dataset` to `directory`, and open it."""
        directory.mkdir(parents=True, exist_ok=True)
        files = serialize_dataset(dataset)
        for name, content in files.items():
            write_bytes(directory / name, content)
        _write_manifest(directory, _build_manifest(settings, dataset.manifest, {}), files)
        return cls(directory)

    @classmethod
    def open_or_create(cls, directory: Path, settings: Settings, dataset: Dataset) -> Self:
        """Open the run in `directory`, or else clear it and create one. The path must never come from the user."""
        if (directory / MANIFEST_FILE).exists():
            return cls(directory)
        shutil.rmtree(directory, ignore_errors=True)  # An interrupted `create` leaves files but no manifest.
        return cls.create(directory, settings, dataset)

    @cached_property
    def settings(self) -> Settings:
        """The settings that the run was trained with."""
        values = migrations.upgrade_settings(self.manifest["settings"], self.format_version)
        return restore_settings(values["model"], values)

    @property
    def dataset_manifest(self) -> dict[str, Any]:
        """The manifest of the dataset that the run was trained on."""
        return self.manifest["manifest"]

    @property
    def tombstones(self) -> Tombstones:
        """The records of the users deleted from this run, or from its dataset before training."""
        return Tombstones.from_manifest(self.dataset_manifest)

    @property
    def has_unrecorded_deletions(self) -> bool:
        """Whether a user was deleted by a release that stored no tombstones."""
        return migrations.has_unrecorded_deletions(self.manifest)

    @property
    def is_finished(self) -> bool:
        """Whether training and testing are complete."""
        return (self.folder / RESULT_FILE).exists()

    @cached_property
    def result(self) -> dict[str, Any]:
        """The content of result.json: the metrics and the description of the experiment."""
        self.require_finished()
        # If the manifest has no hash of the file, as in older formats, only its structure can be validated.
        has_hash = RESULT_FILE in self.manifest["sha256"]
        result = self._read_json(self._get_verified_path(RESULT_FILE) if has_hash else self.folder / RESULT_FILE)
        if (
            not isinstance(result, dict)
            or not result.keys() >= _RESULT_KEYS
            or not all(isinstance(result[key], dict) for key in _RESULT_SECTIONS)
        ):
            raise self._build_corruption_error(RESULT_FILE)
        return result

    @cached_property
    def ranks(self) -> pd.DataFrame:
        """One row for each test query, with the rank of its target venue."""
        return pd.read_parquet(self._get_verified_path(RANKS_FILE))

    @property
    def history(self) -> list[dict]:
        """The loss, validation metrics and duration of each epoch."""
        return self._read_json(self._get_verified_path(HISTORY_FILE))

    @property
    def vocabulary(self) -> Vocabulary:
        """The user, venue and category ids of the run's dataset."""
        return Vocabulary.from_json(self._read_json(self._get_verified_path(VOCABULARY_FILE)))

    def matches_model(self, model: str | type) -> bool:
        """Return whether the run has `model`. A class may have moved, for example from a notebook to a module."""
        names = {resolve_model_name(model), self.manifest["settings"]["model"]}
        return len(names) == 1 or (len(set(map(get_model_label, names))) == 1 and all(":" in name for name in names))

    @show_status("loading the run")
    def load_dataset(self) -> Dataset:
        """Load the run's dataset, with the split that it was trained on."""
        arrays = safetensors.numpy.load_file(self._get_verified_path(DATA_FILE))
        return deserialize_dataset(
            migrations.upgrade_arrays(arrays, self.format_version),
            self._read_json(self._get_verified_path(VOCABULARY_FILE)),
            self.dataset_manifest,
            is_temporal_split=self.manifest["settings"]["protocol"] == "future",
        )

    def select_training_rows(self, dataset: Dataset, weights_file: str = WEIGHTS_FILE) -> Dataset:
        """Return the training rows of `dataset`, with indices that match the embedding rows in `weights_file`."""
        if TRAINING_SCHEMA_FILE in self.manifest["sha256"]:
            schemas = self._read_json(self._get_verified_path(TRAINING_SCHEMA_FILE))
            return dataset.apply_training_schema(deserialize_training_schema(schemas[weights_file]))
        return dataset.select_training_rows(migrations.get_embedding_vocabulary(dataset, self.format_version))

    def select_weights(self, for_serving: bool) -> tuple[str, Dataset]:
        """Return the name of a weights file, and the dataset that those weights were fit to.

        Args:
            for_serving: Whether to select the weights that serve rather than the tested ones. They differ only if
                the run has `refit=True`.

        Raises:
            UserError: If the run is unfinished or damaged.
        """
        self.require_finished()
        if for_serving and self.settings.refit:
            return REFIT_WEIGHTS_FILE, self.load_dataset().merge_splits()
        return WEIGHTS_FILE, self.load_dataset()

    def load_weights(
        self, weights_file: str, load_file: Callable[[Path], dict[str, Any]] = safetensors.numpy.load_file
    ) -> dict[str, Any]:
        """Return the upgraded tensors of `weights_file` by `state_dict` key.

        Args:
            weights_file: `WEIGHTS_FILE`, `REFIT_WEIGHTS_FILE` or `DISCOVERY_WEIGHTS_FILE`.
            load_file: The safetensors loader. The default returns NumPy arrays; torch's also supports bfloat16.

        Raises:
            UserError: If the run is unfinished or damaged.
        """
        return migrations.upgrade_weights(load_file(self._get_verified_path(weights_file)), self.format_version)

    def require_finished(self) -> None:
        """Raise `UserError` unless the run is finished."""
        if not self.is_finished:
            raise UserError(f"The run in {self.folder} has not finished. Continue it with --resume={self.folder}")

    def write_outputs(
        self, weight_files: dict[str, bytes], ranks: pd.DataFrame, history: list[dict], result: dict[str, Any]
    ) -> None:
        """Write the outputs of training, mark the run as finished, and delete its checkpoints.

        Args:
            weight_files: The serialized weights by file name.
            ranks: The rank table of the test queries.
            history: One record for each epoch.
            result: The content of result.json.
        """
        files = weight_files | {RANKS_FILE: ranks.to_parquet(index=False), HISTORY_FILE: encode_json(history)}
        for name, content in files.items():
            write_bytes(self.folder / name, content)
        _write_manifest(self.folder, self.manifest, files | {RESULT_FILE: encode_json(result)})
        write_json(self.folder / RESULT_FILE, result)  # This file marks the run as finished, so it is written last.
        for name in (CHECKPOINT_FILE, REFIT_CHECKPOINT_FILE):
            (self.folder / name).unlink(missing_ok=True)

    def replace_files(self, files: dict[str, bytes], tombstones: Tombstones) -> None:
        """Replace `files` and the tombstones in one transaction, and upgrade the run to the current format.

        A rename is atomic for one file only. So the files are written to pending paths, which readers also check,
        and the new run.json commits them all. This instance is stale afterwards.

        Args:
            files: The new contents by file name.
            tombstones: All tombstones of the run, including the existing ones.
        """
        try:
            for name, content in files.items():
                with self._get_pending_path(name).open("wb") as stream:
                    shutil.copymode(self.folder / DATA_FILE, stream.name)
                    stream.write(content)
                    stream.flush()
                    os.fsync(stream.fileno())
            dataset_manifest = self.dataset_manifest | {"tombstones": tombstones.to_json()}
            manifest = _build_manifest(self.settings, dataset_manifest, self.manifest["sha256"])
            _write_manifest(self.folder, manifest | {"has_unrecorded_deletions": self.has_unrecorded_deletions}, files)
        finally:
            Run(self.folder).recover_pending_writes()

    def recover_pending_writes(self) -> None:
        """Move the committed files of `replace_files` to their final paths, and delete the uncommitted ones."""
        for name in (DATA_FILE, VOCABULARY_FILE, TRAINING_SCHEMA_FILE, WEIGHTS_FILE, REFIT_WEIGHTS_FILE, RANKS_FILE):
            pending_path = self._get_pending_path(name)
            if self._matches_hash(name, pending_path):
                pending_path.replace(self.folder / name)
            pending_path.unlink(missing_ok=True)

    def _get_verified_path(self, name: str) -> Path:
        """Return the final or the pending path of the file `name`, whichever matches the manifest's hash."""
        if name not in self.manifest["sha256"]:
            self.require_finished()
        for path in (self.folder / name, self._get_pending_path(name)):
            if self._matches_hash(name, path):
                return path
        raise self._build_corruption_error(name)

    def _get_pending_path(self, name: str) -> Path:
        return self.folder / f".{name}.next"

    def _matches_hash(self, name: str, path: Path) -> bool:
        return path.is_file() and hash_file(path) == self.manifest["sha256"].get(name)

    def _read_json(self, path: Path) -> Any:
        try:
            return json.loads(path.read_bytes())
        except ValueError as error:
            raise self._build_corruption_error(path.name) from error

    def _build_corruption_error(self, name: str) -> UserError:
        return UserError(
            f"The run in {self.folder} is damaged: {name} is missing or altered. Restore it, or train again."
        )


def get_training_lock_path(run_directory: Path) -> Path:
    """Return the lock file that a comparison or a study holds while it trains the run in `run_directory`."""
    return run_directory.with_name(f".{run_directory.name}.lock")


def serialize_dataset(dataset: Dataset) -> dict[str, bytes]:
    """Return the contents of the two files that store `dataset` in a run directory, by file name."""
    return {
        DATA_FILE: safetensors.numpy.save(serialize_arrays(dataset)),
        VOCABULARY_FILE: encode_json(serialize_vocabulary(dataset)),
    }


def _build_manifest(settings: Settings, dataset_manifest: dict[str, Any], hashes: dict[str, str]) -> dict[str, Any]:
    return {
        "format_version": migrations.FORMAT_VERSION,
        "settings": settings.model_dump(),
        "manifest": dataset_manifest,
        "sha256": dict(hashes),
    }


def _write_manifest(directory: Path, manifest: dict[str, Any], files: dict[str, bytes]) -> None:
    """Add the hashes of `files` to `manifest` in place, and write it atomically with a hash of its own content."""
    manifest["sha256"].update({name: hashlib.sha256(content).hexdigest() for name, content in files.items()})
    write_json(directory / MANIFEST_FILE, manifest | {"own_sha256": hash_json(manifest)})
