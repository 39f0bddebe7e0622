"""The write path. Each change is validated, then persisted in the journal, and then applied to memory.

The changes of other processes on the same journal are applied before each write, and by `synchronize`.
"""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Any, NamedTuple, Self

from recbole_stgcan.data.containers import ContainerUnion
from recbole_stgcan.data.ingestion import validate_venues, validate_visits
from recbole_stgcan.data.units import DAY_S
from recbole_stgcan.dataset_prep.inputs import Records
from recbole_stgcan.dataset_prep.options import PrepareOptions
from recbole_stgcan.dataset_prep.records import VisitRecord
from recbole_stgcan.dataset_prep.tombstones import Deletion
from recbole_stgcan.errors import UserError
from recbole_stgcan.serving.id_parsing import parse_ids_to_delete
from recbole_stgcan.serving.results import UnknownUserError
from recbole_stgcan.serving.state import SLICE_ROWS, ServingState
from recbole_stgcan.serving.switch_interval import shorten_switch_interval
from recbole_stgcan.storage.dataset_deletion import delete_from_dataset
from recbole_stgcan.storage.journal import Journal, JournalChanges
from recbole_stgcan.storage.run import Run
from recbole_stgcan.storage.run_deletion import delete_from_run
from recbole_stgcan.storage.sibling_deletion import delete_from_siblings

logger = logging.getLogger(__name__)

type VisitHook = Callable[[list[VisitRecord]], object]


class Counts(NamedTuple):
    """The numbers of rows in a batch that were new, and that were already stored."""

    added: int
    already_held: int


class VisitCounts(Counts):
    """The result of `observe`, which unpacks as `(added, already_held)`.

    Attributes:
        ignored: The number of visits dated before their user was deleted. `_asdict` includes it unless it is 0.
    """

    ignored: int

    def __new__(cls, added: int, already_held: int, ignored: int = 0) -> Self:
        counts = super().__new__(cls, added, already_held)
        counts.ignored = ignored
        return counts

    def __repr__(self) -> str:
        return f"VisitCounts(added={self.added}, already_held={self.already_held}, ignored={self.ignored})"

    def _asdict(self) -> dict[str, int]:
        return super()._asdict() | ({"ignored": self.ignored} if self.ignored else {})


