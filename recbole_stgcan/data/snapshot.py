"""An immutable state of the venue table and the interaction log."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from recbole_stgcan.data.graph import TemporalGraph
from recbole_stgcan.data.ids import Vocabulary
from recbole_stgcan.data.interactions import InteractionLog, InteractionTable, Split
from recbole_stgcan.data.venues import VenueTable


@dataclass(frozen=True, eq=False)
class Snapshot:
    """Venues and visits, which are always read as of a time. Indexes are built on first use."""

    venue_table: VenueTable
    log: InteractionLog
    is_temporal_split: bool  # whether each split ends before the next starts, so that time alone decides visibility
    indexes: dict[Split, Any] = field(default_factory=dict, init=False, repr=False)  # filled by `get_index_view`
    _graphs: dict[Split, TemporalGraph] = field(default_factory=dict, init=False, repr=False)

    @property
    def checkins(self) -> InteractionTable:
        """The users' histories."""
        return self.log.checkins

    @property
    def vocabulary(self) -> Vocabulary:
        """The id maps of the users, venues and categories."""
        return Vocabulary(self.log.users, self.venue_table.ids, self.venue_table.categories)

    def get_last_visible_split(self, split: Split) -> Split:
        """Return the last split whose earlier events the queries of `split` may read."""
        return Split.LATER if self.is_temporal_split else split

    def get_graph(self, split: Split) -> TemporalGraph:
        """Return the graph of the events that the queries of `split` may read."""
        split = self.get_last_visible_split(split)
        if split not in self._graphs:
            self._graphs[split] = TemporalGraph(self.log.events, split)
        return self._graphs[split]

    def release_indexes(self) -> None:
        """Free the graphs and the interaction indexes. They are rebuilt on their next use."""
        self._graphs.clear()
        self.indexes.clear()

    @cached_property
    def training_visit_counts(self) -> np.ndarray:
        """The number of training visits [venues] of each venue."""
        return np.bincount(self.checkins.venue[self.checkins.split == Split.TRAIN], minlength=len(self.venue_table))

    def compute_popularity(self, before_s: np.ndarray) -> np.ndarray:
        """Count the training visits and the visible later visits of each venue, scaled to [0, 1).

        Args:
            before_s: [B] the time strictly before which later visits count.

        Returns:
            [B, venues], or [1, venues] if the counts are equal for all queries.
        """
        venue, time_s = self._visits_after_training
        stops = np.searchsorted(time_s, before_s)
        stops = stops[:1] if (stops == stops[0]).all() else stops
        popularity = np.empty((len(stops), len(self.venue_table)), np.float32)
        counts = self.training_visit_counts.copy()
        start = 0
        for query in np.argsort(stops):
            np.add.at(counts, venue[start : stops[query]], 1)
            np.divide(counts, counts.max() + 1, out=popularity[query], dtype=np.float32)
            start = stops[query]
        return popularity

    @cached_property
    def _visits_after_training(self) -> tuple[np.ndarray, np.ndarray]:
        rows = np.flatnonzero(self.checkins.split >= (Split.VALID if self.is_temporal_split else Split.LATER))
        rows = rows[np.argsort(self.checkins.time_s[rows])]
        return self.checkins.venue[rows], self.checkins.time_s[rows]
