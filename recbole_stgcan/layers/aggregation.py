"""Graph convolution over a tree of temporal neighbors."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from recbole_stgcan.layers.basics import mask_logits

# Each function builds a layer's input from a node's vector and the weighted sum of its neighbors' vectors.
AGGREGATORS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "concat": lambda node, pooled: torch.cat([node, pooled], -1),
    "neighbor": lambda node, pooled: pooled,
}


def compute_neighbor_weights(logits: Tensor, is_present: Tensor) -> Tensor:
    """Return the softmax of `logits` [..., K] over the neighbors that are present, or zeros if none is."""
    return (logits + mask_logits(is_present)).softmax(-1) * is_present


class NeighborAggregation(nn.Module):
    """Gated residual graph convolution.

    With the `sum` aggregator, for d = 1..depth:
    r^d = r^(d-1) + gate · tanh(W_d (r^(d-1) + Σ_k weight_k · r^(d-1) of neighbor k) + b_d).

    Args:
        size: The embedding size E.
        depth: The number of hops.
        aggregator: A key of `AGGREGATORS`.
    """

    def __init__(self, size: int, depth: int, aggregator: str) -> None:
        super().__init__()
        self.aggregator = aggregator
        self.layers = nn.ModuleList(nn.Linear(2 * size if aggregator == "concat" else size, size) for _ in range(depth))
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, levels: list[Tensor], weights: list[Tensor]) -> Tensor:
        """Aggregate a tree into its root.

        Args:
            levels: The vectors of each level. `levels[d]` is [..., K, ..., K, E], with d neighbor axes.
            weights: `weights[d]` [..., K, ..., K] holds the weights of the nodes in `levels[d + 1]`.

        Returns:
            The root vectors [..., E].
        """
        combine = AGGREGATORS[self.aggregator]
        for layer in self.layers:
            levels = [
                node + self.gate * layer(combine(node, (weight[..., None] * neighbors).sum(-2))).tanh()
                for node, neighbors, weight in zip(levels, levels[1:], weights, strict=False)
            ]
        return levels[0]
