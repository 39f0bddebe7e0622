"""Bounding spheres around groups of nearby venues, from which models derive upper bounds on their scores."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from recbole_stgcan.data.venues import VenueTable
from recbole_stgcan.layers.chunks import compute_score_matrix
from recbole_stgcan.layers.geometry import VenueDistances

RADIUS_MARGIN_KM = 0.003  # This exceeds the float32 rounding error of any distance on Earth.


class BoundingSpheres(nn.Module):
    """A k-d partition of the venues, with a bounding sphere around each cell.

    There are about 2√venues spheres, which balances the cost of bounding them against that of scoring their members.

    Attributes:
        member_venues: The venues of each sphere [spheres, members]. Some venues repeat, to fill the rows.
        sphere_index: Each venue's row in `member_venues` [venues].
        member_index: Each venue's column in `member_venues` [venues].
        radius_km: The radius of each sphere [spheres].
    """

    def __init__(self, venues: VenueTable) -> None:
        super().__init__()
        members = venues.partition_kd(int(np.log2(len(venues)) / 2) + 1)
        center_km = venues.point_km[members].mean(axis=1)
        radius_km = np.linalg.norm(venues.point_km[members] - center_km[:, None], axis=-1).max(axis=1)
        member_indices = np.zeros((2, len(venues)), dtype=np.int64)
        member_indices[:, members] = np.indices(members.shape)
        self.distances = VenueDistances(torch.from_numpy(np.concatenate([venues.point_km, center_km])))
        self.member_venues = nn.Buffer(torch.from_numpy(members), persistent=False)
        self.sphere_index = nn.Buffer(torch.from_numpy(member_indices[0]), persistent=False)
        self.member_index = nn.Buffer(torch.from_numpy(member_indices[1]), persistent=False)
        self.radius_km = nn.Buffer(torch.from_numpy(radius_km + RADIUS_MARGIN_KM).float(), persistent=False)

    def forward(self, origins: Tensor, spheres: Tensor, radius_sign: Tensor | int) -> Tensor:
        """Compute distances from venues to spheres.

        Args:
            origins: Venue indices [..., N].
            spheres: Sphere indices [1, C].
            radius_sign: -1 for the nearest point of each sphere, 0 for its center, and 1 for its farthest point.

        Returns:
            The distances in km [..., N, C].
        """
        to_center_km = self.distances(origins, len(self.sphere_index) + spheres)
        return to_center_km.add_(radius_sign * self.radius_km[spheres]).clamp_(min=0)

    def compute_distance_bounds(self, origins: Tensor, spheres: Tensor) -> tuple[Tensor, Tensor]:
        """Return the minimum and maximum distances in km [..., N, C] from `origins` to any member of `spheres`."""
        return self(origins, spheres, -1), self(origins, spheres, 1)

    def compute_score_bounds(
        self,
        compute_sphere_bounds: Callable[[Tensor], Tensor],
        score_venues: Callable[[Tensor], Tensor],
        query_count: int,
        origin_count: int,
    ) -> Tensor:
        """Compute an upper bound on every venue's score.

        Args:
            compute_sphere_bounds: Maps spheres [1, C] to bounds [B, C] on their members' distance terms.
            score_venues: Maps venues [1, C] to the remaining part of their scores [B, C].
            query_count: B.
            origin_count: The number of distances that `compute_sphere_bounds` computes for one query and one sphere.

        Returns:
            The sum of the two parts [B, venues].
        """
        device = self.sphere_index.device
        sphere_bounds = compute_score_matrix(
            compute_sphere_bounds, query_count, len(self.radius_km), device, origin_count
        )
        return compute_score_matrix(
            lambda venues: sphere_bounds.index_select(1, self.sphere_index[venues[0]]).add_(score_venues(venues)),
            query_count,
            len(self.sphere_index),
            device,
        )
