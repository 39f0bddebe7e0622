"""Flattening of nested objects into columns with dotted names, such as `venue.location.lat`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd
import pyarrow as pa

type Record = Mapping[Any, Any]

MAX_DEPTH = 5  # a deeper object remains one value


def flatten_records(records: Sequence[Record]) -> list[Record]:
    """Return `records` with each nested object replaced by its members."""
    object_keys: set[str] = set()

    def iterate_members(record: Record, prefix: str, depth: int) -> Iterator[tuple[Any, Any]]:
        for key, value in record.items():
            path = f"{prefix}{key}" if prefix else key
            if isinstance(value, dict) and depth < MAX_DEPTH and not _is_category_key(key):
                object_keys.add(path)
                yield from iterate_members(value, f"{path}.", depth + 1)
            else:
                yield path, value

    if not any(isinstance(value, dict) for record in records for value in record.values()):
        return list(records)
    flat_records = [dict(iterate_members(record, "", 0)) for record in records]
    # A null in place of an object must not become a column that competes with the object's members.
    return [
        {key: value for key, value in record.items() if value is not None or key not in object_keys}
        for record in flat_records
    ]


def find_record_lists(document: Record) -> dict[str, list[dict]]:
    """Return each member of `document`, or of an object nested in it, that is a list of objects, by its dotted name."""
    (members,) = flatten_records([document])
    return {
        path: value
        for path, value in members.items()
        if isinstance(value, list) and value and isinstance(value[0], dict) and not _is_category_key(path)
    }


def flatten_frame(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with each column of dicts or structs replaced by their members."""
    parts = {}
    for index, (name, column) in enumerate(frame.items()):
        if isinstance(column.dtype, pd.ArrowDtype) and _is_flattened(str(name), column.dtype.pyarrow_dtype):
            table = flatten_table(pa.table({str(name): pa.array(column)}))
            parts[index] = table.to_pandas(types_mapper=pd.ArrowDtype).set_axis(frame.index)
        elif column.dtype == object and any(isinstance(cell, dict) for cell in column.to_numpy()[:1000]):
            records = flatten_records([{name: cell} for cell in column.where(column.notna(), None)])
            parts[index] = pd.DataFrame(records, frame.index, dtype=object)
    if not parts:
        return frame
    return pd.concat([parts.get(index, frame.iloc[:, [index]]) for index in range(frame.shape[1])], axis="columns")


def flatten_table(table: pa.Table) -> pa.Table:
    """Return `table` with each struct column replaced by its members, recursively."""
    columns = []
    names = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        part = pa.table({name: column})
        part = flatten_table(part.flatten()) if _is_flattened(name, column.type) else part
        columns += part.columns
        names += part.column_names
    return pa.table(columns, names)


def _is_flattened(name: str, column_type: pa.DataType) -> bool:
    return pa.types.is_struct(column_type) and not _is_category_key(name)


def _is_category_key(key: object) -> bool:
    """Return whether `key` names an object such as `{"primary": ..., "alternate": [...]}`, which is one field."""
    return str(key).casefold().endswith("categories")
