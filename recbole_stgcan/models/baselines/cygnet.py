"""CyGNet (Zhu et al., AAAI 2021), with the user as subject, one relation, and the venue as object."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from recbole.data.interaction import Interaction
from torch import Tensor, nn

from recbole_stgcan.config.model_settings import CyGNetSettings
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.data.sequences import SequenceBatch
from recbole_stgcan.data.units import DAY_S
from recbole_stgcan.layers.basics import MASKED_LOGIT, Table, VenueHead, at_steps, mask_logits
from recbole_stgcan.layers.chunks import compute_score_matrix
from recbole_stgcan.layers.losses import average_over_targets, compute_candidate_loss
from recbole_stgcan.models.sampled import ConfigurableLossModel


@dataclass
class EncodedSubject:
    """The input of both CyGNet branches, and the output of the copy branch."""

    vector: Tensor  # [B, Q, 2E]: the user embedding and the time embedding
    visited_venues: Tensor  # [B, D]: the distinct venues of the user's whole history
    copy_probability: Tensor  # [B, Q, D]: 0 for a venue whose first visit follows the query step


class CyGNet(ConfigurableLossModel):
    """Mixture of a copy distribution over the user's visited venues and a generation distribution over all venues.

    Attributes:
        time_unit: Time embedding at the last training day. The embedding of other days is proportional to it.
    """

    uses_target_time = True
    requires_user_embedding = True
    settings: CyGNetSettings

    def __init__(self, settings: CyGNetSettings, training_data: Dataset) -> None:
        super().__init__(settings, training_data)
        self.first_day = training_data.statistics.first_s // DAY_S
        self.day_count = training_data.statistics.last_s // DAY_S - self.first_day + 1
        self.users = Table(self.scene.users, settings.embedding_size, std=0.1)
        self.time_unit = nn.Parameter(0.1 * torch.randn(settings.embedding_size))
        # With a single relation, the relation's part of each linear map reduces to the bias of that map.
        self.copy_head = VenueHead(2 * settings.embedding_size, self.scene.venues)
        self.generate_head = VenueHead(2 * settings.embedding_size, self.scene.venues)

    def extra_inputs(self, sequences: SequenceBatch) -> dict[str, np.ndarray]:
        """Return the user's distinct venues [B, D], and the step of each first visit (negative before the sequence)."""
        interactions = sequences.checkins
        first_row = sequences.ranges.start_row
        start, end = np.searchsorted(
            interactions.first_visit_rows,
            [first_row - interactions.position[first_row], first_row + sequences.ranges.length],
        )
        entries = start[:, None] + np.arange((end - start).max())
        is_valid = entries < end[:, None]
        rows = interactions.first_visit_rows[entries * is_valid]
        return {"visited_venues": interactions.venue[rows] * is_valid, "first_visit_step": rows - first_row[:, None]}

    def encode(self, batch: Interaction) -> Tensor:
        """Return the log-probabilities [B, Q, venue_count] of all venues.

        The generation softmax is normalized over the venues that have their own embedding row, so that a venue which
        is added after training does not change the score of any other venue.
        """
        subject = self._encode_subject(batch)
        vectors = subject.vector.flatten(0, 1)[None]
        row_logits = compute_score_matrix(
            lambda rows: self.generate_head.score_rows(vectors, rows)[0],
            vectors.shape[1],
            len(self.scene.venues),
            self.device,
        )
        row_logits -= torch.cat([chunk.logsumexp(1, keepdim=True) for chunk in row_logits[:, 1:].split(4)])
        scores = row_logits.index_select(1, self.scene.venues.row_by_index).unflatten(0, subject.vector.shape[:2])
        visited_venues = subject.visited_venues[:, None].expand_as(subject.copy_probability)
        visited_scores = self._mix_branches(subject.copy_probability, scores.gather(2, visited_venues))
        return scores.add_(math.log(1 - self.settings.alpha)).scatter_(2, visited_venues, visited_scores)

    def score(self, scores: Tensor, candidates: Tensor) -> Tensor:
        """Select the candidates' scores [B, Q, C]."""
        return scores.gather(2, candidates[:, None].expand(*scores.shape[:2], -1))

    def score_all_venues(self, scores: Tensor, batch: Interaction) -> Tensor:
        """Return the scores [B, venue_count] that `encode` computed."""
        return scores[:, 0]

    def calculate_loss(self, batch: Interaction) -> Tensor:
        """Return the loss of the mixture, with a sampled softmax in the generation branch."""
        subject = self._encode_subject(batch)
        target = batch["target_venue"]
        candidates, corrections = self.sample_candidates(batch)
        log_generation = (self.generate_head(subject.vector, candidates) + corrections).log_softmax(-1)
        if self.settings.loss_type == "BCE":
            # Masked candidates are padding or duplicates, so each visited venue is copied at most once.
            is_copied = (subject.visited_venues[..., None] == candidates[:, None]) & (corrections > MASKED_LOGIT / 2)
            scores = self._mix_branches(subject.copy_probability @ is_copied.to(log_generation.dtype), log_generation)
            return compute_candidate_loss("BCE", scores.exp().logit(eps=1e-7), batch["target_slot"], target)
        target_scores = self._mix_branches(
            (subject.copy_probability * (subject.visited_venues[:, None] == target[..., None])).sum(-1),
            log_generation.gather(2, batch["target_slot"][..., None])[..., 0],
        )
        return average_over_targets(-target_scores, target)

    def _encode_subject(self, batch: Interaction) -> EncodedSubject:
        """Embed the user and the day of each query, and evaluate the copy branch."""
        visited_venues = batch["visited_venues"]
        day_index = at_steps(batch["query_s"], batch["asked"]) // DAY_S - self.first_day
        time_vector = ((day_index + 1) / self.day_count)[..., None] * self.time_unit
        user_vector = self.users(self.user_dropout(batch["user_id"]))[:, None].expand_as(time_vector)
        vector = torch.cat([user_vector, time_vector], -1)
        is_visited = (visited_venues > 0)[:, None] & (batch["first_visit_step"][:, None] <= batch["asked"][..., None])
        copy_logits = self.copy_head(vector, visited_venues).tanh() + mask_logits(is_visited)
        return EncodedSubject(vector, visited_venues, copy_logits.log_softmax(-1).exp())

    def _mix_branches(self, copy_probability: Tensor, log_generation: Tensor) -> Tensor:
        """Return log(alpha * copy_probability + (1 - alpha) * exp(log_generation))."""
        return torch.logaddexp(
            (self.settings.alpha * copy_probability).clamp(min=1e-30).log(),
            log_generation + math.log(1 - self.settings.alpha),
        )
