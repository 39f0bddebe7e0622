"""The best simple rule: the count-based baseline with the highest validation MRR."""

from typing import Any

import numpy as np

from recbole_stgcan.config.registry import build_settings
from recbole_stgcan.config.settings import Settings
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.evaluation.evaluation_set import EvaluationSet
from recbole_stgcan.evaluation.metrics import compute_named_metrics
from recbole_stgcan.models.factory import build_model

SIMPLE_RULES = ("Habit", "Markov", "UserFrequency", "Popular")  # The first of them wins a tie.
MAX_SELECTION_QUERIES = 2000  # Each rule scores every venue, so a query's cost grows with the catalog.


def rank_with_rule(rule: str, queries: EvaluationSet, settings: Settings, training: Dataset) -> np.ndarray:
    """Return the rank of each target of `queries` under the baseline `rule`, with the `target_time` of `settings`."""
    overrides = settings.model_dump(include={"target_time", "show_progress"}) | {"use_gpu": False}
    return queries.rank_targets(build_model(build_settings(rule, overrides), training)).rank


def select_best_rule(valid: EvaluationSet, settings: Settings, training: Dataset) -> str:
    """Return the member of `SIMPLE_RULES` with the highest MRR on an even sample of `valid`."""
    sample = valid.subsample(MAX_SELECTION_QUERIES)
    return max(SIMPLE_RULES, key=lambda rule: np.mean(1 / rank_with_rule(rule, sample, settings, training)))


def evaluate_best_rule(
    valid: EvaluationSet, test: EvaluationSet, settings: Settings, training: Dataset, habit_ranks: np.ndarray
) -> dict[str, Any]:
    """Select a simple rule on `valid`, and evaluate it on `test`.

    Args:
        valid: The validation queries.
        test: The test queries.
        settings: The settings that give `target_time` and the rounding.
        training: The rows on which the rules are built.
        habit_ranks: Habit's ranks on `test`, which every evaluation has already computed.

    Returns:
        The rule's name as `model`, and its metrics as `test`.
    """
    rule = select_best_rule(valid, settings, training)
    ranks = habit_ranks if rule == "Habit" else rank_with_rule(rule, test, settings, training)
    return {"model": rule, "test": compute_named_metrics(["recall"], [1, 10], ranks, settings.metric_decimal_place)}
