"""Streaming of a query's result from SQLite or PostgreSQL, through SQLAlchemy, in a read-only transaction.

ADBC is not used: its SQLite driver fails on columns of mixed types, and bundles a second copy of SQLite, which can
corrupt a database that the calling process also has open.
"""

import hashlib
import os
import sqlite3
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import sqlalchemy

from recbole_stgcan.errors import UserError
from recbole_stgcan.files import hash_json

from . import archives
from .conversion import convert_to_string
from .database import DatabaseSource
from .delimited import RawFrame
from .formats import wrap_frame
from .journal import open_journal_copy, read_journal, read_revisions, read_tombstones
from .urls import redact_password

BATCH_ROWS = 10_000
CONNECT_TIMEOUT_S = 10
SQLITE_BUSY_TIMEOUT_S = 60
# Every other PostgreSQL type is read as the text that a CSV export has, so that files and databases share one parser.
_NATIVE_TYPES = {"int2", "int4", "int8", "float4", "float8", "bool", "bytea"}
# The text of a value must not depend on the defaults of the server or the role.
_POSTGRES_SETUP = """
SET TRANSACTION READ ONLY;
SET LOCAL TimeZone = 'UTC';
SET LOCAL DateStyle = 'ISO';
SET LOCAL IntervalStyle = 'postgres';
SET LOCAL extra_float_digits = 3;
SET LOCAL cursor_tuple_fraction = 1
"""


def read_database_frames(source: DatabaseSource, query_option: str, max_rows: int) -> list[RawFrame]:
    """Read the result of the query of `source`, or the visit and venue tables of a journal.

    Args:
        source: The database.
        query_option: "query" or "places_query", for error messages.
        max_rows: The number of rows beyond which the query is aborted.

    Raises:
        UserError: If the connection fails, the query is invalid or writes, or its result exceeds a size limit.
    """
    if (path := source.sqlite_path) and not path.is_file():
        raise UserError(
            f"There is no SQLite file {path}. An absolute path needs four slashes, as in sqlite:////data/visits.db."
        )
    prefix = f"Cannot connect to {source}"
    try:
        with _create_engine(source).connect() as connection:
            prefix = f"--{query_option} must be one SELECT statement, and failed on {source}"
            if source.query:
                return [wrap_frame(_fetch_rows(connection, source, query_option, max_rows))]
    except (sqlalchemy.exc.DBAPIError, UnicodeError) as error:
        driver_message = " ".join(str(getattr(error, "orig", error)).partition("\nLINE ")[0].split())
    else:
        return _read_journal_frames(source, query_option)
    # Raised outside the handler, so that the driver's exception, which may quote the URL, is not in the chain.
    raise UserError(f"{prefix}: {redact_password(driver_message, source.url).rstrip('.')}.")


def hash_database(source: DatabaseSource, raw_frames: list[RawFrame]) -> str:
    """Return the SHA-256 hash of `raw_frames`, the tables of `source`, and of a journal's deletions and revisions."""
    content: list[Any] = [_hash_rows(raw_frame.cells) for raw_frame in raw_frames]
    if not source.query:  # they also apply to other sources, so they can change a dataset without changing these rows
        with open_journal_copy(source.location) as journal:
            content += [read_tombstones(journal).to_json(), sorted(read_revisions(journal))]
    return hash_json(content)


def _hash_rows(table: pd.DataFrame) -> str:
    """Return a SHA-256 hash of the column names and rows of `table`. It ignores row order, which SQL does not fix."""
    row_hashes = np.zeros(len(table), np.uint64)
    for _, column in table.items():
        if isinstance(column.dtype, pd.ArrowDtype) and pa.types.is_list(column.dtype.pyarrow_dtype):
            column = column.map(str)
        codes, values = pd.factorize(column, use_na_sentinel=False)
        value_hashes = pd.util.hash_pandas_object(values, index=False, categorize=False).to_numpy()
        row_hashes = pd.util.hash_array(row_hashes) ^ value_hashes[codes]
    return hashlib.sha256(repr(list(table)).encode() + np.sort(row_hashes).tobytes()).hexdigest()


