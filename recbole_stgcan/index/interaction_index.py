"""The interaction index, which is built in bulk and can then be appended to."""

from collections.abc import Callable
from functools import partial
from threading import Lock
from typing import NamedTuple, Self

import numpy as np

from recbole_stgcan.data.ids import IdMap
from recbole_stgcan.data.interactions import InteractionLog, InteractionTable, Split, merge_histories
from recbole_stgcan.data.snapshot import Snapshot
from recbole_stgcan.data.store import InteractionStore, PendingChanges
from recbole_stgcan.data.venues import Venue, VenueTable
from recbole_stgcan.dataset_prep.records import VisitRecord
from recbole_stgcan.index.eligibility import Eligibility
from recbole_stgcan.index.eligibility_cache import EligibilityCache
from recbole_stgcan.index.events import EventIndex, build_event_index
from recbole_stgcan.index.opening_hours import invalidate_opening_hours
from recbole_stgcan.index.policy import EligibilityPolicy
from recbole_stgcan.index.spatial_index import SpatialIndex
from recbole_stgcan.index.statistics import CumulativeStatistics, build_statistics
from recbole_stgcan.index.writer import HistoryUpdate, IndexWriter

REWRITE_COST_IN_ROWS = 400  # rewriting one row takes about as long as building this many in bulk
MIN_REWRITE_BUDGET = 128

_build_lock = Lock()  # keeps concurrent batches from building the same arrays twice


