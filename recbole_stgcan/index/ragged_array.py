"""Columns whose rows are grouped by key, as in CSR format, with free capacity after each group."""

from concurrent.futures import ThreadPoolExecutor
from typing import Self

import numpy as np

from recbole_stgcan.data.arrays import pad_array
from recbole_stgcan.index.jit import cached_jit


class RaggedArray:
    """The rows of a key are [start[key], stop[key]).

    A group that outgrows its capacity moves to the end of the columns, and when that is reached all groups are
    reallocated. Appending a row therefore takes amortized constant time and space.

    Args:
        start: The first row of each existing key in `columns`.
        stop: The end of each key's rows.
        key_count: The number of keys, including those that have no rows yet.
        **columns: The initial data, which is copied.
    """

    _end: int
    _capacity: int

    def __init__(self, start: np.ndarray, stop: np.ndarray, key_count: int, **columns: np.ndarray) -> None:
        self.start = pad_array(start, key_count)
        self.stop = pad_array(stop, key_count)
        self._columns = columns
        self._reallocate_columns(0)

    @classmethod
    def from_single_group(cls, **columns: np.ndarray) -> Self:
        """Return an array in which all rows of `columns` belong to key 0."""
        return cls(np.array([0]), np.array([len(next(iter(columns.values())))]), 1, **columns)

    def __getitem__(self, name: str) -> np.ndarray:
        return self._columns[name]

    def get_group(self, key: int, name: str) -> np.ndarray:
        """Return a writable view of the rows of `key` in the column `name`."""
        return self._columns[name][self.start[key] : self.stop[key]]

    def count_rows(self, key: int) -> int:
        """Return the number of rows of `key`."""
        return int(self.stop[key] - self.start[key])

    def replace_tail(self, key: int, prefix_length: int, **tails: np.ndarray) -> None:
        """Replace the rows of `key` after the first `prefix_length` by `tails`. Other columns are only resized."""
        self.resize_group(key, prefix_length + len(next(iter(tails.values()))))
        for name, tail in tails.items():
            self.get_group(key, name)[prefix_length:] = tail

    def resize_group(self, key: int, row_count: int) -> None:
        """Truncate the rows of `key`, or extend them with undefined values. This invalidates all views."""
        if self.start[key] + row_count > self._capacity_stop[key]:
            capacity = row_count + row_count // 8 + 4
            if self._end + capacity > self._capacity:
                self._reallocate_columns(capacity)
            for name, column in self._columns.items():
                column[self._end : self._end + self.count_rows(key)] = self.get_group(key, name)
            self.start[key] = self._end
            self._capacity_stop[key] = self._end = self._end + capacity
        self.stop[key] = self.start[key] + row_count

    def insert_sorted(self, key: int, name: str, value: np.ndarray) -> None:
        """Insert `value` into the sorted group of `key` in `name`, which must be the only column."""
        index = self.get_group(key, name).searchsorted(value)
        self.resize_group(key, self.count_rows(key) + 1)
        values = self.get_group(key, name)
        values[index + 1 :] = values[index:-1]
        values[index] = value

    def remove_sorted(self, key: int, name: str, value: np.ndarray) -> None:
        """Undo `insert_sorted`."""
        values = self.get_group(key, name)
        index = values.searchsorted(value)
        values[index:-1] = values[index + 1 :]
        self.stop[key] -= 1

    def _reallocate_columns(self, extra_capacity: int) -> None:
        row_counts = self.stop - self.start
        capacities = row_counts + row_counts // 16 + 2 * (row_counts > 0)
        self._capacity_stop = np.cumsum(capacities)
        self._end = int(self._capacity_stop[-1])
        self._capacity = self._end + self._end // 4 + extra_capacity + 64  # Unwritten pages take no physical memory.
        start = self._capacity_stop - capacities

        def copy_column(old: np.ndarray) -> np.ndarray:
            new = np.zeros((self._capacity, *old.shape[1:]), old.dtype)
            source, target = (column.reshape(-1).view(np.uint8) for column in (np.ascontiguousarray(old), new))
            _copy_ranges(source, target, *(new.strides[0] * rows for rows in (self.start, start, row_counts)))
            return new

        with ThreadPoolExecutor(2) as pool:
            self._columns = dict(zip(self._columns, pool.map(copy_column, self._columns.values()), strict=True))
        self.start = start
        self.stop = start + row_counts


@cached_jit
def _copy_ranges(
    source: np.ndarray, target: np.ndarray, source_start: np.ndarray, target_start: np.ndarray, size: np.ndarray
) -> None:
    for group in range(len(size)):
        source_range = source[source_start[group] : source_start[group] + size[group]]
        target_range = target[target_start[group] : target_start[group] + size[group]]
        for index in range(len(source_range)):
            target_range[index] = source_range[index]
