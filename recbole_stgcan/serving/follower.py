"""The background thread that applies the writes of other processes, and the lag that it reports."""

import logging
import time
from collections.abc import Callable
from threading import Event, Thread
from typing import NamedTuple

from recbole_stgcan.errors import UnavailableError, UserError

logger = logging.getLogger(__name__)

POLL_INTERVAL_S = 0.05
RETRY_INTERVAL_S = 0.2
MAX_CAUGHT_UP_LAG_S = 5


class JournalStatus(NamedTuple):
    """The state of replication in one process.

    Attributes:
        lag_s: The seconds since the process last had every committed change; 0 if it does not follow the journal.
        is_connected: Whether the last attempt to catch up reached the database.
        is_caught_up: Whether `lag_s` is at most `MAX_CAUGHT_UP_LAG_S`.
    """

    lag_s: float
    is_connected: bool
    is_caught_up: bool


class JournalFollower:
    """Calls `catch_up`, which must be thread-safe, on demand or periodically, and records the outcome."""

    def __init__(self, catch_up: Callable[[], None]) -> None:
        self._catch_up = catch_up
        self._thread: Thread | None = None
        self._stop_event = Event()
        self._synchronized_s = time.monotonic()
        self._is_connected = True

    def synchronize(self) -> None:
        """Catch up once."""
        start_s = time.monotonic()
        try:
            self._catch_up()
        except Exception as error:
            self._is_connected = not isinstance(error, UnavailableError)
            raise
        self._is_connected = True
        self._synchronized_s = start_s

    def start(self) -> None:
        """Start the thread, unless it is running."""
        if not self._thread:
            self._stop_event.clear()
            self._thread = Thread(target=self._poll_journal, name="journal-follower", daemon=True)
            self._thread.start()

    def stop(self) -> None:
        """Stop the thread, and wait for it."""
        if thread := self._thread:
            self._stop_event.set()
            thread.join()
            self._thread = None

    def get_status(self) -> JournalStatus:
        """Return the current status."""
        lag_s = time.monotonic() - self._synchronized_s if self._thread else 0.0
        return JournalStatus(lag_s, self._is_connected, lag_s <= MAX_CAUGHT_UP_LAG_S)

    def _poll_journal(self) -> None:
        error_type = None
        while not self._stop_event.wait(RETRY_INTERVAL_S if error_type else POLL_INTERVAL_S):
            try:
                self.synchronize()
            except Exception as error:
                if type(error) is not error_type:  # the message of an unexpected error may contain an id
                    cause = error if isinstance(error, UserError) else type(error).__name__
                    logger.warning("Cannot follow the journal, so results may be stale. Retrying. %s", cause)
                error_type = type(error)
            else:
                if error_type:
                    logger.info("Caught up with the journal again.")
                error_type = None
