"""One hyperparameter search on the validation split, for `tune` and for each model of `compare`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from recbole_stgcan.config.settings import Settings
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.files import hash_json, write_text
from recbole_stgcan.locks import acquire_file_lock
from recbole_stgcan.models.factory import build_model
from recbole_stgcan.storage.serialization import compute_fingerprint
from recbole_stgcan.table_formats import format_csv_table
from recbole_stgcan.tuning.search_space import SearchSpace
from recbole_stgcan.tuning.trial_store import TrialStore


def has_trainable_parameters(settings: Settings, dataset: Dataset) -> bool:
    """Build the model of `settings` on the CPU, and return whether it has a trainable parameter."""
    model = build_model(settings.replace(use_gpu=False), dataset.select_training_rows())
    return any(parameter.requires_grad for parameter in model.parameters())


def run_search(
    directory: Path,
    settings: Settings,
    space: SearchSpace,
    dataset: Dataset,
    trial_count: int,
    time_budget_s: float | None,
    gpus_per_trial: float | None,
    connect_to_ray: Callable[[], Any],
) -> TrialStore:
    """Run or resume a search, and write its `trials.csv`.

    Args:
        directory: The search's output directory.
        settings: The settings that the trials start from.
        space: The search space.
        dataset: The dataset.
        trial_count: The total number of trials, including those already completed.
        time_budget_s: The time limit in seconds, or None.
        gpus_per_trial: The GPUs per trial. None means one if `settings.use_gpu` is set and the cluster has a GPU.
        connect_to_ray: Connects to Ray. It is called only if trials remain.

    Returns:
        The trial store.

    Raises:
        UserError: If `directory` contains a different search, or Ray cannot run the trials.
    """
    directory.mkdir(exist_ok=True)
    with acquire_file_lock(directory / ".lock"):
        store = TrialStore.load(
            directory, hash_json([settings.compute_cache_key(), space, compute_fingerprint(dataset)])
        )
        if len(store.completed_trials) < trial_count:
            connect_to_ray()  # It sets environment variables that Ray reads at import, so the import follows it.

            from recbole_stgcan.tuning.trials import run_trials

            run_trials(store, settings, space, dataset, trial_count, time_budget_s, gpus_per_trial)
        write_text(directory / "trials.csv", format_csv_table(store.build_table()))
    return store
