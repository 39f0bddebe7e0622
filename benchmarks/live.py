"""Measure live serving with CountNet: ingestion latency, startup time, and durability under SIGKILL.

Protocol: NYC and a simulated log of Gowalla's size. Ingestion appends 100,000 visits. The server is killed 20
times during ingestion, and must keep every acknowledged visit. The machine should otherwise be idle.

    python benchmarks/live.py --sources DIR
"""

import argparse
import http.client
import json
import os
import random
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil
from common import DATASETS, ROOT, create_parser, save_result
from server_process import HttpClient, start_server
from speed import SIMULATED_SIZES

import recbole_stgcan
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.dataset_prep.simulate import simulate_city

INGESTED_VISIT_COUNT = 100_000
KILL_COUNT = 20


def ensure_run(name: str, arguments: argparse.Namespace) -> Path:
    """Return the run directory of the pretrained CountNet on the dataset `name`, creating it on first use."""
    if not ((run_directory := arguments.work / f"live-{name}") / "result.json").exists():
        source = arguments.sources / DATASETS["nyc"][0] if name == "nyc" else simulate_city(*SIMULATED_SIZES[name])
        train_options: dict[str, Any] = {
            "data_path": str(arguments.work / "dataset"),
            "epochs": 0,
            "protocol": "future",
        }
        recbole_stgcan.train("CountNet", f"live-{name}", source=source, output=run_directory, **train_options)
    return run_directory


def generate_visits(dataset: Dataset, start_s: int, gap_s: float) -> Iterator[dict[str, Any]]:
    """Yield a visit every `gap_s` seconds: 10% to a new venue, 2% by a new user, 5% delayed by up to 10 minutes."""
    rng = random.Random(0)
    interactions = dataset.checkins
    venues = dataset.venue_table
    for index in count():
        row = rng.randrange(len(interactions))
        venue = interactions.venue[row]
        delay_s = rng.randrange(600) * int(rng.random() < 0.05)
        user = f"new{index}" if rng.random() < 0.02 else dataset.log.users.id_by_index[interactions.user[row]]
        visit = {"user": user, "venue": venues.ids.id_by_index[venue], "time": int(start_s + index * gap_s) - delay_s}
        position = {"latitude": float(venues.latitude[venue]) + 0.001, "longitude": float(venues.longitude[venue])}
        yield visit | ({"venue": f"new{index}", **position} if rng.random() < 0.1 else {})


