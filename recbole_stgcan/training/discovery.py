"""Training of the discovery network: example sampling, optimizer steps, and tuning on one log."""

import logging
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recbole_stgcan.config.model_settings import CountNetSettings
from recbole_stgcan.data.arrays import concatenate_ranges, pack_time_keys
from recbole_stgcan.data.interactions import Split
from recbole_stgcan.data.units import DAY_S
from recbole_stgcan.discovery.extraction import extract_discovery_features
from recbole_stgcan.discovery.network import INTERVAL_BOUNDS_DAYS, load_discovery_weights
from recbole_stgcan.discovery.scorer import DiscoveryScorer
from recbole_stgcan.evaluation.discovery import MIN_HISTORY_LENGTH, build_discovery_tasks
from recbole_stgcan.index.eligibility import Eligibility
from recbole_stgcan.index.interaction_index import get_index_view
from recbole_stgcan.layers.discovery_network import DiscoveryNetwork, compute_discovery_loss

logger = logging.getLogger(__name__)

MAX_DAYS = int(INTERVAL_BOUNDS_DAYS[-1])
PROPOSALS_PER_QUERY = 30
INACTIVE_RATIO = 0.25  # sampled queries without a target, per query with one
SHORT_HISTORY_RATE = 0.3  # the relative sampling rate of histories below MIN_HISTORY_LENGTH
SAMPLED_CANDIDATE_COUNT = 48
SAMPLED_TARGET_COUNT = 16  # the maximum expected number of targets among the sampled candidates
TUNING_QUERY_COUNT = 16_384


class Examples(NamedTuple):
    """Training queries. `compute_discovery_loss` describes the last four fields."""

    features: Tensor  # [B, C, F] float16
    query_features: Tensor  # [B, G + 2F]
    is_candidate: Tensor  # [B, C]
    delay_days: Tensor
    observed_days: Tensor
    query_weights: Tensor
    target_counts: Tensor


def sample_examples(eligibility: Eligibility, end_s: int, query_count: int, rng: np.random.Generator) -> Examples:
    """Sample queries of random users at random times, and label them with the first visits that follow.

    Args:
        eligibility: The log and its policy.
        end_s: No visit at or after this time is read.
        query_count: The maximum number of queries.
        rng: The random number generator.
    """
    checkins = eligibility.snapshot.checkins
    visible = checkins.take_rows(checkins.time_s < end_s)
    size = PROPOSALS_PER_QUERY * query_count if len(visible) else 0
    time_s = rng.choice(visible.time_s, size) + rng.integers(-5 * DAY_S, DAY_S, size)
    user = rng.choice(np.unique(visible.user), size)
    last_row = checkins.sort_keys.searchsorted(pack_time_keys(user, time_s)) - 1
    is_valid = (last_row >= 0) & (checkins.user[last_row] == user) & (time_s <= end_s - DAY_S)
    first_visits = checkins.take_rows(np.sort(checkins.first_visit_rows))
    start = first_visits.sort_keys.searchsorted(pack_time_keys(user, time_s))
    stop = first_visits.sort_keys.searchsorted(pack_time_keys(user, np.minimum(time_s + MAX_DAYS * DAY_S, end_s)))
    is_active = stop > start
    inactive_rate = min(INACTIVE_RATIO * (np.sum(is_valid & is_active) + 1) / (np.sum(is_valid & ~is_active) + 1), 1)
    activity_rates = np.where(is_active, 1, inactive_rate)
    history_rates = np.where(checkins.position[last_row] + 1 < MIN_HISTORY_LENGTH, SHORT_HISTORY_RATE, 1)
    kept = np.flatnonzero(is_valid & (rng.random(size) < activity_rates * history_rates))[:query_count]

    time_s = time_s[kept]
    batch = extract_discovery_features(get_index_view(eligibility, Split.LATER), last_row[kept], time_s, time_s)
    targets = first_visits.take_rows(concatenate_ranges(start[kept], stop[kept]))
    target_query = np.repeat(np.arange(len(kept)), (stop - start)[kept])
    target_days = (targets.time_s - time_s[target_query]) / DAY_S
    target_index, column = np.nonzero(batch.venues[target_query] == targets.venue[:, None])
    delay_days = np.full(batch.venues.shape, np.inf, np.float32)
    delay_days[target_query[target_index], column] = target_days[target_index]
    target_counts = [np.bincount(target_query, target_days < days, len(kept)) for days in INTERVAL_BOUNDS_DAYS[1:]]
    query_weights = 1 / activity_rates[kept]
    return Examples(
        torch.from_numpy(batch.features).half(),
        torch.from_numpy(batch.query_features),
        torch.from_numpy(batch.venues > 0),
        torch.from_numpy(delay_days),
        torch.from_numpy((end_s - time_s) / DAY_S).float(),
        torch.from_numpy(query_weights * len(kept) / max(query_weights.sum(), 1)).float(),
        torch.from_numpy(np.stack(target_counts, 1)).float(),
    )


