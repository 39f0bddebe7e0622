"""Deletion of users from the files of a finished run."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import safetensors.numpy

from recbole_stgcan.config.settings import Settings
from recbole_stgcan.data.dataset import Dataset, TrainingSchema
from recbole_stgcan.data.ids import IdMap, Vocabulary
from recbole_stgcan.dataset_prep.tombstones import Deletion
from recbole_stgcan.dependencies import import_training_object
from recbole_stgcan.files import translate_write_errors
from recbole_stgcan.locks import acquire_file_lock
from recbole_stgcan.storage import migrations
from recbole_stgcan.storage.run import (
    CHECKPOINT_FILE,
    GRID_FILE,
    RANKS_FILE,
    REFIT_CHECKPOINT_FILE,
    REFIT_WEIGHTS_FILE,
    REPORT_FILE,
    SEARCH_FILE,
    TRAINING_SCHEMA_FILE,
    WEIGHTS_FILE,
    Run,
    serialize_dataset,
)
from recbole_stgcan.storage.serialization import serialize_training_schema

# A job's marker file exists from its start, and its index file only once it has a result.
_JOB_FILES = (".compare", ".study", ".tune", GRID_FILE, SEARCH_FILE)


def delete_from_run(directory: Path, deletion: Deletion, model: str | type | None = None) -> dict[str, int]:
    """Delete users from a finished run atomically, and record their tombstones in it.

    Args:
        directory: The run directory.
        deletion: The users to delete. An id that the run lacks gets a tombstone too.
        model: The run's model, if it is not built in.

    Returns:
        The number of check-ins deleted, by user id.

    Raises:
        UserError: If the run is unfinished or damaged, or no visit would remain.
        StorageError: If the directory is not writable.
    """
    users = deletion.users
    Run(directory).require_finished()
    with translate_write_errors(directory), acquire_file_lock(directory / ".lock"):
        run = Run(directory, model)
        run.recover_pending_writes()
        dataset = run.load_dataset()
        stays = dataset.get_stays(users)
        deletion.add_stays(stays)
        has_user = any(user in dataset.log.users for user in users)
        if has_user:
            delete_derived_files(directory.resolve())
        is_outdated = migrations.has_outdated_files(run.format_version)
        files = _serialize_without_users(run, dataset, users) if has_user or is_outdated else {}
        run.replace_files(files, run.tombstones.add_deletion(deletion))
    return Counter(user for user, _, _ in stays)


def find_job_directories(run_directory: Path) -> list[Path]:
    """Return the comparison, study or search that contains the resolved `run_directory`, innermost directory first.

    The list is empty for a single run. A comparison on several datasets has a subdirectory for each.
    """
    parent = run_directory.parent
    if (parent.parent / ".compare").exists():
        return [parent, parent.parent]
    return [parent] if any((parent / name).exists() for name in _JOB_FILES) else []


def delete_derived_files(run_directory: Path) -> None:
    """Delete the reports, checkpoints and temporary files of a run and its job, which can hold a map or embedding."""
    paths = [run_directory / name for name in (REPORT_FILE, CHECKPOINT_FILE, REFIT_CHECKPOINT_FILE)]
    paths += run_directory.glob(".*.part")
    for job_directory in find_job_directories(run_directory):
        paths += [job_directory / REPORT_FILE, *job_directory.glob(f".{REPORT_FILE}.*.part")]
        # Only unfinished trials still have checkpoints. They restart from their first epoch.
        paths += job_directory.glob("**/checkpoints/*trial-*.safetensors*")
    for path in paths:
        path.unlink(missing_ok=True)


def _serialize_without_users(run: Run, dataset: Dataset, users: list[str]) -> dict[str, bytes]:
    """Return the new contents of the run's data, weights, ranks and training schema, by file name."""
    remaining = dataset.drop_users(users)
    files = {RANKS_FILE: run.ranks[~run.ranks["user"].isin(users)].to_parquet(index=False)}
    schemas = {}
    for weights_file in (WEIGHTS_FILE, REFIT_WEIGHTS_FILE) if run.settings.refit else (WEIGHTS_FILE,):
        training = run.select_training_rows(
            dataset.merge_splits() if weights_file == REFIT_WEIGHTS_FILE else dataset, weights_file
        )
        weights = run.load_weights(weights_file)
        _reset_user_embeddings(weights, run.settings, training, users)
        files[weights_file] = safetensors.numpy.save(weights)
        schemas[weights_file] = serialize_training_schema(
            _mask_deleted_ids(training.training_schema, remaining.vocabulary)
        )
    return files | serialize_dataset(remaining) | {TRAINING_SCHEMA_FILE: json.dumps(schemas).encode()}


def _mask_deleted_ids(schema: TrainingSchema, remaining: Vocabulary) -> TrainingSchema:
    """Mask the ids that `remaining` lacks. The weights keep their shapes, but no id maps to a deleted row."""

    def mask_missing_ids(trained: IdMap, kept: IdMap) -> IdMap:
        return trained.mask_ids({identifier for identifier in trained.list_ids() if identifier not in kept})

    id_maps = map(mask_missing_ids, vars(schema.vocabulary).values(), vars(remaining).values(), strict=True)
    return schema._replace(vocabulary=Vocabulary(*id_maps))


def _reset_user_embeddings(
    weights: dict[str, np.ndarray], settings: Settings, training: Dataset, users: list[str]
) -> None:
    """Overwrite each embedding of `users` in `weights` with the OOV row, in place."""
    vocabulary = training.vocabulary
    user_indices = vocabulary.users.get_indices(users)
    # CountNet has no user embeddings, so its deletion must not import torch.
    if not user_indices.any() or settings.model == "CountNet":
        return
    # An axis is indexed by user if it grows when the model is built with one more user.
    build_model = import_training_object("models.factory:build_model")
    extended_vocabulary = Vocabulary(
        IdMap([*vocabulary.users.list_ids(), ""]), vocabulary.venues, vocabulary.categories
    )
    extended_training = training.apply_training_schema(
        training.training_schema._replace(vocabulary=extended_vocabulary)
    )
    for key, tensor in build_model(settings.replace(use_gpu=False), extended_training).state_dict().items():
        for axis in np.flatnonzero(np.not_equal(tensor.shape, weights[key].shape)):
            user_rows = np.moveaxis(weights[key], axis, 0)
            user_rows[user_indices] = user_rows[0]
