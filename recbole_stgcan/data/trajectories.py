"""STHGCN's hypergraph: each query's current trajectory, the user's earlier ones, and similar ones of other users.

A trajectory is a sequence of one user's check-ins in which no gap exceeds `TRAJECTORY_GAP_S`.
"""

from dataclasses import dataclass

import numpy as np

from recbole_stgcan.data.arrays import concatenate_ranges
from recbole_stgcan.data.graph import TemporalGraph
from recbole_stgcan.data.protocols import TRAJECTORY_GAP_S
from recbole_stgcan.data.sequences import SequenceBatch
from recbole_stgcan.data.units import HOUR_S, compute_week_seconds

MAX_TRAJECTORY_LENGTH = 20
# Other users' trajectories are retrieved through the latest visitors of the query's latest venues.
SEED_VENUE_COUNT = 4
SEED_VISITOR_COUNT = 4


@dataclass(frozen=True)
class Trajectories:
    """T trajectories as a ragged array: `length` is [T], and the other columns concatenate the check-ins."""

    length: np.ndarray
    user: np.ndarray
    venue: np.ndarray
    time_s: np.ndarray
    offset_min: np.ndarray

    def append_trajectories(self, other: Trajectories) -> Trajectories:
        """Return a copy with the trajectories of `other` at the end."""
        return Trajectories(*map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True)))

    def build_inputs(self, prefix: str, point_km: np.ndarray) -> dict[str, np.ndarray]:
        """Build batch entries, each with a leading axis of size 1 because a batch requires one.

        Args:
            prefix: The prefix of the keys.
            point_km: The Cartesian coordinates of all venues [venues, 3].

        Returns:
            `length` for each trajectory. For each check-in: `owner` (the index of its trajectory), `user`, `venue`,
            `week_s`, and `gaps` (the hours and km to the trajectory's last check-in).
        """
        trajectory_index = np.repeat(np.arange(len(self.length)), self.length)
        last_index = (np.cumsum(self.length) - 1)[trajectory_index]
        distance_km = np.linalg.norm(point_km[self.venue[last_index]] - point_km[self.venue], axis=-1)
        return {
            f"{prefix}_length": self.length[None],
            f"{prefix}_owner": trajectory_index[None],
            f"{prefix}_user": self.user[None],
            f"{prefix}_venue": self.venue[None],
            f"{prefix}_week_s": compute_week_seconds(self.time_s, self.offset_min)[None],
            f"{prefix}_gaps": np.stack([(self.time_s[last_index] - self.time_s) / HOUR_S, distance_km], -1)[None],
        }

    def compute_centroids(self, point_km: np.ndarray) -> np.ndarray:
        """Return each trajectory's mean time in hours and mean coordinates in km [T, 4]."""
        values = np.column_stack([self.time_s / HOUR_S, point_km[self.venue]])
        return np.add.reduceat(values, np.cumsum(self.length) - self.length) / self.length[:, None]


def build_hypergraph(sequences: SequenceBatch, own_count: int, other_count: int) -> dict[str, np.ndarray]:
    """Build STHGCN's batch entries.

    Args:
        sequences: The history sequences.
        own_count: The number of neighbors from the user's earlier trajectories in the same sequence.
        other_count: The number of neighbors from other users' trajectories.

    Returns:
        The entries of `Trajectories.build_inputs` with the prefixes `current` (one trajectory for each query) and
        `earlier` (all neighbors). `neighbour` [B, Q, K] indexes `earlier`, with the user's own trajectories first and
        -1 for padding. `neighbour_gaps` [B, Q, K, 2] holds the hours and km between the centroids.
    """
    point_km = sequences.snapshot.venue_table.point_km
    is_start = np.diff(sequences.checkins.time_s[sequences.rows], axis=1, prepend=0) > TRAJECTORY_GAP_S
    is_start[:, 0] = True
    start_rows = sequences.rows[is_start]
    step_trajectory = np.cumsum(is_start).reshape(is_start.shape) - 1
    query_trajectory = np.take_along_axis(step_trajectory, sequences.query_steps, 1)
    current = _slice_trajectories(sequences, start_rows[query_trajectory].ravel(), sequences.query_rows.ravel() + 1)

    preceding = query_trajectory[..., None] - 1 - np.arange(own_count)
    own, own_indices = _find_unique_keys(preceding, preceding >= step_trajectory[:, :1, None])
    others, other_indices = _find_similar_trajectories(sequences, start_rows[query_trajectory], other_count)
    earlier = _slice_trajectories(sequences, start_rows[own], start_rows[own + 1]).append_trajectories(others)
    neighbors = np.concatenate([own_indices, np.where(other_indices >= 0, other_indices + len(own), -1)], -1)

    centroids = np.concatenate([earlier.compute_centroids(point_km), np.zeros((1, 4))])  # Index -1 reads the zeros.
    offsets = current.compute_centroids(point_km).reshape(*query_trajectory.shape, 1, 4) - centroids[neighbors]
    gaps = np.stack([offsets[..., 0], np.linalg.norm(offsets[..., 1:], axis=-1)], -1)
    return {
        **current.build_inputs("current", point_km),
        **earlier.build_inputs("earlier", point_km),
        "neighbour": neighbors,
        "neighbour_gaps": gaps * (neighbors >= 0)[..., None],
    }


