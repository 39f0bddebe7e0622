"""The only module that starts Ray or connects to a Ray cluster.

With its defaults, Ray looks up a route to a public address, listens on every interface, and queries the metadata
services of three cloud providers, even with usage statistics disabled. Started from here, it uses loopback only.
"""

import logging
import os
import site
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from recbole_stgcan.config.settings import Settings
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.errors import UserError, describe_error
from recbole_stgcan.tuning.ray_internals import override_cluster_mode, reset_token_cache

_LOGGING_OPTIONS: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}


@contextmanager
def open_ray_session(address: str | None, output_directory: Path) -> Iterator[Any]:
    """Connect to Ray within the block. A Ray that the caller has already initialized is reused and left running.

    Args:
        address: `HOST:PORT` of a cluster's head node, "auto", or None to start a local Ray on loopback.
        output_directory: The directory that the workers will write to.

    Yields:
        The connected `ray` module.

    Raises:
        UserError: If the cluster is unreachable, or a node lacks this package or access to `output_directory`.
    """
    variables = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "TUNE_DISABLE_SIGINT_HANDLER": "1",
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    }
    if not address:
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Despite its name, it selects loopback on Linux too.
    with _override_environment(variables), ExitStack() as stack:
        import ray

        if not ray.is_initialized():
            stack.enter_context(override_cluster_mode(bool(address)))
            home_directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True))
            stack.callback(reset_token_cache)
            stack.callback(ray.shutdown)
            if address:
                _connect_to_cluster(ray, address)
            else:
                _start_on_loopback(ray, Path(home_directory))
        if address:
            _validate_nodes(ray, output_directory.resolve())
        yield ray


@contextmanager
def open_lazy_ray_session(address: str | None, output_directory: Path) -> Iterator[Callable[[], Any]]:
    """Yield a function that calls `open_ray_session` on first use, so that a finished search never starts Ray."""
    with ExitStack() as stack:
        yield cache(lambda: stack.enter_context(open_ray_session(address, output_directory)))


def run_on_cluster(
    task: Callable[[Path, Settings, Dataset], str | None],
    runs: Mapping[Path, tuple[Settings, Dataset]],
    output_directory: Path,
    address: str,
) -> Iterator[tuple[Path, str | None]]:
    """Execute runs in parallel on a Ray cluster.

    Args:
        task: Called on a worker with a run's directory, settings and dataset. It returns an error message or None.
        runs: The settings and the dataset of each run, by run directory.
        output_directory: The parent of the run directories.
        address: `HOST:PORT` of the cluster's head node, or "auto".

    Yields:
        Each run directory with its error message or None, in order of completion.

    Raises:
        UserError: If the cluster is unusable, or no node is large enough for a run.
    """
    with open_ray_session(address, output_directory) as ray:
        datasets = {id(dataset): dataset for _, dataset in runs.values()}
        dataset_refs = {key: ray.put(dataset) for key, dataset in datasets.items()}
        pending_runs = {}
        for directory, (settings, dataset) in runs.items():
            cpu_count, gpu_count = resolve_resources(ray, settings)
            remote_task = ray.remote(num_cpus=cpu_count, num_gpus=gpu_count)(task)
            worker_settings = settings.replace(threads=cpu_count, gpu_id=0)
            pending_runs[remote_task.remote(directory, worker_settings, dataset_refs[id(dataset)])] = directory
        while pending_runs:
            (result_ref,), _ = ray.wait(list(pending_runs))
            try:
                error_message = ray.get(result_ref)
            except ray.exceptions.RayError as error:
                error_message = describe_error(error)
            yield pending_runs.pop(result_ref), error_message


