"""Settings and data for a model that needs no training, such as the pretrained CountNet, applied to a raw log."""

from typing import Any

from recbole_stgcan.config.registry import build_settings
from recbole_stgcan.config.settings import Settings
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.data.loading import build_dataset
from recbole_stgcan.dataset_prep.build import convert_in_memory
from recbole_stgcan.dataset_prep.inputs import Records, resolve_sources
from recbole_stgcan.dataset_prep.options import PrepareOptions
from recbole_stgcan.dataset_prep.tombstones import Tombstones
from recbole_stgcan.errors import UserError


def require_run_or_source(run: object, source: object) -> None:
    """Raise `UserError` unless exactly one of `run` and `source` is given."""
    if (run is None) == (source is None):
        raise UserError("Give either --run=DIR, a trained run, or --source=FILE, a log for the pretrained CountNet.")


def build_pretrained_settings(model: str | type | None, device_settings: dict[str, Any]) -> Settings:
    """Return the default settings of `model` (CountNet if None) with the temporal split and `device_settings`."""
    return build_settings(model or "CountNet", {"protocol": "future", **device_settings})


def load_dataset_from_source(
    source: Records | None,
    places: Records | None,
    options: PrepareOptions,
    for_serving: bool,
    tombstones: Tombstones | None = None,
) -> Dataset:
    """Read a log into a dataset in memory, without writing a dataset directory.

    Args:
        source: The visit log.
        places: An optional venue table.
        options: The read options.
        for_serving: Whether to skip the temporal split, so that a log of any size is valid.
        tombstones: The records of deleted users, whose covered visits are dropped.

    Raises:
        UserError: If an input is invalid, or too small to split.
    """
    return build_dataset(
        convert_in_memory(*resolve_sources(source, places, options), options, tombstones),
        None if for_serving else "future",
    )
