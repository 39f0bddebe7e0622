"""Column tables, runs of equal values, and packed sort keys."""

from dataclasses import dataclass
from typing import Self

import numpy as np

TIME_KEY_BITS = 35
TIME_KEY_OFFSET_S = 1 << (TIME_KEY_BITS - 1)


@dataclass(frozen=True)
class ColumnTable:
    """The base class of tables whose fields are arrays of equal length."""

    def get_columns(self) -> dict[str, np.ndarray]:
        """Return the columns by name."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def take_rows(self, rows: np.ndarray | slice) -> Self:
        """Return a table of the rows that an index array, a mask or a slice selects."""
        return type(self)(**{name: column[rows] for name, column in self.get_columns().items()})

    def insert_rows(self, before_rows: np.ndarray, other: ColumnTable) -> Self:
        """Return a copy in which row i of `other` is inserted before row `before_rows[i]`."""
        return type(self)(
            **{
                name: np.insert(column, before_rows, getattr(other, name))
                for name, column in self.get_columns().items()
            }
        )

    def __len__(self) -> int:
        return len(getattr(self, next(iter(self.__dataclass_fields__))))


def compute_run_positions(values: np.ndarray) -> np.ndarray:
    """Return the position of each entry of `values` [N] within its run of consecutive equal values."""
    rows = np.arange(len(values), dtype=np.int32)
    is_run_start = np.ones(len(values), dtype=bool)
    is_run_start[1:] = values[1:] != values[:-1]
    return rows - np.maximum.accumulate(rows * is_run_start)


def concatenate_ranges(start: np.ndarray, stop: np.ndarray) -> np.ndarray:
    """Return the concatenation of `arange(start[i], stop[i])` over all i."""
    indices = np.repeat(stop - np.cumsum(stop - start), stop - start)
    indices += np.arange(len(indices))
    return indices


def pad_array(values: np.ndarray, size: int, fill_value: object = 0) -> np.ndarray:
    """Return a copy of `values` [N], extended to `size` entries with `fill_value`."""
    return np.concatenate([values, np.full(size - len(values), fill_value, values.dtype)])


def pack_keys(major: np.ndarray, minor: np.ndarray | int, minor_bits: int = 32) -> np.ndarray:
    """Return int64 keys that sort by `major` and then by `minor`, which must lie in [0, 2 ** minor_bits)."""
    return (major.astype(np.int64) << minor_bits) + minor


def pack_time_keys(key: np.ndarray, time_s: np.ndarray) -> np.ndarray:
    """Return int64 keys that sort by `key` and then by `time_s`, which must lie within 544 years of 1970."""
    return pack_keys(key, time_s + TIME_KEY_OFFSET_S, TIME_KEY_BITS)
