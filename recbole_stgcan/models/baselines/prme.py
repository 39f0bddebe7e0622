"""PRME and its geographic variant PRME-G (Feng et al., IJCAI 2015)."""

import torch
from recbole.data.interaction import Interaction
from torch import Tensor, nn

from recbole_stgcan.config.model_settings import PRMESettings
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.data.units import HOUR_S
from recbole_stgcan.layers.basics import Table, at_steps, compute_inner_products
from recbole_stgcan.layers.losses import compute_single_target_loss, sample_negatives
from recbole_stgcan.models.sampled import SampledModel


class PRME(SampledModel):
    """Metric embedding that ranks venues by their distances from the user and from the last venue.

    The last venue is ignored if its visit is older than `threshold_hours`.
    """

    # A target depends on one visit only, so a shuffled batch costs no more than a batch of sequences.
    trains_on_every_step = False
    uses_target_time = True
    requires_user_embedding = True
    settings: PRMESettings

    def __init__(self, settings: PRMESettings, training_data: Dataset) -> None:
        super().__init__(settings, training_data)
        self.users = Table(self.scene.users, settings.embedding_size, std=0.01)
        self.preference_space = Table(self.scene.venues, settings.embedding_size, std=0.01)
        self.transition_space = Table(self.scene.venues, settings.embedding_size, std=0.01)

    def encode(self, batch: Interaction) -> tuple[Tensor, Tensor, Tensor]:
        """Return the user, the last venue, and whether the last visit is recent, each [B, 1]."""
        # With target_time=False the gap is zero, so the mixed distance always applies.
        gap_s = at_steps(batch["query_s"] - batch["past_s"], batch["asked"])
        return (
            self.user_dropout(batch["user_id"])[:, None],
            at_steps(batch["item_id_list"], batch["asked"]),
            gap_s <= self.settings.threshold_hours * HOUR_S,
        )

    def score(self, state: tuple[Tensor, Tensor, Tensor], candidates: Tensor) -> Tensor:
        """Return the negated squared distances [B, 1, C]."""
        user, last_venue, is_recent = state
        preference = _compute_squared_distances(self.users(user), self.preference_space(candidates))
        transition = _compute_squared_distances(self.transition_space(last_venue), self.transition_space(candidates))
        mixed = self.compute_geographic_weight(last_venue, candidates) * (
            self.settings.alpha * preference + (1 - self.settings.alpha) * transition
        )
        return -preference.lerp(mixed, is_recent[..., None].to(mixed.dtype))

    def compute_geographic_weight(self, last_venue: Tensor, candidates: Tensor) -> Tensor | float:
        """Return the factor of the mixed distance from `last_venue` [B, 1] to `candidates` [B, C]: 1 for PRME."""
        return 1.0

    def calculate_loss(self, batch: Interaction) -> Tensor:
        """Return the sampled softmax loss, or with `loss_type=BPR` the paper's pairwise loss."""
        state = self.encode(batch)
        target = batch["target_venue"]
        if self.settings.loss_type == "CE":
            return compute_single_target_loss(
                self.score(state, target)[:, 0, 0],
                lambda negatives: self.score(state, negatives[None])[:, 0],
                target[:, 0],
                self.n_items,
                self.settings.softmax_draws,
            )
        negatives = sample_negatives(target[:, 0], self.n_items, self.settings.negatives)
        scores = self.score(state, torch.cat([target, negatives], 1))
        return nn.functional.softplus(scores[..., 1:] - scores[..., :1]).mean()


class PRMEG(PRME):
    """PRME whose mixed distance grows with the geographic distance from the last venue."""

    def compute_geographic_weight(self, last_venue: Tensor, candidates: Tensor) -> Tensor:
        """Return (1 + distance in km) ** 0.25, with shape [B, 1, C]."""
        return self.scene.distances(last_venue, candidates).add_(1).sqrt_().sqrt_()


def _compute_squared_distances(origins: Tensor, points: Tensor) -> Tensor:
    """Return the squared Euclidean distances [B, Q, C] from `origins` [B, Q, E] to `points` [B, C, E]."""
    return (
        compute_inner_products(-2 * origins, points)
        .add_(origins.square().sum(-1, keepdim=True))
        .add_(points.square().sum(-1)[:, None])
    )
