"""`VisitLog`: appended visits in columnar form, so that loading or copying millions needs no object for each."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from operator import itemgetter
from typing import Self

import numpy as np

from recbole_stgcan.data.arrays import ColumnTable, pack_keys, pack_time_keys
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.data.ids import IdMap
from recbole_stgcan.data.interactions import InteractionTable, Split
from recbole_stgcan.dataset_prep.records import VisitRecord
from recbole_stgcan.dataset_prep.tombstones import Tombstones

_ID_COLUMNS = ("user", "venue", "category")
_NUMBER_TYPES = {"time_s": np.int64, "offset_min": np.int16, "latitude": np.float64, "longitude": np.float64}


@dataclass(frozen=True)
class VisitColumns(ColumnTable):
    """The fields of `VisitRecord` as arrays [N], with indices in place of ids. Category 0 stands for None."""

    user: np.ndarray
    venue: np.ndarray
    time_s: np.ndarray
    offset_min: np.ndarray
    latitude: np.ndarray
    longitude: np.ndarray
    category: np.ndarray


class VisitLog:
    """An immutable sequence of visits in order of arrival. Unlike a dataset's, they are not merged into stays.

    Args:
        ids: The id maps of the columns `user`, `venue` and `category`. Each id must occur in `rows`.
        rows: The visits.

    Attributes:
        users: The ids of the users who have a visit.
        venues: The ids of the visited venues.
    """

    def __init__(self, ids: dict[str, IdMap], rows: VisitColumns) -> None:
        self._ids = ids
        self.users = ids["user"]
        self.venues = ids["venue"]
        self.rows = rows

    @classmethod
    def from_records(cls, visits: Sequence[tuple]) -> Self:
        """Convert `visits`, which have the fields of `VisitRecord`."""
        ids = {}
        columns = {}
        for index, name in enumerate(VisitRecord._fields):
            values = list(map(itemgetter(index), visits))
            if name in _ID_COLUMNS:
                ids[name] = IdMap(sorted(set(values) - {None, ""}))
                columns[name] = ids[name].get_indices(values)
            else:
                columns[name] = np.array(values, _NUMBER_TYPES[name])
        return cls(ids, VisitColumns(**columns))

    @classmethod
    def concatenate(cls, logs: Iterable[VisitLog]) -> VisitLog:
        """Return the visits of `logs` in order."""
        logs = list(filter(len, logs))
        if len(logs) < 2:
            return logs[0] if logs else cls.from_records([])
        ids = {
            name: logs[0]._ids[name].add_ids(chain.from_iterable(log._ids[name].list_ids() for log in logs[1:]))
            for name in _ID_COLUMNS
        }
        tables = [log._reindex_rows(log.rows, ids).get_columns() for log in logs]
        return cls(ids, VisitColumns(**{name: np.concatenate([table[name] for table in tables]) for name in tables[0]}))

    def __len__(self) -> int:
        return len(self.rows)

    def get_user_rows(self, user: str) -> np.ndarray:
        """Return the row indices of the visits of `user`."""
        order, offsets = self._user_index
        index = self.users.get_index(user)
        return order[offsets[index] : offsets[index + 1]]

    def list_user_visits(self, user: str) -> list[tuple[int, str]]:
        """Return `(time_s, venue)` for each visit of `user`."""
        rows = self.get_user_rows(user)
        return list(zip(self.rows.time_s[rows].tolist(), self.venues.id_by_index[self.rows.venue[rows]], strict=True))

    def contains_visit(self, visit: VisitRecord) -> bool:
        """Return whether a row has the user, venue and time of `visit`."""
        if visit.user not in self.users:
            return False
        rows = self.get_user_rows(visit.user)
        return self.venues.get_index(visit.venue) in self.rows.venue[rows[self.rows.time_s[rows] == visit.time_s]]

    def get_first_visit(self, venue: str) -> VisitRecord | None:
        """Return the first visit to `venue` that arrived, or None if there is none."""
        if not (index := self.venues.get_index(venue)):
            return None
        values = {name: column.item(self._first_rows[index]) for name, column in self.rows.get_columns().items()}
        ids = {name: self._ids[name].id_by_index[values[name]] if values[name] else None for name in _ID_COLUMNS}
        return VisitRecord._make((values | ids).values())

    def find_last_visit_times(self) -> dict[str, int]:
        """Return the Unix time of each user's last visit."""
        order, offsets = self._user_index
        last_s = np.maximum.reduceat(self.rows.time_s[order], offsets[1:-1])
        return dict(zip(self.users.list_ids(), last_s.tolist(), strict=True))

    def build_interactions(self, users: IdMap, venues: IdMap, user: str | None = None) -> InteractionTable:
        """Return the visits of `user`, or all visits, as `InteractionTable.from_records` would."""
        if user is None:
            rows = self._reindex_rows(self.rows, {"user": users, "venue": venues})
        else:
            rows = self.rows.take_rows(self.get_user_rows(user))
            rows = replace(
                rows,
                user=np.full(len(rows), users.get_index(user), np.int32),
                venue=venues.get_indices(self.venues.id_by_index[rows.venue]),
            )
        return InteractionTable(
            user=rows.user,
            venue=rows.venue,
            time_s=rows.time_s,
            split=np.full(len(rows), Split.LATER, np.int8),
            offset_min=rows.offset_min,
            stay_s=np.zeros(len(rows), np.int32),
            position=np.zeros(len(rows), np.int32),
            is_target=np.ones(len(rows), bool),
        )

    def drop_users(self, users: list[str]) -> VisitLog:
        """Return the log without the visits of `users`."""
        return self._drop_rows(np.isin(self.rows.user, self.users.get_indices(users)))

    def apply_tombstones(self, tombstones: Tombstones) -> VisitLog:
        """Return the log without the visits that `tombstones` cover."""
        if not tombstones:
            return self
        return self._drop_rows(tombstones.compute_mask(self.users.id_by_index, self.rows.user, self.rows.time_s))

    def drop_stored_visits(self, dataset: Dataset) -> VisitLog:
        """Return the log without the visits that lie within a stay in `dataset`."""
        stays = dataset.checkins
        end_s = stays.time_s + stays.stay_s
        candidates = np.flatnonzero(self.rows.time_s <= end_s.max())
        if not len(candidates):
            return self
        ids = {"user": dataset.log.users, "venue": dataset.venue_table.ids}
        visits = self._reindex_rows(self.rows.take_rows(candidates), ids)
        pairs = np.concatenate([pack_keys(table.user, table.venue) for table in (stays, visits)])
        stay_pair, visit_pair = np.split(np.unique(pairs, return_inverse=True)[1], [len(stays)])
        start_keys = pack_time_keys(stay_pair, stays.time_s)
        order = np.argsort(start_keys)
        # Entry i is the latest end among the first i stays. The stays of an earlier pair end before any visit's key.
        end_keys = np.r_[-1, np.maximum.accumulate(pack_time_keys(stay_pair, end_s)[order])]
        visit_keys = pack_time_keys(visit_pair, visits.time_s)
        is_stored = np.zeros(len(self), bool)
        is_stored[candidates] = visit_keys <= end_keys[start_keys[order].searchsorted(visit_keys, side="right")]
        return self._drop_rows(is_stored)

    def _drop_rows(self, is_dropped: np.ndarray) -> VisitLog:
        if not is_dropped.any():
            return self
        rows = self.rows.take_rows(~is_dropped)
        ids = {name: id_map.select_indices(getattr(rows, name)) for name, id_map in self._ids.items()}
        return VisitLog(ids, self._reindex_rows(rows, ids))

    def _reindex_rows(self, rows: VisitColumns, ids: dict[str, IdMap]) -> VisitColumns:
        return replace(rows, **{name: self._ids[name].map_indices_to(ids[name])[getattr(rows, name)] for name in ids})

    @cached_property
    def _user_index(self) -> tuple[np.ndarray, np.ndarray]:
        """The row indices sorted by user, and the offset of each user's first."""
        order = np.argsort(self.rows.user).astype(np.int32)
        return order, self.rows.user[order].searchsorted(np.arange(len(self.users) + 1, dtype=np.int32))

    @cached_property
    def _first_rows(self) -> np.ndarray:
        """The index of each venue's first row."""
        first_rows = np.full(len(self.venues), len(self))
        np.minimum.at(first_rows, self.rows.venue, np.arange(len(self)))
        return first_rows