class InteractionIndex:
    """The events and cumulative statistics that candidate generation and feature extraction read.

    `build` returns an index with no free capacity, and `reserve_capacity` a copy that accepts `append`. After any
    sequence of appends, the candidates and features equal those of a bulk build from the same data.

    Attributes:
        venue_table: The venues.
        users: The user ids.
        events: The inverted indexes of the visits.
        max_history_length: An upper bound of the length of a queried history.
        workspace_pools: Reusable scratch buffers of this index's dimensions; see `acquire_workspace`.
    """

    # Set by `reserve_capacity`.
    _writer: IndexWriter
    _eligibility_cache: EligibilityCache
    _base_venue_index: np.ndarray  # the index here of each venue of the store's base dataset

    def __init__(
        self,
        venue_table: VenueTable,
        users: IdMap,
        events: EventIndex,
        load_statistics: Callable[[], CumulativeStatistics],
        max_history_length: int,
    ) -> None:
        self.venue_table = venue_table
        self.users = users
        self.events = events
        self.max_history_length = max_history_length
        self.workspace_pools: dict[tuple[int, int], list] = {}
        self._load_statistics = load_statistics
        self._statistics: CumulativeStatistics | None = None

    @classmethod
    def build(cls, snapshot: Snapshot, split: Split) -> Self:
        """Index the events of `snapshot` that the queries of `split` may read."""
        events = build_event_index(snapshot, split)
        load_statistics = partial(
            build_statistics, events, snapshot.get_graph(split), snapshot.checkins, snapshot.venue_table
        )
        return cls(
            snapshot.venue_table, snapshot.log.users, events, load_statistics, int(snapshot.checkins.position.max()) + 1
        )

    @classmethod
    def build_appendable(cls, snapshot: Snapshot, store: InteractionStore) -> InteractionIndex:
        """Build an index with free capacity, without the lock that requests take. See `reserve_capacity`."""
        index = cls.build(snapshot, Split.LATER)
        index._statistics = index._load_statistics()
        return index.reserve_capacity(snapshot, store)

    def get_statistics(self) -> CumulativeStatistics:
        """Return the cumulative statistics. They are built on first use, because only CountNet reads them."""
        if (statistics := self._statistics) is None:
            with _build_lock:
                statistics = self._statistics = self._statistics or self._load_statistics()
        return statistics

    def reserve_capacity(self, snapshot: Snapshot, store: InteractionStore) -> InteractionIndex:
        """Return a copy with free capacity. Other threads may read this index meanwhile.

        Args:
            snapshot: The snapshot from which this index was built. Its events must equal its check-ins.
            store: The store of which `snapshot` is a current or earlier state.
        """
        venue_table = self.venue_table.reserve_capacity()
        users = self.users.reserve_capacity()
        writer = IndexWriter(
            self.events, self.get_statistics(), snapshot.get_graph(Split.LATER), snapshot.checkins, venue_table, users
        )
        index = InteractionIndex(
            venue_table, users, writer.get_events(), writer.get_statistics, self.max_history_length
        )
        index._writer = writer
        index._eligibility_cache = EligibilityCache(venue_table, writer)
        index._base_venue_index = store.dataset.venue_table.ids.map_indices_to(self.venue_table.ids)
        return index

    def has_capacity(self, changes: PendingChanges) -> bool:
        """Return whether `changes` fit in the free capacity, with one user to spare for a request's virtual visit."""
        venue_capacity = min(self.venue_table.ids.free_capacity, self.venue_table.categories.free_capacity)
        return len(changes.users) < self.users.free_capacity and len(changes.venues) <= venue_capacity

    def moves_visits(self, venue_id: str, attributes: Venue | None) -> bool:
        """Return whether giving the venue `attributes`, or None to remove it, changes the statistics of its visits."""
        venue = self.venue_table.ids.get_index(venue_id)
        names = ("latitude", "longitude", "category")
        return self._writer.by_venue.count_rows(venue) > 0 and (
            not attributes or any(getattr(attributes, name) != getattr(self.venue_table[venue], name) for name in names)
        )

    def append(self, store: InteractionStore, changes: PendingChanges) -> bool:
        """Bring the changed users and venues up to date. Their visits may be earlier than indexed ones.

        Args:
            store: The current data.
            changes: The users and venues that differ between `store` and this index.

        Returns:
            False if the free capacity is too small, or if a bulk build would be faster. An index with free capacity
            must then be discarded.
        """
        venue_table = self.venue_table
        budget = compute_rewrite_budget(len(self.events.sorted_time_s))
        if len(changes.users) > budget or len(changes.venues) > 4 * budget or not self.has_capacity(changes):
            return False
        writer = self._writer
        attributes = {venue_table.ids.get_or_add(venue): store.get_venue(venue) for venue in changes.venues}
        # The statistics depend on a venue's position and category, so its visits are removed while those change.
        reindexed_venues = [
            venue for venue, new in attributes.items() if self.moves_visits(venue_table.ids.id_by_index[venue], new)
        ]
        if sum(map(writer.by_venue.count_rows, reindexed_venues)) > budget:
            return False
        updates = self._plan_updates(store, changes.users, reindexed_venues)
        if (
            sum(
                max(len(history), writer.by_user.count_rows(user)) - length
                for user, (length, history) in updates.items()
            )
            > budget
        ):
            return False
        changed_venues = set(attributes)
        if reindexed_venues:
            truncations = {
                user: HistoryUpdate(length, history.take_rows(slice(length)))
                for user, (length, history) in updates.items()
            }
            changed_venues.update(writer.update_histories(truncations))
        for venue, new in attributes.items():
            venue_table.set_venue(venue, new or venue_table[0]._replace(closed=True))
        invalidate_opening_hours(venue_table, list(attributes))
        venues = np.array(sorted(changed_venues.union(writer.update_histories(updates))), int)
        writer.update_node_popularity(venues)
        self._eligibility_cache.update_venues(venues)
        self.max_history_length = max([self.max_history_length, *(len(update.history) for update in updates.values())])
        self.events = writer.get_events()
        self._statistics = None
        return True

    def get_eligibility(
        self, policy: EligibilityPolicy, users: list[str], virtual_visit: VisitRecord | None
    ) -> Eligibility:
        """Return the eligibility of an index with free capacity, which is valid until the next `append`.

        Args:
            policy: The eligibility policy.
            users: The ids of the users whose histories the result's snapshot contains.
            virtual_visit: A visit that is added to its user's history, but not to the index.
        """
        histories = self._writer.get_histories(np.sort(self.users.get_indices(users)))
        if virtual_visit:
            self.users.get_or_add(virtual_visit.user)
            new_rows = InteractionTable.from_records([virtual_visit], self.users, self.venue_table.ids)
            histories = merge_histories(histories, new_rows, self.users, self.venue_table.ids, 0)
            self.max_history_length = max(self.max_history_length, len(histories))
        snapshot = Snapshot(self.venue_table, InteractionLog(self.users, histories, histories), True)
        snapshot.indexes[Split.LATER] = self
        return Eligibility.from_spatial_index(snapshot, partial(self._eligibility_cache.get_spatial_index, policy))

    def _plan_updates(
        self, store: InteractionStore, user_ids: set[str], reindexed_venues: list[int]
    ) -> dict[int, HistoryUpdate]:
        """Return the updates of the users `user_ids` and of the visitors of `reindexed_venues`."""
        writer = self._writer
        updates = {}
        for user_id in user_ids:
            user = self.users.get_or_add(user_id)
            history = store.build_history(user_id, self.users, self.venue_table.ids, self._base_venue_index)
            updates[user] = HistoryUpdate(writer.count_unchanged_rows(user, history), history)
        for venue in reindexed_venues:
            for user, position in zip(
                *(writer.by_venue.get_group(venue, name).tolist() for name in ("user", "position")), strict=True
            ):
                length, history = updates.get(user) or (position, writer.get_histories(np.array([user], np.int32)))
                updates[user] = HistoryUpdate(min(length, position), history)
        return updates


class IndexView(NamedTuple):
    """An index, with the histories and the spatial index of one `Eligibility`."""

    interaction_index: InteractionIndex
    events: EventIndex
    histories: InteractionTable
    spatial_index: SpatialIndex


def get_index_view(eligibility: Eligibility, split: Split) -> IndexView:
    """Return the indexes that the queries of `split` read under `eligibility`, and build them on first use."""
    snapshot = eligibility.snapshot
    split = snapshot.get_last_visible_split(split)
    with _build_lock:
        index = snapshot.indexes.get(split) or snapshot.indexes.setdefault(
            split, InteractionIndex.build(snapshot, split)
        )
        return IndexView(index, index.events, snapshot.checkins, eligibility.spatial_index)


def compute_rewrite_budget(row_count: int) -> int:
    """Return the number of rows that an append may rewrite before a bulk build of `row_count` rows is faster."""
    return max(row_count // REWRITE_COST_IN_ROWS, MIN_REWRITE_BUDGET)
