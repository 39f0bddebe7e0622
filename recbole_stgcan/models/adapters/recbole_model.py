"""The adapter that runs a RecBole-style general or sequential model, or KGCN, as a `NextPlaceModel`."""

from functools import cached_property
from typing import Any, Self

import psutil
import torch
from recbole.data.interaction import Interaction
from recbole.data.transform import construct_transform
from recbole.utils import InputType, ModelType, get_model
from torch import Tensor, nn
from torch.nn.functional import pad

from recbole_stgcan.config.code_inspection import find_identifier_literals
from recbole_stgcan.config.recbole_catalog import is_recbole_model_class
from recbole_stgcan.config.registry import find_plugin_class, load_defaults
from recbole_stgcan.config.settings import Settings
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.errors import UserError
from recbole_stgcan.layers.basics import Table
from recbole_stgcan.layers.losses import compute_single_target_loss, sample_negatives
from recbole_stgcan.models.adapters.batch_scorers import BATCH_SCORER_FACTORIES, BatchScorer
from recbole_stgcan.models.adapters.inputs import TrackingConfig, TrainingDatasetView
from recbole_stgcan.models.base import NextPlaceModel

# Limits the (query, venue) pairs per call: some RecBole models allocate [queries, venues, embedding or history].
MAX_PAIRS_PER_CALL = 1 << 16


