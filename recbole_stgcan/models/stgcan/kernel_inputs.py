"""Conversion of STGCAN's weights and batches to the arguments of the CPU kernels."""

import math
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from recbole.data.interaction import Interaction
from torch import Tensor, nn

from recbole_stgcan.data.units import DAY_S, HOUR_S
from recbole_stgcan.layers.kernels.arguments import EncoderBatch
from recbole_stgcan.layers.lookups import Lookup, LookupSum, convert_to_array

if TYPE_CHECKING:
    from recbole_stgcan.models.stgcan.model import STGCAN

# The batch entries that are the first fields of `EncoderBatch`.
BATCH_KEYS = (
    *("item_length", "item_id_list", "past_s", "query_s", "past_week_s", "query_week_s", "visited_index"),
    *("nearby_0", "nearby_index", "nearby_age_s_0"),
)


def build_encoder_batch(model: STGCAN, batch: Interaction) -> EncoderBatch:
    """Return the encoder's constant inputs. In training, the dropout noise is seeded by torch's generator."""
    shape = (len(batch), 2, batch["item_id_list"].shape[1], model.settings.embedding_size)
    probability = float(model.settings.dropout_prob if model.training else 0)
    if probability:
        random_bits = np.random.PCG64(int(torch.randint(1 << 62, ()))).random_raw(math.prod(shape) // 4 + 1)
        noise = random_bits.view(np.uint16)[: math.prod(shape)].reshape(shape)
    else:
        noise = np.zeros(shape, np.uint16)
    arrays = [convert_to_array(batch[key]) for key in BATCH_KEYS]
    return EncoderBatch._make([*arrays, model.scene.snapshot.venue_table.point_km, noise, probability])


def combine_weights(model: STGCAN, user_rows: Tensor) -> list[Tensor]:
    """Return the fields of `SharedWeights` for the embedding rows `user_rows` [B], differentiable in the parameters."""
    slopes = [model.encoder.distance_acceptance, model.encoder.time_acceptance]
    aggregation = model.encoder.user_aggregation
    aggregation_layer = cast(nn.Linear, aggregation.layers[0])
    attention = model.encoder.attention
    scale = model.settings.embedding_size**-0.5
    matrices = [
        aggregation_layer.weight.T,
        attention.query.weight.T @ attention.key.weight * scale,
        attention.value.weight.T,
        model.visit_attention.query.weight.T @ model.visit_attention.key.weight * scale,
        model.location_aggregation.gate * model.last_hop.weight,
    ]
    gate_row = torch.cat([model.pull.weight, torch.zeros(1, 1), model.pull.bias[None]], 1)
    return [
        torch.stack([slope.compute_row_slopes(user_rows) for slope in slopes], 1),
        torch.stack(matrices),
        torch.cat([model.term_weights.build_matrix(), gate_row]).T,
        torch.stack([aggregation_layer.bias, attention.norm.weight, attention.norm.bias]),
        torch.stack([aggregation.gate, model.pull_decay, model.location_weight]),
    ]


def sum_step_embeddings(model: STGCAN, batch: Interaction, user: Tensor) -> list[LookupSum]:
    """Return the fields of `Embeddings`, for the users `user` [B] after dropout."""
    encoder = model.encoder
    venue = batch["item_id_list"]
    user_lookup = Lookup(encoder.users, user[:, None].expand_as(venue))
    age_days = batch["visitor_age_s_0"].numpy().astype(np.float32) / DAY_S
    weights = np.exp(np.exp(-model.settings.neighbour_decay_per_day * age_days)) * (batch["visitor_0"].numpy() > 0)
    weights /= np.maximum(np.einsum("...k->...", weights), 1)[..., None]  # π. A present neighbor's weight is >= 1.
    visit_lookups, query_lookups = model.step_terms.list_lookups(batch)
    if model.categories:
        visit_lookups.append(Lookup(model.categories, venue))
    size = model.settings.embedding_size
    step_lookups = [
        [user_lookup, Lookup(encoder.venues, venue), Lookup(encoder.hours, batch["past_week_s"] // HOUR_S)],
        [user_lookup, Lookup(encoder.users, batch["visitor_0"], weights)],
        visit_lookups,
        [*query_lookups, Lookup(encoder.query_hours, batch["query_week_s"] // HOUR_S)],
    ]
    return [
        *(LookupSum(lookups, (*venue.shape, size)) for lookups in step_lookups),
        LookupSum([Lookup(encoder.venues, batch["nearby_venues"])], (*batch["nearby_venues"].shape, size)),
    ]


def sum_candidate_embeddings(model: STGCAN, candidates: Tensor) -> tuple[LookupSum, LookupSum]:
    """Return the vectors [..., C, E] and the biases [..., C, 1] of `candidates` [..., C]."""
    lookups = [Lookup(table, candidates) for table in (model.encoder.venues, model.categories) if table]
    return (
        LookupSum(lookups, (*candidates.shape, model.settings.embedding_size), model.settings.preference_scale),
        LookupSum([Lookup(model.venue_bias, candidates)], (*candidates.shape, 1)),
    )
