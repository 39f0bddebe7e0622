"""The training loop that all models share."""

import logging
import math
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor
from tqdm import tqdm

from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.data.interactions import Split
from recbole_stgcan.errors import UserError, translate_memory_errors
from recbole_stgcan.evaluation.evaluation_set import EvaluationSet, build_protocol_eligibility
from recbole_stgcan.evaluation.metrics import Metrics, round_metrics
from recbole_stgcan.models.base import NextPlaceModel
from recbole_stgcan.progress import show_status
from recbole_stgcan.randomness import use_seed
from recbole_stgcan.threads import prefetch_batches, use_kernel_threads
from recbole_stgcan.training.batches import count_micro_batches, create_batch_builders
from recbole_stgcan.training.optimization import WeightAverage, build_optimizer

logger = logging.getLogger(__name__)

VALIDATION_DECIMAL_PLACES = 12  # `metric_decimal_place` is for display, and must not affect the choice of the epoch.
WEIGHT_COPY_COUNT = 6  # The weights, their gradients, two optimizer moments, the moving average and the best weights.


@dataclass
class TrainingProgress:
    """The JSON-serializable state of training. The field names are stored in checkpoints.

    Attributes:
        history: For each epoch, `epoch`, `loss`, `train_seconds`, `seconds`, and `valid` if it was validated.
        best_epoch: The epoch with the best validation metric, or 0 for the initial weights.
        best_valid: The validation metrics of `best_epoch`.
        misses: The early-stopping counter, which is the number of validations since `best_epoch`.
        pretrained_valid: The validation metrics of the initial weights, if they are pretrained.
    """

    history: list[dict[str, Any]] = field(default_factory=list)
    best_epoch: int = 0
    best_valid: Metrics = field(default_factory=dict)
    misses: int = 0
    pretrained_valid: Metrics = field(default_factory=dict)


