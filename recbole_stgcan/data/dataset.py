"""`Dataset`: a snapshot with its train, validation and test split, independent of the files that it came from."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from recbole_stgcan.data.arrays import compute_run_positions
from recbole_stgcan.data.ids import Vocabulary
from recbole_stgcan.data.interactions import EventTable, InteractionLog, InteractionTable, Split
from recbole_stgcan.data.snapshot import Snapshot
from recbole_stgcan.dataset_prep.tombstones import Tombstones
from recbole_stgcan.errors import UserError


class DatasetStatistics(NamedTuple):
    """Statistics of the training data, with which models scale their inputs. The field names are stored.

    Attributes:
        first_s: The Unix time of the first visit.
        last_s: The Unix time of the last visit.
        diagonal_km: The diagonal of the bounding box of the visited venues.
        mean_degrees: The mean latitude and longitude of the venues.
        spread_degrees: The standard deviations of their latitudes and longitudes.
    """

    first_s: int
    last_s: int
    diagonal_km: float
    mean_degrees: list[float]
    spread_degrees: list[float]


class TrainingSchema(NamedTuple):
    """The inputs that fix the shapes and meaning of a model's weights. A run stores them once a deletion alters it."""

    vocabulary: Vocabulary
    statistics: DatasetStatistics
    triples: np.ndarray


