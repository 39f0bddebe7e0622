"""Distances and time gaps, computed on demand so that no venues × venues matrix is stored."""

import torch
from recbole.data.interaction import Interaction
from torch import Tensor, nn

GAP_BUCKET_COUNT = 16
ROUNDING_ERROR_KM2 = 1e-7  # The float64 error of a squared distance at the Earth's radius: (0.3 m)².


class VenueDistances(nn.Module):
    """Chord distances between venues, which are within 0.1% of the great-circle distances up to 1,000 km.

    Args:
        point_km: Earth-centered Cartesian coordinates [venues, 3] in float64. In float32 the error would be kilometers.
    """

    def __init__(self, point_km: Tensor) -> None:
        super().__init__()
        # |a − b|² = (−2a, |a|², 1) · (b, 1, |b|²), so all distances come from one matrix product.
        squared_norm = point_km.square().sum(1, keepdim=True)
        ones = torch.ones_like(squared_norm)
        self.origin_factors = nn.Buffer(
            torch.cat([-2 * point_km, squared_norm - ROUNDING_ERROR_KM2, ones], 1), persistent=False
        )
        self.destination_factors = nn.Buffer(torch.cat([point_km, ones, squared_norm], 1), persistent=False)

    def forward(self, origins: Tensor, destinations: Tensor) -> Tensor:
        """Return the distances in km [..., N, C] from the venues `origins` [..., N] to `destinations` [..., C]."""
        if destinations.shape[:-1].numel() == 1:
            destinations = destinations.flatten()  # One large product is faster than a batch of small ones.
        destination_factors = torch.embedding(self.destination_factors, destinations).mT.contiguous()
        squared_km2 = torch.embedding(self.origin_factors, origins) @ destination_factors
        return squared_km2.to(torch.get_default_dtype()).clamp_(min=0).sqrt_()


def compute_time_gaps(later_s: Tensor, earlier_s: Tensor, unit_s: float) -> Tensor:
    """Compute pairwise time gaps.

    Args:
        later_s: Integer timestamps [B, Q].
        earlier_s: Integer timestamps [B, M].
        unit_s: The unit of the result, in seconds.

    Returns:
        `later_s - earlier_s` [B, Q, M], clamped to at least 0.
    """
    # Subtract before converting: a float32 timestamp has a resolution of two minutes.
    return (later_s[..., None] - earlier_s[..., None, :]).to(torch.get_default_dtype()).clamp_(min=0).div_(unit_s)


def bucketize_gaps(gap_s: Tensor) -> Tensor:
    """Return the bucket of each time gap. Bucket k starts at 2^k − 1 minutes, and the last one at 23 days."""
    return torch.bucketize(gap_s, 60 * (2 ** torch.arange(1, GAP_BUCKET_COUNT, device=gap_s.device) - 1), right=True)


def bucketize_query_gaps(batch: Interaction) -> Tensor:
    """Return the bucket [B, M] of the time gap between each step's visit and its query."""
    return bucketize_gaps(batch["query_s"] - batch["past_s"])
