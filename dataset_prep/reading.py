"""The entry point that reads a user's sources into parsed visits and venue metadata."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from recbole_stgcan.errors import UserError

from .atomic import COORDINATE_COLUMNS
from .closures import CLOSURE_FIELDS
from .columns import VENUE_ALIASES, build_ambiguity_error, normalize_column_name
from .inputs import Source
from .options import PrepareOptions
from .rows import ParsedRows, parse_rows
from .source import SourceTables, read_tables
from .tables import RawTable
from .validation import TimezoneMismatchError, validate_plausibility
from .venues import merge_venue_tables, parse_venue_table

logger = logging.getLogger(__name__)


def read_log(
    sources: Sequence[Source], venue_sources: Sequence[Source], options: PrepareOptions, member: str | None = None
) -> ParsedRows:
    """Read, parse and validate all sources of a dataset, and log the warnings.

    Args:
        sources: The sources of visits. A directory, archive or journal may also contain venue tables.
        venue_sources: The sources of venue tables.
        options: The read options.
        member: The name of the only file to select from an archive or directory that contains it.

    Returns:
        The valid rows of all sources. Tombstones are not applied.

    Raises:
        UserError: If a source is unreadable or implausible, or no visit remains.
    """
    tables = read_tables(sources, venue_sources, options, member)
    venue_frames = [parse_venue_table(table, False) for table in tables.venues]
    venue_metadata = merge_venue_tables(venue_frames) if venue_frames else None
    visit_tables = [table for table in tables.visits if len(table.cells)] or tables.visits[:1]
    parts = [_parse_and_validate(table, tables, venue_metadata, options) for table in visit_tables]
    parsed = replace(parts[0] if len(parts) == 1 else _concatenate_parts(parts), venue_metadata=venue_metadata)
    for table, venues in zip(tables.venues, venue_frames, strict=True):
        if not table.is_journal:
            _validate_venue_ids(table, venues, tables, parsed.rows, options)
        parsed.warnings += table.warnings
        if len(table.cells):
            parsed.notes.append(f"Venues from {table.label}: {', '.join(table.column_names)}.")
    for warning in parsed.warnings:
        logger.warning("%s", warning)
    return parsed


def _validate_venue_ids(
    table: RawTable, venues: pd.DataFrame, tables: SourceTables, rows: pd.DataFrame, options: PrepareOptions
) -> None:
    """Reject a venue table whose key column may not be the one that the visits refer to."""
    key_column = table.column_names["venue"]
    unambiguous_keys = {
        "id",
        *(normalize_column_name(visit_table.column_names["venue"]) for visit_table in tables.visits),
    }
    is_explicit = "place" in (options.column or {})
    if "id" in map(normalize_column_name, table.header) and not (
        normalize_column_name(key_column) in unambiguous_keys or is_explicit
    ):
        raise build_ambiguity_error(table.label, "place", ["id", key_column])
    if len(venues) and not venues.index.isin(rows["item_id"].cat.categories).any():
        visited_positions, listed_positions = (
            set(frame[COORDINATE_COLUMNS].round(5).itertuples(index=False))
            for frame in (rows[:100_000], venues.dropna(subset=COORDINATE_COLUMNS))
        )
        # If most positions are new too, the table lists new venues.
        if 2 * len(listed_positions - visited_positions) <= len(listed_positions):
            raise UserError(
                f"No id in {table.label}, such as {venues.index[0]}, matches a visited venue, such as "
                f"{rows['item_id'].iloc[0]}. Check that both tables use the same ids, or pass --column=place=NAME."
            )


def _parse_and_validate(
    table: RawTable, tables: SourceTables, venue_metadata: pd.DataFrame | None, options: PrepareOptions
) -> ParsedRows:
    """Parse one visit table. If its layout's default clock is implausible, parse it again with the other clock."""

    def parse_with_clock(clock: str | None) -> ParsedRows:
        return parse_rows(table, options.model_copy(update={"clock": clock}), venue_metadata)

    if table.is_journal:  # a journal stores UTC times and validated rows
        return parse_with_clock(None)
    position_table = next(
        (other for other in tables.venues if "latitude" in other.column_names and len(other.cells)), table
    )
    position_table.require_fields(*COORDINATE_COLUMNS)
    default_clock = table.layout.default_clock if table.layout else None
    parsed = parse_with_clock(options.clock or default_clock)
    try:
        validate_plausibility(table, parsed.rows, options, position_table.column_names)
    except TimezoneMismatchError:
        if not default_clock:
            raise
        default_clock = "local" if default_clock == "utc" else "utc"
        parsed = parse_with_clock(default_clock)
    if default_clock and not options.clock:
        parsed.warnings.append(
            f"Copies of this layout differ in their clock. Inferred --clock={default_clock} from the visit hours."
        )
    parsed.warnings += _describe_ignored_venue_columns(table)
    if table.layout and table.layout.note:
        parsed.note = f"{table.layout.name}: {table.layout.note}"
    return parsed


def _describe_ignored_venue_columns(table: RawTable) -> list[str]:
    """Return a warning for each column of a visit table that would restrict recommendations in a venue table."""
    # The first alias of each field. A bare `status` probably describes the visit.
    pattern = "|".join(VENUE_ALIASES[field][0] for field in (*CLOSURE_FIELDS, "opening_hours"))
    return [
        f"Ignored the column {name} of {table.label}, which is a visit table. To apply it, pass it in --places."
        for name in table.header
        if re.fullmatch(pattern, normalize_column_name(name))
    ]


def _concatenate_parts(parts: list[ParsedRows]) -> ParsedRows:
    """Concatenate parsed tables. `split` and `trajectory` are kept only if every table has them."""
    columns = {}
    for name in dict.fromkeys(name for part in parts for name in part.rows):
        if name in ("split", "trajectory") and not all(name in part.rows for part in parts):
            continue
        chunks = [
            part.rows[name]
            if name in part.rows
            else pd.Series(pd.Categorical.from_codes(np.full(len(part.rows), -1), pd.Index([], object)))
            for part in parts
        ]
        is_categorical = chunks[0].dtype == "category"
        columns[name] = union_categoricals(chunks, sort_categories=True) if is_categorical else np.concatenate(chunks)
    return ParsedRows(
        rows=pd.DataFrame(columns, copy=False),
        rows_read=sum(part.rows_read for part in parts),
        notes=[note for part in parts for note in part.notes],
        warnings=[warning for part in parts for warning in part.warnings],
        dropped_counts=sum((part.dropped_counts for part in parts), Counter()),
        note=next((part.note for part in parts if part.note), None),
    )
