"""Tests of a server process on 127.0.0.1: crashes, concurrency, a full disk and shutdown."""

import itertools
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pandas as pd
import psutil
import pytest

from recbole_stgcan import Recommender
from recbole_stgcan.http.limits import MAX_HEAD_BYTES
from recbole_stgcan.http.workers import SHUTDOWN_TIMEOUT_S
from tests.http.support import wait_until
from tests.support import simulate_small_log, start_server

pytestmark = pytest.mark.slow

LOG = simulate_small_log().astype({"user_id": str, "venue_id": str}).sort_values("time")
SOURCE_LOG = LOG[:600]
LIVE_VISITS = LOG[600:].assign(time=LOG["time"][600:].map(pd.Timestamp.isoformat)).to_dict("records")
QUERY = {"user": ",".join(SOURCE_LOG["user_id"].unique()), "time": "2024-01-01T09:00"}


@pytest.fixture
def argv(tmp_path):
    SOURCE_LOG.to_csv(tmp_path / "log.csv")
    return ["--source=log.csv", "--journal=live.db"]


def assert_matches_fresh_recommender(client, visits):
    actual = pd.DataFrame(client.get("/recommendations", params=QUERY).json())
    expected = Recommender(source=[SOURCE_LOG, pd.DataFrame(visits)]).recommend(**QUERY)
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, atol=1e-4)


def test_acknowledged_visits_survive_sigkill(argv, tmp_path):
    acknowledged_visits = []

    def send_visits(client, progress_event):
        with suppress(httpx.TransportError):
            for index, visit in enumerate(LIVE_VISITS[len(acknowledged_visits) :]):
                client.post("/visits", json=[visit]).raise_for_status()
                acknowledged_visits.append(visit)
                if index == 30:
                    progress_event.set()

    for _ in range(2):
        with start_server(*argv, cwd=tmp_path) as (process, client), ThreadPoolExecutor(1) as executor:
            assert client.post("/visits", json=acknowledged_visits).json()["added"] == 0
            sender = executor.submit(send_visits, client, progress_event := threading.Event())
            assert progress_event.wait(60)
            process.kill()
            sender.result()
    with start_server(*argv, cwd=tmp_path) as (_, client):
        assert client.post("/visits", json=acknowledged_visits).json()["added"] == 0
        in_flight_visit = LIVE_VISITS[len(acknowledged_visits)]
        client.post("/visits", json=[in_flight_visit])
        assert_matches_fresh_recommender(client, [*acknowledged_visits, in_flight_visit])


def test_reads_continue_during_writes_and_when_disk_is_full(argv, tmp_path):
    with start_server(*argv, cwd=tmp_path) as (process, client), ThreadPoolExecutor(10) as executor:

        def write_visits(visits):
            return sum(client.post("/visits", json=[visit]).json()["added"] for visit in visits)

        def read_response_users(user):
            responses = (client.get("/recommendations", params={"user": user, "k": 3}).json() for _ in range(40))
            return {tuple(row["user"] for row in rows) for rows in responses}

        users = SOURCE_LOG["user_id"].unique()[:8]
        writers = [executor.submit(write_visits, LIVE_VISITS[start:200:2]) for start in (0, 1)]
        assert list(executor.map(read_response_users, users)) == [{(user,) * 3} for user in users]
        assert sum(writer.result() for writer in writers) == 200

        server = psutil.Process(process.pid)
        server.rlimit(psutil.RLIMIT_FSIZE, ((tmp_path / "live.db").stat().st_size, psutil.RLIM_INFINITY))
        responses = (
            client.post("/visits", json=batch) for batch in itertools.batched(LIVE_VISITS[200:], 20, strict=False)
        )
        stored_count = 200 + 20 * len(list(itertools.takewhile(lambda response: response.is_success, responses)))
        response = client.post("/visits", json=LIVE_VISITS[stored_count:])
        assert response.status_code == 507
        assert "Cannot write to the journal" in response.json()["error"]
        assert_matches_fresh_recommender(client, LIVE_VISITS[:stored_count])

        server.rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY,) * 2)
        counts = client.post("/visits", json=LIVE_VISITS).json()
        assert (counts["added"], counts["already_held"]) == (len(LIVE_VISITS) - stored_count, stored_count)
        assert_matches_fresh_recommender(client, LIVE_VISITS)


def start_incomplete_request(port):
    """Return a connection on which the server is waiting for the last byte of the body `[]`."""
    connection = socket.create_connection(("127.0.0.1", port), timeout=60)
    connection.sendall(
        b"POST /visits HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        b"Content-Length: 2\r\nExpect: 100-continue\r\n\r\n"
    )
    assert connection.recv(100).startswith(b"HTTP/1.1 100")
    connection.sendall(b"[")
    return connection


def is_port_closed(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) != 0


def test_head_size_is_limited_and_sigterm_finishes_requests_within_timeout(argv, tmp_path):
    with start_server(*argv, cwd=tmp_path) as (process, client):
        port = client.base_url.port
        with socket.create_connection(("127.0.0.1", port), timeout=60) as connection, pytest.raises(ConnectionError):
            connection.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\nPadding: " + b"x" * 32 * MAX_HEAD_BYTES)
        with start_incomplete_request(port) as connection, start_incomplete_request(port):
            process.terminate()
            wait_until(lambda: is_port_closed(port))
            connection.sendall(b"]")
            assert connection.recv(100).startswith(b"HTTP/1.1 200")
            assert process.wait(SHUTDOWN_TIMEOUT_S + 10) == 0
