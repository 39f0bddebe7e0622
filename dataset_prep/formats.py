"""File format detection, and the readers for journals, Parquet, JSON and DataFrames."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from recbole_stgcan.errors import UserError

from .archives import SourceFile
from .columns import count_known_columns
from .delimited import SAMPLE_BYTES, RawFrame, read_delimited, transcode_to_utf8
from .journal import SIGNATURE, read_journal
from .nesting import find_record_lists, flatten_frame, flatten_records, flatten_table
from .options import PrepareOptions
from .record_keys import format_keys

MIN_KNOWN_KEYS = 2  # a venue's id and one attribute; a visit has more
KEY_SAMPLE_RECORDS = 100
# A comment or a Markdown fence is invalid, but the JSON reader's error names it, unlike that of the CSV reader.
_JSON_START = re.compile(rb'\s*(?:(?://|```).*+\s+)?(?:\[\s*)?\{\s*"')
_CONSECUTIVE_OBJECTS = re.compile(rb"\}[ \t]*[\r\n]\s*\{")  # a single JSON value cannot contain this


def read_raw_frames(
    file: SourceFile, content: bytes, options: PrepareOptions, validate_row_count: Callable[[int], None]
) -> list[RawFrame]:
    """Detect the format of a file from its content, and read it.

    Args:
        file: The file.
        content: Its decompressed content.
        options: The read options.
        validate_row_count: Called with the row count before the rows are loaded, if the format stores that count.

    Returns:
        The visit and venue tables of a journal, or the one table of any other file.

    Raises:
        UserError: If the content is corrupt or has no supported format.
    """
    if content.startswith(SIGNATURE):
        return [
            RawFrame(wrap_frame(frame).cells, index_unit="row", is_journal=True) for frame in read_journal(file.path)
        ]
    if content.startswith(b"PAR1"):
        from pyarrow.parquet import ParquetFile  # slow to import, and text files do not need it

        try:
            parquet = ParquetFile(pa.BufferReader(content), coerce_int96_timestamp_unit="us")
            validate_row_count(parquet.metadata.num_rows)
            int96_names = {column.path for column in parquet.schema if column.physical_type == "INT96"}
            return [_wrap_arrow_table(_mark_as_utc(flatten_table(parquet.read()), int96_names))]
        except (pa.ArrowException, OSError) as error:
            raise UserError(f"{file.label} is a truncated or corrupt Parquet file. Export it again.") from error
    content, encoding = transcode_to_utf8(file.label, content, options.encoding)
    is_json = _JSON_START.match(content)
    raw_frame = _read_json(file.label, content, options) if is_json else read_delimited(file, content, options)
    if encoding == "cp1252" and not options.encoding:
        raw_frame.notes.append("text decoded as Windows-1252 (if names are garbled, pass --encoding)")
    return [raw_frame]


def wrap_frame(frame: pd.DataFrame) -> RawFrame:
    """Wrap `frame`, with its rows numbered from 1. A named index becomes a column, because it may hold a field."""
    if any(name is not None and name not in frame for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    return RawFrame(flatten_frame(frame.set_axis(pd.RangeIndex(1, len(frame) + 1))), index_unit="row")


def _wrap_arrow_table(table: pa.Table) -> RawFrame:
    return wrap_frame(table.to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True))


def _mark_as_utc(table: pa.Table, names: set[str]) -> pa.Table:
    """Give the columns `names` the zone UTC. Spark stores instants as INT96, which Arrow reads without a zone."""
    fields = [
        field.with_type(pa.timestamp(field.type.unit, "UTC"))
        if field.name in names and pa.types.is_timestamp(field.type) and not field.type.tz
        else field
        for field in table.schema
    ]
    return table.cast(pa.schema(fields)) if names else table


def _select_timestamp_fields(fields: Iterable[pa.Field]) -> list[pa.Field]:
    """Return the timestamp fields as string fields, within their enclosing structs."""
    selected_fields = []
    for field in fields:
        if pa.types.is_timestamp(field.type):
            selected_fields.append(field.with_type(pa.string()))
        elif pa.types.is_struct(field.type) and (members := _select_timestamp_fields(field.type)):
            selected_fields.append(field.with_type(pa.struct(members)))
    return selected_fields


def _has_rounded_integers(table: pa.Table) -> bool:
    """Return whether a float column may hold integers that Arrow rounded, as it does with those beyond int64."""
    return any(
        (pc.max(pc.abs(column)).as_py() or 0) >= 2**53 for column in table.columns if column.type == pa.float64()
    )


def _wrap_json_objects(objects: list[dict]) -> RawFrame:
    return wrap_frame(pd.DataFrame(flatten_records(objects), dtype=object))


def _convert_feature(feature: dict) -> dict:
    """Return the id, the properties and the geometry of a GeoJSON feature as one record."""
    record = {"id": feature["id"]} if "id" in feature else {}
    geometry = feature.get("geometry")
    return record | (feature.get("properties") or {}) | {"geometry": geometry and json.dumps(geometry)}


def _unwrap_records(label: str, document: dict, overrides: Mapping[str, str]) -> RawFrame | None:
    """Return the list of records in an object such as `{"items": [...]}`, or None if the object is itself a record.

    Raises:
        UserError: If several lists could be the table.
    """

    def count_known_keys(records: list[dict]) -> int:
        return count_known_columns(list(set().union(*flatten_records(records[:KEY_SAMPLE_RECORDS]))), overrides)

    lists = find_record_lists(document)
    key_counts = {path: count_known_keys(records) for path, records in lists.items()}
    if not lists or count_known_keys([document]) > max(MIN_KNOWN_KEYS - 1, *key_counts.values()):
        return None
    path, *other_paths = [path for path, count in key_counts.items() if count >= MIN_KNOWN_KEYS] or lists
    if other_paths:
        raise UserError(
            f"{label} is a JSON object with several lists of records: {format_keys([path, *other_paths])}. Save "
            "each list as a file, and pass the visits as --source and the venues as --places."
        )
    raw_frame = _wrap_json_objects(lists[path])
    raw_frame.notes.append(f"records read from the JSON key {path!r}, and any other key ignored")
    return raw_frame


def _read_json(label: str, content: bytes, options: PrepareOptions) -> RawFrame:
    """Read a JSON array of objects, an object that wraps one, a GeoJSON feature collection, or JSON Lines."""
    from pyarrow.json import ParseOptions, read_json  # other formats do not need it

    try:
        if content.lstrip().startswith(b"["):
            return _wrap_json_objects(json.loads(content))
        if b'"FeatureCollection"' in content[:1000] + content[-100:]:
            return _wrap_json_objects(list(map(_convert_feature, json.loads(content).get("features"))))
        if not _CONSECUTIVE_OBJECTS.search(content):
            text = content.decode().strip()
            document, end_index = json.JSONDecoder().raw_decode(text)
            if end_index == len(text) and (raw_frame := _unwrap_records(label, document, options.column or {})):
                return raw_frame
        with suppress(pa.ArrowInvalid):  # Arrow is much faster, but requires one type for each key
            # Arrow would infer timestamps from strings and discard their UTC offsets, so those keys stay strings.
            sample = read_json(pa.BufferReader(content[: content.find(b"\n", SAMPLE_BYTES) + 1 or None]))
            schema = pa.schema(_select_timestamp_fields(sample.schema))
            table = flatten_table(read_json(pa.BufferReader(content), parse_options=ParseOptions(schema)))
            if not _has_rounded_integers(table):
                return _wrap_arrow_table(table)
        # Parsing all lines as one array keeps the line numbers in an error message correct.
        lines = (line + b"," if line.strip() else line for line in content.splitlines())
        return _wrap_json_objects(json.loads(b"[%b null]" % b"\n".join(lines))[:-1])
    except (pa.ArrowException, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(
            f"Cannot parse {label} as JSON ({str(error)[:150]}). Expected a list of objects, or one object per line."
        ) from error
