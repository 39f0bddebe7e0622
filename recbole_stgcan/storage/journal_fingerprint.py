"""The fingerprint by which a journal recognizes its dataset, even in a longer or a filtered version of the log."""

from collections.abc import Mapping

import numpy as np

from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.dataset_prep.tombstones import compute_digest, split_digests

SAMPLE_SIZE = 128


def compute_fingerprint(dataset: Dataset, salt: bytes) -> dict[str, bytes]:
    """Return the journal's metadata: digests of a sample of the visits, the sample's threshold and a description."""
    time_hashes = _hash_timestamps(dataset)
    last_index = min(SAMPLE_SIZE, len(time_hashes)) - 1
    threshold = int(np.partition(time_hashes, last_index)[last_index])
    digests = sorted(_compute_visit_digests(dataset, time_hashes <= threshold, salt))
    time_s = dataset.checkins.time_s
    first_date, last_date = np.array([time_s.min(), time_s.max()], "datetime64[s]").astype("datetime64[D]")
    return {
        "sketch": b"".join(digests[: 64 * SAMPLE_SIZE]),
        "threshold": str(threshold).encode(),
        "data": f"{len(time_s):,} visits from {first_date} to {last_date}".encode(),
    }


def matches_fingerprint(dataset: Dataset, fingerprint: Mapping[str, bytes], salt: bytes) -> bool:
    """Return whether the stored sample and that of `dataset` share at least half of the smaller one."""
    stored = split_digests(fingerprint["sketch"])
    actual = _compute_visit_digests(dataset, _hash_timestamps(dataset) <= int(fingerprint["threshold"]), salt)
    return 2 * len(stored & actual) >= max(min(len(stored), len(actual)), 1)


def _compute_visit_digests(dataset: Dataset, is_sampled: np.ndarray, salt: bytes) -> set[bytes]:
    rows = dataset.checkins.take_rows(is_sampled)
    visits = zip(
        dataset.log.users.id_by_index[rows.user],
        dataset.venue_table.ids.id_by_index[rows.venue],
        rows.time_s.tolist(),
        strict=True,
    )
    return {compute_digest(f"{user}\n{venue}\n{time_s}", salt) for user, venue, time_s in visits}


def _hash_timestamps(dataset: Dataset) -> np.ndarray:
    """Return Knuth's multiplicative hash of each check-in time. The smallest hashes select a consistent sample."""
    return dataset.checkins.time_s.astype(np.uint32) * np.uint32(2_654_435_761)
