"""Validation of the keys of records (dicts), so that an unknown key never goes unnoticed.

Unused keys are removed before a DataFrame is built, because its size is the row count times the distinct key count.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import pandas as pd

from recbole_stgcan.errors import UserError, format_suggestion

from .columns import VENUE_ALIASES, VISIT_ALIASES, count_known_columns, map_columns, normalize_column_name
from .geometry import GEOMETRY_SAMPLE_ROWS, find_geojson_columns, is_geometry
from .nesting import Record, flatten_records

MAX_RECOGNIZED_KEYS = 100
MAX_LISTED_KEYS = 20
REQUIRED_VISIT_FIELDS = {"user", "venue", "time"}
UNUSED_VISIT_FIELDS = {"split", "trajectory", "name"}
_CANONICAL_KEYS = {*REQUIRED_VISIT_FIELDS, "latitude", "longitude"}
_VENUE_ATTRIBUTES = ("latitude", "longitude", "category", "name", "public", "private", "closed", "opening_hours")
_AMBIGUOUS_VENUE_KEYS = {"open", "status"}  # in a live update, these may describe the current hour and not a closure


def convert_to_records(source: object) -> list[Record] | None:
    """Return `source` as flat records, or None unless it is one record (a dict or Series) or a list of them."""
    if isinstance(source, Mapping | pd.Series) and any(map(pd.api.types.is_scalar, dict(source).values())):
        return flatten_records([dict(source)])
    is_record_list = isinstance(source, list | tuple) and all(isinstance(record, Mapping) for record in source)
    return flatten_records(source) if is_record_list else None  # type: ignore[arg-type]


def is_blank(value: object) -> bool:
    """Return whether a value is missing, an empty list, or a string of whitespace only."""
    if isinstance(value, list):
        return not value
    return not value.strip() if isinstance(value, str) else pd.isna(value) is True


def select_visit_keys(records: Sequence[Record], columns: Mapping[str, str]) -> tuple[Sequence[Record], list[str]]:
    """Remove the keys that do not contribute to a visit, in time linear in the size of `records`.

    Args:
        records: The visits.
        columns: The configured key of each field, which takes precedence over the column aliases.

    Returns:
        The records without those keys, and the removed keys in order of first occurrence.

    Raises:
        UserError: Several keys match one field, or more than `MAX_RECOGNIZED_KEYS` keys match some field.
    """
    keys = _collect_keys(records)
    fields, used_keys = _find_used_keys(records, keys, columns, is_venue_table=False)
    # A canonical key keeps its meaning even if `columns` assigns its field to another key.
    ignored_keys = [key for key in keys if key not in used_keys and key not in _CANONICAL_KEYS]
    if not fields >= REQUIRED_VISIT_FIELDS:
        del ignored_keys[:MAX_LISTED_KEYS]  # the reader lists these in its error, as one is probably misspelt
    if ignored_keys:
        removed_keys = set(ignored_keys)
        records = [{key: value for key, value in record.items() if key not in removed_keys} for record in records]
    return records, list(map(str, ignored_keys))


def validate_venue_keys(records: Sequence[Record], columns: Mapping[str, str]) -> None:
    """Verify that every key of the venue records is used, and that every record sets an attribute.

    Args:
        records: The venues.
        columns: The configured key of each field, which takes precedence over the column aliases.

    Raises:
        UserError: A key is unknown or ambiguous, or a record has no value other than its id.
    """
    columns = {**columns, "venue": columns["place"]} if "place" in columns else columns
    used_keys = _find_used_keys(records, _collect_keys(records), columns, is_venue_table=True)[1]
    used_keys -= _AMBIGUOUS_VENUE_KEYS.difference(columns.values())
    attributes = ", ".join(_VENUE_ATTRIBUTES)
    for row_number, record in enumerate(records, 1):
        if unknown_keys := [str(key)[:100] for key in record if key not in used_keys]:
            raise UserError(
                f"Unknown key {unknown_keys[0]!r} in row {row_number}."
                f"{format_suggestion(unknown_keys[0], ('venue', *_VENUE_ATTRIBUTES))} "
                f"The valid keys are venue, {attributes}."
            )
        if sum(not is_blank(value) for value in record.values()) < 2:
            raise UserError(f"Invalid row {row_number}: it must have a venue and a value for one of {attributes}.")


def format_keys(keys: Sequence[str]) -> str:
    """Return the first `MAX_LISTED_KEYS` keys, quoted and comma-separated, for a log message."""
    listed_keys = ", ".join(repr(key[:30]) for key in keys[:MAX_LISTED_KEYS])
    return f"{listed_keys}, ..." if len(keys) > MAX_LISTED_KEYS else listed_keys


def _collect_keys(records: Iterable[Record]) -> list:
    return list(dict.fromkeys(key for record in records for key in record))


def _find_used_keys(
    records: Sequence[Record], keys: list, columns: Mapping[str, str], is_venue_table: bool
) -> tuple[frozenset[str], set]:
    """Return the fields that the records have, and the keys that the table reader would consult."""
    # A column number from the dataset's configuration does not apply to records, which have named keys.
    columns = {field: name for field, name in columns.items() if not name.isdecimal() or name in map(str, keys)}
    configured_names = {normalize_column_name(name) for name in columns.values()}
    geometry_keys, geojson_type_keys = _find_geometry_keys(records[:GEOMETRY_SAMPLE_ROWS])
    recognized_keys = tuple(
        key
        for key in keys
        if normalize_column_name(str(key)) in configured_names
        or (count_known_columns([str(key)], {}) and key not in geojson_type_keys)
    )
    if (key_count := len(recognized_keys) + len(geometry_keys)) > MAX_RECOGNIZED_KEYS:
        raise UserError(f"The rows name their fields with {key_count:,} different keys. Use one key for each field.")
    fields, matched_keys = _match_keys(recognized_keys, tuple(columns.items()), is_venue_table)
    return fields, geometry_keys | matched_keys


def _find_geometry_keys(records: Sequence[Record]) -> tuple[set, set]:
    """Return the keys from which the table reader would detect a geometry, and the keys of GeoJSON type names."""
    samples = defaultdict[Any, list](list)
    for record in records:
        for key, value in record.items():
            samples[key].append(value)
    geojson_columns = find_geojson_columns({key: values for key, values in samples.items() if isinstance(key, str)})
    geometry_keys = {
        key
        for key, values in samples.items()
        if any(isinstance(value, str | bytes) and is_geometry(value) for value in values)
    }
    geometry_keys.update(key for pair in geojson_columns.items() if pair[1] for key in pair)
    return geometry_keys, set(geojson_columns)


@lru_cache(maxsize=64)
def _match_keys(
    keys: tuple, columns: tuple[tuple[str, str], ...], is_venue_table: bool
) -> tuple[frozenset[str], frozenset]:
    """Return the fields that `keys` provide, and the keys that provide a field or compete for one."""
    aliases = VENUE_ALIASES if is_venue_table else VISIT_ALIASES
    configured_keys = {field: name for field, name in columns if field in aliases or field == "point"}
    mapping = map_columns("the table", list(map(str, keys)), configured_keys, aliases)
    fields = frozenset(field for field in mapping.column_indices if is_venue_table or field not in UNUSED_VISIT_FIELDS)
    indices = [mapping.column_indices[field] for field in fields]
    for field in fields & mapping.ambiguous_columns.keys():
        if field != "time" or not mapping.has_preferred_name[field]:  # `created_at` beside `time` is not ambiguous
            indices += mapping.ambiguous_columns[field]
    return fields, frozenset(keys[index] for index in indices)
