"""Build a dataset from atomic files: index the ids, apply the protocol, and assign each event to a split."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from recbole_stgcan.config.split_options import SplitOptions, format_split_options
from recbole_stgcan.data.arrays import compute_run_positions, pack_time_keys
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.data.ids import IdMap
from recbole_stgcan.data.interactions import EventTable, InteractionLog, InteractionTable, Split
from recbole_stgcan.data.protocols import DEFAULT_PROTOCOLS, apply_protocol
from recbole_stgcan.data.venues import VenueTable
from recbole_stgcan.dataset_prep.atomic import (
    FLAG_COLUMNS,
    SPLITS,
    AtomicFiles,
    compute_temporal_cutoffs,
    read_atomic_files,
)
from recbole_stgcan.dataset_prep.catalog import get_dataset_kind
from recbole_stgcan.errors import UserError
from recbole_stgcan.progress import show_status

logger = logging.getLogger(__name__)


@show_status("loading the dataset")
def load_dataset(
    directory: Path, protocol: str | None, fold: int = 0, split_options: SplitOptions | None = None
) -> tuple[Dataset, str]:
    """Load the prepared dataset in `directory` and split it.

    Args:
        directory: The directory of the atomic files.
        protocol: The protocol's name, or None for the default of this kind of dataset.
        fold: The number of final check-ins to drop for each user under `leave_one_out`.
        split_options: The value of `Settings.split_options`.

    Returns:
        The dataset and the name of the protocol that was applied.

    Raises:
        UserError: The files are invalid, or a split has no queries.
    """
    files = read_atomic_files(directory)
    protocol = protocol or (
        "leave_one_out" if fold else DEFAULT_PROTOCOLS[get_dataset_kind(directory.name, files.inter.columns)]
    )
    return build_dataset(files, protocol, fold, split_options), protocol


@show_status("indexing and splitting the visits")
def build_dataset(
    files: AtomicFiles, protocol: str | None, fold: int = 0, split_options: SplitOptions | None = None
) -> Dataset:
    """Return the indexed and split dataset of `files`.

    Args:
        files: The parsed atomic files.
        protocol: The protocol's name, or None to assign every row to the training split.
        fold: The number of final check-ins to drop for each user under `leave_one_out`.
        split_options: The value of `Settings.split_options`.

    Raises:
        UserError: A split has no queries, or the source's own split is not chronological.
    """
    if protocol != "trajectory" and _has_benchmark_duplicates(files.manifest):
        files = replace(
            files,
            inter=files.inter.drop_duplicates(["user_id", "item_id", "timestamp"]),
            tkg=files.tkg.drop_duplicates(),
            manifest=files.manifest | {"repeats": 0},
        )
    users = _collect_ids(files.inter["user_id"])
    venues = _collect_ids(files.inter["item_id"])
    venues = venues if files.place is None else venues.union(_collect_ids(files.place["item_id"]))
    rows = _build_indexed_rows(files.inter, users, venues)
    split, is_target = apply_protocol(rows, protocol or "future", fold, split_options or {})
    split = split if protocol else np.full_like(split, Split.TRAIN)
    visits = EventTable(
        rows["user"].to_numpy(), rows["venue"].to_numpy(), rows["time_s"].to_numpy(), split.astype(np.int8)
    )
    checkins = InteractionTable(
        **visits.get_columns(),
        offset_min=rows["offset_min"].to_numpy(),
        stay_s=rows["stay_s"].to_numpy(),
        position=np.zeros(len(rows), dtype=np.int32),
        is_target=is_target,
    ).take_rows(split != Split.DROPPED)
    checkins.position[:] = compute_run_positions(checkins.user)
    for required_split in (Split.TRAIN, Split.VALID, Split.TEST) if protocol else ():
        if not len(checkins.find_target_rows(required_split)):
            flags = format_split_options(split_options or {}) or f"fold={fold}"
            raise UserError(
                f"The {protocol} protocol leaves no {required_split.name.lower()} queries with {flags}: "
                "the histories are too short. Use more data, another --protocol, other split settings or fewer folds."
            )
    if (
        protocol == "future"
        and files.manifest.get("has_attribute_conflicts")
        and (visits.time_s[split != Split.TRAIN] < compute_temporal_cutoffs(visits.time_s)[0]).any()
    ):
        logger.warning(
            "Some venues have several positions or categories. One was chosen from the first 80% of the rows, which "
            "include held-out rows under this split. To prevent that leakage, give each venue one value in the source."
        )
    is_cut_in_time = protocol in ("future", None)
    return Dataset(
        venue_table=_build_venue_table(files, venues, has_catalog=not is_cut_in_time),
        log=InteractionLog(IdMap(users), checkins, _build_events(files.tkg, users, venues, visits)),
        is_temporal_split=is_cut_in_time,
        triples=_build_triples(files, venues),
        manifest=files.manifest,
    )


def _has_benchmark_duplicates(manifest: dict) -> bool:
    """Return whether duplicates were kept only to match published counts. They inflate other protocols' metrics."""
    return manifest.get("kind") == "trajectories" and "keep_duplicates" not in manifest["given_options"]


def _collect_ids(column: pd.Series) -> pd.Index:
    """Return the sorted distinct ids in `column`."""
    return pd.Index(column.dropna().unique().tolist(), dtype=object).sort_values()


