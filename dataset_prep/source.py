"""Reading of all sources into raw tables, each classified as a visit table or a venue table."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from recbole_stgcan.errors import UserError, format_suggestion

from .archives import SourceFile, list_source_files, read_files, validate_total_size
from .atomic import SPLITS
from .columns import (
    VENUE_ALIASES,
    VISIT_ALIASES,
    describe_columns,
    find_column_index,
    map_columns,
    normalize_column_name,
)
from .conversion import parse_numbers, wrap_strings
from .database import DatabaseSource, assign_query
from .delimited import RawFrame
from .formats import read_raw_frames, wrap_frame
from .inputs import Source
from .layouts import SIGNATURE_LAYOUTS, Layout
from .options import PrepareOptions
from .tables import RawTable, build_raw_table, concatenate_tables

MAX_ROWS = 50_000_000
_VENUE_TABLE_FIELDS = {
    "place", "latitude", "longitude", "point", "category", "name", "public", "private", "closed", "opening_hours",
    "categories", "open", "status", "closing_date",
}  # fmt: skip
_VENUE_FILE_PATTERN = re.compile(
    r"(?i)(?:venue|poi|place|location|spot|item|business|store|shop)(?:e?s)?[\d_-]*(?:[./]|$)"
)


@dataclass
class SourceTables:
    """The raw tables of all sources. The files of one source that have the same column mapping form one table.

    Attributes:
        visits: The visit tables.
        venues: The venue tables. A later one overrides an earlier one.
    """

    visits: list[RawTable] = field(default_factory=list)
    venues: list[RawTable] = field(default_factory=list)


def read_tables(
    sources: Sequence[Source],
    venue_sources: Sequence[Source],
    options: PrepareOptions,
    member: str | None = None,
    default_columns: Mapping[str, str] | None = None,
    requires_columns: bool = True,
) -> SourceTables:
    """Read the raw visit and venue tables of a dataset.

    Args:
        sources: The paths, databases or DataFrames that contain visits.
        venue_sources: The paths, databases or DataFrames that contain venue tables.
        options: The read options.
        member: The file to select from a zip archive or a directory.
        default_columns: The column mapping that applies where a table has those columns.
        requires_columns: Whether every column in `options.column` must exist in some table.

    Returns:
        The tables. The venue tables of journals are last.

    Raises:
        UserError: If a source is empty, unreadable or too large, or lacks a required column.
    """
    sources = assign_query(sources, options.query)
    venue_sources = assign_query(venue_sources, options.places_query)
    visit_files, venue_files = (
        [list_source_files(source, member) if isinstance(source, Path) else [] for source in group]
        for group in (sources, venue_sources)
    )
    # A file in `venue_sources` may also be inside a directory in `sources`.
    if venue_paths := {file.path.resolve() for files in venue_files for file in files}:
        visit_files = [
            [file for file in files if file.path.resolve() not in venue_paths] or files for files in visit_files
        ]
    if all_files := [file for files in visit_files + venue_files for file in files]:
        validate_total_size(all_files)
    reader = _TableReader(options, dict(default_columns or {}), member)
    for source, files in zip(sources, visit_files, strict=True):
        reader.read_source(source, files, is_venue_source=False)
    for source, files in zip(venue_sources, venue_files, strict=True):
        reader.read_source(source, files, is_venue_source=True)
    if requires_columns:
        reader.validate_column_overrides()
    if sources and not reader.tables.visits:
        raise UserError(f"{_format_label(sources[0])} has no visit table, with a user, a venue and a time in each row.")
    reader.tables.venues.sort(key=lambda table: table.is_journal)
    return reader.tables


def read_database(source: DatabaseSource, query_option: str) -> list[RawFrame]:
    """Return the result of the query of `source`, or the tables of a journal. The database is read only once.

    Args:
        source: The database.
        query_option: "query" or "places_query", for error messages.

    Raises:
        UserError: If the database cannot be read, or the result exceeds a size limit.
    """
    if source.frames is None:
        from .sql import read_database_frames  # the drivers are slow to import

        source.frames = read_database_frames(source, query_option, MAX_ROWS)
    return source.frames


@dataclass
class _TableReader:
    """Accumulates the tables of several sources, and enforces the size limits on their total."""

    options: PrepareOptions
    default_columns: dict[str, str]
    member: str | None
    tables: SourceTables = field(default_factory=SourceTables)
    headers: list[tuple[str, list[str]]] = field(default_factory=list)  # the label and the header of each table
    file_sizes: list[int] = field(default_factory=list)
    row_count: int = 0

    def read_source(self, source: Source, files: list[SourceFile], is_venue_source: bool) -> None:
        """Add the tables of `source`, which consists of `files` if it is a path."""
        tables_by_schema = defaultdict[tuple, list[RawTable]](list)
        for file, raw_frame in self._read_frames(source, files, is_venue_source):
            label = file.label if file else _format_label(source)
            self._validate_row_count(label, len(raw_frame.cells))
            self.row_count += len(raw_frame.cells)
            is_multi_file = len(files) > 1 or bool(file and file.is_zipped)
            is_venue_table, table = self._classify_frame(label, file, raw_frame, is_venue_source, is_multi_file)
            tables_by_schema[is_venue_table, *table.column_names.items()].append(table)
        if not tables_by_schema:
            raise UserError(f"{_format_label(source)} is empty. Expected a table with at least one row.")
        for (is_venue_table, *_), parts in tables_by_schema.items():
            table = concatenate_tables(_format_label(source), parts)
            if is_venue_table:
                self.tables.venues.append(table)
            else:
                _reject_merged_file(table)
                self.tables.visits.append(table)

    def validate_column_overrides(self) -> None:
        """Raise `UserError` if a column in `options.column` exists in none of the tables."""
        for field_name, name in (self.options.column or {}).items():
            if name and self.headers and all(find_column_index(*entry, name) is None for entry in self.headers):
                label, header = self.headers[0]
                raise UserError(
                    f"{label} has no column {name} (--column={field_name}={name})."
                    f"{format_suggestion(name, header)} {describe_columns(header)}"
                )

    def _read_frames(
        self, source: Source, files: list[SourceFile], is_venue_source: bool
    ) -> Iterator[tuple[SourceFile | None, RawFrame]]:
        if isinstance(source, pd.DataFrame):
            yield None, wrap_frame(source)
        elif isinstance(source, DatabaseSource):
            for raw_frame in read_database(source, "places_query" if is_venue_source else "query"):
                yield None, raw_frame
        options = self.options.model_copy(update={"column": self.default_columns | (self.options.column or {})})
        validate_row_count = partial(self._validate_row_count, _format_label(source))
        for file, content in read_files(files, self.member, self.file_sizes):
            if content and not content.isspace():
                for raw_frame in read_raw_frames(file, content, options, validate_row_count):
                    yield file, raw_frame

    def _classify_frame(
        self, label: str, file: SourceFile | None, raw_frame: RawFrame, is_venue_table: bool, is_multi_file: bool
    ) -> tuple[bool, RawTable]:
        """Return whether `raw_frame` is a venue table, and the table with its columns mapped to fields."""
        if raw_frame.is_journal:  # its schema is fixed, so no override applies
            is_venue_table = "user" not in raw_frame.cells
            return is_venue_table, build_raw_table(
                label, raw_frame, {}, VENUE_ALIASES if is_venue_table else VISIT_ALIASES, None
            )
        layout = _detect_layout(label, file, raw_frame)
        content_type = file.layout_file.content_type if file and file.layout_file else None
        visit_overrides, venue_overrides = self._resolve_overrides(raw_frame, layout)
        constant_columns = dict(file.partitions if file else {})
        if content_type in SPLITS:
            constant_columns["split"] = content_type
        for name, value in constant_columns.items():
            if name == "split" or name not in raw_frame.cells:
                values = pa.chunked_array([pa.repeat(value, len(raw_frame.cells))])
                raw_frame.cells[name] = wrap_strings(values, raw_frame.cells.index)
        header = [str(name) for name in raw_frame.cells]
        self.headers.append((label, header))
        is_type_unknown = is_multi_file and not content_type
        if file and is_type_unknown and not is_venue_table:
            has_users = "user" in map_columns(label, header, visit_overrides, VISIT_ALIASES).column_indices
            is_venue_table = not has_users and _is_venue_file(file, header, venue_overrides)
        if is_venue_table or content_type == "venues":
            table = build_raw_table(label, raw_frame, venue_overrides, VENUE_ALIASES, None)
            if not any(header) and "venue" not in table.column_names:
                raise UserError(f"{label} has no header line: count its columns from 1, as in --column=place=1.")
            table.require_fields("venue")
            return True, table
        table = build_raw_table(label, raw_frame, visit_overrides, VISIT_ALIASES, layout)
        if is_type_unknown and not table.column_names.keys() >= {"user", "venue", "time"}:
            table.label += ", one of several files (select visits with 'DIR/visits*', and venues with --places),"
        table.require_fields("user", "venue", "time")
        return False, table

    def _resolve_overrides(self, raw_frame: RawFrame, layout: Layout | None) -> tuple[dict[str, str], dict[str, str]]:
        """Return the column overrides for a visit table and for a venue table.

        A column name applies to both. A column number refers to the visit table, except that the numbers of venue
        fields refer to the venue table if `place` is also a number.
        """
        names = {str(name) for name in raw_frame.cells} - {""}
        defaults = {  # the column numbers of another table do not apply to a table with a header
            key: name for key, name in self.default_columns.items() if not (names and name.isdecimal()) or name in names
        }
        overrides = {**(layout.columns if layout else {}), **defaults, **(self.options.column or {})}
        numbered_fields = {key for key, name in overrides.items() if name.isdecimal()}
        venue_fields = numbered_fields & _VENUE_TABLE_FIELDS if "place" in numbered_fields else set()
        venue_overrides = {key: name for key, name in overrides.items() if key not in numbered_fields - venue_fields}
        if "place" in venue_overrides:
            venue_overrides["venue"] = venue_overrides["place"]
        return {key: name for key, name in overrides.items() if key not in venue_fields}, venue_overrides

    def _validate_row_count(self, label: str, row_count: int) -> None:
        if (total := self.row_count + row_count) > MAX_ROWS:
            subject = f"{label}, with the files before it," if self.row_count else label
            raise UserError(f"{subject} has {total:,} rows, over the limit of {MAX_ROWS:,}. Pass one region or period.")


def _format_label(source: Source) -> str:
    if isinstance(source, DatabaseSource) and source.query:
        return f"the query result from {source}"
    return "the table" if isinstance(source, pd.DataFrame) else str(source)


def _detect_layout(label: str, file: SourceFile | None, raw_frame: RawFrame) -> Layout | None:
    """Return the layout that is identified by the column names, else by the column count, else by the file name."""
    header = [str(name) for name in raw_frame.cells]
    for layout in SIGNATURE_LAYOUTS:
        if all(find_column_index(label, header, name) is not None for name in layout.signature):
            return layout
    return raw_frame.layout or (file.layout if file else None)


def _is_venue_file(file: SourceFile, header: list[str], overrides: Mapping[str, str]) -> bool:
    """Return whether a file without a user column is a venue table.

    Tables of users and of categories also have an `id`, and visits a `created_at`. Then the file name decides.
    """

    def has_time_column(aliases: tuple[str, ...]) -> bool:
        return "time" in map_columns(file.label, header, {}, {"time": aliases}).column_indices

    key_index = map_columns(file.label, header, overrides, VENUE_ALIASES).column_indices.get("venue")
    if key_index is None or has_time_column(VISIT_ALIASES["time"][:-1]):
        return False
    is_unambiguous = normalize_column_name(header[key_index]) != "id" and not has_time_column(
        VISIT_ALIASES["time"][-1:]
    )
    return is_unambiguous or bool(_VENUE_FILE_PATTERN.search(file.name.as_posix()))


def _reject_merged_file(table: RawTable) -> None:
    """Reject RecBole's merged files, which have a repeat count column, or many rows and no repeat visit."""
    cells = table.cells
    has_repeat_counts = "repeats" in cells and np.any(parse_numbers(cells["repeats"]) > 1)
    is_large_atomic_file = table.label.endswith(".inter") and len(cells) >= 1000
    if has_repeat_counts or (is_large_atomic_file and not cells.duplicated(["user", "venue"]).any()):
        raise UserError(
            f"{table.label} is one of RecBole's merged files: a user's visits to a venue are aggregated into one row, "
            "so their order is lost. Pass the not-merged version, or the original file."
        )
