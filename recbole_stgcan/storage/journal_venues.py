"""The venue updates in a journal, with the records that order them against a venue table and that erase them."""

import json
import logging
from collections import defaultdict
from collections.abc import Container, Iterable
from typing import Any

import numpy as np

from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.data.store import InteractionStore, VenueUpdates
from recbole_stgcan.dataset_prep.journal import (
    VENUE_FIELDS,
    allocate_ids,
    read_revisions,
    read_venue_updates,
)
from recbole_stgcan.dataset_prep.journal_database import JournalDatabase
from recbole_stgcan.dataset_prep.tombstones import compute_digest, split_digests

logger = logging.getLogger(__name__)

MAX_BASE_VISITORS = 16  # The update of a venue with more visitors in the dataset is exempt from deletion.
_UPSERT_VENUE = (
    f"INSERT INTO places (venue, change_id, {', '.join(VENUE_FIELDS)}) VALUES (?, ?{', ?' * len(VENUE_FIELDS)}) "
    "ON CONFLICT (venue) DO UPDATE SET change_id = excluded.change_id, "
    + ", ".join(f"{name} = coalesce(excluded.{name}, places.{name})" for name in VENUE_FIELDS)
)
_UPSERT_REVISION = (
    "INSERT INTO revisions (id, venue, field, table_value) VALUES (?, ?, ?, ?) "
    "ON CONFLICT (venue, field) DO UPDATE SET id = excluded.id, table_value = excluded.table_value"
)
_UPDATE_BASE_VISITORS = "UPDATE places SET base_visitors = ? WHERE venue = ?"


