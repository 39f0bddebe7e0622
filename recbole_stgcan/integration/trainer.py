"""This package's training loop behind the methods, checkpoints and logs of RecBole's `Trainer`."""

import copy
import secrets
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from recbole.config import Config
from recbole.trainer import Trainer as RecBoleTrainer

from recbole_stgcan.errors import UserError
from recbole_stgcan.evaluation.metrics import Metrics, round_metrics
from recbole_stgcan.files import write_atomically
from recbole_stgcan.integration.checkpoints import save_checkpoint
from recbole_stgcan.integration.config import extract_settings
from recbole_stgcan.integration.dataset import FINGERPRINT_KEY
from recbole_stgcan.threads import use_torch_threads
from recbole_stgcan.training.trainer import Trainer, TrainingProgress

type EpochCallback = Callable[[int, float], None]

# RecBole's loop calls these methods and this one does not, so an override would have no effect.
_BYPASSED_METHODS = ("_train_epoch", "_valid_epoch", "_build_optimizer", "_full_sort_batch_eval", "_save_checkpoint")
# RecBole's users assign these trainer attributes before `fit`.
_MUTABLE_KEYS = ("epochs", "learner", "learning_rate", "weight_decay", "eval_step", "stopping_step", "valid_metric")


class TrainerAdapter(RecBoleTrainer):
    """The trainer that RecBole's `get_trainer` returns for built-in models. Of a data loader it uses only the dataset.

    Args:
        config: The model's `Config`.
        model: A built-in model from RecBole's `get_model`.

    Raises:
        UserError: If a subclass overrides a method that this trainer never calls.
    """

    def __init__(self, config: Config, model: Any) -> None:
        if overridden := [
            name for name in _BYPASSED_METHODS if getattr(type(self), name) is not getattr(TrainerAdapter, name)
        ]:
            raise UserError(f"This trainer has its own loop and never calls {overridden[0]}. Extend RecBole's Trainer.")
        super().__init__(config, model)
        model.settings = extract_settings(config).replace(protocol=model.settings.protocol)
        # RecBole's file name has a resolution of one second, so two trainers could share it.
        self.saved_model_file: str = self.saved_model_file.replace(".pth", f"-{secrets.token_hex(2)}.pth")
        self._resumed_checkpoint: dict[str, Any] | None = None
        self._initial_values = {key: getattr(self, key) for key in _MUTABLE_KEYS}

    def _build_optimizer(self, **_options: Any) -> None:
        """Build nothing: the training loop creates its own optimizer."""

    def resume_checkpoint(self, resume_file: str | Path) -> None:
        """Load the checkpoint `resume_file`, which the next `fit` continues from and overwrites."""
        self._resumed_checkpoint = self._load_checkpoint(resume_file)
        self.saved_model_file = str(resume_file)
        self.start_epoch = self._resumed_checkpoint["epoch"] + 1

    def fit(
        self,
        train_data: Any,
        valid_data: Any = None,
        verbose: bool = True,
        saved: bool = True,
        show_progress: bool = False,
        callback_fn: EpochCallback | None = None,
    ) -> tuple[float | None, Metrics | None]:
        """Train the model and leave its best weights loaded.

        Args:
            train_data: The training data loader.
            valid_data: The validation data loader, or None to train without validation.
            verbose: Whether to log the loss of each epoch.
            saved: Whether to write a checkpoint after each epoch.
            show_progress: Whether to show a progress bar.
            callback_fn: Called with the epoch index and the validation score after each validation.

        Returns:
            The best validation score and all validation metrics of that epoch, which are None without validation.

        Raises:
            UserError: If `optimizer` was replaced, or the resumed checkpoint comes from RecBole's `Trainer`.
        """
        if self.optimizer is not None:
            raise UserError("This trainer creates its own optimizer. Set `learner`, or use RecBole's Trainer.")
        changes = {key: getattr(self, key) for key in _MUTABLE_KEYS if getattr(self, key) != self._initial_values[key]}
        settings = self.model.settings = self.model.settings.replace(**changes, show_progress=show_progress)
        dataset = train_data.dataset
        self.model.bind_snapshot(dataset.training_data)
        trainer = Trainer(self.model, dataset.training_data, valid_data.dataset.evaluation_set if valid_data else None)
        if checkpoint := self._resumed_checkpoint:
            if "progress" not in checkpoint:
                raise UserError(f"{self.saved_model_file} was saved by RecBole's Trainer. Resume it with that class.")
            trainer.restore_state(checkpoint["tensors"], TrainingProgress(**checkpoint["progress"]))
        with use_torch_threads(settings.threads):
            while not trainer.is_finished:
                trainer.run_epoch()
                self._log_epoch(trainer.progress.history, verbose, callback_fn)
                if saved:
                    self._write_checkpoint(trainer)
            if saved and not trainer.progress.history:
                self._write_checkpoint(trainer)
            self.best_valid_result = trainer.fit() or None
        self.model.bind_snapshot(dataset.full_data)
        if self.best_valid_result:
            self.best_valid_score = self.best_valid_result[settings.valid_metric]
            self._add_hparam_to_tensorboard(self.best_valid_score)
        self.tensorboard.flush()
        return self.best_valid_score, self.best_valid_result

    def evaluate(
        self,
        eval_data: Any,
        load_best_model: bool = True,
        model_file: str | Path | None = None,
        show_progress: bool = False,
    ) -> Metrics | None:
        """Evaluate the model on one split.

        Args:
            eval_data: The data loader of the split.
            load_best_model: Whether to load this trainer's checkpoint. Without one, `fit` has left the best weights.
            model_file: A checkpoint to load instead.
            show_progress: Ignored.

        Returns:
            The metrics by name, or None if `eval_data` is empty.

        Raises:
            UserError: If the checkpoint belongs to another model or to other data.
        """
        if not eval_data:
            return None
        if model_file or (load_best_model and Path(self.saved_model_file).exists()):
            self._load_checkpoint(model_file or self.saved_model_file)
        with use_torch_threads(self.model.settings.threads):
            metrics = eval_data.dataset.evaluation_set.compute_metrics(self.model)
        self.wandblogger.log_eval_metrics(metrics, head="eval")
        return metrics

    def _log_epoch(self, history: list[dict[str, Any]], verbose: bool, callback: EpochCallback | None) -> None:
        """Report the last epoch of `history` to TensorBoard, Weights & Biases, the logger and the callback."""
        index = len(history) - 1
        epoch = history[index]
        self.train_loss_dict[index] = loss = epoch["loss"]
        self._add_train_loss_to_tensorboard(index, loss)
        self.wandblogger.log_metrics({"epoch": index, "train_loss": loss, "train_step": index}, head="train")
        if verbose:
            self.logger.info(self._generate_train_loss_output(index, 0, epoch["train_seconds"], loss))
        if "valid" in epoch:
            metrics = round_metrics(epoch["valid"], self.model.settings)
            score = metrics[self.model.settings.valid_metric]
            self.tensorboard.add_scalar("Vaild_score", score, index)  # RecBole's tag has this misspelling.
            validation_step = sum("valid" in record for record in history) - 1
            self.wandblogger.log_metrics(metrics | {"valid_step": validation_step}, head="valid")
            if callback:
                callback(index, score)

    def _write_checkpoint(self, trainer: Trainer) -> None:
        """Save the best weights in RecBole's format, together with the state that resuming needs."""
        config = copy.copy(self.config)
        config.final_config_dict = config.final_config_dict | {FINGERPRINT_KEY: self.model.dataset.fingerprint}
        checkpoint = {
            "config": config,
            "epoch": len(trainer.progress.history) - 1,
            "cur_step": trainer.progress.misses,
            "best_valid_score": trainer.progress.best_valid.get(trainer.settings.valid_metric),
            "state_dict": trainer.best_weights,
            "other_parameter": None,
            "tensors": trainer.get_state_tensors(),
            "progress": asdict(trainer.progress),
        }
        with write_atomically(Path(self.saved_model_file)) as temporary_path, temporary_path.open("wb") as file:
            save_checkpoint(checkpoint, file)

    def _load_checkpoint(self, path: str | Path) -> dict[str, Any]:
        """Validate a checkpoint, load its weights into the model, and return it."""
        checkpoint = torch.load(path, map_location=self.device, weights_only=True)
        if (saved_model_name := checkpoint["config"]["model"]) != self.config["model"]:
            raise UserError(f"{path} is a checkpoint of {saved_model_name}, but the model is {self.config['model']}.")
        self.model.dataset.validate_fingerprint(checkpoint["config"])
        self.model.load_state_dict(checkpoint["state_dict"])
        return checkpoint
