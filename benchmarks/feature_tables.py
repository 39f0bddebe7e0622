"""Table builders for similar venues, request options, database sources, the server and large training runs."""

from collections.abc import Sequence
from functools import partial

import pandas as pd
from common import DATASET_LABELS, STGCAN_MODELS, load_result_rows, load_results
from speed import SIZE_LABELS

from recbole_stgcan.config.registry import MODEL_GROUPS

SIMILAR_COLUMNS = {
    "similar": "similar venues",
    "nearest": "nearest",
    "most_visited": "most visited",
    "most_visited_at_equal_length": "most visited, at the same length",
}
# Column label -> template that is filled from a training result of speed.json.
THROUGHPUT_COLUMNS = {
    "epochs": "{epochs}",
    "trained targets/s": "{targets_per_second:,.0f}",
    "ranked queries/s": "{queries_per_second:,.0f}",
}
RESOURCE_COLUMNS = {"total time": "{seconds:.0f} s", "peak memory": "{peak_mb:,} MB"}


def build_similar_table() -> pd.DataFrame:
    """Return Precision@10 of similar venues on held-out users."""
    return pd.DataFrame(
        {"Precision@10": DATASET_LABELS[dataset].removesuffix(", unfiltered")}
        | {label: f"{result[key]:.3f}" for key, label in SIMILAR_COLUMNS.items()}
        | {"mean length": f"{result['mean_length']:.1f}"}
        for dataset, split, result in load_result_rows("similar")
        if split == "test"
    )


def build_database_table() -> pd.DataFrame:
    """Return the time of `prepare` for each kind of source."""
    results = load_results("database")
    return pd.DataFrame(
        {"source": name, "seconds": f"{results[name]['seconds']:.1f}", "× CSV": f"{results[name]['ratio']:.2f}"}
        for name in ("CSV", "SQLite", "PostgreSQL")
    )


def build_screens_table() -> pd.DataFrame:
    """Return the median latency of each request option."""
    results = load_results("screens")
    return pd.DataFrame(
        {"request": case}
        | {SIZE_LABELS[size]: f"{results[size][case]['median_ms']:.1f} ms" for size in ("nyc", "gowalla_size")}
        for case in results["nyc"]
    )


def build_training_table(key_template: str, models: Sequence[str], columns: dict[str, str]) -> pd.DataFrame:
    """Return `columns` for each of `models` that has a result in speed.json under `key_template.format(model)`."""
    results = load_results("speed")
    return pd.DataFrame(
        {"model": model}
        | {label: "failed" if "error" in result else template.format_map(result) for label, template in columns.items()}
        for model in models
        if (result := results.get(key_template.format(model)))
    )


def build_throughput_table() -> pd.DataFrame:
    """Return the server's request rate and latency on 1 and on 16 connections."""
    results = load_results("server")
    return pd.DataFrame(
        {
            "data": SIZE_LABELS[size],
            "connections": key.removeprefix("current/"),
            "requests/s": f"{run['per_second']:,.0f}",
            "median": f"{run['median_ms']:.1f} ms",
            "99th percentile": f"{run['p99_ms']:.0f} ms",
        }
        for size in SIZE_LABELS
        for key, run in results.get(f"throughput/{size}", {}).items()
        if key.startswith("current/")
    )


def build_worker_table() -> pd.DataFrame:
    """Return the server's memory with one and with four workers."""
    return pd.DataFrame(
        {"data": SIZE_LABELS[size], "1 worker": f"{run['pss_mb/1']:,} MB", "4 workers": f"{run['pss_mb/4']:,} MB"}
        for part, size, run in load_result_rows("server")
        if part == "memory"
    )


def build_stalls_table() -> pd.DataFrame:
    """Return the median and the slowest read on NYC during each slow operation."""
    return pd.DataFrame(
        {"operation": name, "median read": f"{run['median_ms']:.1f} ms", "slowest read": f"{run['slowest_ms']:.0f} ms"}
        for name, run in load_results("server")["stalls/nyc"].items()
    )


FEATURE_BLOCKS = {
    "throughput": build_throughput_table,
    "stalls": build_stalls_table,
    "similar": build_similar_table,
    "database": build_database_table,
    "screens": build_screens_table,
    "workers": build_worker_table,
    "gowalla_size": partial(build_training_table, "gowalla_size/{} train (shell)", STGCAN_MODELS, THROUGHPUT_COLUMNS),
    "tokyo_size": partial(
        build_training_table,
        "tokyo_size/{} 1 epochs (shell)",
        MODEL_GROUPS["all"],
        THROUGHPUT_COLUMNS | RESOURCE_COLUMNS,
    ),
}
