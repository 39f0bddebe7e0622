"""The proximity of a position to the anchors: the current venue and the user's top venues."""

import numpy as np

from recbole_stgcan.data.units import HOUR_S
from recbole_stgcan.features.buffers import ANCHOR_COUNT, CandidateWorkspace, FeatureAccumulator
from recbole_stgcan.features.history_features import RECENCY
from recbole_stgcan.features.query import QueryContext
from recbole_stgcan.features.weighting import compute_decay
from recbole_stgcan.index.jit import inline_jit
from recbole_stgcan.index.spatial_index import compute_squared_distance

# These scales and the weights below are rounded from a fit to the first visits in five of the pretraining logs.
STREET_KM = 0.06
DISTRICT_KM = 2.5
REGION_KM = 50.0


@inline_jit
def set_anchors(
    point_km: np.ndarray,
    query: QueryContext,
    accumulator: FeatureAccumulator,
    workspace: CandidateWorkspace,
    top_count: int,
) -> None:
    """Fill `workspace.anchors`, given `top_count` top venues. The shorter the gap, the more the last visit counts."""
    imminence = compute_decay(query.gap_s, 8.0 * HOUR_S) if query.has_time else 0.25
    total = 0.0
    for rank in range(min(top_count, ANCHOR_COUNT)):
        total += np.sqrt(accumulator.sums[workspace.top_slots[rank], RECENCY.visits])
    for index in range(1 + ANCHOR_COUNT):
        anchor = workspace.anchors[index]
        slot = workspace.top_slots[max(min(index, top_count) - 1, 0)]
        for axis in range(3):
            anchor[axis] = point_km[accumulator.venue[slot] if index else query.venue, axis]
        share = (index <= top_count) * (1.05 - imminence) * np.sqrt(accumulator.sums[slot, RECENCY.visits]) / total
        anchor[3] = 1.5 * share if index else 0.7 + 400 * imminence
        anchor[4] = 5 * share if index else 3 * (1.02 - imminence)
        anchor[5] = 0.0 if index else 0.6 * (1.02 - imminence)


@inline_jit
def compute_proximity(anchors: np.ndarray, point_km: np.ndarray) -> float:
    """Return the sum of the anchors' distance decays at the position `point_km` [3]."""
    proximity = 0.0
    for index in range(1 + ANCHOR_COUNT):
        proximity += compute_distance_decay(anchors[index], compute_squared_distance(anchors[index], point_km))
    return proximity


@inline_jit
def compute_distance_decay(anchor: np.ndarray, squared_distance: float) -> float:
    """Return the weight of one anchor at a squared distance in km²."""
    distance_km = np.sqrt(squared_distance)
    return (
        anchor[3] * compute_decay(distance_km, STREET_KM)
        + anchor[4] * compute_decay(distance_km, DISTRICT_KM)
        + anchor[5] * compute_decay(distance_km, REGION_KM)
    )
