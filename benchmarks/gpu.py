"""Time training on CUDA and on the same machine's CPU, on a simulated city, and save results/gpu.json.

The throughput is the median over all epochs but the first, which includes the initialisation of CUDA.
"""

import platform
import statistics
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from common import RESULTS_DIRECTORY, create_parser, describe_hardware

import recbole_stgcan
from recbole_stgcan.dataset_prep.simulate import simulate_city
from recbole_stgcan.files import write_json

SEED = 2020
CITY_SIZE = {"users": 1000, "venues": 5000, "checkins": 150_000}
EPOCH_COUNT = 4
VARIANTS: dict[str, dict[str, Any]] = {
    "cuda": {"use_gpu": True, "threads": 2},
    "cpu_2_threads": {"use_gpu": False, "threads": 2},
    "cpu_8_threads": {"use_gpu": False, "threads": 8},
}


def time_training(model_name: str, work_directory: Path, variant: str) -> dict[str, Any]:
    """Train with the settings of `variant` on the dataset in `work_directory`, and return the speed and the MRR."""
    run = recbole_stgcan.train(
        model_name,
        "city",
        data_path=str(work_directory),
        output=work_directory / f"{model_name}-{variant}",
        epochs=EPOCH_COUNT,
        seed=SEED,
        **VARIANTS[variant],
    )
    epoch_seconds = [record["train_seconds"] for record in run.history]
    return {
        "settings": VARIANTS[variant],
        "device": run.result["device"],
        "epoch_seconds": [round(seconds, 3) for seconds in epoch_seconds],
        "targets_per_second": round(run.result["queries"]["train"] / statistics.median(epoch_seconds[1:])),
        "test_mrr": run.result["test"]["mrr"],
    }


def main() -> None:
    """Time each variant of each model."""
    parser = create_parser(__doc__, has_data_options=False)
    parser.add_argument("--models", nargs="+", default=["STGCAN"], help="names of the models to time")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark requires a CUDA GPU, and torch.cuda.is_available() is False")
    results: dict[str, Any] = {
        "hardware": describe_hardware().replace("no GPU", torch.cuda.get_device_name()),
        "versions": {
            "python": platform.python_version(),
            "cuda": torch.version.cuda,
            **{package: version(package) for package in ("torch", "numpy", "pandas", "numba", "recbole")},
        },
        "seed": SEED,
        "city": CITY_SIZE,
    }
    with tempfile.TemporaryDirectory() as work_directory:
        recbole_stgcan.prepare(dataset="city", source=simulate_city(**CITY_SIZE, seed=SEED), data_path=work_directory)
        for model_name in arguments.models:
            for variant in VARIANTS:
                key = f"{model_name}/{variant}"
                results[key] = time_training(model_name, Path(work_directory), variant)
                print(key, results[key])
    write_json(RESULTS_DIRECTORY / "gpu.json", results)


if __name__ == "__main__":
    main()
