"""Conversion of a dataset and a training schema to and from the arrays and JSON that a run directory stores."""

import hashlib
from collections import defaultdict
from typing import Any

import numpy as np

from recbole_stgcan.data.dataset import Dataset, DatasetStatistics, TrainingSchema
from recbole_stgcan.data.ids import Vocabulary
from recbole_stgcan.data.interactions import EventTable, InteractionLog, InteractionTable
from recbole_stgcan.data.venues import VenueTable
from recbole_stgcan.dataset_prep.atomic import COORDINATE_COLUMNS, FLAG_COLUMNS
from recbole_stgcan.files import hash_json

# The JSON key of each text column of the venue table.
_TEXT_KEYS = {"name": "names", "category_label": "category_labels", "opening_hours": "opening_hours"}


def serialize_arrays(dataset: Dataset) -> dict[str, np.ndarray]:
    """Return contiguous arrays keyed by `TABLE/COLUMN`, and `triples`. A flag that no venue has is omitted."""
    flags = [flag for flag in FLAG_COLUMNS if getattr(dataset.venue_table, flag).any()]
    tables = {
        "venues": {name: getattr(dataset.venue_table, name) for name in (*COORDINATE_COLUMNS, "category", *flags)},
        "checkins": dataset.checkins.get_columns(),
        "events": dataset.log.events.get_columns(),
    }
    arrays = {f"{table}/{name}": array for table, columns in tables.items() for name, array in columns.items()}
    return {key: np.ascontiguousarray(array) for key, array in (arrays | {"triples": dataset.triples}).items()}


def serialize_vocabulary(dataset: Dataset) -> dict[str, list]:
    """Return the dataset's ids, and each text column of its venue table that has a value, as JSON."""
    texts = {key: getattr(dataset.venue_table, name).tolist() for name, key in _TEXT_KEYS.items()}
    return dataset.vocabulary.to_json() | {key: values for key, values in texts.items() if any(values)}


def deserialize_dataset(
    arrays: dict[str, np.ndarray], vocabulary_json: dict[str, list], manifest: dict, *, is_temporal_split: bool
) -> Dataset:
    """Rebuild a dataset from its stored form.

    Args:
        arrays: The result of `serialize_arrays`.
        vocabulary_json: The result of `serialize_vocabulary`.
        manifest: The dataset's manifest.
        is_temporal_split: Whether the dataset was split by the `future` protocol.
    """
    tables = defaultdict[str, dict[str, Any]](dict)
    for key, array in arrays.items():
        table, _, column = key.partition("/")
        tables[table][column] = array
    for name, key in _TEXT_KEYS.items():
        if key in vocabulary_json:
            tables["venues"][name] = np.array(vocabulary_json[key], object)
    vocabulary = Vocabulary.from_json(vocabulary_json)
    venue_table = VenueTable.from_columns(
        vocabulary.venues, vocabulary.categories, not is_temporal_split, **tables["venues"]
    )
    log = InteractionLog(vocabulary.users, InteractionTable(**tables["checkins"]), EventTable(**tables["events"]))
    return Dataset(venue_table, log, is_temporal_split, arrays["triples"], manifest)


def serialize_training_schema(schema: TrainingSchema) -> dict[str, Any]:
    """Return `schema` as JSON."""
    return schema.vocabulary.to_json() | {"extent": schema.statistics, "triples": schema.triples.tolist()}


def deserialize_training_schema(stored: dict[str, Any]) -> TrainingSchema:
    """Rebuild a training schema from the result of `serialize_training_schema`."""
    return TrainingSchema(
        Vocabulary.from_json(stored),
        DatasetStatistics(*stored["extent"]),
        np.array(stored["triples"], np.int32).reshape(-1, 3),
    )


def compute_fingerprint(dataset: Dataset) -> str:
    """Return a SHA-256 hex digest of the dataset's ids and arrays. Stored cache keys depend on its exact value."""
    vocabulary_json = serialize_vocabulary(dataset)
    vocabulary_json.pop("names", None)  # no result depends on them
    digest = hashlib.sha256(hash_json(vocabulary_json).encode())
    for array in serialize_arrays(dataset).values():
        digest.update(array.tobytes())
    return digest.hexdigest()
