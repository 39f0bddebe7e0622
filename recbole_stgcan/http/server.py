"""The supervisor, which loads the model, starts and replaces workers, and handles signals.

With one worker, the server is one process, and the worker is a thread. With several, the workers are forked from the
supervisor after it has loaded the model.

Loading holds the GIL for long intervals, so no process serves while it reloads. Forked workers continue with the old
model until their successors accept connections. A single worker is first replaced by a temporary forked one.
"""

import gc
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from threadpoolctl import threadpool_limits

from recbole_stgcan.errors import StorageError, UserError
from recbole_stgcan.http.gateway import describe_error_location
from recbole_stgcan.http.metrics import MetricsTable, WorkerMetrics
from recbole_stgcan.http.model import ServedModel
from recbole_stgcan.http.workers import (
    BACKLOG,
    POLL_INTERVAL_S,
    SHUTDOWN_TIMEOUT_S,
    Endpoint,
    ProcessWorker,
    ThreadWorker,
    can_fork,
)
from recbole_stgcan.serving.recommender import Recommender

logger = logging.getLogger(__name__)

RESTART_DELAY_S = 1
EXIT_TIMEOUT_S = SHUTDOWN_TIMEOUT_S + 3

type Worker = ThreadWorker | ProcessWorker


class _Termination(BaseException):
    """The process has received SIGTERM."""


