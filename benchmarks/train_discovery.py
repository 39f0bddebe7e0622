"""Train the pretrained weights of discovery on a directory of logs.

Protocol: queries are sampled from each log and from random variants of it. With --leave_out, the logs whose names
contain one of its words are held out with their share of the queries, and no weights are written. Each held-out log is
evaluated on the 30 days after 70% of its earlier visits, because several logs have almost no visits at their end.

    python benchmarks/train_discovery.py DIRECTORY_OF_LOGS [--leave_out foursquare]
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from common import create_parser, save_result

from recbole_stgcan.config.registry import build_settings
from recbole_stgcan.data.arrays import compute_run_positions
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.data.interactions import InteractionLog
from recbole_stgcan.data.snapshot import Snapshot
from recbole_stgcan.data.units import DAY_S
from recbole_stgcan.dataset_prep.options import PrepareOptions
from recbole_stgcan.discovery.scorer import DiscoveryScorer
from recbole_stgcan.evaluation.discovery import evaluate_discovery, find_log_end
from recbole_stgcan.files import get_properties_directory
from recbole_stgcan.index.eligibility import Eligibility
from recbole_stgcan.index.policy import EligibilityPolicy
from recbole_stgcan.layers.discovery_network import DiscoveryNetwork
from recbole_stgcan.storage.pretrained import load_dataset_from_source
from recbole_stgcan.training.discovery import Examples, export_weights, run_optimizer_step, sample_examples

HYPERPARAMETERS = {
    "queries": 100_000,
    "steps": 2000,
    "width": 64,
    "learning_rate": 0.01,
    "weight_decay": 0.1,
    "seed": 0,
}
BATCH_SIZE = 256
WITHIN_DAYS = 30
CUTOFF_QUANTILE = 0.7
QUERIES_PER_VARIANT = 1000
MIN_ROW_COUNT = 3000
# The dates of the "weeks" logs are artificial, and a Flickr log has too few venues to rank.
SKIPPED_LOGS = ("weeks", "flickr")
# The share of the queries from each source. Brightkite's log has few venues and first visits.
SOURCE_SHARES = {"foursquare": 0.45, "gowalla": 0.52, "brightkite": 0.03}


def build_snapshot(dataset: Dataset, is_kept: np.ndarray, distance_scale: float = 1) -> Snapshot:
    """Return the visits of `dataset` at which `is_kept` is true, with all distances multiplied by `distance_scale`."""
    checkins = dataset.checkins.take_rows(is_kept)
    checkins = replace(checkins, position=compute_run_positions(checkins.user).astype(np.int32))
    venue_table = replace(dataset.venue_table)
    venue_table.point_km = dataset.venue_table.point_km * distance_scale
    return Snapshot(venue_table, InteractionLog(dataset.log.users, checkins, checkins), True)


def augment_dataset(dataset: Dataset, rng: np.random.Generator) -> Eligibility:
    """Return a variant of `dataset` with random subsampling, frequency filter, distance scale and policy."""
    checkins = dataset.checkins
    is_kept = rng.random(len(checkins)) < rng.choice([1, 1, 1, 0.6, 0.3])
    is_kept &= (rng.random(len(dataset.log.users)) < rng.choice([1, 1, 1, 0.5]))[checkins.user]
    if rng.random() < 0.25:
        for column in (checkins.venue, checkins.user):
            is_kept &= np.bincount(column, is_kept)[column] >= 10
    snapshot = build_snapshot(dataset, is_kept | (is_kept.sum() < MIN_ROW_COUNT), np.exp(rng.uniform(-1, 0.3)))
    return Eligibility.from_policy(snapshot, EligibilityPolicy(int(rng.choice([1, 3, 3]))))


def build_examples(datasets: dict[str, Dataset], query_count: int, rng: np.random.Generator) -> Examples:
    """Sample about `query_count` queries. Within a source, a log's share grows with its number of first visits."""
    parts = []
    for source, share in SOURCE_SHARES.items():
        logs = [dataset for name, dataset in datasets.items() if name.startswith(source)]
        sizes = np.array([len(dataset.checkins.first_visit_rows) for dataset in logs]) ** 0.6
        for dataset, size in zip(logs, sizes, strict=True):
            for _ in range(round(query_count * share * size / sizes.sum() / QUERIES_PER_VARIANT)):
                variant = augment_dataset(dataset, rng)
                parts.append(sample_examples(variant, find_log_end(dataset.checkins), QUERIES_PER_VARIANT, rng))
    return Examples(*map(torch.cat, zip(*parts, strict=True)))


def train_network(examples: Examples, arguments: argparse.Namespace) -> dict[str, np.ndarray]:
    """Train a new network with a one-cycle schedule, and return its weights."""
    torch.manual_seed(arguments.seed)
    network = DiscoveryNetwork(arguments.width)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=arguments.weight_decay, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, arguments.learning_rate, arguments.steps, pct_start=0.1)
    for _ in range(arguments.steps):
        run_optimizer_step(network, optimizer, examples, torch.randint(len(examples.features), (BATCH_SIZE,)))
        schedule.step()
    return export_weights(network)


def main() -> None:
    """Train, and then either evaluate on the held-out logs or write the weights."""
    parser = create_parser(__doc__, has_data_options=False)
    parser.add_argument("logs", type=Path, help="directory of logs, each named SOURCE_NAME.csv.gz")
    parser.add_argument("--leave_out", nargs="+", default=[], help="substrings of the held-out logs' names")
    weights_path = get_properties_directory() / "model" / "CountNetDiscovery.safetensors"
    parser.add_argument("--output", type=Path, default=weights_path)
    for name, default in HYPERPARAMETERS.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    datasets = {
        path.name.split(".")[0]: load_dataset_from_source(path, None, PrepareOptions(), for_serving=True)
        for path in sorted(arguments.logs.iterdir())
        if not any(word in path.name for word in SKIPPED_LOGS)
    }
    held_out = {
        name: datasets.pop(name) for name in list(datasets) if any(word in name for word in arguments.leave_out)
    }
    if arguments.leave_out and not (held_out and datasets):
        parser.error(f"--leave_out={arguments.leave_out} must match at least one log, and not all logs.")
    examples = build_examples(datasets, arguments.queries, np.random.default_rng(arguments.seed))
    weights = train_network(examples, arguments)
    settings = build_settings("CountNet", {})
    for name, dataset in held_out.items():
        time_s = dataset.checkins.time_s
        period_s = WITHIN_DAYS * DAY_S
        end_s = np.quantile(time_s[time_s <= find_log_end(dataset.checkins) - period_s], CUTOFF_QUANTILE) + period_s
        snapshot = build_snapshot(dataset, time_s <= end_s)
        eligibility = Eligibility.from_policy(snapshot, EligibilityPolicy.from_settings(settings))
        summary, _ = evaluate_discovery(eligibility, DiscoveryScorer(settings, weights, WITHIN_DAYS, 1))  # type: ignore[arg-type]
        print(name, {key: summary[key]["recall@10"] for key in ("test", "ease", "popular")})
        options = {key: vars(arguments)[key] for key in ("leave_out", *HYPERPARAMETERS)}
        save_result("discovery_selection", name, summary | {"options": options})
    if not held_out:
        safetensors.numpy.save_file(weights, arguments.output, {"trained_on": ", ".join(datasets)})


if __name__ == "__main__":
    main()
