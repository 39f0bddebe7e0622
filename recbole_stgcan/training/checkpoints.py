"""Resumable training: a checkpoint is saved after each epoch, and the next call continues from it."""

import json
import logging
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import safetensors.torch

from recbole_stgcan.errors import UserError
from recbole_stgcan.files import write_bytes
from recbole_stgcan.models.loading import make_contiguous
from recbole_stgcan.threads import use_torch_threads
from recbole_stgcan.training.trainer import Trainer, TrainingProgress

logger = logging.getLogger(__name__)


def train_with_checkpoints(trainer: Trainer, checkpoint_path: Path) -> Iterator[TrainingProgress]:
    """Train until the trainer is finished, and save a checkpoint after each epoch.

    Args:
        trainer: The trainer. Its state is first restored from `checkpoint_path`, if that file exists.
        checkpoint_path: The safetensors file, which is replaced atomically.

    Yields:
        The trainer's progress, after each checkpoint is written.

    Raises:
        UserError: The checkpoint is corrupted or cannot be written, or training fails.
    """
    if checkpoint_path.exists():
        try:
            with safetensors.safe_open(checkpoint_path, "pt") as file:
                progress = TrainingProgress(**json.loads(file.metadata()["progress"]))
            trainer.restore_state(safetensors.torch.load(checkpoint_path.read_bytes()), progress)
        except safetensors.SafetensorError as error:
            raise UserError(
                f"The checkpoint {checkpoint_path} is corrupted. Delete it to restart training from epoch 1."
            ) from error
        logger.info("Resuming after epoch %d", len(progress.history))
    while not trainer.is_finished:
        with use_torch_threads(trainer.settings.threads):
            trainer.run_epoch()
        metadata = {"progress": json.dumps(asdict(trainer.progress))}
        write_bytes(checkpoint_path, safetensors.torch.save(make_contiguous(trainer.get_state_tensors()), metadata))
        yield trainer.progress
