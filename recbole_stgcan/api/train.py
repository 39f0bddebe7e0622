"""The `train` command."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recbole_stgcan.api.directories import create_run_directory, require_empty_directory
from recbole_stgcan.api.job_config import JobConfig
from recbole_stgcan.config.settings import pop_device_settings
from recbole_stgcan.errors import UserError
from recbole_stgcan.progress import show_status

if TYPE_CHECKING:
    from recbole_stgcan.storage.run import Run

logger = logging.getLogger(__name__)


def train(
    model: str | type | None = None,
    dataset: str | None = None,
    *,
    output: str | Path | None = None,
    resume: str | Path | None = None,
    **settings: Any,
) -> Run:
    """Train a model, evaluate it on the test split, and save the run.

    The dataset is prepared first, unless it is up to date.

    Args:
        model: The model to train, as a name, a `module:Class` path or a class. The default is STGCAN.
        dataset: The dataset name: `demo`, `nyc`, `tky` or `gowalla`, or a custom dataset's name.
        output: The run is written to this directory, which must be empty or absent. The default is
            `runs/MODEL-DATASET-TIME`.
        resume: The interrupted run in this directory continues from its last checkpoint, with its own settings and
            data. Only `threads`, `use_gpu` and `gpu_id` may be changed.
        **settings: These values override the model's default settings. Dataset options such as `source`, and `preset`
            and `config_files`, are also accepted.

    Returns:
        The finished run.

    Raises:
        UserError: An argument is invalid, the dataset cannot be read, or `output` is not empty.
    """
    if resume:
        device_settings = pop_device_settings(settings)
        if output or settings:
            raise UserError(
                f"--resume uses the run's own settings, data and directory. Omit --{next(iter(settings), 'output')}."
            )
        return _resume_run(resume, model, dataset, device_settings)
    config = JobConfig.from_arguments(model, dataset, settings)
    model_settings = config.resolve_settings()
    if output:
        require_empty_directory(Path(output))
    model_settings, split_dataset = config.load_dataset(model_settings)

    with show_status("building the model", model_settings.show_progress):  # importing torch takes seconds too
        from recbole_stgcan.storage.run import Run
        from recbole_stgcan.training.experiment import Experiment

        experiment = Experiment(model_settings, split_dataset)
    run_directory = Path(output) if output else create_run_directory(model_settings)
    require_empty_directory(run_directory)  # Another process may have written to it while the dataset was loading.
    logger.info("Training %s on %s, into %s", model_settings.model, experiment.model.device, run_directory)
    with show_status("writing the run", model_settings.show_progress):
        run = Run.create(run_directory, model_settings, split_dataset)
    return experiment.complete_run(run)


def _resume_run(
    run_directory: str | Path, model: str | type | None, dataset_name: str | None, device_settings: dict[str, Any]
) -> Run:
    """Finish an interrupted run. `model` and `dataset_name`, if given, must match the run's."""
    from recbole_stgcan.storage.run import Run

    run = Run(run_directory, model)
    if dataset_name and dataset_name.lower() != run.settings.dataset.lower():
        raise UserError(
            f"The run in {run_directory} has --dataset={run.settings.dataset}, not {dataset_name}. Omit --dataset."
        )
    if run.is_finished:
        logger.info("The run in %s has already finished", run_directory)
        return run

    from recbole_stgcan.training.experiment import Experiment

    dataset = run.load_dataset()
    return Experiment(
        run.settings.override_devices(device_settings), dataset, run.select_training_rows(dataset)
    ).complete_run(run)
