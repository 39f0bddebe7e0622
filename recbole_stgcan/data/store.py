"""`InteractionStore`: an immutable dataset, plus the visits and venue updates received since it was built."""

from collections import ChainMap
from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.data.ids import IdMap
from recbole_stgcan.data.interactions import InteractionTable, merge_histories
from recbole_stgcan.data.log_end import estimate_log_end, select_recent_users
from recbole_stgcan.data.snapshot import Snapshot
from recbole_stgcan.data.units import ALWAYS_S, PRESENT_S
from recbole_stgcan.data.venues import Venue
from recbole_stgcan.data.visit_log import VisitLog
from recbole_stgcan.dataset_prep.atomic import NO_CATEGORY
from recbole_stgcan.dataset_prep.options import PrepareOptions
from recbole_stgcan.dataset_prep.records import Position, VisitRecord
from recbole_stgcan.dataset_prep.tombstones import Tombstones

type VenueUpdates = Mapping[str, Mapping[str, Any]]  # some of the fields of a `Venue`, by venue id


@dataclass
class PendingChanges:
    """The ids of the users and venues that have changed since the index was last updated."""

    users: set[str] = field(default_factory=set)
    venues: set[str] = field(default_factory=set)

    def __bool__(self) -> bool:
        return bool(self.users or self.venues)

    def __or__(self, other: PendingChanges) -> PendingChanges:
        return PendingChanges(self.users | other.users, self.venues | other.venues)


