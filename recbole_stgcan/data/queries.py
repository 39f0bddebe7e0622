"""A query requests a prediction of a user's next venue. It contains nothing about the target except its time."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from recbole_stgcan.data.arrays import ColumnTable
from recbole_stgcan.data.interactions import InteractionTable
from recbole_stgcan.data.units import PRESENT_S

# The ids of a request's position and of its user, if it names none. No id from a source contains a control character.
REQUEST_VENUE = "\x01here"
ANONYMOUS_USER = "\x01anyone"


@dataclass(frozen=True)
class QueryBatch(ColumnTable):
    """A batch of queries, as columns of one length.

    Attributes:
        last_row: The last row of the user's history.
        time_s: The time of the target visit.
        offset_min: The UTC offset of the target visit.
        is_live_query: Whether the query is a live query, so that it reads eligibility and popularity from all rows.
    """

    last_row: np.ndarray
    time_s: np.ndarray
    offset_min: np.ndarray
    is_live_query: np.ndarray

    @classmethod
    def from_targets(cls, checkins: InteractionTable, rows: np.ndarray, strictly_earlier: bool) -> Self:
        """Return the query for each target row.

        Args:
            checkins: The visits.
            rows: The target rows.
            strictly_earlier: Whether earlier rows of the target's own second are excluded from the history, as in
                serving. The protocols from papers keep them.
        """
        last_row = (np.searchsorted(checkins.sort_keys, checkins.sort_keys[rows]) if strictly_earlier else rows) - 1
        return cls(last_row, checkins.time_s[rows], checkins.offset_min[rows], np.zeros(len(rows), bool))

    def get_catalog_times(self, checkins: InteractionTable, target_time: bool) -> np.ndarray:
        """Return the time as of which each query reads the catalog: without `target_time`, that of the last visit."""
        return np.where(self.is_live_query, PRESENT_S, self.time_s if target_time else checkins.time_s[self.last_row])
