"""The journal, which stores every write before it is acknowledged, and from which every process learns of it."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.data.store import InteractionStore, VenueUpdates
from recbole_stgcan.data.visit_log import VisitLog
from recbole_stgcan.dataset_prep.journal import (
    VISIT_COLUMNS,
    allocate_ids,
    initialize_journal,
    read_salt,
    read_tombstones,
    read_venue_updates,
)
from recbole_stgcan.dataset_prep.journal_database import PostgresDatabase, SqliteDatabase
from recbole_stgcan.dataset_prep.records import VisitRecord
from recbole_stgcan.dataset_prep.tombstones import Deletion, compute_digest
from recbole_stgcan.errors import StorageError, UnavailableError, UserError
from recbole_stgcan.storage.journal_fingerprint import compute_fingerprint, matches_fingerprint
from recbole_stgcan.storage.journal_lock import SharedJournal, share_journal
from recbole_stgcan.storage.journal_venues import VenueUpdateTables

logger = logging.getLogger(__name__)

REPLAY_CHUNK_ROWS = 1 << 16
_SELECT_VISITS = f"SELECT {VISIT_COLUMNS} FROM visits WHERE id > ? AND id <= ? ORDER BY id"
_UPSERT_METADATA = "INSERT INTO about VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET value = excluded.value"


class JournalChanges(NamedTuple):
    """The net effect of the changes after `Journal.applied_id`. The deletion applies first.

    Attributes:
        last_id: The id of the last change.
        deletion: The deleted users that the reader knows, which may be none; or None if there was no deletion.
        venue_updates: All stored fields of each changed venue; after a deletion, those of every remaining venue.
        visits: The new visits that have not been deleted since, in order of arrival.
    """

    last_id: int
    deletion: Deletion | None
    venue_updates: VenueUpdates
    visits: list[VisitRecord]


class Journal:
    """An open journal in SQLite or PostgreSQL. One thread at a time may use the instance.

    Args:
        location: A path, whose lock is then held until `close`; a PostgreSQL URL; or the result of `share_journal`.
        can_create: Whether to create the journal if it does not exist.

    Attributes:
        label: The absolute path, or the URL without its password.
        tombstones: The records of the deleted users, as of the last deletion that was read.
        applied_id: The id of the last change that the caller has applied. The caller advances it.

    Raises:
        UserError: If the database is not a journal, or another process has the file open.
        StorageError: If it cannot be opened.
    """

    def __init__(self, location: str | Path | SharedJournal, can_create: bool = True) -> None:
        self._fatal_error: StorageError | None = None
        with ExitStack() as cleanup:
            shared = location if isinstance(location, SharedJournal) else cleanup.enter_context(share_journal(location))
            self.is_remote = not isinstance(shared.location, Path)
            self._database = (
                SqliteDatabase(shared.location)
                if isinstance(shared.location, Path)
                else PostgresDatabase(shared.location)
            )
            cleanup.callback(self.disconnect)
            self.label = self._database.label
            if initialize_journal(self._database, can_create):
                logger.warning("Created a new journal at %s: it has no earlier visits or deletions.", self.label)
                self.disconnect()  # SQLite's connection settings apply only to a file that is already a journal
            with self._database.begin_transaction(is_write=False):
                self._salt = read_salt(self._database)
                self.tombstones = read_tombstones(self._database)
                self.applied_id = self._read_last_id()
            self._venues = VenueUpdateTables(self._database, self._salt)
            self._resources = cleanup.pop_all()

    def __contains__(self, user: object) -> bool:
        """Return whether the journal has a visit or a tombstone of `user`."""
        query = 'SELECT 1 FROM visits WHERE "user" = ? LIMIT 1'
        with self._database.begin_transaction(is_write=False):
            return user in self.tombstones or bool(self._database.execute(query, (user,)).fetchall())

    def disconnect(self) -> None:
        """Close the connection, which must not survive a fork. The next operation opens another."""
        self._database.disconnect()

    def close(self) -> None:
        """Close the connection permanently, and release the file's lock."""
        self._fatal_error = UnavailableError(f"The journal {self.label} is closed.")
        self._resources.close()

    def begin_write(self) -> AbstractContextManager[None]:
        """Run the block in one transaction, which excludes the writes of all other processes."""
        self._require_usable()
        return self._database.begin_transaction(is_write=True)

    def read_changes(self, list_users: Callable[[], Iterable[str]]) -> JournalChanges | None:
        """Return the changes after `applied_id`, or None if there are none.

        Args:
            list_users: Returns the ids that the caller holds. The journal stores only digests of the deleted ones.

        Raises:
            UnavailableError: If the database cannot be reached.
            StorageError: If it has lost changes that were applied, for example by a restore from a backup.
        """
        self._require_usable()
        database = self._database
        with database.translate_errors("read"):
            last_id = self._read_last_id()
        if last_id == self.applied_id:
            return None
        if last_id < self.applied_id:
            self._fatal_error = StorageError(
                f"The journal {self.label} ends at change {last_id}, but this process has applied {self.applied_id}. "
                "It was restored or replaced. Restart every server that uses it."
            )
            self._require_usable()
        with database.begin_transaction(is_write=False):
            last_id = self._read_last_id()
            rows = database.execute("SELECT digest FROM forgotten WHERE change_id > ?", (self.applied_id,))
            if digests := {digest for (digest,) in rows}:
                self.tombstones = read_tombstones(database)
            updates = read_venue_updates(database, -1 if digests else self.applied_id)
            visits = list(map(VisitRecord._make, database.execute(_SELECT_VISITS, (self.applied_id, last_id))))
        users = [user for user in list_users() if compute_digest(user, self._salt) in digests] if digests else []
        return JournalChanges(last_id, self.tombstones.restore_deletion(users) if digests else None, updates, visits)

    def replay(self, dataset: Dataset) -> InteractionStore:
        """Return `dataset`, from which deleted visits must have been dropped, plus the changes up to `applied_id`.

        Raises:
            UserError: If the journal belongs to other data.
        """
        with self._database.begin_transaction(is_write=False):
            updates = read_venue_updates(self._database)
            superseded = self._venues.find_superseded_fields(dataset)
            metadata = dict(self._database.execute("SELECT key, value FROM about").fetchall())
        store = InteractionStore(dataset)
        # Only the dataset's own tombstones can cover a row: those of a `forget` that was not given this journal.
        visits = VisitLog.concatenate(list(self._read_visit_chunks())).apply_tombstones(store.tombstones)
        new_visits = visits.drop_stored_visits(dataset)
        if (
            "sketch" in metadata
            and len(new_visits) >= len(visits) / 2
            and not matches_fingerprint(dataset, metadata, self._salt)
        ):
            description = metadata["data"].decode() if isinstance(metadata["data"], bytes) else metadata["data"]
            raise UserError(
                f"The journal {self.label} belongs to other data ({description}). Serve that data, or a run "
                "trained on it; or use another --journal."
            )
        for venue, field in superseded:
            updates[venue].pop(field, None)
        store.tombstones |= self.tombstones
        store.upsert_venues(updates)
        with self._begin_optional_write() if "sketch" in metadata else self.begin_write():
            self.write_fingerprint(dataset)
            # The fields are read again, since another process may have updated one meanwhile.
            self._venues.clear_fields(self._venues.find_superseded_fields(dataset))
        logger.info(
            "Replayed %d visits and %d venue updates from the journal %s; the dataset already had %d more visits.",
            len(new_visits),
            len(updates),
            self.label,
            len(visits) - len(new_visits),
        )
        return store.copy_with_visits(new_visits)

    def reconcile_venue_table(self, store: InteractionStore) -> None:
        """Resolve the conflicts with `store.venue_table`, as `VenueUpdateTables.reconcile_venue_table` describes."""
        with self._begin_optional_write():
            self._venues.reconcile_venue_table(store)

    def add_missing_base_visitors(self, dataset: Dataset) -> None:
        """Record the visitors in `dataset` for the venue updates from format 1, in one transaction."""
        with self.begin_write():
            self._venues.add_missing_base_visitors(dataset)

    def write_fingerprint(self, dataset: Dataset) -> None:
        """Store the fingerprint of `dataset`, unless it is stored already."""
        fingerprint = compute_fingerprint(dataset, self._salt)
        with self.begin_write():
            query = "SELECT 1 FROM about WHERE key = 'sketch' AND value = ?"
            if not self._database.execute(query, (fingerprint["sketch"],)).fetchall():
                self._database.execute_many(_UPSERT_METADATA, list(fingerprint.items()))

    def add_visits(self, visits: list[VisitRecord]) -> int:
        """Append `visits`, which must not be empty, in one transaction. Return the id of the last."""
        with self.begin_write():
            ids = allocate_ids(self._database, len(visits))
            self._database.execute_many(
                f"INSERT INTO visits ({VISIT_COLUMNS}, id) VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                [(*visit, visit_id) for visit, visit_id in zip(visits, ids, strict=True)],
            )
        return ids[-1]

    def upsert_venues(self, updates: VenueUpdates, store: InteractionStore) -> int:
        """Store `updates` to the venues of `store` in one transaction, and return the id of the change."""
        with self.begin_write():
            return self._venues.upsert_venues(updates, store)

    def delete_users(self, deletion: Deletion, orphaned_venues: Iterable[str] = ()) -> dict[str, int]:
        """Delete users' visits and record their tombstones, in one transaction. Call `vacuum` afterwards.

        The updates of the non-public venues that only these users visited are deleted too.

        Args:
            deletion: The users to delete.
            orphaned_venues: Further venues whose updates to delete.

        Returns:
            The number of visits deleted, by user id.
        """
        with self.begin_write():
            (change_id,) = allocate_ids(self._database, 1)
            visits = self._database.execute_for_keys(
                'DELETE FROM visits WHERE "user"', deletion.users, 'RETURNING "user", venue, time_s'
            )
            deletion.add_stays((user, time_s, time_s) for user, _, time_s in visits)
            intervals = read_tombstones(self._database).add_deletion(deletion).intervals[self._salt]
            digests = {compute_digest(user, self._salt) for user in deletion.users}
            self._database.execute_for_keys("DELETE FROM forgotten WHERE digest", list(digests))
            self._database.execute_many(
                "INSERT INTO forgotten VALUES (?, ?, ?, ?)",
                [(digest, *interval, change_id) for digest in digests for interval in intervals[digest]],
            )
            self._venues.delete_visitors(digests, {venue for _, venue, _ in visits}, orphaned_venues)
        return Counter(user for user, _, _ in visits)

    def vacuum(self) -> None:
        """Remove what remains of deleted rows from the database's files."""
        with self._database.translate_errors("rewrite"):
            self._database.vacuum()

    def _require_usable(self) -> None:
        if self._fatal_error:
            raise self._fatal_error.with_traceback(None)

    def _read_last_id(self) -> int:
        return self._database.execute("SELECT last_id FROM head").fetchall()[0][0]

    def _read_visit_chunks(self) -> Iterator[VisitLog]:
        """Yield the visits up to `applied_id`. No snapshot is needed, since `read_changes` reports later deletions."""
        for start in range(0, self.applied_id, REPLAY_CHUNK_ROWS):
            with self._database.translate_errors("read"):
                stop = min(start + REPLAY_CHUNK_ROWS, self.applied_id)
                rows = self._database.execute(_SELECT_VISITS, (start, stop)).fetchall()
            yield VisitLog.from_records(rows)

    @contextmanager
    def _begin_optional_write(self) -> Iterator[None]:
        """Run the block in a transaction whose failure is only logged: a full disk must not prevent a restart."""
        try:
            with self.begin_write():
                yield
        except UnavailableError:
            raise
        except StorageError as error:
            logger.warning("%s", error)