def measure_ingestion(name: str, arguments: argparse.Namespace) -> None:
    """Measure `observe` alone, and followed by a request, which applies the visit to the index."""
    metrics: dict[str, Any] = {}
    for has_request in (False, True):
        recommender = recbole_stgcan.Recommender(ensure_run(name, arguments))
        visits = generate_visits(recommender.store.dataset, recommender.store.end_s + 600, 1)
        recommender.recommend(recommender.store.list_users()[0])
        latencies_s = []
        memory_mb = []
        for index, visit in enumerate(islice(visits, INGESTED_VISIT_COUNT + 1)):
            begin_s = time.perf_counter()
            recommender.observe(visit)
            if has_request:
                recommender.recommend(visit["user"])
            latencies_s.append(time.perf_counter() - begin_s)
            if index % (INGESTED_VISIT_COUNT // 4) == 0:
                memory_mb.append(psutil.Process().memory_info().rss // 2**20)
        label = "with_request" if has_request else "alone"
        metrics |= {f"{label}_ms": 1000 * statistics.mean(latencies_s), f"{label}_memory_mb": memory_mb}
    save_result(
        "live", f"observing/{name}", metrics | {"first_s": latencies_s[0], "slowest_later_s": max(latencies_s[1:])}
    )


def measure_startup(name: str, arguments: argparse.Namespace) -> None:
    """Measure the time from starting the server to its first response, and that of the `recommend` command."""
    run = ensure_run(name, arguments)
    journal = arguments.work / "live.db"
    dataset = recbole_stgcan.Run(run).load_dataset()
    users = dataset.log.users.list_ids()
    startup_times_s = []
    command_times_s = []
    for _ in range(5):
        journal.unlink(missing_ok=True)
        begin_s = time.perf_counter()
        with start_server(f"--run={run}", f"--journal={journal}") as server:
            HttpClient(server.port).send_request(f"/recommendations?user={users[0]}")
            startup_times_s.append(time.perf_counter() - begin_s)
        begin_s = time.perf_counter()
        subprocess.run(
            [sys.executable, ROOT / "run.py", "recommend", f"--run={run}", f"--user={users[0]}"],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        command_times_s.append(time.perf_counter() - begin_s)
    metrics = {
        "start_s": statistics.median(startup_times_s),
        "recommend_s": statistics.median(command_times_s),
    }
    save_result("live", f"serving/{name}", metrics)


def check_crash_recovery(name: str, arguments: argparse.Namespace) -> None:
    """Post the last 10% of NYC slightly out of order while killing the server, and compare with a batch load."""
    dataset = recbole_stgcan.Run(ensure_run(name, arguments)).load_dataset()
    rng = np.random.default_rng(0)
    rows = dataset.checkins
    log_file = arguments.work / "early.csv"
    journal = arguments.work / "killed.db"
    log = pd.DataFrame(
        {
            "user": dataset.log.users.id_by_index[rows.user],
            **dataset.venue_table.describe_venues(rows.venue),
            "time": rows.time_s,
        }
    )
    is_late = log["time"] > log["time"].quantile(0.9)
    log[~is_late].to_csv(log_file, index=False)
    late_visits = (
        log[is_late].iloc[np.argsort(log["time"][is_late] + rng.integers(3600, size=is_late.sum()))].to_dict("records")
    )
    argv = (f"--source={log_file}", f"--journal={journal}")
    acknowledged_count = 0
    journal.unlink(missing_ok=True)
    for _ in range(KILL_COUNT):
        with start_server(*argv) as server, suppress(OSError, http.client.IncompleteRead):
            client = HttpClient(server.port)
            assert json.loads(client.send_request("/visits", late_visits[:acknowledged_count]))["added"] == 0
            threading.Timer(rng.uniform(0.2, 1.2), server.process.kill).start()
            for visit in late_visits[acknowledged_count:]:
                client.send_request("/visits", [visit])
                acknowledged_count += 1
                client.send_request(f"/recommendations?user={visit['user']}")
    with start_server(*argv) as server:
        client = HttpClient(server.port)
        users = log["user"].unique()
        assert json.loads(client.send_request("/visits", late_visits[:acknowledged_count]))["added"] == 0
        for visit in late_visits[acknowledged_count : acknowledged_count + 200]:
            client.send_request("/visits", [visit])
            client.send_request(f"/recommendations?user={visit['user']}")
        reference = recbole_stgcan.Recommender(source=[log_file, pd.DataFrame(late_visits[: acknowledged_count + 200])])
        for user in reference.store.list_users():
            actual = pd.DataFrame(
                json.loads(client.send_request(f"/recommendations?user={user}&time=2013-02-18T09:00"))
            )
            pd.testing.assert_frame_equal(actual, reference.recommend(user, time="2013-02-18T09:00"), check_dtype=False)
    save_result(
        "live",
        f"killing/{name}",
        {"kills": KILL_COUNT, "acknowledged": acknowledged_count, "users_compared": len(users)},
    )


if __name__ == "__main__":
    parts = {"observing": measure_ingestion, "serving": measure_startup, "killing": check_crash_recovery}
    parser = create_parser(__doc__)
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=parts)
    parser.add_argument("--data", nargs="+", default=["nyc", "gowalla_size"])
    arguments = parser.parse_args()
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # The same value as in the command line.
    for part in arguments.parts:
        for name in arguments.data if part != "killing" else ["nyc"]:
            parts[part](name, arguments)
