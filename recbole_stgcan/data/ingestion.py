"""Ingestion: reads a batch of visits or venues and validates it against a store, which is not modified."""

import logging
from dataclasses import dataclass

from recbole_stgcan.config.values import normalize_id
from recbole_stgcan.data.containers import ContainerUnion
from recbole_stgcan.data.store import InteractionStore, VenueUpdates
from recbole_stgcan.dataset_prep.additions import VisitBatch, read_venues, read_visits
from recbole_stgcan.dataset_prep.inputs import Records
from recbole_stgcan.dataset_prep.options import PrepareOptions
from recbole_stgcan.dataset_prep.records import VisitRecord
from recbole_stgcan.dataset_prep.timestamps import DATES_NOTE
from recbole_stgcan.errors import UserError

logger = logging.getLogger(__name__)

_STANDARD_KEYS = ("user", "venue", "time", "latitude", "longitude")


@dataclass(frozen=True)
class ValidatedBatch:
    """A validated batch of visits.

    Attributes:
        new_visits: The distinct visits that the store lacks, in order of time. Each has a position.
        row_count: The number of rows read.
        users: The sorted ids of the users with a visit that no tombstone covers.
        unlocated_venues: The venue id of each visit that was skipped because it has no position.
        ignored_count: The number of rows that a tombstone covers.
    """

    new_visits: list[VisitRecord]
    row_count: int
    users: list[str]
    unlocated_venues: list[str]
    ignored_count: int


def validate_visits(
    store: InteractionStore, records: Records, options: PrepareOptions, max_time_s: float | None = None
) -> ValidatedBatch:
    """Read and validate a batch of visits, ignoring those that a tombstone covers.

    Args:
        store: The current visits and venues.
        records: The rows.
        options: Reader options, which override the dataset's.
        max_time_s: The latest valid Unix time, one day from now; or None for no limit.

    Raises:
        UserError: If a row is unreadable, is dated after `max_time_s`, or has a new venue with no position.
    """
    batch = _read_batch(store, records, options, max_dropped_share=0)
    visits = _select_undeleted_visits(store, batch)
    for row_index, visit in visits.items():
        if visit.latitude is None:
            raise _build_position_error(visit.venue, batch.format_row_location(row_index))
        if max_time_s is not None and visit.time_s > max_time_s:
            raise UserError(
                f"The visit in {batch.format_row_location(row_index)} is dated more than a day ahead. Check its time."
            )
    return _build_validated_batch(store, list(visits.values()), batch)


def validate_history(store: InteractionStore, records: Records, options: PrepareOptions) -> ValidatedBatch:
    """Read a request's history. It applies to one request only, so unusable rows are skipped and counted.

    Args:
        store: The current visits and venues.
        records: The rows.
        options: Reader options, which override the dataset's.

    Raises:
        UserError: If too many rows are unreadable, or every visit is to a new venue with no position.
    """
    batch = _read_batch(store, records, options, max_dropped_share=None)
    history = _build_validated_batch(store, list(_select_undeleted_visits(store, batch).values()), batch)
    if history.ignored_count:
        logger.warning("Ignored %d visit(s) dated before their user was deleted.", history.ignored_count)
    if history.unlocated_venues:
        cause = f"such as {history.unlocated_venues[0]}, that are unknown and have no latitude and longitude"
        if len(history.unlocated_venues) == len(batch.visits):
            raise UserError(f"--history contains only venues, {cause}. Check the ids, or add the positions.")
        logger.warning("Skipped %d visit(s) to venues, %s.", len(history.unlocated_venues), cause)
    return history


def validate_venues(store: InteractionStore, records: Records, options: PrepareOptions) -> VenueUpdates:
    """Read and validate a batch of venue updates.

    Args:
        store: The current visits and venues.
        records: The rows.
        options: Reader options, which override the dataset's.

    Returns:
        The fields that the rows set, by venue id.

    Raises:
        UserError: If a row is unreadable, or has a new venue with no position.
    """
    updates = {}
    options = _fill_options(options, encoding=store.options.encoding)
    for raw_id, fields, location in read_venues(records, options, _get_column_mapping(store, records)):
        venue = normalize_id(raw_id, store.dataset.venue_table.ids)
        if "latitude" not in fields and not store.get_venue(venue):
            raise _build_position_error(venue, location)
        updates[venue] = fields
    return updates


