"""The connections to a journal's database. They hide the differences between SQLite and PostgreSQL."""

import sqlite3
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from itertools import batched
from pathlib import Path
from typing import Any

from recbole_stgcan.errors import StorageError, UnavailableError, UserError

from .urls import redact_password

APPLICATION_ID = 0x53544743
BUSY_TIMEOUT_S = 60
MAX_STATEMENT_PARAMETERS = 10_000

# A URL's own parameters take precedence. The TCP options detect a host that disappears without closing the connection.
_CONNECTION_DEFAULTS = {
    "application_name": "stgcan",
    "connect_timeout": 2,
    "keepalives_idle": 2,
    "keepalives_interval": 1,
    "tcp_user_timeout": 5000,
}
# The idle timeout releases the write lock of a replica that hangs within a transaction.
_SESSION_SETUP = f"""
SET search_path TO stgcan;
SET client_encoding TO UTF8;
SET lock_timeout TO '10s';
SET idle_in_transaction_session_timeout TO '{BUSY_TIMEOUT_S}s';
SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'
"""
_DISK_FULL_SQLSTATE = "53100"


class JournalDatabase(ABC):
    """A connection that is opened on demand. One thread at a time may use it. Statements use `?` as the placeholder.

    Attributes:
        label: The absolute path, or the URL without its password.
        key_type: The SQL type of a 64-bit primary key.
    """

    label: str
    key_type: str
    _begin_read: str
    _begin_write: str

    def __init__(self) -> None:
        self._connection: Any = None
        self._is_in_transaction = False

    def execute(self, statement: str, parameters: Sequence[Any] = ()) -> Any:
        """Run `statement`, and return its cursor."""
        self._connection = self._connection or self._connect()
        return self._connection.execute(self._adapt_statement(statement), parameters)

    def execute_many(self, statement: str, rows: Sequence[Sequence[Any]]) -> None:
        """Run `statement` for each of `rows`, within a transaction."""
        if rows:
            self._connection.cursor().executemany(self._adapt_statement(statement), rows)

    def execute_for_keys(self, prefix: str, keys: Sequence[Any], suffix: str = "") -> list[tuple]:
        """Run `prefix IN (keys) suffix` in as few statements as possible, and return their rows, if any."""
        rows: list[tuple] = []
        for chunk in batched(keys, MAX_STATEMENT_PARAMETERS, strict=False):
            cursor = self.execute(f"{prefix} IN ({', '.join('?' * len(chunk))}) {suffix}", chunk)
            rows += cursor.fetchall() if cursor.description else []
        return rows

    @contextmanager
    def begin_transaction(self, is_write: bool) -> Iterator[None]:
        """Run the block in a transaction, unless one is open. A write excludes all others; a read sees one snapshot.

        Raises:
            UnavailableError: If the database cannot be reached. The transaction may still have been committed.
            StorageError: If it reports another error.
        """
        if self._is_in_transaction:
            yield
            return
        with self.translate_errors("write to" if is_write else "read"):
            try:
                self.execute(self._begin_write if is_write else self._begin_read)
                self._is_in_transaction = True
                yield
                self._connection.commit()
            except BaseException:
                self._roll_back()
                raise
            finally:
                self._is_in_transaction = False

    def disconnect(self) -> None:
        """Close the connection. The next statement opens another."""
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    @abstractmethod
    def translate_errors(self, action: str) -> AbstractContextManager[None]:
        """Translate the driver's exceptions in the block into `StorageError`, with `action` as the verb."""

    @abstractmethod
    def read_format_version(self) -> int | None:
        """Return the journal's format; None if the database is empty, and 0 if it holds something else."""

    @abstractmethod
    def write_format_version(self, version: int) -> None:
        """Mark the database as a journal of the format `version`, before its tables are created."""

    @abstractmethod
    def vacuum(self) -> None:
        """Reclaim the space of deleted rows, outside a transaction."""

    @abstractmethod
    def _connect(self) -> Any:
        """Return a new connection that opens no implicit transaction."""

    def _adapt_statement(self, statement: str) -> str:
        return statement

    def _roll_back(self) -> None:
        if self._connection:
            try:
                self._connection.rollback()
            except Exception:  # closing the connection has the same effect, and the caller raises the original error
                self.disconnect()


