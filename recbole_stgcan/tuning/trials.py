"""Execution of trials on Ray Tune, where ASHA stops the weak ones early."""

import io
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler

from recbole_stgcan.config.settings import Settings
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.errors import describe_error
from recbole_stgcan.tuning.cluster import count_available_slots, resolve_resources
from recbole_stgcan.tuning.search_space import SearchSpace
from recbole_stgcan.tuning.searcher import ResumableSearcher
from recbole_stgcan.tuning.trial_store import TrialStatus, TrialStore, get_checkpoint_path

GRACE_EPOCHS = 2
REDUCTION_FACTOR = 3
MAX_RETRIES = 2  # Applies to a trial whose process or node was lost.


def run_trials(
    store: TrialStore,
    settings: Settings,
    space: SearchSpace,
    dataset: Dataset,
    trial_count: int,
    time_budget_s: float | None,
    gpus_per_trial: float | None,
) -> None:
    """Run trials until `trial_count` have completed or the time budget is spent. Ray must be connected.

    Args:
        store: The trial store, which receives the results.
        settings: The settings that the trials start from.
        space: The search space.
        dataset: The dataset, which the workers receive through Ray's object store.
        trial_count: The total number of trials, including those already completed.
        time_budget_s: The time limit in seconds, or None.
        gpus_per_trial: The GPUs per trial. None means one if `settings.use_gpu` is set and the cluster has a GPU.

    Raises:
        UserError: If no node is large enough for a trial.
    """
    cpu_count, gpu_count = resolve_resources(ray, settings, gpus_per_trial)
    settings = settings.replace(use_gpu=gpu_count > 0, gpu_id=0)
    directory = store.directory.resolve()
    get_checkpoint_path(directory, 0).parent.mkdir(exist_ok=True)
    trainable = tune.with_parameters(train_trial, settings=settings, dataset=dataset, directory=directory)
    # Tune's own state is discarded: a search resumes from the trial store, which needs no pickle.
    with tempfile.TemporaryDirectory(prefix=".ray", dir=directory) as storage_path, redirect_stdout(io.StringIO()):
        tune.Tuner(
            tune.with_resources(trainable, {"cpu": cpu_count, "gpu": gpu_count}),
            tune_config=tune.TuneConfig(
                metric="best_score",
                mode="max",
                search_alg=ResumableSearcher(store, settings, space),
                scheduler=ASHAScheduler(
                    "epoch", max_t=10**6, grace_period=GRACE_EPOCHS, reduction_factor=REDUCTION_FACTOR
                ),
                num_samples=trial_count - len(store.completed_trials),
                # No trial is proposed before it can start, so each proposal uses as many results as possible.
                max_concurrent_trials=max(1, count_available_slots(ray.nodes(), cpu_count, gpu_count)),
                time_budget_s=time_budget_s,
                reuse_actors=True,  # Importing torch takes as long as a short trial.
            ),
            run_config=tune.RunConfig(
                storage_path=storage_path, verbose=0, failure_config=tune.FailureConfig(max_failures=MAX_RETRIES)
            ),
        ).fit()


def train_trial(config: dict[str, Any], settings: Settings, dataset: Dataset, directory: Path) -> None:
    """Train one trial on a Ray worker, and report its validation score after each epoch. No test query is ranked.

    Args:
        config: The trial's "number" and its searched "settings".
        settings: The settings that the searched ones override.
        dataset: The dataset.
        directory: The search's output directory. The trial resumes from its checkpoint there, if it has one.
    """
    from recbole_stgcan.training.checkpoints import train_with_checkpoints
    from recbole_stgcan.training.experiment import Experiment

    def report_progress(history: list[dict], **final_fields: Any) -> None:
        scores = [epoch["valid"][settings.valid_metric] for epoch in history]
        tune.report(
            {
                "best_score": max(scores, default=0),
                "epoch": len(scores),
                "validation_scores": scores,
                "seconds": sum(epoch["seconds"] for epoch in history),
                "node": ray.get_runtime_context().get_node_id()[:8],
                **final_fields,
            }
        )

    try:
        trainer = Experiment(settings.replace(**config["settings"], show_progress=False), dataset).trainer
        for progress in train_with_checkpoints(trainer, get_checkpoint_path(directory, config["number"])):
            if not trainer.is_finished:
                report_progress(progress.history)
    except Exception as error:  # The same settings would fail again, so Ray must not retry the trial.
        report_progress([], done=True, status=TrialStatus.FAILED.value, error=describe_error(error))
    else:
        report_progress(trainer.progress.history, done=True, status=TrialStatus.FINISHED.value)
