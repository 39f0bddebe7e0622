"""DeepMove (Feng et al., WWW 2018), in its variant with a recurrent history encoder."""

import numpy as np
import torch
from recbole.data.interaction import Interaction
from torch import Tensor, nn

from recbole_stgcan.config.model_settings import DeepMoveSettings
from recbole_stgcan.data.arrays import compute_run_positions
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.data.sequences import SequenceBatch
from recbole_stgcan.data.units import HOUR_S, WEEK_SLOTS, compute_week_slots
from recbole_stgcan.layers.basics import Dropout, Table, VenueHead, at_steps, build_causal_mask
from recbole_stgcan.models.sampled import ConfigurableLossModel

SESSION_GAP_S = 72 * HOUR_S
MAX_SESSION_LENGTH = 10


class DeepMove(ConfigurableLossModel):
    """One LSTM encodes the current session, and attends over a second LSTM's encoding of the earlier sessions.

    Attributes:
        slots: Embedding of the time slot, which is the hour of the day on a weekday or on a weekend.
    """

    settings: DeepMoveSettings

    def __init__(self, settings: DeepMoveSettings, training_data: Dataset) -> None:
        super().__init__(settings, training_data)
        self.venues = Table(self.scene.venues, settings.embedding_size, std=0.1)
        self.slots = Table(WEEK_SLOTS, settings.slot_size, std=0.1)
        self.history_rnn = _build_lstm(settings)
        self.session_rnn = _build_lstm(settings)
        self.dropout = Dropout(settings.dropout_prob)
        self.head = VenueHead(2 * settings.hidden_size, self.scene.venues)

    def extra_inputs(self, sequences: SequenceBatch) -> dict[str, np.ndarray]:
        """Return the flat step indices of all sessions, and each step's session and position in it [B, M]."""
        time_s = sequences.checkins.time_s[sequences.rows]
        follows_gap = np.diff(time_s, axis=1, prepend=time_s[:, :1] - 2 * SESSION_GAP_S) > SESSION_GAP_S
        position = compute_run_positions(np.cumsum(follows_gap)) % MAX_SESSION_LENGTH
        session_steps = np.flatnonzero(position == 0)[:, None] + np.arange(MAX_SESSION_LENGTH)
        return {
            "session_steps": np.minimum(session_steps, time_s.size - 1).reshape(1, -1),
            "session_index": (np.cumsum(position == 0) - 1).reshape(time_s.shape),
            "session_position": position.reshape(time_s.shape),
        }

    def encode(self, batch: Interaction) -> Tensor:
        """Return the session state concatenated with its attention over the history [B, Q, 2H]."""
        inputs = self.dropout(
            torch.cat([self.venues(batch["item_id_list"]), self.slots(compute_week_slots(batch["past_week_s"]))], -1)
        )
        history_states, _ = self.history_rnn(inputs)
        session_states, _ = self.session_rnn(inputs.flatten(0, 1)[batch["session_steps"].view(-1, MAX_SESSION_LENGTH)])
        position = at_steps(batch["session_position"], batch["asked"])
        query = session_states[at_steps(batch["session_index"], batch["asked"]), position]
        last_history_step = batch["asked"] - position - 1
        weights = (query @ history_states.mT + build_causal_mask(last_history_step, inputs.shape[1])).softmax(-1)
        return self.dropout(torch.cat([query, weights @ history_states * (last_history_step >= 0)[..., None]], -1))

    def score(self, hidden: Tensor, candidates: Tensor) -> Tensor:
        """Return the output layer's logits [B, Q, C]."""
        return self.head(hidden, candidates)


def _build_lstm(settings: DeepMoveSettings) -> nn.LSTM:
    """Build an LSTM with Xavier input weights, orthogonal recurrent weights and zero biases."""
    lstm = nn.LSTM(settings.embedding_size + settings.slot_size, settings.hidden_size, batch_first=True)
    initializers = {"weight_ih_l0": nn.init.xavier_uniform_, "weight_hh_l0": nn.init.orthogonal_}
    for name, parameter in lstm.named_parameters():
        initializers.get(name, nn.init.zeros_)(parameter)
    return lstm
