"""The in-memory state of a `Recommender`, and the operations that apply validated changes to it."""

import time
from itertools import batched
from threading import Lock

from recbole_stgcan.data.store import InteractionStore, PendingChanges, VenueUpdates
from recbole_stgcan.data.visit_log import VisitLog
from recbole_stgcan.dataset_prep.records import VisitRecord
from recbole_stgcan.dataset_prep.tombstones import Tombstones
from recbole_stgcan.ranking.scorer import Scorer
from recbole_stgcan.serving.index_manager import MAX_PENDING_CHANGES, IndexManager
from recbole_stgcan.serving.switch_interval import shorten_switch_interval

SLICE_ROWS = 4
SLICE_PAUSE_S = 0.0002  # lets a waiting request acquire the lock, which is not fair


class ServingState:
    """The scorer, the store and its index. No method validates or persists a change.

    One thread at a time may apply changes, and none makes requests wait for long: a small change is appended in slices
    of `SLICE_ROWS`, and any other is applied to a copy of the state, which then replaces the current one.

    Attributes:
        scorer: The model's scorer.
        index_manager: The index of the current store. A large or late change replaces both.
        expects_requests: Whether to index each change at once, even if the current index has served no request.
        lock: Held while a request reads the state or a change is applied, but never during a write to disk.
    """

    def __init__(self, scorer: Scorer, store: InteractionStore) -> None:
        self.scorer = scorer
        self.lock = Lock()
        self.expects_requests = False
        self.replace_store(store)

    @property
    def store(self) -> InteractionStore:
        """The current visits and venues."""
        return self.index_manager.store

    def replace_store(self, store: InteractionStore) -> None:
        """Serve `store` from now on. The next request builds its index."""
        self.index_manager = IndexManager(store, self.scorer.supports_appends)

    def apply_changes(self, visits: list[VisitRecord], updates: VenueUpdates) -> None:
        """Add or update the venues in `updates`, and append `visits`, which must be new and have positions."""
        manager = self.index_manager
        store = self.store
        if not self._has_readers():
            self._append_rows(visits, updates, is_slice=False)
            return
        new_venues = {venue for venue in {visit.venue for visit in visits} if not store.get_venue(venue)}
        changes = PendingChanges({visit.user for visit in visits}, {*updates, *new_venues})
        if not manager.can_append_quickly(visits, updates, changes):
            with shorten_switch_interval():  # even one late visit rebuilds the index
                store = store.copy_with_visits(VisitLog.from_records(visits))
                store.upsert_venues(updates)
                self._swap_store(store, changes, [])
        elif len(visits) + len(updates) <= SLICE_ROWS:
            self._append_rows(visits, updates, is_slice=False)
        else:
            for items in batched(updates.items(), SLICE_ROWS, strict=False):
                self._append_rows([], dict(items), is_slice=True)
            for start in range(0, len(visits), SLICE_ROWS):
                self._append_rows(visits[start : start + SLICE_ROWS], {}, is_slice=True)

    def apply_deletion(self, users: list[str], tombstones: Tombstones, venue_updates: VenueUpdates) -> None:
        """Remove `users`, add `tombstones`, and replace all venue updates by `venue_updates`.

        Raises:
            UserError: If no visit would remain in the dataset.
        """
        store = self.store
        if any(user in store for user in users) or venue_updates != store.venue_updates:
            store = store.drop_users(users, venue_updates)
        store.tombstones |= tombstones
        if store is not self.store:
            self._swap_store(store, None, users)

    def _has_readers(self) -> bool:
        return self.expects_requests or self.index_manager.has_served_request

    def _append_rows(self, visits: list[VisitRecord], updates: VenueUpdates, is_slice: bool) -> None:
        with self.lock:
            self.store.upsert_venues(updates)
            self.store.add_visits(visits)
            self.index_manager.refresh_index(0 if is_slice else MAX_PENDING_CHANGES)
        if is_slice:
            time.sleep(SLICE_PAUSE_S)

    def _swap_store(self, store: InteractionStore, changes: PendingChanges | None, deleted_users: list[str]) -> None:
        """Index `store` while requests continue, and then serve it.

        Args:
            store: The new data.
            changes: Its difference from the current store; or None after a deletion, which no old index may survive.
            deleted_users: The users to remove from the scorer.
        """
        predecessor = self.index_manager  # this reference also keeps it from being freed under the lock
        successor = IndexManager(store, self.scorer.supports_appends)
        with self.lock:
            standby = predecessor.take_standby(changes or PendingChanges())
        if self._has_readers():
            successor.build_index(predecessor.last_policy, standby if changes else None)
        with self.lock:
            if changes:
                successor.retain_standby(predecessor, changes)
            if deleted_users:
                self.scorer.remove_users(deleted_users)
            self.index_manager = successor
