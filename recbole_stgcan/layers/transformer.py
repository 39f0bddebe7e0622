"""The post-norm Transformer encoder layer of GeoSAN, GETNext and ROTAN."""

from torch import Tensor, nn

from recbole_stgcan.layers.basics import Dropout


def build_feed_forward(size: int, inner_size: int, dropout: float) -> nn.Module:
    """Return a position-wise network `size` → `inner_size` → `size`, with ReLU and with dropout after each layer."""
    return nn.Sequential(
        nn.Linear(size, inner_size), nn.ReLU(), Dropout(dropout), nn.Linear(inner_size, size), Dropout(dropout)
    )


class PostNormLayer(nn.Module):
    """Multi-head self-attention and a feed-forward network, each with a residual connection and then layer norm.

    Args:
        size: The input and output size E, a multiple of `head_count`.
        inner_size: The hidden size of the feed-forward network.
        head_count: The number of attention heads.
        dropout: The dropout probability.
        is_causal: Whether a step attends only to itself and to earlier steps.

    Attributes:
        project: The joint query, key and value projection.
        merge: The output projection of the attention.
    """

    def __init__(self, size: int, inner_size: int, head_count: int, dropout: float, is_causal: bool) -> None:
        super().__init__()
        self.head_count = head_count
        self.is_causal = is_causal
        self.project = nn.Linear(size, 3 * size)
        self.merge = nn.Sequential(nn.Linear(size, size), Dropout(dropout))
        self.feed_forward = build_feed_forward(size, inner_size, dropout)
        self.first_norm = nn.LayerNorm(size)
        self.second_norm = nn.LayerNorm(size)

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the outputs [B, M, E] for `inputs` [B, M, E]."""
        query, key, value = self.project(inputs).unflatten(2, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=self.is_causal)
        hidden = self.first_norm(inputs + self.merge(attended.transpose(1, 2).flatten(2)))
        return self.second_norm(hidden + self.feed_forward(hidden))
