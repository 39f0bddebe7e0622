"""Deletion of users from the dataset directory that a run was trained on."""

import logging
import shutil
from collections import Counter
from itertools import compress
from pathlib import Path
from typing import Any

import pandas as pd

from recbole_stgcan.dataset_prep.atomic import AtomicFiles, read_atomic_files
from recbole_stgcan.dataset_prep.directory import is_being_replaced, lock_directory, replace_directory
from recbole_stgcan.dataset_prep.manifest import MANIFEST_FILE, read_manifest
from recbole_stgcan.dataset_prep.tombstones import Deletion, Tombstones
from recbole_stgcan.errors import UserError
from recbole_stgcan.files import hash_file, translate_write_errors, write_json
from recbole_stgcan.storage.run import Run

logger = logging.getLogger(__name__)

DELETION_STEP = "without deleted users"
# The fraction of check-ins that a rebuilt dataset must share with a run to count as a version of its data.
MIN_SHARED_FRACTION = 0.1


def delete_from_dataset(run: Run, deletion: Deletion, data_path: str | Path | None = None) -> dict[str, int]:
    """Delete users from the run's dataset directory atomically, and record their tombstones in its manifest.

    A directory that this package did not write is never modified. If no directory is found, a warning is logged.

    Args:
        run: The run whose dataset to update.
        deletion: The users to delete.
        data_path: The parent directory of the dataset, if it has been moved.

    Returns:
        The number of check-ins deleted, by user id.

    Raises:
        UserError: If the dataset is damaged, or `data_path` does not contain it.
        StorageError: If the dataset directory is not writable.
    """
    directories = _find_dataset_directories(run, data_path)
    if not directories and data_path:
        raise UserError(f"--data_path={data_path} has no dataset {run.settings.dataset} with the data of this run.")
    if not directories:
        logger.warning(
            "Found no dataset directory %s that was prepared for this run, so none was updated. If it has been moved, "
            "repeat forget with --data_path.",
            run.dataset_manifest.get("directory", Path(run.settings.data_path, run.settings.dataset)),
        )
    counts = Counter[str]()
    for directory in directories:
        with translate_write_errors(directory), lock_directory(directory):
            counts |= _delete_rows(directory, deletion)
    return counts


def has_same_data(run: Run, other_run: Run) -> bool:
    """Return whether two runs have the same source or overlapping check-ins, so that their ids mean the same users."""
    source = run.dataset_manifest.get("source")
    if source and source == other_run.dataset_manifest.get("source"):
        return True
    return _has_overlap(_load_visits(run), _load_visits(other_run))


def _find_dataset_directories(run: Run, data_path: str | Path | None) -> list[Path]:
    """Return the run's dataset at its recorded path, and the nearest one at the run's relative `data_path`.

    They differ if the project directory was copied or moved. A run of format 4 or earlier has no recorded path.
    """
    path = Path(data_path or run.settings.data_path).expanduser() / run.settings.dataset
    recorded_path = run.dataset_manifest.get("directory")
    directories = []
    if recorded_path and not data_path and _has_run_data(Path(recorded_path), run):
        directories.append(Path(recorded_path))
    base_directories = [] if data_path else list(run.folder.resolve().parents)
    if not directories:
        base_directories.append(Path.cwd())
    for candidate in dict.fromkeys((base / path).resolve() for base in base_directories):
        if candidate in directories:
            break
        if _has_run_data(candidate, run):
            return [*directories, candidate]
    return directories


def _has_run_data(directory: Path, run: Run) -> bool:
    """Return whether the dataset has the run's source or overlaps its data. In other data the ids mean other users."""
    if is_being_replaced(directory):
        with translate_write_errors(directory), lock_directory(directory):
            pass  # acquiring the lock waits for a replacement, or recovers from an interrupted one
    manifest = read_manifest(directory)
    if not manifest or manifest["source"] == run.dataset_manifest.get("source"):
        return bool(manifest)
    visits = pd.MultiIndex.from_frame(read_atomic_files(directory).inter[["user_id", "item_id", "timestamp"]])
    return _has_overlap(_load_visits(run), visits)


