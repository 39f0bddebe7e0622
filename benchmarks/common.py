"""Dataset definitions, command-line options and result storage for the benchmark scripts.

Importing this module puts the repository root on `sys.path`, so the scripts measure the checkout.
"""

import argparse
import json
import os
import platform
import sys
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from recbole_stgcan.files import write_json  # noqa: E402

RESULTS_DIRECTORY = ROOT / "benchmarks" / "results"

# Dataset name -> (file name in --sources, read options).
DATASETS: dict[str, tuple[str, dict[str, Any]]] = {
    # A dataset name that is not built in disables the frequency filters and selects protocol="future".
    "tky_log": ("foursquare_tky_subset.txt.gz", {}),
    "gowalla_log": ("gowalla_nyc.txt.gz", {}),
    "nyc": ("foursquare_nyc.txt.gz", {}),
    "tky": ("foursquare_tky_subset.txt.gz", {}),
    "gowalla": ("gowalla_nyc.txt.gz", {"min_user_checkins": 10, "min_venue_checkins": 10}),
    "getnext": ("getnext_nyc", {"protocol": "trajectory"}),
}
DATASET_LABELS = {
    "nyc": "NYC",
    "tky": "Tokyo subset",
    "gowalla": "Gowalla New York",
    "getnext": "NYC, GETNext's split",
    "tky_log": "Tokyo subset, unfiltered",
    "gowalla_log": "Gowalla New York, unfiltered",
}
STGCAN_MODELS = ("STGCAN", "STGCANPlus")
COUNT_BASELINES = ("Popular", "UserFrequency", "Habit", "Markov")
UNFILTERED_DATASETS = ("tky_log", "gowalla_log")
FILTERED_DATASETS = ("nyc", "tky", "gowalla")


def create_parser(description: str | None, *, has_data_options: bool = True) -> argparse.ArgumentParser:
    """Return a parser that prints `description` verbatim, with `--sources` and `--work` if `has_data_options`."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if has_data_options:
        file_names = ", ".join(sorted({file_name for file_name, _ in DATASETS.values()}))
        parser.add_argument("--sources", type=Path, required=True, help=f"directory that contains {file_names}")
        parser.add_argument("--work", type=Path, default=Path("runs/benchmarks"), help="dataset and run directory")
    return parser


def get_dataset_options(arguments: argparse.Namespace, dataset: str) -> dict[str, Any]:
    """Return the keyword arguments that select `dataset`, a key of `DATASETS`, in `train`, `compare` or `prepare`."""
    file_name, options = DATASETS[dataset]
    source = arguments.sources.resolve() / file_name
    return {"dataset": dataset, "source": source, "data_path": str(arguments.work.resolve() / "dataset"), **options}


def load_results(benchmark: str) -> dict[str, Any]:
    """Return the content of results/`benchmark`.json, or an empty dictionary if the file does not exist."""
    path = RESULTS_DIRECTORY / f"{benchmark}.json"
    return json.loads(path.read_bytes()) if path.exists() else {}


def load_result_rows(benchmark: str) -> list[tuple[str, str, Any]]:
    """Return `(dataset, variant, result)` for each result of `benchmark` whose key is "dataset/variant"."""
    return [(*key.split("/"), result) for key, result in load_results(benchmark).items() if "/" in key]  # type: ignore[misc]


def save_result(benchmark: str, key: str, result: Any) -> None:
    """Store `result` under `key` in results/`benchmark`.json. A file lock serializes concurrent scripts."""
    with FileLock(RESULTS_DIRECTORY / ".lock"):
        results = load_results(benchmark) | {"hardware": describe_hardware(), key: result}
        write_json(RESULTS_DIRECTORY / f"{benchmark}.json", results)


def convert_to_records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Return the rows of `table` as JSON-compatible dictionaries, rounded to 4 decimal places."""
    return json.loads(table.to_json(orient="records", double_precision=4))


def describe_hardware() -> str:
    """Return the core count and the CPU model."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    name = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{os.cpu_count()} cores of {name}, no GPU"
