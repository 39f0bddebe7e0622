"""The schema, the migration and the readers of a journal: the database in which servers persist their updates.

Each change takes the next value of the counter `head.last_id` under the database's write lock, so ids commit in
order, unlike the values of a PostgreSQL sequence. A process that has applied all changes up to an id catches up by
reading the rows with greater ids. There is no separate event log, in which a deleted user would survive.
"""

import json
import secrets
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from recbole_stgcan.errors import UserError

from .journal_database import JournalDatabase, PostgresDatabase, SqliteDatabase
from .tombstones import DIGEST_BYTES, MIN_TIME_S, Interval, Tombstones, compute_digest

SIGNATURE = b"SQLite format 3\0"
FORMAT_VERSION = 2
# The SQL type of each field of `Venue`. Every statement on `places` is generated from this.
VENUE_COLUMN_TYPES = {
    "latitude": "DOUBLE PRECISION",
    "longitude": "DOUBLE PRECISION",
    "category": "TEXT",
    "name": "TEXT",
    "public": "BOOLEAN",
    "closed": "BOOLEAN",
    "opening_hours": "TEXT",
}
VENUE_FIELDS = tuple(VENUE_COLUMN_TYPES)
VISIT_COLUMNS = '"user", venue, time_s, offset_min, latitude, longitude, category'

# `base_visitors` is the concatenated digests of the venue's visitors in the dataset that is served, so that `forget`
# can find a venue with no remaining visitor without that dataset. NULL exempts the row from deletion.
_PLACES_COLUMN_TYPES = VENUE_COLUMN_TYPES | {"base_visitors": "BYTEA", "change_id": "BIGINT NOT NULL DEFAULT 0"}
_CREATE_TABLES = (
    # The order of `id` is the order of arrival, which decides the description of a new venue.
    """CREATE TABLE visits (
        "user" TEXT, venue TEXT, time_s BIGINT, offset_min INTEGER, latitude DOUBLE PRECISION,
        longitude DOUBLE PRECISION, category TEXT, id {key_type} PRIMARY KEY
    )""",
    """CREATE TABLE forgotten (
        digest BYTEA, start_s BIGINT, end_s BIGINT, change_id BIGINT, PRIMARY KEY (digest, start_s)
    )""",
    # One row for each non-null field in `places`. Manifests refer to `id`. `table_value` is JSON.
    """CREATE TABLE revisions (
        id {key_type} PRIMARY KEY, venue TEXT, field TEXT, table_value TEXT, UNIQUE (venue, field)
    )""",
    "CREATE TABLE head (last_id BIGINT)",
    "CREATE INDEX forgotten_by_change ON forgotten (change_id)",
    "CREATE INDEX places_by_change ON places (change_id)",
)
_SELECT_VENUES = f"SELECT venue, {', '.join(VENUE_FIELDS)} FROM places"
# Every row takes the description in its venue's first row, so that later visits cannot change it in retraining.
_SELECT_SOURCE_ROWS = """
SELECT visits."user", visits.venue, visits.time_s, earliest.latitude, earliest.longitude, earliest.category,
    visits.offset_min
FROM visits
JOIN (SELECT venue, min(id) AS id FROM visits GROUP BY venue) AS first_ids ON first_ids.venue = visits.venue
JOIN visits AS earliest ON earliest.id = first_ids.id
ORDER BY visits.id
"""
_SOURCE_COLUMNS = ("user", "venue", "time", "latitude", "longitude", "category", "utc_offset")
# Format 1 described a new venue by its earliest visit, and by the earliest one that had a category.
_COPY_FORMAT_1_VISITS = """
INSERT INTO visits (user, venue, time_s, offset_min, latitude, longitude, category)
SELECT user, venue, time_s, offset_min, latitude, longitude, coalesce(category, iif(
    row_number() OVER (PARTITION BY venue ORDER BY time_s, latitude, longitude, category) = 1,
    first_value(category) OVER (PARTITION BY venue ORDER BY category IS NULL, time_s, latitude, longitude, category),
    NULL
))
FROM format_1_visits ORDER BY time_s, latitude, longitude, format_1_visits.category
"""


