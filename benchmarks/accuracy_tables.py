"""Table builders for the accuracy results in README.md and docs/. `write_docs.py` renders them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

import pandas as pd
from accuracy import PROJECT_MODELS, TIME_MODES
from common import (
    COUNT_BASELINES,
    DATASET_LABELS,
    DATASETS,
    FILTERED_DATASETS,
    UNFILTERED_DATASETS,
    load_result_rows,
    load_results,
)

SHORT_LABELS = {"nyc": "NYC", "tky": "Tokyo", "gowalla": "Gowalla", "tky_log": "Tokyo", "gowalla_log": "Gowalla"}
METRIC_LABELS = {"recall@1": "R@1", "recall@5": "R@5", "recall@10": "R@10", "mrr": "MRR"}
MAIN_METRICS = ("recall@1", "recall@10", "mrr")
TIE_MARGIN = 1e-9  # rounds a published 0.5335 up, although the nearest float is slightly smaller
# (model, time mode) -> published metric values. docs/benchmarks.md cites the sources.
STAN_PAPER_METRICS = {
    ("DeepMove", "withheld"): (0.3268, 0.4014),
    ("TiSASRec", "withheld"): (0.3664, 0.5020),
    ("GeoSAN", "withheld"): (0.4006, 0.5267),
    ("STAN", "given"): (0.4669, 0.5962),
}
GETNEXT_SPLIT_METRICS = {
    ("GETNext", "withheld"): (0.2435, 0.6143, 0.3621),
    ("STHGCN", "withheld"): (0.2734, 0.6244, 0.3915),
    ("PRME", "given"): (0.1159, 0.3105, 0.1712),
    ("STAN", "given"): (0.2231, 0.5734, 0.3253),
    ("ROTAN", "given"): (0.3106, 0.6131, 0.4104),
    ("LLM4POI, a 7B language model", "given"): (0.3372, None, None),
    ("GA-LLM, a 7B language model", "given"): (0.399, None, None),
    ("ANCHOR, a 7B language model", "given"): (0.4138, None, 0.5335),
}
# Section of docs/benchmark-tables.md -> (datasets, metrics).
SECTIONS = {
    "future": (UNFILTERED_DATASETS, MAIN_METRICS),
    "last_visit": (FILTERED_DATASETS, MAIN_METRICS),
    "getnext": (("getnext",), tuple(METRIC_LABELS)),
}


def load_metrics(dataset: str, mode: str) -> pd.DataFrame:
    """Return the saved metrics of one dataset and time mode, indexed by row label."""
    prefix = f"{dataset}/{mode}/"
    rows = {key.removeprefix(prefix): row for key, row in load_results("accuracy").items() if key.startswith(prefix)}
    return pd.DataFrame.from_dict(rows, orient="index")


def format_interval(lower_bound: float, upper_bound: float) -> str:
    """Format a confidence interval with signed bounds."""
    return f"{lower_bound:+.3f} to {upper_bound:+.3f}"


def format_dataset_label(dataset: str) -> str:
    """Return the label of `dataset`, with its protocol if that is leave-one-out."""
    return f"{DATASET_LABELS[dataset]}, last visit" if dataset in FILTERED_DATASETS else DATASET_LABELS[dataset]


def build_accuracy_table(datasets: Sequence[str], metrics: Sequence[str], mode: str) -> pd.DataFrame:
    """Return `metrics` for each model and dataset, in descending order of MRR on the first dataset."""
    table = pd.DataFrame(
        {
            f"{SHORT_LABELS.get(dataset, '')} {METRIC_LABELS[metric]}".strip(): load_metrics(dataset, mode)[metric]
            for dataset, metric in product(datasets, metrics)
        }
    )
    table = table.sort_values(table.filter(like="MRR").columns[0], ascending=False)
    return table.map("{:.3f}".format, na_action="ignore").fillna("-").rename_axis(f"time {mode}").reset_index()


def build_headline_table() -> pd.DataFrame:
    """Return the test MRR of the project's models, the best learned baseline and the best count baseline."""

    def build_row(dataset: str, mode: str) -> dict[str, str]:
        mrr = load_metrics(dataset, mode)["mrr"]
        is_count_baseline = mrr.index.isin(COUNT_BASELINES)
        values = mrr[list(PROJECT_MODELS)].to_dict() | {
            "best learned baseline": mrr[~is_count_baseline & ~mrr.index.str.startswith(PROJECT_MODELS)].max(),
            "best count baseline": mrr[is_count_baseline].max(),
        }
        cells = {label: f"{value:.3f}" for label, value in values.items()}
        return {"test MRR": format_dataset_label(dataset), "time": mode, **cells}

    return pd.DataFrame(build_row(*key) for key in product((*UNFILTERED_DATASETS, "nyc"), TIME_MODES))


def build_margin_table() -> pd.DataFrame:
    """Return STGCAN's MRR difference from the best baseline for each dataset and time mode."""

    def build_row(dataset: str, mode: str) -> dict[str, str]:
        margin = load_results("margins")[f"{dataset}/{mode}"]
        return {
            "data": format_dataset_label(dataset),
            "time": mode,
            "best baseline": margin["reference"],
            "STGCAN's lead in MRR": f"{margin['difference']:+.3f}",
            "95% interval": format_interval(margin["difference_low"], margin["difference_high"]),
            "standard deviation over seeds": f"{margin['mrr_sd']:.3f}",
        }

    return pd.DataFrame(build_row(*key) for key in product(DATASETS, TIME_MODES))


