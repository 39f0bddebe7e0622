"""Checks of the GPU code path.

Torch's meta device stands in for a GPU. Its tensors have no values, so any transfer to the host raises an error.
"""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from recbole_stgcan.checking.fixtures import generate_random_dataset
from recbole_stgcan.config.registry import BUILTIN_MODELS
from recbole_stgcan.training.batches import create_batch_builders
from tests.support import create_experiment

pytestmark = pytest.mark.slow

TRAINABLE_MODELS = [
    name for name in [*BUILTIN_MODELS, "BPR"] if name not in ("Popular", "UserFrequency", "Habit", "Markov")
]


class CpuOperationRecorder(TorchDispatchMode):
    """Records the operations that receive a non-scalar CPU tensor. On a GPU, each would be a copy or an error."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if any(isinstance(leaf, torch.Tensor) and leaf.is_cpu and leaf.dim() for leaf in tree_leaves((args, kwargs))):
            self.operations.append(str(operation))
        return operation(*args, **kwargs or {})


@pytest.fixture(scope="module")
def dataset():
    return generate_random_dataset(30)


@pytest.mark.parametrize("model_name", TRAINABLE_MODELS)
def test_training_step_has_no_host_device_transfers(model_name, dataset):
    experiment = create_experiment(dataset, model_name, MAX_ITEM_LIST_LENGTH=4)
    eligibility = experiment.trainer.eligibility
    model = experiment.model.to("meta")
    build_batch = create_batch_builders(model, eligibility, np.random.default_rng(0))[0]
    batch = model.move_batch_to_device(build_batch())
    model.calculate_loss(batch)  # The first step may copy cached tables to the device.
    with CpuOperationRecorder() as recorder:
        model.calculate_loss(batch).backward()
    assert recorder.operations == []
    assert any(parameter.grad is not None for parameter in model.parameters())
