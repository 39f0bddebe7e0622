"""The location of a journal, and the lock that reserves a SQLite file for one server and its workers."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from recbole_stgcan.dataset_prep.urls import is_postgres_url, redact_password
from recbole_stgcan.errors import StorageError, UserError


@dataclass(frozen=True, repr=False)
class SharedJournal:
    """A journal that several `Recommender`s may open. `str` returns its location without the password.

    Attributes:
        location: The absolute path of a SQLite file, or a PostgreSQL URL.
    """

    location: Path | str

    def __repr__(self) -> str:
        return redact_password(str(self.location))


def parse_journal_location(location: str | Path) -> Path | str:
    """Return a PostgreSQL URL unchanged, and a path as an absolute `Path`.

    Raises:
        UserError: If `location` is another kind of URL, which must not become the name of a file.
    """
    if is_postgres_url(location):
        return location
    if re.match(r"[A-Za-z][\w+]+:/|.*\bpassword\s*=", str(location)):
        raise UserError(
            f"--journal must be a file path or a postgresql:// URL string, got {redact_password(str(location))}."
        )
    return Path(location).expanduser().absolute()


@contextmanager
def share_journal(location: str | Path) -> Iterator[SharedJournal]:
    """Reserve a journal for the block. A SQLite file is created if it is missing, and locked against other servers.

    Args:
        location: A path or a PostgreSQL URL.

    Raises:
        UserError: If `location` is invalid, or another process has the file open.
        StorageError: If the file cannot be created.
    """
    journal = SharedJournal(parse_journal_location(location))
    with ExitStack() as cleanup:
        if isinstance(journal.location, Path):
            path = journal.location.resolve()
            lock = FileLock(path.with_name(f".{path.name}.lock"), thread_local=False)
            try:
                lock.acquire(timeout=0)
                cleanup.callback(_release_lock, lock, os.getpid())
                if not path.exists():
                    path.touch(0o600)  # check-ins are personal data
            except Timeout:
                raise UserError(
                    f"The journal {location} is in use by another process. Stop it, or use another --journal."
                ) from None
            except OSError as error:
                raise StorageError(f"Cannot open the journal {journal}: {error}. Check the path.") from error
        yield journal


def _release_lock(lock: FileLock, owner_pid: int) -> None:
    """Release `lock`, unless this is a forked child, which shares it with its parent."""
    if os.getpid() == owner_pid:
        lock.release()
