"""Parsing of a raw visit table into typed rows, with a report of the invalid rows."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from recbole_stgcan.errors import UserError

from .atomic import COORDINATE_COLUMNS, SPLITS
from .catalog import resolve_options
from .categories import parse_categories
from .conversion import convert_to_strings, parse_ids, parse_labels, parse_numbers, parse_optional_labels
from .delimited import build_truncation_error
from .options import PrepareOptions
from .tables import RawTable
from .timestamps import parse_timestamps

_SPLIT_ALIASES = {name: name for name in SPLITS} | {"training": "train", "val": "valid", "validation": "valid"}
_MAX_EXAMPLES = 3


@dataclass(frozen=True)
class _RowError:
    """The rows of a table that fail one check."""

    cause: str  # stored as a key of the manifest's `dropped_rows`
    mask: np.ndarray
    fields: tuple[str, ...]  # the fields whose values the message shows
    hint: str

    @property
    def row_count(self) -> int:
        return int(np.count_nonzero(self.mask))


@dataclass
class ParsedRows:
    """The valid rows of one or more visit tables.

    Attributes:
        rows: `user_id`, `item_id`, `latitude`, `longitude`, the time columns of `parse_timestamps`, and `category`,
            `name`, `split` and `trajectory` if the source has them.
        rows_read: The number of non-empty rows in the source, including invalid ones.
        notes: Notes on how the source was read.
        warnings: Messages that are logged even if no report was requested.
        dropped_counts: The number of invalid rows by cause.
        note: A caveat that is attached to every result on this data.
        venue_metadata: The attributes from venue tables, indexed by venue id.
    """

    rows: pd.DataFrame
    rows_read: int
    notes: list[str]
    warnings: list[str]
    dropped_counts: Counter[str]
    note: str | None = None
    venue_metadata: pd.DataFrame | None = None


def parse_rows(
    table: RawTable,
    options: PrepareOptions,
    venue_metadata: pd.DataFrame | None = None,
    requires_position: bool = True,
    expects_dates: bool = False,
) -> ParsedRows:
    """Parse a visit table and drop its invalid rows.

    Args:
        table: The raw visit table.
        options: The read options.
        venue_metadata: Positions and categories by venue id, which override those in `table`.
        requires_position: Whether a row without valid coordinates is invalid. It is False for visits that are
            appended to a dataset, whose table may also be empty.
        expects_dates: Whether the rows are appended to a dataset whose times are dates without a time of day.

    Returns:
        The valid rows, indexed by their zero-based index in `table`, and the report.

    Raises:
        UserError: If the table is empty or truncated, or the share of invalid rows exceeds `max_dropped_share`.
    """
    rows = parse_timestamps(table, options.date_order, options.clock, expects_dates).assign(
        **_parse_label_columns(table),
        # Adding 0.0 turns -0.0 into 0.0.
        **{
            axis: parse_numbers(table.cells[axis]) + 0.0 if axis in table.cells else np.nan
            for axis in COORDINATE_COLUMNS
        },
    )
    if "split" in rows:
        rows["split"] = pd.Categorical(rows["split"].str.lower().map(_SPLIT_ALIASES), sorted(SPLITS))
    if venue_metadata is not None:
        _override_venue_attributes(rows, venue_metadata)
    is_valid = ~find_empty_rows(table, (rows["user_id"].isna() & rows["item_id"].isna()).to_numpy())
    row_count = int(is_valid.sum())
    if not row_count:
        if requires_position:
            raise UserError(f"{table.label} has a header but no rows. Pass a file with at least one visit.")
        return ParsedRows(rows[:0], 0, [], [], Counter())
    errors = []
    for error in _check_rows(table, rows, requires_position):
        if (mask := error.mask & is_valid).any():  # a row with several errors is counted under the first
            errors.append(replace(error, mask=mask))
            is_valid &= ~mask
    # A file truncated inside its last time value has every field. A valid previous row rules out a wrong column.
    last_row = rows.iloc[-1]
    if table.is_unterminated and last_row["has_invalid_time"] and pd.notna(last_row["item_id"]) and is_valid[-2:].any():
        raise build_truncation_error(table.label, table.cells.index[-1])
    allows_missing_positions = table.layout and table.layout.allows_missing_positions and is_valid.any()
    counted_errors = [error for error in errors if not (allows_missing_positions and "latitude" in error.fields)]
    if errors and options.max_dropped_share is None:
        # A null marker is deliberate, and does not suggest a misread file unless most rows have one.
        has_null_id = _find_null_id_rows(table, rows)
        if 2 * has_null_id.sum() < row_count and is_valid.any():
            counted_errors = [replace(error, mask=error.mask & ~has_null_id) for error in counted_errors]
    _validate_dropped_share(table, counted_errors, row_count, resolve_options(options).max_dropped_share)
    mapping = ", ".join(field if name == field else f"{field}={name}" for field, name in table.column_names.items())
    return ParsedRows(
        rows=rows.drop(columns=["has_invalid_time", "has_invalid_offset"])[is_valid],
        rows_read=row_count,
        notes=["; ".join([f"Read {mapping}", *table.notes]) + "."],
        warnings=[*table.warnings, *(_describe_dropped_rows(table, error) for error in errors)],
        dropped_counts=Counter({error.cause: error.row_count for error in errors}),
    )


def has_valid_coordinates(rows: pd.DataFrame) -> np.ndarray:
    """Return a mask of the `rows` whose latitude and longitude are in range and are not exactly (0, 0)."""
    latitude, longitude = (rows[axis].to_numpy() for axis in COORDINATE_COLUMNS)
    return (np.abs(latitude) <= 90) & (np.abs(longitude) <= 180) & ((latitude != 0) | (longitude != 0))


def find_empty_rows(table: RawTable, has_no_id: np.ndarray) -> np.ndarray:
    """Return a mask of the rows of `table` that are in the mask `has_no_id` and are blank in every other field."""
    is_empty = has_no_id.copy()
    for field in table.column_names.keys() - {"user", "venue"}:
        values = convert_to_strings(table.cells[field][is_empty])
        is_empty[is_empty] = pc.equal(pc.utf8_trim_whitespace(values), "").to_numpy()
    return is_empty


def _parse_label_columns(table: RawTable) -> dict[str, pd.Categorical]:
    """Return the ids, categories, names, splits and trajectories that `table` has, by column name."""
    cells = table.cells
    parse_id_column = parse_labels if table.is_journal else parse_ids  # a journal's ids have been validated
    columns = {"user_id": parse_id_column(cells["user"]), "item_id": parse_id_column(cells["venue"])}
    if "category" in cells:
        columns["category"] = parse_categories(cells, table.column_names, table.is_journal)
    optional_fields = [field for field in ("name", "split", "trajectory") if field in cells]
    return columns | {field: parse_optional_labels(cells[field]) for field in optional_fields}


def _find_null_id_rows(table: RawTable, rows: pd.DataFrame) -> np.ndarray:
    """Return a mask of the `rows` whose user or venue id is missing although its cell is not blank."""
    has_null_id = np.zeros(len(rows), bool)
    for field, name in (("user", "user_id"), ("venue", "item_id")):
        is_missing = rows[name].isna().to_numpy()
        has_null_id[is_missing] |= parse_labels(table.cells[field][is_missing]).codes >= 0
    return has_null_id


def _override_venue_attributes(rows: pd.DataFrame, venue_metadata: pd.DataFrame) -> None:
    """Overwrite the positions and categories in `rows` with the non-missing values of `venue_metadata`."""
    venue_codes = rows["item_id"].cat.codes.to_numpy()
    metadata = venue_metadata.reindex([*rows["item_id"].cat.categories, None])  # a missing id has code -1
    for axis in COORDINATE_COLUMNS:
        degrees = metadata[axis].to_numpy(float)[venue_codes]
        rows[axis] = np.where(np.isnan(degrees), rows[axis], degrees)
    if metadata["category"].notna().any():
        overrides = parse_labels(metadata["category"])
        originals = rows["category"].array if "category" in rows else overrides[-1:].repeat(len(rows))
        categories = overrides.categories.union(originals.categories)
        override_codes = overrides.set_categories(categories).codes[venue_codes]
        codes = np.where(override_codes < 0, originals.set_categories(categories).codes, override_codes)
        rows["category"] = pd.Categorical.from_codes(codes, categories)


def _check_rows(table: RawTable, rows: pd.DataFrame, needs_position: bool) -> list[_RowError]:
    """Return the result of each check, in order of precedence."""
    lacks_position = ~has_valid_coordinates(rows) & needs_position
    optional_causes = {"split": "a split other than train, valid or test", "trajectory": "no trajectory id"}
    return [
        _RowError(
            "more fields than the header",
            table.cells["has_extra_fields"].to_numpy(),
            ("user", "time"),
            "Quote the values that contain the delimiter",
        ),
        _RowError(
            "a missing id",
            (rows["user_id"].isna() | rows["item_id"].isna()).to_numpy(),
            ("user", "venue"),
            r"A blank, \N or NULL is not an id. Select the columns with --column=user=NAME --column=venue=NAME",
        ),
        _RowError(
            "an unreadable time",
            rows["has_invalid_time"].to_numpy(),
            ("time",),
            "Format times as 2012-04-03 18:00:09 or as Unix time, or select the column with --column=time=NAME",
        ),
        _RowError(
            "an unreadable UTC offset",
            rows["has_invalid_offset"].to_numpy(),
            ("offset",),
            "Format offsets as minutes or as +09:00, or pass --column=offset= to ignore the column",
        ),
        _RowError(
            "a venue that the table of places lacks, or has no position for",
            lacks_position & ("latitude" not in table.cells),
            ("venue",),
            "Add those venues to it, or check that both tables use the same ids",
        ),
        _RowError(
            "coordinates that are unreadable, out of range or (0, 0)",
            lacks_position,
            ("latitude", "longitude"),
            "Use decimal degrees; if the columns are swapped, pass --column=latitude=NAME --column=longitude=NAME",
        ),
        *(
            _RowError(cause, rows[field].isna().to_numpy(), (field,), f"Pass --column={field}= to ignore the column")
            for field, cause in optional_causes.items()
            if field in rows
        ),
    ]


def _describe_dropped_rows(table: RawTable, error: _RowError) -> str:
    locations = ", ".join(map(table.format_row_location, np.flatnonzero(error.mask)[:_MAX_EXAMPLES]))
    ending = ", ..." if error.row_count > _MAX_EXAMPLES else "."
    return f"Dropped {error.row_count:,} for {error.cause}: {locations}{ending}"


def _validate_dropped_share(table: RawTable, errors: list[_RowError], row_count: int, max_dropped_share: float) -> None:
    dropped_count = sum(error.row_count for error in errors)
    if dropped_count < row_count and dropped_count / row_count <= max_dropped_share:
        return
    main_error = max(errors, key=lambda error: error.row_count)
    row_index = int(np.argmax(main_error.mask))
    values = ", ".join(f"{field} {table.format_value(field, row_index)!r}" for field in main_error.fields)
    required_share = np.ceil(100 * dropped_count / row_count) / 100
    raise UserError(
        f"{dropped_count:,} of the {row_count:,} rows of {table.label} are invalid, {main_error.row_count:,} of them "
        f"for {main_error.cause} ({table.format_row_location(row_index)}: {values}). {main_error.hint}."
        + (f" To drop these rows, pass --max_dropped_share={required_share:g}." if dropped_count < row_count else "")
    )