def _read_journal_frames(source: DatabaseSource, query_option: str) -> list[RawFrame]:
    try:
        frames = read_journal(source.location)
    except UserError as error:
        raise UserError(f"{error} To read a table of your own, pass --{query_option}='SELECT ...'.") from error
    return [RawFrame(wrap_frame(frame).cells, index_unit="row", is_journal=True) for frame in frames]


def _create_engine(source: DatabaseSource) -> sqlalchemy.Engine:
    """Return an engine that is not given the URL, so that libpq parses it, as it does for a journal."""
    create_engine = partial(sqlalchemy.create_engine, poolclass=sqlalchemy.NullPool)
    if path := source.sqlite_path:
        return create_engine("sqlite://", creator=partial(_connect_sqlite, path))
    return create_engine(
        "postgresql+psycopg://", creator=partial(_connect_postgres, source.url), use_native_hstore=False
    )


def _connect_sqlite(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(f"{path.as_uri()}?mode=ro", timeout=SQLITE_BUSY_TIMEOUT_S, uri=True)
    connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)  # ATTACH and VACUUM INTO create files even in read-only mode
    return connection


def _connect_postgres(url: str) -> Any:
    import psycopg  # SQLite does not need it
    from psycopg.types.string import TextLoader

    default_timeout_s = os.environ.get("PGCONNECT_TIMEOUT", CONNECT_TIMEOUT_S)
    timeout_s = psycopg.conninfo.conninfo_to_dict(url).get("connect_timeout", default_timeout_s)
    connection = psycopg.connect(url, connect_timeout=timeout_s, client_encoding="utf8")
    for type_info in connection.adapters.types:
        if type_info.name not in _NATIVE_TYPES:
            connection.adapters.register_loader(type_info.oid, TextLoader)
    return connection


def _fetch_rows(
    connection: sqlalchemy.Connection, source: DatabaseSource, query_option: str, max_rows: int
) -> pd.DataFrame:
    """Fetch the result in batches. Both drivers reject a second statement, and the transaction is never committed."""
    if not source.sqlite_path:
        connection.exec_driver_sql(_POSTGRES_SETUP)
    execution_options = {"stream_results": True, "no_parameters": True}  # a server-side cursor; "%" is literal
    with closing(connection.exec_driver_sql(source.query or "", execution_options=execution_options)) as result:
        if not result.returns_rows:
            raise UserError(f"--{query_option} must be one SELECT statement, but it returns no table.")
        names = list(result.keys())
        batches = []
        row_count = 0
        size_bytes = 0
        for rows in result.partitions(BATCH_ROWS):
            batches.append(list(map(_convert_to_array, zip(*rows, strict=True))))
            row_count += len(rows)
            size_bytes += sum(array.nbytes for array in batches[-1])
            if row_count > max_rows or size_bytes > archives.MAX_BYTES:
                raise UserError(
                    f"The result of --{query_option} exceeds the limit of {max_rows:,} rows or "
                    f"{archives.MAX_BYTES / 1e9:g} GB. Select one region or period with WHERE."
                )
    columns = [_concatenate_arrays([batch[index] for batch in batches]) for index in range(len(names))]
    return pa.table(columns, names).to_pandas(types_mapper=pd.ArrowDtype)


def _convert_to_array(values: Sequence[Any]) -> pa.Array:
    """Convert one batch of a column. A SQLite column may mix types, and then each value becomes a string."""
    with suppress(pa.ArrowException, OverflowError):
        return pa.array(values)
    return pa.array([None if value is None else _format_value(value) for value in values], pa.string())


def _format_value(value: Any) -> str:
    try:
        return convert_to_string(value)
    except UnicodeDecodeError:  # binary data, such as an image
        return value.hex()


def _concatenate_arrays(arrays: list[pa.Array]) -> pa.ChunkedArray:
    """Concatenate the batches of a column, whose types were inferred separately."""
    if not arrays:
        return pa.chunked_array([], pa.string())
    with suppress(pa.ArrowException):  # raised if the types have no lossless common type
        tables = [pa.table({"values": array}) for array in arrays]
        values = pa.concat_tables(tables, promote_options="permissive")["values"]
        return values.cast(pa.string()) if pa.types.is_null(values.type) else values
    return pa.chunked_array([list(map(_format_value, array.to_pylist())) for array in arrays], pa.string())
