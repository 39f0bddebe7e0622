"""Kill workers, replicas and PostgreSQL under a stream of writes, and check that the replicas lose nothing.

Protocol: two replicas with two workers each serve the first 90% of NYC and share a temporary PostgreSQL cluster on
loopback. One client for each replica sends the remaining visits, and retries a failed one on the other replica. The
faults are SIGKILL for a worker, SIGKILL for every process of a replica, and an immediate shutdown of PostgreSQL, in
turn. At the end, the journal must contain each acknowledged visit exactly once, and each replica must give the results
of a `Recommender` that is built at once from the same rows.

    python benchmarks/faults.py --sources DIR
"""

import http.client
import json
import random
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from itertools import batched, cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import psutil
import psycopg
from common import DATASETS, create_parser, save_result
from server_process import HttpClient, ServerProcess, start_server

from recbole_stgcan import Recommender
from tests.postgres import PASSWORD, PostgresServer, find_binary_directory

REPLICA_COUNT = 2
WORKER_COUNT = 2
WRITES_BETWEEN_FAULTS = 20
WRITE_INTERVAL_S = 0.04
QUERY_TIME = "2013-02-18T09:00"
TIMEOUT_S = 120


def wait_until(condition: Callable[[], object]) -> None:
    """Poll `condition`, and raise `TimeoutError` if it is still false after `TIMEOUT_S`."""
    deadline_s = time.monotonic() + TIMEOUT_S
    while not condition():
        if time.monotonic() > deadline_s:
            raise TimeoutError(f"The deployment did not recover within {TIMEOUT_S} s.")
        time.sleep(0.05)


class Deployment:
    """The replicas of `source` on a new database of `postgres`. `cleanup` stops them."""

    def __init__(self, source: Path, postgres: PostgresServer, cleanup: ExitStack) -> None:
        self.url = postgres.create_database()
        self.acknowledged_visits: list[dict[str, Any]] = []
        self.failure_counts = Counter[str]()
        self._argv = (f"--source={source}", f"--journal={self.url}", f"--workers={WORKER_COUNT}")
        self._postgres = postgres
        self._cleanup = cleanup
        self._rng = random.Random(0)
        self.replicas = [self._start_replica() for _ in range(REPLICA_COUNT)]

    def send_request(self, replica_index: int, url: str, body: object = None) -> Any:
        """Send a request on a new connection, so that any worker may receive it, and return the parsed response."""
        client = HttpClient(self.replicas[replica_index % REPLICA_COUNT].port)
        with closing(client.connection):
            return json.loads(client.send_request(url, body))

    def send_visits(self, replica_index: int, visits: Iterator[dict[str, Any]], stop_event: threading.Event) -> None:
        """Send each of `visits` until it is acknowledged, and return once `stop_event` is set."""
        for visit in visits:
            for attempt in range(int(TIMEOUT_S / WRITE_INTERVAL_S)):
                time.sleep(WRITE_INTERVAL_S)
                try:
                    self.send_request(replica_index + attempt, "/visits", [visit])
                except OSError, http.client.IncompleteRead:
                    self.failure_counts["connection"] += 1
                except http.client.HTTPException as error:
                    assert error.args[0] == 503, error
                    self.failure_counts["503"] += 1
                else:
                    self.acknowledged_visits.append(visit)
                    break
            else:
                raise TimeoutError(f"No replica acknowledged a visit within {TIMEOUT_S} s.")
            if stop_event.is_set():
                return

    def kill_worker(self) -> None:
        """Kill a random worker, and wait for its replacement."""
        supervisor = psutil.Process(self._rng.choice(self.replicas).process.pid)
        worker = self._rng.choice(supervisor.children())
        worker.kill()
        wait_until(lambda: len(set(supervisor.children()) - {worker}) == WORKER_COUNT)

    def kill_replica(self) -> None:
        """Kill every process of a random replica, and start it again."""
        index = self._rng.randrange(REPLICA_COUNT)
        supervisor = psutil.Process(self.replicas[index].process.pid)
        for process in [supervisor, *supervisor.children()]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        assert PASSWORD not in self.replicas[index].log_path.read_text()
        self.replicas[index] = self._start_replica()

    def kill_database(self) -> None:
        """Kill PostgreSQL, check that each replica still serves reads, and start it again."""
        self._postgres.kill()
        time.sleep(self._rng.uniform(0.1, 1))
        for index in range(REPLICA_COUNT):
            assert self.send_request(index, f"/recommendations?user={self.acknowledged_visits[0]['user']}")
        self._postgres.start()

    def _start_replica(self) -> ServerProcess:
        return self._cleanup.enter_context(start_server(*self._argv))


