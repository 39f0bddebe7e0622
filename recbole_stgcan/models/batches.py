"""Conversion of history sequences to the tensors that a model receives.

A batch has B sequences of M steps, padded on the right, of which Q are queries. Every batch has these entries:

    user_id        [B]     The user.
    item_id_list   [B, M]  The venue of each step, with 0 for padding.
    item_length    [B]     The number of steps without padding.
    past_s         [B, M]  The Unix timestamp of each step.
    past_week_s    [B, M]  The same time in seconds since Monday 00:00, local time.
    query_s        [B, M]  The Unix timestamp of the query that follows each step.
    query_week_s   [B, M]  The same time in seconds since Monday 00:00, local time.
    asked          [B, Q]  The query steps: all steps in training, and the last one otherwise.

A training batch also has these:

    target_venue   [B, Q]  The target of each query step, with 0 where there is none.
    target_week_s  [B, Q]  The time of the target in seconds since Monday 00:00, local time.
    window_venues  [B, D]  The distinct venues among each sequence's steps and targets, padded with 0.
    target_slot    [B, Q]  The index of each target in `window_venues`.
"""

import numpy as np
import torch
from recbole.data.interaction import Interaction

from recbole_stgcan.data.sequences import SequenceBatch, find_unique_per_row


def build_common_inputs(sequences: SequenceBatch) -> dict[str, np.ndarray]:
    """Return the entries that every batch has."""
    return {
        "user_id": sequences.user,
        "item_id_list": sequences.past_venue,
        "item_length": sequences.ranges.length,
        "past_s": sequences.checkins.time_s[sequences.rows],
        "past_week_s": sequences.checkins.week_s[sequences.rows],
        "query_s": sequences.query_s,
        "query_week_s": sequences.query_week_s,
        "asked": sequences.query_steps,
    }


def build_target_inputs(sequences: SequenceBatch) -> dict[str, np.ndarray]:
    """Return the entries that only a training batch has."""
    venues, venue_index = find_unique_per_row(np.concatenate([sequences.past_venue, sequences.target_venue], axis=1))
    return {
        "target_venue": sequences.target_venue,
        "target_week_s": sequences.checkins.week_s[sequences.query_rows + 1],
        "target_slot": venue_index[:, sequences.rows.shape[1] :],
        "window_venues": venues,
    }


def convert_to_batch(arrays: dict[str, np.ndarray]) -> Interaction:
    """Return `arrays` as tensors: floating-point arrays in torch's default dtype, and all others as int64."""
    return Interaction(
        {
            key: (
                torch.from_numpy(array).to(torch.get_default_dtype())
                if array.dtype.kind == "f"
                else torch.from_numpy(array.astype(np.int64, copy=False))
            )
            for key, array in arrays.items()
        }
    )
