"""Vectorized conversion of a raw column to strings, ids, categorical labels or numbers."""

from contextlib import suppress
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from recbole_stgcan.errors import UserError

from .timezones import get_utc_offsets

# The texts that databases and programs export for a missing value, and that are never an id or a name.
NULL_MARKERS = ("\\N", "NULL", "(null)", "[NULL]", "<null>", "<nil>", "<NA>", "#N/A", "undefined")
# These could be names, so they are missing ids only among ids that all contain a digit.
_NAME_LIKE_NULL_MARKERS = ("NA", "nan", "nil", "Null")
AMBIGUOUS_NULL_MARKERS = ("null", "None", "NaN", "N/A", "n/a", *_NAME_LIKE_NULL_MARKERS)
_NUMBER_PATTERN = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_INTEGRAL_FLOAT_PATTERN = r"^\s*(-?\d+)[.,]0+\s*$"
_NULL_PATTERN = r"(?i)^\s*(?:nan|null|none|n/?a|\\N)?\s*$"
# Scientific notation that has lost digits. It excludes 1e+05, which is how R writes exactly 100000.
_ROUNDED_FLOAT_PATTERN = r"^\s*-?\d(?:(?:[.,]\d+)?(?:E\+\d|e\+[1-9])|[.,]\d{3,}e\+0)\d\s*$"
_UUID_BYTES = 16
_MAX_ARROW_TIMEZONE_S = 2_114_380_800  # 2037-01-01: Arrow's time zones have no daylight saving time after that year


def convert_to_strings(column: pd.Series, field: str = "") -> pa.ChunkedArray:
    """Convert a column of any dtype to strings, so that files and DataFrames share one parser.

    Args:
        column: The raw column.
        field: The field that the column is mapped to, for the error message.

    Returns:
        One string for each row. A missing value becomes the empty string.

    Raises:
        UserError: If the column's type has no string form.
    """
    try:
        if _has_mixed_objects(column):
            column = column.map(convert_to_string)
        needs_pandas_cast = column.dtype == object or isinstance(column.dtype, pd.PeriodDtype)
        values = pa.array(column.astype("string") if needs_pandas_cast else column, from_pandas=True)
        if isinstance(values, pa.ChunkedArray) and not pa.types.is_string(values.type):
            values = values.combine_chunks()
        if field in ("time", "date") and pa.types.is_floating(values.type):
            values = pc.floor(values)  # with a fraction, a large Unix time would be formatted with an exponent
        strings = pc.fill_null(_cast_to_strings(values), "")
    except (pa.ArrowException, UnicodeError) as error:
        raise UserError(
            f"The {column.name} column has the unsupported type {column.dtype}. "
            f"Pass strings, numbers or times, or ignore the column with --column={field or 'ROLE'}="
        ) from error
    return strings if isinstance(strings, pa.ChunkedArray) else pa.chunked_array([strings])


