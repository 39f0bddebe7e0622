"""The features of each pair of a query and an earlier step: intervals, and those of the optional terms."""

import numpy as np

from recbole_stgcan.data.units import DAY_S, HOUR_S
from recbole_stgcan.index.jit import inline_jit
from recbole_stgcan.layers.kernels.arguments import EncoderBatch
from recbole_stgcan.layers.kernels.elementary import ONE, ZERO, compute_log1p, write_distances
from recbole_stgcan.layers.kernels.workspaces import STEP_ALIGNMENT, EncoderWorkspace

HALF_DAY_H = np.float32(12)
PREDECESSOR_SCALE_KM = 0.05
MAX_PREDECESSOR_FEATURE = 4.0
WEEKEND_START_S = 5 * DAY_S


@inline_jit
def compute_log_hours(gap_s: float) -> np.float32:
    """Return log(1 + the gap in hours), or 0 for a negative gap."""
    return compute_log1p(max(np.float32(gap_s), ZERO) / np.float32(HOUR_S))


@inline_jit
def write_pair_features(batch: EncoderBatch, workspace: EncoderWorkspace, sequence: int, first_query: int) -> None:
    """Write `features` and `head_inputs` for the queries of one sequence, which start at the step `first_query`."""
    length = batch.length[sequence]
    past_s = workspace.past_s
    predecessor_km = workspace.columns[0]  # Index j has the distance to step j − 1.
    predecessor_km[0] = 1000  # The first step has no predecessor, which counts as a distant one.
    distance_km = predecessor_km[1:]
    hour = workspace.columns[1]
    is_weekend = workspace.columns[2]
    log_gap = workspace.columns[3]
    visited_index = workspace.columns[4]
    for step in range(length):
        past_s[step] = batch.past_s[sequence, step]
        log_gap[step] = compute_log_hours(past_s[step] - past_s[max(step - 1, 0)])
        visited_index[step] = batch.visited_index[sequence, step]
        for axis in range(3):
            workspace.point_km[axis, step] = batch.point_km[batch.venue[sequence, step], axis]
    # A visit has the time of the query that predicted it. Without the target time, that is the previous visit's time.
    for step in range(length + 1):
        week_s = batch.query_week_s[sequence, step - 1] if step else batch.past_week_s[sequence, 0]
        hour[step] = week_s % DAY_S / HOUR_S
        is_weekend[step] = week_s >= WEEKEND_START_S

    for current in range(first_query, length):
        count = (current // STEP_ALIGNMENT + 1) * STEP_ALIGNMENT
        features = workspace.features[current - first_query]
        current_s = past_s[current]
        query_s = np.float64(batch.query_s[sequence, current])
        query_hour = hour[current + 1]
        is_query_weekend = is_weekend[current + 1]
        current_index = visited_index[current]
        log_query_gap = compute_log_hours(query_s - current_s)
        workspace.head_inputs[current - first_query, 0] = log_query_gap
        write_distances(batch.point_km[batch.venue[sequence, current]], workspace.point_km, count, distance_km)
        # Each loop writes few rows, since LLVM tests every pair of rows for an overlap before it vectorizes a loop.
        for step in range(count):
            features[0, step] = compute_log1p(distance_km[step])
        for step in range(count):
            features[1, step] = compute_log_hours(current_s - past_s[step])
            features[2, step] = compute_log_hours(query_s - past_s[step])
        for step in range(count):
            features[3, step] = compute_log1p(HALF_DAY_H - abs(abs(query_hour - hour[step]) - HALF_DAY_H))
            features[4, step] = abs(is_query_weekend - is_weekend[step])
        for step in range(count):
            log_distance = compute_log1p(predecessor_km[step] / np.float32(PREDECESSOR_SCALE_KM))
            features[5, step] = min(log_distance, np.float32(MAX_PREDECESSOR_FEATURE))
        for step in range(count):
            features[6, step] = ONE if visited_index[step] == current_index else ZERO
            features[7, step] = abs(log_query_gap - log_gap[step])
