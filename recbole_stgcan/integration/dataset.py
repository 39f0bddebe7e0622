"""A prepared dataset behind the interface of RecBole's `Dataset`."""

import copy
import logging
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
from recbole.config import Config
from recbole.data.dataset import Dataset as RecBoleDataset
from recbole.data.interaction import Interaction
from recbole.utils import FeatureSource, FeatureType

from recbole_stgcan.data.interactions import Split
from recbole_stgcan.data.loading import load_dataset
from recbole_stgcan.data.sequences import SequenceBatch, get_history_ranges
from recbole_stgcan.errors import UserError
from recbole_stgcan.evaluation.evaluation_set import EvaluationSet, build_protocol_eligibility
from recbole_stgcan.integration.config import extract_settings
from recbole_stgcan.models.adapters.inputs import build_inter_feat
from recbole_stgcan.models.base import NextPlaceModel
from recbole_stgcan.models.batches import build_common_inputs, build_target_inputs, convert_to_batch
from recbole_stgcan.storage.serialization import compute_fingerprint

FINGERPRINT_KEY = "corpus_sha256"  # Stored in the Config of a checkpoint.


class CheckinDataset(RecBoleDataset):
    """The queries of one split, one per row. Before `build` splits it, the rows are the training queries.

    RecBole's own loader is bypassed, because it rounds times to float32 and stores every history prefix padded.

    Args:
        config: The `Config` of a built-in model.

    Raises:
        UserError: If the dataset is not prepared, or `config` comes from a checkpoint that was trained on other data.
    """

    uid_field = "user_id"
    iid_field = "item_id"
    time_field = "timestamp"
    label_field = "label"
    user_feat = item_feat = None
    logger = logging.getLogger()

    def __init__(self, config: Config) -> None:
        self.config = config
        self.settings = extract_settings(config)
        self.dataset_name = config["dataset"]
        if not (directory := Path(config["data_path"])).is_dir():
            raise UserError(f"There is no dataset in {directory}. Call recbole_stgcan.prepare, or check data_path.")
        self.full_data, self.protocol = load_dataset(
            directory, self.settings.protocol, self.settings.fold, self.settings.split_options
        )
        self.fingerprint = compute_fingerprint(self.full_data)
        self.validate_fingerprint(config)
        self.training_data = self.full_data.select_training_rows()
        self.eligibility = build_protocol_eligibility(self.full_data, self.settings)
        self.evaluation_set = EvaluationSet(
            self.eligibility, Split.TRAIN, self.full_data.checkins.find_target_rows(Split.TRAIN), False
        )
        # The model that was last built from any split, which defines the batches. All splits share this list.
        self.bound_models: list[NextPlaceModel] = []
        self.field2id_token = {
            "user_id": self.full_data.log.users.id_by_index,
            "item_id": self.full_data.venue_table.ids.id_by_index,
        }
        self.field2type = dict.fromkeys(self.field2id_token, FeatureType.TOKEN) | {"timestamp": FeatureType.FLOAT}
        self.field2source = dict.fromkeys(self.field2type, FeatureSource.INTERACTION)
        self.field2seqlen = dict.fromkeys(self.field2type, 1)

    def validate_fingerprint(self, config: Config) -> None:
        """Raise `UserError` if a checkpoint's `config` belongs to other data, whose ids have other indices."""
        if config[FINGERPRINT_KEY] not in (None, self.fingerprint):
            raise UserError(f"The checkpoint was trained on other data than {self.config['data_path']} now contains.")

    def build(self) -> list[Self]:
        """Return the training, validation and test datasets."""
        datasets = [copy.copy(self) for _ in range(3)]
        for dataset, split in zip(datasets[1:], (Split.VALID, Split.TEST), strict=True):
            dataset.evaluation_set = EvaluationSet.from_split(self.eligibility, split)
            if "inter_feat" in vars(dataset):  # The copy must not keep the cached training rows.
                del dataset.inter_feat
        return datasets

    def __len__(self) -> int:
        return len(self.evaluation_set)

    def __getitem__(self, index: Any, join: bool = True) -> Interaction:
        """Return a column by name, or the batch of the queries at `index` with their targets as `item_id`."""
        if isinstance(index, str):
            return self.inter_feat[index]
        indices = np.atleast_1d(np.arange(len(self))[index] if isinstance(index, slice) else np.asarray(index))
        if not len(indices):
            raise UserError(
                f"No query was selected: under protocol={self.protocol!r}, a user may have none in a split."
            )
        queries = self.evaluation_set.queries.take_rows(indices)
        model = self.bound_models[0] if self.bound_models else None
        settings = model.settings if model else self.settings
        ranges = get_history_ranges(self.full_data.checkins, queries.last_row, settings.MAX_ITEM_LIST_LENGTH)
        sequences = SequenceBatch(self.eligibility, self.evaluation_set.split, settings.target_time, ranges, queries)
        fields = build_common_inputs(sequences)
        if model:
            model.bind_snapshot(self.full_data)
            fields |= model.extra_inputs(sequences)
        query_fields = {
            "item_id": self.full_data.checkins.venue[self.evaluation_set.target_rows[indices]],
            "last_row": queries.last_row,
            "catalog_as_of_s": sequences.catalog_as_of_s[:, 0],
        }
        return convert_to_batch(fields | build_target_inputs(sequences) | query_fields)

    def __str__(self) -> str:
        return f"{self.dataset_name}: {self.full_data}"

    def num(self, field: str) -> int:
        """Return the number of indices of a token field, including padding, or the width of another field."""
        return len(self.field2id_token[field]) if field in self.field2id_token else self.field2seqlen[field]

    @cached_property
    def field2token_id(self) -> dict[str, dict[str, int]]:
        """The index of each external id, by field."""
        return {field: {token: index for index, token in enumerate(ids)} for field, ids in self.field2id_token.items()}

    @cached_property
    def inter_feat(self) -> Interaction:
        """The target interactions, aligned with `self[...]`: RecBole's case study looks up a user's rows here."""
        return build_inter_feat(self.full_data.checkins.take_rows(self.evaluation_set.target_rows))

    def _reject_operation(self, *_arguments: Any, **_options: Any) -> NoReturn:
        raise UserError("A CheckinDataset cannot be saved, copied, sorted or split: `protocol` determines its rows.")

    save = copy = sort = shuffle = split_by_ratio = leave_one_out = _reject_operation
