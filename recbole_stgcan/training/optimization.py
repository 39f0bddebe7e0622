"""The optimizer, and the moving average of the weights that is validated and saved."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn, optim

from recbole_stgcan.config.settings import Settings

OPTIMIZER_FACTORIES: dict[str, Callable[..., optim.Optimizer]] = {
    "adamw": partial(optim.AdamW, fused=True),
    "adam": partial(optim.Adam, fused=True),
    "sgd": optim.SGD,
    "adagrad": optim.Adagrad,
    "rmsprop": optim.RMSprop,
}


def compute_weight_decay(settings: Settings, target_count: int) -> float:
    """Limit the weight decay of AdamW so that its total over an epoch is at most `max_decay_per_epoch`.

    AdamW shrinks every embedding row at every step, but a user's row gets a gradient about once per epoch. Without the
    limit, a decay that suits a small dataset would drive the rows of a large one to zero.

    Args:
        settings: The training settings.
        target_count: The number of training targets in an epoch.

    Returns:
        The effective weight decay, which is at most `settings.weight_decay`.
    """
    if settings.learner != "adamw" or not settings.max_decay_per_epoch:
        return settings.weight_decay
    step_count = min(max(target_count / settings.train_batch_size, 1), settings.max_steps_per_epoch or math.inf)
    return min(settings.weight_decay, settings.max_decay_per_epoch / (settings.learning_rate * step_count))


def build_optimizer(settings: Settings, parameters: list[nn.Parameter], target_count: int) -> optim.Optimizer:
    """Build the optimizer that `settings.learner` names.

    Args:
        settings: The training settings.
        parameters: The trainable parameters.
        target_count: The number of training targets in an epoch.

    Returns:
        An optimizer that applies weight decay to embeddings and matrices, but not to biases, gates and slopes.
    """
    groups = [
        {
            "params": [parameter for parameter in parameters if parameter.dim() > 1],
            "weight_decay": compute_weight_decay(settings, target_count),
        },
        {"params": [parameter for parameter in parameters if parameter.dim() <= 1], "weight_decay": 0.0},
    ]
    return OPTIMIZER_FACTORIES[settings.learner](groups, lr=settings.learning_rate)


class WeightAverage:
    """Exponential moving average of the parameters.

    It replaces a learning-rate schedule and needs no final epoch, so the validation metrics of every epoch are those
    of a usable model.

    Args:
        parameters: The parameters to average.
        horizon_epochs: The time constant of the average, in epochs. With 0, the average equals the parameters.
    """

    def __init__(self, parameters: list[nn.Parameter], horizon_epochs: float) -> None:
        self.parameters: list[Tensor] = [parameter.detach() for parameter in parameters]
        self.averages = [parameter.clone() for parameter in self.parameters]
        self.horizon_epochs = horizon_epochs

    def update_averages(self, elapsed_epochs: float, steps_per_epoch: int) -> None:
        """Move the averages towards the current parameters, after an optimizer step.

        Args:
            elapsed_epochs: The training time so far. The horizon is at most a quarter of it, which discounts the
                random initialisation.
            steps_per_epoch: The number of optimizer steps in an epoch.
        """
        horizon_steps = min(self.horizon_epochs, elapsed_epochs / 4) * steps_per_epoch
        torch._foreach_lerp_(self.averages, self.parameters, -math.expm1(-1 / horizon_steps) if horizon_steps else 1.0)

    @contextmanager
    def use_averages(self) -> Iterator[None]:
        """Replace the model's parameters with their averages for the duration of the context."""
        self._swap_values()
        try:
            yield
        finally:
            self._swap_values()

    def _swap_values(self) -> None:
        """Exchange the values of the parameters and of the averages in place."""
        for parameter, average in zip(self.parameters, self.averages, strict=True):
            previous = parameter.clone()
            parameter.copy_(average)
            average.copy_(previous)
