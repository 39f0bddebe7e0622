"""Measure the contribution of STGCAN's graph layers to validation MRR: overall, on novel venues, on short histories.

Protocol: six epochs and three seeds, with bootstrap intervals over users; no test query is ranked.

    python benchmarks/graph.py --sources DIR
"""

import argparse

import numpy as np
import pandas as pd
import torch
from common import create_parser, get_dataset_options, load_results, save_result

from recbole_stgcan.api.job_config import JobConfig
from recbole_stgcan.evaluation.result import build_rank_table
from recbole_stgcan.reporting.statistics import compute_bootstrap_means
from recbole_stgcan.training.experiment import Experiment

PROTOCOLS = {
    "tky": "user_ratio",
    "gowalla": "user_ratio",
    "nyc": "user_ratio",
    "tky_log": "future",
    "gowalla_log": "future",
}
SEEDS = (2020, 2021, 2022)
SHORT_HISTORY_LENGTH = 10
VARIANTS = {"no graph": {"use_tkg": False}, "default": {}}


def rank_validation_queries(arguments: argparse.Namespace, dataset: str, variant: str) -> pd.DataFrame:
    """Return the validation ranks of `variant`, with the column `reciprocal_rank` averaged over `SEEDS`."""
    job_config = JobConfig.from_arguments(
        "STGCAN", None, get_dataset_options(arguments, dataset) | VARIANTS[variant] | {"protocol": PROTOCOLS[dataset]}
    )
    base_settings, loaded_dataset = job_config.load_dataset(job_config.resolve_settings())
    ranks = []
    for seed in SEEDS:
        # Early stopping would select the epoch on the queries that are evaluated.
        experiment = Experiment(
            base_settings.replace(seed=seed, epochs=6, eval_step=6, max_valid_queries=1), loaded_dataset
        )
        experiment.trainer.fit()
        ranks.append(
            build_rank_table(experiment.validation_set, experiment.validation_set.rank_targets(experiment.model))
        )
    return ranks[0].assign(reciprocal_rank=np.mean([1 / table["rank"] for table in ranks], axis=0))


def compare_variants(ranks: dict[str, pd.DataFrame]) -> list[dict]:
    """Return each variant's MRR difference from the graph-free model and its 95% interval, by query segment."""
    queries = ranks["no graph"]
    reciprocal_ranks = pd.DataFrame({variant: table["reciprocal_rank"] for variant, table in ranks.items()})
    segments = {
        "all": np.ones(len(queries), bool),
        "first visits": ~queries["is_return"],
        "short histories": queries["history_length"] < SHORT_HISTORY_LENGTH,
    }
    rows = []
    for segment, is_in_segment in segments.items():
        differences = (
            reciprocal_ranks[is_in_segment]
            .sub(reciprocal_ranks["no graph"][is_in_segment], axis=0)
            .drop(columns="no graph")
        )
        bounds = compute_bootstrap_means(differences, queries["user"][is_in_segment]).quantile([0.025, 0.975])
        segment_summary = {
            "part": segment,
            "queries": int(is_in_segment.sum()),
            "no_graph_mrr": reciprocal_ranks["no graph"][is_in_segment].mean(),
        }
        rows += [
            segment_summary | {"variant": variant, "difference": column.mean(), "interval": bounds[variant].tolist()}
            for variant, column in differences.items()
        ]
    return rows


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--datasets", nargs="+", default=list(PROTOCOLS), choices=PROTOCOLS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for dataset in arguments.datasets:
        if dataset not in load_results("graph"):
            save_result(
                "graph",
                dataset,
                compare_variants({name: rank_validation_queries(arguments, dataset, name) for name in VARIANTS}),
            )
