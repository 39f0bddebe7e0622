"""Reading of a dataset's sources, with the deletions and the venue revisions of any journals among them applied."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from recbole_stgcan.errors import UserError
from recbole_stgcan.progress import show_status

from .archives import list_source_files
from .clean import convert_rows_to_utc, find_earliest_attributes
from .database import DatabaseSource
from .inputs import Source
from .journal import SIGNATURE, VENUE_FIELDS, open_journal_copy, read_revisions, read_tombstones, read_venue_updates
from .options import PrepareOptions
from .reading import read_log
from .rows import ParsedRows
from .source import read_tables
from .tombstones import Tombstones
from .venues import parse_venue_table

logger = logging.getLogger(__name__)


@dataclass
class SourceRows:
    """The rows of a dataset's sources, without deleted visits.

    Attributes:
        parsed: The parsed rows.
        tombstones: The tombstones that were applied.
        superseded_revisions: The keys of the journal revisions that a venue table overrode.
        unlisted_venues: The ids of the non-public venues that a journal describes and no venue table lists. They are
            deleted with their last visitor.
    """

    parsed: ParsedRows
    tombstones: Tombstones
    superseded_revisions: list[str] = field(default_factory=list)
    unlisted_venues: set[str] = field(default_factory=set)


@show_status("reading the source")
def read_source_rows(
    sources: Sequence[Source],
    venue_sources: Sequence[Source],
    options: PrepareOptions,
    tombstones: Tombstones,
    member: str | None = None,
) -> SourceRows:
    """Read visits and venue tables, and drop the visits that `tombstones` or a journal among the sources cover.

    Args:
        sources: The sources of visits.
        venue_sources: The sources of venue tables.
        options: The read options.
        tombstones: The deletions to apply in addition to those of the journals.
        member: The file to select from a zip archive or a directory.

    Returns:
        The remaining rows, and the deletions and revisions that were applied.

    Raises:
        UserError: If a source is invalid, or no visit remains.
    """
    result = SourceRows(read_log(sources, venue_sources, options, member), tombstones)
    journal_locations = list(_find_journals([*sources, *venue_sources], member))
    venue_table = read_venue_table(venue_sources, options) if journal_locations else {}
    venues = result.parsed.venue_metadata
    for location in journal_locations:
        with open_journal_copy(location) as connection:
            result.tombstones |= read_tombstones(connection)
            updates = read_venue_updates(connection)
            revisions = read_revisions(connection)
        result.unlisted_venues |= {venue for venue in updates.keys() - venue_table if not updates[venue].get("public")}
        for revision in revisions:
            if venues is not None and revision.is_superseded_by(venue_table):
                venues.loc[revision.venue, revision.field] = venue_table[revision.venue][revision.field]
                result.superseded_revisions.append(revision.key)
    if result.tombstones:
        _drop_deleted_rows(result, options.timezone)
    return result


def read_venue_table(venue_sources: Sequence[Source], options: PrepareOptions) -> dict[str, dict[str, Any]]:
    """Return the non-blank fields in `venue_sources` by venue id, excluding journals. Later tables take precedence.

    Raises:
        UserError: If a table is invalid.
    """
    venue_table: dict[str, dict[str, Any]] = {}
    for table in read_tables([], venue_sources, options, requires_columns=False).venues:
        if not table.is_journal:
            for venue, fields in parse_venue_table(table, False).filter(VENUE_FIELDS).to_dict("index").items():
                venue_table.setdefault(venue, {}).update(
                    {name: value for name, value in fields.items() if pd.notna(value)}
                )
    return venue_table


def _find_journals(sources: Sequence[Source], member: str | None) -> Iterator[Path | str]:
    for source in sources:
        if isinstance(source, DatabaseSource) and not source.query:
            yield source.location
        for file in list_source_files(source, member) if isinstance(source, Path) else ():
            with file.path.open("rb") as stream:
                is_journal = stream.read(len(SIGNATURE)) == SIGNATURE
            if is_journal:
                yield file.path


def _drop_deleted_rows(source_rows: SourceRows, timezone: str | None) -> None:
    """Drop the visits that a tombstone covers, and the unlisted venues that have no other visit."""
    parsed = source_rows.parsed
    rows = parsed.rows
    users = rows["user_id"].cat.categories
    is_deleted = rows["user_id"].isin(source_rows.tombstones.select_deleted_users(users)).to_numpy(copy=True)
    if is_deleted.any():  # only these users' rows need UTC times
        candidates = rows[is_deleted]
        venues = find_earliest_attributes(candidates, candidates["item_id"].cat.codes)
        venues = venues.reindex(range(len(rows["item_id"].cat.categories)))
        time_s = convert_rows_to_utc(candidates, venues, timezone)["timestamp"].to_numpy()
        user_index = candidates["user_id"].cat.codes.to_numpy()
        is_deleted[np.flatnonzero(is_deleted)] = source_rows.tombstones.compute_mask(users, user_index, time_s)
    if not is_deleted.any():
        return
    if is_deleted.all():
        raise UserError("Every visit in the source belongs to a deleted user. Pass a source with other visits.")
    parsed.rows = rows[~is_deleted]
    if parsed.venue_metadata is not None:
        orphaned_venues = set(rows["item_id"][is_deleted]) - set(parsed.rows["item_id"].unique())
        parsed.venue_metadata = parsed.venue_metadata.drop(
            list(orphaned_venues & source_rows.unlisted_venues), errors="ignore"
        )
    parsed.notes.append(f"Ignored {is_deleted.sum():,} visits dated before their user was deleted.")
    logger.warning("%s", parsed.notes[-1])
