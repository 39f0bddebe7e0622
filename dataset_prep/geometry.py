"""Detection and conversion of a column of geometries: WKT, WKB, GeoJSON or lists of coordinates."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from recbole_stgcan.errors import UserError

from .conversion import convert_to_strings, normalize_strings

GEOMETRY_SAMPLE_ROWS = 20
_WKT_POINT_PREFIX = r"(?i)^\s*(?:srid=4326;)?point\s*z?\s*\("
_POINT_PATTERN = rf"(?:{_WKT_POINT_PREFIX}|^\s*\[)\s*(?P<longitude>[^\s,]+)[\s,]+(?P<latitude>[^\s,)\]]+)"
_GEOJSON_TYPE_PATTERN = re.compile(r"(?i)(?:multi)?(?:point|linestring|polygon)|feature")
# The byte order and the geometry type, with the flags of PostGIS, and at least two coordinates.
_WKB_PATTERN = re.compile(r"(?i)(?:\\x|0x)?(?:01(?:0[1-6]00|e903)00[02468ace]0|00[02468ace]000000[1-6])[0-9a-f]{32}")
_TEXT_GEOMETRY_PATTERN = re.compile(
    r'(?is)\s*(?:(?:srid=\d+;)?(?:multi)?(?:point|polygon)\s*z?\s*\(|\{(?=.*"type")(?=.*"coordinates"))'
)
_DEGREE_SRIDS = (0, 4326, 4258, 4269, 4979)  # unspecified, WGS 84, and the datums within meters of it


def is_geometry(value: object) -> bool:
    """Return whether `value` is a geometry as WKT, GeoJSON text, or binary or hexadecimal WKB."""
    text = value.hex() if isinstance(value, bytes) else str(value)
    return bool(_WKB_PATTERN.match(text) or _TEXT_GEOMETRY_PATTERN.match(text))


def find_geojson_columns(samples: Mapping[str, Sequence]) -> dict[str, str | None]:
    """Find the members of flattened GeoJSON objects, so that `location.type` is not mapped to the category.

    Args:
        samples: The first values of each column, by column name.

    Returns:
        For each column of GeoJSON type names, the name of the object's `coordinates` column, or None if it has none.
    """
    columns = {}
    for name, values in samples.items():
        if name.casefold().endswith("type"):
            coordinates_name = f"{name[:-4]}{'C' if name[-4] == 'T' else 'c'}oordinates"
            type_names = [value for value in values if isinstance(value, str) and value]
            has_coordinates = coordinates_name in samples
            if all(map(_GEOJSON_TYPE_PATTERN.fullmatch, type_names)) and (type_names or has_coordinates):
                columns[name] = coordinates_name if has_coordinates else None
    return columns


def extract_coordinates(label: str, column: pd.Series) -> dict[str, pa.ChunkedArray]:
    """Return the "latitude" and "longitude" of each geometry as strings. An area is represented by its centroid.

    Args:
        label: The name of the table in messages.
        column: The geometries. An invalid one is returned as both coordinates, so that it is reported.

    Raises:
        UserError: If a geometry states a projected coordinate reference system.
    """
    strings = _convert_geometries_to_strings(column)
    points = pc.extract_regex(strings, _POINT_PATTERN)
    unparsed = pc.unique(strings.filter(pc.is_null(points)))
    indices = pc.index_in(strings, unparsed)
    fallbacks = _parse_with_shapely(label, [text or "" for text in unparsed.to_pylist()])
    return {
        axis: pc.fill_null(pc.coalesce(pc.struct_field(points, axis), pc.take(values, indices)), "")
        for axis, values in fallbacks.items()
    }


def _convert_geometries_to_strings(column: pd.Series) -> pa.ChunkedArray:
    """Convert a list to "[longitude,latitude", and binary WKB to hexadecimal."""
    with suppress(pa.ArrowException):  # raised if the values are not lists
        lists = pa.table({"point": pa.array(column, from_pandas=True)})["point"].cast(pa.list_(pa.string()))
        return pc.binary_join_element_wise("[", pc.binary_join(lists, ","), "")
    first_values = column.dropna().iloc[:1].tolist()
    if column.dtype == object or (first_values and not isinstance(first_values[0], str)):
        column = pd.Series(list(map(_format_geometry, column.tolist())), dtype=object, name=column.name)
    return normalize_strings(convert_to_strings(column, "point"))


def _format_geometry(value: object) -> object:
    if isinstance(value, bytes):
        return value.decode() if value.isascii() and value.decode().isprintable() else value.hex()
    return f"[{','.join(map(str, value))}]" if isinstance(value, list | tuple | np.ndarray) else value


def _parse_with_shapely(label: str, texts: list[str]) -> dict[str, pa.Array]:
    """Return the coordinates of each geometry's centroid as strings, or the text itself if it is invalid."""
    strings = pa.array(texts, pa.string())
    if not any(map(is_geometry, texts)):
        return {"latitude": strings, "longitude": strings}
    import shapely  # slow to import, and WKT points do not need it

    def parse_geometry(text: str) -> tuple[object, int]:
        if _WKB_PATTERN.match(text):
            geometry = shapely.from_wkb(re.sub(r"^(\\x|0x)", "", text), on_invalid="ignore")
            return geometry, max(shapely.get_srid(geometry), 0)
        if text.startswith("{"):
            return shapely.from_geojson(text, on_invalid="ignore"), 0
        match = re.match(r"(?i)srid=(\d{1,9});", text)
        return shapely.from_wkt(text[match.end() if match else 0 :], on_invalid="ignore"), int(match[1]) if match else 0

    geometries, srids = zip(*map(parse_geometry, texts), strict=True)
    if projected_srids := set(srids).difference(_DEGREE_SRIDS):
        raise UserError(
            f"{label} has geometries with SRID {min(projected_srids)}. Transform them to degrees (SRID 4326)."
        )
    bounds = shapely.bounds(shapely.centroid(geometries))  # unlike get_x, it returns NaN for an empty geometry
    return {
        axis: pc.coalesce(pa.array(bounds[:, index], from_pandas=True).cast(pa.string()), strings)
        for index, axis in enumerate(("longitude", "latitude"))
    }
