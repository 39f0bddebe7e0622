"""CountNet's network in torch, for training. It reads counts and no ids, so its weights apply to any city."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from recbole_stgcan.layers.basics import compute_inner_products, mask_logits

CONTEXT_SIZE = 96


class CountNetwork(nn.Module):
    """Two layers on each candidate, which the query's context shifts and reads out.

    The attribute names are keys of the stored weights: `context` encodes the query; `first` and `second` are the
    candidate layers; `first_use` and `second_use` project the context to each layer's shift and readout vector; and
    `outlook` combines the context with the pooled first layer. `countnet/network.py` has the same pass in NumPy.

    Args:
        feature_count: The number of features of a candidate.
        query_feature_count: The number of features of a query.
        width: The size of the candidate layers.
    """

    def __init__(self, feature_count: int, query_feature_count: int, width: int) -> None:
        super().__init__()
        self.width = width
        self.context = nn.Sequential(nn.Linear(query_feature_count, CONTEXT_SIZE), nn.SiLU())
        self.first = nn.Linear(feature_count, width, bias=False)
        self.second = nn.Linear(width, width, bias=False)
        self.first_use = nn.Linear(CONTEXT_SIZE, 2 * width)
        self.outlook = nn.Sequential(nn.Linear(CONTEXT_SIZE + 2 * width + 1, CONTEXT_SIZE), nn.SiLU())
        self.second_use = nn.Linear(CONTEXT_SIZE, 2 * width + 1)

    def forward(self, features: Tensor, query_features: Tensor, is_candidate: Tensor) -> Tensor:
        """Return log-probabilities [B, C + 1] for `features` [B, C, F]. The last is that of any other venue."""
        context = self.context(query_features)
        mask = mask_logits(is_candidate)
        hidden, logits = self._apply_layer(self.first, features, self.first_use(context))
        logits = logits + mask
        # The candidates are pooled twice: weighted by their first logits, and uniformly.
        pooled = (torch.stack([logits, mask], 1).softmax(-1) @ hidden).flatten(1)
        log_total = logits.logsumexp(-1, keepdim=True).clip(min=-20)
        modulation = self.second_use(self.outlook(torch.cat([context, pooled, log_total / 4], 1)))
        logits = torch.cat([logits + self._apply_layer(self.second, hidden, modulation)[1], modulation[:, -1:]], 1)
        return logits - logits.logsumexp(-1, keepdim=True)

    def _apply_layer(self, layer: nn.Linear, inputs: Tensor, modulation: Tensor) -> tuple[Tensor, Tensor]:
        """Return the layer's activations [B, C, width], and the logits [B, C] that `modulation` reads out of them."""
        hidden = layer(inputs).add_(modulation[:, None, : self.width]).relu_()
        return hidden, compute_inner_products(
            modulation[:, None, self.width : 2 * self.width] * self.width**-0.5, hidden
        )[:, 0]


def compute_candidate_loss(log_probabilities: Tensor, candidates: Tensor, targets: Tensor) -> Tensor:
    """Return the cross-entropy. A target outside `candidates` [B, C] is not added to them: its class is the last."""
    is_target = functional.pad(candidates == targets[:, None], (0, 1), value=True)
    return -log_probabilities.gather(1, is_target.max(1, keepdim=True).indices).mean()
