"""Measure the wall time and peak memory of every job, and the training throughput of two peer libraries.

Protocol: each measurement is a new process, on NYC and on simulated logs of Tokyo's and Gowalla's size. Startup times
are the minimum of five runs; the others are single runs. Use an otherwise idle machine.

    python benchmarks/speed.py --sources DIR --rectools OTHER_VENV/bin/python
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import time
from collections import deque
from itertools import product
from pathlib import Path
from typing import Any

from common import DATASETS, ROOT, STGCAN_MODELS, create_parser, load_results, save_result

from recbole_stgcan.config.registry import MODEL_GROUPS, build_settings
from recbole_stgcan.dataset_prep.simulate import simulate_city

PROBE_DIRECTORY = ROOT / "benchmarks" / "probes"
# Size -> arguments of `simulate_city`: user count, venue count, visit count, seed, city count.
SIMULATED_SIZES = {
    "tokyo_size": (2_300, 7_900, 570_000, 0, 1),
    "gowalla_size": (100_000, 120_000, 6_400_000, 0, 60),
}
SIZE_LABELS = {"nyc": "NYC", "tokyo_size": "Tokyo's size", "gowalla_size": "Gowalla's size"}
PAPER_FILTERS = {"min_user_checkins": 10, "min_venue_checkins": 10, "merge_within_minutes": 0}
MULTI_RUN_JOBS: dict[str, dict[str, Any]] = {"compare": {"models": "BPR"}, "tune": {"model": "BPR", "trials": 2}}
PAIR_COUNT = 5
PAIR_EPOCH_COUNT = 3
INTERFACES = ["shell", "python"]


class SpeedBenchmark:
    """Runs and times subprocesses in the directory `speed` under `--work`."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.work_directory: Path = arguments.work.resolve() / "speed"
        self.work_directory.mkdir(parents=True, exist_ok=True)

    def measure_process(
        self, key: str | None, *argv: Any, python: str = sys.executable, repeat: int = 1, **environment: str
    ) -> dict[str, Any]:
        """Run a Python process, and measure its fastest repetition.

        Args:
            key: The key in results/speed.json, or None to save nothing.
            *argv: The arguments of the interpreter.
            python: The interpreter.
            repeat: The number of repetitions.
            **environment: Additional environment variables.

        Returns:
            `seconds`, `peak_mb`, the fields of a JSON object on the last line of stdout, and `error` on a failure.
        """
        stdout_path = self.work_directory / "stdout"
        stderr_path = self.work_directory / "stderr"
        environment = os.environ | {"PYTHONPATH": str(ROOT)} | environment
        samples: list[dict[str, Any]] = []
        for _ in range(repeat):
            with stdout_path.open("w") as stdout, stderr_path.open("w") as stderr:
                start_s = time.perf_counter()
                process = subprocess.Popen(
                    [python, *map(str, argv)], cwd=self.work_directory, stdout=stdout, stderr=stderr, env=environment
                )
                _, exit_status, usage = os.wait4(process.pid, 0)
            samples.append({"seconds": time.perf_counter() - start_s, "peak_mb": usage.ru_maxrss // 1024})
        metrics = min(samples, key=lambda sample: sample["seconds"])
        if (last_line := read_last_line(stdout_path)).startswith("{"):
            metrics |= json.loads(last_line)
        if exit_status and "misspelt" not in str(key):  # Those commands are expected to fail.
            metrics["error"] = read_last_line(stderr_path)
        print(key, metrics, flush=True)
        if key:
            save_result("speed", key, metrics)
        return metrics

    def measure_command(self, key: str | None, *argv: Any, repeat: int = 1) -> dict[str, Any]:
        """Apply `measure_process` to `run.py` with the arguments `argv`."""
        return self.measure_process(key, ROOT / "run.py", *argv, repeat=repeat)

    def measure_job(self, key: str, interface: str, job: str, **options: Any) -> dict[str, Any]:
        """Measure `job` with `options`, as a command (`interface="shell"`) or an API call (`interface="python"`)."""
        key = f"{key} ({interface})"
        if interface == "shell":
            return self.measure_command(key, job, *(f"--{name}={value}" for name, value in options.items()))
        return self.measure_process(key, PROBE_DIRECTORY / "job.py", job, json.dumps(options, default=str))

    def clear_directory(self, name: str) -> Path:
        """Delete the subdirectory `name` of the work directory, and return its path."""
        shutil.rmtree(self.work_directory / name, ignore_errors=True)
        return self.work_directory / name

    def ensure_source(self, size: str) -> Path:
        """Return the path of the log for `size`, simulating it on first use."""
        if size == "nyc":
            return self.arguments.sources.resolve() / DATASETS[size][0]
        if not (path := self.work_directory / f"{size}.csv").exists():
            # A subprocess keeps this process small: a child's peak memory includes that of its parent.
            code = f"from {simulate_city.__module__} import {simulate_city.__name__} as simulate"
            self.measure_process(
                None, "-c", f"{code}; simulate{SIMULATED_SIZES[size]}.to_csv('{path.name}', index=False)"
            )
        return path

    def compile_kernels(self) -> None:
        """Fill the Numba cache, so that no measurement includes compilation."""
        self.measure_process(None, "-m", "recbole_stgcan.warm_up")
        self.measure_command(None, "--model=STGCANPlus", "--dataset=demo", "--epochs=1")

    def measure_startup(self) -> None:
        """Measure importing torch, `--help`, and the rejection of invalid arguments."""
        self.measure_process("startup/import torch", "-c", "import torch", repeat=5)
        self.measure_command("startup/--help", "--help", repeat=5)
        self.measure_command("startup/misspelt option", "--dataset=demo", "--lerning_rate=1", repeat=5)
        self.measure_command("startup/misspelt model", "--dataset=demo", "--model=STGCNA", repeat=5)

    def measure_prepare(self) -> None:
        """Measure `prepare`, and `pandas.read_csv` on the same file."""
        for size in self.arguments.sizes:
            source = self.ensure_source(size)
            dialect = ", sep='\\t', encoding='latin-1'" if size == "nyc" else ""
            code = f"import pandas, sys; pandas.read_csv(sys.argv[1]{dialect})"
            self.measure_process(f"{size}/read_csv", "-c", code, source)
            for interface in self.arguments.interfaces:
                self.clear_directory(f"dataset/{size}")
                self.measure_job(f"{size}/prepare", interface, "prepare", dataset=size, source=source, **PAPER_FILTERS)

    def measure_peers(self) -> None:
        """Measure RecBole's SASRec, and RecTools' up to its best epoch, on the NYC dataset of `measure_prepare`."""
        self.measure_process("nyc/stock SASRec", PROBE_DIRECTORY / "recbole_sasrec.py", "dataset", "nyc")
        self.measure_rectools("nyc/RecTools SASRec", 40)

    def measure_rectools(self, key: str | None, epoch_count: int) -> dict[str, Any]:
        """Measure at most `epoch_count` epochs of RecTools' SASRec on NYC."""
        probe = PROBE_DIRECTORY / "rectools_sasrec.py"
        return self.measure_process(key, probe, "dataset/nyc", epoch_count, python=self.arguments.rectools)

    def measure_pairs(self) -> None:
        """Measure the training throughput of STGCAN and of RecTools' SASRec in alternation."""
        pairs = []
        for _ in range(PAIR_COUNT):
            run_directory = self.clear_directory("run")
            options = get_training_options("nyc") | {"epochs": PAIR_EPOCH_COUNT, "output": run_directory}
            self.measure_command(None, "--model=STGCAN", *(f"--{name}={value}" for name, value in options.items()))
            pairs.append(
                {
                    "STGCAN": compute_throughput(run_directory, math.inf)["targets_per_second"],
                    "RecTools": self.measure_rectools(None, PAIR_EPOCH_COUNT)["targets_per_second"],
                }
            )
        save_result("speed", "nyc/pairs", pairs)

    def measure_jobs(self) -> None:
        """Measure `train`, `recommend`, `evaluate`, `report`, `compare` and `tune`."""
        for size, interface in product(self.arguments.sizes, self.arguments.interfaces):
            for model in (model for model in STGCAN_MODELS if model in self.arguments.models):
                options = {"source": self.ensure_source(size), "data_path": self.clear_directory("cold")}
                if (size, model) == ("gowalla_size", "STGCANPlus"):
                    # An epoch takes minutes, and each further job would rank all users again.
                    self.measure_training(f"{size}/{model} train", size, model, interface, **options, epochs=1)
                    continue
                run = self.measure_training(f"{size}/{model} train", size, model, interface, **options)
                format_options = {"format": "csv"} if interface == "shell" else {}
                self.measure_job(f"{size}/{model} recommend", interface, "recommend", run=run, **format_options)
                self.measure_job(f"{size}/{model} evaluate", interface, "evaluate", run=run)
                self.measure_job(f"{size}/{model} report", interface, "report", run=run)
                if interface == "shell":
                    self.measure_process(f"{size}/{model} Recommender", PROBE_DIRECTORY / "serving.py", run)
            if size == "nyc":
                for job, overrides in MULTI_RUN_JOBS.items():
                    options = get_training_options(size) | {"epochs": 1, "output": self.clear_directory("run")}
                    self.measure_job(f"{size}/{job}", interface, job, **overrides, **options)

    def measure_countnet(self) -> None:
        """Measure the pretrained CountNet from a raw log, with a cold and a warm Numba cache."""
        argv = (ROOT / "run.py", "recommend", f"--source={self.ensure_source('nyc')}", "--user=7")
        cache_directory = str(self.clear_directory("numba"))
        self.measure_process("startup/CountNet's first call ever", *argv, NUMBA_CACHE_DIR=cache_directory)
        self.measure_process(None, *argv)
        for size in self.arguments.sizes:
            source = self.ensure_source(size)
            self.measure_job(f"{size}/CountNet recommend one user", "shell", "recommend", source=source, user=7)
            self.measure_job(f"{size}/CountNet recommend", "shell", "recommend", source=source, format="csv")
            self.measure_process(f"{size}/CountNet Recommender", PROBE_DIRECTORY / "serving.py", source)

    def measure_models(self) -> None:
        """Measure one epoch and the ranking of each model at Tokyo's size."""
        source = self.ensure_source("tokyo_size")
        for model in self.arguments.models:
            self.measure_training(f"tokyo_size/{model} 1 epochs", "tokyo_size", model, "shell", source=source, epochs=1)

    def measure_training(self, key: str, size: str, model: str, interface: str, **overrides: Any) -> Path:
        """Measure `train` and its throughput, and return the run directory."""
        run_directory = self.clear_directory("run")
        options = get_training_options(size) | overrides
        metrics = self.measure_job(key, interface, "train", model=model, output=run_directory, **options)
        if "error" not in metrics:
            peer = load_results("speed").get("nyc/RecTools SASRec")  # None until `measure_peers` has run.
            peer_mrr = peer["best_valid_mrr"] if peer else math.inf
            save_result("speed", f"{key} ({interface})", metrics | compute_throughput(run_directory, peer_mrr))
        return run_directory


def read_last_line(path: Path) -> str:
    """Return the last non-empty line of a text file, without loading it: a child's peak memory includes ours."""
    with path.open() as lines:
        return "".join(deque(filter(str.strip, lines), maxlen=1)).rstrip()


def get_training_options(size: str) -> dict[str, Any]:
    """Return the dataset options for `size`."""
    return {"dataset": size, "protocol": "leave_one_out", **PAPER_FILTERS}


def compute_throughput(run_directory: Path, peer_mrr: float) -> dict[str, Any]:
    """Return a run's training and ranking throughput, and its training time to `peer_mrr` (0 if never reached)."""
    result = json.loads((run_directory / "result.json").read_bytes())
    history = json.loads((run_directory / "history.json").read_bytes())
    query_counts = result["queries"]
    # After the last epoch, the test queries are ranked, and all validation queries unless the epochs ranked them all.
    is_sampled = not history or query_counts["valid"] > build_settings(result["model"], {}).max_valid_queries
    ranked_count = query_counts["test"] + (query_counts["valid"] if is_sampled else 0)
    epochs_to_peer = next((epoch["epoch"] for epoch in history if epoch["valid"]["mrr"] >= peer_mrr), 0)
    return {
        "epochs": result["epochs"],
        "test_mrr": result["test"]["mrr"],
        "targets_per_second": result["train_targets_per_second"],
        "queries_per_second": ranked_count / (result["seconds"] - sum(epoch["seconds"] for epoch in history)),
        "train_seconds_to_peer": sum(epoch["train_seconds"] for epoch in history[:epochs_to_peer]),
    }


if __name__ == "__main__":
    parts = ["startup", "prepare", "peers", "pairs", "jobs", "countnet", "models"]
    parser = create_parser(__doc__)
    parser.add_argument("--rectools", required=True, help="Python interpreter of an environment with rectools[torch]")
    parser.add_argument("--parts", nargs="+", default=parts, choices=parts)
    parser.add_argument("--sizes", nargs="+", default=list(SIZE_LABELS), choices=SIZE_LABELS)
    parser.add_argument("--interfaces", nargs="+", default=INTERFACES, choices=INTERFACES)
    parser.add_argument("--models", nargs="+", default=MODEL_GROUPS["all"])
    benchmark = SpeedBenchmark(parser.parse_args())
    benchmark.compile_kernels()
    for part in benchmark.arguments.parts:
        getattr(benchmark, f"measure_{part}")()
