"""Aggregated metrics of finished runs, with confidence intervals from a paired bootstrap over users."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from recbole_stgcan.storage.external_result import ComparableResult

RESAMPLE_COUNT = 2000
SIGNIFICANCE_LEVEL = 0.05
BEYOND_ACCURACY_METRICS = ("coverage@10", "distance_km", "category_accuracy")
RECALL_PATTERN = r"^recall@\d+$"

type RunsByLabel = Mapping[str, Sequence[ComparableResult]]  # The runs of one label differ only in seed and fold.


def summarize_runs(runs: RunsByLabel, reference: str | None = None) -> pd.DataFrame:
    """Aggregate the test metrics of each label, and compare its MRR with that of a reference label.

    Args:
        runs: The runs of each label, all evaluated on the same queries.
        reference: The label that differences are measured from. The default is the first label with the highest MRR.

    Returns:
        One row for each label, with the columns of `results.csv`: the mean and standard deviation of each metric, the
        95% intervals of MRR and of its difference, two-sided p-values, and the relative improvement in recall.
    """
    metrics = pd.DataFrame([{"label": label, **_aggregate_runs(group)} for label, group in runs.items()])
    metrics = metrics.set_index("label")
    metrics["reference"] = reference = reference if reference in runs else str(metrics["mrr"].idxmax())
    reciprocal_ranks = _compute_reciprocal_ranks(runs)
    resampled_mrr = compute_bootstrap_means(reciprocal_ranks, reciprocal_ranks.index.get_level_values("user"))
    metrics[["mrr_low", "mrr_high"]] = resampled_mrr.quantile([0.025, 0.975]).to_numpy().T
    # Rounded, because the means of identical columns can differ in the last bit.
    differences = resampled_mrr.sub(resampled_mrr[reference], axis=0).round(12)
    metrics["difference"] = metrics["mrr"] - metrics["mrr"][reference]
    metrics[["difference_low", "difference_high"]] = differences.quantile([0.025, 0.975]).to_numpy().T
    tail_count = np.minimum((differences <= 0).sum(), (differences >= 0).sum())
    metrics["p_value"] = np.minimum(2 * (tail_count + 1) / (RESAMPLE_COUNT + 1), 1)
    metrics["p_holm"] = apply_holm_correction(metrics["p_value"].drop(reference))
    # The paper's improvement ratio is (STGCAN - row) / row. Without STGCAN, the reference replaces it.
    metrics["improver"] = proposed_label = "STGCAN" if "STGCAN" in runs else reference
    for name, recall in metrics.filter(regex=RECALL_PATTERN).items():
        metrics[f"improvement_{name}"] = recall[proposed_label] / recall.replace(0, np.nan) - 1
    return metrics.reset_index()


def compute_bootstrap_means(values: pd.DataFrame, users: pd.Series | pd.Index) -> pd.DataFrame:
    """Compute the mean of each column in each resample of a paired cluster bootstrap with a fixed seed.

    Args:
        values: One row for each query. All columns share the same resamples.
        users: The user of each row. A resample draws users with replacement, each with all of their rows.

    Returns:
        A table [RESAMPLE_COUNT, columns].
    """
    values_by_user = values.groupby(users.to_numpy())
    sums = values_by_user.sum().to_numpy()
    row_counts = values_by_user.size().to_numpy()
    rng = np.random.default_rng(0)
    weights = (np.bincount(rng.integers(len(sums), size=len(sums)), minlength=len(sums)) for _ in range(RESAMPLE_COUNT))
    return pd.DataFrame([weight @ sums / (weight @ row_counts) for weight in weights], columns=values.columns)


def apply_holm_correction(p_values: pd.Series) -> pd.Series:
    """Return the p-values adjusted for multiple comparisons by the Holm-Bonferroni method, in ascending order."""
    return (p_values.sort_values() * np.arange(len(p_values), 0, -1)).cummax().clip(upper=1)


def get_ranking_metric_names(metrics: pd.DataFrame) -> list[str]:
    """Return the names of the top-k accuracy metrics in a result of `summarize_runs`, followed by `mrr`."""
    return [*metrics.filter(regex=r"^(?!coverage)[a-z]+@\d+$"), "mrr"]


def _compute_reciprocal_ranks(runs: RunsByLabel) -> pd.DataFrame:
    """Return the reciprocal ranks [queries, labels], averaged over seeds."""
    columns = {}
    for label, group in runs.items():
        ranks = pd.concat(
            run.ranks.assign(fold=run.result["fold"], repeat=run.ranks.groupby(["user", "timestamp"]).cumcount())
            for run in group
        )
        columns[label] = (
            ranks.assign(reciprocal=1 / ranks["rank"])
            .groupby(["fold", "user", "timestamp", "repeat"])["reciprocal"]
            .mean()
        )
    return pd.DataFrame(columns).dropna()  # A user may have been deleted from some of the runs.


def _aggregate_runs(runs: Sequence[ComparableResult]) -> dict[str, object]:
    """Return the metrics of one label, averaged over its runs."""
    results = [run.result for run in runs]
    test_metrics = pd.DataFrame([result["test"] for result in results])
    beyond_accuracy = pd.DataFrame([result.get("beyond_accuracy", {}) for result in results])
    ranks = pd.concat(run.ranks for run in runs)
    first_visits = ranks[~ranks["is_return"]]
    return {
        "runs": len(runs),
        **test_metrics.mean(),
        **test_metrics.std().add_suffix("_sd"),
        "valid_mrr": np.mean([result.get("valid", {}).get("mrr", np.nan) for result in results]),
        **beyond_accuracy.reindex(columns=BEYOND_ACCURACY_METRICS).astype(float).mean(),
        "returns_mrr": (1 / ranks["rank"][ranks["is_return"]]).mean(),
        "first_visits_mrr": (1 / first_visits["rank"]).mean(),
        "first_visits_recall@10_among_new": (first_visits["rank_among_new"] <= 10).mean(),
        "uses_target_time": bool(results[0]["uses_target_time"]),
        "train_seconds": pd.Series([result.get("train_seconds") for result in results], dtype=float).mean(),
    }
