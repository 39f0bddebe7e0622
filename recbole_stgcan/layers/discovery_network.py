"""The discovery network and its loss in torch, for training. `discovery/network.py` runs the same weights in NumPy."""

import torch
from torch import Tensor, nn

from recbole_stgcan.discovery.features import FEATURE_COUNT, MEAN_FEATURE_COLUMNS, QUERY_FEATURE_COUNT
from recbole_stgcan.discovery.network import INTERVAL_BOUNDS_DAYS, MAX_LOG_HAZARD

CONTEXT_WIDTH = 32
CONTEXT_DROPOUT = 0.1
INITIAL_LOG_HAZARD = -9.0
SURVIVAL_LOSS_WEIGHT = 0.1


class DiscoveryNetwork(nn.Module):
    """One hidden layer of `width` units on each candidate, which the query shifts and scales, plus a user's rate."""

    def __init__(self, width: int) -> None:
        super().__init__()
        interval_count = len(INTERVAL_BOUNDS_DAYS) - 1
        context_size = QUERY_FEATURE_COUNT + 2 * FEATURE_COUNT  # followed by the candidates' mean and maximum features
        self.context = nn.Linear(context_size, CONTEXT_WIDTH)
        self.modulation = nn.Linear(CONTEXT_WIDTH, 2 * width)
        self.hidden = nn.Linear(FEATURE_COUNT, width)
        self.output = nn.Linear(width, interval_count, bias=False)
        self.linear = nn.Linear(FEATURE_COUNT, 1, bias=False)
        self.activity = nn.Linear(context_size, CONTEXT_WIDTH)
        self.activity_output = nn.Linear(CONTEXT_WIDTH, interval_count)
        nn.init.zeros_(self.modulation.weight)
        nn.init.zeros_(self.linear.weight)
        nn.init.constant_(self.activity_output.bias, INITIAL_LOG_HAZARD)

    def forward(self, features: Tensor, query_features: Tensor) -> Tensor:
        """Return the log-hazards [B, C, intervals] for `features` [B, C, F] and `query_features` [B, G]."""
        features = features - query_features[:, None, MEAN_FEATURE_COLUMNS]
        context = self.context(nn.functional.dropout(query_features, CONTEXT_DROPOUT, self.training)).relu()
        shift, gain = self.modulation(context)[:, None].chunk(2, -1)
        hidden = (self.hidden(features) + shift).relu_()
        activity = self.activity_output(self.activity(query_features).relu())
        return hidden @ (self.output.weight * (1 + gain)).mT + self.linear(features) + activity[:, None]


def compute_discovery_loss(
    log_hazards: Tensor,
    delay_days: Tensor,
    candidate_weights: Tensor,
    observed_days: Tensor,
    query_weights: Tensor,
    target_counts: Tensor,
) -> Tensor:
    """Return a ranking loss over all targets of each query, plus the survival loss that calibrates the hazards.

    Args:
        log_hazards: [B, C, intervals] the network's output.
        delay_days: [B, C] the time until the first visit, or infinity if none was observed.
        candidate_weights: [B, C] the inverse of each candidate's sampling probability, or 0 for padding.
        observed_days: [B] the time after which the log ends, which censors the delays.
        query_weights: [B] the inverse of each query's relative sampling probability.
        target_counts: [B, intervals] the user's number of first visits until the end of each interval.
    """
    bounds = torch.from_numpy(INTERVAL_BOUNDS_DAYS)[:, None]
    log_hazards = log_hazards.transpose(1, 2).contiguous().clamp(max=MAX_LOG_HAZARD)
    delay_days = delay_days[:, None]
    exposures = (delay_days.minimum(observed_days[:, None, None]).minimum(bounds[1:]) - bounds[:-1]).clamp(min=0)
    visits = ((delay_days >= bounds[:-1]) & (delay_days < bounds[1:])) * candidate_weights[:, None]
    expected_counts = (log_hazards.exp() * exposures * candidate_weights[:, None]).sum(2)
    visit_counts = visits.sum(2)
    log_likelihoods = (visits * log_hazards).sum(2)
    survival_loss = ((expected_counts - log_likelihoods).sum(1) * query_weights).mean()
    # Recall weights all users equally, so each target of a user with many targets counts less.
    target_weights = target_counts.clamp(min=1).rsqrt()
    cross_entropies = visit_counts * (expected_counts + 1e-20).log() - log_likelihoods
    ranking_loss = (cross_entropies * target_weights).sum() / (visit_counts * target_weights).sum().clamp(min=1)
    return ranking_loss + SURVIVAL_LOSS_WEIGHT * survival_loss
