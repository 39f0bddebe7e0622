"""The result table of a comparison, formatted for display."""

import numpy as np
import pandas as pd

from recbole_stgcan.config.split_options import format_protocol
from recbole_stgcan.reporting.statistics import (
    BEYOND_ACCURACY_METRICS,
    RECALL_PATTERN,
    RunsByLabel,
    get_ranking_metric_names,
)


def format_metrics(metrics: pd.DataFrame, label_header: str) -> pd.DataFrame:
    """Format a result of `summarize_runs` as a table of strings.

    Args:
        metrics: One row for each label.
        label_header: The header of the first column, which holds the labels.

    Returns:
        The table that `compare` prints and writes to `results.md`.
    """
    recall_names = list(metrics.filter(regex=RECALL_PATTERN))
    cutoffs = "/".join(name.removeprefix("recall@") for name in recall_names)

    def format_row(row: pd.Series) -> dict[str, str]:
        comparison_cells = {
            f"Δmrr to {row['reference']} [95%]": (
                f"{row['difference']:+.3f} [{row['difference_low']:+.3f}, {row['difference_high']:+.3f}]"
            ),
            "p": format_p_value(row["p_value"], row["p_value"]),
            "p (Holm)": format_p_value(row["p_holm"], row["p_value"]),
        }
        gains = "/".join(_format_number(100 * row[f"improvement_{name}"], "+.0f") for name in recall_names)
        gain_cell = {f"{row['improver']} gain % @{cutoffs}": "" if row["label"] == row["improver"] else gains}
        return {
            label_header: row["label"],
            "runs": str(row["runs"]),
            **{
                name: f"{row[name]:.3f}" if pd.isna(sd := row[f"{name}_sd"]) else f"{row[name]:.3f} ±{sd:.3f}"
                for name in get_ranking_metric_names(metrics)
            },
            **(dict.fromkeys(comparison_cells, "") if row["label"] == row["reference"] else comparison_cells),
            **(gain_cell if recall_names else {}),
            "returns mrr": _format_number(row["returns_mrr"]),
            "first visits mrr": _format_number(row["first_visits_mrr"]),
            "new-only recall@10": _format_number(row["first_visits_recall@10_among_new"]),
            **{name.replace("_", " "): format_metric(name, row[name]) for name in BEYOND_ACCURACY_METRICS},
            "target time": "yes" if row["uses_target_time"] else "no",
            "train s": _format_number(row["train_seconds"], ".0f"),
        }

    return pd.DataFrame([format_row(row) for _, row in metrics.iterrows()])


def build_caption(runs: RunsByLabel, trial_count: int | None) -> str:
    """Describe the dataset, protocol, query count and tuning budget (`trial_count` per model) of a comparison."""
    results = [run.result for run in max(runs.values(), key=len)]
    query_counts = {result["fold"]: result["queries"]["test"] for result in results}
    time_modes = sorted({"given" if group[0].result["target_time"] else "withheld" for group in runs.values()})
    folds_text = f" in {len(query_counts)} folds" if len(query_counts) > 1 else ""
    tuning_text = f" Each trainable model was tuned with {trial_count} trials." if trial_count else ""
    dataset_note = max((group[0].result["dataset_note"] or "" for group in runs.values()), key=len)
    return (
        f"{results[0]['dataset']}, {format_protocol(results[0])}, target time {' or '.join(time_modes)}: "
        f"{sum(query_counts.values()):,} {results[0].get('split', 'test')} queries{folds_text}, "
        f"{len(results) // len(query_counts)} seed(s).{tuning_text} {dataset_note}"
    ).strip()


def format_metric(name: str, value: float) -> str:
    """Format a distance with two decimal places, any other metric with three, and NaN as `-`."""
    return _format_number(value, ".2f" if name.endswith("km") else ".3f")


def format_p_value(p_value: float, uncorrected_p_value: float) -> str:
    """Format `p_value`, as an upper bound if `uncorrected_p_value` shows that no resample crossed zero."""
    is_upper_bound = uncorrected_p_value < 0.001 and p_value < 1
    return f"< {np.ceil(1000 * p_value) / 1000:.3f}" if is_upper_bound else f"{p_value:.3f}"


def _format_number(value: float, format_spec: str = ".3f") -> str:
    """Format a number, and NaN as `-`."""
    return "-" if pd.isna(value) else format(value, format_spec)
