"""The base class of all models, which implements RecBole's interface in terms of `encode` and `score`."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
import torch
from recbole.data.interaction import Interaction
from recbole.model.abstract_recommender import AbstractRecommender, SequentialRecommender
from recbole.utils import InputType
from torch import Tensor, nn

from recbole_stgcan.cached_properties import invalidate_caches
from recbole_stgcan.config.settings import Settings
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.data.sequences import SequenceBatch
from recbole_stgcan.data.snapshot import Snapshot
from recbole_stgcan.errors import UserError
from recbole_stgcan.layers.basics import UserDropout
from recbole_stgcan.layers.chunks import compute_score_matrix
from recbole_stgcan.layers.snapshot_binding import SnapshotBinding
from recbole_stgcan.models.batches import build_common_inputs, build_target_inputs, convert_to_batch
from recbole_stgcan.models.scorer import TorchScorer
from recbole_stgcan.ranking.scorer import Scorer


class NextPlaceModel(SequentialRecommender):
    """A next-venue model. A subclass implements `encode`, `score` and, if it has weights, `calculate_loss`.

    A model is built from the training data alone, which determines the shapes of its weights. It can then be bound to
    any snapshot. The users and venues in a batch are indices of the bound snapshot, and `scene` maps them to embedding
    rows. `recbole_stgcan.models.batches` documents the entries of a batch, and `recbole_stgcan.layers` the axes.

    Args:
        settings: The validated settings.
        training: The training data.

    Attributes:
        scene: The bound snapshot, with its embedding row maps and venue distances.
        defaults: For a model outside this package, its own settings and the built-in defaults that it overrides.
        trains_on_every_step: Whether every step of a training sequence has a target, or only the last one.
        uses_target_time: Whether the scores depend on the time of the query.
        has_expensive_batches: Whether building a batch takes about as long as training on it, so prefetching helps.
        is_pretrained: Whether the initial weights are kept unless training improves the validation metric.
        requires_user_embedding: Whether the scores are meaningless without a trained embedding for the user.
        weight_dependent_caches: The cached properties that `train`, `eval` and `load_state_dict` invalidate.
        venue_dependent_caches: The cached properties that `bind_snapshot` invalidates when the venue table changes.
    """

    USER_ID = "user_id"
    ITEM_ID = POS_ITEM_ID = "item_id"
    NEG_ITEM_ID = "neg_item_id"
    ITEM_SEQ = "item_id_list"
    ITEM_SEQ_LEN = "item_length"
    input_type = InputType.POINTWISE

    defaults: ClassVar[dict[str, Any]] = {}
    trains_on_every_step: ClassVar[bool] = True
    uses_target_time: ClassVar[bool] = False
    has_expensive_batches: ClassVar[bool] = False
    is_pretrained: ClassVar[bool] = False
    requires_user_embedding = False
    weight_dependent_caches: ClassVar[tuple[str, ...]] = ()
    venue_dependent_caches: ClassVar[tuple[str, ...]] = ()

    def __init__(self, settings: Settings, training: Dataset) -> None:
        AbstractRecommender.__init__(self)  # SequentialRecommender.__init__ only copies field names from a Config.
        self.settings = settings
        self.scene = SnapshotBinding(training)
        self.max_seq_length = settings.MAX_ITEM_LIST_LENGTH
        self.user_dropout = UserDropout(settings.user_dropout) if settings.user_dropout else nn.Identity()

    @property
    def n_items(self) -> int:
        """The number of venues in the bound snapshot, including the padding venue 0."""
        return len(self.scene.snapshot.venue_table)

    @property
    def device(self) -> torch.device:
        """The device of the model."""
        return self.scene.device

    @property
    def uses_kernels(self) -> bool:
        """Whether the model computes in Numba kernels, which need the CPU threads that torch would otherwise use."""
        return False

    def encode(self, batch: Interaction) -> Any:
        """Return the candidate-independent state that `score` needs for the query steps of `batch`.

        The state of a step must not depend on later steps.
        """
        raise NotImplementedError

    def score(self, state: Any, candidates: Tensor) -> Tensor:
        """Score candidate venues.

        Args:
            state: The result of `encode`.
            candidates: Venue indices [B, C], or [1, C] if all sequences share them.

        Returns:
            The scores [B, Q, C].
        """
        raise NotImplementedError

    def calculate_loss(self, batch: Interaction) -> Tensor:
        """Return the scalar training loss of `batch`.

        Raises:
            UserError: If the subclass does not override this method.
        """
        raise UserError(
            f"{self.settings.model} has weights but no loss. Define calculate_loss, or extend SampledModel."
        )

    def extra_inputs(self, sequences: SequenceBatch) -> dict[str, np.ndarray]:
        """Return the model-specific batch entries for `sequences`, by key. The default is none."""
        return {}

    def score_ceilings(self, state: Any, batch: Interaction) -> Tensor | None:
        """Compute upper bounds on the scores, so that ranking can skip venues that cannot reach the top k.

        Override this only if the bounds are much cheaper than the scores. `state` must then be a dataclass of tensors
        that have one row for each query.

        Args:
            state: The result of `encode`.
            batch: The encoded batch, with Q = 1.

        Returns:
            The upper bounds [B, venues], or None if the model has none.
        """
        return None

    def count_floats_per_score(self, batch: Interaction) -> int:
        """Return the element count of the largest tensor in `score`, for one query and one candidate."""
        return 1

    def predict(self, batch: Interaction) -> Tensor:
        """Return the score [B] of `batch["item_id"]` for each query. This is part of RecBole's interface."""
        return self.score(self.encode(batch), batch["item_id"][:, None])[:, 0, 0]

    def full_sort_predict(self, batch: Interaction) -> Tensor:
        """Return the scores of all venues [B, venues]. This is part of RecBole's interface."""
        return self.score_all_venues(self.encode(batch), batch)

    def score_all_venues(self, state: Any, batch: Interaction) -> Tensor:
        """Return the scores of all venues [B, venues], where `state` is `encode(batch)` and Q = 1."""
        return self.score_venues_in_chunks(
            batch, lambda venues: self.score(state, venues)[:, 0], self.count_floats_per_score(batch)
        )

    def score_venues_in_chunks(
        self, batch: Interaction, score_venues: Callable[[Tensor], Tensor], floats_per_score: int = 1
    ) -> Tensor:
        """Apply a scoring function to all venues, one chunk at a time.

        Args:
            batch: The batch, which gives B.
            score_venues: Maps venue indices [1, C] to scores [B, C] or [1, C].
            floats_per_score: The element count, for each score, of the largest tensor in `score_venues`.

        Returns:
            The scores [B, venues].
        """
        return compute_score_matrix(score_venues, len(batch), self.n_items, self.device, floats_per_score)

    def build_batch(self, sequences: SequenceBatch, include_targets: bool = False) -> Interaction:
        """Return the CPU batch of `sequences`. With `include_targets`, it also has the entries that a loss needs."""
        return convert_to_batch(
            build_common_inputs(sequences)
            | self.extra_inputs(sequences)
            | (build_target_inputs(sequences) if include_targets else {})
        )

    def move_batch_to_device(self, batch: Interaction) -> Interaction:
        """Return `batch` on the model's device. Unlike `Interaction.to`, the copy does not block."""
        if self.device.type == "cpu":
            return batch
        return Interaction({key: batch[key].to(self.device, non_blocking=True) for key in batch})

    def bind_snapshot(self, snapshot: Snapshot) -> None:
        """Interpret the user and venue indices of subsequent batches as those of `snapshot`."""
        if snapshot.venue_table is not self.scene.snapshot.venue_table:
            invalidate_caches(self, *self.venue_dependent_caches)
        self.scene.bind_snapshot(snapshot)

    def create_scorer(self, thread_count: int | None = None) -> Scorer:
        """Return the scorer through which the ranking pipeline uses this model, on `thread_count` threads."""
        return TorchScorer(self, thread_count)

    def supports_users(self, users: np.ndarray) -> np.ndarray:
        """Return whether the model has meaningful scores for each of `users`, which index the bound snapshot."""
        if self.requires_user_embedding and not self.settings.user_dropout:
            return self.scene.users.row_by_index.cpu().numpy()[users] > 0
        return np.ones(len(users), bool)

    def train(self, mode: bool = True) -> Self:
        """Set the training mode, and invalidate the caches that depend on the weights."""
        invalidate_caches(self, *self.weight_dependent_caches)
        return super().train(mode)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Load weights, and invalidate the caches that depend on them."""
        self.train(self.training)  # Subclasses may extend `train` to invalidate further caches.
        return super().load_state_dict(*args, **kwargs)
