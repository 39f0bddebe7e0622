"""LSTPM (Sun et al., AAAI 2020), in a causal form that reads no step after the query step."""

from itertools import count, takewhile

import numpy as np
import torch
from recbole.data.interaction import Interaction
from scipy.sparse import csr_array
from torch import Tensor, nn
from torch.nn.functional import selu

from recbole_stgcan.config.model_settings import RecurrentSettings
from recbole_stgcan.data.arrays import compute_run_positions
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.data.sequences import SequenceBatch
from recbole_stgcan.data.units import DAY_S, WEEK_SLOTS, compute_week_slots
from recbole_stgcan.layers.basics import Dropout, Table, VenueHead, at_steps, build_causal_mask, mask_logits
from recbole_stgcan.models.sampled import ConfigurableLossModel


class LSTPM(ConfigurableLossModel):
    """Two LSTMs encode the current day (short-term preference), and attention pools the earlier days (long-term).

    Attributes:
        likeness: Jaccard similarity [48, 48] of the time slots.
        in_order: LSTM cell over the current day in time order.
        by_nearness: Geo-dilated LSTM cell, in which a step continues from the nearest earlier visit of its day.
        over_days: LSTM over the whole sequence, whose states represent the earlier days.
        summary: Projection of the first attention pass over the earlier days.
    """

    likeness: Tensor
    settings: RecurrentSettings

    def __init__(self, settings: RecurrentSettings, training_data: Dataset) -> None:
        super().__init__(settings, training_data)
        self.register_buffer("likeness", compute_slot_similarity(training_data))
        self.venues = Table(self.scene.venues, settings.embedding_size, std=0.1)
        self.in_order = nn.LSTMCell(settings.embedding_size, settings.hidden_size)
        self.by_nearness = nn.LSTMCell(settings.embedding_size, settings.hidden_size)
        self.over_days = nn.LSTM(settings.embedding_size, settings.hidden_size, batch_first=True)
        self.summary = nn.Linear(settings.hidden_size, settings.hidden_size)
        self.dropout = Dropout(settings.dropout_prob)
        self.head = VenueHead(2 * settings.hidden_size, self.scene.venues)

    def extra_inputs(self, sequences: SequenceBatch) -> dict[str, np.ndarray]:
        """Group the steps by local day, and by level for batched LSTM evaluation.

        `level_k` holds the flat indices of the steps at position k of their day. `level_order_index` [B, M] is the
        index of each step in the concatenation of all levels.
        """
        offset_s = 60 * sequences.checkins.offset_min[sequences.rows].astype(np.int64)
        date = (sequences.checkins.time_s[sequences.rows] + offset_s) // DAY_S
        is_day_start = (np.diff(date, axis=1, prepend=date[:, :1] - 1) != 0) | ~sequences.is_valid_step
        position_in_day = compute_run_positions(np.cumsum(is_day_start))
        order = np.argsort(position_in_day, kind="stable")
        levels = np.split(order, np.cumsum(np.bincount(position_in_day))[:-1])
        return {
            "day_index": np.cumsum(is_day_start, axis=1),
            "is_day_start": is_day_start,
            "level_order_index": np.argsort(order).reshape(date.shape),
            **{f"level_{index}": level[None] for index, level in enumerate(levels)},
        }

    def encode(self, batch: Interaction) -> Tensor:
        """Return the long-term and the short-term preference, concatenated [B, Q, 2H]."""
        history = batch["item_id_list"]
        day = batch["day_index"]
        query_steps = batch["asked"]
        inputs = self.dropout(self.venues(history))
        step = torch.arange(history.shape[1], device=history.device)
        distance_km = self.scene.distances(history, history).clamp_(min=1)
        is_same_day = day[..., None] == day[:, None]
        distance_m = (1000 * distance_km).round().masked_fill(~is_same_day | (step[:, None] <= step), torch.inf)
        nearest_step = len(step) - 1 - distance_m.flip(-1).argmin(-1)  # The flip selects the latest step on ties.
        day_states = _run_lstm_by_level(self.in_order, inputs, (step - 1).clamp(min=0).expand_as(history), batch)
        dilated_state = at_steps(_run_lstm_by_level(self.by_nearness, inputs, nearest_step, batch), query_steps)

        same_day_mask = is_same_day.to(inputs.dtype)
        query_state = at_steps(day_states, query_steps)
        current_day_mask = at_steps(same_day_mask, query_steps) * (build_causal_mask(query_steps, len(step)) == 0)
        slot = compute_week_slots(batch["past_week_s"])
        history_states, _ = self.over_days(inputs)
        step_weights = self.likeness[at_steps(slot, query_steps)[..., None], slot[:, None]].exp()
        step_weights = step_weights / (step_weights @ same_day_mask)
        is_earlier_day = (day[:, None] < at_steps(day, query_steps)[..., None]) & (batch["is_day_start"] > 0)[:, None]

        def attend_to_earlier_days(query: Tensor, scale: Tensor | float) -> Tensor:
            # A day's vector is a weighted sum of its steps, so it is never materialised. Its first step indexes it.
            logits = (step_weights * (query @ history_states.mT)) @ same_day_mask * scale + mask_logits(is_earlier_day)
            return ((logits.softmax(-1) * is_earlier_day) @ same_day_mask * step_weights) @ history_states

        day_mean = current_day_mask @ day_states / current_day_mask.sum(-1, keepdim=True).clamp(min=1)
        summary = selu(self.summary(attend_to_earlier_days(day_mean, 1.0)))
        mean_distance_km = at_steps(distance_km, query_steps) @ same_day_mask / same_day_mask.sum(1, keepdim=True)
        long_term = attend_to_earlier_days(summary + query_state, 1 / (2 * mean_distance_km))
        return self.dropout(torch.cat([selu(long_term), (selu(query_state) + selu(dilated_state)) / 2], -1))

    def score(self, hidden: Tensor, candidates: Tensor) -> Tensor:
        """Return the output layer's logits [B, Q, C]."""
        return self.head(hidden, candidates)


def _run_lstm_by_level(cell: nn.LSTMCell, inputs: Tensor, parent_step: Tensor, batch: Interaction) -> Tensor:
    """Return states [B, M, H]. A day's first step starts from zero, any other from the state of its `parent_step`."""
    inputs = inputs.flatten(0, 1)
    parent_index = batch["level_order_index"].gather(1, parent_step).flatten()
    states = torch.cat(cell(inputs[batch["level_0"][0]]), 1)
    for key in takewhile(lambda key: key in batch, (f"level_{index}" for index in count(1))):
        level = batch[key][0]
        parent_states = states.index_select(0, parent_index[level]).chunk(2, 1)
        states = torch.cat([states, torch.cat(cell(inputs.index_select(0, level), parent_states), 1)])
    return nn.functional.embedding(batch["level_order_index"], states[:, : cell.hidden_size])


def compute_slot_similarity(training_data: Dataset) -> Tensor:
    """Compute the similarity of each pair of time slots.

    Args:
        training_data: The training rows.

    Returns:
        The Jaccard similarity [48, 48] of the sets of venues that were visited in two slots.
    """
    interactions = training_data.checkins
    slot_venues = csr_array(
        (np.ones(len(interactions)), (compute_week_slots(interactions.week_s), interactions.venue)),
        shape=(WEEK_SLOTS, len(training_data.venue_table)),
    ).sign()
    intersection = (slot_venues @ slot_venues.T).toarray()
    union = intersection.diagonal() + intersection.diagonal()[:, None] - intersection
    return torch.tensor(intersection / np.maximum(union, 1), dtype=torch.get_default_dtype())
