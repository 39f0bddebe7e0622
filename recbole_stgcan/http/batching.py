"""Coalescing of concurrent requests: each additional user in a batch costs a third of a separate request."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from recbole_stgcan.errors import UserError
from recbole_stgcan.serving.results import RecommendationResult

MAX_BATCH_USERS = 64
# The event loop needs this many iterations to read, parse and dispatch a request that has already arrived.
BATCH_WAIT_ITERATIONS = 3

type Records = list[dict[str, Any]]


@dataclass
class _Batch:
    users: list[str] = field(default_factory=list)
    records_by_user: dict[str, Records] = field(default_factory=lambda: defaultdict(list))
    completion: asyncio.Event = field(default_factory=asyncio.Event)


class RequestBatcher:
    """Runs concurrent requests that differ only in their user as one. It never waits for a request to arrive."""

    def __init__(self) -> None:
        self._open_batches: dict[str, _Batch] = {}

    async def submit_request(
        self, user: str, batch_key: str, run_batch: Callable[[list[str]], Awaitable[list[RecommendationResult]]]
    ) -> Records | None:
        """Add a single-user request to a batch, and wait for the batch to finish.

        Args:
            user: The user id.
            batch_key: The serialized options other than the user. Requests with equal keys share a batch.
            run_batch: Runs the request for a list of users. Only the first request of a batch calls it.

        Returns:
            The user's recommendations, or None if the caller must run the request separately: no other request
            joined, or the batch failed with an error that may concern another user.
        """
        batch = self._open_batches.setdefault(batch_key, _Batch())
        batch.users.append(user)
        if len(batch.users) == MAX_BATCH_USERS:
            del self._open_batches[batch_key]
        if len(batch.users) > 1:
            await batch.completion.wait()
            return batch.records_by_user.get(user)
        try:
            for _ in range(BATCH_WAIT_ITERATIONS):
                await asyncio.sleep(0)
            if self._open_batches.get(batch_key) is batch:
                del self._open_batches[batch_key]
            if len(batch.users) > 1:
                with suppress(UserError):
                    for result in await run_batch(batch.users):
                        for record in result.to_records():
                            batch.records_by_user[record["user"]].append(record)
        finally:
            batch.completion.set()
        return batch.records_by_user.get(user)
