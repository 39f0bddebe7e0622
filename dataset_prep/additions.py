"""Readers for visits and venues that are added to an existing dataset. They apply the same rules as `prepare`."""

import logging
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from recbole_stgcan.errors import UserError

from .atomic import COLUMNS, COORDINATE_COLUMNS
from .clean import convert_rows_to_utc, fill_utc_offsets, find_earliest_attributes
from .columns import describe_columns
from .inputs import Records, Source, normalize_sources
from .nesting import Record, flatten_records
from .options import PrepareOptions
from .record_keys import (
    UNUSED_VISIT_FIELDS,
    convert_to_records,
    format_keys,
    select_visit_keys,
    validate_venue_keys,
)
from .records import MAX_FAST_PATH_RECORDS, PositionLookup, VisitRecord, parse_records_fast
from .rows import has_valid_coordinates, parse_rows
from .source import read_tables
from .tables import RawTable
from .timezones import find_timezones, get_utc_offsets
from .validation import validate_offset_signs
from .venues import parse_venue_table

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class VisitBatch:
    """Parsed visits in source order. Duplicates are kept, no frequency filter applies, and stays are not merged.

    Attributes:
        visits: The valid rows.
        row_count: The number of non-empty rows, including the dropped ones.
        format_row_location: Formats the location in the source, such as "row 3", of the visit at an index.
    """

    visits: list[VisitRecord]
    row_count: int
    format_row_location: Callable[[int], str]


def read_visits(
    source: Records,
    options: PrepareOptions,
    get_position: PositionLookup,
    dataset_columns: Mapping[str, str] | None = None,
    expects_dates: bool = False,
) -> VisitBatch:
    """Read visits, through the fast path if possible, and log a warning that names any ignored keys or columns.

    Args:
        source: Paths, DataFrames, one dict or a list of dicts.
        options: The read options.
        get_position: Returns the position of a known venue, which determines its time zone.
        dataset_columns: The dataset's column name for each field. It applies if `source` has that column.
        expects_dates: Whether the dataset's times are dates, in which case midnight UTC is a local date too.

    Returns:
        The parsed visits.

    Raises:
        UserError: A required column is missing or ambiguous, too many rows are invalid, or the UTC offsets have the
            reverse sign.
    """
    named_columns = {field: name for field, name in (dataset_columns or {}).items() if not name.isdecimal()}
    records = _convert_small_table(source) if isinstance(source, pd.DataFrame) else convert_to_records(source)
    if records is not None and not _has_column_numbers(options):
        visit_records, ignored_keys = select_visit_keys(records, {**(dataset_columns or {}), **(options.column or {})})
        visits = parse_records_fast(visit_records, options, get_position, named_columns, expects_dates)
        # A DataFrame reaches the table reader unchanged, to keep its dtypes; that reader logs the ignored columns.
        if visits is not None or not isinstance(source, pd.DataFrame):
            source = visit_records
            if ignored_keys:
                logger.warning("Ignored the keys %s: each row counts as a visit.", format_keys(ignored_keys))
        if visits is not None:
            return VisitBatch(visits, len(visits), lambda index: f"row {index + 1}")
    return read_visit_tables(source, options, get_position, dataset_columns, expects_dates)


def read_visit_tables(
    source: Records,
    options: PrepareOptions,
    get_position: PositionLookup,
    dataset_columns: Mapping[str, str] | None = None,
    expects_dates: bool = False,
) -> VisitBatch:
    """Read visits through the table reader. The parameters, result and exceptions are those of `read_visits`."""
    # Added visits have no split or trajectory, so an invalid value in those columns must not drop a row.
    options = options.model_copy(update={"column": (options.column or {}) | {"split": "", "trajectory": ""}})
    visits: list[VisitRecord] = []
    segments = []
    row_count = 0
    for table in read_tables(_list_sources(source), [], options, default_columns=dataset_columns).visits:
        # The timestamps of a journal are always UTC.
        table_options = options.model_copy(update={"clock": None}) if table.is_journal else options
        parsed = parse_rows(table, table_options, requires_position=False, expects_dates=expects_dates)
        for warning in parsed.warnings:
            logger.warning("%s: %s", table.label, warning)
        _log_ignored_columns(table, UNUSED_VISIT_FIELDS)
        segments.append((len(visits), table, parsed.rows.index))
        visits += _convert_to_visits(table, parsed.rows, options.timezone, get_position)
        row_count += parsed.rows_read

    def format_row_location(index: int) -> str:
        start_index, table, row_indices = next(segment for segment in reversed(segments) if segment[0] <= index)
        return table.format_row_location(row_indices[index - start_index])

    return VisitBatch(visits, row_count, format_row_location)


