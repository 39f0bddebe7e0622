"""Example plug-in models: valid ones, and one for each kind of data leakage that `check` detects."""

import numpy as np
import torch
from recbole.model.abstract_recommender import SequentialRecommender

from recbole_stgcan import NextPlaceModel, SampledModel
from recbole_stgcan.layers.basics import Table, VenueHead, at_steps


class LastVenueModel(SampledModel):
    defaults = {"std": 0.1, "epochs": 2}  # noqa: RUF012

    def __init__(self, settings, training):
        super().__init__(settings, training)
        self.venue_embedding = Table(self.scene.venues, settings.embedding_size, std=settings.std)
        self.head = VenueHead(settings.embedding_size, self.scene.venues)

    def encode(self, batch):
        return self.venue_embedding(at_steps(batch["item_id_list"], batch["asked"]))

    def score(self, hidden, candidates):
        return self.head(hidden, candidates)


class RecBoleStyleModel(SequentialRecommender):
    """Follows RecBole's manual, and declares no defaults."""

    def __init__(self, config, dataset):
        super().__init__(config, dataset)
        self.item_embedding = torch.nn.Embedding(self.n_items, config["width"], padding_idx=0)

    def full_sort_predict(self, interaction):
        history = self.item_embedding(interaction[self.ITEM_SEQ])
        return self.gather_indexes(history, interaction[self.ITEM_SEQ_LEN] - 1) @ self.item_embedding.weight.T

    def predict(self, interaction):
        return self.full_sort_predict(interaction).gather(1, interaction[self.ITEM_ID][:, None])[:, 0]

    def calculate_loss(self, interaction):
        return torch.nn.functional.cross_entropy(self.full_sort_predict(interaction), interaction[self.POS_ITEM_ID])


class ConfigReadingLayer(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.scale = sum(config[key] or 0 for key in ("L", "alpha"))


class StatefulRecBoleStyleModel(RecBoleStyleModel):
    """Has a submodule that reads settings, a sparse buffer, and a tensor that is not a parameter."""

    defaults = {"width": 8, "bias": -1.0, "lam": 1, "train_neg_sample_args": None}  # noqa: RUF012

    def __init__(self, config, dataset):
        super().__init__(config, dataset)
        self.layer = ConfigReadingLayer(config)
        self.reduction = "mean"  # A string literal that is not a setting.
        self.register_buffer("graph", torch.eye(self.n_items).to_sparse())
        self.counts = torch.zeros(self.n_items)
        self.other_parameter_name = ["counts"]

    def full_sort_predict(self, interaction):
        return super().full_sort_predict(interaction) + self.counts

    def calculate_loss(self, interaction):
        self.counts += interaction[self.POS_ITEM_ID].bincount(minlength=self.n_items)
        return super().calculate_loss(interaction)


class UnsupportedKeyModel(RecBoleStyleModel):
    defaults = {"width": 8, "train_neg_sample_args": {"sample_num": 5}}  # noqa: RUF012


class SingleVenueModel(NextPlaceModel):
    """Scores 1 for the venue that `select_venue` returns for a query, and 0 for all others."""

    trains_on_every_step = False

    def select_venue(self, visits, row):
        return visits.venue[row]

    def extra_inputs(self, windows):
        return {"selected": np.array([self.select_venue(windows.checkins, row) for row in windows.query_rows[:, 0]])}

    def encode(self, batch):
        return batch["selected"]

    def score(self, selected, candidates):
        return (candidates == selected[:, None]).float()[:, None]


class BatchLeakModel(SingleVenueModel):
    def encode(self, batch):
        return batch["selected"].roll(1)


class VenueCountLeakModel(SingleVenueModel):
    def score(self, selected, candidates):
        return super().score(selected, candidates) * self.n_items


class HeldOutLeakModel(SingleVenueModel):
    """Caches a statistic of the test rows of the first snapshot that it is bound to."""

    cached_venue = None

    def select_venue(self, visits, row):
        self.cached_venue = self.cached_venue or visits.venue[visits.split == 2].sum() % 10 + 1
        return self.cached_venue


class NextStepLeakModel(LastVenueModel):
    def encode(self, batch):
        return self.venue_embedding(at_steps(batch["item_id_list"].roll(-1, 1), batch["asked"]))


class TrainingTargetLeakModel(LastVenueModel):
    def encode(self, batch):
        return super().encode(batch) + (self.venue_embedding(batch["target_venue"]) if "target_venue" in batch else 0)


class TrainingPoolingLeakModel(LastVenueModel):
    def encode(self, batch):
        hidden = super().encode(batch)
        return hidden + self.venue_embedding(batch["item_id_list"]).sum(1, keepdim=True) if self.training else hidden


class UnsavedStateModel(LastVenueModel):
    def __init__(self, settings, training):
        super().__init__(settings, training)
        self.offset = torch.randn(settings.embedding_size)

    def encode(self, batch):
        return super().encode(batch) + self.offset


def create_leaky_model(select_venue):
    return type("LeakyModel", (SingleVenueModel,), {"select_venue": select_venue})


# Each case is a fragment of the name of the check that must fail, and the model.
LEAKY_MODELS = {
    "target": ("its target", create_leaky_model(lambda _, visits, row: visits.venue[row + 1])),
    "target_after_long_history": (
        "its target",
        create_leaky_model(
            lambda model, visits, row: visits.venue[row + (visits.position[row] >= model.max_seq_length)]
        ),
    ),
    "target_stay": ("its target", create_leaky_model(lambda _, visits, row: visits.stay_s[row + 1] % 10 + 1)),
    "target_utc_offset": (
        "withheld time",
        create_leaky_model(lambda _, visits, row: visits.offset_min[row + 1] % 10 + 1),
    ),
    "target_time": (
        "withheld time",
        create_leaky_model(lambda _, visits, row: visits.time_s[row + 1] // 3600 % 10 + 1),
    ),
    "own_future": (
        "its user's later",
        create_leaky_model(lambda _, visits, row: visits.venue[visits.user == visits.user[row]][-1]),
    ),
    "other_users_future": (
        "others' later",
        create_leaky_model(lambda _, visits, row: visits.venue[visits.user != visits.user[row]].sum() % 10 + 1),
    ),
    "venue_count": ("Under future", VenueCountLeakModel),
    "test_split": ("Test rows", HeldOutLeakModel),
    "batch": ("in its batch", BatchLeakModel),
    "training_target": ("steps after", TrainingTargetLeakModel),
    "training_pooling": ("steps after", TrainingPoolingLeakModel),
    "next_step": ("steps after", NextStepLeakModel),
    "unsaved_state": ("Reloading the weights", UnsavedStateModel),
}
