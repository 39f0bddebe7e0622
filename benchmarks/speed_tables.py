"""Table builders for timings and peak memory. `write_docs.py` renders them. A dash marks a missing measurement."""

import pandas as pd
from common import STGCAN_MODELS, load_results
from speed import SIZE_LABELS

JOBS = [
    "read_csv",
    "prepare",
    "CountNet recommend one user",
    "CountNet recommend",
    *(f"{model} {job}" for model in STGCAN_MODELS for job in ("train", "recommend", "evaluate", "report")),
    "compare",
    "tune",
]


def format_cell(key: str, template: str) -> str:
    """Fill `template` from the result `key` of speed.json; `{gb}` is the peak memory in GB."""
    results = load_results("speed")
    result = results.get(key) or results.get(f"{key} (shell)")
    if not result or "error" in result:
        return "failed" if result else "-"
    return template.format(**result, gb=result["peak_mb"] / 1024)


def drop_empty_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Return the columns of `table` that contain at least one measurement."""
    return table.loc[:, (table != "-").any()]


def build_pair_table() -> pd.DataFrame:
    """Return the training throughput of STGCAN and of RecTools' SASRec in each interleaved pair, and the medians."""
    pairs = pd.DataFrame(load_results("speed")["nyc/pairs"])
    pairs = pairs.assign(ratio=pairs["STGCAN"] / pairs["RecTools"]).rename(index=lambda index: str(index + 1))
    pairs.loc["median"] = pairs.median()
    return pd.DataFrame(
        {
            "pair": label,
            "STGCAN, targets/s": f"{row['STGCAN']:,.0f}",
            "RecTools' SASRec, targets/s": f"{row['RecTools']:,.0f}",
            "ratio": f"{row['ratio']:.1f}",
        }
        for label, row in pairs.iterrows()
    )


def build_peer_table() -> pd.DataFrame:
    """Return the throughput of one whole training on NYC, and its time to the best validation MRR of RecTools."""
    results = load_results("speed")
    recbole = results["nyc/stock SASRec"]
    rectools = results["nyc/RecTools SASRec"]
    rows = {
        "RecBole's SASRec": recbole,
        "The same, with anomaly detection off": {"targets_per_second": recbole["unchecked_targets_per_second"]},
        "RecTools' SASRec": rectools | {"train_seconds_to_peer": rectools["train_seconds_to_best"]},
        **{model: results[f"nyc/{model} train (shell)"] for model in STGCAN_MODELS},
    }
    duration_label = f"training seconds to a validation MRR of {rectools['best_valid_mrr']:.3f}"
    return pd.DataFrame(
        {
            "model": label,
            "targets/s": f"{row['targets_per_second']:,.0f}",
            duration_label: f"{duration_s:.1f}" if (duration_s := row.get("train_seconds_to_peer")) else "-",
        }
        for label, row in rows.items()
    )


def build_command_table() -> pd.DataFrame:
    """Return the wall time and peak memory of each job at each dataset size."""
    table = pd.DataFrame(
        {"command": job, "NYC in Python, s": format_cell(f"nyc/{job} (python)", "{seconds:.1f}")}
        | {
            f"{label}, {unit}": format_cell(f"{size}/{job}", template)
            for unit, template in (("s", "{seconds:.1f}"), ("GB", "{gb:.1f}"))
            for size, label in SIZE_LABELS.items()
        }
        for job in JOBS
    )
    return drop_empty_columns(table)


def build_latency_table() -> pd.DataFrame:
    """Return the request latency of a loaded `Recommender` at each dataset size."""
    templates = {
        "one user": "{one_ms:.1f} ms",
        "one user, with a time": "{one_at_a_time_ms:.1f} ms",
        "1,083 users at once": "{together_seconds:.2f} s",
    }
    table = pd.DataFrame(
        {"request": f"{model}: {request}"}
        | {label: format_cell(f"{size}/{model} Recommender", template) for size, label in SIZE_LABELS.items()}
        for model in ("CountNet", *STGCAN_MODELS)
        for request, template in templates.items()
    )
    return drop_empty_columns(table)


def build_startup_table() -> pd.DataFrame:
    """Return the startup times."""
    return pd.DataFrame(
        {"startup": key.removeprefix("startup/"), "seconds": format_cell(key, "{seconds:.2f}")}
        for key in load_results("speed")
        if key.startswith("startup/")
    )


def build_partition_table() -> pd.DataFrame:
    """Return the wall time and peak memory of `prepare` on a single file and on a partitioned source."""
    results = load_results("parts")
    return pd.DataFrame(
        {"prepare": label, "time": f"{results[key]['seconds']:.1f} s", "peak memory": f"{results[key]['peak_mb']:,} MB"}
        for key, label in {"one file": "One CSV", "parts": "400 partitions and a venue table"}.items()
    )


SPEED_BLOCKS = {
    "pairs": build_pair_table,
    "peers": build_peer_table,
    "commands": build_command_table,
    "latencies": build_latency_table,
    "startup": build_startup_table,
    "parts": build_partition_table,
}
