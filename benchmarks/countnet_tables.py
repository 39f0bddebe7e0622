"""Table builders for CountNet's accuracy, discovery, live serving and the privacy rules."""

from statistics import fmean
from typing import Any

import pandas as pd
from common import DATASET_LABELS, load_result_rows, load_results

METRIC_LABELS = {
    "recall@1": "Recall@1",
    "recall@10": "Recall@10",
    "mrr": "MRR",
    "new_only_recall@10": "new-only Recall@10",
    "calibration_error": "calibration error",
}
DISCOVERY_COLUMNS = {"popular": "Popular", "ease": "EASE", "test": "pretrained", "tuned": "fine-tuned"}


def build_countnet_table() -> pd.DataFrame:
    """Return the test metrics of the pretrained and the tuned CountNet."""
    return pd.DataFrame(
        {"data": DATASET_LABELS[dataset], "weights": weights.replace("shipped", "pretrained")}
        | {label: f"{metrics[metric]:.3f}" for metric, label in METRIC_LABELS.items()}
        for dataset, weights, metrics in load_result_rows("countnet")
    )


def load_discovery_results() -> dict[str, dict[str, Any]]:
    """Return the result of the pretrained discovery weights by log label, with the tuned metrics under "tuned"."""
    return {
        DATASET_LABELS[dataset]: result | {"tuned": load_results("discovery")[f"{dataset}/tuned"]}
        for dataset, part, result in load_result_rows("discovery")
        if part == "pretrained"
    }


def build_discovery_table() -> pd.DataFrame:
    """Return the Recall@10 of discovery and of its baselines on each log, and their mean."""
    table = pd.DataFrame(
        {
            f"{label} ({result['queries']['test']} queries)": {
                column: result[key]["recall@10"] for key, column in DISCOVERY_COLUMNS.items()
            }
            for label, result in load_discovery_results().items()
        }
    ).T
    table.loc["Mean"] = table.mean()
    return table.map("{:.4f}".format).reset_index(names="Recall@10")


def build_discovery_list_table() -> pd.DataFrame:
    """Return the diversity and the calibration of the pretrained discovery weights on each log."""
    return pd.DataFrame(
        {
            "data": label,
            "coverage@10": "{test[coverage@10]:.1%} ({ease[coverage@10]:.1%})".format_map(result),
            "top venue's share": "{test[top_venue_share]:.0%} ({ease[top_venue_share]:.0%})".format_map(result),
            "mean probability": f"{result['calibration']['predicted']:.4f}",
            "observed rate": f"{result['calibration']['observed']:.4f}",
            "calibration error": f"{result['calibration']['error']:.4f}",
        }
        for label, result in load_discovery_results().items()
    )


def build_discovery_latency_table() -> pd.DataFrame:
    """Return the latency of each kind of discovery request."""
    return pd.DataFrame(
        {
            "discovery at Gowalla's size": request,
            "median": f"{result['p50_ms']:.1f} ms",
            "99th percentile": f"{result['p99_ms']:.1f} ms",
        }
        for request, result in load_results("discovery")["gowalla_size/latency"].items()
    )


def build_live_table() -> pd.DataFrame:
    """Return ingestion latency, memory and start-up time at two dataset sizes."""

    def build_column(size: str) -> dict[str, str]:
        ingestion = load_results("live")[f"observing/{size}"]
        serving = load_results("live")[f"serving/{size}"]
        return {
            "Adding a visit": f"{ingestion['alone_ms']:.2f} ms",
            "Adding a visit and recommending for its user": f"{ingestion['with_request_ms']:.2f} ms",
            "The first such call, which preallocates the indexes": f"{ingestion['first_s']:.2f} s",
            "The slowest later call": f"{ingestion['slowest_later_s']:.2f} s",
            "Memory after the first visit": f"{ingestion['with_request_memory_mb'][0]:,} MB",
            "Memory after 100,000 visits": f"{ingestion['with_request_memory_mb'][-1]:,} MB",
            "From starting the server to its first response": f"{serving['start_s']:.1f} s",
        }

    table = pd.DataFrame({"NYC": build_column("nyc"), "Gowalla's size": build_column("gowalla_size")})
    return table.reset_index(names="")


def build_privacy_table() -> pd.DataFrame:
    """Return exposed users and MRR under the baseline and the default policy, for each variant of the home labels.

    A row sums the user counts and takes the unweighted mean of the logs' MRR. The relative MRR cost is
    `1 - default MRR / baseline MRR`, so it is negative where the default policy is more accurate.
    """

    def compute_cost(results: list[dict[str, Any]]) -> float:
        return 1 - fmean(item["default"]["mrr"] for item in results) / fmean(
            item["baseline"]["mrr"] for item in results
        )

    def build_row(variant: str, results: list[dict[str, Any]]) -> dict[str, str]:
        exposed = {
            policy: sum(result[policy]["exposed_users"] for result in results) for policy in ("baseline", "default")
        }
        return {
            "home labels": variant,
            "users": f"{sum(result['users'] for result in results):,}",
            **{f"exposed users, {policy}": f"{count:,}" for policy, count in exposed.items()},
            "relative MRR cost": f"{compute_cost(results):z.2%}",
            "on the worst log": f"{max(compute_cost([result]) for result in results):z.2%}",
        }

    results_by_variant: dict[str, list[dict[str, Any]]] = {}
    for _, variant, result in load_result_rows("privacy"):
        results_by_variant.setdefault(variant, []).append(result)
    return pd.DataFrame(build_row(*group) for group in results_by_variant.items())


COUNTNET_BLOCKS = {
    "countnet": build_countnet_table,
    "discovery": build_discovery_table,
    "discovery_lists": build_discovery_list_table,
    "discovery_latency": build_discovery_latency_table,
    "live": build_live_table,
    "privacy": build_privacy_table,
}
