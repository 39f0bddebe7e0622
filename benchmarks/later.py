"""Measure whether the test metrics that training reports predict the accuracy on later visits.

Protocol: train on the first 90% of a log by time, with default settings and one thread, and replay the last 10%.

    python benchmarks/later.py --sources DIR
"""

import shutil
from pathlib import Path
from typing import Any

import pandas as pd
from common import DATASETS, UNFILTERED_DATASETS, create_parser, save_result

import recbole_stgcan
from recbole_stgcan.dataset_prep.atomic import read_atomic_files

VARIANTS: dict[str, dict[str, Any]] = {
    "CountNet, as shipped": {"model": "CountNet", "epochs": 0},
    "STGCAN": {"model": "STGCAN"},
}
SAVED_KEYS = ("run_test", "test", "habit", "reach", "queries")


def read_log(dataset: str, source: Path, data_path: str) -> pd.DataFrame:
    """Return the visits of `source` with their venue attributes, without merging consecutive visits."""
    directory = recbole_stgcan.prepare(f"{dataset}_rows", source=source, data_path=data_path, merge_within_minutes=0)
    files = read_atomic_files(directory)
    log = files.inter.merge(files.gps)
    return log if files.item is None else log.merge(files.item)


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--datasets", nargs="+", default=UNFILTERED_DATASETS)
    parser.add_argument("--variants", nargs="+", default=list(VARIANTS), choices=VARIANTS)
    arguments = parser.parse_args()
    data_path = str(arguments.work / "dataset")
    for dataset in arguments.datasets:
        log = read_log(dataset, arguments.sources / DATASETS[dataset][0], data_path)
        is_replayed = log["timestamp"] >= log["timestamp"].quantile(0.9)
        output_directory = arguments.work / "later" / dataset
        options = {"dataset": f"{dataset}_first", "source": log[~is_replayed], "data_path": data_path}
        for label in arguments.variants:
            shutil.rmtree(output_directory, ignore_errors=True)
            run = recbole_stgcan.train(**VARIANTS[label], **options, threads=1, output=output_directory)
            result = recbole_stgcan.evaluate(run.folder, later=log[is_replayed])
            save_result("later", f"{dataset}/{label}", {key: result[key] for key in SAVED_KEYS})
