"""Tests of server processes on 127.0.0.1: reloads, workers, replicas and their failures."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import httpx
import psutil
import pytest

from tests.http.support import get_metrics, wait_until
from tests.http.test_server import LIVE_VISITS, SOURCE_LOG, assert_matches_fresh_recommender
from tests.postgres import PASSWORD
from tests.support import start_server

pytestmark = pytest.mark.slow

USER = SOURCE_LOG["user_id"].iloc[0]
NEW_CONNECTION = {"connection": "close"}


@pytest.fixture
def source_option(tmp_path):
    SOURCE_LOG.to_csv(tmp_path / "log.csv")
    return "--source=log.csv"


@contextmanager
def repeat_in_background(action):
    """Call `action` repeatedly in a thread until the block ends, and then raise its exception, if any."""
    stop_event = threading.Event()

    def repeat_action():
        while not stop_event.wait(0.03):
            action()

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(repeat_action)
        try:
            yield
        finally:
            stop_event.set()
        future.result()


def read_log_until(process, text):
    log = ""
    while text not in log:
        log += (line := process.stderr.readline())
        assert line, log
    return log


def list_running(processes):
    running = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            running += [process] if process.status() != psutil.STATUS_ZOMBIE else []
    return running


@pytest.mark.parametrize("worker_count", [1, 2])
def test_reload_fails_no_request_and_keeps_old_model_on_error(worker_count, tmp_path):
    SOURCE_LOG[:-1].to_csv(tmp_path / "old.csv")
    SOURCE_LOG.to_csv(tmp_path / "new.csv")
    (tmp_path / "invalid.csv").write_text("a,b\n1,2\n")
    (link := tmp_path / "log.csv").symlink_to("old.csv")
    visits = []

    def write_and_read_visit():
        visit = LIVE_VISITS[0] | {"user_id": f"new{len(visits)}"}
        assert client.post("/visits", json=[visit]).json()["added"] == 1
        visits.append(visit)
        client.get("/recommendations", params={"user": visit["user_id"]}).raise_for_status()

    def reload_source(file_name, expected_log):
        link.unlink()
        link.symlink_to(file_name)
        process.send_signal(signal.SIGHUP)
        read_log_until(process, expected_log)
        return client.get("/ready").raise_for_status().headers["model-version"]

    with (
        start_server("--source=log.csv", f"--workers={worker_count}", cwd=tmp_path) as (process, default_client),
        # One connection, which is never idle: a draining worker waits for the keep-alive timeout of an idle one.
        httpx.Client(
            base_url=default_client.base_url, limits=httpx.Limits(max_connections=1), timeout=60, trust_env=False
        ) as client,
    ):
        old_version = client.get("/ready").headers["model-version"]
        with repeat_in_background(write_and_read_visit):
            assert reload_source("invalid.csv", "The reload failed") == old_version
            assert reload_source("new.csv", "Reloaded the model") != old_version
        workers = psutil.Process(process.pid).children()
        assert len(workers) == (0 if worker_count == 1 else worker_count)
        assert get_metrics(client)["stgcan_visits_total"] == len(visits) > 0
        assert_matches_fresh_recommender(client, visits)
        process.terminate()
        assert process.wait(60) == 0
        assert list_running(workers) == []


def test_replicas_survive_killed_worker_database_and_replica(source_option, postgres_server, postgres_url, tmp_path):
    acknowledged_visits = []

    def send_next_visit():
        """Send the first unacknowledged visit to the replicas in turn, as a client with retries does."""
        clients.reverse()
        with suppress(httpx.TransportError):
            visit = LIVE_VISITS[len(acknowledged_visits)]
            response = clients[0].post("/visits", json=[visit], headers=NEW_CONNECTION)
            if response.status_code != 503:
                response.raise_for_status()
                acknowledged_visits.append(visit)

    def wait_for_writes():
        expected_count = len(acknowledged_visits) + 4
        wait_until(lambda: len(acknowledged_visits) >= expected_count)

    argv = (source_option, f"--journal={postgres_url}")
    with ExitStack() as stack:
        process, client = stack.enter_context(start_server(*argv, "--workers=2", cwd=tmp_path))
        other_process, other_client = stack.enter_context(start_server(*argv, cwd=tmp_path))
        clients = [client, other_client]
        supervisor = psutil.Process(process.pid)
        with repeat_in_background(send_next_visit):
            wait_for_writes()
            killed_worker = supervisor.children()[0]
            killed_worker.kill()
            wait_until(lambda: len(set(supervisor.children()) - {killed_worker}) == 2)
            wait_for_writes()

            postgres_server.kill()
            response = other_client.post("/places", json=[{"venue": "1", "name": "Cafe"}])
            assert (response.status_code, response.headers["retry-after"]) == (503, "1")
            assert PASSWORD not in response.text
            for url in ("/ready", f"/recommendations?user={USER}"):
                assert [replica.get(url).status_code for replica in (client, other_client)] == [200, 200]
            postgres_server.start()
            wait_for_writes()

            other_process.kill()
            wait_for_writes()
        # A visit may have been committed without an acknowledgement.
        visits = LIVE_VISITS[: len(acknowledged_visits) + 1]
        assert client.post("/visits", json=acknowledged_visits).json()["added"] == 0
        client.post("/visits", json=visits).raise_for_status()
        _, restarted_client = stack.enter_context(start_server(*argv, cwd=tmp_path))
        for replica in (client, restarted_client):
            assert_matches_fresh_recommender(replica, visits)

        request_count = get_metrics(client)["stgcan_requests_total /recommendations 200"]
        for _ in range(10):
            client.get(f"/recommendations?user={USER}", headers=NEW_CONNECTION)
        assert get_metrics(client)["stgcan_requests_total /recommendations 200"] == request_count + 10

        workers = supervisor.children()
        process.kill()
        wait_until(lambda: not list_running(workers))
        assert PASSWORD not in process.stderr.read() + other_process.stderr.read()
