"""One model on one dataset: construction, training, testing, and the result files of its run."""

import logging
import sys
import time
from collections import deque
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil
import safetensors.numpy
import safetensors.torch

from recbole_stgcan.config.model_settings import CountNetSettings
from recbole_stgcan.config.settings import Settings
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.data.interactions import Split
from recbole_stgcan.dataset_prep.catalog import load_dataset_properties
from recbole_stgcan.dataset_prep.manifest import format_duplicates_note
from recbole_stgcan.discovery.scorer import DiscoveryScorer
from recbole_stgcan.errors import translate_memory_errors
from recbole_stgcan.evaluation.discovery import evaluate_discovery
from recbole_stgcan.evaluation.environment import describe_environment
from recbole_stgcan.evaluation.evaluation_set import EvaluationSet, build_protocol_eligibility
from recbole_stgcan.evaluation.metrics import Metrics, round_metrics
from recbole_stgcan.evaluation.result import COVERAGE_K, describe_evaluation, summarize_ranks
from recbole_stgcan.index.eligibility import Eligibility
from recbole_stgcan.index.policy import EligibilityPolicy
from recbole_stgcan.models.base import NextPlaceModel
from recbole_stgcan.models.factory import build_model
from recbole_stgcan.models.loading import make_contiguous
from recbole_stgcan.progress import show_status
from recbole_stgcan.storage.run import (
    CHECKPOINT_FILE,
    DISCOVERY_WEIGHTS_FILE,
    REFIT_CHECKPOINT_FILE,
    REFIT_WEIGHTS_FILE,
    WEIGHTS_FILE,
    Run,
)
from recbole_stgcan.threads import use_torch_threads
from recbole_stgcan.training.checkpoints import train_with_checkpoints
from recbole_stgcan.training.discovery import tune_discovery
from recbole_stgcan.training.trainer import Trainer

logger = logging.getLogger(__name__)


