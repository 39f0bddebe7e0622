"""Computes metrics from ranks, with RecBole's collector and metric classes."""

from collections.abc import Sequence

import numpy as np
import torch
from recbole.evaluator import Collector, Evaluator

from recbole_stgcan.config.settings import Settings

type Metrics = dict[str, float]


def compute_metrics(settings: Settings, ranks: np.ndarray, decimal_places: int | None = None) -> Metrics:
    """Return the metrics that `settings` names, rounded to `metric_decimal_place` unless `decimal_places` is given."""
    return compute_named_metrics(
        settings.metrics, settings.topk, ranks, decimal_places or settings.metric_decimal_place
    )


def compute_named_metrics(names: Sequence[str], topk: list[int], ranks: np.ndarray, decimal_places: int) -> Metrics:
    """Compute RecBole's metrics, and `mrr` over the whole ranking.

    Args:
        names: RecBole's metric names.
        topk: The cutoffs.
        ranks: The rank of each target, from 1; infinite for a miss.
        decimal_places: The precision of the values.
    """
    config = {"metrics": names, "topk": topk, "metric_decimal_place": decimal_places, "device": torch.device("cpu")}
    collector = Collector(config | {"eval_args": {"mode": "full"}})
    # The collector breaks ties arbitrarily, so it receives descending scores, with the target in its rank's column.
    width = max(topk) + 1
    scores = torch.arange(width, 0, -1.0).expand(len(ranks), -1)
    columns = torch.from_numpy(np.minimum(ranks, width)).long() - 1
    collector.eval_batch_collect(scores, None, torch.arange(len(ranks)), columns)
    metrics = {name: float(value) for name, value in Evaluator(config).evaluate(collector.get_data_struct()).items()}
    return metrics | {"mrr": round(float(np.mean(1 / ranks)), decimal_places)}


def round_metrics(metrics: Metrics, settings: Settings) -> Metrics:
    """Return `metrics` rounded to `settings.metric_decimal_place`."""
    return {name: round(value, settings.metric_decimal_place) for name, value in metrics.items()}