def convert_to_ids(label: str, column: pd.Series, field: str) -> pa.ChunkedArray:
    """Convert a column of user or venue ids to strings.

    A missing value or a spreadsheet turns integer ids into floats. If the whole column has that form, 7.0 becomes "7".

    Args:
        label: The name of the table in messages.
        column: The raw column.
        field: "user" or "venue".

    Returns:
        One string for each row. A missing id becomes the empty string.

    Raises:
        UserError: If an id is a boolean, or a float that is too large to be exact, so that distinct ids may collide.
    """
    if column.dtype == "category":
        column = column.astype(column.cat.categories.dtype if column.notna().all() else object)
    if _has_mixed_objects(column):
        if any(isinstance(cell, bool) for cell in column):
            raise UserError(f"{label} has true or false as a {field} id. Ids must be strings or integers.")
        rounded_ids = [
            cell for cell in column if isinstance(cell, float | np.floating) and np.spacing(np.abs(cell)) > 1
        ]
    else:
        floats = column.dropna().to_numpy() if column.dtype.kind == "f" else np.zeros(0)
        rounded_ids = floats[np.spacing(np.abs(floats)) > 1][:1].tolist()
    ids = convert_to_strings(column, field)
    unique_ids = pc.unique(ids)
    rounded_ids += unique_ids.filter(pc.match_substring_regex(unique_ids, _ROUNDED_FLOAT_PATTERN))[:1].to_pylist()
    is_float = pc.match_substring_regex(unique_ids, _INTEGRAL_FLOAT_PATTERN)
    float_ids = unique_ids.filter(is_float).to_pylist()
    if float_ids and pc.all(pc.or_(is_float, pc.match_substring_regex(unique_ids, _NULL_PATTERN))).as_py():
        rounded_ids += [cell for cell in float_ids if abs(float(cell.replace(",", "."))) >= 2**53]
        ids = pc.replace_substring_regex(
            pc.replace_substring_regex(ids, _NULL_PATTERN, ""), _INTEGRAL_FLOAT_PATTERN, r"\1"
        )
    if rounded_ids:
        raise UserError(
            f"{label} has {field} ids such as {rounded_ids[0]}, which are stored as floats and have been rounded. "
            "Export it again with the id columns as strings or integers."
        )
    return ids


def parse_ids(column: pd.Series) -> pd.Categorical:
    r"""Convert a column of ids as `parse_labels` does, and treat null markers such as `\\N` as missing."""
    labels = parse_labels(column)
    ids = labels.categories
    is_marker = ids.isin(NULL_MARKERS)
    if (is_ambiguous := ids.isin(AMBIGUOUS_NULL_MARKERS)).any():
        other_ids = ids[~is_marker & ~is_ambiguous]
        # A zero-padded number shows that the column is text, in which NA is a valid code.
        if other_ids.str.contains(r"\d").all() and not other_ids.str.fullmatch(r"0\d+").any():
            is_marker |= is_ambiguous if len(other_ids) else is_ambiguous & ~ids.isin(_NAME_LIKE_NULL_MARKERS)
    return labels.set_categories(ids[~is_marker]) if is_marker.any() else labels


def parse_optional_labels(column: pd.Series) -> pd.Categorical:
    """Convert `column` as `parse_labels` does, and treat `NULL_MARKERS` as missing."""
    labels = parse_labels(column)
    return labels.set_categories(labels.categories[~labels.categories.isin(NULL_MARKERS)])


def convert_to_string(cell: object) -> str:
    """Convert one value to a string.

    Args:
        cell: A scalar. 16 bytes that are not printable are read as a UUID.

    Returns:
        The string form, without a fraction for an integral float, or the empty string for a missing value.

    Raises:
        pyarrow.ArrowInvalid: If `cell` is a dict or a list.
    """
    match cell:
        case bytes():
            is_text = len(cell) != _UUID_BYTES or (cell.isascii() and cell.decode().isprintable())
            return cell.decode() if is_text else str(UUID(bytes=cell))
        case Decimal():
            return f"{cell:f}" if cell.is_finite() else ""
        case dict() | list() | tuple() | np.ndarray():
            raise pa.ArrowInvalid
        case float() | np.floating() if cell.is_integer():
            return f"{cell:.0f}"
    return str(cell) if pd.notna(cell) else ""


def normalize_strings(strings: pa.Array) -> pa.Array:
    """Trim `strings` and apply NFKC normalization, which maps full-width digits and no-break spaces to ASCII."""
    return pc.utf8_trim_whitespace(pc.utf8_normalize(strings, "NFKC"))


def wrap_strings(strings: pa.ChunkedArray, index: pd.Index) -> pd.Series:
    """Wrap `strings` in a Series with `index`, without copying."""
    return pd.Series(pd.arrays.ArrowExtensionArray(strings), index)


