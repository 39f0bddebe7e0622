"""The state that the routes of one worker share."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from recbole_stgcan.errors import StorageError
from recbole_stgcan.http.metrics import MetricsTable, WorkerMetrics
from recbole_stgcan.http.model import ServedModel
from recbole_stgcan.http.online_evaluation import OnlineEvaluator
from recbole_stgcan.serving.recommender import Recommender

LOADING_POLL_INTERVAL_S = 0.02
LOADING_TIMEOUT_S = 30
CATCH_UP_TIMEOUT_S = 1


class Backend:
    """The model, the metrics and the write thread of one worker.

    Attributes:
        model: The model, or None while the server loads its first one.
        metrics: The worker's metrics.
        is_stopping: Whether the worker is shutting down.
        read_lock: Held during a read. The supervisor holds it while it forks, so that no child inherits a partial read.
    """

    def __init__(self, model: ServedModel | None, metrics: WorkerMetrics | None = None) -> None:
        self.model: ServedModel | None = None
        self.metrics = metrics or WorkerMetrics(MetricsTable())
        self.is_stopping = False
        self.read_lock = threading.Lock()
        # Writes are serial anyway. With a thread of their own, blocked writes cannot exhaust the threads of reads.
        self._write_executor = ThreadPoolExecutor(1, "write")
        self._catch_up_future: asyncio.Future[None] | None = None
        self._applied_write_count = 0.0
        if model:
            self.set_model(model)

    @property
    def recommender(self) -> Recommender:
        """The recommender of the loaded model."""
        assert self.model
        return self.model.recommender

    def set_model(self, model: ServedModel) -> None:
        """Start serving `model`, and evaluating it on the incoming visits. Any thread may call this."""
        model.recommender.visit_hook = partial(OnlineEvaluator(self.metrics).evaluate_visits, model.recommender)
        self.model = model

    def require_ready(self) -> None:
        """Raise `HTTPException` with status 503 unless the worker should receive requests."""
        if not self.model or self.is_stopping:
            raise HTTPException(503, "The server is starting or shutting down.")
        status = self.recommender.get_journal_status()
        # An outage affects all replicas. If it made them unready, a load balancer would stop the reads too.
        if status.is_connected and not status.is_caught_up:
            raise HTTPException(503, f"The server is {status.lag_s:.0f} seconds behind the journal.")

    async def wait_for_model(self) -> None:
        """Wait until the first model is loaded, or raise `HTTPException` with status 503."""
        deadline_s = asyncio.get_running_loop().time() + LOADING_TIMEOUT_S
        while not self.model:
            if self.is_stopping or asyncio.get_running_loop().time() > deadline_s:
                raise HTTPException(503, "The model is not loaded yet.")
            await asyncio.sleep(LOADING_POLL_INTERVAL_S)

    async def run_write[Result](self, write: Callable[..., Result], *arguments: Any) -> Result:
        """Call `write` in the write thread, and return its result."""
        try:
            return await asyncio.wrap_future(self._write_executor.submit(write, *arguments))
        finally:
            self.metrics.increment_counters(writes=1)  # a failed deletion may also have changed the journal

    async def run_read[Result](self, read: Callable[[], Result], is_fast: bool) -> Result:
        """Return `read()`. If it `is_fast` it runs in the event loop, because a thread would double its latency."""
        if is_fast and self.read_lock.acquire(blocking=False):
            try:
                return read()
            finally:
                self.read_lock.release()

        def read_with_lock() -> Result:
            with self.read_lock:
                return read()

        return await run_in_threadpool(read_with_lock)

    @contextmanager
    def pause_writes(self) -> Iterator[None]:
        """Wait for the queued writes, and delay later ones until the block ends. Reads continue."""
        barrier = threading.Barrier(2)
        try:
            self._write_executor.submit(lambda: (barrier.wait(), barrier.wait()))
        except RuntimeError:  # the worker has exited
            barrier = threading.Barrier(1)
        barrier.wait()
        try:
            yield
        finally:
            barrier.wait()

    async def wait_for_other_workers_writes(self) -> None:
        """Wait up to `CATCH_UP_TIMEOUT_S` to apply the writes that this server's other workers have acknowledged."""
        write_count = self.metrics.count_other_workers_writes()
        if self._applied_write_count >= write_count or not self.recommender.get_journal_status().is_connected:
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(CATCH_UP_TIMEOUT_S):
                while self._applied_write_count < write_count:
                    if not self._catch_up_future or self._catch_up_future.done():
                        self._catch_up_future = asyncio.wrap_future(self._write_executor.submit(self._catch_up))
                    await asyncio.shield(self._catch_up_future)

    def update_journal_lag(self) -> None:
        """Copy the journal lag to the metrics."""
        self.metrics.set_journal_lag(self.recommender.get_journal_status().lag_s if self.model else 0)

    def close(self) -> None:
        """Wait for the current write, and release the model. The event loop has cancelled the queued writes."""
        self._write_executor.shutdown()
        self.model = None

    def _catch_up(self) -> None:
        write_count = self.metrics.count_other_workers_writes()
        with suppress(StorageError):
            self.recommender.synchronize()
        self._applied_write_count = write_count