@dataclass(frozen=True, eq=False)
class Dataset(Snapshot):
    """Visits and venues, split by an evaluation protocol.

    Attributes:
        triples: [T, 3] head, relation and tail of the static knowledge graph. A venue's entity is its own index.
        manifest: The record of how the dataset was prepared.
        stored_statistics: Statistics that replace those computed from the rows.
    """

    triples: np.ndarray
    manifest: dict
    stored_statistics: DatasetStatistics | None = None

    def select_training_rows(self, vocabulary: Vocabulary | None = None) -> Dataset:
        """Return the training rows only, so that no held-out row can influence a model.

        Args:
            vocabulary: The indices of the result, which are the rows of the model's embeddings. The default has one
                index for each id in the training rows.
        """
        checkins = self.checkins.select_split(Split.TRAIN)
        events = self.log.events.select_split(Split.TRAIN)
        vocabulary = vocabulary or Vocabulary(
            self.log.users.select_indices(checkins.user, events.user),
            self.venue_table.ids.select_indices(checkins.venue, events.venue),
            self.venue_table.categories.select_indices(
                self.venue_table.category[checkins.venue], self.venue_table.category[events.venue]
            ),
        )
        return self._replace_rows(checkins, events, vocabulary)

    def apply_training_schema(self, schema: TrainingSchema) -> Dataset:
        """Return the training rows with the vocabulary, statistics and triples of `schema`."""
        return replace(
            self.select_training_rows(schema.vocabulary), stored_statistics=schema.statistics, triples=schema.triples
        )

    def merge_splits(self) -> Dataset:
        """Return a copy in which every row is a training row."""
        checkins = replace(self.checkins, split=self.checkins.split * 0, is_target=self.checkins.position > 0)
        events = replace(self.log.events, split=self.log.events.split * 0)
        return replace(self, log=InteractionLog(self.log.users, checkins, events))

    @property
    def training_schema(self) -> TrainingSchema:
        """The schema of a model that is trained on this dataset."""
        return TrainingSchema(self.vocabulary, self.statistics, self.triples)

    @cached_property
    def statistics(self) -> DatasetStatistics:
        """The stored statistics, or else those of the rows."""
        if self.stored_statistics:
            return self.stored_statistics
        sides_km = np.ptp(self.venue_table.point_km[np.unique(self.checkins.venue)], axis=0)
        degrees = np.array([self.venue_table.latitude[1:], self.venue_table.longitude[1:]])
        return DatasetStatistics(
            first_s=int(self.checkins.time_s.min()),
            last_s=int(self.checkins.time_s.max()),
            diagonal_km=float(np.linalg.norm(sides_km)),
            mean_degrees=degrees.mean(axis=1).tolist(),
            spread_degrees=degrees.std(axis=1).tolist(),
        )

    def drop_users(self, users: list[str]) -> Dataset:
        """Return a copy without `users`, and without the unlisted venues that only they visited, such as a home.

        Raises:
            UserError: If no visit would remain.
        """
        is_deleted_user = np.zeros(len(self.log.users), bool)
        is_deleted_user[self.log.users.get_indices(users)] = True
        if not is_deleted_user[1:].any():
            return self
        return self._drop_rows(
            is_deleted_user[self.checkins.user], is_deleted_user[self.log.events.user], is_deleted_user
        )

    def apply_tombstones(self, tombstones: Tombstones) -> tuple[Dataset, list[str]]:
        """Return a copy without the visits that `tombstones` cover, and the ids of the users who made them."""
        if not tombstones:
            return self, []
        checkins = self.checkins
        user_ids = self.log.users.id_by_index
        is_deleted = tombstones.compute_mask(user_ids, checkins.user, checkins.time_s)
        if not is_deleted.any():
            return self, []
        is_deleted_event = tombstones.compute_mask(user_ids, self.log.events.user, self.log.events.time_s)
        affected_users = np.unique(checkins.user[is_deleted])
        is_deleted_user = np.zeros(len(user_ids), bool)
        is_deleted_user[affected_users] = True
        is_deleted_user[checkins.user[~is_deleted]] = False
        is_deleted_event |= is_deleted_user[self.log.events.user]
        return self._drop_rows(is_deleted, is_deleted_event, is_deleted_user), user_ids[affected_users].tolist()

    def get_stays(self, users: list[str]) -> list[tuple[str, int, int]]:
        """Return `(user, start_s, end_s)` for each check-in of `users`."""
        rows = self.checkins.take_rows(np.isin(self.checkins.user, self.log.users.get_indices(users)))
        end_s = rows.time_s + rows.stay_s
        return list(zip(self.log.users.id_by_index[rows.user], rows.time_s.tolist(), end_s.tolist(), strict=True))

    def _drop_rows(self, is_deleted: np.ndarray, is_deleted_event: np.ndarray, is_deleted_user: np.ndarray) -> Dataset:
        """Drop the masked check-ins, events and users, and the unlisted venues that lose their last visit."""
        venues = self.venue_table
        checkins = self.checkins.take_rows(~is_deleted)
        events = self.log.events.take_rows(~is_deleted_event)
        if not len(checkins):
            raise UserError("The deletion would leave no visit in the dataset. Delete the run or the log instead.")
        position = compute_run_positions(checkins.user).astype(np.int32)
        checkins = replace(checkins, position=position, is_target=checkins.is_target & (position > 0))
        is_retained = np.ones(len(venues), bool)
        is_retained[np.concatenate([self.checkins.venue[is_deleted], self.log.events.venue[is_deleted_event]])] = False
        is_retained[np.concatenate([checkins.venue, events.venue])] = True
        is_retained |= venues.listed
        vocabulary = Vocabulary(
            self.log.users.select_indices(~is_deleted_user),
            venues.ids.select_indices(is_retained),
            venues.categories.select_indices(venues.category[is_retained]),
        )
        return self._replace_rows(checkins, events, vocabulary)

    def _replace_rows(self, checkins: InteractionTable, events: EventTable, vocabulary: Vocabulary) -> Dataset:
        """Return a copy with `checkins` and `events` as its rows, reindexed by `vocabulary`."""
        venue_mapping = self.venue_table.ids.map_indices_to(vocabulary.venues)
        return replace(
            self,
            venue_table=self.venue_table.reindex_ids(vocabulary.venues, vocabulary.categories),
            log=InteractionLog(self.log.users, checkins, events).reindex(vocabulary.users, venue_mapping),
            triples=_remap_triples(self.triples, venue_mapping, len(vocabulary.venues)),
        )

    @cached_property
    def median_gap_s(self) -> int:
        """The median interval between a training target and the user's previous visit; at least 1."""
        rows = self.checkins.find_target_rows(Split.TRAIN)
        return max(int(np.median(self.checkins.time_s[rows] - self.checkins.time_s[rows - 1])), 1) if len(rows) else 1

    @property
    def retained_row_fraction(self) -> float:
        """The fraction of the source's rows that remain after cleaning, merging and filtering."""
        return len(self.checkins) / self.manifest["steps"][0]["checkins"] if "steps" in self.manifest else 1.0

    @property
    def is_filtered(self) -> bool:
        """Whether a frequency filter (`min_user_checkins`, `min_venue_checkins`) removed at least one row."""
        return any(
            "with at least" in step["step"] and step["checkins"] < previous_step["checkins"]
            for previous_step, step in pairwise(self.manifest.get("steps", ()))
        )

    def __str__(self) -> str:
        sizes = f"{len(self.log.users) - 1:,} users, {len(self.venue_table) - 1:,} venues"
        return f"{sizes}, {len(self.checkins):,} check-ins. {self.manifest.get('note') or ''}".strip()


def _remap_triples(triples: np.ndarray, venue_mapping: np.ndarray, new_venue_count: int) -> np.ndarray:
    """Reindex the entities, dropping the triples of venues that map to 0. Other entities follow the venues."""
    old_venue_count = len(venue_mapping)
    entities = triples[:, ::2]
    triples = triples[((entities >= old_venue_count) | (venue_mapping[entities % old_venue_count] > 0)).all(axis=1)]
    entities = triples[:, ::2]
    is_venue = entities < old_venue_count
    other_indices = new_venue_count + np.searchsorted(np.unique(entities[~is_venue]), entities)
    entities[:] = np.where(is_venue, venue_mapping[entities % old_venue_count], other_indices)
    return triples
