"""The sections of the report on a run, a search, a comparison or a study."""

import numpy as np
import pandas as pd
import torch

from recbole_stgcan.evaluation.metrics import compute_named_metrics
from recbole_stgcan.models.loading import load_model
from recbole_stgcan.reporting import charts, glossary, summary
from recbole_stgcan.reporting.comparison_directory import Comparison
from recbole_stgcan.reporting.page import Section
from recbole_stgcan.reporting.styles import Styles, assign_styles
from recbole_stgcan.reporting.tables import format_metric
from recbole_stgcan.storage.run import Run
from recbole_stgcan.tuning.trial_store import TrialStore

MAX_BREAKDOWN_MODELS = 3  # In addition to Habit.
# By chart title: the column of the ranks, and the name of each bin by its lower bound.
BREAKDOWNS: dict[str, tuple[str, dict[float, str]]] = {
    "Repeat visits and first visits": ("is_return", {0: "first visits", 1: "repeat visits"}),
    "Visits in the history": (
        "history_length",
        {0: "1-4", 5: "5-19", 20: "20-49", 50: "50-99", 100: "100-299", 300: "300+"},
    ),
    "Local hour of the visit": ("hour", {0: "0-6", 6: "6-10", 10: "10-14", 14: "14-18", 18: "18-21", 21: "21-24"}),
    "Time since the last visit": ("gap_hours", {0: "0-1 h", 1: "1-6 h", 6: "6-24 h", 24: "1-7 d", 168: "7 d+"}),
    "Kilometres from the last visit": ("distance_km", {0: "0-0.5", 0.5: "0.5-2", 2: "2-10", 10: "10+"}),
}


def build_sections(
    comparison: Comparison, styles: Styles, trial_store: TrialStore | None, user_section: Section | None
) -> list[Section]:
    """Build the sections on one dataset.

    Args:
        comparison: The runs on the dataset. Its first row is the best model, or the reference of a study.
        styles: The style of each label.
        trial_store: The trials, if the report is on a search.
        user_section: The maps of individual users, if any. No other section holds data of an individual user.

    Returns:
        The sections, in page order.
    """
    labels = comparison.metrics["label"].tolist()
    top_labels = [label for label in labels if label != "Habit"][:MAX_BREAKDOWN_MODELS] or ["Habit"]
    ranks = {label: summary.load_ranks(comparison.runs[label]) for label in top_labels}
    top_label, top_ranks = next(iter(ranks.items()))
    result = comparison.runs[top_label][0].result
    paragraphs = [
        comparison.caption,
        glossary.describe_protocol(result),
        glossary.HABIT_DESCRIPTION,
        summary.describe_filtering([group[0] for group in comparison.runs.values()]),
    ]
    headline = (
        summary.describe_best_model(comparison.metrics)
        if comparison.kind == "Comparison" and len(labels) > 1
        else summary.describe_recall(top_label, top_ranks)
    )
    sections = [
        Section("", paragraphs, headline=f"{headline} {summary.describe_target_coverage(top_ranks)}"),
        _build_comparison_section(comparison, styles)
        if comparison.kind
        else _build_run_section(top_label, result, top_ranks),
        trial_store and _build_search_section(trial_store, comparison.first_runs[top_label]),
        *(Section(f"{label} failed", [error]) for label, error in comparison.failures.items()),
        _build_breakdown_section(ranks, styles),
        _build_training_section(comparison, styles),
        _build_slope_section(comparison, styles),
        user_section,
        _build_dataset_section(comparison),
    ]
    return [section for section in sections if isinstance(section, Section)]


def _get_pretrained_point(run: Run, metric_name: str) -> dict[int, float]:
    """Return the validation metric of the run's pretrained weights at epoch 0, or no point if it has none."""
    metrics = run.result.get("pretrained_valid")
    return {0: metrics[metric_name]} if metrics else {}