class Supervisor:
    """Runs a server.

    Args:
        load_recommender: Loads the model from its current files, on the journal that all workers share.
        endpoint: The bound socket and the tokens.
        worker_count: The number of workers.
    """

    _model: ServedModel

    def __init__(self, load_recommender: Callable[[], Recommender], endpoint: Endpoint, worker_count: int) -> None:
        self._load_recommender = load_recommender
        self._endpoint = endpoint
        self._worker_count = worker_count
        self._metrics_table = MetricsTable(2 * worker_count + 1)  # for the active and the draining workers
        self._active_workers: list[Worker] = []
        self._draining_workers: list[Worker] = []
        self._is_reload_requested = False
        self._stop_exception: type[BaseException] | None = None
        self._is_interruptible = False

    def run(self) -> None:
        """Serve until SIGTERM or SIGINT, and reload on SIGHUP.

        Raises:
            UserError: The first model cannot be loaded.
            KeyboardInterrupt: The process received SIGINT.
        """
        with self._handle_signals(), suppress(_Termination), ExitStack() as cleanup:
            # A request's matrix products are too small to gain from threads, whose spinning would slow other workers.
            cleanup.enter_context(threadpool_limits(1, "blas"))
            cleanup.callback(self._shut_down)
            self._start_serving()
            while True:
                self._wait_one_interval()
                if self._is_reload_requested and not self._draining_workers:
                    self._is_reload_requested = False
                    self._reload_model()

    def _start_serving(self) -> None:
        """Load the first model. Meanwhile a thread answers the probes, and other requests wait."""
        self._endpoint.listener.listen(BACKLOG)
        first_worker = self._start_thread_worker(None)
        self._model = self._load_model(preallocate=self._worker_count > 1)
        # Otherwise each full collection traverses every object, which delays a request and unshares forked pages.
        gc.freeze()
        first_worker.backend.set_model(self._model)
        if self._worker_count == 1:
            threading.Thread(target=self._model.recommender.index_manager.preallocate_index, daemon=True).start()
        elif not can_fork():
            raise UserError(f"--workers={self._worker_count} requires fork and the CPU. Pass --use_gpu=false.")
        elif not self._replace_workers(self._worker_count):
            raise UserError("The worker processes failed to start. See the log above.")
        host, port = self._endpoint.listener.getsockname()[:2]
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        model_name = self._model.recommender.settings.model
        logger.info("Serving %s, version %s, on http://%s", model_name, self._model.version, address)

    def _load_model(self, preallocate: bool) -> ServedModel:
        """Load a model, warm it up, and make it follow the journal. `preallocate` also builds the appendable index."""
        with ExitStack() as cleanup, self._allow_interrupts():
            recommender = cleanup.enter_context(self._load_recommender())
            model = ServedModel.from_recommender(recommender)
            recommender.warm_up()
            if preallocate:
                recommender.index_manager.preallocate_index()
            with suppress(StorageError):
                recommender.synchronize()
            recommender.start_following()
            cleanup.pop_all()
        return model

    def _reload_model(self) -> None:
        """Switch to a newly loaded model, or keep the current one if that fails."""
        logger.info("Reloading the model.")
        if self._worker_count == 1 and can_fork() and self._replace_workers(1):
            self._wait_until_drained()
        old_model = self._model
        try:
            self._model = self._load_model(preallocate=True)
        except Exception as error:
            cause = error if isinstance(error, UserError) else describe_error_location(error)
            logger.error("The reload failed, so version %s keeps serving: %s", old_model.version, cause)
        is_reloaded = self._model is not old_model
        if is_reloaded and self._get_thread_workers():  # without fork, the old model serves from this process
            self._restart_thread_worker()
        if is_reloaded:
            old_model.recommender.close()
        del old_model  # freed before the next worker starts, which would wait for the GIL or inherit the memory
        gc.unfreeze()
        gc.collect()
        gc.freeze()
        if self._worker_count == 1 and not self._get_thread_workers():
            self._restart_thread_worker()
        elif self._worker_count > 1 and is_reloaded and not self._replace_workers(self._worker_count):
            logger.error("The new workers failed to start, so the old ones keep serving. Send SIGHUP again.")
            return
        self._wait_until_drained()
        if is_reloaded:
            logger.info("Reloaded the model: version %s.", self._model.version)

    def _replace_workers(self, worker_count: int) -> bool:
        """Fork `worker_count` workers and drain the others. If a new one fails, keep the others and return False."""
        old_workers = self._active_workers[:]
        is_started = self._fork_workers(worker_count)
        self._drain_workers(old_workers if is_started else self._active_workers[len(old_workers) :])
        return is_started

    def _fork_workers(self, worker_count: int) -> bool:
        """Add `worker_count` processes to the active workers, and return whether all of them accept connections."""
        recommender = self._model.recommender
        thread_workers = self._get_thread_workers()
        old_count = len(self._active_workers)
        try:
            with ExitStack() as stack:
                for worker in thread_workers:
                    stack.enter_context(worker.backend.pause_writes())
                stack.callback(recommender.start_following)
                recommender.prepare_fork()
                for worker in thread_workers:
                    stack.enter_context(worker.backend.read_lock)
                    stack.enter_context(worker.pause_event_loop())
                for _ in range(worker_count):
                    metrics = self._allocate_metrics()
                    self._active_workers.append(ProcessWorker(self._endpoint, self._model, metrics, thread_workers))
        except OSError as error:
            logger.error("Cannot fork a worker: %s", error)
            return False
        with self._allow_interrupts():
            return all(worker.wait_until_started() for worker in self._active_workers[old_count:])

    def _start_thread_worker(self, model: ServedModel | None) -> ThreadWorker:
        worker = ThreadWorker(self._endpoint, model, self._allocate_metrics())
        self._active_workers.append(worker)
        return worker

    def _restart_thread_worker(self) -> None:
        """Serve the current model from this process, and wait until the previous worker has exited."""
        old_workers = self._active_workers[:]
        with suppress(StorageError):
            self._model.recommender.synchronize()
        self._start_thread_worker(self._model).wait_until_started()
        self._drain_workers(old_workers)
        self._wait_until_drained()

    def _wait_until_drained(self) -> None:
        while self._draining_workers:
            self._wait_one_interval()

    def _drain_workers(self, workers: list[Worker]) -> None:
        for worker in workers:
            worker.drain()
            self._active_workers.remove(worker)
            self._draining_workers.append(worker)

    def _wait_one_interval(self) -> None:
        """Sleep for `POLL_INTERVAL_S`, then reap the workers that have exited, and replace the active ones."""
        with self._allow_interrupts():
            time.sleep(POLL_INTERVAL_S)
        for workers in (self._active_workers, self._draining_workers):
            for worker in [worker for worker in workers if not worker.is_alive()]:
                workers.remove(worker)
                worker.metrics.set_journal_lag(0)
        if missing_count := max(self._worker_count - len(self._active_workers), 0):
            logger.warning("Replacing %d worker(s) that exited.", missing_count)
            if not (
                self._start_thread_worker(self._model).wait_until_started()
                if self._worker_count == 1
                else self._fork_workers(missing_count)
            ):
                time.sleep(RESTART_DELAY_S)

    def _shut_down(self) -> None:
        workers = self._active_workers + self._draining_workers
        self._endpoint.listener.close()
        for worker in workers:
            worker.stop()
        deadline_s = time.monotonic() + EXIT_TIMEOUT_S
        for worker in workers:
            worker.join(max(deadline_s - time.monotonic(), 0))
        if hasattr(self, "_model"):
            self._model.recommender.close()

    def _get_thread_workers(self) -> list[ThreadWorker]:
        return [worker for worker in self._active_workers + self._draining_workers if isinstance(worker, ThreadWorker)]

    def _allocate_metrics(self) -> WorkerMetrics:
        """Return a row of the metrics table that no running worker writes."""
        used_rows = {worker.metrics.row_index for worker in self._active_workers + self._draining_workers}
        return WorkerMetrics(self._metrics_table, min(set(range(len(self._metrics_table.rows))) - used_rows))

    @contextmanager
    def _handle_signals(self) -> Iterator[None]:
        def handle_signal(number: int, _: Any) -> None:
            if number in (signal.SIGINT, signal.SIGTERM):
                self._stop_exception = KeyboardInterrupt if number == signal.SIGINT else _Termination
                if self._is_interruptible:
                    self._is_interruptible = False
                    raise self._stop_exception
            else:
                self._is_reload_requested = True

        with ExitStack() as cleanup:
            if threading.current_thread() is threading.main_thread():
                for name in {"SIGINT", "SIGTERM", "SIGHUP"} & signal.Signals.__members__.keys():
                    number = signal.Signals[name]
                    cleanup.callback(signal.signal, number, signal.signal(number, handle_signal))
            yield

    @contextmanager
    def _allow_interrupts(self) -> Iterator[None]:
        """Let SIGTERM and SIGINT raise in the block. Elsewhere they are deferred, so that no worker is left behind."""
        self._is_interruptible = True
        try:
            if self._stop_exception:
                raise self._stop_exception
            yield
        finally:
            self._is_interruptible = False
