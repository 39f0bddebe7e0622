"""Upgrades of older run formats. They are applied in memory, on load: only user deletion rewrites a run's files.

Each function takes the stored format version, or detects it from the content, and returns current content unchanged.
"""

from typing import Any

import numpy as np

from recbole_stgcan.config.model_settings import (
    STGCAN_TERMS,
    ConfigurableLossSettings,
    GeoSANSettings,
    PRMESettings,
    STGCANSettings,
)
from recbole_stgcan.config.recbole_catalog import ORIGINAL_LOSSES
from recbole_stgcan.config.registry import get_settings_class
from recbole_stgcan.config.settings import Settings
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.data.ids import Vocabulary
from recbole_stgcan.index.policy import CategoryKind, classify_category

FORMAT_VERSION = 5
# The first match applies, so GeoSAN's class precedes its base class.
_FORMAT_3_LOSSES = {PRMESettings: "BPR", GeoSANSettings: "BCE", ConfigurableLossSettings: "CE"}


def upgrade_settings(stored: dict[str, Any], version: int) -> dict[str, Any]:
    """Add the settings that are newer than format `version`, with the values that preserve the run's behavior.

    Args:
        stored: The stored values by setting name. They take precedence.
        version: The run's format version.

    Returns:
        The values by setting name. A newer setting that is still absent takes its default.
    """
    model = stored["model"]
    implied: dict[str, Any] = {}
    if version == 1:
        # Only STGCAN's user embedding had a trained OOV row, and Habit always weighted visits by time of day.
        implied |= {"user_dropout": 0, "venue_dropout": 0} | ({"use_clock": True} if model == "Habit" else {})
    if version <= 3:
        # Weight decay had no limit, STGCAN had no optional terms, and most models had a fixed loss.
        implied["max_decay_per_epoch"] = None
        schema = get_settings_class(model)
        if issubclass(schema, STGCANSettings):
            implied |= {f"{name}_term": False for name in STGCAN_TERMS} | {"preference_scale": 1.0}
        losses = (loss for base, loss in _FORMAT_3_LOSSES.items() if issubclass(schema, base))
        if loss_type := next(losses, ORIGINAL_LOSSES.get(model)):
            implied["loss_type"] = loss_type
    if "private_categories" in stored:
        # Up to format 4, `private_categories` replaced the built-in list. None selects that behavior, so that
        # evaluation reproduces the stored metrics.
        implied["builtin_privacy_rules"] = None
    if version <= 4 and "max_norm" not in (stored.get("clip_grad_norm") or ["max_norm"]):
        # The value was accepted, and only a model without optimizer steps could finish with it.
        stored = stored | {"clip_grad_norm": None}
    return implied | stored


def get_serving_settings(settings: Settings) -> Settings:
    """Enable the built-in privacy rules of an older run, unless its empty `private_categories` disabled them."""
    if settings.builtin_privacy_rules is not None:
        return settings
    additional = [name for name in settings.private_categories if classify_category(name) != CategoryKind.PRIVATE]
    return settings.replace(private_categories=additional, builtin_privacy_rules=bool(settings.private_categories))


def upgrade_arrays(arrays: dict[str, np.ndarray], version: int) -> dict[str, np.ndarray]:
    """Add the stay durations that the dataset arrays of format 1 lack, as zeros."""
    return arrays | {"checkins/stay_s": np.zeros(len(arrays["checkins/user"]), np.int32)} if version == 1 else arrays


def upgrade_weights(weights: dict[str, Any], version: int) -> dict[str, Any]:
    """Drop the `popularity` buffer of format 1, which the counting models now compute from the snapshot."""
    return {name: tensor for name, tensor in weights.items() if version > 1 or name != "popularity"}


def get_embedding_vocabulary(dataset: Dataset, version: int) -> Vocabulary | None:
    """Return the ids that have an embedding row: all ids in format 1, and later None, for the training rows' ids."""
    return dataset.vocabulary if version == 1 else None


def has_outdated_files(version: int) -> bool:
    """Return whether the data and weights files must be rewritten before the run is marked as `FORMAT_VERSION`."""
    return version == 1


def has_unrecorded_deletions(manifest: dict[str, Any]) -> bool:
    """Return whether a user was deleted while the run had format 4 or earlier, which stored no tombstones."""
    # Only user deletion writes basis.json.
    return manifest.get(
        "has_unrecorded_deletions", manifest["format_version"] <= 4 and "basis.json" in manifest["sha256"]
    )
