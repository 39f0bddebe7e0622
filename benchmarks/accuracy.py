"""Measure the test accuracy of every model, for docs/benchmarks.md.

Protocol: default settings and one thread, with the target time withheld and given. STGCAN uses three seeds and the
other models one. Each row is saved when it finishes, and finished runs are reused.

    python benchmarks/accuracy.py --sources DIR
"""

import argparse
from itertools import product
from typing import Any

from common import (
    COUNT_BASELINES,
    DATASETS,
    convert_to_records,
    create_parser,
    get_dataset_options,
    load_results,
    save_result,
)

import recbole_stgcan
from recbole_stgcan.config.registry import MODEL_GROUPS, load_model_class
from recbole_stgcan.reporting.statistics import summarize_runs

TIME_MODES = {"withheld": False, "given": True}
PROJECT_MODELS = ("CountNet", "STGCANPlus", "STGCAN")
SAVED_COLUMNS = [
    *("runs", "recall@1", "recall@5", "recall@10", "ndcg@5", "ndcg@10", "mrr", "mrr_sd", "mrr_low", "mrr_high"),
    *("valid_mrr", "returns_mrr", "first_visits_mrr", "first_visits_recall@10_among_new", "train_seconds"),
]
# Row label -> (model name, seed count, setting overrides).
MODEL_SPECS: dict[str, tuple[str, int, dict[str, Any]]] = {
    **{model: (model, 1, {}) for model in MODEL_GROUPS["all"]},
    "STGCAN": ("STGCAN", 3, {}),
    "CountNet": ("CountNet", 1, {"epochs": 0}),
    "STGCAN, paper's preset": ("STGCAN", 1, {"preset": "paper"}),
}
# The project's models, the strongest baseline, and the baselines with published metrics on GETNext's split.
GETNEXT_SPLIT_MODELS = (*PROJECT_MODELS, "CountGRU", "PRME", "STAN", "GETNext", "STHGCN", "ROTAN")


def train_runs(arguments: argparse.Namespace, dataset: str, mode: str, label: str) -> list[recbole_stgcan.Run]:
    """Train or reuse one run per seed of the row `label`. The list is empty if the model does not support `dataset`."""
    model, seed_count, overrides = MODEL_SPECS[label]
    options: dict[str, Any] = get_dataset_options(arguments, dataset) | {
        "threads": 1,
        "output": arguments.work / f"{dataset}-{mode}",
    }
    comparison = recbole_stgcan.compare({model: overrides}, seeds=seed_count, target_time=TIME_MODES[mode], **options)
    return [run for run in comparison.runs.get(model, []) if isinstance(run, recbole_stgcan.Run)]


def is_included(label: str, dataset: str, mode: str) -> bool:
    """Return whether the table has the row `label`. Mode "given" excludes learned models that ignore target time."""
    model, _, overrides = MODEL_SPECS[label]
    if "preset" in overrides:
        return (dataset, mode) == ("nyc", "given")
    if dataset == "getnext" and model not in (*COUNT_BASELINES, *GETNEXT_SPLIT_MODELS):
        return False
    return mode == "withheld" or model in COUNT_BASELINES or load_model_class(model).uses_target_time


def measure_accuracy(arguments: argparse.Namespace, dataset: str, mode: str, label: str) -> None:
    """Save the metrics of the row `label`, averaged over its seeds."""
    if runs := train_runs(arguments, dataset, mode, label):
        (row,) = convert_to_records(summarize_runs({label: runs})[SAVED_COLUMNS])
        save_result("accuracy", f"{dataset}/{mode}/{label}", row | {"queries": runs[0].result["queries"]["test"]})


def measure_margin(arguments: argparse.Namespace, dataset: str, mode: str) -> None:
    """Save the paired MRR difference between STGCAN and the best saved baseline."""
    results = load_results("accuracy")
    baseline_mrr = {
        label: row["mrr"]
        for label, (model, _, _) in MODEL_SPECS.items()
        if model not in PROJECT_MODELS and (row := results.get(f"{dataset}/{mode}/{label}"))
    }
    if baseline := max(baseline_mrr, key=lambda label: baseline_mrr[label], default=None):
        runs = {label: train_runs(arguments, dataset, mode, label) for label in ("STGCAN", baseline)}
        columns = ["reference", "difference", "difference_low", "difference_high", "mrr_sd"]
        save_result("margins", f"{dataset}/{mode}", convert_to_records(summarize_runs(runs, baseline)[columns])[0])


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--datasets", nargs="+", default=list(DATASETS), choices=DATASETS)
    parser.add_argument("--modes", nargs="+", default=list(TIME_MODES), choices=TIME_MODES)
    parser.add_argument("--rows", nargs="+", default=list(MODEL_SPECS), choices=MODEL_SPECS)
    arguments = parser.parse_args()
    for dataset, mode in product(arguments.datasets, arguments.modes):
        for label in arguments.rows:
            if is_included(label, dataset, mode):
                measure_accuracy(arguments, dataset, mode, label)
        if "STGCAN" in arguments.rows:
            measure_margin(arguments, dataset, mode)
