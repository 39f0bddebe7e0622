"""Flashback (Yang et al., IJCAI 2020)."""

import torch
from recbole.data.interaction import Interaction
from torch import Tensor, nn

from recbole_stgcan.config.model_settings import FlashbackSettings
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.data.units import DAY_S
from recbole_stgcan.layers.basics import Table, VenueHead, at_steps, build_causal_mask
from recbole_stgcan.layers.geometry import compute_time_gaps
from recbole_stgcan.models.sampled import ConfigurableLossModel


class Flashback(ConfigurableLossModel):
    """RNN whose past states are averaged, weighted by their proximity to the last visit in time of day and in space."""

    requires_user_embedding = True
    settings: FlashbackSettings

    def __init__(self, settings: FlashbackSettings, training_data: Dataset) -> None:
        super().__init__(settings, training_data)
        self.users = Table(self.scene.users, settings.embedding_size, std=0.1)
        self.venues = Table(self.scene.venues, settings.embedding_size, std=0.1)
        self.rnn = nn.RNN(settings.embedding_size, settings.embedding_size, batch_first=True)
        self.head = VenueHead(2 * settings.embedding_size, self.scene.venues)

    def encode(self, batch: Interaction) -> Tensor:
        """Return the weighted mean of the RNN states concatenated with the user embedding [B, Q, 2E]."""
        history = batch["item_id_list"]
        states, _ = self.rnn(self.venues(history))
        age_days = compute_time_gaps(at_steps(batch["past_s"], batch["asked"]), batch["past_s"], DAY_S)
        distance_km = self.scene.distances(at_steps(history, batch["asked"]), history)
        decay = self.settings.decay_per_day * age_days + self.settings.decay_per_km * distance_km
        weights = (0.5 + 0.5 * (2 * torch.pi * age_days).cos()) * (-decay.clamp(max=50)).exp() + 1e-10
        weights = weights * (build_causal_mask(batch["asked"], history.shape[1]) == 0)
        pooled = weights @ states / weights.sum(-1, keepdim=True)
        return torch.cat([pooled, self.users(self.user_dropout(batch["user_id"]))[:, None].expand_as(pooled)], -1)

    def score(self, hidden: Tensor, candidates: Tensor) -> Tensor:
        """Return the output layer's logits [B, Q, C]."""
        return self.head(hidden, candidates)