def _encode_ids(column: pd.Series, ids: pd.Index) -> np.ndarray:
    """Return each value's 1-based index in `ids`, or 0 if it is missing or unknown."""
    categorical = column.astype("category").cat
    return np.append(ids.get_indexer(categorical.categories) + 1, 0).astype(np.int32)[categorical.codes.to_numpy()]


def _build_indexed_rows(inter: pd.DataFrame, users: pd.Index, venues: pd.Index) -> pd.DataFrame:
    """Return the interactions with indices in place of ids, sorted by user and time."""
    columns = {
        "user": _encode_ids(inter["user_id"], users),
        "venue": _encode_ids(inter["item_id"], venues),
        "time_s": inter["timestamp"].to_numpy(np.int64),
        "offset_min": inter["utc_offset"].to_numpy(np.int16),
        "stay_s": inter["stay_seconds"].to_numpy(np.int32)
        if "stay_seconds" in inter
        else np.zeros(len(inter), np.int32),
    }
    if "split" in inter:
        columns["split"] = _encode_ids(inter["split"], pd.Index(SPLITS)) - 1
    if "trajectory" in inter:
        columns["trajectory"] = pd.factorize(inter["trajectory"])[0]
    order = np.argsort(pack_time_keys(columns["user"], columns["time_s"]), kind="stable")
    return pd.DataFrame({name: column[order] for name, column in columns.items()}, copy=False)


def _build_venue_table(files: AtomicFiles, venues: pd.Index, has_catalog: bool) -> VenueTable:
    """Return the coordinates, categories, names, opening hours and flags of `venues`. Row 0 is padding."""
    coordinates = np.zeros((2, len(venues) + 1))
    coordinates[:, _encode_ids(files.gps["item_id"], venues)] = files.gps[["latitude", "longitude"]].to_numpy().T
    coordinates[:, 0] = 0
    category = np.zeros(len(venues) + 1, dtype=np.int32)
    category_names = (
        pd.Index([]) if files.item is None else _collect_ids(files.item["category"]).drop("", errors="ignore")
    )
    if files.item is not None:
        category[_encode_ids(files.item["item_id"], venues)] = _encode_ids(files.item["category"], category_names)
        category[0] = 0
    venue_table = VenueTable.from_columns(
        IdMap(venues),
        IdMap(category_names),
        has_catalog,
        latitude=coordinates[0],
        longitude=coordinates[1],
        category=category,
    )
    for table, column, texts in (
        (files.item, "categories", venue_table.category_label),
        (files.place, "name", venue_table.name),
        (files.place, "opening_hours", venue_table.opening_hours),
    ):
        if table is not None and column in table:
            values = table[column].to_numpy(object)
            texts[_encode_ids(table["item_id"], venues)] = np.where(values == "", np.array(None), values)
            texts[0] = None
    if files.place is not None:
        venue = _encode_ids(files.place["item_id"], venues)
        for flag in files.place.columns.intersection(FLAG_COLUMNS):
            getattr(venue_table, flag)[venue] = files.place[flag] > 0
    return venue_table


def _build_events(tkg: pd.DataFrame, users: pd.Index, venues: pd.Index, checkins: EventTable) -> EventTable:
    """Return the quadruples, each in the latest split of its matching check-ins, or in training if none matches."""
    events = EventTable(
        user=_encode_ids(tkg["head_id"], users),
        venue=_encode_ids(tkg["tail_id"], venues),
        time_s=tkg["timestamp"].to_numpy(np.int64),
        split=np.zeros(len(tkg), dtype=np.int8),
    )
    events = events.take_rows(np.argsort(pack_time_keys(events.user, events.time_s), kind="stable"))
    held_out = checkins.take_rows(checkins.split != Split.TRAIN)
    if not len(held_out):
        return events.take_rows((events.user > 0) & (events.venue > 0))
    held_out_keys = np.unique(pack_time_keys(held_out.user, held_out.time_s))

    def compute_match_keys(visits: EventTable) -> np.ndarray:
        """Return one integer per (user, time, venue), or -1 if no held-out check-in has that user and time."""
        key = pack_time_keys(visits.user, visits.time_s)
        key_index = np.searchsorted(held_out_keys, key) % len(held_out_keys)
        return np.where(held_out_keys[key_index] == key, (key_index << 32) | visits.venue, -1)

    splits = pd.Series(held_out.split).groupby(compute_match_keys(held_out)).max()
    events.split[:] = splits.reindex(compute_match_keys(events), fill_value=Split.TRAIN).to_numpy()
    return events.take_rows((events.user > 0) & (events.venue > 0) & (events.split != Split.DROPPED))


def _build_triples(files: AtomicFiles, venues: pd.Index) -> np.ndarray:
    """Return the (head, relation, tail) indices [N, 3]. Entities not linked to a venue are indexed after the venues."""
    if files.kg is None or files.link is None:
        return np.zeros((0, 3), dtype=np.int32)
    entities = _collect_ids(files.kg["head_id"]).union(_collect_ids(files.kg["tail_id"]))
    index = np.zeros(len(entities) + 1, dtype=np.int32)
    index[_encode_ids(files.link["entity_id"], entities)] = _encode_ids(files.link["item_id"], venues)
    unlinked = np.flatnonzero(index[1:] == 0) + 1
    index[unlinked] = len(venues) + 1 + np.arange(len(unlinked))
    head, tail = (index[_encode_ids(files.kg[column], entities)] for column in ("head_id", "tail_id"))
    return np.stack([head, _encode_ids(files.kg["relation_id"], _collect_ids(files.kg["relation_id"])), tail], axis=1)
