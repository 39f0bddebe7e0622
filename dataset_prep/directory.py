"""Atomic replacement of a dataset directory, safe against concurrent and killed processes.

A rename cannot overwrite a non-empty directory, so a replacement takes two renames and needs a recovery step.
"""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from recbole_stgcan.errors import UserError
from recbole_stgcan.files import hash_file
from recbole_stgcan.locks import acquire_file_lock

from .manifest import MANIFEST_FILE, Manifest

# Recovery finds the directories of a killed process, of any version, by these suffixes.
_BACKUP_SUFFIX = "old"
_STAGING_SUFFIX = "draft"


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold the inter-process lock of `directory`, after recovering from any interrupted replacement."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    with acquire_file_lock(_get_sibling_path(directory, "lock")):
        _recover_directory(directory)
        yield


def is_being_replaced(directory: Path) -> bool:
    """Return whether a process is between the two renames that replace `directory`, or was killed there."""
    return _get_sibling_path(directory, _BACKUP_SUFFIX).exists()


@contextmanager
def replace_directory(directory: Path, manifest: Manifest) -> Iterator[Path]:
    """Replace `directory` if the block succeeds. The caller must hold its lock.

    Args:
        directory: The directory to replace, which need not exist.
        manifest: Its manifest. The files listed in `files` are discarded, and all others are carried over.

    Yields:
        An empty staging directory for the new files.

    Raises:
        UserError: If a file that would be discarded or overwritten differs from its hash in `manifest`.
    """
    staging_directory = _get_sibling_path(directory, _STAGING_SUFFIX)
    file_hashes = manifest.get("files", {})
    try:
        staging_directory.mkdir()
        _validate_no_edits(directory, file_hashes, staging_directory)  # fail early, since the block may be slow
        yield staging_directory
        if directory.exists():
            _validate_no_edits(directory, file_hashes, staging_directory)
            shutil.copytree(
                directory,
                staging_directory,
                symlinks=True,
                ignore=lambda parent, _: [MANIFEST_FILE, *file_hashes] if Path(parent) == directory else [],
                dirs_exist_ok=True,
            )
            directory.rename(_get_sibling_path(directory, _BACKUP_SUFFIX))
        staging_directory.rename(directory)
    finally:
        _recover_directory(directory)


def _get_sibling_path(directory: Path, suffix: str) -> Path:
    return directory.with_name(f".{directory.name}.{suffix}")


def _recover_directory(directory: Path) -> None:
    """Restore the backup if `directory` is missing, and delete the backup and staging directories."""
    if is_being_replaced(directory) and not directory.exists():
        _get_sibling_path(directory, _BACKUP_SUFFIX).rename(directory)
    for suffix in (_BACKUP_SUFFIX, _STAGING_SUFFIX):
        shutil.rmtree(_get_sibling_path(directory, suffix), ignore_errors=True)


def _validate_no_edits(directory: Path, file_hashes: Mapping[str, str], staging_directory: Path) -> None:
    for name in sorted({*file_hashes, *(path.name for path in staging_directory.iterdir())} - {MANIFEST_FILE}):
        if (directory / name).is_file() and hash_file(directory / name) != file_hashes.get(name):
            raise UserError(
                f"{directory} must be rebuilt, which would overwrite the edits made to {name}. "
                "Move that file out of the directory, or pass another --dataset name."
            )
