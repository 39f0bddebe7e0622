"""Compare CountNet's pretrained weights with those of release 0.5.0 and with the best simple rule, on any logs.

Protocol: that of `evaluate --source`, with the time given and hidden, on each log as it is and with its times truncated
to local dates. The rule is selected on the validation queries. `candidate_recall` is the share of the test set's first
visits that are among CountNet's candidates, and `eligible_share` is its upper bound. `in_training_data_of`
names the weights that were trained on the log, so that their MRR on it is not a held-out result. The saved results
have `--max_queries 10000` for the held-out logs, and 3000 for the training logs.

    python benchmarks/any_log.py LOG... [--weights NAME=FILE...]
"""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.numpy
import torch
from common import create_parser, save_result
from train_countnet import TEACHER_WEIGHTS_PATH

from recbole_stgcan.countnet.scorer import CountNetScorer, extract_countnet_features
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.data.interactions import Split
from recbole_stgcan.data.units import DAY_S
from recbole_stgcan.dataset_prep.options import PrepareOptions
from recbole_stgcan.evaluation.evaluation_set import EvaluationSet, build_protocol_eligibility
from recbole_stgcan.evaluation.simple_rules import rank_with_rule, select_best_rule
from recbole_stgcan.files import get_properties_directory
from recbole_stgcan.ranking.pipeline import Pipeline
from recbole_stgcan.storage.pretrained import build_pretrained_settings, load_dataset_from_source

DEFAULT_WEIGHTS = [
    f"0.5.0={TEACHER_WEIGHTS_PATH}",
    f"pretrained={get_properties_directory() / 'model' / 'CountNet.safetensors'}",
]
MAX_RECALL_QUERIES = 3000
type Weights = Mapping[str, np.ndarray]


def build_date_log(dataset: Dataset) -> pd.DataFrame:
    """Return the visits of `dataset` as a log that has local dates and no time of day."""
    visits = dataset.checkins
    venues = dataset.venue_table
    log = pd.DataFrame(
        {
            "user": dataset.log.users.id_by_index[visits.user],
            "venue": venues.ids.id_by_index[visits.venue],
            "date": pd.to_datetime((visits.time_s + 60 * visits.offset_min.astype(int)) // DAY_S, unit="D"),
            "latitude": venues.latitude[visits.venue],
            "longitude": venues.longitude[visits.venue],
        }
    )
    if venues.category.any():
        log["category"] = venues.categories.id_by_index[venues.category[visits.venue]]
    return log.drop_duplicates()


def compute_candidate_recall(test: EvaluationSet, pipeline: Pipeline) -> dict[str, float]:
    """Return the shares of the first visits in `test` that are candidates, and that are eligible."""
    test = test.subsample(MAX_RECALL_QUERIES)
    settings: Any = pipeline.scorer.settings
    candidates = extract_countnet_features(settings, pipeline.build_sequences(test.queries), test.eligibility).venues
    is_first = ~test.eligibility.snapshot.checkins.has_visited(test.queries.last_row, test.target_venues)
    return {
        "candidate_recall": round((candidates == test.target_venues[:, None]).any(1)[is_first].mean(), 4),
        "eligible_share": round(test.compute_target_eligibility(settings.target_time)[is_first].mean(), 4),
    }


def evaluate_dataset(dataset: Dataset, weights: dict[str, Weights], max_query_count: int) -> dict[str, Any]:
    """Return the test MRR of the best rule and of each of `weights`, with the time "given" and "hidden"."""
    results = {}
    settings: Any = build_pretrained_settings(None, {"show_progress": False})
    eligibility = build_protocol_eligibility(dataset, settings)
    valid = EvaluationSet.from_split(eligibility, Split.VALID)
    test = EvaluationSet.from_split(eligibility, Split.TEST).subsample(max_query_count)
    for mode in ("given", "hidden"):
        settings = settings.replace(target_time=mode == "given")
        rule = select_best_rule(valid, settings, dataset)
        ranks = {"rule": rank_with_rule(rule, test, settings, dataset)}
        for name, arrays in weights.items():
            pipeline = Pipeline(CountNetScorer(settings, arrays, 1), eligibility, Split.TEST)
            ranks[name] = pipeline.rank_targets(test.queries, test.target_venues).rank
        mrr = {name: round(float(np.mean(1 / rank)), 4) for name, rank in ranks.items()}
        results[mode] = {"queries": len(test), "rule": rule, "mrr": mrr} | compute_candidate_recall(test, pipeline)
    return results


def read_training_log_names(weights_path: str) -> list[str]:
    """Return the names of the logs that `train_countnet.py` recorded in the file `weights_path`."""
    with safetensors.safe_open(weights_path, "numpy") as weights_file:
        return weights_file.metadata()["trained_on"].split(", ")


def evaluate_log(path: Path, weights_paths: dict[str, str], arguments: argparse.Namespace) -> None:
    """Evaluate the log at `path` with its times and with dates, and print and save the results."""
    log_name = path.name.partition(".")[0]
    weights: dict[str, Weights] = {name: safetensors.numpy.load_file(file) for name, file in weights_paths.items()}
    trained_names = [name for name, file in weights_paths.items() if log_name in read_training_log_names(file)]
    dataset = load_dataset_from_source(path, None, PrepareOptions(), for_serving=False)
    for resolution in ("times", "dates"):
        key = f"{log_name}/{resolution}"
        if resolution == "dates":
            dataset = load_dataset_from_source(build_date_log(dataset), None, PrepareOptions(), for_serving=False)
        results = evaluate_dataset(dataset, weights, arguments.max_queries) | {"in_training_data_of": trained_names}
        print(key, results, flush=True)
        save_result(arguments.benchmark, key, results)


if __name__ == "__main__":
    parser = create_parser(__doc__, has_data_options=False)
    parser.add_argument("logs", type=Path, nargs="+", help="log files")
    parser.add_argument("--weights", nargs="+", default=DEFAULT_WEIGHTS, help="NAME=FILE pairs")
    parser.add_argument("--max_queries", type=int, default=100_000, help="maximum number of test queries per log")
    parser.add_argument("--benchmark", default="any_log", help="name of the file in benchmarks/results/")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    paths_by_name = dict(pair.split("=", 1) for pair in arguments.weights)
    for log_path in arguments.logs:
        evaluate_log(log_path, paths_by_name, arguments)
