"""The queries of one split, with the venues that they are ranked among. Every model gets the same ones."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from recbole_stgcan.config.settings import Settings
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.data.interactions import Split
from recbole_stgcan.data.queries import QueryBatch
from recbole_stgcan.evaluation.metrics import Metrics, compute_metrics
from recbole_stgcan.index.eligibility import Eligibility
from recbole_stgcan.index.policy import EligibilityPolicy
from recbole_stgcan.models.base import NextPlaceModel
from recbole_stgcan.ranking.pipeline import Pipeline, TargetRanks

MAX_TEMPORAL_QUERIES = 100_000


@dataclass(frozen=True)
class EvaluationSet:
    """The targets of one split.

    Attributes:
        eligibility: The venues that each query ranks. It refers to the snapshot.
        split: The last split whose rows the queries may read.
        target_rows: The rows to predict.
        is_temporal: Whether queries are built as in serving, rather than as in the protocols from papers.
        sampled_from: The number of targets before sampling, if `target_rows` is a sample.
    """

    eligibility: Eligibility
    split: Split
    target_rows: np.ndarray
    is_temporal: bool
    sampled_from: int | None = None

    @classmethod
    def from_split(cls, eligibility: Eligibility, split: Split) -> Self:
        """Return the targets that the snapshot's protocol defines for `split`."""
        rows = eligibility.snapshot.checkins.find_target_rows(split)
        if eligibility.snapshot.is_temporal_split:
            return cls.from_temporal_targets(eligibility, split, rows)
        return cls(eligibility, split, rows, is_temporal=False)

    @classmethod
    def from_temporal_targets(cls, eligibility: Eligibility, split: Split, rows: np.ndarray) -> Self:
        """Return the target `rows`, or an even sample of `MAX_TEMPORAL_QUERIES` of them, with serving's queries."""
        if len(rows) <= MAX_TEMPORAL_QUERIES:
            return cls(eligibility, split, rows, is_temporal=True)
        sample = rows[np.arange(MAX_TEMPORAL_QUERIES) * len(rows) // MAX_TEMPORAL_QUERIES]
        return cls(eligibility, split, sample, is_temporal=True, sampled_from=len(rows))

    def __len__(self) -> int:
        return len(self.target_rows)

    @cached_property
    def queries(self) -> QueryBatch:
        """The query of each target."""
        return QueryBatch.from_targets(self.eligibility.snapshot.checkins, self.target_rows, self.is_temporal)

    @property
    def target_venues(self) -> np.ndarray:
        """The venue of each target."""
        return self.eligibility.snapshot.checkins.venue[self.target_rows]

    def subsample(self, max_count: int) -> Self:
        """Return an even sample of at most `max_count` targets."""
        return replace(self, target_rows=self.target_rows[:: -(-len(self) // max_count)])

    def create_pipeline(self, model: NextPlaceModel) -> Pipeline:
        """Return the pipeline that ranks these queries with the model's current weights."""
        return Pipeline(model.create_scorer(), self.eligibility, self.split)

    def rank_targets(self, model: NextPlaceModel, k: int = 0) -> TargetRanks:
        """Return the rank of each target under `model`, with the top `k` venues."""
        return self.create_pipeline(model).rank_targets(self.queries, self.target_venues, k)

    def compute_metrics(self, model: NextPlaceModel, decimal_places: int | None = None) -> Metrics:
        """Return the model's configured metrics, rounded to `decimal_places` or else to `metric_decimal_place`."""
        return compute_metrics(model.settings, self.rank_targets(model).rank, decimal_places)

    def compute_target_eligibility(self, target_time: bool) -> np.ndarray:
        """Return whether each target is eligible for its query. An ineligible target is a miss for every model."""
        as_of_s = self.queries.get_catalog_times(self.eligibility.snapshot.checkins, target_time)
        return self.eligibility.compute_mask(self.target_venues, self.queries.last_row, as_of_s)

    def get_query_keys(self) -> pd.DataFrame:
        """Return the `user`, `venue` and `timestamp` of each target."""
        snapshot = self.eligibility.snapshot
        return pd.DataFrame(
            {
                "user": snapshot.log.users.id_by_index[snapshot.checkins.user[self.target_rows]],
                "venue": snapshot.venue_table.ids.id_by_index[self.target_venues],
                "timestamp": snapshot.checkins.time_s[self.target_rows],
            }
        )


def build_protocol_eligibility(dataset: Dataset, settings: Settings) -> Eligibility:
    """Return the serving policy's eligibility under the temporal split, and all venues under other protocols."""
    if dataset.is_temporal_split:
        return Eligibility.from_policy(dataset, EligibilityPolicy.from_settings(settings))
    return Eligibility.allow_all(dataset)
