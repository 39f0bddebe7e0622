"""Measure discovery: its accuracy beside Popular and a tuned EASE, and the latency of a request.

Protocol: `evaluate --source --within_days=30` with default settings on NYC, the Tokyo subset and Gowalla New York, with
the pretrained weights ("pretrained") and after tuning ("tuned"). "latency" times requests for 500 random users of a
simulated log of Gowalla's size. Its percentiles need an otherwise idle machine.

    python benchmarks/discovery.py --sources DIR [--parts pretrained tuned latency]
"""

import time
from pathlib import Path

import numpy as np
from common import DATASETS, create_parser, save_result
from speed import SIMULATED_SIZES

import recbole_stgcan
from recbole_stgcan.config.registry import build_settings
from recbole_stgcan.dataset_prep.options import PrepareOptions
from recbole_stgcan.dataset_prep.simulate import simulate_city
from recbole_stgcan.discovery.scorer import DiscoveryScorer
from recbole_stgcan.evaluation.discovery import build_discovery_tasks
from recbole_stgcan.index.eligibility import Eligibility
from recbole_stgcan.index.policy import EligibilityPolicy
from recbole_stgcan.storage.pretrained import load_dataset_from_source

WITHIN_DAYS = 30
LOGS = ("nyc", "tky_log", "gowalla_log")
PARTS = ["pretrained", "tuned", "latency"]
REQUEST_COUNT = 500


def measure_tuned_recall(source: Path) -> dict[str, float]:
    """Return the test recall after the tuning of `train --model=CountNet --within_days=30`."""
    from recbole_stgcan.training.discovery import tune_discovery

    settings = build_settings("CountNet", {})
    dataset = load_dataset_from_source(source, None, PrepareOptions(), for_serving=True)
    eligibility = Eligibility.from_policy(dataset, EligibilityPolicy.from_settings(settings))
    scorer = DiscoveryScorer(settings, tune_discovery(eligibility, settings, WITHIN_DAYS), WITHIN_DAYS)  # type: ignore[arg-type]
    _, task = build_discovery_tasks(eligibility, WITHIN_DAYS)
    venues, _ = task.recommend_with_scorer(scorer, task.query_users)
    return {"recall@10": round(float(task.compute_recalls(venues).mean()), 4)}


def measure_latency() -> dict[str, dict[str, float]]:
    """Return percentiles of the latency of `Recommender.recommend` for one user, and its mean CPU time."""
    recommender = recbole_stgcan.Recommender(source=simulate_city(*SIMULATED_SIZES["gowalla_size"]))
    recommender.warm_up()
    all_users = recommender.store.list_users()
    rng = np.random.default_rng(0)
    metrics = {}
    sample = recommender.recommend(all_users[:10], within_days=WITHIN_DAYS)
    requests: dict[str, dict] = {
        "default": {},
        "radius": {"radius_km": 3},
        "category": {"category": sample["category"].mode()[0]},
        "candidates": {"candidates": sample["venue"].tolist(), "k": 10},
        "explain": {"explain": True},
    }
    for name, options in requests.items():
        latencies_ms = []
        start_cpu_s = time.process_time()
        for index in rng.choice(len(all_users), REQUEST_COUNT):
            start_s = time.perf_counter()
            recommender.recommend(all_users[index], within_days=WITHIN_DAYS, **options)
            latencies_ms.append(1000 * (time.perf_counter() - start_s))
        metrics[name] = {f"p{rank}_ms": round(float(np.percentile(latencies_ms, rank)), 2) for rank in (50, 99)}
        metrics[name]["mean_cpu_ms"] = round(1000 * (time.process_time() - start_cpu_s) / REQUEST_COUNT, 2)
    return metrics


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    for log in LOGS:
        path = arguments.sources / DATASETS[log][0]
        if "pretrained" in arguments.parts:
            save_result("discovery", f"{log}/pretrained", recbole_stgcan.evaluate(source=path, within_days=WITHIN_DAYS))
        if "tuned" in arguments.parts:
            save_result("discovery", f"{log}/tuned", measure_tuned_recall(path))
    if "latency" in arguments.parts:
        save_result("discovery", "gowalla_size/latency", measure_latency())