class InteractionStore:
    """A dataset plus appended visits and venue updates. The cost of an append is independent of the dataset's size.

    The first visit to arrive describes a new venue. Nothing else depends on the order of arrival. `add_visits` keeps
    each visit as a record, and `copy_with_visits` converts them all to columns.

    Attributes:
        dataset: The base dataset, which is never modified.
        options: The reader options with which the dataset was built.
        changes: The changes that the index has not applied yet. The index manager resets it.
        tombstones: The records of deleted users, whose earlier visits ingestion ignores.
        venue_table: The fields of the venue table that was given at startup, by venue id.
        virtual_visit: In an overlay, a visit that is in its user's history but in no statistic that other users see.
    """

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.options = PrepareOptions.model_construct(**dataset.manifest.get("options", {}))
        self.changes = PendingChanges()
        self.tombstones = Tombstones.from_manifest(dataset.manifest)
        self.venue_table: VenueUpdates = {}
        self.virtual_visit: VisitRecord | None = None
        self._user_offsets = dataset.checkins.user.searchsorted(np.arange(len(dataset.log.users) + 1, dtype=np.int32))
        users = np.flatnonzero(np.diff(self._user_offsets))
        last_visit_s = dataset.checkins.time_s[self._user_offsets[users + 1] - 1].tolist()
        self._last_visit_s = select_recent_users(
            dict(zip(dataset.log.users.id_by_index[users], last_visit_s, strict=True))
        )
        self._visit_log = VisitLog.from_records([])  # these arrived before the records below
        self._visits_by_user: ChainMap[str, dict[tuple[int, str], VisitRecord]] = ChainMap()  # then by (time_s, venue)
        self._visits_by_arrival: list[VisitRecord] = []
        self._first_visits: ChainMap[str, VisitRecord] = ChainMap()  # by venue, for those that the dataset lacks
        self._venue_updates: ChainMap[str, dict[str, Any]] = ChainMap()

    def __contains__(self, user: object) -> bool:
        """Return whether `user` has a visit, which may be the virtual visit."""
        if not isinstance(user, str):
            return False
        rows = self._get_user_rows(user)
        if rows.stop > rows.start:  # a request asks several times, and mostly about the dataset's users
            return True
        return self.count_visits(user) > 0 or bool(self.virtual_visit and self.virtual_visit.user == user)

    @property
    def end_s(self) -> int:
        """The time of the last visit, excluding outliers."""
        return estimate_log_end(self._last_visit_s.values())

    @property
    def venue_updates(self) -> VenueUpdates:
        """The fields that `upsert_venues` has set, by venue id."""
        return self._venue_updates

    def copy_with_visits(self, visits: VisitLog) -> Self:
        """Return an independent copy that also has `visits`, as for `add_visits`, and no pending changes."""
        store = copy(self)
        store.release_snapshot()
        store.changes = PendingChanges()
        store._visit_log = VisitLog.concatenate([*self._list_visit_logs(), visits])
        store._visits_by_user = ChainMap()
        store._visits_by_arrival = []
        store._first_visits = ChainMap()
        store._venue_updates = ChainMap(dict(self._venue_updates))
        last_visit_s = store._visit_log.find_last_visit_times()
        store._last_visit_s = select_recent_users(
            last_visit_s
            | {user: max(time_s, last_visit_s.get(user, ALWAYS_S)) for user, time_s in self._last_visit_s.items()}
        )
        return store

    def create_overlay(self) -> Self:
        """Return a copy-on-write overlay for one request. Writes to it do not change this store."""
        overlay = copy(self)
        overlay.release_snapshot()
        overlay.changes = PendingChanges()
        overlay._visits_by_user = self._visits_by_user.new_child()
        overlay._visits_by_arrival = []
        overlay._first_visits = self._first_visits.new_child()
        overlay._venue_updates = self._venue_updates.new_child()
        return overlay

    def add_visits(self, visits: Iterable[VisitRecord]) -> None:
        """Append `visits`. Each must have a position, and none may be stored already."""
        for visit in visits:
            if visit.user not in self._visits_by_user.maps[0]:  # an overlay must not modify its parent's dict
                self._visits_by_user[visit.user] = dict(self._visits_by_user.get(visit.user, {}))
            self._visits_by_user[visit.user][visit.time_s, visit.venue] = visit
            self._visits_by_arrival.append(visit)
            self.changes.users.add(visit.user)
            if visit.time_s > self._last_visit_s.get(visit.user, ALWAYS_S):
                self._last_visit_s = select_recent_users(self._last_visit_s | {visit.user: visit.time_s})
            if visit.venue not in self.dataset.venue_table.ids and visit.venue not in self._first_visits:
                self._first_visits[visit.venue] = visit
                self.changes.venues.add(visit.venue)
        self.release_snapshot()

    def upsert_venues(self, updates: VenueUpdates, overwrite: bool = True) -> None:
        """Set the venue fields in `updates`. If `overwrite` is False, earlier updates of a field take precedence."""
        for venue, fields in updates.items():
            previous = self._venue_updates.get(venue, {})
            self._venue_updates[venue] = {**previous, **fields} if overwrite else {**fields, **previous}
        self.changes.venues.update(updates)
        self.release_snapshot()

    def drop_users(self, users: list[str], venue_updates: VenueUpdates) -> InteractionStore:
        """Return a copy without the visits of `users`, and with `venue_updates` in place of this store's.

        Raises:
            UserError: If no visit would remain in the dataset.
        """
        store = InteractionStore(self.dataset.drop_users(users))
        store.tombstones = self.tombstones
        store.venue_table = self.venue_table
        store.upsert_venues(venue_updates)
        return store.copy_with_visits(VisitLog.concatenate(self._list_visit_logs()).drop_users(users))

    def get_stays(self, users: list[str]) -> list[tuple[str, int, int]]:
        """Return `(user, start_s, end_s)` for each visit of `users`."""
        appended = [(user, time_s, time_s) for user in users for time_s, _ in self._list_appended_visits(user)]
        return self.dataset.get_stays(users) + appended

    def find_exclusive_venues(self, users: list[str]) -> dict[str, Venue]:
        """Return, by id, the updated venues that only `users` have visited and that no venue table lists."""
        visited_ids = {venue for user in users for _, venue in self.get_visits_before(user, PRESENT_S)}
        venue_ids = (visited_ids & self._venue_updates.keys()) - self.venue_table.keys()
        if venue_ids:
            checkins = self.dataset.checkins
            is_retained = self.dataset.venue_table.listed.copy()
            is_retained[checkins.venue[~np.isin(checkins.user, self.dataset.log.users.get_indices(users))]] = True
            venue_ids -= set(self.dataset.venue_table.ids.id_by_index[is_retained])
            for visit_log in self._list_visit_logs():
                venue_ids -= set(visit_log.drop_users(users).venues.list_ids())
        return {venue_id: venue for venue_id in venue_ids if (venue := self.get_venue(venue_id))}

    def get_venue(self, venue: str) -> Venue | None:
        """Return the venue as the dataset or else its first visit describes it, with its updates; None if unknown."""
        updates = self._venue_updates.get(venue, {})
        venues = self.dataset.venue_table
        if index := venues.ids.get_index(venue):
            return venues[index]._replace(**updates)
        default_category = NO_CATEGORY if len(venues.categories) > 1 else None
        if visit := self._visit_log.get_first_visit(venue) or self._first_visits.get(venue):
            return Venue(visit.latitude, visit.longitude, visit.category or default_category)._replace(**updates)
        return Venue(0, 0, default_category)._replace(**updates) if "latitude" in updates else None

    def get_position(self, venue: str) -> Position | None:
        """Return the latitude and longitude of `venue` in degrees, or None if it is unknown."""
        venues = self.dataset.venue_table
        if venue not in self._venue_updates and (index := venues.ids.get_index(venue)):  # avoids building a `Venue`
            return venues.latitude.item(index), venues.longitude.item(index)
        return (record.latitude, record.longitude) if (record := self.get_venue(venue)) else None

    def is_described_by_visit(self, venue: str) -> bool:
        """Return whether the venue's position comes from its first visit, not from the dataset or an update."""
        return venue not in self.dataset.venue_table.ids and "latitude" not in self._venue_updates.get(venue, ())

    def contains_visit(self, visit: VisitRecord) -> bool:
        """Return whether `visit` duplicates an appended visit, or lies within a stay in the dataset."""
        if (visit.time_s, visit.venue) in self._visits_by_user.get(visit.user, ()):
            return True
        if self._visit_log.contains_visit(visit):
            return True
        checkins = self.dataset.checkins
        user_rows = self._get_user_rows(visit.user)
        rows = user_rows.start + np.flatnonzero(
            checkins.venue[user_rows] == self.dataset.venue_table.ids.get_index(visit.venue)
        )
        elapsed_s = visit.time_s - checkins.time_s[rows]
        return bool(((elapsed_s >= 0) & (elapsed_s <= checkins.stay_s[rows])).any())

    def count_visits(self, user: str) -> int:
        """Return the number of visits of `user`, before appended visits are merged into stays."""
        rows = self._get_user_rows(user)
        appended_count = len(self._visit_log.get_user_rows(user)) + len(self._visits_by_user.get(user, ()))
        return int(rows.stop - rows.start) + appended_count

    def list_users(self) -> list[str]:
        """Return the sorted ids of the users who have a visit."""
        base_users = self.dataset.log.users.id_by_index[np.flatnonzero(np.diff(self._user_offsets))]
        return sorted({*base_users, *self._visit_log.users.list_ids(), *self._visits_by_user})

    def get_visits_before(self, user: str, before_s: int) -> list[tuple[int, str]]:
        """Return `(time_s, venue)` for each visit of `user` strictly before `before_s`, newest first."""
        rows = self._get_user_rows(user)
        checkins = self.dataset.checkins
        base = zip(
            checkins.time_s[rows].tolist(), self.dataset.venue_table.ids.id_by_index[checkins.venue[rows]], strict=True
        )
        visits = (*base, *self._list_appended_visits(user))
        return sorted((visit for visit in visits if visit[0] < before_s), reverse=True)

    def build_history(self, user: str, users: IdMap, venues: IdMap, venue_mapping: np.ndarray) -> InteractionTable:
        """Return the rows that `snapshot` would have for one user, without building it.

        Args:
            user: The user id.
            users: The user indices of the result.
            venues: The venue indices of the result.
            venue_mapping: [dataset venue count] the index in `venues` of each of the dataset's venues.
        """
        user_mapping = np.broadcast_to(np.int32(users.get_index(user)), len(self._user_offsets))
        base = self.dataset.checkins.take_rows(self._get_user_rows(user)).remap_indices(user_mapping, venue_mapping)
        appended = InteractionTable.from_records(list(self._visits_by_user.get(user, {}).values()), users, venues)
        if user in self._visit_log.users:
            appended = _concatenate_rows(self._visit_log.build_interactions(users, venues, user), appended)
        return merge_histories(base, appended, users, venues, self.options.merge_within_minutes or 0)

    @cached_property
    def snapshot(self) -> Snapshot:
        """All visits and venues as immutable arrays. After a change, building it takes time linear in the dataset."""
        if not (self._visit_log or self._visits_by_user or self._venue_updates):
            return self.dataset
        new_venues = (venue for venue in self._visit_log.venues.list_ids() if venue not in self.dataset.venue_table.ids)
        venue_ids = list(filter(self.get_venue, {*self._venue_updates, *self._first_visits, *new_venues}))
        venues = self.dataset.venue_table.apply_updates(
            pd.DataFrame(map(self.get_venue, venue_ids), venue_ids, Venue._fields)
        )
        visits = [visit for user_visits in self._visits_by_user.values() for visit in user_visits.values()]
        if self.virtual_visit:
            visits.append(self.virtual_visit)
        log = self.dataset.log
        users = log.users.add_ids({*self._visit_log.users.list_ids(), *(visit.user for visit in visits)})
        log = log.reindex(users, self.dataset.venue_table.ids.map_indices_to(venues.ids))
        rows = _concatenate_rows(
            self._visit_log.build_interactions(users, venues.ids),
            InteractionTable.from_records(visits, users, venues.ids),
        )
        if len(rows):
            log = log.add_interactions(rows, venues.ids, self.options.merge_within_minutes or 0)
        if self.virtual_visit:
            is_virtual = (
                (log.events.user == users.get_index(self.virtual_visit.user))
                & (log.events.venue == venues.ids.get_index(self.virtual_visit.venue))
                & (log.events.time_s == self.virtual_visit.time_s)
            )
            log = replace(log, events=log.events.take_rows(~is_virtual))
        return Snapshot(venues, log, self.dataset.is_temporal_split)

    def release_snapshot(self) -> None:
        """Discard the cached `snapshot`."""
        with suppress(AttributeError):
            del self.snapshot

    def _list_visit_logs(self) -> list[VisitLog]:
        """Return all appended visits, in order of arrival."""
        return [self._visit_log, VisitLog.from_records(self._visits_by_arrival)]

    def _list_appended_visits(self, user: str) -> list[tuple[int, str]]:
        return [*self._visit_log.list_user_visits(user), *self._visits_by_user.get(user, ())]

    def _get_user_rows(self, user: str) -> slice:
        index = self.dataset.log.users.get_index(user)
        return slice(self._user_offsets[index], self._user_offsets[index + 1])


def _concatenate_rows(first: InteractionTable, second: InteractionTable) -> InteractionTable:
    return InteractionTable(
        **{name: np.concatenate([column, getattr(second, name)]) for name, column in first.get_columns().items()}
    )
