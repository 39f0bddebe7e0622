"""Measure the wall time and peak memory of `prepare` on a partitioned source.

Protocol: a simulated log of Gowalla's size, as one CSV file and as 400 partitions with a separate venue table. The
result is the median of three runs, each in a new process.

    python benchmarks/parts.py --sources DIR
"""

from pathlib import Path
from typing import Any

import numpy as np
from common import create_parser, save_result
from speed import SIMULATED_SIZES, SpeedBenchmark

from recbole_stgcan.dataset_prep.simulate import simulate_city

PARTITION_COUNT = 400
SOURCE_ARGUMENTS = {"one file": ["--source=one.csv"], "parts": ["--source=parts", "--places=places.csv"]}


def write_sources(directory: Path) -> None:
    """Write the simulated log to `directory` in both layouts."""
    log = simulate_city(*SIMULATED_SIZES["gowalla_size"]).sort_values("time")
    log.to_csv(directory / "one.csv", index=False)
    (directory / "parts").mkdir(exist_ok=True)
    for index, rows in enumerate(np.array_split(np.arange(len(log)), PARTITION_COUNT)):
        log.iloc[rows][["user_id", "venue_id", "time"]].to_csv(directory / f"parts/{index}.csv", index=False)
    log.drop(columns=["user_id", "time"]).drop_duplicates("venue_id").to_csv(directory / "places.csv", index=False)


def measure_prepare(benchmark: SpeedBenchmark, argv: list[str]) -> dict[str, Any]:
    """Measure one uncached `prepare` with the arguments `argv`."""
    benchmark.clear_directory("dataset/large")
    metrics = benchmark.measure_command(None, "prepare", "--dataset=large", *argv)
    assert "error" not in metrics, metrics
    return metrics


if __name__ == "__main__":
    benchmark = SpeedBenchmark(create_parser(__doc__).parse_args())
    if not (benchmark.work_directory / "places.csv").exists():
        write_sources(benchmark.work_directory)
    for label, argv in SOURCE_ARGUMENTS.items():
        samples = [measure_prepare(benchmark, argv) for _ in range(3)]
        save_result("parts", label, sorted(samples, key=lambda sample: sample["seconds"])[1])
