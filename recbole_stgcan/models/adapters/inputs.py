"""The `config` and `dataset` arguments of a RecBole-style model's constructor, built without RecBole's loaders."""

import logging
from functools import cached_property
from typing import Any

import torch
from recbole.data.dataset import Dataset as RecBoleDataset
from recbole.data.interaction import Interaction
from recbole.utils import InputType, ModelType
from scipy.sparse import coo_matrix

from recbole_stgcan.config.recbole_catalog import read_recbole_common_defaults
from recbole_stgcan.config.settings import Settings
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.models.factory import select_device


class TrackingConfig(dict):
    """A substitute for RecBole's `Config` that records which keys are read. As there, a missing key reads as None.

    Args:
        settings: The model's settings, which override RecBole's common defaults.
        model_class: The RecBole-style model class.

    Attributes:
        accessed_keys: The keys that have been read.
        unset_keys: The keys that were read by subscript and were None, in order of access.
    """

    def __init__(self, settings: Settings, model_class: Any) -> None:
        super().__init__(read_recbole_common_defaults() | settings.model_dump())
        self.accessed_keys: set[str] = set()
        self.unset_keys: dict[str, None] = {}
        loss_input_type = InputType.PAIRWISE if self["loss_type"] == "BPR" else InputType.POINTWISE
        self.update(
            MODEL_TYPE=model_class.type,
            MODEL_INPUT_TYPE=getattr(model_class, "input_type", loss_input_type),
            device=select_device(settings),
            train_neg_sample_args=None,
            repeatable=model_class.type == ModelType.SEQUENTIAL,
        )

    def get(self, key: str, default: Any = None) -> Any:
        """Return the value of `key`, or `default`, and record the access."""
        self.accessed_keys.add(key)
        return super().get(key, default)

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            self.unset_keys[key] = None
        return value


def build_inter_feat(interactions: Any) -> Interaction:
    """Convert an `InteractionTable` to RecBole's `inter_feat`: int64 columns of user, venue and time in seconds."""
    columns = {"user_id": interactions.user, "item_id": interactions.venue, "timestamp": interactions.time_s}
    return Interaction({field: torch.from_numpy(column).long() for field, column in columns.items()})


class TrainingDatasetView:
    """The part of RecBole's `Dataset` interface that model constructors use. The member names are RecBole's.

    Args:
        training_data: The training split.
        max_history_length: The padded length of a history sequence.
        item_num: The number of venue embedding rows.
    """

    uid_field = "user_id"
    iid_field = "item_id"
    time_field = "timestamp"
    user_feat = item_feat = None
    logger = logging.getLogger(__name__)
    # RecBole's own methods derive these matrices from `inter_feat`.
    inter_matrix = RecBoleDataset.inter_matrix
    history_item_matrix = RecBoleDataset.history_item_matrix
    history_user_matrix = RecBoleDataset.history_user_matrix
    _create_sparse_matrix = RecBoleDataset._create_sparse_matrix
    _history_matrix = RecBoleDataset._history_matrix
    _check_field = RecBoleDataset._check_field

    def __init__(self, training_data: Dataset, max_history_length: int, item_num: int) -> None:
        self.training_data = training_data
        self.user_num = len(training_data.log.users)
        self.item_num = item_num
        self.inter_num = len(training_data.checkins)
        self.field2seqlen = {"item_id_list": max_history_length}

    @property
    def field2id_token(self) -> dict[str, Any]:
        """The external id of each user index and each venue index."""
        vocabulary = self.training_data.vocabulary
        return {"user_id": vocabulary.users.id_by_index, "item_id": vocabulary.venues.id_by_index}

    def num(self, field: str) -> int:
        """Return the number of distinct indices of `field`, including padding."""
        if field == "entity_id":
            return max(int(self.training_data.triples[:, [0, 2]].max()) + 1, self.item_num)
        if field == "relation_id":
            return int(self.training_data.triples[:, 1].max()) + 1
        return {"user_id": self.user_num, "item_id": self.item_num}[field]

    @cached_property
    def inter_feat(self) -> Interaction:
        """The training interactions."""
        return build_inter_feat(self.training_data.checkins)

    def kg_graph(self, form: str = "coo", value_field: str | None = None) -> coo_matrix:
        """Return the knowledge graph as a [head, tail] matrix of relation indices, in the sparse format `form`."""
        head, relation, tail = self.training_data.triples.T
        return coo_matrix((relation, (head, tail)), shape=(self.num("entity_id"),) * 2).asformat(form)