class Experiment:
    """A newly initialised model with its training data and its evaluation sets.

    Args:
        settings: The settings of the model and of the protocol.
        dataset: The dataset with its split.
        training_data: The rows that fix the weight shapes. The default is the training rows of `dataset`.

    Attributes:
        validation_set: The evaluation set of the validation queries.
        test_set: The evaluation set of the test queries.
    """

    def __init__(self, settings: Settings, dataset: Dataset, training_data: Dataset | None = None) -> None:
        self.settings = settings
        self.dataset = dataset
        with show_status("building the model", settings.show_progress):
            self.training_data = training_data or dataset.select_training_rows()
            eligibility = build_protocol_eligibility(dataset, settings)
            self.validation_set = EvaluationSet.from_split(eligibility, Split.VALID)
            self.test_set = EvaluationSet.from_split(eligibility, Split.TEST)
            self.model = build_model(settings, self.training_data)

    @cached_property
    def trainer(self) -> Trainer:
        """The model's trainer, which is created on first use because it copies the weights."""
        with show_status("indexing the training sequences", self.settings.show_progress):
            return Trainer(self.model, self.training_data, self.validation_set)

    def complete_run(self, run: Run) -> Run:
        """Train the remaining epochs, evaluate once on the test queries, and write the remaining files of the run.

        Args:
            run: A new or interrupted run. Training resumes from its checkpoint, if it has one.

        Returns:
            `run`, finished.

        Raises:
            UserError: Training fails, memory is insufficient, or a file cannot be read or written.
        """
        discovery_files, discovery_result = self._tune_discovery()  # first, since it may reject `within_days`
        deque(train_with_checkpoints(self.trainer, run.folder / CHECKPOINT_FILE), maxlen=0)
        start_s = time.perf_counter()
        with (
            show_status("evaluating", self.settings.show_progress),
            use_torch_threads(self.settings.threads),
            translate_memory_errors(),
        ):
            valid_metrics = self.trainer.fit()
            ranking = self.test_set.rank_targets(self.model, COVERAGE_K)
            evaluation_seconds = time.perf_counter() - start_s
            test_results, ranks = summarize_ranks(
                self.test_set, ranking, self.settings, self.training_data, self.dataset.retained_row_fraction
            )
        weight_files = {WEIGHTS_FILE: serialize_weights(self.model)} | discovery_files
        if self.settings.refit:
            weight_files[REFIT_WEIGHTS_FILE] = serialize_weights(self._refit_model(run.folder / REFIT_CHECKPOINT_FILE))
        history = [
            record | {"valid": round_metrics(record["valid"], self.settings)} if "valid" in record else record
            for record in self.trainer.progress.history
        ]
        with show_status("writing the run", self.settings.show_progress):
            run.write_outputs(
                weight_files,
                ranks,
                history,
                self._build_result(valid_metrics, test_results | discovery_result, evaluation_seconds),
            )
        return run

    def _tune_discovery(self) -> tuple[dict[str, bytes], dict[str, Any]]:
        """Return the weights file and the `discovery` key of the result, or nothing without `within_days`."""
        settings = self.settings
        if not isinstance(settings, CountNetSettings) or not settings.within_days:
            return {}, {}
        eligibility = Eligibility.from_policy(self.dataset, EligibilityPolicy.from_settings(settings))
        with use_torch_threads(settings.threads), translate_memory_errors():
            weights = tune_discovery(eligibility, settings, settings.within_days)
            scorer = DiscoveryScorer(settings, weights, settings.within_days, settings.threads)
            summary, _ = evaluate_discovery(eligibility, scorer)
        return {DISCOVERY_WEIGHTS_FILE: safetensors.numpy.save(weights)}, {"discovery": summary}

    def _build_result(
        self, valid_metrics: Metrics, test_results: dict[str, Any], evaluation_seconds: float
    ) -> dict[str, Any]:
        """Assemble the contents of `result.json`."""
        history = self.trainer.progress.history
        train_seconds = sum(record["train_seconds"] for record in history)
        pretrained_metrics = round_metrics(self.trainer.progress.pretrained_valid, self.settings)
        description = describe_evaluation(self.settings, self.dataset, valid=self.validation_set, test=self.test_set)
        return {
            **description,
            **self.settings.model_dump(include={"seed", "refit"}),
            "dataset_note": self._format_dataset_note(),
            "uses_target_time": self.settings.target_time and self.model.uses_target_time,
            "queries": {"train": self.trainer.target_count, **description["queries"]},
            "valid": valid_metrics,
            **({"pretrained_valid": pretrained_metrics} if pretrained_metrics else {}),
            **test_results,
            "epochs": len(history),
            "best_epoch": self.trainer.progress.best_epoch,
            "seconds": round(sum(record["seconds"] for record in history) + evaluation_seconds, 3),
            "train_seconds": round(train_seconds, 2),
            "train_targets_per_second": round(self.trainer.target_count * len(history) / (train_seconds or 1), 1),
            "peak_memory_mb": _measure_peak_memory_mb(),
            "device": str(self.model.device),
            "environment": describe_environment(self.dataset, self.model.device),
        }

    def _format_dataset_note(self) -> str | None:
        """Join the dataset's caveats, including any overlap with the data of pretrained weights."""
        notes = [
            self.dataset.manifest.get("note"),
            format_duplicates_note(self.dataset.manifest.get("repeats", 0)),
            load_dataset_properties(self.settings.dataset).get("overlap") if self.model.is_pretrained else None,
        ]
        return " ".join(filter(None, notes)) or None

    def _refit_model(self, checkpoint_path: Path) -> NextPlaceModel:
        """Train a new model on all rows. No validation rows remain, so it trains for `best_epoch` epochs."""
        logger.info("Refitting on all rows, for serving")
        all_rows = self.dataset.merge_splits().select_training_rows()
        trainer = Trainer(build_model(self.settings, all_rows), all_rows, None, self.trainer.progress.best_epoch)
        deque(train_with_checkpoints(trainer, checkpoint_path), maxlen=0)
        trainer.fit()
        return trainer.model


def serialize_weights(model: NextPlaceModel) -> bytes:
    """Return the model's `state_dict` in the safetensors format."""
    return safetensors.torch.save(make_contiguous(model.state_dict()))


def _measure_peak_memory_mb() -> int:
    """Return the peak resident memory of this process so far, in MiB."""
    try:
        import resource
    except ImportError:  # on Windows
        memory = psutil.Process().memory_info()
        return getattr(memory, "peak_wset", memory.rss) // 2**20
    # `ru_maxrss` is in bytes on macOS and in KiB elsewhere.
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // (2**20 if sys.platform == "darwin" else 2**10)
