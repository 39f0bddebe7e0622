"""The `tune` command: a hyperparameter search, followed by one test of the best trial."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from pydantic import PositiveInt

from recbole_stgcan.api.directories import open_job_directory
from recbole_stgcan.api.job_config import JobConfig
from recbole_stgcan.config.settings import Settings
from recbole_stgcan.config.values import NonNegativeFloat, PositiveFloat, validate_option
from recbole_stgcan.errors import UserError
from recbole_stgcan.files import write_atomically, write_json, write_text
from recbole_stgcan.tuning.search_space import load_search_space

if TYPE_CHECKING:
    import pandas as pd

    from recbole_stgcan.data.dataset import Dataset
    from recbole_stgcan.storage.run import Run
    from recbole_stgcan.tuning.trial_store import TrialStore


@dataclass(frozen=True)
class TuningResult:
    """The result of `tune`.

    Attributes:
        folder: The output directory, named like `Run.folder`.
        trials: One row per trial, in descending order of validation score.
        best_run: The finished run of the best trial.
    """

    folder: Path
    trials: pd.DataFrame
    best_run: Run


def tune(
    model: str | type | None = None,
    dataset: str | None = None,
    *,
    trials: int = 20,
    space: str | Path | None = None,
    time_budget: float | None = None,
    cpus_per_trial: int | None = None,
    gpus_per_trial: float | None = None,
    output: str | Path | None = None,
    ray_address: str | None = None,
    **settings: Any,
) -> TuningResult:
    """Search hyperparameters on the validation split, then test the best trial only. A repeated call resumes.

    Args:
        model: A model name, a `module:Class` path or a model class.
        dataset: The dataset name.
        trials: The total number of trials. Trial 0 has the default settings.
        space: A YAML file with the search space. The default is the model's built-in space.
        time_budget: The time limit of the search in seconds. The best trial is then trained to completion.
        cpus_per_trial: The CPUs, and so the threads, per trial. The default is `threads`, or 1.
        gpus_per_trial: The GPUs per trial, which may be a fraction. The default is 0, or 1 with `use_gpu=True`.
        output: The output directory. The default is derived from the dataset, the settings and the space.
        ray_address: `HOST:PORT` of a Ray cluster's head node. By default, a local Ray starts on loopback.
        **settings: Model settings and dataset options. A setting given here is removed from the built-in space.

    Returns:
        The output directory, the table of trials and the best trial's run.

    Raises:
        UserError: If an argument is invalid, the model has no trainable parameters, or no trial succeeds.
    """
    job = JobConfig.from_arguments(model, dataset, settings)
    trials = validate_option("trials", trials, PositiveInt)
    time_budget = validate_option("time_budget", time_budget, PositiveFloat | None)
    gpus_per_trial = validate_option("gpus_per_trial", gpus_per_trial, NonNegativeFloat | None)
    cpus_per_trial = validate_option("cpus_per_trial", cpus_per_trial, PositiveInt | None)
    base_settings = _build_trial_settings(job, cpus_per_trial, gpus_per_trial)
    search_space = load_search_space(space, base_settings, job.overrides)
    directory = open_job_directory("tune", output, job.dataset, [base_settings.compute_cache_key(), search_space])
    base_settings, data = job.load_dataset(base_settings)

    # These modules import torch, so they are loaded after the arguments have been validated.
    from recbole_stgcan.api.search import has_trainable_parameters, run_search
    from recbole_stgcan.storage.run import REPORT_FILE, RESULT_FILE
    from recbole_stgcan.tuning.cluster import open_lazy_ray_session

    if not has_trainable_parameters(base_settings, data):
        raise UserError(f"{base_settings.model} has no trainable parameters, so there is nothing to tune.")
    (directory / REPORT_FILE).unlink(missing_ok=True)  # An existing report would omit the new trials.
    with open_lazy_ray_session(ray_address, directory) as connect:
        store = run_search(directory, base_settings, search_space, data, trials, time_budget, gpus_per_trial, connect)
    best_run = _complete_best_trial(store, base_settings, data)
    # All settings but the devices are written, so that the file is unaffected by the defaults of a later release.
    best_settings = best_run.settings.model_dump(exclude={"use_gpu", "gpu_id"})
    write_text(directory / "best.yaml", yaml.safe_dump(best_settings, sort_keys=False))
    write_json(directory / RESULT_FILE, best_run.result)
    return TuningResult(directory, store.build_table(), best_run)


def _build_trial_settings(job: JobConfig, cpu_count: int | None, gpu_count: float | None) -> Settings:
    """Return the job's settings, with `threads` and `use_gpu` matching the resources per trial."""
    settings = job.resolve_settings()
    is_use_gpu_explicit = "use_gpu" in job.overrides
    if cpu_count and settings.threads not in (None, cpu_count):
        raise UserError(
            f"--threads={settings.threads} conflicts with --cpus_per_trial={cpu_count}: in a search they are "
            "one number. Pass only one of them."
        )
    if gpu_count is not None and is_use_gpu_explicit and settings.use_gpu != (gpu_count > 0):
        raise UserError(f"--use_gpu={settings.use_gpu} conflicts with --gpus_per_trial={gpu_count:g}. Pass only one.")
    if settings.gpu_id:
        raise UserError(
            f"--gpu_id={settings.gpu_id} is not supported in a search, where Ray assigns the GPUs. "
            "Set CUDA_VISIBLE_DEVICES instead."
        )
    if settings.eval_step != 1:
        raise UserError(f"--eval_step must be 1 in a search, which validates every epoch; got {settings.eval_step}.")
    use_gpu = settings.use_gpu and is_use_gpu_explicit if gpu_count is None else gpu_count > 0
    return settings.replace(threads=cpu_count or settings.threads or 1, use_gpu=use_gpu)


def _complete_best_trial(store: TrialStore, base_settings: Settings, dataset: Dataset) -> Run:
    """Resume the best trial to its own early stop, in case ASHA or the time budget interrupted it, and test it."""
    from recbole_stgcan.storage.run import CHECKPOINT_FILE, Run
    from recbole_stgcan.training.experiment import Experiment
    from recbole_stgcan.tuning.trial_store import get_checkpoint_path

    best_trial = store.get_best_trial()
    run_directory = store.directory / f"winner-trial-{best_trial.number}"
    run = Run.open_or_create(run_directory, base_settings.replace(**best_trial.settings), dataset)
    if not run.is_finished:
        if (checkpoint_path := get_checkpoint_path(store.directory, best_trial.number)).exists():
            with write_atomically(run_directory / CHECKPOINT_FILE) as temporary_path:
                shutil.copyfile(checkpoint_path, temporary_path)
        Experiment(run.settings, dataset).complete_run(run)
    store.best_run_name = run_directory.name
    store.save()
    for trial in store.completed_trials:
        get_checkpoint_path(store.directory, trial.number).unlink(missing_ok=True)
    return run
