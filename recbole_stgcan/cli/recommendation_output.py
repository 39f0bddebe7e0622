"""The output formats of `recommend`: a text table, CSV, JSON, GeoJSON and Parquet, each written batch by batch."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, TextIO

import pandas as pd

from recbole_stgcan.table_formats import format_csv_table, format_text_table, replace_control_characters

MAX_TERM_COUNT = 5  # Score terms that the text table shows for each recommendation.
_DECIMAL_PLACES = {"score": 3, "probability": 3, "latitude": 5, "longitude": 5, "distance_km": 2}
_STRING_COLUMNS = ("user", "venue", "name", "category", "time", "explanation")


def write_recommendations(batches: Iterable[pd.DataFrame], output_format: str, stream: TextIO) -> None:
    """Write recommendations to a stream, holding one batch in memory at a time.

    Args:
        batches: The tables that `Recommender.stream` yields.
        output_format: One of `table`, `csv`, `json`, `geojson` and `parquet`.
        stream: The text stream to write to. Parquet is written to its binary buffer.
    """
    match output_format:
        case "parquet":
            _write_parquet(batches, stream.buffer)
        case "csv":
            stream.writelines(
                format_csv_table(_encode_explanations(batch), index == 0) for index, batch in enumerate(batches)
            )
        case "json":
            stream.writelines(_format_json_array("[", map(_convert_to_records, batches), "]"))
        case "geojson":
            features = (list(map(_convert_to_feature, _convert_to_records(batch))) for batch in batches)
            stream.writelines(_format_json_array('{"type": "FeatureCollection", "features": [', features, "]}"))
        case _:
            stream.writelines(
                ("\n" if index else "") + _format_batch(batch) + "\n" for index, batch in enumerate(batches)
            )


def _format_batch(batch: pd.DataFrame) -> str:
    """Format a batch without its empty columns, and with each explanation indented below its row."""
    table = batch.drop(columns="explanation", errors="ignore")
    table = table.dropna(axis=1, how="all") if len(table) else table
    header, separator, *rows = format_text_table(table.round(_DECIMAL_PLACES).fillna("")).split("\n")
    if "explanation" in batch:
        rows = [
            "\n      ".join([row, *map(replace_control_characters, _format_explanation(explanation))])
            for row, explanation in zip(rows, batch["explanation"], strict=True)
        ]
    return "\n".join([header, separator, *rows])


def _format_explanation(explanation: dict[str, Any]) -> list[str]:
    """Return the lines of a text explanation (`reasons`) or of a score decomposition (`terms`)."""
    if "reasons" in explanation:
        return ["; ".join(explanation["reasons"])]
    other_users = explanation["others"]
    items_by_title = {
        "terms": [f"{name} {value:+.2f}" for name, value in explanation["terms"].items()][:MAX_TERM_COUNT],
        "past visits": ["{venue} at {time:.16} {weight:+.2f}".format(**visit) for visit in explanation["visits"]],
        "other people": ["{count}, together {weight:+.2f}".format(**other_users)] if other_users["count"] else [],
    }
    return [f"{title}: {', '.join(items)}" for title, items in items_by_title.items() if items]


def _convert_to_records(batch: pd.DataFrame) -> list[dict[str, Any]]:
    """Return the rows with None for each missing value, because JSON has no NaN."""
    nullable_columns = {
        str(name): column.astype(object).where(column.notna(), None) for name, column in batch.items() if column.hasnans
    }
    return batch.assign(**nullable_columns).to_dict("records")


def _convert_to_feature(record: dict[str, Any]) -> dict[str, Any]:
    """Convert a row to a GeoJSON point feature."""
    point = {"type": "Point", "coordinates": [record.pop("longitude"), record.pop("latitude")]}
    return {"type": "Feature", "geometry": point, "properties": record}


def _format_json_array(prefix: str, batches: Iterable[list], suffix: str) -> Iterator[str]:
    """Yield a JSON array with one object on each line. `json.dumps(indent=...)` is five times slower."""
    yield prefix + "\n"
    for index, batch in enumerate(filter(None, batches)):
        yield (",\n" if index else "") + ",\n".join(map(json.dumps, batch))
    yield f"\n{suffix}\n"


def _write_parquet(batches: Iterable[pd.DataFrame], stream: BinaryIO) -> None:
    """Write one row group for each batch. String columns are typed explicitly, since a batch may hold only nulls."""
    import pyarrow.parquet

    writer = None
    for batch in map(_encode_explanations, batches):
        table = pyarrow.table(
            {name: pyarrow.array(batch[name], pyarrow.string() if name in _STRING_COLUMNS else None) for name in batch}
        )
        writer = writer or pyarrow.parquet.ParquetWriter(stream, table.schema)
        writer.write_table(table)
    if writer:
        writer.close()


def _encode_explanations(batch: pd.DataFrame) -> pd.DataFrame:
    """Return the batch with each explanation as a JSON string."""
    return batch.assign(**{name: batch[name].map(json.dumps).astype(object) for name in batch.filter(["explanation"])})
