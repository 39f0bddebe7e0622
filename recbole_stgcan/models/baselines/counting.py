"""Count-based baselines, which have no trainable parameters."""

import numpy as np
import torch
from recbole.data.interaction import Interaction
from torch import Tensor
from torch.nn.functional import pad

from recbole_stgcan.config.model_settings import HabitSettings
from recbole_stgcan.data.sequences import SequenceBatch
from recbole_stgcan.data.units import DAY_S, HOUR_S
from recbole_stgcan.layers.geometry import compute_time_gaps
from recbole_stgcan.models.base import NextPlaceModel


class Popular(NextPlaceModel):
    """Ranks venues by their visit count over all users. The encoded state is the score matrix itself."""

    trains_on_every_step = False
    popularity_weight = 1.0

    def extra_inputs(self, sequences: SequenceBatch) -> dict[str, np.ndarray]:
        """Return the time [B] up to which visits count towards popularity."""
        return {"popularity_as_of_s": sequences.catalog_as_of_s[:, 0]}

    def encode(self, batch: Interaction) -> Tensor:
        """Return the scores [B, venue_count]."""
        as_of_s = batch["popularity_as_of_s"].cpu().numpy()
        popularity = torch.from_numpy(self.scene.snapshot.compute_popularity(as_of_s)).to(self.device)
        return self.score_venues_in_chunks(
            batch, lambda venues: self.popularity_weight * popularity[:, venues[0, 0] : venues[0, -1] + 1]
        )

    def score(self, scores: Tensor, candidates: Tensor) -> Tensor:
        """Select the candidates' scores [B, 1, C]."""
        return scores.gather(1, candidates.expand(len(scores), -1))[:, None]

    def score_all_venues(self, scores: Tensor, batch: Interaction) -> Tensor:
        """Return the scores [B, venue_count] that `encode` computed."""
        return scores


class UserFrequency(Popular):
    """Ranks venues by the user's visit count. Popularity is below 1, so it only breaks ties."""

    def encode(self, batch: Interaction) -> Tensor:
        """Return the scores [B, venue_count]."""
        return super().encode(batch).scatter_add_(1, batch["item_id_list"], (batch["item_id_list"] > 0).float())


class Habit(Popular):
    """Ranks venues by the user's weighted visit count.

    A visit has more weight if it is recent, if its time of day is close to the query's, or if it followed a visit to
    the user's last venue.
    """

    uses_target_time = True
    popularity_weight = 1e-6
    settings: HabitSettings

    def encode(self, batch: Interaction) -> Tensor:
        """Return the scores [B, venue_count]."""
        history = batch["item_id_list"]
        age_days = compute_time_gaps(batch["query_s"].gather(1, batch["asked"]), batch["past_s"], DAY_S)[:, 0]
        follows_last_venue = pad(history[:, :-1], (1, 0)) == history.gather(1, batch["asked"])
        weights = (
            ((-age_days / 14).exp() + 0.05) * self._compute_time_of_day_weights(batch) * (1 + 3 * follows_last_venue)
        )
        return super().encode(batch).scatter_add_(1, history, weights * (history > 0))

    def _compute_time_of_day_weights(self, batch: Interaction) -> Tensor | float:
        """Return the time-of-day factor [B, M] of each visit, or 1.0 if the factor is disabled."""
        # With target_time=False the query has the time of the last visit, which is a poor predictor of the next one.
        if not (self.settings.target_time if self.settings.use_clock is None else self.settings.use_clock):
            return 1.0
        offset_hours = (batch["query_week_s"].gather(1, batch["asked"]) - batch["past_week_s"]) % DAY_S / HOUR_S
        return (-torch.minimum(offset_hours, 24 - offset_hours).square() / 4).exp() + 0.1
