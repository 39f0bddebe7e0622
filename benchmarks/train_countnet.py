"""Pretrain CountNet on a directory of logs, and write its weights to --output.

Protocol: training starts from --initial_weights. Each round samples queries from random augmentations of the logs into
a replay buffer, and trains on random batches of the buffer. On check-in logs with times, most of the label is the
distribution that the weights of release 0.5.0 predict, which preserves their accuracy there.

A log's source is the first word of its file name. To select a recipe, exclude whole sources with --leave_out, and
evaluate the weights on them with `any_log.py`. These two stages produced the pretrained weights:

    python benchmarks/train_countnet.py LOG_DIRECTORY --output first.safetensors --leave_out brightkite flickr
        --rounds 8 --learning_rate 0.0015 --teacher_decay 0.2 --tour_share 0.16 --date_share 0.3
    python benchmarks/train_countnet.py LOG_DIRECTORY --output FILE --initial_weights first.safetensors --seed 1
"""

import argparse
import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import safetensors.torch
import torch
from augmentation import augment_log, encode_log
from common import ROOT, create_parser
from torch.nn import functional

from recbole_stgcan.candidates.extraction import apply_log_transform, build_query_arrays, extract_countnet_counts
from recbole_stgcan.data.interactions import Split
from recbole_stgcan.data.queries import QueryBatch
from recbole_stgcan.dataset_prep.build import convert_in_memory
from recbole_stgcan.dataset_prep.options import PrepareOptions
from recbole_stgcan.features.schema import COUNTNET_FEATURES, COUNTNET_QUERY_FEATURES
from recbole_stgcan.index.eligibility import Eligibility
from recbole_stgcan.index.interaction_index import get_index_view
from recbole_stgcan.layers.count_network import CountNetwork

HYPERPARAMETERS = {
    "rounds": 30,
    "steps_per_round": 400,
    "learning_rate": 0.002,
    "teacher_decay": 0.05,  # decoupled weight decay toward the teacher's weights, in place of decay toward zero
    "tour_share": 0.25,
    "date_share": 0.33,
    "teacher_weight": 0.8,
    "seed": 0,
}
# The share of the queries from each source. Only Foursquare's logs have both categories and long histories.
SOURCE_SHARES = {"foursquare": 0.44, "gowalla": 0.32, "brightkite": 0.16, "flickr": 0.08}
TEACHER_WEIGHTS_PATH = ROOT / "tests" / "released" / "format_4" / "pretrained.safetensors"  # those of release 0.5.0
TEACHER_SOURCES = ("foursquare", "gowalla")  # the sources on which the teacher was trained
MAX_HISTORY_LENGTH = 500
BATCH_SIZE = 256
QUERIES_PER_VARIANT = 768
VARIANTS_PER_ROUND = 40
BUFFER_ROUND_COUNT = 6  # the replay buffer holds the examples of this many rounds, in about 3.5 GB
type EncodedLog = tuple[pd.DataFrame, pd.DataFrame]  # Visits and venues.


class Examples(NamedTuple):
    """The arguments of `CountNetwork.forward`, followed by the target distribution [B, C + 1]."""

    features: torch.Tensor
    query_features: torch.Tensor
    is_candidate: torch.Tensor
    labels: torch.Tensor


def load_network(path: Path) -> CountNetwork:
    """Return a network with the weights in the safetensors file `path`."""
    weights = safetensors.torch.load_file(path)
    network = CountNetwork(len(COUNTNET_FEATURES), len(COUNTNET_QUERY_FEATURES), len(weights["first.weight"]))
    network.load_state_dict(weights)
    return network


def sample_examples(eligibility: Eligibility, rng: np.random.Generator) -> Examples:
    """Sample queries with one-hot labels. Of those without a time, 30% see the log up to a time within the gap."""
    visits = eligibility.snapshot.checkins
    rows = np.sort(rng.choice(visits.find_target_rows(Split.TRAIN), QUERIES_PER_VARIANT))
    has_time = rng.random(len(rows)) < 0.5
    elapsed_fraction = rng.random(len(rows)) * (rng.random(len(rows)) < 0.3) * ~has_time
    last_rows = QueryBatch.from_targets(visits, rows, strictly_earlier=True).last_row
    clock_rows = np.where(has_time, rows, last_rows)
    time_s = visits.time_s[clock_rows]
    as_of_s = time_s + (elapsed_fraction * (visits.time_s[rows] - time_s)).astype(int)
    queries = build_query_arrays(last_rows, has_time, time_s, visits.week_s[clock_rows], as_of_s, as_of_s)
    batch = extract_countnet_counts(get_index_view(eligibility, Split.LATER), queries, MAX_HISTORY_LENGTH)
    is_target = batch.venues == visits.venue[rows, None]
    return Examples(
        torch.from_numpy(apply_log_transform(batch.features)).bfloat16(),
        torch.from_numpy(apply_log_transform(batch.query_features)),
        torch.from_numpy(batch.venues > 0),
        torch.from_numpy(np.c_[is_target, ~is_target.any(1)]).float(),
    )


