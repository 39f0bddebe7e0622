"""The sentences that open a report."""

from collections.abc import Sequence

import pandas as pd

from recbole_stgcan.data.interactions import Split
from recbole_stgcan.evaluation.evaluation_set import EvaluationSet, build_protocol_eligibility
from recbole_stgcan.evaluation.result import compute_query_context
from recbole_stgcan.reporting.statistics import SIGNIFICANCE_LEVEL, compute_bootstrap_means
from recbole_stgcan.reporting.tables import format_p_value
from recbole_stgcan.storage.external_result import ComparableResult
from recbole_stgcan.storage.run import Run


def describe_best_model(metrics: pd.DataFrame) -> str:
    """Name the model with the highest MRR, and state whether its lead over the runner-up is significant.

    Args:
        metrics: At least two rows of `summarize_runs`, sorted by descending MRR, with the first as the reference.
    """
    best = metrics.iloc[0]
    runner_up = metrics.iloc[1]
    if runner_up["difference"] == 0:
        return f"{best['label']} and {runner_up['label']} tie for the highest MRR, {best['mrr']:.3f}."
    p_value = format_p_value(runner_up["p_holm"], runner_up["p_value"])
    return (
        f"{best['label']} has the highest MRR, {best['mrr']:.3f}. Its lead of {-runner_up['difference']:.3f} over the "
        f"runner-up, {runner_up['label']}, is {'' if runner_up['p_holm'] < SIGNIFICANCE_LEVEL else 'not '}significant "
        f"(p {'' if p_value.startswith('<') else '= '}{p_value} after Holm's correction)."
    )


def describe_recall(label: str, ranks: pd.DataFrame) -> str:
    """Compare one model's Recall@10 with Habit's, with a 95% interval from resampling users.

    Args:
        label: The model's label.
        ranks: The model's result of `load_ranks`.
    """
    hits = pd.DataFrame({"model": ranks["rank"] <= 10, "habit": ranks["habit_rank"] <= 10}).astype(float)
    recall, habit_recall = hits.mean()
    resampled = compute_bootstrap_means(hits, ranks["user"])
    opening = f"The next venue is in {label}'s top ten {recall:.1%} of the time"
    if ranks["rank"].astype(float).equals(ranks["habit_rank"].astype(float)):
        low, high = resampled["model"].quantile([0.025, 0.975])
        ending = "" if label == "Habit" else ", and every target has the same rank as under the Habit baseline"
        return f"{opening} (95% interval {low:.1%} to {high:.1%}){ending}."
    low, high = (100 * (resampled["model"] - resampled["habit"])).quantile([0.025, 0.975])
    conclusion = "better" if low > 0 else "worse" if high < 0 else "no significant difference"
    return (
        f"{opening}, against {habit_recall:.1%} for the Habit baseline on the same queries: {conclusion} "
        f"({100 * (recall - habit_recall):+.1f} points, 95% interval {low:+.1f} to {high:+.1f})."
    )


def describe_target_coverage(ranks: pd.DataFrame) -> str:
    """State the share of the targets in a result of `load_ranks` that were ineligible."""
    if ineligible_share := 1 - ranks["is_answerable"].mean():
        return f"{ineligible_share:.1%} of the targets were not eligible for recommendation, and count as misses."
    return "Every target was eligible for recommendation."


def describe_filtering(runs: Sequence[ComparableResult]) -> str:
    """Return a caveat if a frequency filter removed rows from the dataset of `runs`, and otherwise ""."""
    result = runs[0].result
    # `is_filtered` records only that a minimum count was set. Of the cleaning steps that follow parsing (step 1), only
    # that filter removes whole users or venues. A result without a manifest has just the overall share of kept rows.
    if steps := next((run.dataset_manifest.get("steps") for run in runs if isinstance(run, Run)), None):
        has_removed_rows = any(steps[-1][key] != steps[1][key] for key in ("users", "venues"))
    else:
        has_removed_rows = result.get("reach", {}).get("rows_kept", 1) < 1
    caveat = "Rare users and venues were filtered out, as in papers, so these metrics overstate live accuracy."
    return caveat if result.get("is_filtered") and has_removed_rows else ""


def load_ranks(runs: Sequence[ComparableResult]) -> pd.DataFrame:
    """Return the per-query ranks of all `runs`, including the columns `hour`, `is_answerable` and `habit_rank`."""
    return pd.concat(map(_add_query_context, runs), ignore_index=True)


def _add_query_context(run: ComparableResult) -> pd.DataFrame:
    """Return a run's ranks, with the model-independent columns recomputed if its format did not store them."""
    # This upgrade of run format 1 runs the Habit model, so it cannot be in the torch-free `migrations` module.
    if "habit_rank" in run.ranks or not isinstance(run, Run):
        return run.ranks
    dataset = run.load_dataset()
    test_set = EvaluationSet.from_split(build_protocol_eligibility(dataset, run.settings), Split.TEST)
    query_keys = test_set.get_query_keys()
    context = query_keys.assign(**compute_query_context(test_set, run.settings, dataset)).drop_duplicates(
        list(query_keys)
    )
    return run.ranks.merge(context, on=list(query_keys))