def build_held_out_log_table() -> pd.DataFrame:
    """Return the MRR of STGCAN and of the better count baseline on the held-out logs."""

    def build_row(log_name: str, protocol: str, mrr: dict[str, float]) -> dict[str, str]:
        baseline_mrr = max(mrr["Habit"], mrr["UserFrequency"])
        return {
            "log": log_name.replace("_", " ").title(),
            "protocol": protocol,
            "STGCAN": f"{mrr['STGCAN']:.3f}",
            "better of Habit and UserFrequency": f"{baseline_mrr:.3f}",
            "ratio": f"{mrr['STGCAN'] / baseline_mrr:.2f}",
        }

    table = pd.DataFrame(build_row(*row) for row in load_result_rows("other_logs"))
    return table.sort_values("protocol", kind="stable")


def build_temporal_replay_table() -> pd.DataFrame:
    """Return the MRR that training reported and the MRR on the replayed visits."""
    return pd.DataFrame(
        {
            "data": DATASET_LABELS[dataset],
            "model": model.replace("as shipped", "pretrained"),
            "run's test MRR": f"{result['run_test']['mrr']:.3f}",
            "later MRR": f"{result['test']['mrr']:.3f}",
            "Habit, later": f"{result['habit']['mrr']:.3f}",
            "later queries": f"{result['queries']['test']:,}",
            "eligible targets": f"{result['reach']['answerable']:.0%}",
        }
        for dataset, model, result in load_result_rows("later")
    )


def build_graph_table() -> pd.DataFrame:
    """Return the MRR difference of the default STGCAN from STGCAN without the graph, by query segment."""
    return pd.DataFrame(
        {
            "data": DATASET_LABELS[dataset],
            "queries": result["part"],
            "count": f"{result['queries']:,}",
            "MRR without the graph": f"{result['no_graph_mrr']:.3f}",
            "change with it": f"{result['difference']:+.3f}",
            "95% interval": format_interval(*result["interval"]),
        }
        for dataset in DATASETS
        for result in load_results("graph").get(dataset, [])
        if result["variant"] == "default"
    )


def build_study_table() -> pd.DataFrame:
    """Return the MRR difference of each ablation from the default STGCAN."""
    columns = {}
    for dataset in DATASETS:
        if records := load_results("studies").get(dataset):
            table = pd.DataFrame(records).set_index("label").drop("STGCAN")
            label = SHORT_LABELS[dataset]
            columns[f"{label}, change in MRR"] = table["difference"].map("{:+.3f}".format)
            columns[f"{label}, 95% interval"] = table["difference_low"].combine(
                table["difference_high"], format_interval
            )
    return pd.concat(columns, axis=1).fillna("-").rename_axis("variant").reset_index()


def build_search_table() -> pd.DataFrame:
    """Return each model's validation MRR with both losses and in its best trial."""

    def build_row(model: str, trials: list[dict[str, Any]]) -> dict[str, str]:
        mrr_by_loss = {trial["settings"]["loss_type"]: f"{trial['valid_mrr']:.3f}" for trial in trials[:2]}
        return {
            "validation MRR": model,
            "softmax": mrr_by_loss["CE"],
            "other loss": next(mrr for loss_type, mrr in mrr_by_loss.items() if loss_type != "CE"),
            "best trial": f"{max(trial['valid_mrr'] for trial in trials):.3f}",
        }

    rows = [build_row(model, trials) for model, trials in load_results("search").items() if model != "hardware"]
    # The order of tied rows depends on the dtype, so it is explicit.
    return pd.DataFrame(rows, dtype=object).sort_values("best trial", ascending=False)


def build_published_table(
    dataset: str, metrics: Sequence[str], published: Mapping[tuple[str, str], Sequence[float | None]]
) -> pd.DataFrame:
    """Return the `published` values of `metrics` beside those measured on this project's implementations."""

    def build_row(model: str, mode: str) -> dict[str, str]:
        measured = load_metrics(dataset, mode).reindex([model]).iloc[0]
        values = {
            f"published {METRIC_LABELS[metric]}": value
            for metric, value in zip(metrics, published[model, mode], strict=True)
        } | {f"our {METRIC_LABELS[metric]}": measured[metric] for metric in metrics}
        cells = {label: f"{value + TIE_MARGIN:.3f}" if pd.notna(value) else "-" for label, value in values.items()}
        return {"model": model, "time": mode, **cells}

    return pd.DataFrame(build_row(*key) for key in published)


ACCURACY_BLOCKS: dict[str, Callable[[], pd.DataFrame]] = {
    **{
        f"{name}_{mode}": partial(build_accuracy_table, *section, mode)
        for name, section in SECTIONS.items()
        for mode in TIME_MODES
    },
    "published_last_visit": partial(build_published_table, "nyc", ("recall@5", "recall@10"), STAN_PAPER_METRICS),
    "published_getnext": partial(build_published_table, "getnext", MAIN_METRICS, GETNEXT_SPLIT_METRICS),
    "headline": build_headline_table,
    "margins": build_margin_table,
    "other_logs": build_held_out_log_table,
    "later": build_temporal_replay_table,
    "graph": build_graph_table,
    "studies": build_study_table,
    "search": build_search_table,
}
