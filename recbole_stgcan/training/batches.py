"""Partition of the training rows into the batches of one epoch."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from recbole.data.interaction import Interaction

from recbole_stgcan.config.settings import Settings
from recbole_stgcan.data.interactions import Split
from recbole_stgcan.data.sequences import SequenceBatch, get_history_ranges, sample_training_ranges
from recbole_stgcan.index.eligibility import Eligibility
from recbole_stgcan.models.base import NextPlaceModel

# A larger `train_batch_size` is split into micro-batches with gradient accumulation, which bounds the memory.
MAX_TARGETS_PER_MICRO_BATCH = 1 << 13


def count_micro_batches(settings: Settings) -> int:
    """Return the number of micro-batches in a batch of `settings.train_batch_size` targets."""
    return math.ceil(settings.train_batch_size / MAX_TARGETS_PER_MICRO_BATCH)


def create_batch_builders(
    model: NextPlaceModel, eligibility: Eligibility, rng: np.random.Generator
) -> list[Callable[[], Interaction]]:
    """Partition the training targets into shuffled micro-batches, without building them yet.

    Args:
        model: The model, which determines the batch size and the contents of a batch.
        eligibility: The venue eligibility over the snapshot of the training rows.
        rng: The generator for the sequence offsets and the shuffling.

    Returns:
        For each micro-batch, a function that builds it.
    """
    interactions = eligibility.snapshot.checkins
    batch_size = model.settings.train_batch_size // count_micro_batches(model.settings)
    if model.trains_on_every_step:
        ranges = sample_training_ranges(interactions, model.max_seq_length, rng)
        groups = ranges.split_into_batches(batch_size)
    else:
        ranges = get_history_ranges(
            interactions, rng.permutation(interactions.find_target_rows(Split.TRAIN)) - 1, model.max_seq_length
        )
        groups = np.array_split(np.arange(len(ranges)), math.ceil(len(ranges) / batch_size))

    def build_batch(group: np.ndarray) -> Interaction:
        sequences = SequenceBatch(
            eligibility,
            Split.TRAIN,
            model.settings.target_time,
            ranges.take_rows(group),
            is_every_step_queried=model.trains_on_every_step,
        )
        return model.build_batch(sequences, include_targets=True)

    return [partial(build_batch, groups[index]) for index in rng.permutation(len(groups))]