def _read_batch(
    store: InteractionStore, records: Records, overrides: PrepareOptions, max_dropped_share: int | None
) -> VisitBatch:
    """Parse visits with the dataset's reader options as defaults, and normalize their ids."""
    # In dicts, which come from an application, "Z" means UTC even if the dataset's source used it for local times.
    ignores_clock = store.options.clock == "local" and isinstance(records, list | dict)
    options = _fill_options(
        overrides,
        timezone=store.options.timezone,
        date_order=store.options.date_order,
        encoding=store.options.encoding,
        clock=None if ignores_clock else store.options.clock,
        max_dropped_share=max_dropped_share,
    )
    venues = store.dataset.venue_table.ids
    batch = read_visits(
        records,
        options,
        lambda venue: store.get_position(normalize_id(venue, venues)),
        _get_column_mapping(store, records),
        expects_dates=any(DATES_NOTE in remark for remark in store.dataset.manifest.get("remarks", ())),
    )
    # Normalization depends on the stored ids, so a deleted id must still count as stored.
    users = ContainerUnion(store.dataset.log.users, store.tombstones) if store.tombstones else store.dataset.log.users
    for index, visit in enumerate(batch.visits):
        user = normalize_id(visit.user, users)
        venue = normalize_id(visit.venue, venues)
        if user != visit.user or venue != visit.venue:
            batch.visits[index] = visit._replace(user=user, venue=venue)
    return batch


def _get_column_mapping(store: InteractionStore, records: Records) -> dict[str, str]:
    """Return the dataset's column mapping. In dicts a standard key keeps its meaning, even if the source swapped it."""
    reserved_names = _STANDARD_KEYS if isinstance(records, list | dict) else ()
    return {field: name for field, name in (store.options.column or {}).items() if name not in reserved_names}


def _fill_options(options: PrepareOptions, **defaults: object) -> PrepareOptions:
    """Return a copy of `options` in which `defaults` replace the unset values."""
    missing = {name: value for name, value in defaults.items() if getattr(options, name) is None}
    return options.model_copy(update=missing)


def _select_undeleted_visits(store: InteractionStore, batch: VisitBatch) -> dict[int, VisitRecord]:
    """Return the visits that no tombstone covers, by row index, each with its venue's attributes if they are known."""
    visits = {
        row_index: visit
        for row_index, visit in enumerate(batch.visits)
        if not (store.tombstones and store.tombstones.covers_visit(visit.user, visit.time_s))
    }
    return dict(zip(visits, _fill_venue_attributes(store, list(visits.values())), strict=True))


def _fill_venue_attributes(store: InteractionStore, visits: list[VisitRecord]) -> list[VisitRecord]:
    """Fill in each visit's position and category, so that its journal row is valid without any other row."""
    venues = {venue: store.get_venue(venue) for venue in {visit.venue for visit in visits}}
    new_venue_visits = sorted((visit for visit in visits if not venues[visit.venue]), key=_get_sort_key, reverse=True)
    earliest_located = {visit.venue: visit for visit in new_venue_visits if visit.latitude is not None}
    filled_visits = []
    for visit in visits:
        venue = venues[visit.venue]
        # A visit otherwise keeps its own attributes, which apply once the venue's earlier visitors are deleted.
        if venue and (visit.latitude is None or not store.is_described_by_visit(visit.venue)):
            visit = visit._replace(latitude=venue.latitude, longitude=venue.longitude, category=venue.category)
        elif visit.latitude is None and (earliest := earliest_located.get(visit.venue)):
            visit = visit._replace(latitude=earliest.latitude, longitude=earliest.longitude)
        filled_visits.append(visit)
    return filled_visits


def _build_validated_batch(store: InteractionStore, visits: list[VisitRecord], batch: VisitBatch) -> ValidatedBatch:
    """Deduplicate `visits`, and order them so that the earliest visit to a new venue comes first and describes it."""
    distinct = {
        (visit.user, visit.venue, visit.time_s): visit for visit in reversed(visits) if visit.latitude is not None
    }
    new_visits = sorted((visit for visit in distinct.values() if not store.contains_visit(visit)), key=_get_sort_key)
    categories = {visit.venue: visit.category for visit in reversed(new_visits) if visit.category}
    for index, visit in enumerate(new_visits):
        category = categories.pop(visit.venue, None)
        if category and not visit.category and not store.get_venue(visit.venue):
            new_visits[index] = visit._replace(category=category)
    unlocated_venues = [visit.venue for visit in visits if visit.latitude is None]
    users = sorted({visit.user for visit in visits})
    return ValidatedBatch(new_visits, batch.row_count, users, unlocated_venues, len(batch.visits) - len(visits))


def _get_sort_key(visit: VisitRecord) -> tuple[int, float, float, str]:
    return visit.time_s, visit.latitude or 0, visit.longitude or 0, visit.category or ""


def _build_position_error(venue: str, location: str) -> UserError:
    return UserError(
        f"Venue {venue} is new, and has no position ({location}). "
        "Add a latitude in [-90, 90] and a longitude in [-180, 180]."
    )