class SqliteDatabase(JournalDatabase):
    """The existing SQLite file `path`; or if `is_copy`, an in-memory copy of it, which is made on the first use."""

    key_type = "INTEGER"
    _begin_read = "BEGIN"
    _begin_write = "BEGIN IMMEDIATE"

    def __init__(self, path: Path, is_copy: bool = False) -> None:
        super().__init__()
        self.label = str(path.absolute())
        self.path = path.resolve()
        self._is_copy = is_copy

    @contextmanager
    def translate_errors(self, action: str) -> Iterator[None]:
        """Translate SQLite's and the file system's errors."""
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            message = f"Cannot {'read' if self._is_copy else action} the journal {self.label}: {error}."
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                raise UnavailableError(f"{message} The timeout is {BUSY_TIMEOUT_S} s.") from error
            hint = "If it is compressed, unpack it." if self._is_copy else "Check the file and its disk."
            raise StorageError(f"{message} {hint}") from error

    def read_format_version(self) -> int | None:
        """Read the version from the file's header."""
        if not self.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
            return None
        is_journal = self.execute("PRAGMA application_id").fetchone()[0] == APPLICATION_ID
        return self.execute("PRAGMA user_version").fetchone()[0] if is_journal else 0

    def write_format_version(self, version: int) -> None:
        """Write the version to the file's header."""
        self.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        self.execute(f"PRAGMA user_version = {version}")

    def vacuum(self) -> None:
        """Rewrite the file. Deleted rows are overwritten, but moving a row between pages may have left a copy."""
        self.execute("VACUUM")

    def _connect(self) -> sqlite3.Connection:
        # Never read-only, since the incomplete transaction of a killed server must first be rolled back.
        uri = f"{self.path.as_uri()}?mode=rw"
        connection = sqlite3.connect(
            uri, timeout=BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False, uri=True
        )
        try:
            if not self._is_copy:
                connection.executescript("PRAGMA secure_delete = ON; PRAGMA synchronous = FULL")
                # Without a write-ahead log the single file is always complete, so a copy of it loses nothing.
                if connection.execute("PRAGMA application_id").fetchone()[0] == APPLICATION_ID:
                    connection.execute("PRAGMA journal_mode = TRUNCATE")
                return connection
            # backup() retries a locked file forever, so a query, which has the timeout, acquires the read lock.
            connection.execute("BEGIN")
            connection.execute("SELECT count(*) FROM sqlite_master").fetchone()
        except sqlite3.Error:
            connection.close()
            raise
        copy = sqlite3.connect(":memory:", isolation_level=None)
        with closing(connection):
            connection.backup(copy)
        return copy


class PostgresDatabase(JournalDatabase):
    """The schema `stgcan` of the PostgreSQL database at `url`.

    Raises:
        UserError: If `url` is malformed.
    """

    key_type = "BIGINT"
    _begin_read = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
    # At this isolation level, each statement after the lock sees all that its previous holder committed.
    _begin_write = f"BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock({APPLICATION_ID})"

    def __init__(self, url: str) -> None:
        import psycopg

        super().__init__()
        self.label = redact_password(url)
        self._url = url
        self._driver = psycopg
        self._next_attempt_s = 0.0
        parameters = {}
        with suppress(psycopg.Error, UnicodeError):  # the driver's message would quote a part of the URL
            parameters = psycopg.conninfo.conninfo_to_dict(f"postgresql://{url.partition('://')[2]}")
        # An unescaped delimiter moves a part of the password to one of these fields, which error messages contain.
        if not parameters or any("@" in str(parameters.get(name)) for name in ("host", "port", "dbname")):
            raise UserError(
                f"The journal URL {self.label} is malformed. Expected postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
                "with special characters percent-encoded."
            )
        self._parameters: dict[str, Any] = _CONNECTION_DEFAULTS | parameters

    def execute(self, statement: str, parameters: Sequence[Any] = ()) -> Any:
        """Run `statement`. Outside a transaction it changes no row, so it is repeated if the connection was lost."""
        if self._connection and not self._is_in_transaction:
            try:
                return super().execute(statement, parameters)
            except self._driver.Error:
                if not self._connection.closed:
                    raise
                self.disconnect()
        return super().execute(statement, parameters)

    @contextmanager
    def translate_errors(self, action: str) -> Iterator[None]:
        """Translate psycopg's errors. They are not chained, since their details can hold a password or a row."""
        driver = self._driver
        try:
            yield
        except driver.Error as error:
            cause = redact_password(str(error), self._url).partition("\n")[0].rstrip(".")
            is_transient = error.sqlstate != _DISK_FULL_SQLSTATE and isinstance(
                error,
                driver.OperationalError
                | driver.errors.IdleInTransactionSessionTimeout
                | driver.errors.ReadOnlySqlTransaction,
            )
            if is_transient:
                self.disconnect()  # after a failover, the URL may lead to another server
            error_type = UnavailableError if is_transient else StorageError
            raise error_type(f"Cannot {action} the journal {self.label}: {cause}.") from None

    def read_format_version(self) -> int | None:
        """Read the version from the table `journal_format`."""
        query = "SELECT tablename FROM pg_catalog.pg_tables WHERE schemaname = 'stgcan'"
        if not (tables := self.execute(query).fetchall()):
            return None
        return self.execute("SELECT version FROM journal_format").fetchone()[0] if ("journal_format",) in tables else 0

    def write_format_version(self, version: int) -> None:
        """Create the schema, unless an administrator has, and the table `journal_format`."""
        if not self.execute("SELECT to_regnamespace('stgcan')").fetchone()[0]:
            self.execute("CREATE SCHEMA stgcan")
        self.execute(f"CREATE TABLE journal_format AS SELECT {version} AS version")

    def vacuum(self) -> None:
        """Free the deleted rows. `VACUUM FULL` would block every replica."""
        self.execute("VACUUM (SKIP_LOCKED) visits, places, revisions, about")

    def _connect(self) -> Any:
        start_s = time.monotonic()
        if start_s < self._next_attempt_s:  # otherwise each queued write would wait for its own timeout
            raise self._driver.OperationalError("the last connection attempt timed out")
        try:
            connection = self._driver.connect(autocommit=True, **self._parameters)
        except self._driver.errors.ConnectionTimeout:
            self._next_attempt_s = 2 * time.monotonic() - start_s
            raise
        connection.execute(_SESSION_SETUP)
        return connection

    def _adapt_statement(self, statement: str) -> str:
        return statement.replace("?", "%s")