def compute_sampling_probabilities(logs: dict[str, EncodedLog]) -> np.ndarray:
    """Return each log's probability: a part of its source's share, proportional to the square root of its size."""
    sources = pd.Series([name.partition("_")[0] for name in logs])
    root_sizes = pd.Series([len(visits) ** 0.5 for visits, _ in logs.values()])
    weights = sources.map(SOURCE_SHARES) * root_sizes / root_sizes.groupby(sources).transform("sum")
    return (weights / weights.sum()).to_numpy()


def iterate_variants(logs: dict[str, EncodedLog], arguments: argparse.Namespace) -> Iterator[Examples]:
    """Yield the examples of one random augmentation of a random log after another."""
    rng = np.random.default_rng(arguments.seed)
    probabilities = compute_sampling_probabilities(logs)
    teacher = load_network(TEACHER_WEIGHTS_PATH)
    while True:
        name = rng.choice(list(logs), p=probabilities)
        has_tours = rng.random() < arguments.tour_share
        has_dates = rng.random() < arguments.date_share
        examples = sample_examples(augment_log(*logs[name], rng, has_tours, has_dates), rng)
        if name.startswith(TEACHER_SOURCES) and not has_tours and not has_dates:
            with torch.no_grad():
                predictions = teacher(examples.features.float(), examples.query_features, examples.is_candidate)
            examples.labels.lerp_(predictions.exp(), arguments.teacher_weight)
        yield examples


def iterate_batches(logs: dict[str, EncodedLog], arguments: argparse.Namespace) -> Iterator[Examples]:
    """Yield random batches of a replay buffer, in which each round replaces the oldest examples."""
    variants = iterate_variants(logs, arguments)
    capacity = BUFFER_ROUND_COUNT * VARIANTS_PER_ROUND * QUERIES_PER_VARIANT
    buffers: list[torch.Tensor] = []
    example_count = 0
    for round_index in range(arguments.rounds):
        print(f"round {round_index + 1} of {arguments.rounds}", flush=True)
        for examples in islice(variants, VARIANTS_PER_ROUND):
            buffers = buffers or [tensor.new_empty(capacity, *tensor.shape[1:]) for tensor in examples]
            for buffer, tensor in zip(buffers, examples, strict=True):
                buffer.narrow(0, example_count % capacity, len(tensor)).copy_(tensor)
            example_count += QUERIES_PER_VARIANT
        for rows in torch.randint(min(example_count, capacity), (arguments.steps_per_round, BATCH_SIZE)):
            yield Examples(*(buffer.index_select(0, rows) for buffer in buffers))


def train_network(logs: dict[str, EncodedLog], arguments: argparse.Namespace) -> CountNetwork:
    """Train a network on `logs` with the hyperparameters in `arguments`."""
    torch.manual_seed(arguments.seed)
    network = load_network(arguments.initial_weights)
    teacher = load_network(TEACHER_WEIGHTS_PATH)
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    step_count = arguments.rounds * arguments.steps_per_round
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, arguments.learning_rate, step_count, pct_start=0.15)
    for *inputs, labels in iterate_batches(logs, arguments):
        with torch.autocast("cpu"):  # Twice as fast on a CPU with bfloat16 instructions.
            log_probabilities = network(*inputs)
        functional.cross_entropy(log_probabilities.float(), labels).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        for parameter, teacher_parameter in zip(network.parameters(), teacher.parameters(), strict=True):
            parameter.data.lerp_(teacher_parameter.data, arguments.teacher_decay * schedule.get_last_lr()[0])
        schedule.step()
    return network


if __name__ == "__main__":
    parser = create_parser(__doc__, has_data_options=False)
    parser.add_argument("logs", type=Path, help="directory of training logs")
    parser.add_argument("--output", type=Path, required=True, help="safetensors file to write")
    parser.add_argument("--leave_out", nargs="+", default=[], choices=SOURCE_SHARES, help="sources to exclude")
    parser.add_argument("--initial_weights", type=Path, default=TEACHER_WEIGHTS_PATH, help="safetensors file")
    for name, default in HYPERPARAMETERS.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logs = {
        path.name.partition(".")[0]: encode_log(convert_in_memory([path], [], PrepareOptions(merge_within_minutes=0)))
        for path in sorted(arguments.logs.iterdir())
        if path.name.partition("_")[0] not in arguments.leave_out
    }
    metadata = {
        "trained_on": ", ".join(logs),
        "hyperparameters": json.dumps({name: vars(arguments)[name] for name in HYPERPARAMETERS}),
    }
    safetensors.torch.save_file(train_network(logs, arguments).state_dict(), arguments.output, metadata)
