"""Base classes of models that train by contrasting each target with sampled negative venues."""

from typing import Any, ClassVar

import torch
from recbole.data.interaction import Interaction
from torch import Tensor

from recbole_stgcan.config.model_settings import ConfigurableLossSettings, EmbeddingSettings
from recbole_stgcan.layers.basics import mask_logits
from recbole_stgcan.layers.losses import compute_binary_loss, compute_cross_entropy, sample_uniform_negatives
from recbole_stgcan.models.base import NextPlaceModel


class SampledModel(NextPlaceModel):
    """A model that trains with a sampled softmax. A subclass implements `encode` and `score`."""

    defaults: ClassVar[dict[str, Any]] = {"embedding_size": 32, "negatives": 128}
    settings: EmbeddingSettings

    @property
    def softmax_negative_count(self) -> int:
        """The number of uniform negatives in the sampled softmax."""
        return self.settings.negatives

    def calculate_loss(self, batch: Interaction) -> Tensor:
        """Encode `batch` and return its next-venue loss."""
        return self.compute_venue_loss(self.encode(batch), batch)

    def compute_venue_loss(self, state: Any, batch: Interaction) -> Tensor:
        """Return the mean sampled softmax loss, where `state` is `encode(batch)`."""
        candidates, corrections = self.sample_candidates(batch)
        return compute_cross_entropy(
            self.score(state, candidates) + corrections, batch["target_slot"], batch["target_venue"]
        )

    def sample_candidates(self, batch: Interaction) -> tuple[Tensor, Tensor]:
        """Select the candidates of the sampled softmax: each sequence's own venues, and then uniform negatives.

        With uniform negatives alone, a model would not learn to rank the venues that a user has visited.

        Returns:
            The candidates [B, C], and the corrections [B, 1, C] to add to their logits.
        """
        visited = batch["window_venues"]
        negatives, corrections = sample_uniform_negatives(visited, self.n_items, self.softmax_negative_count)
        return (
            torch.cat([visited, negatives.expand(len(visited), -1)], 1),
            torch.cat([mask_logits(visited > 0), corrections], 1)[:, None],
        )


class ConfigurableLossModel(SampledModel):
    """A model whose `loss_type` setting selects the sampled softmax ("CE") or the sigmoid loss ("BCE")."""

    settings: ConfigurableLossSettings

    def compute_venue_loss(self, state: Any, batch: Interaction) -> Tensor:
        """Return the loss that `loss_type` selects."""
        return (
            super().compute_venue_loss(state, batch)
            if self.settings.loss_type == "CE"
            else self.compute_sigmoid_loss(state, batch)
        )

    def compute_sigmoid_loss(self, state: Any, batch: Interaction, negative_weight: float = 1.0) -> Tensor:
        """Compute the binary cross-entropy against uniform negatives.

        The steps of a sequence share their negatives, and a step ignores a negative that equals its target.

        Args:
            state: The result of `encode(batch)`.
            batch: A training batch.
            negative_weight: The weight of each negative, relative to the target.

        Returns:
            The mean loss.
        """
        visited = batch["window_venues"]
        negatives = torch.randint(1, self.n_items, (len(visited), self.settings.negatives), device=visited.device)
        scores = self.score(state, torch.cat([visited, negatives], 1))
        return compute_binary_loss(
            scores.gather(2, batch["target_slot"][..., None])[..., 0],
            scores[..., visited.shape[1] :],
            (negatives[:, None] != batch["target_venue"][..., None]) * negative_weight,
            batch["target_venue"],
        )
