"""Builds torch models from a run's weights, or without training."""

from typing import Any

import safetensors.torch
from torch import Tensor

from recbole_stgcan.config.settings import Settings
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.errors import UserError
from recbole_stgcan.models.base import NextPlaceModel
from recbole_stgcan.models.factory import build_model
from recbole_stgcan.storage.run import Run


def load_model(
    run: Run, for_serving: bool, device_settings: dict[str, Any] | None = None
) -> tuple[NextPlaceModel, Dataset]:
    """Load a finished run's model, in evaluation mode, and its dataset.

    Args:
        run: The run.
        for_serving: Whether to load the weights that serve rather than the tested ones. They differ after `refit`.
        device_settings: Overrides of `threads`, `use_gpu` and `gpu_id`.

    Raises:
        UserError: If the run is unfinished or corrupt.
    """
    weights_file, dataset = run.select_weights(for_serving)
    weights = run.load_weights(weights_file, safetensors.torch.load_file)
    model = build_model(
        run.settings.override_devices(device_settings or {}), run.select_training_rows(dataset, weights_file)
    )
    model.load_state_dict(weights)
    return model.eval(), dataset


def build_untrained_model(settings: Settings, training: Dataset) -> NextPlaceModel:
    """Build a model that is pretrained or has no weights.

    Raises:
        UserError: If the model needs training.
    """
    model = build_model(settings, training)
    if list(model.parameters()) and not model.is_pretrained:
        raise UserError(
            f"{settings.model} must be trained first. Train it with --dataset, and pass its directory as --run."
        )
    return model


def make_contiguous(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return CPU copies that safetensors accepts. It rejects strided or shared memory, as in a GPU's RNN weights."""
    return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