def split_log(path: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the first 90% of the log `path`, and the remaining visits in order of time."""
    dataset = Recommender(source=path).store.dataset
    rows = dataset.checkins
    users = dataset.log.users.id_by_index[rows.user]
    log = pd.DataFrame({"user": users, **dataset.venue_table.describe_venues(rows.venue), "time": rows.time_s})
    is_live = log["time"] > log["time"].quantile(0.9)
    return log[~is_live], log[is_live].sort_values("time")


def inject_faults(deployment: Deployment, visits: list[dict[str, Any]], fault_count: int) -> Counter[str]:
    """Inject `fault_count` faults while `visits` are being sent, and return the number of each kind."""
    faults = list(
        islice(cycle([Deployment.kill_worker, Deployment.kill_database, Deployment.kill_replica]), fault_count)
    )
    stop_event = threading.Event()

    def wait_for_writes() -> None:
        expected_count = len(deployment.acknowledged_visits) + WRITES_BETWEEN_FAULTS
        wait_until(lambda: len(deployment.acknowledged_visits) >= expected_count)

    with ThreadPoolExecutor(REPLICA_COUNT) as executor:
        senders = [
            executor.submit(deployment.send_visits, index, iter(visits[index::REPLICA_COUNT]), stop_event)
            for index in range(REPLICA_COUNT)
        ]
        try:
            for inject_fault in faults:
                wait_for_writes()
                inject_fault(deployment)
                print(inject_fault.__name__, len(deployment.acknowledged_visits), file=sys.stderr)
            wait_for_writes()
        finally:
            stop_event.set()
            for sender in senders:
                sender.result()
    return Counter(inject_fault.__name__ for inject_fault in faults)


def verify_deployment(deployment: Deployment, source: Path) -> int:
    """Check the journal and the replicas against the acknowledged visits, and return the number of users compared."""
    visits = pd.DataFrame(deployment.acknowledged_visits)
    with psycopg.connect(deployment.url) as connection:
        stored_visits = connection.execute('SELECT "user", venue, time_s FROM stgcan.visits').fetchall()
    assert Counter(stored_visits) == Counter(zip(visits["user"], visits["venue"], visits["time"], strict=True))
    reference = Recommender(source=[source, visits])
    users = reference.store.list_users()
    time.sleep(1)  # every write must be visible on every replica within this time
    for chunk in batched(users, 100, strict=False):
        expected = reference.recommend(list(chunk), time=QUERY_TIME)
        for index in range(REPLICA_COUNT):
            rows = deployment.send_request(index, "/recommendations", {"user": chunk, "time": QUERY_TIME})
            pd.testing.assert_frame_equal(pd.DataFrame(rows), expected, check_dtype=False, atol=1e-4)
    assert all(PASSWORD not in replica.log_path.read_text() for replica in deployment.replicas)
    return len(users)


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--fault_count", type=int, default=20)
    arguments = parser.parse_args()
    base_log, live_log = split_log(arguments.sources / DATASETS["nyc"][0])
    with ExitStack() as cleanup:
        source = Path(cleanup.enter_context(TemporaryDirectory())) / "log.parquet"
        base_log.to_parquet(source, index=False)
        postgres = PostgresServer(find_binary_directory(), Path(cleanup.enter_context(TemporaryDirectory())))
        postgres.start()
        cleanup.callback(postgres.kill)
        deployment = Deployment(source, postgres, cleanup)
        result = {
            "faults": inject_faults(deployment, live_log.to_dict("records"), arguments.fault_count),
            "acknowledged": len(deployment.acknowledged_visits),
            "failed_attempts": deployment.failure_counts,
            "users_compared": verify_deployment(deployment, source),
        }
    save_result("faults", "nyc", result)
    print(result)
