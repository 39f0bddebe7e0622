"""Padded batches of history sequences. They are sliced from the check-in table on demand, and never stored.

Shapes use the axes B (sequences), M (steps) and Q (query steps).
"""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from recbole_stgcan.data.arrays import ColumnTable, compute_run_positions, pack_keys
from recbole_stgcan.data.graph import TemporalGraph
from recbole_stgcan.data.interactions import InteractionTable, Split
from recbole_stgcan.data.queries import QueryBatch
from recbole_stgcan.data.snapshot import Snapshot
from recbole_stgcan.data.units import compute_week_seconds

if TYPE_CHECKING:
    from recbole_stgcan.index.eligibility import Eligibility

ROW_ALIGNMENT = 8  # A CPU multiplies small matrices up to five times as fast when their rows are aligned.


@dataclass(frozen=True)
class SequenceRanges(ColumnTable):
    """Ranges of consecutive check-in rows, each within one user's history. Each step predicts the row after it.

    Attributes:
        start_row: The first row of each range.
        length: The number of rows in each range.
    """

    start_row: np.ndarray
    length: np.ndarray

    def split_into_batches(self, steps_per_batch: int, max_sequences: int | None = None) -> list[np.ndarray]:
        """Group ranges of similar length, which minimizes padding.

        Args:
            steps_per_batch: The approximate total length of a batch.
            max_sequences: The approximate maximum number of ranges in a batch, or None for no limit.

        Returns:
            The indices of the ranges in each batch.
        """
        order = np.argsort(self.length, kind="stable")
        cost = np.maximum(self.length[order], steps_per_batch / max_sequences if max_sequences else 0)
        # The batches have equal costs, because a small last batch would give a noisy gradient the full weight.
        batch_index = (np.cumsum(cost) - cost) * np.ceil(cost.sum() / steps_per_batch) // cost.sum()
        return np.split(order, np.flatnonzero(np.diff(batch_index)) + 1)


def get_history_ranges(checkins: InteractionTable, last_row: np.ndarray, max_length: int) -> SequenceRanges:
    """Return the history that ends at each of `last_row`, truncated to its latest `max_length` check-ins."""
    length = np.minimum(checkins.position[last_row] + 1, max_length)
    return SequenceRanges(last_row + 1 - length, length)


def sample_training_ranges(checkins: InteractionTable, max_length: int, rng: np.random.Generator) -> SequenceRanges:
    """Partition the training steps into the sequences of one epoch.

    Args:
        checkins: The check-in table.
        max_length: The maximum sequence length. A longer history is split at a random offset.
        rng: The random number generator.

    Returns:
        The ranges that contain at least one target, in random order.
    """
    rows = np.flatnonzero((checkins.split == Split.TRAIN) & (checkins.position > 0)) - 1
    user = checkins.user[rows]
    step_counts = np.bincount(user)
    offset = rng.integers(max_length, size=len(step_counts)) * (step_counts > max_length)
    position = compute_run_positions(user)
    starts = np.flatnonzero((position == 0) | ((position + offset[user]) % max_length == 0))
    has_target = np.logical_or.reduceat(checkins.is_target[rows + 1], starts)
    return SequenceRanges(rows[starts], np.diff(starts, append=len(rows))).take_rows(
        rng.permutation(np.flatnonzero(has_target))
    )


