"""Mappings between ids, which are the user's strings, and indices, which are array positions."""

from bisect import bisect, insort
from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Self

import numpy as np

from recbole_stgcan.data.arrays import pad_array

PADDING = "[PAD]"
MIN_FREE_CAPACITY = 256


class IdMap:
    """A mapping between ids and indices. Index 0 is padding, and stands for any unknown id.

    Indices follow the sort order of the ids, so that no tie depends on the order in which visits arrived. Only
    `get_or_add` departs from that order, and it keeps `sort_rank` correct. `len` includes the free capacity.

    Args:
        sorted_ids: The ids of the indices from 1.
    """

    def __init__(self, sorted_ids: Iterable[str]) -> None:
        self.id_by_index = np.array([PADDING, *sorted_ids], object)
        self._size = len(self.id_by_index)
        self._appended_ids: list[str] = []  # sorted

    def __len__(self) -> int:
        return len(self.id_by_index)

    def __contains__(self, id_: object) -> bool:
        return id_ in self._index_by_id

    def list_ids(self) -> list[str]:
        """Return the ids in index order, without the padding."""
        return self.id_by_index[1 : self._size].tolist()

    def get_index(self, id_: str) -> int:
        """Return the index of `id_`, or 0 if it is unknown."""
        return self._index_by_id.get(id_, 0)

    def get_indices(self, ids: Iterable[str]) -> np.ndarray:
        """Return the int32 index of each of `ids`, or 0 where it is unknown."""
        return np.array([self._index_by_id.get(id_, 0) for id_ in ids], np.int32)

    def map_indices_to(self, other: IdMap) -> np.ndarray:
        """Return, for each index of this map, the index of the same id in `other`, or 0."""
        return np.arange(len(self), dtype=np.int32) if other is self else other.get_indices(["", *self.list_ids()])

    def add_ids(self, ids: Iterable[str]) -> IdMap:
        """Return a sorted map that also contains `ids`, or this map if it already does."""
        new_ids = sorted({id_ for id_ in ids if id_ not in self})
        return (
            IdMap(np.insert(self.id_by_index[1:], np.searchsorted(self.id_by_index[1:], new_ids), new_ids))
            if new_ids
            else self
        )

    def mask_ids(self, ids: Container[str]) -> IdMap:
        """Return a map with the same indices, in which `ids` are replaced by placeholders."""
        return IdMap(f"\x01{index}" if id_ in ids else id_ for index, id_ in enumerate(self.list_ids(), 1))

    def select_indices(self, *indices: np.ndarray) -> IdMap:
        """Return a map of the ids at any of `indices`, or this map if those are all its ids."""
        is_selected = np.zeros(len(self), bool)
        for index_array in indices:
            is_selected[index_array] = True
        return self if is_selected[1:].all() else IdMap(self.id_by_index[1:][is_selected[1:]])

    def reserve_capacity(self) -> IdMap:
        """Return a copy of this sorted map with free capacity for `get_or_add`."""
        reserved = IdMap(())
        reserved.id_by_index = pad_array(self.id_by_index, len(self) + len(self) // 2 + MIN_FREE_CAPACITY, None)
        reserved._size = self._size
        return reserved

    def get_or_add(self, id_: str) -> int:
        """Return the index of `id_`. A new id takes the next free index, so that no other index changes."""
        if id_ not in self:
            rank = bisect(self.id_by_index, id_, 1, self._size - len(self._appended_ids)) + bisect(
                self._appended_ids, id_
            )
            self.sort_rank[: self._size] += self.sort_rank[: self._size] >= rank
            self.sort_rank[self._size] = rank
            self.id_by_index[self._size] = id_
            self._index_by_id[id_] = self._size
            self._size += 1
            insort(self._appended_ids, id_)
        return self.get_index(id_)

    @property
    def free_capacity(self) -> int:
        """The number of ids that `get_or_add` can still add."""
        return len(self) - self._size

    @cached_property
    def sort_rank(self) -> np.ndarray:
        """The rank of each index's id in sort order, which breaks ties."""
        return np.arange(len(self), dtype=np.int32)

    @cached_property
    def _index_by_id(self) -> dict[str, int]:
        return dict(zip(self.list_ids(), count(1)))


@dataclass(frozen=True)
class Vocabulary:
    """The id maps of a dataset."""

    users: IdMap
    venues: IdMap
    categories: IdMap

    def to_json(self) -> dict[str, list[str]]:
        """Return each map's ids in index order, including the padding."""
        return {name: ids.id_by_index.tolist() for name, ids in vars(self).items()}

    @classmethod
    def from_json(cls, id_lists: dict[str, list[str]]) -> Self:
        """Restore a vocabulary from the result of `to_json`."""
        return cls(*(IdMap(id_lists[name][1:]) for name in cls.__dataclass_fields__))
