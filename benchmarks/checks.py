"""Print three robustness checks of STGCAN and STGCANPlus: a small log, cold-start users, and random targets.

Protocol: NYC under `leave_one_out`, with default settings. Each function describes its sample.

    python benchmarks/checks.py --sources DIR
"""

import argparse
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from common import STGCAN_MODELS, create_parser, get_dataset_options

import recbole_stgcan
from recbole_stgcan.api.job_config import JobConfig
from recbole_stgcan.data.interactions import EventTable, Split
from recbole_stgcan.dataset_prep.atomic import read_atomic_files
from recbole_stgcan.training.experiment import Experiment


def read_nyc_log(arguments: argparse.Namespace) -> pd.DataFrame:
    """Return the filtered NYC visits with their venue attributes."""
    files = read_atomic_files(recbole_stgcan.prepare(**get_dataset_options(arguments, "nyc")))
    log = files.inter.merge(files.gps).merge(files.item).astype({"user_id": str, "item_id": str})
    return log.rename(columns={"utc_offset": "timezoneOffset"})


def get_comparison_options(arguments: argparse.Namespace, output_name: str) -> dict[str, Any]:
    """Return the options of `compare` for a sample of `read_nyc_log`."""
    return {
        "data_path": str(arguments.work / "dataset"),
        "merge_within_minutes": 0,
        "protocol": "leave_one_out",
        "output": arguments.work / output_name,
    }


def compute_metrics(ranks: np.ndarray) -> dict[str, float]:
    """Return Recall@1, Recall@10 and MRR of 1-based target ranks."""
    return {"recall@1": (ranks <= 1).mean(), "recall@10": (ranks <= 10).mean(), "mrr": (1 / ranks).mean()}


def check_random_targets(arguments: argparse.Namespace) -> dict[str, Any]:
    """Test for leakage: randomize each test target in the interactions and the graph, and expect chance accuracy."""
    job_config = JobConfig.from_arguments("STGCANPlus", None, get_dataset_options(arguments, "nyc"))
    settings, dataset = job_config.load_dataset(job_config.resolve_settings())
    visits = dataset.checkins
    random_venues = np.random.default_rng(0).integers(1, len(dataset.venue_table), len(visits), np.int32)
    visits = replace(visits, venue=np.where(visits.split == Split.TEST, random_venues, visits.venue))
    events = EventTable(visits.user, visits.venue, visits.time_s, visits.split)
    experiment = Experiment(settings, replace(dataset, log=replace(dataset.log, checkins=visits, events=events)))
    experiment.trainer.fit()
    ranks = experiment.test_set.rank_targets(experiment.model).rank
    return compute_metrics(ranks) | {"chance@10": 10 / (len(dataset.venue_table) - 1)}


def check_small_log(arguments: argparse.Namespace) -> dict[str, Any]:
    """Compare the models over three seeds on the last 40 visits of 300 random users, with no frequency filter."""
    log = read_nyc_log(arguments)
    visit_counts = log["user_id"].value_counts().sort_index()
    users = visit_counts[visit_counts >= 40].sample(300, random_state=0).index
    sample = log[log["user_id"].isin(users)].groupby("user_id").tail(40)
    options = get_comparison_options(arguments, "small")
    comparison = recbole_stgcan.compare(STGCAN_MODELS, "small", source=sample, seeds=3, **options)
    columns = ["recall@1", "recall@10", "mrr", "difference_low", "difference_high"]
    return comparison.metrics.set_index("label")[columns].to_dict("index")


def rank_last_visit(recommender: recbole_stgcan.Recommender, visits: pd.DataFrame) -> float:
    """Return the rank of a user's last venue given the earlier `visits`, or infinity if the venue is not ranked."""
    target = visits.iloc[-1]
    query_time = pd.Timestamp(target["timestamp"], unit="s", tz="UTC")
    if visits["timestamp"].iloc[-2] == target["timestamp"]:  # The history must precede the query time.
        query_time += pd.Timedelta(seconds=1)
    table = recommender.recommend(history=visits[:-1], time=query_time, k=10**6)
    return next(iter(table["rank"][table["venue"] == target["item_id"]]), np.inf)


def check_cold_start_users(arguments: argparse.Namespace) -> dict[str, Any]:
    """Compare the accuracy on 25% of the users when training excludes them ("new") and includes them ("seen").

    Only targets whose venue is in the catalog at the query time are counted.
    """
    log = read_nyc_log(arguments)
    held_out_users = log["user_id"].drop_duplicates().sort_values().sample(frac=0.25, random_state=0)
    is_held_out = log["user_id"].isin(held_out_users)
    options = get_comparison_options(arguments, "new_users")
    full_options: dict[str, Any] = get_dataset_options(arguments, "nyc") | {
        "threads": 1,
        "output": arguments.work / "nyc-given",
    }
    comparison = recbole_stgcan.compare(STGCAN_MODELS, "without", source=log[~is_held_out], **options)
    metrics = {}
    for model, (run,) in comparison.runs.items():
        recommender = recbole_stgcan.Recommender(run.folder, min_visitors=1, builtin_privacy_rules=False)
        cold_ranks = np.array([rank_last_visit(recommender, rows) for _, rows in log[is_held_out].groupby("user_id")])
        full_run = recbole_stgcan.compare(model, **full_options).runs[model][0]
        warm_ranks = full_run.ranks.set_index("user")["rank"][sorted(held_out_users)].to_numpy()
        is_ranked = np.isfinite(cold_ranks)
        metrics[model] = {"new": compute_metrics(cold_ranks[is_ranked]), "seen": compute_metrics(warm_ranks[is_ranked])}
    return {"users": len(held_out_users), "ranked_targets": int(is_ranked.sum()), "models": metrics}


if __name__ == "__main__":
    checks = {"small_log": check_small_log, "new_users": check_cold_start_users, "random_targets": check_random_targets}
    parser = create_parser(__doc__)
    parser.add_argument("--parts", nargs="+", default=list(checks), choices=checks)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for part in arguments.parts:
        print(part, checks[part](arguments))