def parse_labels(column: pd.Series) -> pd.Categorical:
    """Convert `column` to a Categorical of trimmed strings with sorted categories.

    Only an empty string is missing. Control characters, such as tabs and line breaks, become spaces.
    """
    encoded = convert_to_strings(column).dictionary_encode().combine_chunks()
    trimmed = pc.utf8_trim_whitespace(pc.replace_substring_regex(encoded.dictionary, r"[\x00-\x1f]+", " "))
    labels = pc.unique(trimmed.filter(pc.not_equal(trimmed, ""))).sort()
    codes = pc.fill_null(pc.index_in(trimmed, labels), -1).to_numpy()[encoded.indices.to_numpy()]
    return pd.Categorical.from_codes(codes, pd.Index(labels.to_numpy(zero_copy_only=False), dtype=object))


def parse_numbers(column: pd.Series) -> np.ndarray:
    """Convert `column` to a float64 array, with NaN for each value that is not a number.

    A comma is a decimal mark, because no coordinate or UTC offset is large enough for a thousands separator.
    """
    if column.dtype.kind == "f":
        return column.to_numpy(np.float64, na_value=np.nan)
    return np.concatenate([np.empty(0), *map(_parse_number_chunk, convert_to_strings(column).chunks)])


def _parse_number_chunk(strings: pa.Array) -> np.ndarray:
    with suppress(pa.ArrowInvalid):  # raised if any value needs the slower parser below
        return strings.cast(pa.float64()).to_numpy(zero_copy_only=False)
    strings = pc.replace_substring(pc.replace_substring(normalize_strings(strings), ",", "."), "−", "-")
    numbers = pc.if_else(pc.match_substring_regex(strings, _NUMBER_PATTERN), strings, None).cast(pa.float64())
    return numbers.to_numpy(zero_copy_only=False)


def _format_zoned_times(utc_s: pa.Array, timezone: str) -> pa.Array:
    """Format Unix seconds as local times in `timezone`, each with its UTC offset."""
    offsets = get_utc_offsets(pc.fill_null(utc_s, 0).to_numpy(), timezone)
    local_times = pc.add(utc_s, 60 * offsets).cast(pa.timestamp("s")).cast(pa.string())
    suffixes = [f"{'-' if offset < 0 else '+'}{abs(offset) // 60:02}:{abs(offset) % 60:02}" for offset in offsets]
    return pc.binary_join_element_wise(local_times, pa.array(suffixes, pa.string()), "")


def _has_mixed_objects(column: pd.Series) -> bool:
    return column.dtype == object and pd.api.types.infer_dtype(column) not in ("string", "integer")


def _cast_to_strings(values: pa.Array) -> pa.Array:
    """Apply the rules of `convert_to_string` to an Arrow array. A UTC timestamp becomes Unix seconds."""
    value_type = values.type
    if isinstance(values, pa.ExtensionArray):
        return _cast_to_strings(values.storage)
    if pa.types.is_dictionary(value_type):
        return _cast_to_strings(values.dictionary).take(values.indices)
    if pa.types.is_fixed_size_binary(value_type) or value_type in (pa.binary(), pa.large_binary()):
        encoded = values.dictionary_encode()
        return pa.array(map(convert_to_string, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)
    if pa.types.is_timestamp(value_type) and value_type.tz == "UTC":
        values = values.cast(pa.timestamp("s", "UTC"), safe=False).cast(pa.int64())
    elif pa.types.is_timestamp(value_type) and value_type.tz and value_type.tz[0] not in "+-":
        utc_s = values.cast(pa.timestamp("s", "UTC"), safe=False).cast(pa.int64())
        if (pc.max(utc_s).as_py() or 0) >= _MAX_ARROW_TIMEZONE_S:
            return _format_zoned_times(utc_s, value_type.tz)
    if pa.types.is_decimal(value_type):
        with suppress(pa.ArrowInvalid):  # raised if a value has a fraction
            values = values.cast(pa.decimal128(38))
    if pa.types.is_floating(value_type):  # one missing value turns a column of integers into floats
        is_int64 = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), 2.0**63))
        return pc.if_else(is_int64, values.cast(pa.int64(), safe=False).cast(pa.string()), values.cast(pa.string()))
    return values.cast(pa.string())
