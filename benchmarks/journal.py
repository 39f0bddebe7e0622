"""Measure the latency of reads during slow writes, and the cost of a restart with a million journal rows.

Protocol: simulated logs and a SQLite journal. One thread requests single users' recommendations every millisecond
while another writes; each write runs three times, and the median of the three slowest reads is compared with the median
read without writes. A restart is a new process that loads the data and serves one request, from a base CSV file plus
either the journal or a second CSV file with the same rows. The machine should otherwise be idle.

    python benchmarks/journal.py
"""

import gc
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from statistics import median

import pandas as pd
from common import create_parser, save_result

from recbole_stgcan import Recommender
from recbole_stgcan.dataset_prep.records import VisitRecord
from recbole_stgcan.dataset_prep.simulate import simulate_city
from recbole_stgcan.storage.journal import Journal

SIZES = {"nyc_size": (1_100, 5_000, 230_000, 0, 1), "gowalla_size": (100_000, 120_000, 6_400_000, 0, 60)}
BATCH_ROWS = 10_000
REPEAT_COUNT = 3
BASE_ROWS = 100_000
JOURNAL_ROWS = 1_000_000
RESTART_SCRIPT = """
import json, pathlib, re, sys, time
from recbole_stgcan import Recommender
Recommender(**json.loads(sys.argv[1])).warm_up()
print(time.process_time(), re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


def time_reads(recommender: Recommender, users: list[str], write: Callable[[], object]) -> tuple[list[float], float]:
    """Return the latency of each read that overlaps with `write`, and the duration of `write`, in seconds."""
    latencies_s = []
    with ThreadPoolExecutor(1) as pool:
        write_start_s = time.perf_counter()
        future = pool.submit(write)
        for user in itertools.cycle(users):
            due_s = time.perf_counter() + 0.001
            time.sleep(0.001)
            recommender.recommend(user)
            latencies_s.append(time.perf_counter() - due_s)  # includes the wait for the GIL after the sleep
            if future.done():
                break
        future.result()
    return latencies_s, time.perf_counter() - write_start_s


def measure_stalls(size: str, directory: Path) -> None:
    """Measure the slowest read during a late visit, a large batch and a deletion."""
    log = simulate_city(*SIZES[size]).sort_values("time")
    base = log[: -REPEAT_COUNT * BATCH_ROWS]
    users = list(map(str, base["user_id"].unique()[:200]))
    deleted_users = [users.pop() for _ in range(REPEAT_COUNT)]
    late_visits = base[:REPEAT_COUNT].assign(time=base["time"][:REPEAT_COUNT] + pd.Timedelta(days=1))
    batches = [log[len(base) + index * BATCH_ROWS :][:BATCH_ROWS] for index in range(REPEAT_COUNT)]
    with Recommender(source=base, journal=directory / f"{size}.db") as recommender:
        recommender.warm_up()
        recommender.prepare_fork()
        gc.freeze()  # as the server does
        median_s = median(time_reads(recommender, users, lambda: time.sleep(1))[0])
        result: dict[str, object] = {"median_ms": round(1000 * median_s, 2)}
        for name, write, arguments in (
            ("late_visit", recommender.observe, late_visits.to_dict("records")),
            ("batch", recommender.observe, batches),
            ("deletion", recommender.forget, deleted_users),
        ):
            timings = [time_reads(recommender, users, lambda: write(argument)) for argument in arguments]  # noqa: B023
            slowest_s = [max(latencies_s) for latencies_s, _ in timings]
            result[name] = {
                "slowest_over_median": round(median(slowest_s) / median_s, 1),
                "slowest_ms": [round(1000 * latency_s, 1) for latency_s in slowest_s],
                "write_s": [round(write_s, 2) for _, write_s in timings],
            }
    print(size, result)
    save_result("journal", f"stalls/{size}", result)


def measure_restart(directory: Path) -> None:
    """Measure the CPU time and the peak memory of a restart from the journal, and from a source with its rows."""
    log = simulate_city(10_000, 20_000, BASE_ROWS + JOURNAL_ROWS, 0, 5).sort_values("time")
    log["time"] = log["time"].dt.as_unit("s").astype("int64")
    base_path, later_path, journal_path = (str(directory / name) for name in ("base.csv", "later.csv", "live.db"))
    later = log[BASE_ROWS:].astype({"user_id": str, "venue_id": str})
    log[:BASE_ROWS].to_csv(base_path, index=False)
    later.to_csv(later_path, index=False)
    columns = ["user_id", "venue_id", "time", "offset_min", "latitude", "longitude", "category"]
    with closing(Journal(journal_path)) as journal:
        rows = zip(*(later.assign(offset_min=540)[name].tolist() for name in columns), strict=True)
        journal.add_visits(list(map(VisitRecord._make, rows)))
    result = {}
    for name, options in (
        ("source", {"source": [base_path, later_path]}),
        ("journal", {"source": base_path, "journal": journal_path}),
    ):
        output = subprocess.check_output([sys.executable, "-c", RESTART_SCRIPT, json.dumps(options)], text=True)
        cpu_s, peak_kib = map(float, output.split())
        result[name] = {"cpu_s": round(cpu_s, 1), "peak_mb": round(peak_kib / 1024)}
    print("restart", result)
    save_result("journal", "restart", result)


def main() -> None:
    """Run the selected measurements."""
    parser = create_parser(__doc__, has_data_options=False)
    parser.add_argument("--parts", nargs="+", choices=[*SIZES, "restart"], default=["nyc_size", "restart"])
    with tempfile.TemporaryDirectory() as directory:
        for part in parser.parse_args().parts:
            if part == "restart":
                measure_restart(Path(directory))
            else:
                measure_stalls(part, Path(directory))


if __name__ == "__main__":
    main()
