"""Measure the HTTP server with wrk: throughput beside a baseline checkout, memory of workers, and stalls.

Protocol: the pretrained CountNet on NYC and on a simulated log of Gowalla's size, with a new SQLite journal. Each
request asks about a random user, while 50 visits arrive per second. The clients run on the server's machine, which
should otherwise be idle. Both checkouts run under this interpreter.

    throughput  Requests per second and latency on 1 and on 16 connections.
    memory      The proportional set size (PSS) of all processes, with 1 and with 4 workers, after 16 connections.
    stalls      The slowest read on one connection during a reload, a late visit, a large batch and a deletion.

    python benchmarks/server.py --sources DIR --baseline CHECKOUT
"""

import argparse
import json
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil
from common import DATASETS, ROOT, create_parser, save_result
from server_process import HttpClient, ServerProcess, start_server
from speed import SIMULATED_SIZES

from recbole_stgcan import Recommender
from recbole_stgcan.dataset_prep.simulate import simulate_city

VISITS_PER_SECOND = 50
WRITER_COUNT = 5  # one connection cannot sustain the rate once a write takes over 20 ms
CONNECTION_COUNTS = (1, 16)
LARGE_BATCH_ROWS = 10_000
SAMPLE_ROW_COUNT = 100_000
WRK_SCRIPT = """
local requests = {}
function init(arguments)
    for user in io.lines(arguments[1]) do
        requests[#requests + 1] = wrk.format(nil, "/recommendations?user=" .. user)
    end
end
function request()
    return requests[math.random(#requests)]
end
function done(summary, latency)
    local errors = summary.errors
    print(string.format(
        '{"per_second": %.1f, "median_ms": %.3f, "p99_ms": %.3f, "slowest_ms": %.3f, "errors": %d}',
        summary.requests / summary.duration * 1e6, latency:percentile(50) / 1e3, latency:percentile(99) / 1e3,
        latency.max / 1e3, errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
"""


class Workload:
    """The requests for the log `source`, with the files that wrk reads in `directory`."""

    def __init__(self, source: Path, directory: Path) -> None:
        self._source = source
        self._directory = directory
        self._journal_numbers = count()
        dataset = Recommender(source=source).store.dataset
        rows = dataset.checkins.take_rows(np.random.default_rng(0).choice(len(dataset.checkins), SAMPLE_ROW_COUNT))
        venues = dataset.venue_table.ids.id_by_index[rows.venue]
        self.users = dataset.log.users.id_by_index[rows.user]
        self.visits = [{"user": user, "venue": venue} for user, venue in zip(self.users, venues, strict=True)]
        self.median_time_s = int(np.median(rows.time_s))
        (directory / "users.txt").write_text("\n".join(dataset.log.users.list_ids()))
        (directory / "requests.lua").write_text(WRK_SCRIPT)

    @contextmanager
    def start_server(self, *argv: str, checkout: Path = ROOT) -> Iterator[ServerProcess]:
        """Start a server, and yield it once it has built the index to which it appends."""
        journal = self._directory / f"{next(self._journal_numbers)}.db"
        with start_server(f"--source={self._source}", f"--journal={journal}", *argv, checkout=checkout) as server:
            client = HttpClient(server.port)
            client.send_request("/visits", [self.visits[-1] | {"time": int(time.time()) - 1}])
            client.send_request(f"/recommendations?user={self.users[0]}")
            client.connection.close()
            yield server

    def run_wrk(self, port: int, connection_count: int, run_concurrently: Callable[[], object]) -> dict[str, float]:
        """Send reads and visits until `run_concurrently` returns, and return wrk's statistics."""
        command = ["wrk", "-t1", f"-c{connection_count}", "-d1h", "--timeout=60s", "--script=requests.lua"]
        command += [f"http://127.0.0.1:{port}", "--", "users.txt"]
        stop_event = threading.Event()
        with (
            ThreadPoolExecutor(WRITER_COUNT) as executor,
            subprocess.Popen(command, cwd=self._directory, stdout=subprocess.PIPE, text=True) as wrk,
        ):
            visit_rates = executor.map(partial(self._send_visits, port, stop_event), range(WRITER_COUNT))
            try:
                time.sleep(0.5)
                run_concurrently()
            finally:
                wrk.send_signal(signal.SIGINT)
                stop_event.set()
            return json.loads(wrk.communicate()[0].splitlines()[-1]) | {"visits_per_second": round(sum(visit_rates))}

    def _send_visits(self, port: int, stop_event: threading.Event, writer_index: int) -> float:
        client = HttpClient(port)
        rng = np.random.default_rng(writer_index)
        start_s = time.perf_counter()
        visit_count = 0
        for index in count(writer_index, WRITER_COUNT):
            if stop_event.wait(start_s + index / VISITS_PER_SECOND - time.perf_counter()):
                break
            client.send_request("/visits", [self.visits[rng.integers(len(self.visits))] | {"time": int(time.time())}])
            visit_count += 1
        client.connection.close()
        return visit_count / (time.perf_counter() - start_s)


