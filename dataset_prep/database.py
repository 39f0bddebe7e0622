"""A database as a source: its URL, and the assignment of `--query` and `--places_query` to the URLs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Self
from urllib.parse import unquote

from recbole_stgcan.errors import UserError

from .urls import is_postgres_url

if TYPE_CHECKING:
    from .delimited import RawFrame

_SQLITE_PREFIX = "sqlite:///"
_HOST = r"(?:\[[^\]@/]*\]|[^:/?@,\s]*)(?::\d*)?"
# The grammar of libpq. In any other URL a part of the password could be parsed as a host or a parameter, and displayed.
_POSTGRES_LOCATION_PATTERN = re.compile(
    rf"(?:(?P<user>[^:/@]*)(?::[^/@]*)?@)?(?P<address>{_HOST}(?:,{_HOST})*(?:/[^?@]*)?)"
    r"(?:\?(?P<parameters>[\w%]+=[^&]*(?:&[\w%]+=[^&]*)*))?"
)


@dataclass(eq=False)
class DatabaseSource:
    """The result of a query, or a journal. `str` and `repr` omit the password.

    Attributes:
        url: The normalized URL, with its password.
        public_url: The URL without its password, for messages and manifests.
        query: The SQL query, or None if the database is a journal.
        frames: The rows, once they are read. They are cached, so that a dataset's hash and content are consistent.
    """

    url: str = field(repr=False)
    public_url: str
    query: str | None = field(default=None, repr=False)
    frames: list[RawFrame] | None = field(default=None, repr=False)

    @classmethod
    def from_url(cls, url: str) -> Self:
        """Parse a URL for which `is_database_url` is true. The driver in `postgresql+psycopg2://` is ignored.

        Raises:
            UserError: If the URL is malformed. The message omits it, because its password cannot be located.
        """
        location = url.partition("://")[2]
        if not is_postgres_url(url):
            if not location.startswith("/") or location == "/":
                raise UserError("Malformed SQLite URL. Expected sqlite:///RELATIVE_PATH or sqlite:////ABSOLUTE_PATH.")
            url = f"{_SQLITE_PREFIX}{Path(location[1:].partition('?')[0]).expanduser().absolute()}"
            return cls(url, url)
        if not (match := _POSTGRES_LOCATION_PATTERN.fullmatch(location)):
            raise UserError(
                "Malformed PostgreSQL URL. Expected postgresql://USER:PASSWORD@HOST:PORT/DATABASE?KEY=VALUE, with "
                "special characters percent-encoded: %40 for @, %2F for / and %26 for &."
            )
        parameters = "&".join(
            pair
            for pair in (match["parameters"] or "").split("&")
            if not re.search("password|secret|scram", unquote(pair.partition("=")[0]), re.IGNORECASE)
        )
        user = f"{match['user']}@" if match["user"] else ""
        return cls(f"postgresql://{location}", f"postgresql://{user}{match['address']}?{parameters}".removesuffix("?"))

    @property
    def sqlite_path(self) -> Path | None:
        """The absolute path of a SQLite database, or None for PostgreSQL."""
        return None if is_postgres_url(self.url) else Path(self.url.removeprefix(_SQLITE_PREFIX))

    @property
    def location(self) -> Path | str:
        """The path of a SQLite database, or the URL of a PostgreSQL database with its password."""
        return self.sqlite_path or self.url

    def __str__(self) -> str:
        return self.public_url


def find_database(sources: Sequence[object]) -> DatabaseSource | None:
    """Return the first database in `sources`, or None if there is none."""
    return next((source for source in sources if isinstance(source, DatabaseSource)), None)


def assign_query[T](sources: Sequence[T], query: str | None) -> list[T | DatabaseSource]:
    """Return `sources` with `query` assigned to the first database, unless it has one. Other databases are journals."""
    database = find_database(sources)
    if not query or not database or database.query:
        return list(sources)
    query_source = DatabaseSource(database.url, database.public_url, query)
    return [query_source if source is database else source for source in sources]