class Trainer:
    """Trains a model with gradient accumulation, weight averaging and early stopping.

    Args:
        model: The model, whose settings configure the training.
        training_data: The rows from which `model` was built.
        validation_set: The queries for early stopping. With None, the weights of the last epoch are kept.
        max_epochs: Overrides the `epochs` setting.

    Raises:
        UserError: Training would need more memory than the machine has.
    """

    def __init__(
        self,
        model: NextPlaceModel,
        training_data: Dataset,
        validation_set: EvaluationSet | None,
        max_epochs: int | None = None,
    ) -> None:
        self.model = model
        self.settings = model.settings
        self.validation_set = validation_set
        self.eligibility = build_protocol_eligibility(training_data, self.settings)
        self.target_count = len(training_data.checkins.find_target_rows(Split.TRAIN))
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.max_epochs = self.settings.epochs if max_epochs is None else max_epochs
        required_bytes = WEIGHT_COPY_COUNT * sum(parameter.nbytes for parameter in self.parameters)
        if required_bytes > (total_bytes := psutil.virtual_memory().total):
            raise UserError(
                f"Training {self.settings.model} needs {required_bytes / 1e9:,.0f} GB of memory, but this machine has "
                f"{total_bytes / 1e9:,.0f} GB. Lower --embedding_size."
            )
        self.progress = TrainingProgress()
        self.best_weights = self._copy_weights()
        self.average = WeightAverage(self.parameters, self.settings.weight_averaging)
        self.optimizer = build_optimizer(self.settings, self.parameters, self.target_count) if self.parameters else None

    @property
    def is_finished(self) -> bool:
        """Whether the model has no trainable parameters, reached `max_epochs`, or stopped early."""
        return (
            not self.parameters
            or len(self.progress.history) >= self.max_epochs
            or self.progress.misses > self.settings.stopping_step
        )

    def fit(self) -> Metrics:
        """Train the remaining epochs, and load the best weights into the model.

        Returns:
            The metrics of the best weights on the whole validation set, or an empty mapping without one.

        Raises:
            UserError: The loss is not finite, or memory is insufficient.
        """
        while not self.is_finished:
            self.run_epoch()
        self.model.load_state_dict(self.best_weights)
        if self.validation_set and (
            not self.progress.best_valid or len(self.validation_set) > self.settings.max_valid_queries
        ):
            return self.validation_set.compute_metrics(self.model)
        return round_metrics(self.progress.best_valid, self.settings)

    def run_epoch(self) -> None:
        """Train one epoch, validate it if that is due, and append its record to `progress.history`.

        Raises:
            UserError: The loss is not finite, or memory is insufficient.
        """
        epoch = len(self.progress.history) + 1
        metric_name = self.settings.valid_metric
        # The generator depends only on the seed and the epoch, so a resumed run equals an uninterrupted one.
        rng = np.random.default_rng([self.settings.seed, epoch])
        with (
            show_status("training", self.settings.show_progress),
            use_seed(int(rng.integers(2**32)), self.settings.reproducibility),
            translate_memory_errors(),
        ):
            start_s = time.perf_counter()
            if epoch == 1 and self.validation_set and self.model.is_pretrained:
                metrics = self.progress.pretrained_valid = self._validate_epoch(self.validation_set, 0)
                logger.info("pretrained weights: valid %s %.4f", metric_name, metrics[metric_name])
            record = self._train_epoch(epoch, rng)
            throughput = self.target_count / record["train_seconds"]
            message = f"epoch {epoch}: loss {record['loss']:.4f}, {throughput:,.0f} targets/s"
            if not self.validation_set:
                with self.average.use_averages():
                    self.best_weights = self._copy_weights()
            elif epoch % self.settings.eval_step == 0 or epoch == self.max_epochs:
                record["valid"] = self._validate_epoch(self.validation_set, epoch)
                message += f", valid {metric_name} {record['valid'][metric_name]:.4f}"
        self.progress.history.append(record | {"seconds": time.perf_counter() - start_s})
        logger.info(message)

    def get_state_tensors(self) -> dict[str, Tensor]:
        """Return the tensors that, with `progress`, are needed to resume. The keys are stored in checkpoints."""
        optimizer_state = self.optimizer.state_dict()["state"] if self.optimizer else {}
        return {
            **{f"live/{name}": tensor for name, tensor in self._copy_weights().items()},
            **{f"best/{name}": tensor for name, tensor in self.best_weights.items()},
            **{f"average/{index}": tensor for index, tensor in enumerate(self.average.averages)},
            **{
                f"optimizer/{index}/{name}": tensor
                for index, state in optimizer_state.items()
                for name, tensor in state.items()
            },
        }

    def restore_state(self, tensors: dict[str, Tensor], progress: TrainingProgress) -> None:
        """Restore the state of an interrupted training.

        Args:
            tensors: The result of `get_state_tensors`.
            progress: The progress at the time of that call.
        """

        def select_tensors(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

        self.progress = progress
        self.best_weights = select_tensors("best/")
        self.model.load_state_dict(select_tensors("live/"))
        for index, average in enumerate(self.average.averages):
            average.copy_(tensors[f"average/{index}"])
        if self.optimizer:
            optimizer_state = {
                index: state
                for index in range(len(self.parameters))
                if (state := select_tensors(f"optimizer/{index}/"))
            }
            self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": optimizer_state})

    def _train_epoch(self, epoch: int, rng: np.random.Generator) -> dict[str, Any]:
        """Pass over the training targets once, and return the epoch's record with its mean loss and its duration."""
        start_s = time.perf_counter()
        batch_builders = create_batch_builders(self.model, self.eligibility, rng)
        batch_count = len(batch_builders)
        # An optimizer step updates every embedding row, so on large data one step accumulates several batches.
        step_count = min(
            math.ceil(batch_count / count_micro_batches(self.settings)),
            self.settings.max_steps_per_epoch or batch_count,
        )
        self.model.bind_snapshot(self.eligibility.snapshot)
        self.model.train()
        total_loss = torch.zeros((), device=self.model.device)
        with (
            self.model.scene.apply_venue_dropout(self.settings.venue_dropout, rng) as resample_dropped_venues,
            use_kernel_threads(batch_builders)
            if self.model.uses_kernels
            else prefetch_batches(batch_builders, self.model.has_expensive_batches) as batches,
        ):
            # With disable=None, tqdm shows the bar only on a terminal.
            progress_bar = tqdm(
                batches,
                f"epoch {epoch}",
                batch_count,
                leave=False,
                disable=None if self.settings.show_progress else True,
            )
            for batch_number, batch in enumerate(progress_bar, 1):
                loss = self.model.calculate_loss(self.model.move_batch_to_device(batch))
                (loss * (step_count / batch_count)).backward()
                total_loss += loss.detach()
                if batch_number * step_count // batch_count > (batch_number - 1) * step_count // batch_count:
                    self._step_optimizer()
                    self.average.update_averages(epoch - 1 + batch_number / batch_count, step_count)
                    resample_dropped_venues()
        mean_loss = total_loss.item() / batch_count  # Read once per epoch, because `item` synchronizes with the GPU.
        if not math.isfinite(mean_loss):
            raise UserError(
                f"The training loss became {mean_loss} in epoch {epoch}. "
                f"Lower --learning_rate, which is {self.settings.learning_rate}."
            )
        return {"epoch": epoch, "loss": mean_loss, "train_seconds": time.perf_counter() - start_s}

    def _step_optimizer(self) -> None:
        """Clip and apply the accumulated gradients, and reset them to zero."""
        assert self.optimizer
        if clipping := self.settings.clip_grad_norm:
            torch.nn.utils.clip_grad_norm_(self.parameters, clipping["max_norm"], clipping.get("norm_type", 2))
        self.optimizer.step()
        # `Optimizer.zero_grad` takes several times as long.
        torch._foreach_zero_([parameter.grad for parameter in self.parameters if parameter.grad is not None])

    def _validate_epoch(self, validation_set: EvaluationSet, epoch: int) -> Metrics:
        """Evaluate the averaged weights, and update the best weights and the early-stopping counter."""
        with self.average.use_averages():
            sample = validation_set.subsample(self.settings.max_valid_queries)
            metrics = sample.compute_metrics(self.model, VALIDATION_DECIMAL_PLACES)
            if metrics[self.settings.valid_metric] > self.progress.best_valid.get(self.settings.valid_metric, -1):
                self.progress.best_epoch = epoch
                self.progress.best_valid = metrics
                self.progress.misses = 0
                self.best_weights = self._copy_weights()
            else:
                self.progress.misses += 1
        return metrics

    def _copy_weights(self) -> dict[str, Tensor]:
        """Return a detached copy of the model's `state_dict`."""
        return {name: tensor.detach().clone() for name, tensor in self.model.state_dict().items()}
