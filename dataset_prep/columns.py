"""Mapping of a table's columns to fields, such as user, venue and time. `--column` calls a field a role."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from recbole_stgcan.errors import UserError

# For each field, regular expressions for its normalized column names, in order of preference. Two columns that match
# the same expression are ambiguous.
type ColumnAliases = Mapping[str, tuple[str, ...]]
_VENUE_PREFIX = "(?:venue|poi|place|location|store|shop)"
_NESTED_POSITION_PREFIX = f"{_VENUE_PREFIX}?(?:location|coordinates|geometrylocation)"  # as in venue.location.lat
_VENUE_NAME = f"{_VENUE_PREFIX}name"
VISIT_ALIASES: ColumnAliases = {
    "user": (
        "userid",
        "uid|(?:customer|person|visitor|member|client|account)id",
        "user|username|customer|person|visitor|member|client",
        "deviceid",
    ),
    "venue": (
        "(?:venue|poi|place|location|loc|spot)id",
        "(?:item|business|store|shop)id",
        "venue|poi|place|location|spot|item|store|shop",
        _VENUE_NAME,
    ),
    "time": (
        "utctimestamp|utctime|timestamputc|timeutc|datetimeutc|utcdatetime",
        "timestamp|datetime|checkintime|checkinat|checkedinat|visittime|visitedat|eventtime|unixtime|timestampms",
        "time|ts|epoch",
        "localtime|localtimestamp|localdatetime|timeofday|utctimeoffset",
        "arrivaltime|arrivedat|starttime|startedat|createdat|when",
    ),
    "latitude": (f"{_VENUE_PREFIX}?(?:latitude|lat)", f"{_NESTED_POSITION_PREFIX}(?:latitude|lat)"),
    "longitude": (
        f"{_VENUE_PREFIX}?(?:longitude|lon|lng|long)",
        f"{_NESTED_POSITION_PREFIX}(?:longitude|lon|lng|long)",
    ),
    "category": (
        f"{_VENUE_PREFIX}?(?:category|categoryname|catname)",
        rf"{_VENUE_PREFIX}type|{_VENUE_PREFIX}?(?:categories|(?:main|primary|top|sub|parent)?category(?:name|level|l)?\d?)",
        f"{_VENUE_PREFIX}?(?:categoryid|catid)",
    ),
    "categories": (f"{_VENUE_PREFIX}?categories",),  # all categories, if another column has the primary one
    "name": (_VENUE_NAME,),  # a bare `name` may be the user's name
    "date": ("date|checkindate|visitdate|localdate",),
    "offset": ("utcoffset|timezoneoffset|tzoffset|utcoffsetminutes|offsetminutes", "timezone|tz"),
    "split": ("split",),
    "trajectory": ("trajectoryid|trajectory|trajid",),
    "repeats": ("clicktimes|numrepeat",),  # the visit count in RecBole's merged files
}
VENUE_ALIASES: ColumnAliases = {
    "venue": (*VISIT_ALIASES["venue"][:3], "id", _VENUE_NAME),
    **{field: VISIT_ALIASES[field] for field in ("latitude", "longitude", "category", "categories")},
    "name": (f"name|{_VENUE_NAME}", "title"),
    "public": ("public|ispublic",),
    "private": ("private|isprivate",),
    "closed": (
        f"{_VENUE_PREFIX}?(?:is)?closed(?:flag)?",
        "(?:is)?(?:permanentlyclosed|closedpermanently|closeddown|deleted)",
    ),
    "open": (f"{_VENUE_PREFIX}?(?:isopen|open|openflag|stillopen)", "(?:is)?(?:active|operational|inbusiness)"),
    "status": (f"(?:business|operating|operational|{_VENUE_PREFIX})status", "status"),
    "closing_date": ("dateclosed|closed(?:at|on|since)|(?:closed?|closing|closure)date|dateofclosure", "deletedat"),
    "opening_hours": ("openinghours",),
}
_ANY_ALIAS_PATTERN = re.compile(
    "|".join(group for aliases in (VISIT_ALIASES, VENUE_ALIASES) for groups in aliases.values() for group in groups)
)
# Columns that commonly accompany a field's column, and so do not make that field ambiguous.
_AUXILIARY_PATTERN = re.compile(
    f"username|id|title|{_VENUE_NAME}|{VISIT_ALIASES['category'][-1]}|{VISIT_ALIASES['offset'][-1]}"
)


@dataclass
class ColumnMapping:
    """The columns of a table's fields.

    Attributes:
        column_indices: The column index of each mapped field.
        ambiguous_columns: For each ambiguous field, the indices of the other columns that match one of its aliases.
        has_preferred_name: For each detected field, whether its column has its own name or a first-choice alias.
    """

    column_indices: dict[str, int]
    ambiguous_columns: dict[str, list[int]]
    has_preferred_name: dict[str, bool]


@lru_cache(maxsize=1024)
def normalize_column_name(name: str) -> str:
    """Return the column name `name` case-folded and without spaces, punctuation or RecBole's `:type` suffix."""
    return re.sub(r":(token|float)(_seq)?$|[\W_]", "", name.strip().casefold())