class Revision(NamedTuple):
    """The metadata of the latest update to one field of one venue.

    Attributes:
        key: An identifier that is unique across journals.
        venue: The venue id.
        field: The updated field, one of `VENUE_FIELDS`.
        table_value: The field's value in the venue table at the time of the update; None if the table had none.
    """

    key: str
    venue: str
    field: str
    table_value: Any

    def is_superseded_by(self, venue_table: Mapping[str, Mapping[str, Any]]) -> bool:
        """Return whether `venue_table` has changed the field since the update, and so takes precedence."""
        return venue_table.get(self.venue, {}).get(self.field) not in (None, self.table_value)


def initialize_journal(database: JournalDatabase, can_create: bool) -> bool:
    """Validate a journal and migrate it to the current format, or create its tables. Return whether it is new.

    Raises:
        UserError: If the database is not a journal, has a newer format, or is empty and `can_create` is False.
    """
    with database.begin_transaction(is_write=False):
        if database.read_format_version() == FORMAT_VERSION:
            return False
    with database.begin_transaction(is_write=True):
        version = database.read_format_version()  # another process may have created the tables meanwhile
        if version is None and can_create:
            database.write_format_version(FORMAT_VERSION)
            database.execute("CREATE TABLE places (venue TEXT PRIMARY KEY)")
            database.execute("CREATE TABLE about (key TEXT PRIMARY KEY, value BYTEA)")
            database.execute("INSERT INTO about VALUES ('salt', ?)", (secrets.token_bytes(DIGEST_BYTES),))
            _complete_schema(database)
            database.execute("INSERT INTO head VALUES (0)")
        elif not version:
            raise UserError(
                f"{database.label} is a database, but not a journal that `serve` wrote. It was not modified."
            )
        elif version > FORMAT_VERSION:
            raise UserError(
                f"{database.label} has journal format {version}, newer than the supported {FORMAT_VERSION}. "
                "Upgrade recbole-stgcan."
            )
        elif version == 1 and isinstance(database, SqliteDatabase):
            _upgrade_format_1(database, int(database.path.stat().st_mtime))
    return version is None


def allocate_ids(database: JournalDatabase, count: int) -> range:
    """Return `count` new change ids. The caller holds a write transaction."""
    rows = database.execute("UPDATE head SET last_id = last_id + ? RETURNING last_id", (count,)).fetchall()
    return range(rows[0][0] - count + 1, rows[0][0] + 1)


def _complete_schema(database: JournalDatabase) -> None:
    """Add the missing columns of `places`, and create the tables other than `places` and `about`."""
    columns = {column[0] for column in database.execute("SELECT * FROM places LIMIT 0").description}
    for name, column_type in _PLACES_COLUMN_TYPES.items():
        if name not in columns:
            database.execute(f"ALTER TABLE places ADD COLUMN {name} {column_type}")
    for statement in _CREATE_TABLES:
        database.execute(statement.format(key_type=database.key_type))


def _upgrade_format_1(database: JournalDatabase, modified_s: int) -> None:
    """Migrate the tables. Format 1 stored no deletion time, so its upper bound `modified_s` is the cutoff."""
    salt = read_salt(database)
    # Visits that are still in the journal arrived after the deletion, so the intervals exclude their times.
    visit_times_s = {digest: set[int]() for (digest,) in database.execute("SELECT digest FROM forgotten")}
    for user, time_s in database.execute("SELECT user, time_s FROM visits") if visit_times_s else ():
        if time_s <= modified_s and (digest := compute_digest(user, salt)) in visit_times_s:
            visit_times_s[digest].add(time_s)
    database.write_format_version(FORMAT_VERSION)
    database.execute("DROP TABLE forgotten")
    database.execute("ALTER TABLE visits RENAME TO format_1_visits")
    _complete_schema(database)
    database.execute(_COPY_FORMAT_1_VISITS)
    database.execute("DROP TABLE format_1_visits")
    database.execute("INSERT INTO head SELECT count(*) FROM visits")
    for digest, times_s in visit_times_s.items():
        bounds_s = [MIN_TIME_S - 1, *sorted(times_s), modified_s + 1]
        database.execute_many(
            "INSERT INTO forgotten VALUES (?, ?, ?, 0)",
            [(digest, low_s + 1, high_s - 1) for low_s, high_s in pairwise(bounds_s) if high_s - low_s > 1],
        )


