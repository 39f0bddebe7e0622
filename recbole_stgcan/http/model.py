"""A loaded model and its version."""

import hashlib
from typing import NamedTuple, Self

import numpy as np

from recbole_stgcan.files import get_properties_directory, hash_file, hash_json
from recbole_stgcan.serving.recommender import Recommender
from recbole_stgcan.storage.run import (
    DATA_FILE,
    DISCOVERY_WEIGHTS_FILE,
    REFIT_WEIGHTS_FILE,
    VOCABULARY_FILE,
    WEIGHTS_FILE,
)

VERSION_LENGTH = 16


class ServedModel(NamedTuple):
    """A recommender, with the value of the `Model-Version` header."""

    recommender: Recommender
    version: str

    @classmethod
    def from_recommender(cls, recommender: Recommender) -> Self:
        """Derive the version from the weights and the base dataset. Paths and journal writes do not affect it."""
        if run := recommender.run:
            file_names = (WEIGHTS_FILE, REFIT_WEIGHTS_FILE, DISCOVERY_WEIGHTS_FILE, DATA_FILE, VOCABULARY_FILE)
            hashes = [run.manifest["sha256"].get(name) for name in file_names]
        else:
            weights_paths = (get_properties_directory() / "model").glob(f"{recommender.settings.model}*.safetensors")
            hashes = [*map(hash_file, sorted(weights_paths)), _hash_dataset(recommender)]
        return cls(recommender, hash_json([recommender.settings.model, *hashes])[:VERSION_LENGTH])


def _hash_dataset(recommender: Recommender) -> str:
    dataset = recommender.store.dataset
    venues = dataset.venue_table
    digest = hashlib.sha256()
    for column in (dataset.checkins.user, dataset.checkins.venue, dataset.checkins.time_s):
        digest.update(np.ascontiguousarray(column).data)
    for column in venues.get_columns().values():
        digest.update(repr(column.tolist()).encode() if column.dtype == object else column.tobytes())
    for ids in (dataset.log.users, venues.ids, venues.categories):
        digest.update("\n".join(ids.list_ids()).encode(errors="replace"))
    return digest.hexdigest()
