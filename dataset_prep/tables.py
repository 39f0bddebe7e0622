"""Tables whose columns are mapped to fields, and whose values are not yet parsed."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa

from recbole_stgcan.errors import UserError

from .categories import convert_categories_to_strings
from .columns import ColumnAliases, ColumnMapping, build_ambiguity_error, describe_columns, map_columns
from .conversion import convert_to_ids, convert_to_strings, wrap_strings
from .delimited import RawFrame
from .geometry import GEOMETRY_SAMPLE_ROWS, extract_coordinates, find_geojson_columns, is_geometry
from .layouts import Layout

_AMBIGUITY_SAMPLE_ROWS = 5000


@dataclass
class RawTable:
    """A visit or venue table with one column of unparsed values for each mapped field.

    Attributes:
        label: The name of the table in messages.
        cells: The values, indexed by line or row number, from 1. The boolean column `has_extra_fields` marks rows with
            more fields than the header. A table of several files also has the column `file`.
        header: All column names of the source.
        column_names: The source's column name for each mapped field.
        notes: Notes on how the source was read.
        warnings: Warnings about ambiguous columns.
        is_unterminated: Whether the file ends without a line break.
        index_unit: What the index of `cells` counts: "line" or "row".
        layout: The detected layout, if any.
        is_journal: Whether the source is a journal.
    """

    label: str
    cells: pd.DataFrame
    header: list[str]
    column_names: dict[str, str]
    notes: list[str]
    warnings: list[str]
    is_unterminated: bool
    index_unit: str
    layout: Layout | None
    is_journal: bool

    def format_row_location(self, row_index: int) -> str:
        """Return the location in the source of the row at the zero-based `row_index`, such as "line 12 (a.csv)"."""
        file_suffix = f" ({self.cells['file'].iloc[row_index]})" if "file" in self.cells else ""
        return f"{self.index_unit} {self.cells.index[row_index]}{file_suffix}"

    def format_value(self, field: str, row_index: int) -> str:
        """Return the value of `field` at `row_index` for a message: at most 60 characters, and empty if missing."""
        value = self.cells[field].iloc[row_index] if field in self.cells else None
        return "" if pd.isna(value) else str(value)[:60]

    def require_fields(self, *fields: str) -> None:
        """Raise `UserError` if any of `fields` has no column."""
        if missing := [field for field in fields if field not in self.column_names]:
            alternative = ", or pass a venue table with --places" if missing[0] in ("latitude", "longitude") else ""
            hint = f" Select the column with --column={missing[0]}=NAME{alternative}."
            raise UserError(
                f"{self.label} has no column for {', '.join(missing)}. {describe_columns(self.header)}"
                + (hint if any(self.header) or alternative else "")
            )


def build_raw_table(
    label: str, raw_frame: RawFrame, overrides: Mapping[str, str], aliases: ColumnAliases, layout: Layout | None
) -> RawTable:
    """Map the columns of `raw_frame` to fields, and convert their values to strings.

    Args:
        label: The name of the table in messages.
        raw_frame: The table under its own column names.
        overrides: The column name or number of each explicitly mapped field.
        aliases: The recognized column names of each field.
        layout: The detected layout, if any.

    Returns:
        The mapped table. Coordinates that are already floats remain floats.

    Raises:
        UserError: If a field's column is ambiguous or has an unsupported type, or ids have been rounded.
    """
    header = [str(name) for name in raw_frame.cells.columns]
    overrides = {field: overrides[field] for field in (*aliases, "point") if field in overrides}
    geojson_columns = find_geojson_columns(
        {
            name: _get_first_values(raw_frame.cells, index)
            for index, name in enumerate(header)
            if name.casefold().endswith(("type", "coordinates"))
        }
    )
    mappable_names = ["" if name in geojson_columns and name not in overrides.values() else name for name in header]
    mapping = map_columns(label, mappable_names, overrides, aliases)
    warnings = _check_ambiguous_columns(label, raw_frame.cells, mapping)
    indices = mapping.column_indices
    if (point_index := _find_point_column(raw_frame.cells, indices, geojson_columns.values())) is not None:
        indices |= {"latitude": point_index, "longitude": point_index}
        coordinates = extract_coordinates(label, raw_frame.cells.iloc[:, point_index])
    indices.pop("point", None)
    columns = {}
    for field, index in indices.items():
        column = raw_frame.cells.iloc[:, index]
        if column.dtype == object and index != point_index and field not in ("category", "categories"):
            _reject_lists(label, column, raw_frame.index_unit)
        if index == point_index and field in coordinates:
            columns[field] = wrap_strings(coordinates[field], column.index)
        elif field in ("category", "categories"):
            columns[field] = wrap_strings(convert_categories_to_strings(column), column.index)
        elif field in ("latitude", "longitude") and column.dtype.kind == "f":
            columns[field] = column.astype(pd.ArrowDtype(pa.float64()))
        elif field in ("user", "venue"):
            columns[field] = wrap_strings(convert_to_ids(label, column, field), column.index)
        else:
            columns[field] = wrap_strings(convert_to_strings(column, field), column.index)
    return RawTable(
        label=label,
        cells=pd.DataFrame(columns, raw_frame.cells.index, copy=False).assign(
            has_extra_fields=raw_frame.has_extra_fields
        ),
        header=header,
        column_names={
            field: header[indices[field]].strip() or str(indices[field] + 1)
            for field in aliases
            if field in indices and field != "repeats"
        },
        notes=[*raw_frame.notes, *([f"{layout.name} layout"] if layout else [])],
        warnings=warnings,
        is_unterminated=raw_frame.is_unterminated,
        index_unit=raw_frame.index_unit,
        layout=layout,
        is_journal=raw_frame.is_journal,
    )


def concatenate_tables(label: str, tables: Sequence[RawTable]) -> RawTable:
    """Concatenate `tables`, which have the same column mapping, into one table named `label`."""
    if len(tables) == 1:
        return tables[0]
    frames = [table.cells for table in tables]
    if len({tuple(frame.dtypes) for frame in frames}) > 1:
        fields = tables[0].column_names
        frames = [
            frame.assign(**{field: wrap_strings(convert_to_strings(frame[field]), frame.index) for field in fields})
            for frame in frames
        ]
    files = pd.Categorical([table.label for table in tables]).repeat([len(frame) for frame in frames])
    return replace(
        tables[0],
        label=label,
        cells=pd.concat(frames).assign(file=files),
        notes=[f"{len(tables):,} files", *dict.fromkeys(note for table in tables for note in table.notes)],
        is_unterminated=tables[-1].is_unterminated,
    )


def _check_ambiguous_columns(label: str, cells: pd.DataFrame, mapping: ColumnMapping) -> list[str]:
    """Return a warning for each unused column that could replace a mapped one.

    A column that groups the rows in the same way is equivalent and is ignored. Any other raises `UserError` unless the
    mapped column has a preferred name. For the time, there is only a warning, and only without a preferred name.
    """
    warnings = []
    for field, alternatives in mapping.ambiguous_columns.items():
        is_preferred = mapping.has_preferred_name[field]
        for alternative in set(alternatives) - set(mapping.column_indices.values()):
            indices = (mapping.column_indices[field], alternative)
            names = [str(cells.columns[index]) for index in indices]
            groupings = (pd.factorize(_sample_column(cells, index, _AMBIGUITY_SAMPLE_ROWS))[0] for index in indices)
            if is_preferred if field == "time" else np.array_equal(*groupings):
                continue
            if not is_preferred and field != "time":
                raise build_ambiguity_error(label, field, names)
            warnings.append(
                f"Using {names[0]} for the {field}, and not {names[1]}. Override with --column={field}=NAME."
            )
    return warnings


def _find_point_column(
    cells: pd.DataFrame, indices: dict[str, int], geojson_names: Collection[str | None]
) -> int | None:
    """Return the index of the explicit point column or, if no coordinate is mapped, of the only geometry column."""
    if "point" in indices or indices.get("latitude") == indices.get("longitude") is not None:
        return indices.get("point", indices.get("latitude"))
    if "latitude" in indices or "longitude" in indices:
        return None
    matches = [
        index
        for index, name in enumerate(cells.columns)
        if name in geojson_names or any(map(is_geometry, _get_first_values(cells, index)))
    ]
    return matches[0] if len(matches) == 1 else None


def _reject_lists(label: str, column: pd.Series, index_unit: str) -> None:
    if (
        pd.api.types.infer_dtype(column).startswith("mixed")
        and (is_list := column.map(pd.api.types.is_list_like)).any()
    ):
        raise UserError(
            f"In {label}, {index_unit} {is_list.idxmax()} has a list or an object as {column.name}. Pass one value."
        )


def _get_first_values(cells: pd.DataFrame, column_index: int) -> list:
    return cells.iloc[:GEOMETRY_SAMPLE_ROWS, column_index].tolist()


def _sample_column(cells: pd.DataFrame, column_index: int, row_count: int) -> pd.Series:
    return pd.Series(list(map(str, cells.iloc[:row_count, column_index].tolist())), dtype=object)