def measure_throughput(workload: Workload, arguments: argparse.Namespace) -> dict[str, Any]:
    """Return wrk's statistics for each checkout and number of connections."""
    variants = {"current": (ROOT, [])} | (
        {"baseline": (arguments.baseline.resolve(), [])} if arguments.baseline else {}
    )
    variants |= {f"{workers} workers": (ROOT, [f"--workers={workers}"]) for workers in arguments.workers}
    results = {}
    for label, (checkout, argv) in variants.items():
        with workload.start_server(*argv, checkout=checkout) as server:
            for connection_count in CONNECTION_COUNTS:
                statistics = workload.run_wrk(server.port, connection_count, lambda: time.sleep(arguments.duration_s))
                results[f"{label}/{connection_count}"] = statistics
    return results


def measure_memory(workload: Workload, arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the total PSS in MB for 1 and for 4 workers."""
    results = {}
    for worker_count in (1, 4):
        with workload.start_server(f"--workers={worker_count}") as server:
            workload.run_wrk(server.port, 16, lambda: time.sleep(arguments.duration_s))
            supervisor = psutil.Process(server.process.pid)
            pss_bytes = sum(process.memory_full_info().pss for process in [supervisor, *supervisor.children()])
            results[f"pss_mb/{worker_count}"] = pss_bytes // 2**20
    return results | {"ratio": round(results["pss_mb/4"] / results["pss_mb/1"], 2)}


def measure_stalls(workload: Workload, arguments: argparse.Namespace) -> dict[str, Any]:
    """Return wrk's statistics during each operation. The operation "none" shows the machine's own noise."""

    def reload_model() -> None:
        server.process.send_signal(signal.SIGHUP)
        server.wait_for_log("Reloaded the model")

    def send_write(url: str, body: object = None, method: str = "POST") -> None:
        HttpClient(server.port).send_request(url, body, method)
        time.sleep(1)  # an index may be rebuilt after the response

    batch = [visit | {"time": int(time.time()) - 60} for visit in workload.visits[:LARGE_BATCH_ROWS]]
    operations: dict[str, Callable[[], object]] = {
        "none": lambda: time.sleep(2),
        "reload": reload_model,
        "late visit": lambda: send_write("/visits", [workload.visits[0] | {"time": workload.median_time_s}]),
        "large batch": lambda: send_write("/visits", batch),
        "deletion": lambda: send_write("/users?user=deleted", method="DELETE"),
    }
    with workload.start_server() as server:
        visits = [visit | {"user": "deleted"} for visit in batch[:20]]  # a user about whom wrk does not ask
        HttpClient(server.port).send_request("/visits", visits)
        return {name: workload.run_wrk(server.port, 1, operations[name]) for name in arguments.operations}


def ensure_source(name: str, arguments: argparse.Namespace) -> Path:
    """Return the path of the log `name`, simulating it on first use."""
    if name == "nyc":
        return arguments.sources.resolve() / DATASETS[name][0]
    if not (path := (arguments.simulated_log or arguments.work / f"{name}.csv").resolve()).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        simulate_city(*SIMULATED_SIZES[name]).to_csv(path, index=False)
    return path


if __name__ == "__main__":
    parts = {"throughput": measure_throughput, "memory": measure_memory, "stalls": measure_stalls}
    operation_names = ["none", "reload", "late visit", "large batch", "deletion"]
    parser = create_parser(__doc__)
    parser.add_argument("--baseline", type=Path, help="checkout of the release to compare throughput with")
    parser.add_argument("--simulated_log", type=Path, help="path of the log of Gowalla's size; created if missing")
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=parts)
    parser.add_argument("--data", nargs="+", default=["nyc", "gowalla_size"], choices=["nyc", "gowalla_size"])
    parser.add_argument("--operations", nargs="+", default=operation_names, choices=operation_names)
    parser.add_argument("--workers", nargs="*", type=int, default=[], help="further worker counts for throughput")
    parser.add_argument("--duration_s", type=float, default=10, help="duration of each wrk run")
    arguments = parser.parse_args()
    for name in arguments.data:
        with TemporaryDirectory() as directory:
            workload = Workload(ensure_source(name, arguments), Path(directory))
            for part in arguments.parts:
                result = parts[part](workload, arguments)
                save_result("server", f"{part}/{name}", result)
                print(name, part, *(f"\n  {key}: {value}" for key, value in result.items()), flush=True)