class RecBoleModelAdapter(NextPlaceModel):
    """Wraps one of RecBole's models, or a RecBole-style plug-in, which sees only user and venue ids.

    Args:
        settings: The settings. `settings.model` names the model to wrap.
        training: The training split.

    Attributes:
        inner: The wrapped model. The attribute name is the prefix of the stored `state_dict` keys.

    Raises:
        UserError: If the model cannot run with this dataset, these settings or this machine's memory.
    """

    settings: Any  # Its class is generated for the wrapped model.
    trains_on_every_step = False
    weight_dependent_caches = ("batch_scorer",)

    def __init__(self, settings: Settings, training: Dataset) -> None:
        super().__init__(settings, training)
        plugin_class = find_plugin_class(settings.model)
        # Importing RecBole's sequential models enables anomaly detection, which would slow all later training.
        with torch.autograd.set_detect_anomaly(torch.is_anomaly_enabled()):
            inner_class: Any = plugin_class or get_model(settings.model)
        self.is_sequential = inner_class.type == ModelType.SEQUENTIAL
        if inner_class.type == ModelType.KNOWLEDGE and not len(training.triples):
            raise UserError(
                f"{settings.model} needs venue categories for its knowledge graph, and the dataset {settings.dataset} "
                "has none. Add a category column to the source, or choose another model."
            )
        self._check_memory()
        self.create_batch_scorer = BATCH_SCORER_FACTORIES.get(settings.model)
        # A sequential model treats row 0 as padding, so its out-of-vocabulary (OOV) row follows the venues' rows.
        self.oov_row = self.n_items if self.is_sequential and settings.venue_dropout else 0
        self.venue_row_count = self.n_items + bool(self.oov_row)
        config = TrackingConfig(settings, inner_class)
        dataset = TrainingDatasetView(training, self.max_seq_length, self.venue_row_count)
        self.input_type = config["MODEL_INPUT_TYPE"]
        transform = construct_transform(config)  # It adds field names to `config` that the model's constructor reads.
        self.apply_transform = lambda interaction: transform(dataset, interaction)
        config.unset_keys.clear()
        try:
            self.inner = inner_class(config, dataset)
        except Exception as error:
            if not (plugin_class and config.unset_keys):
                raise
            options = " ".join(f"--{key}=VALUE" for key in config.unset_keys)
            raise UserError(
                f"{settings.model} failed ({error}) after reading settings that have no value. Pass {options}"
            ) from error
        if plugin_class:
            self._reject_unused_settings(config)
            self._register_other_parameters()
        if "inter_feat" in vars(dataset) and settings.user_dropout:
            raise UserError(
                f"{settings.model} stores each user's history, so --user_dropout must be 0, "
                f"got {settings.user_dropout}."
            )
        if self.create_batch_scorer:  # These models only look up non-padding rows, so sparse gradients suffice.
            for name, module in list(self.inner.named_children()):
                if isinstance(module, nn.Embedding):
                    setattr(self.inner, name, Table.wrap_weight(module.weight))
        self.requires_user_embedding = (
            not self.is_sequential or hasattr(self.inner, "n_users") or hasattr(self.inner, "n_user")
        )
        for name in ("adj_entity", "adj_relation"):  # KGCN's sampled neighbours are part of the trained model.
            if name in vars(self.inner):
                self._convert_to_buffer(name)

    def train(self, mode: bool = True) -> Self:
        """Set the mode, and clear the embeddings that graph models cache, since the weights may have changed."""
        for name in vars(self.inner):
            if name.startswith("restore_"):
                setattr(self.inner, name, None)
        return super().train(mode)

    @cached_property
    def batch_scorer(self) -> BatchScorer | None:
        """The batched scorer for the current weights, if the wrapped model has one."""
        return self.create_batch_scorer(self.inner) if self.create_batch_scorer else None

    def calculate_loss(self, batch: Interaction) -> Tensor:
        """Return the sampled softmax loss, or the wrapped model's own loss with one negative per target."""
        targets = batch["target_venue"][:, 0]
        if self.create_batch_scorer and self.settings.loss_type == "CE":
            return self._compute_softmax_loss(batch, targets)
        negatives = self._map_venue_rows(sample_negatives(targets, self.n_items, 1)[:, 0])
        # A softmax over all rows would give the OOV row the total probability of all unknown venues.
        if self.input_type == InputType.PAIRWISE or not self.is_sequential:
            targets = self._map_venue_rows(targets)
        interaction = self._build_interaction(batch, targets)
        if self.input_type == InputType.PAIRWISE:
            interaction["neg_item_id"] = negatives
        elif not self.is_sequential:
            interaction = interaction.repeat(2)
            interaction["item_id"] = torch.cat([targets, negatives])
            interaction["label"] = torch.cat([torch.ones_like(targets), torch.zeros_like(targets)]).float()
        loss = self.inner.calculate_loss(self.apply_transform(interaction).to(self.device))
        return torch.stack([term.sum() for term in (loss if isinstance(loss, tuple) else [loss])]).sum()

    def encode(self, batch: Interaction) -> Interaction:
        """Return the queries in RecBole's batch format, with a placeholder `item_id`."""
        return self._build_queries(batch, batch["item_id_list"][:, 0])

    def score(self, queries: Interaction, candidates: Tensor) -> Tensor:
        """Return the scores [B, 1, C] of the candidates [B or 1, C], from the wrapped model's `predict`."""
        pairs = queries.repeat_interleave(candidates.shape[1])
        pairs["item_id"] = self._map_venue_rows(candidates).expand(len(queries), -1).flatten()
        return self.inner.predict(pairs).view(len(queries), 1, -1)

    def count_floats_per_score(self, batch: Interaction) -> int:
        """Return a fixed estimate, since the wrapped model's memory use is unknown."""
        return 64

    def score_all_venues(self, queries: Interaction, batch: Interaction) -> Tensor:
        """Return the scores [B, venue_count], by the fastest method that the wrapped model supports."""
        if batch_scorer := self.batch_scorer:
            return self.score_venues_in_chunks(
                batch, lambda venues: batch_scorer(queries, self._map_venue_rows(venues[0]))
            )
        # On large datasets RecBole passes a general model one user at a time, and some models rely on that.
        chunk_size = max(MAX_PAIRS_PER_CALL // self.venue_row_count, 1) if self.is_sequential else 1
        try:
            chunks = [
                self.inner.full_sort_predict(queries[start : start + chunk_size]).reshape(-1, self.venue_row_count)
                for start in range(0, len(queries), chunk_size)
            ]
        except NotImplementedError:
            return super().score_all_venues(queries, batch)
        venue_rows = self._map_venue_rows(torch.arange(self.n_items, device=self.device))
        return torch.cat(chunks).to(self.device).index_select(1, venue_rows)

    def _compute_softmax_loss(self, batch: Interaction, targets: Tensor) -> Tensor:
        """Return the sampled softmax loss of the target venues [B]."""
        queries = self._build_queries(batch, targets)

        def score_negatives(negatives: Tensor) -> Tensor:
            if self.batch_scorer:
                return self.batch_scorer(queries, self._map_venue_rows(negatives))
            return self.score(queries, negatives[None])[:, 0]

        return compute_single_target_loss(
            self.inner.predict(queries), score_negatives, targets, self.n_items, self.settings.softmax_draws
        )

    def _check_memory(self) -> None:
        """Reject a model whose dense matrices, which are quadratic in the dataset size, exceed the physical memory."""
        min_bytes = {
            "EASE": 24 * self.n_items**2,
            "ADMMSLIM": 32 * self.n_items**2,
            "NNCF": len(self.scene.users) * self.n_items,
        }.get(self.settings.model, 0)
        if min_bytes > (total_bytes := psutil.virtual_memory().total):
            raise UserError(
                f"{self.settings.model} needs at least {min_bytes / 2**30:,.0f} GB for its dense matrices, and this "
                f"machine has {total_bytes / 2**30:,.0f} GB. Choose another model, or increase --min_venue_checkins."
            )

    def _reject_unused_settings(self, config: TrackingConfig) -> None:
        """Reject an option that was accepted as a literal in the plug-in's code but that its constructor never read."""
        if any(value is config for module in self.inner.modules() for value in vars(module).values()):
            return  # The model keeps `config`, so it may read any key later.
        defaults = load_defaults(self.settings.model)
        unread_keys = find_identifier_literals(type(self.inner)) - config.accessed_keys - Settings.model_fields.keys()
        undeclared_keys = (key for key in unread_keys if key in defaults and defaults[key] is None)
        if unused_keys := [key for key in undeclared_keys if getattr(self.settings, key, None) is not None]:
            raise UserError(f"{self.settings.model} never reads --{min(unused_keys)}. Remove that option.")

    def _register_other_parameters(self) -> None:
        """Turn a plug-in's `other_parameter_name` attributes into buffers: RecBole pickles them, but a run cannot."""
        if any(map(is_recbole_model_class, type(self.inner).__mro__)):
            return  # RecBole's own models recompute theirs from the training split.
        for name in getattr(self.inner, "other_parameter_name", ()):
            if isinstance(vars(self.inner).get(name), Tensor):
                self._convert_to_buffer(name)
            elif name in vars(self.inner) and not name.startswith("restore_"):
                raise UserError(
                    f"other_parameter_name lists {name!r}, but a run stores only tensors. Make it a tensor in __init__."
                )

    def _convert_to_buffer(self, name: str) -> None:
        """Make a plain tensor attribute of the wrapped model part of its `state_dict`."""
        tensor = getattr(self.inner, name)
        delattr(self.inner, name)
        self.inner.register_buffer(name, tensor)

    def _map_venue_rows(self, venues: Tensor) -> Tensor:
        """Map venue indices to the wrapped model's embedding rows."""
        rows = self.scene.venues(venues)
        return rows.masked_fill((rows == 0) & (venues > 0), self.oov_row) if self.oov_row else rows

    def _build_queries(self, batch: Interaction, venues: Tensor) -> Interaction:
        """Return the wrapped model's input, transformed and on its device, with `venues` [B] as the `item_id`."""
        return self.apply_transform(self._build_interaction(batch, self._map_venue_rows(venues))).to(self.device)

    def _build_interaction(self, batch: Interaction, venue_rows: Tensor) -> Interaction:
        """Convert a batch to RecBole's format, with `venue_rows` [B] as the `item_id`."""
        fields = {"user_id": self.scene.users(self.user_dropout(batch["user_id"])), "item_id": venue_rows}
        if self.is_sequential:
            history_rows = self._map_venue_rows(batch["item_id_list"])
            fields["item_id_list"] = pad(history_rows, (0, self.max_seq_length - history_rows.shape[1]))
            fields["item_length"] = batch["item_length"]
        return Interaction(fields)
