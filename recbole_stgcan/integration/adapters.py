"""Subclasses of the built-in models with the constructor and the methods that RecBole calls."""

from functools import cache
from typing import Any

import numpy as np
import torch
from recbole.config import Config
from recbole.data.interaction import Interaction
from torch import Tensor

from recbole_stgcan.config.registry import load_model_class
from recbole_stgcan.errors import UserError
from recbole_stgcan.integration.config import extract_settings
from recbole_stgcan.integration.dataset import CheckinDataset
from recbole_stgcan.models.base import NextPlaceModel


class RecBoleInterfaceMixin(NextPlaceModel):
    """Gives a built-in model RecBole's `(config, dataset)` constructor, and validates the batches that it receives."""

    def __init__(self, config: Config, dataset: CheckinDataset) -> None:
        if not isinstance(dataset, CheckinDataset):
            raise UserError(
                f"{type(self).__name__} needs the dataset that create_dataset returns for its own Config, "
                f"got a {type(dataset).__name__}."
            )
        super().__init__(extract_settings(config).replace(protocol=dataset.protocol), dataset.training_data)
        self.dataset = dataset
        self.bind_snapshot(dataset.full_data)
        dataset.bound_models[:] = [self]

    def encode(self, batch: Interaction) -> Any:
        """Encode a batch, and raise `UserError` if it lacks a field, as a manually built `Interaction` does."""
        try:
            return super().encode(batch)
        except KeyError as error:
            raise UserError(
                f"The batch has no field {error.args[0]!r}. {type(self).__name__} also reads times and coordinates, so "
                "take batches from the data loaders after building the model. For new histories, use Recommender."
            ) from error

    def calculate_loss(self, batch: Interaction) -> Tensor:
        """Return the loss, and raise `UserError` if the model has no parameters or the batch has no targets."""
        if not list(self.parameters()):
            raise UserError(f"{type(self).__name__} has no trainable parameters, so it has no loss.")
        if "target_venue" not in batch:
            raise UserError("The batch has no field 'target_venue'. Take batches from the data loaders.")
        return super().calculate_loss(batch)

    def full_sort_predict(self, batch: Interaction) -> Tensor:
        """Return the scores [B, venue_count], with -inf for ineligible venues, as in this package's evaluation."""
        scores = super().full_sort_predict(batch)
        if "last_row" not in batch:
            return scores
        mask = np.zeros(scores.shape, np.float32)
        self.dataset.eligibility.mask_scores(
            mask, batch["last_row"].cpu().numpy(), batch["catalog_as_of_s"].cpu().numpy()
        )
        return scores + torch.from_numpy(mask).to(scores.device)


@cache
def create_recbole_model_class(name: str) -> type[NextPlaceModel]:
    """Return the class that RecBole's `get_model` finds for the built-in model `name`."""
    module_name = f"recbole.model.sequential_recommender.{name.lower()}"
    model_class = load_model_class(name)
    attributes = {"__module__": module_name, "is_unmodified": vars(model_class).get("is_unmodified", False)}
    return type(name, (RecBoleInterfaceMixin, model_class), attributes)
