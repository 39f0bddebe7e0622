"""A complete k-d tree over venue positions, stored in arrays."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

MIN_LEAF_SIZE = 8


@dataclass(eq=False)
class KdTree:
    """Node 1 is the root, node n has the children 2n and 2n + 1, and the second half of the nodes are leaves.

    An insertion only widens bounding boxes. A loose box costs search time but does not change a result.
    """

    members: np.ndarray  # [leaves, leaf capacity] venues, padded with 0
    low_km: np.ndarray  # [nodes, 3] the lower corner of each bounding box
    high_km: np.ndarray  # [nodes, 3] the upper corner

    @classmethod
    def build(cls, point_km: np.ndarray) -> Self:
        """Build the tree of the positions [venues, 3], without venue 0, which is padding."""
        members = partition_points(point_km, max(int(np.log2(len(point_km) / MIN_LEAF_SIZE)), 0))
        venues, first_index = np.unique(members, return_index=True)
        distinct_members = np.zeros(members.shape, np.int32)
        distinct_members.flat[first_index] = venues
        points = point_km[members]
        return cls(distinct_members, reduce_by_node(points, np.minimum), reduce_by_node(points, np.maximum))

    def reserve_capacity(self, venue_count: int) -> KdTree:
        """Return a copy whose leaves can hold `venue_count` venues in all."""
        extra_width = max(venue_count // len(self.members) + 1 - self.members.shape[1], 0)
        tree = KdTree(np.pad(self.members, ((0, 0), (0, extra_width))), self.low_km.copy(), self.high_km.copy())
        tree.get_ancestors(0)  # Builds the lookup table now, so that the first insertion does not wait for it.
        return tree

    def get_ancestors(self, venues: np.ndarray | int) -> np.ndarray:
        """Return the nodes [..., levels] that contain each venue; the unused node 0 if it is not in the tree."""
        return self._leaf_node[venues][..., None] >> np.arange(len(self.members).bit_length())

    def insert_venue(self, venue: int, point_km: np.ndarray) -> None:
        """Add `venue` to the nearest leaf with free capacity unless it has a leaf, and cover `point_km` [3]."""
        leaf_count = len(self.members)
        if not self._leaf_node[venue]:
            gap_km = np.maximum(self.low_km[leaf_count:] - point_km, point_km - self.high_km[leaf_count:]).clip(min=0)
            leaf = np.where(self._is_full, np.inf, np.einsum("ij,ij->i", gap_km, gap_km)).argmin()
            self.members[leaf, self.members[leaf].argmin()] = venue
            self._leaf_node[venue] = leaf_count + leaf
            self._is_full[leaf] = self.members[leaf].all()
        nodes = self.get_ancestors(venue)
        self.low_km[nodes] = np.minimum(self.low_km[nodes], point_km)
        self.high_km[nodes] = np.maximum(self.high_km[nodes], point_km)

    @cached_property
    def _leaf_node(self) -> np.ndarray:
        nodes = np.zeros(self.members.size + 1, np.int32)
        nodes[self.members] = len(self.members) + np.arange(len(self.members))[:, None]
        nodes[0] = 0
        return nodes

    @cached_property
    def _is_full(self) -> np.ndarray:
        return np.asarray(self.members.all(axis=1))


def partition_points(point_km: np.ndarray, depth: int) -> np.ndarray:
    """Split the venues `depth` times at the median of the widest axis.

    Args:
        point_km: [venues, 3] positions. Venue 0 is padding, and is omitted.
        depth: The number of levels.

    Returns:
        [2 ** depth, leaf size] venues. Some occur twice, so that all rows have the same length.
    """
    venues = np.arange(1, len(point_km))
    members = np.resize(venues, (1, 2**depth * -(-len(venues) // 2**depth)))
    for _ in range(depth):
        points = point_km.T[:, members]
        coordinates = points[np.ptp(points, axis=2).argmax(axis=0), np.arange(len(members))]
        members = np.take_along_axis(members, coordinates.argsort(axis=1), axis=1).reshape(2 * len(members), -1)
    return members


def reduce_by_node(member_values: np.ndarray, reduction: np.ufunc) -> np.ndarray:
    """Reduce values [leaves, leaf size, ...] over the subtree of each node, and return [nodes, ...]."""
    levels = [reduction.reduce(member_values, axis=1)]
    while len(levels[0]) > 1:
        levels.insert(0, reduction(levels[0][::2], levels[0][1::2]))
    return np.concatenate([levels[0], *levels])
