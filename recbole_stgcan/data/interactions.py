"""Columnar tables of check-ins and of temporal knowledge graph events."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import Self

import numpy as np

from recbole_stgcan.data.arrays import ColumnTable, compute_run_positions, concatenate_ranges, pack_time_keys
from recbole_stgcan.data.ids import IdMap
from recbole_stgcan.data.units import compute_week_seconds
from recbole_stgcan.dataset_prep.clean import compute_tie_break_hashes
from recbole_stgcan.dataset_prep.records import VisitRecord
from recbole_stgcan.dataset_prep.stays import find_stays


class Split(IntEnum):
    """The partition that a row belongs to, in chronological order."""

    TRAIN = 0
    VALID = 1
    TEST = 2
    DROPPED = 3  # Excluded by a protocol. No log contains such a row.
    LATER = 4  # Appended after the dataset was prepared.


@dataclass(frozen=True)
class EventTable(ColumnTable):
    """Timestamped user-venue edges, sorted by user and then by time.

    Attributes:
        user: User indices [N].
        venue: Venue indices [N].
        time_s: Unix timestamps in seconds [N].
        split: `Split` values [N].
    """

    user: np.ndarray
    venue: np.ndarray
    time_s: np.ndarray
    split: np.ndarray

    def merge_rows(self, rows: EventTable) -> Self:
        """Return a copy with the sorted `rows` inserted, each after the existing rows with the same user and time."""
        return self.insert_rows(np.searchsorted(self.sort_keys, rows.sort_keys, side="right"), rows)

    def select_split(self, split: Split) -> Self:
        """Return the rows in `split`."""
        return self.take_rows(self.split == split)

    def remap_indices(self, user: np.ndarray, venue: np.ndarray) -> Self:
        """Return a copy with new indices. `user` and `venue` map each old index to its new index."""
        return replace(self, user=user[self.user], venue=venue[self.venue])

    @cached_property
    def sort_keys(self) -> np.ndarray:
        """The packed (user, time) sort key of each row [N]."""
        return pack_time_keys(self.user, self.time_s)


@dataclass(frozen=True)
class InteractionTable(EventTable):
    """Check-ins, stored as one contiguous history per user.

    Attributes:
        offset_min: UTC offsets in minutes [N].
        stay_s: Observed stay durations in seconds [N].
        position: Each row's index in its history [N].
        is_target: Whether each row is to be predicted from the preceding rows [N].
    """

    offset_min: np.ndarray
    stay_s: np.ndarray
    position: np.ndarray
    is_target: np.ndarray

    @classmethod
    def from_records(cls, visits: Sequence[VisitRecord], users: IdMap, venues: IdMap) -> Self:
        """Return an unsorted table in `Split.LATER`, whose `position` column is not yet computed.

        Args:
            visits: The records to convert.
            users: The map from user ids to indices.
            venues: The map from venue ids to indices.
        """
        return cls(
            user=users.get_indices(visit.user for visit in visits),
            venue=venues.get_indices(visit.venue for visit in visits),
            time_s=np.array([visit.time_s for visit in visits], np.int64),
            split=np.full(len(visits), Split.LATER, np.int8),
            offset_min=np.array([visit.offset_min for visit in visits], np.int16),
            stay_s=np.zeros(len(visits), np.int32),
            position=np.zeros(len(visits), np.int32),
            is_target=np.ones(len(visits), bool),
        )

    def find_target_rows(self, split: Split) -> np.ndarray:
        """Return the row indices of the targets in `split`."""
        return np.flatnonzero(self.is_target & (self.split == split))

    def get_history_slice(self, last_row: int) -> slice:
        """Return the slice of the history that ends at `last_row`, inclusive."""
        return slice(last_row - self.position[last_row], last_row + 1)

    def select_user_rows(self, users: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the row indices of `users` [B], grouped by user, and each row's index in the batch."""
        start, stop = np.searchsorted(self.user, np.array([users, users + 1], self.user.dtype))
        return concatenate_ranges(start, stop), np.repeat(np.arange(len(users)), stop - start)

    def select_history_rows(self, last_row: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of the histories that end at `last_row` [B], and each row's index in the batch."""
        length = self.position[last_row] + 1
        return concatenate_ranges(last_row + 1 - length, last_row + 1), np.repeat(np.arange(len(last_row)), length)

    def has_visited(self, last_row: np.ndarray, venue: np.ndarray) -> np.ndarray:
        """Return whether the history that ends at `last_row[i]`, inclusive, contains `venue[i]`."""
        pairs, first_row = self._unique_pairs
        search_keys = _pack_pair_keys(self.user[last_row], venue)
        index = np.searchsorted(pairs, search_keys) % len(pairs)
        return (pairs[index] == search_keys) & (first_row[index] <= last_row)

    @cached_property
    def week_s(self) -> np.ndarray:
        """The local second of the week of each row [N]."""
        return compute_week_seconds(self.time_s, self.offset_min)

    @cached_property
    def first_visit_rows(self) -> np.ndarray:
        """The sorted row indices of each user's first visit to each venue."""
        return np.sort(self._unique_pairs[1])

    @cached_property
    def _unique_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """The sorted distinct (user, venue) keys, and the first row of each."""
        return np.unique(_pack_pair_keys(self.user, self.venue), return_index=True)


@dataclass(frozen=True)
class InteractionLog:
    """All interactions of a dataset.

    Attributes:
        users: The map from user ids to indices.
        checkins: The users' histories.
        events: The temporal knowledge graph's quadruples. They equal the check-ins unless the .tkg file was edited.
    """

    users: IdMap
    checkins: InteractionTable
    events: EventTable

    def reindex(self, users: IdMap, venue: np.ndarray) -> InteractionLog:
        """Return the log under the id map `users`. `venue` maps each old venue index to its new index."""
        if users is self.users and np.array_equal(venue, np.arange(len(venue))):
            return self
        user = self.users.map_indices_to(users)
        return InteractionLog(users, self.checkins.remap_indices(user, venue), self.events.remap_indices(user, venue))

    def add_interactions(self, rows: InteractionTable, venues: IdMap, merge_within_minutes: float) -> InteractionLog:
        """Return a copy with `rows` merged into their users' histories. See `merge_histories` for the arguments."""
        is_affected = np.isin(self.checkins.user, rows.user, kind="table")
        histories = merge_histories(
            self.checkins.take_rows(is_affected), rows, self.users, venues, merge_within_minutes
        )
        checkins = self.checkins.take_rows(~is_affected).merge_rows(histories)
        events = (
            EventTable(checkins.user, checkins.venue, checkins.time_s, checkins.split)
            if self.has_default_events
            else self.events.merge_rows(histories.select_split(Split.LATER))
        )
        return InteractionLog(self.users, checkins, events)

    @cached_property
    def has_default_events(self) -> bool:
        """Whether the events equal the check-ins."""
        return all(
            np.array_equal(column, getattr(self.checkins, name)) for name, column in self.events.get_columns().items()
        )


def merge_histories(
    existing: InteractionTable, new: InteractionTable, users: IdMap, venues: IdMap, merge_within_minutes: float
) -> InteractionTable:
    """Merge new rows into complete histories, with the tie order and stay merging of `prepare`.

    Existing rows that share neither a timestamp nor a stay with a new row are unchanged.

    Args:
        existing: The complete histories of the affected users.
        new: The rows to add, in any order. None may duplicate another row.
        users: The user id map. Ids determine the order of simultaneous rows.
        venues: The venue id map.
        merge_within_minutes: The maximum gap between consecutive check-ins at one venue that form one stay.

    Returns:
        The sorted histories, with `position` recomputed.
    """
    if not len(new):
        return existing
    combined = InteractionTable(
        **{name: np.concatenate([column, getattr(new, name)]) for name, column in existing.get_columns().items()}
    )
    order = np.argsort(combined.sort_keys, kind="stable")
    keys = combined.sort_keys[order]
    if (is_tied := keys[1:] == keys[:-1]).any():
        tied_indices = np.flatnonzero(np.isin(keys, keys[1:][is_tied & (order[1:] >= len(existing))]))
        tied = combined.take_rows(order[tied_indices])
        tie_ranks = (
            compute_tie_break_hashes(users.id_by_index[tied.user], venues.id_by_index[tied.venue], tied.time_s)
            if len(tied)
            else tied_indices
        )
        order[tied_indices] = order[tied_indices][np.lexsort((tie_ranks, tied.sort_keys))]
    combined = combined.take_rows(order)
    end_s = combined.time_s + combined.stay_s
    starts, _ = find_stays(combined.user, combined.venue, combined.time_s, end_s, merge_within_minutes)
    if len(starts) < len(combined):
        # Stays that consist only of existing rows are not merged.
        is_start = np.repeat(np.maximum.reduceat(order, starts) < len(existing), np.diff(starts, append=len(combined)))
        is_start[starts] = True
        starts = np.flatnonzero(is_start)
        stay_s = (np.maximum.reduceat(end_s, starts) - combined.time_s[starts]).astype(np.int32)
        combined = replace(combined.take_rows(starts), stay_s=stay_s, split=np.minimum.reduceat(combined.split, starts))
    return replace(combined, position=compute_run_positions(combined.user))


def _pack_pair_keys(user: np.ndarray, venue: np.ndarray) -> np.ndarray:
    """Pack each (user, venue) pair into one int64."""
    return (user.astype(np.int64) << 32) | venue
