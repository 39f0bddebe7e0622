"""Leakage and conformance checks.

Each check perturbs data that a query must not read, or scores a query in a second way, and expects equal scores.
"""

import logging
from collections.abc import Callable, Iterator
from functools import cache, cached_property

import numpy as np
import safetensors.torch
import torch
from numpy.typing import ArrayLike
from recbole.data.interaction import Interaction

from recbole_stgcan.checking.fixtures import (
    build_evaluation_set,
    generate_check_datasets,
    perturb_visits,
    replace_interaction_columns,
    score_queries,
    truncate_dataset,
)
from recbole_stgcan.config.settings import Settings
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.data.interactions import Split
from recbole_stgcan.data.sequences import SequenceBatch, SequenceRanges, sample_training_ranges
from recbole_stgcan.models.base import NextPlaceModel
from recbole_stgcan.models.loading import make_contiguous
from recbole_stgcan.randomness import use_seed
from recbole_stgcan.training.experiment import Experiment, serialize_weights

logger = logging.getLogger(__name__)

TRAINING_STEP_CHECK = "A training step does not see the steps after it"
PREDICT_CHECK = "predict agrees with full_sort_predict"
TIME_SHIFT_S = 200_000
SHORT_SEQUENCE_LENGTH = 8
TOLERANCE = 2e-4  # Absolute and relative, between two float32 computations of one score.

type CheckResults = Iterator[bool]