def read_venues(
    source: Records, options: PrepareOptions, dataset_columns: Mapping[str, str]
) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Read venue updates. An unknown key in a dict is an error; an unknown column in a table is logged.

    Args:
        source: Paths, DataFrames, one dict or a list of dicts.
        options: The read options.
        dataset_columns: The dataset's column name for each field. It applies if `source` has that column.

    Yields:
        The venue id, the attributes that the row sets, and the location of the row, such as "row 3".

    Raises:
        UserError: A key is unknown, a value is invalid, or a dict or a whole table sets no attribute.
    """
    if (records := convert_to_records(source)) is not None and not _has_column_numbers(options):
        validate_venue_keys(records, {**dataset_columns, **(options.column or {})})
        source = records
    for table in read_tables([], _list_sources(source), options, default_columns=dataset_columns).venues:
        if table.column_names.keys() == {"venue"}:
            raise UserError(
                f"There is no column with a venue attribute in {table.label}. {describe_columns(table.header)}"
            )
        _log_ignored_columns(table)
        venues = parse_venue_table(table, is_position_strict=True)
        for warning in table.warnings:
            logger.warning("%s", warning)
        for venue, attributes in venues.to_dict("index").items():
            location = table.format_row_location(attributes.pop("row"))
            yield venue, {name: value for name, value in attributes.items() if pd.notna(value)}, location


def _has_column_numbers(options: PrepareOptions) -> bool:
    """Return whether columns are selected by number, in which case no key of a record may be removed."""
    return any(name.isdecimal() for name in (options.column or {}).values())


def _convert_small_table(table: pd.DataFrame) -> list[Record] | None:
    """Return the rows as records, or None if the table is too large for the fast path or has fields in its index."""
    if len(table) > MAX_FAST_PATH_RECORDS or any(table.index.names) or not table.columns.is_unique:
        return None
    return flatten_records([dict(zip(table.columns, row, strict=True)) for row in table.to_numpy(object)])


def _list_sources(source: Records) -> list[Source]:
    """Return the paths and the non-empty DataFrames in `source`."""
    return [item for item in normalize_sources(source) if not isinstance(item, pd.DataFrame) or len(item)]


def _log_ignored_columns(table: RawTable, unused_fields: Container[str] = ()) -> None:
    used_columns = {"", *(name for field, name in table.column_names.items() if field not in unused_fields)}
    if ignored_columns := [name for name in table.header if name.strip() not in used_columns]:
        logger.warning("Ignored the columns %s of %s.", format_keys(ignored_columns), table.label)


def _convert_to_visits(
    table: RawTable, rows: pd.DataFrame, timezone: str | None, get_position: PositionLookup
) -> list[VisitRecord]:
    """Convert parsed rows to visits. A venue's time zone follows from its known position, or else its earliest row."""
    if rows.empty:
        return []
    rows = rows.assign(**{axis: rows[axis].where(has_valid_coordinates(rows)) for axis in COORDINATE_COLUMNS})
    venue_ids = rows["item_id"].cat.categories
    row_positions = find_earliest_attributes(rows, rows["item_id"].cat.codes)[COORDINATE_COLUMNS].reindex(
        range(len(venue_ids))
    )
    known_positions = np.array([get_position(venue) or (np.nan, np.nan) for venue in venue_ids])
    positions = pd.DataFrame(
        np.where(np.isnan(known_positions), row_positions, known_positions), columns=COORDINATE_COLUMNS
    )
    if "offset" in table.column_names and not table.is_journal:
        zones = timezone or find_timezones(*positions.to_numpy().T).take(rows["item_id"].cat.codes.to_numpy())
        validate_offset_signs(table, rows["utc_offset"].to_numpy(), get_utc_offsets(rows["timestamp"], zones))
    utc_rows = fill_utc_offsets(convert_rows_to_utc(rows, positions, timezone), positions, timezone)
    attributes = rows.reindex(columns=[*COORDINATE_COLUMNS, "category"]).astype(object)
    columns = [utc_rows[name].tolist() for name in COLUMNS["inter"]]
    return list(map(VisitRecord, *columns, *attributes.where(attributes.notna(), None).to_numpy().T, strict=True))
