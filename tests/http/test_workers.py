"""Tests of the thread and process workers."""

import os
import signal
import socket

import httpx
import pytest

from recbole_stgcan import Recommender
from recbole_stgcan.http import workers
from recbole_stgcan.http.auth import Tokens
from recbole_stgcan.http.metrics import MetricsTable, WorkerMetrics
from recbole_stgcan.http.model import ServedModel
from tests.http.support import wait_until
from tests.http.test_server import SOURCE_LOG

pytestmark = pytest.mark.slow


def test_paused_event_loop_runs_no_request_until_resumed():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        worker = workers.ThreadWorker(workers.Endpoint(listener, Tokens()), None, WorkerMetrics(MetricsTable()))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/health"
        try:
            with worker.pause_event_loop(), pytest.raises(httpx.ReadTimeout):
                httpx.get(url, timeout=0.5, trust_env=False)
            assert httpx.get(url, timeout=60, trust_env=False).status_code == 200
        finally:
            worker.stop()
            worker.join(60)
        with worker.pause_event_loop():
            assert not worker.is_alive()


def test_worker_that_overruns_drain_timeout_is_killed(monkeypatch, caplog):
    monkeypatch.setattr(workers, "DRAIN_TIMEOUT_S", 0)
    monkeypatch.setattr(workers, "SHUTDOWN_TIMEOUT_S", 0)
    with Recommender(source=SOURCE_LOG) as recommender, socket.create_server(("127.0.0.1", 0)) as listener:
        endpoint = workers.Endpoint(listener, Tokens())
        model = ServedModel.from_recommender(recommender)
        worker = workers.ProcessWorker(endpoint, model, WorkerMetrics(MetricsTable()), [])
        try:
            assert worker.wait_until_started()
            os.kill(worker._process.pid, signal.SIGSTOP)
            worker.drain()
            wait_until(lambda: not worker.is_alive())
        finally:
            worker.join(0)
    assert "Killing a worker" in caplog.text
