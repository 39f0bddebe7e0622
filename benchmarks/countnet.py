"""Measure the test accuracy and calibration of the pretrained and the tuned CountNet.

Protocol: the unfiltered Tokyo subset under `future`, with the target time given, one seed and one thread.

    python benchmarks/countnet.py --sources DIR
"""

from typing import Any

import numpy as np
from common import create_parser, get_dataset_options, save_result

import recbole_stgcan

DATASET = "tky_log"
BIN_COUNT = 10


def compute_calibration_error(run: recbole_stgcan.Run) -> float:
    """Return the expected calibration error of the top-1 probability, over `BIN_COUNT` bins of equal width."""
    ranks = run.ranks[run.ranks["top_probability"] > 0]  # Excludes the queries without an eligible venue.
    probability = ranks["top_probability"].to_numpy()
    residual = probability - (ranks["rank"] == 1).to_numpy()
    return np.abs(np.bincount((probability * BIN_COUNT).astype(int), residual)).sum() / len(ranks)


def compute_metrics(run: recbole_stgcan.Run) -> dict[str, float]:
    """Return the test metrics, validation MRR and training cost of `run`."""
    novel_ranks = run.ranks.loc[~run.ranks["is_return"], "rank_among_new"]
    return {
        **{name: run.result["test"][name] for name in ("recall@1", "recall@10", "mrr")},
        "new_only_recall@10": round((novel_ranks <= 10).mean(), 4),
        "calibration_error": round(compute_calibration_error(run), 4),
        "valid_mrr": run.result["valid"]["mrr"],
        **{name: run.result[name] for name in ("best_epoch", "seconds")},
    }


if __name__ == "__main__":
    arguments = create_parser(__doc__).parse_args()
    options: dict[str, Any] = get_dataset_options(arguments, DATASET) | {
        "threads": 1,
        "output": arguments.work / f"{DATASET}-given",
    }
    for weights, overrides in {"shipped": {"epochs": 0}, "tuned": {}}.items():
        (run,) = recbole_stgcan.compare({"CountNet": overrides}, **options).runs["CountNet"]
        assert isinstance(run, recbole_stgcan.Run)
        save_result("countnet", f"{DATASET}/{weights}", compute_metrics(run))
