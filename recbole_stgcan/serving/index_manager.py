"""Chooses between appending to the interaction index and rebuilding it. Both give the same recommendations."""

from threading import Lock
from typing import NamedTuple

import numpy as np

from recbole_stgcan.data.interactions import Split
from recbole_stgcan.data.store import InteractionStore, PendingChanges, VenueUpdates
from recbole_stgcan.dataset_prep.records import VisitRecord
from recbole_stgcan.index.eligibility import Eligibility
from recbole_stgcan.index.interaction_index import InteractionIndex, compute_rewrite_budget, get_index_view
from recbole_stgcan.index.policy import EligibilityPolicy

MAX_PENDING_CHANGES = 8
# An append rewrites the log and its user's history from the visit's time on. These limits keep that near 1 ms each.
MAX_LATER_LOG_ROWS = 4096
MAX_LATER_HISTORY_ROWS = 8


class StandbyIndex(NamedTuple):
    """An appendable index that no request reads, and the changes that it lacks."""

    interaction_index: InteractionIndex
    changes: PendingChanges


class IndexManager:
    """Serves a bulk-built snapshot until the first small change, and then appends to a copy of its index.

    After a large change, it builds a new snapshot.

    Args:
        store: The data to serve.
        supports_append: Whether the model can read an appendable index. If not, every change requires a new snapshot.

    Attributes:
        has_served_request: Whether a request has read this manager's index.
        last_policy: The policy of the last request.
    """

    def __init__(self, store: InteractionStore, supports_append: bool) -> None:
        self.store = store
        self._supports_append = supports_append
        self._active_index: InteractionIndex | None = None  # appendable, and serving the requests
        self._reserved_index: InteractionIndex | None = None  # appendable, and not yet in use
        self._snapshot_eligibility: Eligibility | None = None  # of the store before its pending changes
        self._overlay_cache: tuple[InteractionStore, EligibilityPolicy, Eligibility] | None = (
            None  # the last bulk-built overlay
        )
        self._standby: StandbyIndex | None = None  # the predecessor's index
        self._snapshot_policy = self.last_policy = EligibilityPolicy(1)
        self.has_served_request = False
        self._reserve_lock = Lock()

    def get_eligibility(
        self, policy: EligibilityPolicy, users: list[str], overlay: InteractionStore | None = None
    ) -> Eligibility:
        """Return the eligibility over the current data, which is valid until the next call.

        Args:
            policy: The eligibility policy.
            users: The ids of the users whose histories the result must contain.
            overlay: The store with request-scoped additions, if the request has any.
        """
        self.last_policy = policy
        self.has_served_request = True
        if overlay and self._supports_append and self._overlay_cache and self._overlay_cache[0] is not overlay:
            self.get_eligibility(policy, [])  # From the second overlay on, a base index to append to is worth its cost.
        changes = self.store.changes | overlay.changes if overlay else self.store.changes
        if changes:
            self._append_changes(overlay or self.store, changes)
        if self._active_index:
            # The overlay's changes stay pending, so that the next append reverts them.
            self.store.changes = overlay.changes | PendingChanges() if overlay else PendingChanges()
            return self._active_index.get_eligibility(policy, users, overlay.virtual_visit if overlay else None)
        if overlay:
            if not self._overlay_cache or self._overlay_cache[0] is not overlay or self._overlay_cache[1] != policy:
                self._overlay_cache = overlay, policy, Eligibility.from_policy(overlay.snapshot, policy)
            return self._overlay_cache[2]
        if changes or not self._snapshot_eligibility:
            self._release_indexes()
        if (
            not self._snapshot_eligibility
            or self._snapshot_policy != policy
            or self._snapshot_eligibility.snapshot is not self.store.snapshot
        ):
            self._snapshot_eligibility = Eligibility.from_policy(self.store.snapshot, policy)
            self._snapshot_policy = policy
        self.store.changes = PendingChanges()
        return self._snapshot_eligibility

    def preallocate_index(self) -> None:
        """Build the appendable index before the first change. It modifies nothing that requests read."""
        with self._reserve_lock:
            static = self._snapshot_eligibility
            if self._supports_append and static and not self._reserved_index and static.snapshot.log.has_default_events:
                index = get_index_view(static, Split.LATER).interaction_index
                reserved_index = index.reserve_capacity(static.snapshot, self.store)
                _warm_up_index(reserved_index, self._snapshot_policy)
                self._reserved_index = reserved_index

    def build_index(self, policy: EligibilityPolicy, standby: StandbyIndex | None) -> None:
        """Index the store before this manager serves it, from `standby` if that is faster than a bulk build."""
        store = self.store
        self.last_policy = policy
        store.changes = PendingChanges()
        if standby and standby.interaction_index.append(store, standby.changes):
            self._active_index = standby.interaction_index
        elif self._supports_append and store.snapshot.log.has_default_events:
            self._active_index = InteractionIndex.build_appendable(store.snapshot, store)
            store.snapshot.release_indexes()
            store.release_snapshot()
        else:
            self._snapshot_eligibility = Eligibility.from_policy(store.snapshot, policy)
            self._snapshot_policy = policy
        if self._active_index:
            _warm_up_index(self._active_index, policy)

    def take_standby(self, changes: PendingChanges) -> StandbyIndex | None:
        """Remove and return the standby index, for a successor whose store differs from this one's by `changes`."""
        standby, self._standby = self._standby, None
        return standby and standby._replace(changes=standby.changes | self.store.changes | changes)

    def retain_standby(self, predecessor: IndexManager, changes: PendingChanges) -> None:
        """Keep the index of `predecessor`, which lacks `changes`, so that the next late visit needs no bulk build."""
        if index := predecessor._active_index or predecessor._reserved_index:
            self._standby = StandbyIndex(index, PendingChanges())
            self._record_standby_changes(predecessor.store.changes | changes)

    def can_append_quickly(self, visits: list[VisitRecord], updates: VenueUpdates, changes: PendingChanges) -> bool:
        """Return whether any few of `visits` and `updates`, which make `changes`, can be applied while requests wait.

        It may first build the appendable index, so the caller must not hold the lock of the requests.
        """
        if len(visits) + len(updates) > compute_rewrite_budget(len(self.store.dataset.checkins)):
            return False
        self.preallocate_index()
        if not (index := self._active_index or self._reserved_index):
            return True  # the next request builds a snapshot, as it must after every change without such an index
        if not index.has_capacity(changes | self.store.changes):
            return False
        for venue_id, fields in updates.items():
            if (venue := self.store.get_venue(venue_id)) and index.moves_visits(venue_id, venue._replace(**fields)):
                return False
        if not visits:
            return True
        events = index.events
        later_users = events.user_by_time[events.sorted_time_s.searchsorted(min(visit.time_s for visit in visits)) :]
        if len(later_users) > MAX_LATER_LOG_ROWS:
            return False
        rewritten_users = later_users[np.isin(later_users, index.users.get_indices(changes.users))]
        return int(np.unique_counts(rewritten_users).counts.max(initial=0)) <= MAX_LATER_HISTORY_ROWS

    def refresh_index(self, max_pending_changes: int = MAX_PENDING_CHANGES) -> None:
        """Apply the pending changes once they exceed `max_pending_changes`, to bound the next request's latency."""
        change_count = len(self.store.changes.users) + len(self.store.changes.venues)
        if change_count > max_pending_changes:
            was_appending = bool(self._active_index)
            self._append_changes(self.store, self.store.changes)
            if self._active_index:
                self.store.changes = PendingChanges()
            elif was_appending and change_count <= 2 * MAX_PENDING_CHANGES:  # More batches may follow a large one.
                self.get_eligibility(self.last_policy, [])

    def is_indexed(self, is_plain: bool) -> bool:
        """Return whether a request needs no bulk build. `is_plain` means that it has no overlay or policy override."""
        return bool(self._active_index or (is_plain and self._snapshot_eligibility and not self.store.changes))

    def _append_changes(self, store: InteractionStore, changes: PendingChanges) -> None:
        self._record_standby_changes(changes)
        index = self._active_index
        self._active_index = None  # An exception or a rejected append must not leave a half-updated index in use.
        if (
            not index
            and self._snapshot_eligibility
            and len(changes.users) <= compute_rewrite_budget(len(self._snapshot_eligibility.snapshot.checkins))
        ):
            self.preallocate_index()
            if index := self._reserved_index:
                self._release_indexes()
        if index and index.append(store, changes):
            self._active_index = index

    def _record_standby_changes(self, changes: PendingChanges) -> None:
        """Add `changes` to those that the standby index lacks, and free it once a bulk build would be faster."""
        if standby := self._standby:
            standby.changes.users |= changes.users
            standby.changes.venues |= changes.venues
            if len(standby.changes.users) > compute_rewrite_budget(len(self.store.dataset.checkins)):
                self._standby = None

    def _release_indexes(self) -> None:
        """Free the bulk-built indexes, before their replacements double the memory use."""
        with self._reserve_lock:
            if self._snapshot_eligibility:
                self._snapshot_eligibility.snapshot.release_indexes()
            self._snapshot_eligibility = self._overlay_cache = self._reserved_index = None


def _warm_up_index(index: InteractionIndex, policy: EligibilityPolicy) -> None:
    """Compute the spatial index and the id lookup tables, which the first request would otherwise wait for."""
    index.get_eligibility(policy, [], None)
    for ids in (index.users, index.venue_table.ids):
        ids.get_index("")