def count_known_columns(header: Sequence[str], overrides: Mapping[str, str]) -> int:
    """Return the number of distinct names in `header` that are an alias or a column name in `overrides`."""
    override_names = {normalize_column_name(name) for name in overrides.values() if not name.isdecimal()}
    names = set(map(normalize_column_name, header)) - {""}
    return sum(name in override_names or bool(_ANY_ALIAS_PATTERN.fullmatch(name)) for name in names)


def find_column_index(label: str, header: Sequence[str], name: str) -> int | None:
    """Return the zero-based index of a column, or None if there is no such column.

    Args:
        label: The name of the table in messages.
        header: The column names.
        name: The column's exact name, else its normalized name, else its one-based number.

    Raises:
        UserError: If several columns have that name.
    """
    exact_matches = [index for index, cell in enumerate(header) if cell.strip() == name]
    matches = exact_matches or [
        index for index, cell in enumerate(header) if normalize_column_name(cell) == normalize_column_name(name) != ""
    ]
    if len(matches) > 1:
        raise UserError(f"{label} has {len(matches)} columns named {name}. Pass the column's number, counted from 1.")
    if matches:
        return matches[0]
    return int(name) - 1 if name.isdecimal() and 1 <= int(name) <= len(header) else None


def map_columns(
    label: str, header: Sequence[str], overrides: Mapping[str, str], aliases: ColumnAliases
) -> ColumnMapping:
    """Map the columns in `header` to fields.

    Args:
        label: The name of the table in messages.
        header: The column names.
        overrides: A column name or number for some fields, which takes precedence if the table has that column. An
            empty string disables the field.
        aliases: The recognized column names of each field.

    Returns:
        The mapping. A date column is mapped to "time" if there is no time column.

    Raises:
        UserError: If two columns match equally preferred aliases of one field.
    """
    indices = {
        field: index
        for field, name in overrides.items()
        if name and (index := find_column_index(label, header, name)) is not None
    }
    mapping = ColumnMapping(indices, {}, {})
    for field, patterns in aliases.items():
        if field in indices or overrides.get(field) == "" or (field == "categories" and "category" not in indices):
            continue
        unmapped = {
            index: normalize_column_name(name) for index, name in enumerate(header) if index not in indices.values()
        }
        matches = [[index for index, name in unmapped.items() if re.fullmatch(pattern, name)] for pattern in patterns]
        if not (best_matches := next(filter(None, matches), [])):
            continue
        if len(best_matches) > 1 and field != "name":
            raise build_ambiguity_error(label, field, [header[index] for index in best_matches])
        indices[field] = best_matches[0]
        mapping.has_preferred_name[field] = bool(matches[0]) or unmapped[indices[field]] == field
        candidates = {
            index for group in matches for index in group if not _AUXILIARY_PATTERN.fullmatch(unmapped[index])
        }
        if alternatives := sorted(candidates - {indices[field]}):
            mapping.ambiguous_columns[field] = alternatives
    if "time" not in indices and "date" in indices:
        indices["time"] = indices.pop("date")
    return mapping


def build_ambiguity_error(label: str, field: str, names: Sequence[str]) -> UserError:
    """Return the error for the table `label`, in which each of the columns `names` matches `field`."""
    return UserError(
        f"In {label}, {' and '.join(names)} could each be the {field}. Select one with --column={field}=NAME."
    )


def describe_columns(header: Sequence[str]) -> str:
    """Return a sentence for an error message that lists the first 20 names of `header`, or reports that it has none."""
    if not any(header):
        return f"It has no header line: count its {len(header)} columns from 1, as in --column=user=1 --column=venue=2."
    names = ", ".join(repr(name[:30]) for name in header[:20])
    return f"Its columns are {names}{', ...' if len(header) > 20 else ''}."