def _build_search_section(trial_store: TrialStore, best_run: Run) -> Section:
    """Show the table of trials and their validation curves."""
    curves = {
        f"trial {trial.number}": dict(enumerate(trial.validation_scores, 1))
        for trial in trial_store.trials
        if trial.validation_scores
    }
    best_label = f"trial {trial_store.get_best_trial().number}"
    best_curve = _get_pretrained_point(best_run, best_run.manifest["settings"]["valid_metric"]) | curves[best_label]
    curves[best_label] = best_curve
    best_epochs = {best_label: max(best_curve, key=best_curve.__getitem__)}
    chart = charts.plot_curves(curves, best_epochs, assign_styles([*best_epochs, *curves]), "validation")
    table = trial_store.build_table().astype(object).fillna("")
    table = table[["trial", "valid", *table.columns.drop(["trial", "valid"])]]
    text = "Trial 0 has the default settings. Trials use only the validation split; other sections show the best trial."
    return Section("Trials", [text], table.loc[:, (table != "").any()], {"Validation by epoch": chart})


def _build_run_section(label: str, result: dict, ranks: pd.DataFrame) -> Section:
    """Show the metrics of one run beside Habit's, each with its description."""
    names = sorted(result["test"], key=lambda name: (not name.startswith("recall"), name != "mrr"))
    stems, cutoffs = zip(*(name.split("@") for name in names if "@" in name), strict=True)
    habit_metrics = compute_named_metrics(stems, list(map(int, cutoffs)), ranks["habit_rank"].to_numpy(), 4)
    values = {name: result["test"][name] for name in names} | {
        name.replace("_", " "): value for name, value in result.get("beyond_accuracy", {}).items() if value is not None
    }
    rows = [
        [
            name,
            format_metric(name, value),
            format_metric(name, habit_metrics[name]) if name in habit_metrics else "",
            glossary.describe_column(name),
        ]
        for name, value in values.items()
    ]
    table = pd.DataFrame(rows, columns=["", label, "Habit", "Description"])
    return Section("Metrics", table=table, has_description_column=True)


def _build_comparison_section(comparison: Comparison, styles: Styles) -> Section:
    """Show the result table, with MRR and its significance test first, and the differences from the reference."""
    metrics = comparison.metrics
    table = comparison.table
    first_headers = [
        table.columns[0],
        "mrr",
        *table.filter(regex="^Δmrr"),
        "p (Holm)",
        "p",
        *table.filter(["recall@10", "recall@1"]),
    ]
    table = table[[*first_headers, *table.columns.drop(first_headers)]].loc[:, ~table.isin(["", "-"]).all()]
    if comparison.kind == "Study":
        groups = metrics.groupby(metrics["label"].str.extract("^(.*?)=")[0].fillna("ablation"), sort=False)
        plots = {name.replace("_", " ").capitalize(): charts.plot_differences(rows, styles) for name, rows in groups}
    else:
        plots = {"Difference from the best": charts.plot_differences(metrics, styles)} if len(metrics) > 1 else {}
    definitions = {header: text for header in table if (text := glossary.describe_column(header))}
    return Section("Metrics", table=table, charts=plots, definitions=definitions)


def _build_breakdown_section(ranks: dict[str, pd.DataFrame], styles: Styles) -> Section:
    """Show MRR by query attribute, and the calibration of the models that predict probabilities."""
    top_ranks = next(iter(ranks.values()))
    ranks_with_habit = ranks | {"Habit": top_ranks.assign(rank=top_ranks["habit_rank"])}
    plots = {
        title: charts.plot_breakdown(ranks_with_habit, column, bins, styles)
        for title, (column, bins) in BREAKDOWNS.items()
    }
    text = "MRR by type of query; higher is better. Habit can rarely predict a first visit."
    if probabilistic_ranks := {label: table for label, table in ranks.items() if "top_probability" in table}:
        plots["Calibration"] = charts.plot_calibration(probabilistic_ranks, styles)
        text += " Calibration: on the dotted line, a venue with probability 0.3 is the target three times in ten."
    return Section("Accuracy by type of query", [text], charts=plots)