def run_optimizer_step(
    network: DiscoveryNetwork, optimizer: torch.optim.Optimizer, examples: Examples, rows: Tensor
) -> None:
    """Update `network` on the `rows` of `examples`, with an importance-weighted sample of each query's candidates."""
    delay_days = examples.delay_days[rows]
    is_target = delay_days.isfinite()
    is_negative = examples.is_candidate[rows] & ~is_target
    target_rates = (SAMPLED_TARGET_COUNT / is_target.sum(1, keepdim=True)).clamp(max=1)
    noise = torch.rand(is_target.shape)
    is_sampled_target = is_target & (noise < target_rates)
    columns = (noise + 2 * is_negative + 4 * is_sampled_target).topk(SAMPLED_CANDIDATE_COUNT, sorted=False).indices
    is_sampled_negative = is_negative.gather(1, columns)
    negative_weights = is_negative.sum(1, keepdim=True) / is_sampled_negative.sum(1, keepdim=True).clamp(min=1)
    compute_discovery_loss(
        network(examples.features[rows[:, None], columns].float(), examples.query_features[rows]),
        delay_days.gather(1, columns),
        is_sampled_negative * negative_weights + is_sampled_target.gather(1, columns) / target_rates,
        examples.observed_days[rows],
        examples.query_weights[rows],
        examples.target_counts[rows],
    ).backward()
    torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def export_weights(network: DiscoveryNetwork) -> dict[str, np.ndarray]:
    """Return a copy of the weights for `DiscoveryScorer`."""
    return {name: tensor.numpy().copy() for name, tensor in network.state_dict().items()}


def tune_discovery(eligibility: Eligibility, settings: CountNetSettings, within_days: int) -> dict[str, np.ndarray]:
    """Fine-tune the pretrained weights on one log, without reading the test period of `evaluate_discovery`.

    Args:
        eligibility: The log and its policy.
        settings: The seed, `epochs`, `train_batch_size`, `learning_rate` and `weight_decay`.
        within_days: The length of the validation period, and of the test period that follows it.

    Returns:
        The weights of the epoch with the best validation recall, or the pretrained weights if none is better.

    Raises:
        UserError: If the test period has no query.
    """
    valid, _ = build_discovery_tasks(eligibility, within_days)
    checkpoints = [load_discovery_weights()]
    if not settings.epochs or not len(valid.query_users):
        return checkpoints[0]
    query_count = min(TUNING_QUERY_COUNT, len(eligibility.snapshot.checkins))
    examples = sample_examples(eligibility, valid.cutoff_s, query_count, np.random.default_rng(settings.seed))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        network = DiscoveryNetwork(len(checkpoints[0]["hidden.weight"]))
        network.load_state_dict({name: torch.from_numpy(array) for name, array in checkpoints[0].items()})
        optimizer = torch.optim.AdamW(network.parameters(), settings.learning_rate, weight_decay=settings.weight_decay)
        for _ in range(settings.epochs if len(examples.features) else 0):
            for rows in torch.randperm(len(examples.features)).split(settings.train_batch_size):
                run_optimizer_step(network, optimizer, examples, rows)
            checkpoints.append(export_weights(network))
    users = valid.query_users
    scorers = (DiscoveryScorer(settings, weights, within_days, settings.threads) for weights in checkpoints)
    recalls = [valid.compute_recalls(valid.recommend_with_scorer(scorer, users)[0]).mean() for scorer in scorers]
    logger.info("Discovery: validation recall@10 by epoch, from 0: %s", ", ".join(f"{value:.4f}" for value in recalls))
    return checkpoints[np.argmax(recalls)]
