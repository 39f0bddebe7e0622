"""Batched scoring for the paper's three baselines from RecBole: one matrix operation per batch of queries.

RecBole's own full ranking copies every venue's embedding for each query. The contract tests check these scorers
against the models' `predict`.
"""

from collections.abc import Callable
from typing import Any

import torch
from recbole.data.interaction import Interaction
from torch import Tensor

# Maps B queries and venue rows [C] to scores [B, C]. It may cache tensors, so it is valid for one set of weights.
type BatchScorer = Callable[[Interaction, Tensor], Tensor]


def _create_bpr_scorer(model: Any) -> BatchScorer:
    """Score by the dot product of the user and venue embeddings."""
    return lambda queries, venues: model.user_embedding(queries["user_id"]) @ model.item_embedding(venues).T


def _create_transrec_scorer(model: Any) -> BatchScorer:
    """Score by the venue's bias minus its distance from the translated last venue."""

    def score_venues(queries: Interaction, venues: Tensor) -> Tensor:
        translated = model(queries["user_id"], queries["item_id_list"], queries["item_length"])
        return model.bias(venues).T - torch.cdist(translated, model.item_embedding(venues))

    return score_venues


def _create_kgcn_scorer(model: Any) -> BatchScorer | None:
    """Score by dot product if there is one relation: KGCN's venue embeddings are then the same for every user."""
    if model.n_relations > 2:  # The count includes the padding relation.
        return None

    def embed_venues(venues: Tensor) -> Tensor:
        return model(torch.zeros_like(venues), venues)[1]

    if model.training:
        return lambda queries, venues: model.user_embedding(queries["user_id"]) @ embed_venues(venues).T
    all_venues = torch.arange(model.n_items, device=model.user_embedding.weight.device)
    embeddings = torch.cat([embed_venues(chunk) for chunk in all_venues.split(4096)])
    return lambda queries, venues: model.user_embedding(queries["user_id"]) @ embeddings.index_select(0, venues).T


BATCH_SCORER_FACTORIES: dict[str, Callable[[Any], BatchScorer | None]] = {
    "BPR": _create_bpr_scorer,
    "TransRec": _create_transrec_scorer,
    "KGCN": _create_kgcn_scorer,
}