def _load_visits(run: Run) -> pd.MultiIndex:
    """Return the user id, the venue id and the time of each of the run's check-ins."""
    dataset = run.load_dataset()
    checkins = dataset.checkins
    users = dataset.log.users.id_by_index[checkins.user]
    return pd.MultiIndex.from_arrays([users, dataset.venue_table.ids.id_by_index[checkins.venue], checkins.time_s])


def _has_overlap(visits: pd.MultiIndex, other_visits: pd.MultiIndex) -> bool:
    return visits.isin(other_visits).sum() >= MIN_SHARED_FRACTION * min(len(visits), len(other_visits))


def _delete_rows(directory: Path, deletion: Deletion) -> Counter[str]:
    """Rewrite a locked dataset directory, and return the number of check-ins deleted, by user id."""
    manifest = read_manifest(directory)
    files = read_atomic_files(directory)
    masks = _compute_deletion_masks(files, deletion.users)
    deleted = files.inter[masks["inter"]]
    end_s = deleted["timestamp"] + deleted.get("stay_seconds", 0)
    deletion.add_stays(zip(deleted["user_id"], deleted["timestamp"], end_s, strict=True))
    manifest["tombstones"] = Tombstones.from_manifest(manifest).add_deletion(deletion).to_json()
    masks = {f"{directory.name}.{suffix}": mask for suffix, mask in masks.items() if mask.any()}
    if not masks:
        write_json(directory / MANIFEST_FILE, manifest)
        return Counter()
    remaining = files.inter.drop(deleted.index)
    if remaining.empty:
        raise UserError(f"Deleting these users would leave no visit in {directory}. Delete the directory instead.")
    manifest["steps"] = [step for step in manifest["steps"] if step["step"] != DELETION_STEP] + [
        _build_deletion_step(remaining)
    ]
    current_hashes = {name: hash_file(directory / name) for name in masks}
    with replace_directory(directory, {"files": current_hashes}) as staging_directory:
        shutil.copymode(directory, staging_directory)
        for name, is_deleted in masks.items():
            # Lines are copied verbatim, to preserve a user's edits. Like the reader, this skips blank lines.
            header, *lines = filter(None, (directory / name).read_bytes().splitlines())
            (staging_directory / name).write_bytes(b"\n".join([header, *compress(lines, (~is_deleted).tolist()), b""]))
            shutil.copymode(directory / name, staging_directory / name)
            # An edited file keeps its stale hash, so that a rebuild still raises an error instead of overwriting it.
            if manifest["files"].get(name) == current_hashes[name]:
                manifest["files"][name] = hash_file(staging_directory / name)
        write_json(staging_directory / MANIFEST_FILE, manifest)
    return Counter(deleted["user_id"])


def _compute_deletion_masks(files: AtomicFiles, users: list[str]) -> dict[str, pd.Series]:
    """Return, by file suffix, a mask of the rows of `users` and of the unlisted venues that only they visited."""
    masks = {"inter": files.inter["user_id"].isin(users), "tkg": files.tkg["head_id"].isin(users)}
    venues = {*files.inter["item_id"][masks["inter"]], *files.tkg["tail_id"][masks["tkg"]]}
    venues -= {*files.inter["item_id"][~masks["inter"]].unique(), *files.tkg["tail_id"][~masks["tkg"]].unique()}
    if files.place is not None:
        venues -= set(files.place["item_id"][files.place["listed"] > 0])
    for suffix in ("gps", "item", "link", "place"):
        if (table := getattr(files, suffix)) is not None:
            masks[suffix] = table["item_id"].isin(venues)
    if files.kg is not None and files.link is not None:
        entities = set(files.link["entity_id"][masks["link"]])
        masks["kg"] = files.kg["head_id"].isin(entities) | files.kg["tail_id"].isin(entities)
    return masks


def _build_deletion_step(checkins: pd.DataFrame) -> dict[str, Any]:
    return {
        "step": DELETION_STEP,
        "checkins": len(checkins),
        "users": checkins["user_id"].nunique(),
        "venues": checkins["item_id"].nunique(),
    }
