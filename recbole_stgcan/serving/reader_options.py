"""The reader options that apply to each kind of table, so that an option with no effect is rejected."""

import os
from collections.abc import Iterable, Set
from typing import Any

from recbole_stgcan.dataset_prep.inputs import Records
from recbole_stgcan.dataset_prep.options import QUERY_OPTIONS, PrepareOptions
from recbole_stgcan.dataset_prep.urls import is_database_url
from recbole_stgcan.errors import UserError

VENUE_OPTIONS = frozenset({"column", "encoding", "places_query"})
VISIT_OPTIONS = VENUE_OPTIONS | {"query", "timezone", "clock", "date_order", "max_dropped_share"}


def parse_reader_options(method: str, values: dict[str, Any], names: Set[str], records: Records) -> PrepareOptions:
    """Parse the reader options that were passed to a method.

    Args:
        method: The method's name, for error messages.
        values: The options' values, by name.
        names: The names of the options that the method supports.
        records: The rows that the options apply to.

    Raises:
        UserError: If an option is unknown or invalid, or has no effect on `records`.
    """
    options = PrepareOptions.parse_strict(method, values)
    reject_unused_options(method, options.get_explicit_values(), select_applicable_options(names, records))
    return options


def select_applicable_options(names: Set[str], records: Records) -> set[str]:
    """Return those of the option `names` that can affect `records`. A file has an encoding, and a database a query."""
    sources = records if isinstance(records, list | tuple) else [records]
    locations = [source for source in sources if isinstance(source, str | os.PathLike)]
    applicable = set(names) - {"encoding"} if all(map(is_database_url, locations)) else set(names)
    return applicable if any(map(is_database_url, locations)) else applicable - QUERY_OPTIONS


def reject_unused_options(target: str, names: Iterable[str], applicable: Set[str]) -> None:
    """Raise a `UserError` that names the options in `names` that are not `applicable` to `target`."""
    if unused := [f"--{name}" for name in names if name not in applicable]:
        valid = ", ".join(sorted(applicable)) or "none"
        raise UserError(f"{', '.join(unused)} has no effect on {target}. Reader options that apply: {valid}.")