@dataclass(frozen=True)
class SequenceBatch:
    """A batch of history sequences, padded on the right, with the data that their queries may read.

    Attributes:
        eligibility: Which venues can be recommended. It also holds the snapshot.
        split: The last split whose events the queries may read.
        has_target_time: Whether a query knows the time of its target. If not, it uses the time of its last visit.
        ranges: The check-in rows of each sequence.
        queries: The query at the end of each sequence. It is None in training, where a step's target is the next row.
        is_every_step_queried: Whether every step is a query (Q = M), or only the last one (Q = 1).
    """

    eligibility: Eligibility
    split: Split
    has_target_time: bool
    ranges: SequenceRanges
    queries: QueryBatch | None = None
    is_every_step_queried: bool = False

    @property
    def snapshot(self) -> Snapshot:
        """The snapshot that contains the sequences."""
        return self.eligibility.snapshot

    @property
    def checkins(self) -> InteractionTable:
        """The snapshot's check-in table."""
        return self.snapshot.checkins

    @property
    def graph(self) -> TemporalGraph:
        """The temporal graph, restricted to the events that the queries may read."""
        return self.snapshot.get_graph(self.split)

    @cached_property
    def is_valid_step(self) -> np.ndarray:
        """The mask [B, M] that is False for padding."""
        return np.arange(self.ranges.length.max()) < self.ranges.length[:, None]

    @cached_property
    def rows(self) -> np.ndarray:
        """The check-in row of each step [B, M]. Padding repeats the last row."""
        return self.ranges.start_row[:, None] + np.minimum(
            np.arange(self.is_valid_step.shape[1]), self.ranges.length[:, None] - 1
        )

    @cached_property
    def query_steps(self) -> np.ndarray:
        """The steps that are queries [B, Q]."""
        return (
            self.rows - self.ranges.start_row[:, None]
            if self.is_every_step_queried
            else self.ranges.length[:, None] - 1
        )

    @cached_property
    def query_rows(self) -> np.ndarray:
        """The check-in row of each query step [B, Q]."""
        return self.ranges.start_row[:, None] + self.query_steps

    @cached_property
    def user(self) -> np.ndarray:
        """The user of each sequence [B]."""
        return self.checkins.user[self.ranges.start_row]

    @cached_property
    def past_venue(self) -> np.ndarray:
        """The venue of each step [B, M], with 0 for padding."""
        return self.checkins.venue[self.rows] * self.is_valid_step

    @cached_property
    def target_venue(self) -> np.ndarray:
        """The training targets [B, Q], with 0 for padding and where the next row is not a target."""
        targets = self.checkins.venue[self.query_rows + 1] * self.checkins.is_target[self.query_rows + 1]
        return targets * self.is_valid_step if self.is_every_step_queried else targets

    @cached_property
    def query_s(self) -> np.ndarray:
        """The timestamp of the query that follows each step [B, M]."""
        return self._get_query_column("time_s")

    @cached_property
    def query_week_s(self) -> np.ndarray:
        """`query_s` as seconds since Monday 00:00, local time [B, M]."""
        return compute_week_seconds(self.query_s, self._get_query_column("offset_min"))

    @cached_property
    def catalog_as_of_s(self) -> np.ndarray:
        """The timestamp as of which each query reads the venue catalog [B, Q]."""
        if self.queries is None:
            return self.select_query_steps(self.query_s)
        return self.queries.get_catalog_times(self.checkins, self.has_target_time)[:, None]

    def select_query_steps(self, step_values: np.ndarray) -> np.ndarray:
        """Return `step_values` [B, M] at the query steps [B, Q]. Its padding must repeat the last step's value."""
        return step_values if self.is_every_step_queried else step_values[:, -1:]

    def _get_query_column(self, column: str) -> np.ndarray:
        """Return the time column `column` for the query that follows each step [B, M]."""
        values = getattr(self.checkins, column)
        if self.queries is None or not self.has_target_time:
            return values[self.rows + 1 if self.has_target_time else self.rows]
        last_row = self.queries.last_row[:, None]
        next_values = values[np.minimum(self.rows + 1, last_row)]
        return np.where(self.rows < last_row, next_values, getattr(self.queries, column)[:, None])


def find_unique_per_row(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the distinct values in each row of the non-negative integers `values` [B, N].

    Returns:
        The distinct values [B, D] in descending order, padded with 0 to a multiple of `ROW_ALIGNMENT` columns, and the
        index on axis D of each input value [B, N].
    """
    row = np.arange(len(values))[:, None]
    # Sorting packed keys is faster than an argsort with gathers. In descending order, a 0 merges with the padding.
    keys = np.sort(pack_keys(-values, np.arange(values.shape[1])), axis=1)
    negated_values = keys >> 32
    rank = np.zeros(values.shape, np.intp)
    np.cumsum(negated_values[:, 1:] != negated_values[:, :-1], axis=1, out=rank[:, 1:])
    unique = np.zeros((len(values), (rank[:, -1].max() // ROW_ALIGNMENT + 1) * ROW_ALIGNMENT), dtype=values.dtype)
    unique.ravel()[row * unique.shape[1] + rank] = -negated_values
    inverse = np.empty_like(rank)
    inverse.ravel()[row * values.shape[1] + (keys & 0xFFFFFFFF)] = rank
    return unique, inverse
