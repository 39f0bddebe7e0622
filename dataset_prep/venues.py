"""Parsing and validation of venue tables."""

import re

import numpy as np
import pandas as pd

from recbole_stgcan.errors import UserError

from .atomic import COORDINATE_COLUMNS
from .categories import parse_categories
from .closures import BOOLEANS, CLOSURE_FIELDS, parse_closure_values
from .conversion import AMBIGUOUS_NULL_MARKERS, parse_ids, parse_labels, parse_numbers, parse_optional_labels
from .rows import find_empty_rows, has_valid_coordinates
from .tables import RawTable

_CLOSURE_NAME_PATTERN = re.compile(r"(?i)closed|closure|shut|defunct|end_?date|valid_?(?:to|until)")
_MAX_DEGREES = {"latitude": 90, "longitude": 180}


def parse_venue_table(table: RawTable, is_position_strict: bool) -> pd.DataFrame:
    """Parse a venue table.

    Args:
        table: The raw cells, by field. Warnings are appended to it.
        is_position_strict: Whether one invalid position or status is an error. Otherwise it becomes NaN with a warning,
            unless the table has no valid position at all.

    Returns:
        One row for each venue, indexed by id, with the columns latitude, longitude, category, name, public, closed,
        opening_hours and `row`, the index in `table`. A blank value is NaN. `private: true` is returned as `public`
        False, and `private: false` has no effect.

    Raises:
        UserError: A row has no id, has an invalid value, is both public and private, or conflicts with an earlier row.
    """
    cells = table.cells
    parser = _VenueParser(table)
    parser.reject_rows(cells["has_extra_fields"], "venue", "It has more fields than the header: quote its values")
    parser.reject_rows(parser.ids.isna(), "venue", "Every venue must have an id")
    venues = parser.parse_positions(is_position_strict).assign(
        item_id=parser.ids,
        category=parse_categories(cells, table.column_names, table.is_journal) if "category" in cells else np.nan,
        name=parse_optional_labels(cells["name"]) if "name" in cells else np.nan,
        public=parser.parse_public_flags(),
        closed=parser.parse_closed_flags(is_position_strict),
        opening_hours=parser.parse_opening_hours(),
    )
    venues = venues[parser.is_nonempty].astype(dict.fromkeys(venues.columns.difference(COORDINATE_COLUMNS), object))
    if venues["item_id"].duplicated().any():
        venues = venues.drop_duplicates()
        is_conflict = np.isin(np.arange(len(cells)), venues.index[venues["item_id"].duplicated()])
        parser.reject_rows(
            is_conflict, "venue", "An earlier row has the same id and different attributes: keep one of them"
        )
    return venues.reset_index(names="row").set_index("item_id")


