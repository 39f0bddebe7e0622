"""Training a grid of settings, folds and seeds on one dataset, for `compare` and `study`."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import product
from pathlib import Path

from recbole_stgcan.api.directories import sanitize_file_name
from recbole_stgcan.api.job_config import JobConfig
from recbole_stgcan.config.registry import compute_source_hashes, get_model_label
from recbole_stgcan.config.settings import Settings
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.errors import UserError, describe_error
from recbole_stgcan.files import hash_json
from recbole_stgcan.locks import acquire_file_lock
from recbole_stgcan.storage.run import RESULT_FILE, Run, get_training_lock_path
from recbole_stgcan.storage.serialization import compute_fingerprint

logger = logging.getLogger(__name__)


def run_grid(
    config: JobConfig,
    settings_by_label: Mapping[str, Settings],
    seed_count: int,
    fold_count: int,
    output_directory: Path,
    ray_address: str | None,
) -> tuple[dict[str, list[Run]], dict[str, str]]:
    """Train every combination of label, fold and seed that has no finished run yet.

    Args:
        config: The dataset to load.
        settings_by_label: The settings of each label. Their `fold` and `seed` are the first of each range.
        seed_count: The number of consecutive seeds.
        fold_count: The number of consecutive folds.
        output_directory: The parent of the run directories.
        ray_address: The Ray cluster to train on, or None to train sequentially in this process.

    Returns:
        The runs of each label whose runs all finished, and the error message of each other label.

    Raises:
        UserError: Every label failed.
    """

    @cache
    def load_fold(fold: int) -> tuple[str | None, Dataset, str]:
        settings, dataset = config.load_dataset(next(iter(settings_by_label.values())).replace(fold=fold))
        return settings.protocol, dataset, compute_fingerprint(dataset)

    pending_runs: dict[Path, tuple[Settings, Dataset]] = {}
    run_directories = defaultdict(list)
    for label, base in settings_by_label.items():
        for fold, seed in product(range(base.fold, base.fold + fold_count), range(base.seed, base.seed + seed_count)):
            protocol, dataset, dataset_hash = load_fold(fold)
            settings = base.replace(protocol=protocol, seed=seed, fold=fold)
            # The name depends on the settings, the data and the model's code, so a stale run is never reused.
            digest = hash_json([settings.compute_cache_key(), dataset_hash, *compute_source_hashes(settings.model)])[:8]
            name = sanitize_file_name(f"{get_model_label(settings.model)}-seed{seed}-fold{fold}-{digest}")
            run_directories[label].append(run_directory := output_directory.resolve() / name)
            if not (run_directory / RESULT_FILE).exists():
                pending_runs[run_directory] = (settings, dataset)

    run_count = len(set().union(*run_directories.values()))
    logger.info("%d of %d runs are already finished in %s", run_count - len(pending_runs), run_count, output_directory)
    errors: dict[Path, str | None] = {}
    for run_directory, error in _train_runs(pending_runs, output_directory, ray_address):
        errors[run_directory] = error
        logger.info("[%d/%d] %s: %s", len(errors), len(pending_runs), run_directory.name, error or "finished")
    failures = {
        label: error for label, paths in run_directories.items() for path in paths if (error := errors.get(path))
    }
    runs = {label: [Run(path) for path in paths] for label, paths in run_directories.items() if label not in failures}
    if not runs:
        raise UserError(f"Every run failed. The first error: {next(iter(failures.values()))}")
    return runs, failures


def train_run(run_directory: Path, settings: Settings, dataset: Dataset) -> str | None:
    """Train or resume the run in `run_directory`, and return its error message, or None if it finished."""
    from recbole_stgcan.training.experiment import Experiment

    try:
        with acquire_file_lock(get_training_lock_path(run_directory)):
            if not (run_directory / RESULT_FILE).exists():  # A concurrent comparison may have finished it.
                Experiment(settings, dataset).complete_run(Run.open_or_create(run_directory, settings, dataset))
    except Exception as error:
        logger.debug("%s failed", run_directory.name, exc_info=True)
        return describe_error(error)
    return None


def _train_runs(
    pending_runs: Mapping[Path, tuple[Settings, Dataset]], output_directory: Path, ray_address: str | None
) -> Iterator[tuple[Path, str | None]]:
    """Yield each run's directory and the result of `train_run`, in order of completion."""
    if ray_address and pending_runs:
        from recbole_stgcan.tuning.cluster import run_on_cluster

        yield from run_on_cluster(train_run, pending_runs, output_directory, ray_address)
    else:
        yield from ((path, train_run(path, *arguments)) for path, arguments in pending_runs.items())
