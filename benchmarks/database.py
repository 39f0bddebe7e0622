"""Measure `prepare` on a million rows from CSV, SQLite and PostgreSQL.

Protocol: one simulated log is stored in each form. PostgreSQL is a temporary local server, with `timestamptz` times.
The result is the median of three uncached runs, each in a new process, and the atomic files must be identical.

    python benchmarks/database.py
"""

import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

import psycopg
from common import ROOT, create_parser, describe_hardware, save_result

from recbole_stgcan.dataset_prep.manifest import read_manifest
from recbole_stgcan.dataset_prep.simulate import simulate_city

sys.path.append(str(ROOT))
from tests.postgres import PostgresServer, find_binary_directory

ROW_COUNT = 1_000_000
COLUMN_TYPES = {
    "user_id": "text",
    "venue_id": "text",
    "time": "timestamptz",
    "latitude": "float8",
    "longitude": "float8",
    "category": "text",
}
QUERY_ARGUMENT = "--query=SELECT * FROM visits"


def write_sources(directory: Path, postgres_url: str) -> dict[str, list[str]]:
    """Store the simulated log in each form, and return the arguments that select each form."""
    log = simulate_city(users=16_000, venues=20_000, checkins=ROW_COUNT, seed=1, cities=10)[list(COLUMN_TYPES)]
    log = log.astype({"time": str})
    log.to_csv(directory / "visits.csv", index=False)
    with closing(sqlite3.connect(directory / "visits.db")) as connection:
        log.to_sql("visits", connection, index=False)
    with psycopg.connect(postgres_url) as postgres:
        postgres.execute(f"CREATE TABLE visits ({', '.join(map(' '.join, COLUMN_TYPES.items()))})")
        with postgres.cursor().copy("COPY visits FROM STDIN (FORMAT csv, HEADER)") as copy:
            copy.write((directory / "visits.csv").read_bytes())
    return {
        "CSV": [f"--source={directory}/visits.csv"],
        "SQLite": [f"--source=sqlite:///{directory}/visits.db", QUERY_ARGUMENT],
        "PostgreSQL": [f"--source={postgres_url}", QUERY_ARGUMENT],
    }


def measure_prepare(argv: list[str]) -> tuple[float, dict[str, str]]:
    """Return the wall time in seconds of one uncached `prepare`, and the hashes of its atomic files."""
    with tempfile.TemporaryDirectory() as data_path:
        command = [sys.executable, str(ROOT / "run.py"), "prepare", "--dataset=large", f"--data_path={data_path}"]
        start_s = time.perf_counter()
        subprocess.run([*command, "--state=warning", *argv], check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start_s, read_manifest(Path(data_path, "large"))["files"]


def measure_sources(arguments_by_source: dict[str, list[str]]) -> None:
    """Measure each source, the first of which is the baseline, and save the results."""
    samples = {name: [measure_prepare(argv) for _ in range(3)] for name, argv in arguments_by_source.items()}
    seconds = {name: median(duration_s for duration_s, _ in runs) for name, runs in samples.items()}
    for name, runs in samples.items():
        assert runs[0][1] == samples["CSV"][0][1], f"The dataset from {name} differs from that from CSV."
        result = {"seconds": round(seconds[name], 2), "ratio": round(seconds[name] / seconds["CSV"], 2)}
        print(name, result)
        save_result("database", name, result | {"rows": ROW_COUNT, "hardware": describe_hardware()})


if __name__ == "__main__":
    create_parser(__doc__, has_data_options=False).parse_args()
    with tempfile.TemporaryDirectory() as server_directory, tempfile.TemporaryDirectory() as source_directory:
        server = PostgresServer(find_binary_directory(), Path(server_directory))
        server.start()
        try:
            measure_sources(write_sources(Path(source_directory), server.create_database()))
        finally:
            server.kill()
