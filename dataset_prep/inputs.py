"""Normalization of the accepted forms of visit and venue input: paths, database URLs, DataFrames and records."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recbole_stgcan.errors import UserError

from .archives import is_source_present
from .database import DatabaseSource, assign_query, find_database
from .options import PrepareOptions
from .urls import is_database_url, redact_password

if TYPE_CHECKING:
    import pandas as pd

    type Source = Path | DatabaseSource | pd.DataFrame
    type Records = str | os.PathLike | pd.DataFrame | Mapping[str, Any] | Sequence[Any]
else:  # annotations that are evaluated at run time must not need pandas
    Source = Records = Any

_CONNECTION_STRING_PATTERN = re.compile(r"(?i)\w\w:/|password ?=")


def normalize_sources(records: Records | None) -> list[Source]:
    """Convert user input to a list of paths, databases and DataFrames.

    Args:
        records: A path, a database URL, a DataFrame, a list of those, one record, a list of records, a dict of
            columns, or None.

    Raises:
        UserError: If a path is empty, a URL is malformed or unsupported, or `records` has none of those forms.
    """
    if records is None:
        return []
    if isinstance(records, DatabaseSource):
        return [records]
    if is_database_url(records):
        return [DatabaseSource.from_url(str(records))]
    if isinstance(records, str | os.PathLike):
        if not os.fspath(records):
            raise UserError("The path of a source is empty. Pass a file, a directory or a glob pattern.")
        path = Path(records).expanduser()
        if _CONNECTION_STRING_PATTERN.search(os.fspath(records)) and not is_source_present(path):
            raise UserError(
                f"{redact_password(os.fspath(records))} is neither a file nor a supported URL. "
                "Pass a database as a string that starts with postgresql:// or sqlite:///."
            )
        return [path]
    if (
        isinstance(records, list | tuple)
        and records
        and all(isinstance(item, str | os.PathLike | DatabaseSource) or hasattr(item, "columns") for item in records)
    ):
        return [source for item in records for source in normalize_sources(item)]

    import pandas as pd  # slow to import, and paths do not need it

    if isinstance(records, pd.DataFrame):
        return [records]
    if isinstance(records, Mapping | pd.Series) and any(map(pd.api.types.is_scalar, dict(records).values())):
        records = [dict(records)]
    try:
        return [pd.DataFrame(records, dtype=object)]  # with inferred dtypes, one missing id makes the others floats
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(f"Expected a path, a DataFrame or a list of dicts, got {type(records).__name__}.") from error


def resolve_sources(
    source: Records | None, venue_source: Records | None, options: PrepareOptions
) -> tuple[list[Source], list[Source]]:
    """Normalize the sources of a dataset, and assign the queries in `options` to their databases.

    Args:
        source: The visits. `options.query` applies to the first database, and any other database is a journal.
        venue_source: The venue tables. `options.places_query` applies to the first database, or else to that of
            `source`.
        options: The read options.

    Returns:
        The sources of visits, and the sources of venue tables.

    Raises:
        UserError: If a source is invalid, or a query has no database.
    """
    sources = assign_query(normalize_sources(source), options.query)
    venue_sources = normalize_sources(venue_source)
    database = find_database(sources)
    hint = "postgresql://USER@HOST/DATABASE or sqlite:///PATH"
    if options.query and not database:
        raise UserError(f"--query requires a database URL in --source: {hint}.")
    if options.places_query and not find_database(venue_sources):
        if not database:
            raise UserError(f"--places_query requires a database URL in --source or --places: {hint}.")
        venue_sources.insert(0, DatabaseSource(database.url, database.public_url))
    return sources, assign_query(venue_sources, options.places_query)


def format_source_name(source: Source) -> str:
    """Return the file name of `source`, its URL without the password, or "the DataFrame"."""
    if isinstance(source, DatabaseSource):
        return (source.sqlite_path.name if source.sqlite_path else source.public_url).partition("?")[0]
    return source.name if isinstance(source, Path) else "the DataFrame"
