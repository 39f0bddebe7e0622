"""Inter-process file locks."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

logger = logging.getLogger(__name__)


@contextmanager
def acquire_file_lock(lock_file: Path) -> Iterator[None]:
    """Hold an exclusive lock on `lock_file` during the block.

    If another process holds the lock, log a message and wait without a timeout.
    """
    from filelock import FileLock, Timeout  # Deferred, because the import is slow.

    lock = FileLock(lock_file)
    try:
        acquired_lock = lock.acquire(timeout=0)
    except Timeout:
        logger.info("Waiting for another process to release the lock %s.", lock_file)
        acquired_lock = lock.acquire()
    with acquired_lock:
        yield