def _slice_trajectories(sequences: SequenceBatch, start: np.ndarray, stop: np.ndarray) -> Trajectories:
    """Return the last `MAX_TRAJECTORY_LENGTH` check-ins of each row range [start, stop)."""
    start = np.maximum(start, stop - MAX_TRAJECTORY_LENGTH)
    checkins = sequences.checkins.take_rows(concatenate_ranges(start, stop))
    return Trajectories(stop - start, checkins.user, checkins.venue, checkins.time_s, checkins.offset_min)


def _find_unique_keys(keys: np.ndarray, is_valid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct valid keys, and each key's index among them (-1 if it is not valid)."""
    inverse = np.full(keys.shape, -1)
    unique, inverse[is_valid] = np.unique(keys[is_valid], return_inverse=True)
    return unique, inverse


def _find_similar_trajectories(
    sequences: SequenceBatch, start_row: np.ndarray, count: int
) -> tuple[Trajectories, np.ndarray]:
    """Find the other users' trajectories with the highest Jaccard similarity to each query's latest venues.

    Only events before `start_row` [B, Q], the start of the query's trajectory, are read. The result is the distinct
    trajectories, and their indices [B, Q, count] padded with -1.
    """
    checkins = sequences.checkins
    graph = sequences.graph
    recent_rows = sequences.query_rows[..., None] - np.arange(SEED_VENUE_COUNT)
    venues = checkins.venue[np.maximum(recent_rows, start_row[..., None])] * (recent_rows >= start_row[..., None])
    user, venues, start_s = np.broadcast_arrays(sequences.user[:, None, None], venues, checkins.time_s[start_row, None])
    seeds = graph.find_latest_visitors(user, venues, start_s, SEED_VISITOR_COUNT).reshape(*start_row.shape, -1)

    is_seed = seeds > 0
    query = np.nonzero(is_seed)[:2]
    start = _find_trajectory_end(graph, seeds[is_seed], start_s[*query, 0], -1, MAX_TRAJECTORY_LENGTH // 2)
    stop = _find_trajectory_end(graph, seeds[is_seed], start_s[*query, 0], 1, MAX_TRAJECTORY_LENGTH // 2 - 1) + 1
    length = stop - start
    is_shared = graph.venue[concatenate_ranges(start, stop)][:, None] == np.repeat(venues[query], length, axis=0)
    shared_count = np.logical_or.reduceat(is_shared, np.cumsum(length) - length).sum(1)
    similarity = np.zeros(seeds.shape)
    similarity[is_seed] = shared_count / np.maximum(length + (venues > 0).sum(-1)[query] - shared_count, 1)

    # The graph stores no UTC offsets, so a trajectory that shares a venue with the query takes the query's offset.
    offsets_min, offset_index = np.unique(checkins.offset_min[start_row][query], return_inverse=True)
    key_shape = (len(graph.user), MAX_TRAJECTORY_LENGTH + 1, len(offsets_min) + 1)
    keys = np.full(seeds.shape, -1)
    keys[is_seed] = np.ravel_multi_index((start, length, offset_index), key_shape)

    similarity *= ~np.tril(keys[..., None] == keys[..., None, :], -1).any(-1)  # This drops a query's duplicates.
    top = np.argsort(-similarity, axis=-1, kind="stable")[..., :count]
    unique, indices = _find_unique_keys(np.take_along_axis(keys, top, -1), np.take_along_axis(similarity, top, -1) > 0)
    start, length, offset_index = np.unravel_index(unique, key_shape)
    events = concatenate_ranges(start, start + length)
    return Trajectories(
        length, graph.user[events], graph.venue[events], graph.time_s[events], offsets_min[offset_index].repeat(length)
    ), indices


def _find_trajectory_end(
    graph: TemporalGraph, event: np.ndarray, before_s: np.ndarray, direction: int, max_steps: int
) -> np.ndarray:
    """Return the first (`direction` -1) or last (1) event of each `event`'s trajectory, strictly before `before_s`."""
    end = event.astype(np.int64)
    active = np.arange(len(event))
    for _ in range(max_steps):
        current = end[active]
        adjacent = (current + direction) % len(graph.user)
        active = active[
            (graph.user[adjacent] == graph.user[current])
            & (abs(graph.time_s[adjacent] - graph.time_s[current]) <= TRAJECTORY_GAP_S)
            & (graph.time_s[adjacent] < before_s[active])
        ]
        end[active] += direction
    return end