def resolve_resources(ray: Any, settings: Settings, gpu_count: float | None = None) -> tuple[int, float]:
    """Return the numbers of CPUs and GPUs to reserve for one run or trial.

    Args:
        ray: The connected `ray` module.
        settings: The run's settings. `threads` is the number of CPUs.
        gpu_count: The number of GPUs. None means one if `settings.use_gpu` is set and the cluster has a GPU.

    Raises:
        UserError: If no node has these resources, in which case Ray would wait indefinitely.
    """
    cpu_count = settings.threads or 1
    if gpu_count is None:
        gpu_count = int(settings.use_gpu and "GPU" in ray.cluster_resources())
    if not count_available_slots(ray.nodes(), cpu_count, gpu_count):
        raise UserError(f"No Ray node has {cpu_count} CPUs and {gpu_count:g} GPUs. Request fewer per run or trial.")
    return cpu_count, gpu_count


def count_available_slots(nodes: list[dict[str, Any]], cpu_count: int, gpu_count: float) -> int:
    """Return how many tasks of `cpu_count` CPUs and `gpu_count` GPUs can run concurrently on `ray.nodes()`."""

    def count_node_slots(resources: dict[str, float]) -> float:
        cpu_slots = resources.get("CPU", 0) // cpu_count
        node_gpus = resources.get("GPU", 0)
        if not gpu_count:
            return cpu_slots
        # A fractional request cannot span two GPUs. The epsilon absorbs the rounding error of the division.
        return min(cpu_slots, node_gpus // gpu_count if gpu_count >= 1 else node_gpus * int(1 / gpu_count + 1e-9))

    return int(sum(count_node_slots(node["Resources"]) for node in nodes if node["Alive"]))


@contextmanager
def _override_environment(variables: dict[str, str]) -> Iterator[None]:
    """Set environment variables within the block, then restore all of them, including those that Ray has set."""
    original = os.environ.copy()
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(original)


def _start_on_loopback(ray: Any, home_directory: Path) -> None:
    """Start a local Ray whose processes have the temporary `home_directory` as their HOME."""
    import torch

    # With this file in HOME, Ray does not query the cloud metadata services.
    (home_directory / "ray_bootstrap_config.yaml").write_text("{}")
    child_variables = {
        "HOME": str(home_directory),
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONPATH": os.pathsep.join(sys.path),
        "RAY_worker_niceness": "0",  # At Ray's default priority, any other busy process starves the trials.
    }
    with _override_environment(child_variables):
        ray.init(
            address="local",
            _node_ip_address="127.0.0.1",
            include_dashboard=False,
            num_cpus=os.process_cpu_count(),
            num_gpus=torch.cuda.device_count(),
            **_LOGGING_OPTIONS,
        )


def _connect_to_cluster(ray: Any, address: str) -> None:
    """Connect to the cluster at `address`, or raise `UserError`."""
    try:
        if address != "auto":  # Ray itself retries an unreachable address for minutes.
            url = urlsplit(f"//{address}")
            socket.create_connection((url.hostname, url.port or 0), timeout=5).close()
        ray.init(address=address, **_LOGGING_OPTIONS)
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot connect to a Ray cluster at --ray_address={address} ({error}). Pass HOST:PORT of its head node, "
            "and run this command on one of its nodes."
        ) from error


def _validate_nodes(ray: Any, output_directory: Path) -> None:
    """Raise `UserError` unless every node with CPUs has this package and can write to `output_directory`."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    # Nested, so that it is pickled by value and runs on a node that lacks this package.
    def find_node_error(probe_path: str) -> str | None:
        import importlib.util

        if not importlib.util.find_spec("recbole_stgcan"):
            return "does not have recbole-stgcan installed. Install the same release on every node"
        if not os.access(probe_path, os.R_OK | os.W_OK):
            return f"cannot write to {output_directory}. Put --output on storage that every node mounts at that path"
        return None

    with tempfile.NamedTemporaryFile(dir=output_directory, prefix=".probe") as probe_file:
        Path(probe_file.name).chmod(0o666)
        for node in ray.nodes():
            if node["Alive"] and node["Resources"].get("CPU"):
                strategy = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
                remote_check = ray.remote(num_cpus=0, scheduling_strategy=strategy)(find_node_error)
                if error_message := ray.get(remote_check.remote(probe_file.name)):
                    raise UserError(f"The Ray node at {node['NodeManagerAddress']} {error_message}.")