class ModelChecks:
    """The checks of one model, which share their trained experiments.

    Args:
        settings: The model's settings. Those of the training budget and of the device are overridden.

    Attributes:
        dataset: Random visits, split by the protocol of `settings`, or by `user_ratio` instead of `future`.
        temporal_dataset: Visits with new users and venues throughout, split by `future`.
        get_trained_experiment: Cached function from a dataset and `target_time` to a trained experiment.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings.replace(
            epochs=2, train_batch_size=64, use_gpu=False, threads=1, show_progress=False, eval_step=1
        )
        self.dataset, self.temporal_dataset = generate_check_datasets(settings)
        self.interactions = self.dataset.checkins
        self.row_indices = np.arange(len(self.interactions))
        self.target_rows = [
            self.interactions.find_target_rows(split).take(index, mode="wrap")
            for split in (Split.VALID, Split.TEST)
            for index in (5, 14, -2)
        ]
        self.get_trained_experiment = cache(self._train_experiment)

    def get_checks(self) -> dict[str, Callable[[], CheckResults]]:
        """Return the checks that apply to the model.

        Returns:
            By check name, a function that yields whether each case passes. `skipped_checks` are omitted.
        """
        checks = {
            "The same query gets the same scores": self._check_determinism,
            "A query does not see its target": lambda: self._check_invariance(lambda row, _: self.row_indices == row),
            "It does not see its user's later visits": lambda: self._check_invariance(
                lambda row, _: self._mask_later_visits(row)
            ),
            "It does not see others' later or held-out visits": lambda: self._check_invariance(self._mask_other_users),
            "Under future, it sees no later visit, user or venue": self._check_temporal_split,
            "A withheld time is not used": self._check_withheld_time,
            "uses_target_time matches the model": self._check_target_time_flag,
            "Test rows change neither weights nor validation": self._check_test_isolation,
            "A query does not see the others in its batch": self._check_batch_independence,
            TRAINING_STEP_CHECK: self._check_training_causality,
            PREDICT_CHECK: self._check_predict,
            "Reloading the weights reproduces the scores": self._check_weight_reload,
        }
        return {name: check for name, check in checks.items() if name not in self.skipped_checks}

    @cached_property
    def skipped_checks(self) -> dict[str, str]:
        """The reason for each check that does not apply to the model, by check name."""
        experiment = self.get_trained_experiment(self.dataset, True)
        try:
            with torch.no_grad():
                experiment.model.predict(_build_test_batch(experiment))
        except NotImplementedError:
            reason = f"it needs predict, which {self.settings.model} does not implement"
            return dict.fromkeys([TRAINING_STEP_CHECK, PREDICT_CHECK], reason)
        except Exception:  # PREDICT_CHECK raises the error again, and the caller reports it as a failure.
            logger.debug("predict failed", exc_info=True)
        return {}

    def _train_experiment(self, dataset: Dataset, target_time: bool) -> Experiment:
        """Train a new model, and leave it in evaluation mode."""
        settings = self.settings.replace(target_time=target_time)
        # Half of the experiments have a short limit, so that both whole and truncated histories are checked.
        if target_time == (dataset is self.temporal_dataset):
            settings = settings.replace(MAX_ITEM_LIST_LENGTH=min(settings.MAX_ITEM_LIST_LENGTH, SHORT_SEQUENCE_LENGTH))
        experiment = Experiment(settings, dataset)
        experiment.trainer.fit()
        experiment.model.eval()
        return experiment

    def _has_same_scores(self, rows: ArrayLike, perturbed: Dataset, target_time: bool = True) -> bool:
        """Return whether the target `rows` have exactly the same scores in `perturbed` as in `dataset`."""
        experiment = self.get_trained_experiment(self.dataset, target_time)
        return np.array_equal(score_queries(experiment, rows, perturbed), score_queries(experiment, rows))

    def _mask_later_visits(self, row: int) -> np.ndarray:
        """Mark the visits of the same user after `row`."""
        return (self.interactions.user == self.interactions.user[row]) & (self.row_indices > row)

    def _mask_other_users(self, row: int, target_time: bool) -> np.ndarray:
        """Mark other users' visits that the query must not read, except training rows, which a model may fit."""
        split = self.interactions.split
        query_s = self.interactions.time_s[row if target_time else row - 1]
        is_hidden = (self.interactions.time_s >= query_s) | (split > split[row])
        return is_hidden & (self.interactions.user != self.interactions.user[row]) & (split != Split.TRAIN)

    def _check_determinism(self) -> CheckResults:
        """Scoring the same queries twice gives the same scores."""
        yield self._has_same_scores(self.interactions.find_target_rows(Split.TEST), self.dataset)

    def _check_invariance(self, mask_hidden_rows: Callable[[int, bool], np.ndarray]) -> CheckResults:
        """Perturbing the visits that `mask_hidden_rows(row, target_time)` marks does not change the scores."""
        for target_time in (True, False):
            for row in self.target_rows:
                perturbed = perturb_visits(self.dataset, mask_hidden_rows(row, target_time))
                yield self._has_same_scores(row, perturbed, target_time)

    def _check_temporal_split(self) -> CheckResults:
        """Under `future`, perturbing or deleting the visits from the target's time on does not change the scores."""
        dataset = self.temporal_dataset
        time_s = dataset.checkins.time_s
        for target_time in (True, False):
            experiment = self.get_trained_experiment(dataset, target_time)
            for row in sorted(experiment.test_set.target_rows, key=lambda row: time_s[row])[::9]:
                expected = score_queries(experiment, row)
                perturbed = perturb_visits(dataset, time_s >= time_s[row])
                yield np.array_equal(score_queries(experiment, row, perturbed), expected)
                truncated, truncated_row = truncate_dataset(dataset, row)
                columns = truncated.venue_table.ids.map_indices_to(dataset.venue_table.ids)[1:] - 1
                yield _is_close(score_queries(experiment, truncated_row, truncated), expected[:, columns])

    def _check_withheld_time(self) -> CheckResults:
        """With `target_time=False`, shifting the time and the UTC offset of the target does not change the scores."""
        for row in self.target_rows:
            is_shifted = self._mask_later_visits(row) | (self.row_indices == row)
            perturbed = replace_interaction_columns(
                self.dataset,
                time_s=self.interactions.time_s + TIME_SHIFT_S * is_shifted,
                offset_min=self.interactions.offset_min + is_shifted * np.int16(421),
            )
            yield self._has_same_scores(row, perturbed, target_time=False)

    def _check_target_time_flag(self) -> CheckResults:
        """The scores depend on the target's time if and only if the model declares `uses_target_time`."""
        is_test = self.interactions.split == Split.TEST
        perturbed = replace_interaction_columns(self.dataset, time_s=self.interactions.time_s + TIME_SHIFT_S * is_test)
        is_invariant = self._has_same_scores(np.flatnonzero(is_test & ~np.roll(is_test, 1)), perturbed)
        yield is_invariant != self.get_trained_experiment(self.dataset, True).model.uses_target_time

    def _check_test_isolation(self) -> CheckResults:
        """Perturbing the test rows changes neither the trained weights nor the validation scores.

        The check trains a new model, so it also detects one that caches data from the first snapshot bound to it.
        """
        original = self.get_trained_experiment(self.dataset, True)
        retrained = self._train_experiment(perturb_visits(self.dataset, self.interactions.split == Split.TEST), True)
        yield serialize_weights(retrained.model) == serialize_weights(original.model)
        yield np.array_equal(
            score_queries(retrained, retrained.validation_set.target_rows),
            score_queries(original, original.validation_set.target_rows),
        )

    def _check_batch_independence(self) -> CheckResults:
        """A query has the same scores alone as in a batch with histories of different lengths."""
        experiment = self.get_trained_experiment(self.dataset, True)
        rows = self.interactions.find_target_rows(Split.TRAIN)[:40]
        batch_scores = score_queries(experiment, rows)
        yield from (
            _is_close(score_queries(experiment, rows[index])[0], batch_scores[index]) for index in (0, 1, 9, 30)
        )

    def _check_training_causality(self) -> CheckResults:
        """Each step of a training batch has the scores of the corresponding query, and ignores the later steps."""
        experiment = self.get_trained_experiment(self.dataset, True)
        model = experiment.model
        ranges = sample_training_ranges(self.interactions, 100, np.random.default_rng(0)).take_rows(np.arange(3))
        ranges = SequenceRanges(ranges.start_row, np.minimum(ranges.length, model.max_seq_length))
        sequences = SequenceBatch(
            experiment.test_set.eligibility, Split.TRAIN, True, ranges, is_every_step_queried=model.trains_on_every_step
        )
        if getattr(model.settings, "share_without_time", 0):  # It would withhold the time of some training queries.
            model.settings = model.settings.replace(share_without_time=0)
        model.bind_snapshot(self.dataset)
        yield _is_close(
            _score_training_batch(model, sequences)[0, : ranges.length[0]],
            score_queries(experiment, sequences.query_rows[0, : ranges.length[0]] + 1),
        )
        if list(model.parameters()):
            yield self._is_causal_in_training_mode(experiment, sequences)

    def _is_causal_in_training_mode(self, experiment: Experiment, sequences: SequenceBatch) -> bool:
        """Compare the scores with and without perturbed later steps, since dropout makes them differ from a query's."""
        model = experiment.model
        weights = make_contiguous(model.state_dict())
        step = (sequences.ranges.length[0] - 1) // 2 if model.trains_on_every_step else 0
        row = sequences.query_rows[0, step]
        scores = []
        for dataset in (self.dataset, perturb_visits(self.dataset, self._mask_later_visits(row))):
            model.bind_snapshot(dataset)
            first_sequence = SequenceBatch(
                build_evaluation_set(experiment, row + 1, dataset).eligibility,
                Split.TRAIN,
                True,
                sequences.ranges.take_rows(np.arange(1)),
                is_every_step_queried=model.trains_on_every_step,
            )
            with use_seed(0, False):
                scores.append(_score_training_batch(model.train(), first_sequence)[0, : step + 1])
        model.load_state_dict(weights)  # Training mode may have updated running statistics.
        model.eval()
        return _is_close(*scores)

    def _check_predict(self) -> CheckResults:
        """`predict` equals the corresponding entry of `full_sort_predict`, for the targets and for other venues."""
        experiment = self.get_trained_experiment(self.dataset, True)
        batch = _build_test_batch(experiment)
        query_indices = torch.arange(len(batch["item_id"]))
        for venues in (batch["item_id"], query_indices % (experiment.model.n_items - 1) + 1):
            batch["item_id"] = venues
            with torch.no_grad():
                actual = experiment.model.predict(batch)
                expected = experiment.model.full_sort_predict(batch)[query_indices, venues]
            yield _is_close(actual, expected)

    def _check_weight_reload(self) -> CheckResults:
        """A model with another seed reproduces the scores after it loads the saved weights."""
        original = self.get_trained_experiment(self.dataset, True)
        reloaded = Experiment(self.settings.replace(seed=1, target_time=True), self.dataset)
        score_queries(reloaded, original.test_set.target_rows)  # Fills the caches that loading must invalidate.
        reloaded.model.load_state_dict(safetensors.torch.load(serialize_weights(original.model)))
        yield _is_close(
            score_queries(reloaded, original.test_set.target_rows),
            score_queries(original, original.test_set.target_rows),
        )


def _build_test_batch(experiment: Experiment) -> Interaction:
    """Return a batch of the first 20 test queries, with their targets as `item_id`."""
    evaluation_set = build_evaluation_set(experiment, experiment.test_set.target_rows[:20])
    batch = experiment.model.build_batch(
        evaluation_set.create_pipeline(experiment.model).build_sequences(evaluation_set.queries)
    )
    batch["item_id"] = torch.from_numpy(evaluation_set.target_venues).long()
    return batch


@torch.no_grad()
def _score_training_batch(model: NextPlaceModel, sequences: SequenceBatch) -> torch.Tensor:
    """Return the scores [B, Q, venue_count] from a training batch, which contains the targets."""
    state = model.encode(model.build_batch(sequences, include_targets=True))
    return model.score(state, torch.arange(1, model.n_items).expand(len(sequences.user), -1))


def _is_close(actual: ArrayLike, expected: ArrayLike) -> bool:
    """Return whether the arrays have the same shape and agree within `TOLERANCE`."""
    return np.shape(actual) == np.shape(expected) and np.allclose(actual, expected, rtol=TOLERANCE, atol=TOLERANCE)