class VenueUpdateTables:
    """The tables `places` and `revisions`. Every method must be called within a transaction of `database`.

    Args:
        database: The journal's connection.
        salt: The salt of the journal's user digests.
    """

    def __init__(self, database: JournalDatabase, salt: bytes) -> None:
        self._database = database
        self._salt = salt

    def upsert_venues(self, updates: VenueUpdates, store: InteractionStore) -> int:
        """Store `updates`, and return the id of the change.

        Args:
            updates: The fields to set.
            store: Its venue table has the values that `updates` override, which are recorded too.
        """
        # An existing revision's value takes precedence, since a retrained dataset contains the journal's own.
        rows = self._database.execute_for_keys(
            "SELECT venue, field, table_value FROM revisions WHERE venue", list(updates)
        )
        table_values = {(venue, field): json.loads(value) for venue, field, value in rows}
        self._write_revisions(
            [
                (venue, field, table_values.get((venue, field), _get_table_value(store, venue, field)))
                for venue, fields in updates.items()
                for field in fields
            ]
        )
        (change_id,) = allocate_ids(self._database, 1)
        self._database.execute_many(
            _UPSERT_VENUE, [(venue, change_id, *map(fields.get, VENUE_FIELDS)) for venue, fields in updates.items()]
        )
        self._write_base_visitors(store.dataset, updates, store.venue_table)
        return change_id

    def reconcile_venue_table(self, store: InteractionStore) -> None:
        """Resolve each conflict between the journal and `store.venue_table` in favor of the later value.

        The table is later if its value has changed since the journal's update. That field is then set in `store` and
        cleared in the journal. File times are not compared, since copying a table would make it the latest.
        """
        updates = read_venue_updates(self._database)
        revisions = {(revision.venue, revision.field): revision for revision in read_revisions(self._database)}
        superseded = []
        new_revisions = []
        for venue, fields in updates.items():
            for field, value in fields.items():
                revision = revisions.get((venue, field))
                table_value = _get_table_value(store, venue, field)
                is_changed = revision and revision.is_superseded_by(store.venue_table)
                if is_changed and table_value != value:
                    superseded.append((venue, field))
                    store.upsert_venues({venue: {field: table_value}})
                elif is_changed or not revision:  # an update from format 1 stays in force until the table changes
                    new_revisions.append((venue, field, table_value))
        if superseded:
            logger.warning("The venue table overrides %d earlier updates of a field in the journal.", len(superseded))
        self.clear_fields(superseded)
        self._write_revisions(new_revisions)
        self._write_base_visitors(store.dataset, updates, store.venue_table)

    def add_missing_base_visitors(self, dataset: Dataset) -> None:
        """Record the visitors in `dataset` for the venue updates from format 1, which have no revision."""
        rows = self._database.execute("SELECT venue FROM places EXCEPT SELECT venue FROM revisions")
        self._write_base_visitors(dataset, [venue for (venue,) in rows], ())

    def delete_visitors(self, digests: set[bytes], visited_venues: set[str], orphaned_venues: Iterable[str]) -> None:
        """Remove deleted users as visitors, and delete the updates of non-public venues that have no visitor left.

        Args:
            digests: The digests of the users, whose rows in `visits` have been deleted.
            visited_venues: The venues of those rows.
            orphaned_venues: Further venues whose updates to delete.
        """
        venues = {*orphaned_venues, *self._remove_visitors(digests, visited_venues)}
        for table in ("places", "revisions"):
            self._database.execute_for_keys(f"DELETE FROM {table} WHERE venue", list(venues))

    def find_superseded_fields(self, dataset: Dataset) -> list[tuple[str, str]]:
        """Return the venue and field of each update that a venue table overrode when `dataset` was built."""
        keys = set(dataset.manifest.get("superseded_revisions", ()))
        revisions = read_revisions(self._database) if keys else []
        return [(revision.venue, revision.field) for revision in revisions if revision.key in keys]

    def clear_fields(self, fields: list[tuple[str, str]]) -> None:
        """Delete the update of each venue and field in `fields`."""
        for venue, field in fields:
            if field in VENUE_FIELDS:  # the name comes from the database, and is interpolated into SQL
                self._database.execute(f"UPDATE places SET {field} = NULL WHERE venue = ?", (venue,))
        self._database.execute_many("DELETE FROM revisions WHERE venue = ? AND field = ?", fields)

    def _write_revisions(self, revisions: list[tuple[str, str, Any]]) -> None:
        """Store each venue, field and table value under a new id."""
        ids = allocate_ids(self._database, len(revisions)) if revisions else range(0)
        self._database.execute_many(
            _UPSERT_REVISION,
            [
                (revision_id, venue, field, json.dumps(value))
                for revision_id, (venue, field, value) in zip(ids, revisions, strict=True)
            ],
        )

    def _remove_visitors(self, digests: set[bytes], visited_venues: set[str]) -> set[str]:
        """Remove `digests` from `base_visitors`, and return the non-public venues that lost their last visitor."""
        orphaned_venues = set()
        query = "SELECT venue, public, base_visitors FROM places WHERE base_visitors IS NOT NULL"
        for venue, is_public, base_visitors in self._database.execute(query).fetchall():
            visitors = split_digests(base_visitors)
            if venue in visited_venues or visitors & digests:
                remaining = b"".join(sorted(visitors - digests))
                self._database.execute(_UPDATE_BASE_VISITORS, (remaining, venue))
                if not remaining and not is_public:
                    orphaned_venues.add(venue)
        rows = self._database.execute_for_keys("SELECT DISTINCT venue FROM visits WHERE venue", list(orphaned_venues))
        return orphaned_venues - {venue for (venue,) in rows}

    def _write_base_visitors(self, dataset: Dataset, venues: Iterable[str], listed_venues: Container[str]) -> None:
        """Store the digests of each venue's visitors in `dataset`, or NULL if its update is exempt from deletion."""
        indices = {venue: dataset.venue_table.ids.get_index(venue) for venue in venues}
        visitors = defaultdict[int, set[int]](set)
        if any(indices.values()):
            rows = dataset.checkins.take_rows(np.isin(dataset.checkins.venue, list(indices.values()), kind="table"))
            for venue_index, user_index in zip(rows.venue.tolist(), rows.user.tolist(), strict=True):
                visitors[venue_index].add(user_index)
        stored = dict(
            self._database.execute_for_keys("SELECT venue, base_visitors FROM places WHERE venue", list(indices))
        )
        changed_rows = []
        for venue, index in indices.items():
            digests = None
            if not (
                venue in listed_venues or dataset.venue_table.listed[index] or len(visitors[index]) > MAX_BASE_VISITORS
            ):
                users = dataset.log.users.id_by_index[list(visitors[index])]
                digests = b"".join(sorted(compute_digest(user, self._salt) for user in users))
            if digests != stored[venue]:
                changed_rows.append((digests, venue))
        self._database.execute_many(_UPDATE_BASE_VISITORS, changed_rows)


def _get_table_value(store: InteractionStore, venue: str, field: str) -> Any:
    """Return the field's value in the venue table given at startup, or else in the one that the run was trained on."""
    if field in store.venue_table.get(venue, ()):
        return store.venue_table[venue][field]
    manifest = store.dataset.manifest
    index = store.dataset.venue_table.ids.get_index(venue)
    has_venue_table = manifest.get("has_venue_table", manifest.get("origin", {}).get("places"))
    return getattr(store.dataset.venue_table[index], field) if index and has_venue_table else None
