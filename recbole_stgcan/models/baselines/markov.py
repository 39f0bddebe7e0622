"""A first-order Markov chain that all users share, with repeat rates that are estimated from the log."""

from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
from recbole.data.interaction import Interaction
from torch import Tensor

from recbole_stgcan.data.arrays import TIME_KEY_OFFSET_S, pack_time_keys
from recbole_stgcan.data.interactions import Split
from recbole_stgcan.data.sequences import SequenceBatch, find_unique_per_row
from recbole_stgcan.data.snapshot import Snapshot
from recbole_stgcan.models.baselines.counting import Popular

# The types of transition: to a venue that the user has not visited, to another visited venue, or to the same venue.
TO_NOVEL, TO_VISITED, TO_SAME = TRANSITION_TYPES = range(3)
MIN_WEIGHT = 1e-6  # keeps the normalization finite if no venue of a type has been counted


class TransitionTable(NamedTuple):
    """The transitions between consecutive visits, indexed for point-in-time counts.

    Attributes:
        origin: [P] the origin of each distinct (origin, destination) pair, in ascending order.
        destination: [P] the destination of each pair.
        keys: [N] the sorted `pack_time_keys` of each transition's pair index and arrival time.
        times_by_type_s: The sorted arrival times of each of `TRANSITION_TYPES`.
    """

    origin: np.ndarray
    destination: np.ndarray
    keys: np.ndarray
    times_by_type_s: list[np.ndarray]

    @classmethod
    def build(cls, snapshot: Snapshot) -> Self:
        """Index `snapshot`. Without a temporal split, training rows count at all times, and held-out rows never."""
        checkins = snapshot.checkins
        is_timed = snapshot.is_temporal_split | (checkins.split == Split.LATER)
        rows = np.flatnonzero((checkins.position > 0) & (is_timed | (checkins.split == Split.TRAIN)))
        time_s = np.where(is_timed[rows], checkins.time_s[rows], -TIME_KEY_OFFSET_S)
        origin = checkins.venue[rows - 1].astype(np.int64)
        destination = checkins.venue[rows]
        pairs, pair_index = np.unique(origin << 32 | destination, return_inverse=True)
        is_novel = np.isin(rows, checkins.first_visit_rows, kind="table")
        types = np.select([is_novel, origin == destination], [TO_NOVEL, TO_SAME], TO_VISITED)
        return cls(
            *np.divmod(pairs, 1 << 32),
            np.sort(pack_time_keys(pair_index, time_s)),
            [np.sort(time_s[types == transition_type]) for transition_type in TRANSITION_TYPES],
        )

    def count_successors(self, origin: np.ndarray, before_s: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the destinations [B, S] from `origin` [B], padded with 0, and their counts before `before_s` [B]."""
        start, stop = np.searchsorted(self.origin, [origin, origin + 1])
        is_pair = np.arange((stop - start).max()) < (stop - start)[:, None]
        query, column = np.nonzero(is_pair)
        pair = start[query] + column
        first_keys = pack_time_keys(pair, np.full(len(pair), -TIME_KEY_OFFSET_S))
        stop_keys = pack_time_keys(pair, before_s[query].clip(max=TIME_KEY_OFFSET_S))  # `PRESENT_S` exceeds a key.
        bounds = np.searchsorted(self.keys, [first_keys, stop_keys])
        destinations = np.zeros(is_pair.shape, np.int64)
        counts = np.zeros(is_pair.shape, np.float32)
        destinations[is_pair] = self.destination[pair]
        counts[is_pair] = bounds[1] - bounds[0]
        return destinations, counts

    def compute_type_rates(self, before_s: np.ndarray) -> np.ndarray:
        """Return the share [B, 3] of each of `TRANSITION_TYPES` before `before_s` [B], with add-one smoothing."""
        counts = 1 + np.stack([np.searchsorted(time_s, before_s) for time_s in self.times_by_type_s], axis=1)
        return counts / counts.sum(1, keepdims=True)


_transition_tables: WeakKeyDictionary[Snapshot, TransitionTable] = WeakKeyDictionary()


class Markov(Popular):
    """Ranks venues by all users' transitions from the last venue, weighted by how often users repeat venues.

    Each of `TRANSITION_TYPES` gets its share of the log's transitions as its probability. Within a type, a venue's
    probability is proportional to its transition count plus its popularity, which is below 1.
    """

    def extra_inputs(self, sequences: SequenceBatch) -> dict[str, np.ndarray]:
        """Add the last venue's successors and their counts, the rate of each type, and the visited venues."""
        snapshot = sequences.snapshot
        table = _transition_tables.get(snapshot) or _transition_tables.setdefault(
            snapshot, TransitionTable.build(snapshot)
        )
        as_of_s = sequences.catalog_as_of_s[:, 0]
        successors, counts = table.count_successors(sequences.checkins.venue[sequences.query_rows[:, 0]], as_of_s)
        return super().extra_inputs(sequences) | {
            "successors": successors,
            "successor_counts": counts,
            "type_rates": table.compute_type_rates(as_of_s),
            "visited_venues": find_unique_per_row(sequences.past_venue)[0],
        }

    def encode(self, batch: Interaction) -> Tensor:
        """Return the scores [B, venue_count]."""
        weights = super().encode(batch).scatter_add_(1, batch["successors"], batch["successor_counts"])
        rates = batch["type_rates"][:, :, None]
        visited = batch["visited_venues"]
        is_last = visited == batch["item_id_list"].gather(1, batch["asked"])
        visited_weights = (weights.gather(1, visited) + MIN_WEIGHT) * ((visited > 0) & ~is_last)
        visited_scores = torch.where(is_last, rates[:, TO_SAME], _scale_rows(visited_weights, rates[:, TO_VISITED]))
        return _scale_rows(weights.scatter_(1, visited, 0), rates[:, TO_NOVEL]).scatter_(1, visited, visited_scores)


def _scale_rows(weights: Tensor, totals: Tensor) -> Tensor:
    """Scale each row of `weights` [B, N] in place, so that it sums to its entry of `totals` [B, 1]."""
    return weights.mul_(totals / weights.sum(1, keepdim=True).clip(min=MIN_WEIGHT))
