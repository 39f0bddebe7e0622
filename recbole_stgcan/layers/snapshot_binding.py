"""The binding between a data snapshot and a model's weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from recbole_stgcan.cached_properties import invalidate_caches
from recbole_stgcan.data.ids import IdMap
from recbole_stgcan.data.snapshot import Snapshot
from recbole_stgcan.layers.bounding_spheres import BoundingSpheres
from recbole_stgcan.layers.geometry import VenueDistances


class EmbeddingRowMap(nn.Module):
    """Maps a snapshot's indices to embedding rows. Ids that training never saw map to the out-of-vocabulary row 0.

    Attributes:
        trained_ids: The ids that have a row, in row order.
        row_by_index: The row of each index of the snapshot.
        is_identity: Whether each index equals its row, in which case the lookup is skipped.
    """

    def __init__(self, trained_ids: IdMap) -> None:
        super().__init__()
        self.trained_ids = trained_ids
        self.row_by_index: Tensor = nn.Buffer(torch.arange(len(trained_ids)), persistent=False)
        self.is_identity = True

    def __len__(self) -> int:
        """Return the number of embedding rows."""
        return len(self.trained_ids)

    def forward(self, indices: Tensor) -> Tensor:
        """Return the rows of `indices`, in the same shape."""
        return indices if self.is_identity else self.row_by_index.index_select(0, indices.flatten()).view(indices.shape)

    def mask_ids(self, ids: list[str]) -> None:
        """Map `ids` to the out-of-vocabulary row, from the next call of `remap_ids` on."""
        if ids:
            self.trained_ids = self.trained_ids.mask_ids(set(ids))

    def remap_ids(self, ids: IdMap, id_by_index: np.ndarray | None = None) -> None:
        """Rebuild the mapping for a new snapshot.

        Args:
            ids: The snapshot's ids.
            id_by_index: For an indirect mapping, the index in `ids` of each input index, such as each venue's category.
        """
        rows = ids.map_indices_to(self.trained_ids)
        self.row_by_index = torch.from_numpy(rows if id_by_index is None else rows[id_by_index]).to(self.row_by_index)
        self.is_identity = ids is self.trained_ids and id_by_index is None


class SnapshotBinding(nn.Module):
    """The snapshot that a model reads, with the tensors derived from it. It has no weights.

    Args:
        training: The training data. Its ids define the embedding rows, and it is the first bound snapshot.

    Attributes:
        snapshot: The bound snapshot.
        users: Maps its user indices to user rows.
        venues: Maps its venue indices to venue rows.
        categories: Maps its venue indices to category rows.
        distances: Computes the distances between its venues.
    """

    def __init__(self, training: Snapshot) -> None:
        super().__init__()
        self.users = EmbeddingRowMap(training.vocabulary.users)
        self.venues = EmbeddingRowMap(training.vocabulary.venues)
        self.categories = EmbeddingRowMap(training.vocabulary.categories)
        self.snapshot = training
        self._bind_venues()

    @property
    def device(self) -> torch.device:
        """The device of the tensors."""
        return self.venues.row_by_index.device

    @cached_property
    def bounding_spheres(self) -> BoundingSpheres:
        """The bounding spheres of the snapshot's venues."""
        return BoundingSpheres(self.snapshot.venue_table).to(self.device)

    def bind_snapshot(self, snapshot: Snapshot) -> None:
        """Bind `snapshot`, and rebuild only the tensors whose users or venues it replaces."""
        previous = self.snapshot
        self.snapshot = snapshot
        if snapshot.log.users is not previous.log.users:
            self.users.remap_ids(snapshot.log.users)
        if snapshot.venue_table is not previous.venue_table:
            self._bind_venues()

    @contextmanager
    def apply_venue_dropout(
        self, visit_drop_probability: float, rng: np.random.Generator
    ) -> Iterator[Callable[[], None]]:
        """Map random venues to the out-of-vocabulary row inside the context, in order to train that row.

        A venue is dropped with the probability that a subsampled log would contain none of its visits. The bound
        snapshot must be the training data.

        Args:
            visit_drop_probability: The probability that the subsampled log omits one visit.
            rng: The random number generator.

        Yields:
            A function that samples a new set of dropped venues.
        """
        rows = self.venues.row_by_index
        drop_probability = visit_drop_probability ** np.maximum(self.snapshot.training_visit_counts, 1)

        def resample_dropped_venues() -> None:
            is_kept = rng.random(len(drop_probability)) >= drop_probability
            self.venues.row_by_index = rows * torch.from_numpy(is_kept).to(rows.device, non_blocking=True)
            self.venues.is_identity = bool(is_kept[1:].all())

        resample_dropped_venues()
        try:
            yield resample_dropped_venues
        finally:
            self.venues.remap_ids(self.snapshot.venue_table.ids)

    def _bind_venues(self) -> None:
        """Rebuild everything that depends on the snapshot's venue table."""
        venues = self.snapshot.venue_table
        self.venues.remap_ids(venues.ids)
        self.categories.remap_ids(venues.categories, venues.category)
        self.distances = VenueDistances(torch.from_numpy(venues.point_km)).to(self.device)
        invalidate_caches(self, "bounding_spheres")