def merge_venue_tables(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Merge parsed venue tables. Each attribute of a venue comes from the last table in which it is not blank."""
    venues = pd.concat(tables).drop(columns="row")
    return venues.groupby(level=0).last() if len(tables) > 1 else venues


class _VenueParser:
    """Parses the columns of one venue table. Each result has a range index, and NaN for a blank value."""

    def __init__(self, table: RawTable) -> None:
        self.table = table
        self.ids = pd.Series((parse_labels if table.is_journal else parse_ids)(table.cells["venue"]))
        self.is_nonempty = ~find_empty_rows(table, self.ids.isna().to_numpy())

    def reject_rows(self, mask: pd.Series | np.ndarray, field: str, hint: str) -> None:
        """Raise `UserError` for the first non-empty row in `mask`, with its value of `field`."""
        if description := self._describe_first_row(mask, field):
            raise UserError(f"{description}. {hint}.")

    def parse_positions(self, is_strict: bool) -> pd.DataFrame:
        """Return the latitudes and longitudes. See `parse_venue_table` for the handling of invalid ones."""
        cells = self.table.cells
        positions = pd.DataFrame(
            {axis: parse_numbers(cells[axis]) if axis in cells else np.nan for axis in COORDINATE_COLUMNS},
            self.ids.index,
        )
        has_position = has_valid_coordinates(positions)
        if has_position.all():
            return positions
        is_invalid = ~has_position & (self._parse_column("latitude").notna() | self._parse_column("longitude").notna())
        checks = [
            (~positions[axis].between(-limit, limit), axis, f"It must be a number of degrees from -{limit} to {limit}")
            for axis, limit in _MAX_DEGREES.items()
        ]
        for is_failed, axis, hint in (*checks, (is_invalid, "latitude", "The position (0, 0) is not valid")):
            mask = is_invalid & is_failed
            if is_strict or not has_position.any():
                self.reject_rows(mask, axis, hint)
            self._warn_about_rows(mask, axis, f"{hint}. Ignored the position")
            is_invalid = is_invalid & ~mask
        positions[~has_position] = np.nan
        return positions

    def parse_public_flags(self) -> pd.Series:
        """Return the `public` flags, which are False where `private` is true."""
        public_flags = self._parse_flags("public")
        if "listed:float" in self.table.header:  # in a prepared dataset's own NAME.place, public=0 stands for blank
            public_flags = public_flags.where(public_flags.eq(True))
        is_private = self._parse_flags("private").eq(True)
        self.reject_rows(
            is_private & public_flags.eq(True), "private", "It also has public true, which contradicts that"
        )
        return public_flags.mask(is_private, False)

    def parse_closed_flags(self, is_strict: bool) -> pd.Series:
        """Return True where any closure column says that the venue is closed, and else False where one says not."""
        self.table.warnings += [
            f"Ignored the column {name} of {self.table.label}. If it marks closed venues, pass --column=closed={name}."
            for name in self.table.header
            if self.table.column_names.keys().isdisjoint(CLOSURE_FIELDS) and _CLOSURE_NAME_PATTERN.search(name)
        ]
        closed_flags = pd.Series(np.nan, self.ids.index, object)
        for field, valid_values in CLOSURE_FIELDS.items():
            if field not in self.table.cells:
                continue
            labels = self._parse_column(field)
            flags = labels.map(parse_closure_values(field, labels.dropna().unique().tolist())).astype(object)
            is_invalid = labels.notna() & flags.isna()
            # A status column of a file may describe something else, such as whether the listing is verified.
            if field == "status" and not is_strict:
                self._warn_about_rows(is_invalid, field, f"It must be {valid_values}. Ignored the status")
            else:
                self.reject_rows(is_invalid, field, f"It must be {valid_values}; --column={field}= ignores the column")
            closed_flags = closed_flags.where(closed_flags.eq(True) | flags.isna(), flags)
        return closed_flags

    def parse_opening_hours(self) -> pd.Series:
        """Return the opening hours, which must be valid in OpenStreetMap's syntax."""
        expressions = self._parse_column("opening_hours")
        if expressions.notna().any():
            from opening_hours import validate  # slow to import, and most tables do not need it

            self.reject_rows(
                expressions.isin([text for text in expressions.dropna().unique() if not validate(text)]),
                "opening_hours",
                "It must be in OpenStreetMap's syntax, such as 'Mo-Fr 09:00-18:00; Sa 10:00-14:00', or blank",
            )
        return expressions

    def _parse_column(self, field: str) -> pd.Series:
        """Return the strings of a field that is not free text, in which every null marker is therefore blank."""
        if field not in self.table.cells:
            return pd.Series(np.nan, self.ids.index, object)
        labels = pd.Series(parse_optional_labels(self.table.cells[field])).astype(object)
        return labels.mask(labels.isin(AMBIGUOUS_NULL_MARKERS))

    def _parse_flags(self, field: str) -> pd.Series:
        labels = self._parse_column(field)
        flags = labels.map(lambda label: BOOLEANS.get(label.casefold()), na_action="ignore").astype(object)
        self.reject_rows(labels.notna() & flags.isna(), field, "It must be true, false or blank")
        return flags

    def _warn_about_rows(self, mask: pd.Series, field: str, action: str) -> None:
        if description := self._describe_first_row(mask, field):
            self.table.warnings.append(f"{description}. {action} of {mask.sum():,} such venue(s).")

    def _describe_first_row(self, mask: pd.Series | np.ndarray, field: str) -> str | None:
        if not len(indices := np.flatnonzero(np.asarray(mask) & self.is_nonempty)):
            return None
        table = self.table
        index = int(indices[0])
        venue = "" if field == "venue" else f" for venue {table.format_value('venue', index)}"
        value = table.format_value(field, index)
        return f"In {table.label}, {table.format_row_location(index)} has {field} {value!r}{venue}"