class Writer:
    """Runs the writes of a `Recommender` one at a time. Its methods' contracts are documented there.

    Args:
        state: The state to change.
        journal: The journal, or None to keep changes in memory only.
        run: The run that is served, if any. A deletion rewrites its directory and reopens it.
        model: The run's custom model, which is needed to reopen it.
    """

    def __init__(self, state: ServingState, journal: Journal | None, run: Run | None, model: str | type | None) -> None:
        self.run = run
        self._state = state
        self._journal = journal
        self._model = model
        self._lock = Lock()
        self._deleted_users = set[str]()  # makes a repeated deletion succeed

    def disconnect(self) -> None:
        """Wait for the current write, and close the journal's connection until its next use."""
        if self._journal:
            with self._lock:
                self._journal.disconnect()

    def close(self) -> None:
        """Wait for the current write, and close the journal."""
        if self._journal:
            with self._lock:
                self._journal.close()

    def synchronize(self) -> None:
        """Apply the changes that other processes have committed."""
        with self._lock:
            self._catch_up()

    def add_visits(self, records: Records, options: PrepareOptions, hook: VisitHook | None) -> VisitCounts:
        """Validate, persist and apply a batch of visits, and return its counts."""
        max_time_s = time.time() + DAY_S if self._journal else None
        with self._lock, shorten_switch_interval(_is_small_batch(records)):
            with self._begin_transaction():
                batch = validate_visits(self._state.store, records, options, max_time_s)
                visits = batch.new_visits
                last_id = self._journal.add_visits(visits) if self._journal and visits else 0
            if visits:
                _call_hook(hook, visits)
                self._apply_changes(JournalChanges(last_id, None, {}, visits))
        return VisitCounts(len(visits), batch.row_count - len(visits) - batch.ignored_count, batch.ignored_count)

    def upsert_venues(self, records: Records, options: PrepareOptions) -> Counts:
        """Validate, persist and apply a batch of venue updates, and return its counts."""
        with self._lock, shorten_switch_interval(_is_small_batch(records)):
            with self._begin_transaction():
                store = self._state.store
                updates = validate_venues(store, records, options)
                known_count = sum(store.get_venue(venue) is not None for venue in updates)
                last_id = self._journal.upsert_venues(updates, store) if self._journal else 0
            self._apply_changes(JournalChanges(last_id, None, updates, []))
        return Counts(len(updates) - known_count, known_count)

    def delete_users(self, ids: Any) -> int:
        """Delete the users `ids` from memory and from disk, and return the number of their visits."""
        journal = self._journal
        with self._lock, shorten_switch_interval():
            with self._begin_transaction():
                store = self._state.store
                users = parse_ids_to_delete(ids, ContainerUnion(store, store.tombstones))
                if not users:
                    raise UserError(f"Bad value for --user: {ids!r} contains no id.")
                if len(store.dataset.get_stays(users)) == len(store.dataset.checkins):
                    store.dataset.drop_users(users)  # raises, which must happen before the commit
                deletion = Deletion(users)
                stays = store.get_stays(users)
                deletion.add_stays(stays)
                previously_deleted = journal.tombstones.select_deleted_users(users) if journal else []
                changes = self._write_deletion(deletion)
            self._apply_changes(changes)
            self._deleted_users.update(previously_deleted, (user for user, _, _ in stays))
            try:
                if journal:
                    journal.write_fingerprint(self._state.store.dataset)
                    journal.vacuum()
            finally:
                self._delete_from_directories(deletion)
        if unknown_users := [user for user in users if user not in self._deleted_users]:
            note = " The other users have been deleted." if stays else ""
            raise UnknownUserError(
                f"User {', '.join(unknown_users)} is not in this run or log. Check the id.{note} "
                "Visits by that id that are dated before now will be ignored."
            )
        return len(stays)

    def follow_deletion(self, deletion: Deletion) -> None:
        """Delete users whom another process has deleted from the run's directories, unless that has been done."""
        try:
            if self.run:
                self.run = Run(self.run.folder, self._model)  # a worker that shares the directory may have rewritten it
                tombstones = self.run.tombstones
                cutoffs_s = {user: intervals[0][1] for user, intervals in deletion.intervals.items() if intervals}
                if not all(tombstones.covers_visit(user, cutoff_s) for user, cutoff_s in cutoffs_s.items()):
                    self._delete_from_directories(deletion)
        except UserError as error:
            logger.warning("The run directory still contains a deleted user. %s", error)

    @contextmanager
    def _begin_transaction(self) -> Iterator[None]:
        """Run the block on the caught-up state, in a transaction that excludes the writes of other processes."""
        if not self._journal:
            yield
            return
        self._catch_up()  # a slow change should not be applied while the other processes wait
        with self._journal.begin_write():
            self._catch_up()
            yield

    def _catch_up(self) -> None:
        if not self._journal or not (changes := self._journal.read_changes(self._state.store.list_users)):
            return
        row_count = len(changes.visits) + len(changes.venue_updates)
        with shorten_switch_interval(row_count <= SLICE_ROWS and not changes.deletion):
            self._apply_changes(changes, is_validated=False)
            if changes.deletion:
                self.follow_deletion(changes.deletion)

    def _apply_changes(self, changes: JournalChanges, is_validated: bool = True) -> None:
        """Apply committed changes. If that fails, the next catch-up reads and applies them again, which is harmless."""
        state = self._state
        updates = changes.venue_updates
        visits = changes.visits
        if deletion := changes.deletion:
            store = state.store
            tombstones = self._journal.tombstones if self._journal else store.tombstones.add_deletion(deletion)
            # The journal lacks the fields that come from the venue table.
            listed = {venue: fields for venue, fields in store.venue_updates.items() if venue in store.venue_table}
            merged = {venue: {**listed.get(venue, {}), **fields} for venue, fields in updates.items()}
            state.apply_deletion(deletion.users, tombstones, listed | merged)
            updates = {}
        if not is_validated:  # the process that accepted the visits may serve an older version of the dataset
            store = state.store
            visits = [
                visit
                for visit in visits
                if not (store.contains_visit(visit) or store.tombstones.covers_visit(visit.user, visit.time_s))
            ]
        if visits or updates:
            state.apply_changes(visits, updates)
        if self._journal:
            self._journal.applied_id = changes.last_id

    def _write_deletion(self, deletion: Deletion) -> JournalChanges:
        """Delete the users from the journal, if there is one, and return the changes to apply to memory."""
        store = self._state.store
        exclusive_venues = store.find_exclusive_venues(deletion.users)
        # A public venue is retained without its visits, so it needs its own copy of the attributes that they supplied.
        retained_venues = {
            venue_id: {"latitude": venue.latitude, "longitude": venue.longitude}
            | ({"category": venue.category} if venue.category else {})
            for venue_id, venue in exclusive_venues.items()
            if venue.public
        }
        orphaned_venues = exclusive_venues.keys() - retained_venues
        if self._journal:
            self._journal.upsert_venues(retained_venues, store)
            self._journal.delete_users(deletion, orphaned_venues)
            changes = self._journal.read_changes(lambda: deletion.users)
            assert changes
            return changes
        updates = {
            venue: {**fields, **retained_venues.get(venue, {})}
            for venue, fields in store.venue_updates.items()
            if venue not in orphaned_venues
        }
        return JournalChanges(0, deletion, updates, [])

    def _delete_from_directories(self, deletion: Deletion) -> None:
        """Delete the users from the run, its siblings and its dataset directory, and record the ids found there."""
        if not self.run:
            return
        if self._journal and not os.access(self.run.folder, os.W_OK):
            logger.warning("The run directory %s is read-only, so it still contains a deleted user.", self.run.folder)
        else:
            self._deleted_users.update(delete_from_run(self.run.folder, deletion, self._model))
            self.run = Run(self.run.folder, self._model)
            counts, errors = delete_from_siblings(self.run, deletion, self._model)
            self._deleted_users.update(counts)
            for message in errors:
                logger.warning("%s", message)
        try:
            self._deleted_users.update(delete_from_dataset(self.run, deletion))
        except UserError as error:  # serving does not need the dataset, and the deletion has already taken effect
            logger.warning("The dataset directory still contains a deleted user. %s", error)


def _is_small_batch(records: Records) -> bool:
    """Return whether `records` is one record or a few. A table or a file needs the slow table reader."""
    rows = records if isinstance(records, list) else [records]
    return len(rows) <= SLICE_ROWS and all(isinstance(row, dict) for row in rows)


def _call_hook(hook: VisitHook | None, visits: list[VisitRecord]) -> None:
    try:
        if hook:
            hook(visits)
    except Exception as error:  # the visits are committed, so they must be applied; the message may contain an id
        logger.warning("visit_hook raised %s, which was ignored.", type(error).__name__)
