"""Workers. Each serves one model on the shared listening socket, in a thread or in a forked process."""

import asyncio
import logging
import math
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import uvicorn

from recbole_stgcan.errors import StorageError
from recbole_stgcan.http.app import create_app
from recbole_stgcan.http.auth import Tokens
from recbole_stgcan.http.backend import Backend
from recbole_stgcan.http.gateway import describe_error_location
from recbole_stgcan.http.metrics import WorkerMetrics
from recbole_stgcan.http.model import ServedModel
from recbole_stgcan.http.protocol import HttpProtocol

logger = logging.getLogger(__name__)

BACKLOG = 2048
KEEP_ALIVE_TIMEOUT_S = 5
DRAIN_TIMEOUT_S = 30
SHUTDOWN_TIMEOUT_S = 5
POLL_INTERVAL_S = 0.1


@dataclass(frozen=True)
class Endpoint:
    """The listening socket and the tokens, which all workers share."""

    listener: socket.socket
    tokens: Tokens


class ThreadWorker(uvicorn.Server):
    """Runs an event loop in a thread, which starts immediately. The main thread remains free for signals and loading.

    Args:
        endpoint: The listening socket and the tokens.
        model: The model, or None if it will be passed to `backend.set_model` later.
        metrics: The worker's row of the metrics table.
    """

    def __init__(self, endpoint: Endpoint, model: ServedModel | None, metrics: WorkerMetrics) -> None:
        self.metrics = metrics
        self.backend = Backend(model, metrics)
        config = uvicorn.Config(
            create_app(self.backend, endpoint.tokens),
            http=HttpProtocol,
            interface="asgi3",
            ws="none",
            lifespan="off",
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_TIMEOUT_S,
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_S,
            # The access log and uvicorn's warnings quote requests, which contain ids and positions.
            access_log=False,
            log_level="critical",
            log_config=None,
        )
        super().__init__(config)
        self._listener = endpoint.listener.dup()
        self._is_draining = False
        self._thread = threading.Thread(target=self._run_event_loop, name="http", daemon=True)
        self._thread.start()

    def wait_until_started(self) -> bool:
        """Wait until the worker accepts connections, and return True; or return False if it has failed."""
        while not self.started and self.is_alive():
            time.sleep(0.002)
        return self.started

    def drain(self) -> None:
        """Stop accepting connections, close each one with its next response, and then exit. No request fails."""
        self._is_draining = True

    def stop(self) -> None:
        """Close the idle connections, and exit after at most `SHUTDOWN_TIMEOUT_S` for the requests in progress."""
        self.backend.is_stopping = True
        self.should_exit = True

    def is_alive(self) -> bool:
        """Return whether the worker is still running."""
        return self._thread.is_alive()

    def join(self, timeout_s: float) -> None:
        """Wait up to `timeout_s` for the worker to exit."""
        self._thread.join(timeout_s)

    @contextmanager
    def pause_event_loop(self) -> Iterator[None]:
        """Block the event loop between two callbacks until the block ends.

        Within a callback it may hold a lock, such as that of a lazy import, which a forked child could never acquire.
        """
        pause_event = threading.Event()
        resume_event = threading.Event()

        def block_loop() -> None:
            pause_event.set()
            resume_event.wait()

        try:
            if self.wait_until_started():
                with suppress(RuntimeError):  # the loop has closed
                    self._event_loop.call_soon_threadsafe(block_loop)
                while self._event_loop.is_running() and not pause_event.wait(POLL_INTERVAL_S):
                    pass
            yield
        finally:
            resume_event.set()

    def release_inherited_sockets(self) -> None:
        """In a forked child, release its copies of this worker's sockets, which would keep the connections open."""
        sockets = [connection.transport.get_extra_info("socket") for connection in self.server_state.connections]
        with Path(os.devnull).open("rb") as null_file:
            for inherited_socket in filter(None, [self._listener, *sockets]):
                # The descriptor stays allocated, because the inherited objects still refer to its number.
                with suppress(OSError, ValueError):
                    os.dup2(null_file.fileno(), inherited_socket.fileno())

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Record the event loop, and start accepting connections on `sockets`."""
        self._event_loop = asyncio.get_running_loop()
        await super().startup(sockets)

    async def on_tick(self, counter: int) -> bool:
        """Update the journal lag, and return whether to shut down. uvicorn calls this ten times a second."""
        self.backend.update_journal_lag()
        if self._is_draining:
            await self._drain_connections()
        return await super().on_tick(counter)

    async def _drain_connections(self) -> None:
        for server in self.servers:
            server.close()
        self.server_state.lame_duck = True
        for connection in list(self.server_state.connections):
            connection.retire(within=0)
        # Closing an idle connection early would race with its next request, so it is left to the keep-alive timeout.
        deadline_s = time.monotonic() + DRAIN_TIMEOUT_S
        while not self.should_exit:
            await asyncio.sleep(POLL_INTERVAL_S)
            self.should_exit |= not self.server_state.connections or time.monotonic() > deadline_s

    def _run_event_loop(self) -> None:
        try:
            self.run([self._listener])
        finally:
            self.backend.close()
            self._listener.close()


class ProcessWorker:
    """A forked process that runs a `ThreadWorker`, and shares the model's memory with its parent until it is written.

    Args:
        endpoint: The listening socket and the tokens.
        model: The model, on which `prepare_fork` has been called and which no other thread is using.
        metrics: The worker's row of the metrics table.
        inherited_workers: The parent's running thread workers.
    """

    def __init__(
        self, endpoint: Endpoint, model: ServedModel, metrics: WorkerMetrics, inherited_workers: list[ThreadWorker]
    ) -> None:
        self.metrics = metrics
        self._kill_deadline_s = math.inf
        context = multiprocessing.get_context("fork")
        self._connection, child_connection = context.Pipe()
        parent_pid = os.getpid()
        # The child unblocks these once it has replaced the supervisor's handlers.
        signal_mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGHUP, signal.SIGINT, signal.SIGTERM))

        def run_child() -> None:
            # A terminal sends these to the whole process group, and the supervisor acts on them.
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            for inherited_worker in inherited_workers:
                inherited_worker.release_inherited_sockets()
            with suppress(StorageError):  # reads are served while the database is down
                model.recommender.synchronize()
            model.recommender.start_following()
            worker = ThreadWorker(endpoint, model, metrics)
            endpoint.listener.close()
            signal.signal(signal.SIGTERM, lambda *_: worker.stop())
            signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)
            with suppress(OSError):  # the parent has died
                child_connection.send(worker.wait_until_started())
            while worker.is_alive():
                worker.join(POLL_INTERVAL_S)
                if os.getppid() != parent_pid:
                    worker.stop()
                elif child_connection.poll():
                    worker.drain()
            model.recommender.close()

        self._process = context.Process(target=_exit_on_error, args=(run_child,), daemon=True)
        try:
            with child_connection, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                self._process.start()  # Python warns of the parent's threads, which hold no lock that the child uses.
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)

    def wait_until_started(self) -> bool:
        """Wait until the worker accepts connections, and return True; or return False if it has failed."""
        try:
            return self._connection.recv()
        except EOFError, OSError:
            return False

    def drain(self) -> None:
        """Call `ThreadWorker.drain` in the process."""
        self._kill_deadline_s = time.monotonic() + DRAIN_TIMEOUT_S + 2 * SHUTDOWN_TIMEOUT_S
        with suppress(OSError):  # the process has died
            self._connection.send(None)

    def stop(self) -> None:
        """Call `ThreadWorker.stop` in the process."""
        self._process.terminate()

    def is_alive(self) -> bool:
        """Return whether the process is still running. One that overruns its drain timeout is killed."""
        if time.monotonic() > self._kill_deadline_s and self._process.is_alive():
            logger.warning("Killing a worker that did not exit after its drain.")
            self.join(0)
        return self._process.is_alive()

    def join(self, timeout_s: float) -> None:
        """Wait up to `timeout_s` for the process to exit, and then kill it."""
        self._process.join(timeout_s)
        self._process.kill()
        self._process.join()


def can_fork() -> bool:
    """Return whether a forked process can use the loaded model. Windows has no fork, and CUDA does not survive one."""
    torch = sys.modules.get("torch")
    return hasattr(os, "fork") and not (torch and torch.cuda.is_initialized())


def _exit_on_error(run_child: Callable[[], None]) -> None:
    """Call `run_child`. Unlike multiprocessing's own handler, this omits the exception's message from the log."""
    try:
        run_child()
    except Exception as error:
        logger.error("A worker failed with %s", describe_error_location(error))
        sys.exit(1)
