"""Deletion of users from the other results of a run's comparison, study or search. Each has a copy of the data."""

import logging
import shutil
from collections import Counter
from pathlib import Path

from filelock import FileLock, Timeout

from recbole_stgcan.dataset_prep.tombstones import Deletion
from recbole_stgcan.errors import UserError
from recbole_stgcan.files import translate_write_errors
from recbole_stgcan.storage.dataset_deletion import delete_from_dataset, has_same_data
from recbole_stgcan.storage.external_result import EXTERNAL_MANIFEST_FILE, ExternalResult
from recbole_stgcan.storage.run import MANIFEST_FILE, Run, get_training_lock_path
from recbole_stgcan.storage.run_deletion import delete_derived_files, delete_from_run, find_job_directories

logger = logging.getLogger(__name__)


def delete_from_siblings(run: Run, deletion: Deletion, model: str | type | None) -> tuple[Counter[str], list[str]]:
    """Delete users from the other runs and the external results in the job directory of `run`, if it is in one.

    Results on other data are not modified, because the same id means another user there.

    Args:
        run: The run from which the users have been deleted. The caller updates its dataset directory.
        deletion: The users to delete.
        model: A custom model, for the runs that were trained with it.

    Returns:
        The largest number of check-ins that one run lost, by user id; and an error message for each directory that
        may still contain one of the users. A failure does not stop the deletion from the other directories.
    """
    directory = run.folder.resolve()
    if not (job_directories := find_job_directories(directory)):
        return Counter(), []
    counts = Counter[str]()
    errors = []
    dataset_keys = {_get_dataset_key(run)}
    scopes = {(directory.parent, run.settings.dataset)}  # an external result records only its dataset's name
    for path in sorted({path.parent for path in job_directories[-1].glob(f"**/{MANIFEST_FILE}")} - {directory}):
        try:
            sibling = Run(path)
            if has_same_data(sibling, run):
                scopes.add((path.parent, sibling.manifest["settings"]["dataset"]))
                counts |= _delete_from_sibling(sibling, deletion, model, dataset_keys)
        except UserError as error:
            errors.append(f"{path} may still contain a deleted user. {error}")
    for path in job_directories[-1].glob(f"**/{EXTERNAL_MANIFEST_FILE}"):
        try:
            result = ExternalResult(path.parent)
            is_deleted = result.ranks["user"].isin(deletion.users)
            if (result.folder.parent, result.result["dataset"]) in scopes and is_deleted.any():
                with translate_write_errors(result.folder):
                    ExternalResult.create(result.folder, result.result, result.ranks[~is_deleted])
        except UserError as error:
            errors.append(f"{path.parent} may still contain a deleted user. {error}")
    return counts, errors


def _delete_from_sibling(
    run: Run, deletion: Deletion, model: str | type | None, dataset_keys: set[tuple[str | None, str]]
) -> Counter[str]:
    """Delete the users from `run`, and from its dataset directory unless `dataset_keys` has it, which it then does."""
    stored_users = run.vocabulary.users
    has_user = any(user in stored_users for user in deletion.users)
    if not run.is_finished:
        stays = run.load_dataset().get_stays(deletion.users)
        if has_user:
            _delete_unfinished_run(run.folder)
        return Counter(user for user, _, _ in stays)
    model = model if model and run.matches_model(model) else None
    try:
        counts = Counter(delete_from_run(run.folder, deletion, model))
    except UserError:
        if has_user:
            raise
        return Counter()  # otherwise no single call could succeed in a comparison of two custom models
    if (dataset_key := _get_dataset_key(run)) not in dataset_keys:
        dataset_keys.add(dataset_key)
        delete_from_dataset(Run(run.folder, model), deletion)
    return counts


def _delete_unfinished_run(directory: Path) -> None:
    """Delete an interrupted run, whose checkpoints contain the users. Its job cannot resume it on the new data."""
    with translate_write_errors(directory):
        try:
            lock = FileLock(get_training_lock_path(directory)).acquire(timeout=0)
        except Timeout:
            raise UserError("It is being trained. Repeat forget when its job has ended.") from None
        with lock:
            delete_derived_files(directory)
            shutil.rmtree(directory)
    logger.warning("Deleted the unfinished run %s, which contained a deleted user.", directory)


def _get_dataset_key(run: Run) -> tuple[str | None, str]:
    return run.dataset_manifest.get("directory"), run.manifest["settings"]["dataset"]
