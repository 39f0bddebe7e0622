"""Construction of a model from its settings and training data."""

import torch

from recbole_stgcan.config.registry import load_model_class
from recbole_stgcan.config.settings import Settings
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.errors import UserError, translate_memory_errors
from recbole_stgcan.models.base import NextPlaceModel
from recbole_stgcan.randomness import use_seed


def build_model(settings: Settings, training: Dataset) -> NextPlaceModel:
    """Build the model that `settings.model` names.

    Args:
        settings: The validated settings. `settings.seed` determines the initial weights.
        training: The training data, which determines the shapes of the weights.

    Returns:
        The model, on the device that `select_device` returns.

    Raises:
        UserError: If the model does not fit in memory, or if `settings.gpu_id` is out of range.
    """
    with use_seed(settings.seed, settings.reproducibility), translate_memory_errors():
        model = load_model_class(settings.model)(settings, training).to(select_device(settings))
    # safetensors cannot store sparse buffers, so they are excluded from the state_dict. The constructor rebuilds them.
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.layout != torch.strided:
                module.register_buffer(name, buffer, persistent=False)
    return model


def select_device(settings: Settings) -> torch.device:
    """Return GPU `settings.gpu_id` if `settings.use_gpu` is set and CUDA is available, or else the CPU.

    Raises:
        UserError: If a GPU is used and `settings.gpu_id` is out of range.
    """
    if not (settings.use_gpu and torch.cuda.is_available()):
        return torch.device("cpu")
    if settings.gpu_id >= torch.cuda.device_count():
        raise UserError(
            f"--gpu_id must be below {torch.cuda.device_count()}, the number of visible GPUs, got {settings.gpu_id}."
        )
    return torch.device("cuda", settings.gpu_id)
