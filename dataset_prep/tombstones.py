"""Tombstones: the records of user deletions, which keep deleted visits from being ingested again."""

import hashlib
import secrets
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

type Interval = tuple[int, int]  # the first and the last second, both inclusive

DIGEST_BYTES = 16
MIN_TIME_S = -(2**53)


def compute_digest(text: str, salt: bytes) -> bytes:
    """Return the salted hash that is stored instead of `text`."""
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=DIGEST_BYTES, key=salt).digest()


def split_digests(digests: bytes) -> set[bytes]:
    """Return the digests of which `digests` is the concatenation."""
    return {digests[start : start + DIGEST_BYTES] for start in range(0, len(digests), DIGEST_BYTES)}


def merge_intervals(intervals: Iterable[Interval]) -> list[Interval]:
    """Return the union of `intervals` as sorted, disjoint intervals."""
    merged: list[Interval] = []
    for start_s, end_s in sorted(intervals):
        if merged and start_s <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(merged[-1][1], end_s)
        else:
            merged.append((start_s, end_s))
    return merged


class Deletion:
    """A request to delete users, with the time intervals that their tombstones must cover.

    The cutoff is the wall-clock time of the request, not the last stored visit: a visit made before the request may
    still be in a queue or in a later export, and the cutoff then reveals nothing about the user's visits.

    Attributes:
        users: The ids to delete.
        intervals: The intervals of each id.
    """

    def __init__(self, users: Sequence[str]) -> None:
        self.users = list(users)
        # The current second is excluded, so that a visit made immediately after the request counts.
        self._cutoff_s = int(time.time()) - 1
        self.intervals = {user: [(MIN_TIME_S, self._cutoff_s)] for user in users}

    def add_stays(self, stays: Iterable[tuple[str, int, int]]) -> None:
        """Cover the deleted stays `(user, start_s, end_s)` that end after the cutoff.

        Each gets its own interval. Raising the cutoff instead would discard every new visit up to that time.
        """
        for user, start_s, end_s in stays:
            if end_s > self._cutoff_s:
                self.intervals[user].append((int(start_s), int(end_s)))


@dataclass(frozen=True)
class Tombstones:
    """The time intervals in which the visits of deleted users are ignored.

    Attributes:
        intervals: The intervals by salt and then by the digest of the user id. Each journal, dataset and run generates
            its own salt, and digests cannot be converted between salts, so a union keeps several.
    """

    intervals: Mapping[bytes, Mapping[bytes, list[Interval]]] = field(default_factory=dict)

    @classmethod
    def from_manifest(cls, manifest: Mapping[str, Any]) -> Self:
        """Read the tombstones in a dataset's or a run's manifest."""
        return cls(
            {
                bytes.fromhex(salt): {
                    bytes.fromhex(digest): [(start_s, end_s) for start_s, end_s in intervals]
                    for digest, intervals in by_digest.items()
                }
                for salt, by_digest in manifest.get("tombstones", {}).items()
            }
        )

    def to_json(self) -> dict[str, Any]:
        """Return the value of a manifest's `tombstones` key."""
        return {
            salt.hex(): {digest.hex(): list(map(list, intervals)) for digest, intervals in by_digest.items()}
            for salt, by_digest in self.intervals.items()
            if by_digest
        }

    def __bool__(self) -> bool:
        return any(self.intervals.values())

    def __contains__(self, user: object) -> bool:
        return isinstance(user, str) and bool(self._get_intervals(user))

    def __or__(self, other: Tombstones) -> Tombstones:
        union = {salt: dict(by_digest) for salt, by_digest in self.intervals.items()}
        for salt, by_digest in other.intervals.items():
            stored = union.setdefault(salt, {})
            for digest, intervals in by_digest.items():
                stored[digest] = merge_intervals([*stored.get(digest, ()), *intervals])
        return Tombstones(union)

    def add_deletion(self, deletion: Deletion) -> Tombstones:
        """Return a copy that also covers `deletion`, under the first salt, or a new one if there is none."""
        salt = next(iter(self.intervals), None) or secrets.token_bytes(DIGEST_BYTES)
        return self | Tombstones(
            {salt: {compute_digest(user, salt): intervals for user, intervals in deletion.intervals.items()}}
        )

    def restore_deletion(self, users: Sequence[str]) -> Deletion:
        """Return the deletion of `users` as it was recorded, with its original cutoff."""
        deletion = Deletion(users)
        deletion.intervals = {user: self._get_intervals(user) for user in users}
        return deletion

    def select_deleted_users(self, users: Iterable[str]) -> list[str]:
        """Return the ids in `users` that have a tombstone."""
        return [user for user in users if user in self] if self else []

    def covers_visit(self, user: str, time_s: int) -> bool:
        """Return whether a visit by `user` at `time_s` must be ignored."""
        return any(start_s <= time_s <= end_s for start_s, end_s in self._get_intervals(user))

    def compute_mask(self, user_ids: Iterable[str], user_index: np.ndarray, time_s: np.ndarray) -> np.ndarray:
        """Return a mask [N] of the visits that must be ignored.

        Args:
            user_ids: The id of each user index.
            user_index: Each visit's index into `user_ids`.
            time_s: Each visit's Unix time, in seconds.
        """
        is_covered = np.zeros(len(time_s), bool)
        deleted = {index: intervals for index, user in enumerate(user_ids) if (intervals := self._get_intervals(user))}
        rows = np.flatnonzero(np.isin(user_index, list(deleted)))
        is_covered[rows] = [
            any(start_s <= visit_s <= end_s for start_s, end_s in deleted[index])
            for index, visit_s in zip(user_index[rows].tolist(), time_s[rows].tolist(), strict=True)
        ]
        return is_covered

    def _get_intervals(self, user: str) -> list[Interval]:
        return [
            interval
            for salt, by_digest in self.intervals.items()
            if by_digest
            for interval in by_digest.get(compute_digest(user, salt), ())
        ]