def _build_training_section(comparison: Comparison, styles: Styles) -> Section | None:
    """Show the learning curves of each label's first run, if any model was trained."""
    if not (runs := {label: run for label, run in comparison.first_runs.items() if run.history}):
        return None
    best_epochs = {label: run.result["best_epoch"] for label, run in runs.items()}
    valid_mrr = {
        label: _get_pretrained_point(run, "mrr")
        | {record["epoch"]: record.get("valid", {}).get("mrr") for record in run.history}
        for label, run in runs.items()
    }
    losses = {label: {record["epoch"]: record["loss"] for record in run.history} for label, run in runs.items()}
    sentences = [
        "A ring marks the best epoch on the validation split, whose weights were kept.",
        *(["Epoch 0 is the pretrained weights."] if any(0 in curve for curve in valid_mrr.values()) else []),
        *(["The first run of each row is shown."] if comparison.kind else []),
        *(
            f"{label} kept epoch {epoch}."
            if epoch
            else f"{label} kept its pretrained weights, which no epoch improved."
            for label, epoch in best_epochs.items()
        ),
    ]
    plots = {
        "Validation": charts.plot_curves(valid_mrr, best_epochs, styles, "MRR"),
        "Training loss": charts.plot_curves(losses, best_epochs, styles, "loss"),
    }
    return Section("Learning curves", [" ".join(sentences)], charts=plots)


@torch.no_grad()
def _build_slope_section(comparison: Comparison, styles: Styles) -> Section | None:
    """Show the distribution of the per-user interval slopes of the first model that learns them."""
    for label, run in comparison.first_runs.items():
        if run.result["model"] in ("STGCAN", "STGCANPlus") and run.manifest["settings"]["use_st"]:
            model, dataset = load_model(run, for_serving=False)
            model.bind_snapshot(dataset)
            users = model.scene.users.row_by_index.nonzero()[:, 0]
            plots = {
                name: charts.plot_histogram(
                    model.get_submodule(f"encoder.{name.lower()}_acceptance")(users).cpu().numpy(),
                    "slope",
                    styles[label],
                )
                for name in ("Distance", "Time")
            }
            text = (
                f"How fast each user's attention in {label} decreases with the logarithm of an interval (the paper's "
                "acceptance). A user with a low slope accepts long intervals."
            )
            return Section("Learned interval slopes", [text], charts=plots)
    return None


def _build_dataset_section(comparison: Comparison) -> Section | None:
    """Show the size of the dataset. Only runs store their dataset, so a report without a run has no such section."""
    if (label := next(iter(comparison.first_runs), None)) is None:
        return None
    dataset = comparison.first_runs[label].load_dataset()
    visits = dataset.checkins
    query_counts = pd.DataFrame({each.result["fold"]: each.result["queries"] for each in comparison.runs[label]})
    folds_text = f", in all {query_counts.shape[1]} folds" if query_counts.shape[1] > 1 else ""
    first_day, last_day = np.datetime_as_string(np.array([visits.time_s.min(), visits.time_s.max()], "M8[s]"), "D")
    statistics = {
        "users": f"{len(dataset.log.users) - 1:,}",  # Index 0 of each id map is padding.
        "venues": f"{len(dataset.venue_table) - 1:,}",
        "categories": f"{len(dataset.venue_table.categories) - 1:,}",
        "visits": f"{len(visits):,}",
        **{f"{split} queries{folds_text}": f"{count:,}" for split, count in query_counts.sum(axis=1).items()},
        "share of the source's rows": f"{dataset.retained_row_fraction:.0%}",
        "share of repeat visits": f"{1 - len(visits.first_visit_rows) / len(visits):.0%}",
        "period": f"{first_day} to {last_day}",
    }
    return Section("Dataset", definitions=statistics)