def read_salt(database: JournalDatabase) -> bytes:
    """Return the key of the journal's digests."""
    return database.execute("SELECT value FROM about WHERE key = 'salt'").fetchone()[0]


def read_tombstones(database: JournalDatabase) -> Tombstones:
    """Return the journal's tombstones."""
    intervals = defaultdict[bytes, list[Interval]](list)
    for digest, start_s, end_s in database.execute("SELECT digest, start_s, end_s FROM forgotten"):
        intervals[digest].append((start_s, end_s))
    return Tombstones({read_salt(database): dict(intervals)})


def read_venue_updates(database: JournalDatabase, after_id: int = -1) -> dict[str, dict[str, Any]]:
    """Return the fields that `add_places` has set, by venue id, for the venues changed after `after_id`."""
    return {
        venue: {
            name: bool(value) if VENUE_COLUMN_TYPES[name] == "BOOLEAN" else value
            for name, value in zip(VENUE_FIELDS, values, strict=True)
            if value is not None
        }
        for venue, *values in database.execute(f"{_SELECT_VENUES} WHERE change_id > ?", (after_id,))
    }


def read_revisions(database: JournalDatabase) -> list[Revision]:
    """Return the revision of each updated venue field. Updates from format 1 have none until the journal is served."""
    salt = read_salt(database)
    rows = database.execute("SELECT id, venue, field, table_value FROM revisions")
    return [
        Revision(compute_digest(f"\nrevision {revision_id}", salt).hex(), venue, field, json.loads(table_value))
        for revision_id, venue, field, table_value in rows
    ]


@contextmanager
def open_journal_copy(location: Path | str) -> Iterator[JournalDatabase]:
    """Yield a snapshot of a journal in the current format. A server that is writing waits at most for a file's copy.

    Args:
        location: The path of a SQLite file, or a PostgreSQL URL as a string.

    Raises:
        UserError: If the database is not a readable journal, cannot be reached, or stays locked.
    """
    database = SqliteDatabase(location, is_copy=True) if isinstance(location, Path) else PostgresDatabase(location)
    try:
        initialize_journal(database, can_create=False)
        with database.begin_transaction(is_write=False):
            yield database
    finally:
        database.disconnect()


def read_journal(location: Path | str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a consistent snapshot of a journal's visits and venues, as source tables.

    Tombstones are not applied here but in `read_source_rows`, because they also cover the other sources.

    Args:
        location: The path of a SQLite file, or a PostgreSQL URL as a string.

    Raises:
        UserError: If the database is not a readable journal, cannot be reached, or stays locked.
    """
    with open_journal_copy(location) as database:
        visits = pd.DataFrame(database.execute(_SELECT_SOURCE_ROWS).fetchall(), columns=_SOURCE_COLUMNS)
        venues = pd.DataFrame(database.execute(_SELECT_VENUES).fetchall(), columns=["venue", *VENUE_FIELDS])
    offsets = {
        offset_min: f"{'-' if offset_min < 0 else '+'}{abs(offset_min) // 60:02}:{abs(offset_min) % 60:02}"
        for offset_min in visits["utc_offset"].unique()
    }
    return visits.assign(utc_offset=visits["utc_offset"].map(offsets)), venues
