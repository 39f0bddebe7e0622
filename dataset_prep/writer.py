"""Construction and writing of the tables of a dataset's atomic files."""

from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from .atomic import COLUMNS, NO_CATEGORY, NUMERIC_COLUMNS, build_visit_quadruples
from .categories import get_primary_category

_BATCH_ROW_COUNT = 1 << 18


def build_atomic_tables(visits: pd.DataFrame, venues: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return the table of each atomic file, by file suffix, for the cleaned `visits` and `venues`."""
    tables = {"inter": visits, "gps": venues[COLUMNS["gps"]], "tkg": build_visit_quadruples(visits)}
    if "category" in venues:
        item = venues[COLUMNS["item"]].astype(object).fillna({"category": NO_CATEGORY})
        labels = item["category"]
        item["category"] = labels.map({label: get_primary_category(label) for label in labels.unique()}).astype(object)
        if (has_several := labels != item["category"]).any():
            item["categories"] = labels.where(has_several, "")
        # Venues and categories share one namespace of entity ids, so the prefixes prevent collisions.
        entity_ids = "venue:" + item["item_id"]
        tables["item"] = item
        tables["kg"] = pd.DataFrame(
            {"head_id": entity_ids, "relation_id": "has_category", "tail_id": "category:" + item["category"]}
        )
        tables["link"] = pd.DataFrame({"item_id": item["item_id"], "entity_id": entity_ids})
    if "listed" in venues:
        place = venues.filter([*COLUMNS["place"], "opening_hours"])
        tables["place"] = place.astype({"name": object}).fillna({"name": "", "opening_hours": ""})
    return tables


def write_atomic_file(path: Path, table: pd.DataFrame) -> None:
    """Write `table` to `path` as tab-separated UTF-8, with RecBole's `name:type` header."""
    header = [f"{name}:{'float' if name in NUMERIC_COLUMNS else 'token'}" for name in table]
    columns = [pa.array(table[name]) if name in NUMERIC_COLUMNS else _quote_labels(table[name]) for name in table]
    with path.open("wb") as stream:
        stream.write("\t".join(header).encode() + b"\n")
        # Arrow's CSV writer quotes either all strings or none, and pandas' is ten times slower.
        for start in range(0, len(table), _BATCH_ROW_COUNT):
            fields = [column.slice(start, _BATCH_ROW_COUNT).cast(pa.string()) for column in columns]
            lines = pc.binary_join_element_wise(*fields, "\t")
            stream.write(pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")[0].as_buffer())
            stream.write(b"\n")


def _quote_labels(column: pd.Series) -> pa.Array:
    """Quote the labels that contain a quote. `parse_labels` has already removed tabs and line breaks."""
    categorical = column.astype("category").cat
    labels = pa.array(categorical.categories, pa.string())
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(labels, '"', '""'), '"', "")
    return pa.DictionaryArray.from_arrays(
        categorical.codes, pc.if_else(pc.match_substring(labels, '"'), quoted, labels)
    )
