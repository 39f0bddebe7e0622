"""The schema and the reader of RecBole atomic files: tab-separated tables with `name:type` headers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from recbole_stgcan.errors import UserError

from .manifest import MANIFEST_FILE, read_column_names, read_manifest

SPLITS = ("train", "valid", "test")
NO_CATEGORY = "unknown"  # the category of a venue that has none, if any other venue has one
COORDINATE_COLUMNS = ["latitude", "longitude"]
FLAG_COLUMNS = ("public", "closed", "listed", "private")  # `listed`: whether a venue table contains the venue
_INTEGER_COLUMNS = ("timestamp", "utc_offset", "stay_seconds")
NUMERIC_COLUMNS = (*_INTEGER_COLUMNS, *COORDINATE_COLUMNS, *FLAG_COLUMNS)
COLUMNS = {
    "inter": ["user_id", "item_id", "timestamp", "utc_offset"],
    "gps": ["item_id", "latitude", "longitude"],
    "tkg": ["head_id", "relation_id", "tail_id", "timestamp"],
    "item": ["item_id", "category"],
    "place": ["item_id", "name", *FLAG_COLUMNS],
    "kg": ["head_id", "relation_id", "tail_id"],
    "link": ["item_id", "entity_id"],
}
_OPTIONAL_COLUMNS = ("stay_seconds", "split", "trajectory", "categories", "opening_hours")


@dataclass(frozen=True)
class AtomicFiles:
    """A dataset's tables, named by file suffix. A string column of a file is a Categorical with sorted categories.

    Attributes:
        manifest: The keys of `Manifest`, and `directory`, the absolute path, if the manifest was read from disk.
        inter: The visits, sorted by user and time.
        gps: The position of each venue, in degrees.
        tkg: The temporal knowledge graph.
        item: The primary category of each venue and, in `categories`, the label of a venue that has several.
        kg: The categories as knowledge graph triples.
        link: The entity id of each venue in `kg`.
        place: The name, the flags and any opening hours of each venue.
    """

    manifest: dict[str, Any]
    inter: pd.DataFrame
    gps: pd.DataFrame
    tkg: pd.DataFrame
    item: pd.DataFrame | None = None
    kg: pd.DataFrame | None = None
    link: pd.DataFrame | None = None
    place: pd.DataFrame | None = None


def compute_temporal_cutoffs(time_s: np.ndarray) -> np.ndarray:
    """Return the start times [2] of validation and test in the temporal 80/10/10 split (`protocol=future`)."""
    ranks = [len(time_s) * 8 // 10, len(time_s) * 9 // 10]
    return np.partition(time_s, ranks)[ranks]


def build_visit_quadruples(visits: pd.DataFrame) -> pd.DataFrame:
    """Return the .tkg table, with one timestamped edge from the user to the venue for each row of `visits`."""
    relations = pd.Categorical.from_codes(np.zeros(len(visits), np.int8), ["visit"])
    columns = (visits["user_id"], relations, visits["item_id"], visits["timestamp"])
    return pd.DataFrame(dict(zip(COLUMNS["tkg"], columns, strict=True)), copy=False)


def read_atomic_files(directory: Path) -> AtomicFiles:
    """Read and validate the atomic files in `directory`.

    Returns:
        The tables. If .tkg or the column `utc_offset` is absent, it is derived from .inter and .gps.

    Raises:
        UserError: If a file is missing or invalid, or another process rebuilds the directory during the read.
    """
    manifest: dict[str, Any] = dict(read_manifest(directory))
    hint = (
        f"Move {directory} and prepare the dataset again."
        if manifest
        else f"To convert atomic files with another schema, pass --dataset=NEW_NAME --source={directory}"
    )
    paths = {suffix: directory / f"{directory.absolute().name}.{suffix}" for suffix in COLUMNS}
    tables = {}
    for suffix, path in paths.items():
        if path.is_file():
            tables[suffix] = _read_table(path, COLUMNS[suffix], hint)
        elif suffix in ("inter", "gps") or path.name in manifest.get("files", ()):
            raise UserError(f"{path} is missing. {hint}")
    if read_manifest(directory).get("files") != manifest.get("files"):
        raise UserError(f"{directory} was rebuilt by another process while it was being read. Run the command again.")
    inter = tables["inter"]
    if inter.empty or (manifest and len(inter) < manifest["steps"][-1]["checkins"]):
        raise UserError(
            f"{paths['inter']} has lost rows. {hint} If they were removed on purpose, delete {MANIFEST_FILE}."
        )
    if "split" in inter and (invalid_splits := set(inter["split"].cat.categories) - set(SPLITS)):
        raise UserError(f"{paths['inter']} has split {min(invalid_splits)!r}. Expected train, valid or test.")
    positions = _get_venue_positions(paths["gps"], tables["gps"], inter["item_id"].cat.categories)
    if "place" in tables:
        _get_venue_positions(paths["gps"], tables["gps"], tables["place"]["item_id"].cat.categories)
    if "utc_offset" not in inter:
        from .timezones import find_timezones, get_utc_offsets  # only files from another program need the time zone map

        zones = find_timezones(positions["latitude"], positions["longitude"]).take(
            inter["item_id"].cat.codes.to_numpy()
        )
        inter.insert(3, "utc_offset", get_utc_offsets(inter["timestamp"], zones))
    if manifest:  # a run stores the manifest, and `forget` must find the dataset from any working directory
        manifest["directory"] = str(directory.resolve())
    else:
        tables["inter"] = inter.sort_values(["user_id", "timestamp"], ignore_index=True)
    if "tkg" not in tables:
        tables["tkg"] = build_visit_quadruples(tables["inter"])
    return AtomicFiles(manifest, **tables)


def _read_table(path: Path, schema_columns: list[str], hint: str) -> pd.DataFrame:
    header = read_column_names(path)
    if missing := [name for name in schema_columns if name not in (*header, "utc_offset", "private")]:
        raise UserError(f"{path} has no column {', '.join(missing)}. {hint}")
    names = [name for name in (*schema_columns, *_OPTIONAL_COLUMNS) if name in header]
    types = {name: pa.float64() if name in NUMERIC_COLUMNS else pa.string() for name in names}
    try:
        table = pyarrow.csv.read_csv(
            path,
            pyarrow.csv.ReadOptions(column_names=header, skip_rows=1),
            pyarrow.csv.ParseOptions(delimiter="\t"),
            pyarrow.csv.ConvertOptions(column_types=types, include_columns=names),
        )
    except pa.ArrowInvalid as error:
        raise UserError(f"{path} is damaged: {str(error)[:200]!r}. Fix it, or prepare the dataset again.") from error
    return pd.DataFrame({name: _convert_column(path, name, table[name]) for name in names}, copy=False)


def _convert_column(path: Path, name: str, values: pa.ChunkedArray) -> np.ndarray | pd.Categorical:
    if name in NUMERIC_COLUMNS:
        numbers = values.to_numpy()
        if not np.isfinite(numbers).all():
            raise UserError(f"{path} has no {name} in row {np.argmin(np.isfinite(numbers)) + 1}. Expected a number.")
        return np.floor(numbers).astype(np.int64) if name in _INTEGER_COLUMNS else numbers.copy()
    labels = values.dictionary_encode().to_pandas().array
    if "" in labels.categories and name not in ("category", "name", "categories", "opening_hours"):
        raise UserError(f"{path} has no {name} in row {np.argmax(labels == '') + 1}. Expected a non-empty string.")
    return labels.reorder_categories(labels.categories.sort_values())


def _get_venue_positions(path: Path, gps: pd.DataFrame, venue_ids: pd.Index) -> pd.DataFrame:
    """Return the rows of `gps` for `venue_ids`. The table is validated, because users may edit its file."""
    positions = gps.astype({"item_id": object}).set_index("item_id")
    is_out_of_range = (positions["latitude"].abs() > 90) | (positions["longitude"].abs() > 180)
    for problem, invalid_ids in (
        ("no position", venue_ids.difference(positions.index)),
        ("more than one position", positions.index[positions.index.duplicated()]),
        ("a position out of range", positions.index[is_out_of_range]),
    ):
        if len(invalid_ids):
            raise UserError(
                f"{path} has {problem} for venue {invalid_ids[0]}. Expected one row for each venue, "
                "with a latitude in [-90, 90] and a longitude in [-180, 180]."
            )
    return positions.loc[venue_ids]
