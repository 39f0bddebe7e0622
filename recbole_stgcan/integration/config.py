"""Conversion between `Settings` and RecBole's `Config`. Each key that the user sets takes effect or is rejected."""

import difflib
from importlib.util import find_spec
from typing import Any

from recbole.config import Config

from recbole_stgcan.config.registry import build_settings, build_unknown_setting_error, get_settings_class
from recbole_stgcan.config.settings import Settings
from recbole_stgcan.errors import UserError
from recbole_stgcan.storage.migrations import upgrade_settings

# RecBole resolves these settings itself, including the choice of device.
_DELEGATED_KEYS = {"model", "dataset", "gpu_id"}
# These RecBole keys are not settings, but they take effect.
_SUPPORTED_KEYS = {"state", "checkpoint_dir", "log_wandb", "wandb_project", "loss_decimal_place", "config_files"}
_INTERACTION_COLUMNS = {"user_id", "item_id", "timestamp"}


def apply_model_settings(config: Config, model_name: str) -> None:
    """Add a built-in model's defaults to a `Config` under construction, and validate the user's keys.

    Args:
        config: The `Config`, after RecBole has loaded its own defaults. It is modified in place.
        model_name: The name of the built-in model.

    Raises:
        UserError: If a key is unknown, would have no effect, or has an invalid value.
    """
    setting_keys = get_settings_class(model_name).model_fields.keys() - _DELEGATED_KEYS
    overrides = config.external_config_dict
    defaults = config.internal_config_dict
    defaults.update(train_neg_sample_args=None, nproc=1, world_size=-1)
    # RecBole reads every --key=value of the process, which may belong to another program. So a command-line key is
    # rejected only if RecBole knows it or it resembles a setting.
    recbole_keys = {*config.file_config_dict, *config.variable_config_dict, *defaults}
    if invalid_keys := [
        key
        for key in overrides.keys() - setting_keys - _DELEGATED_KEYS - _SUPPORTED_KEYS
        if (key in recbole_keys or difflib.get_close_matches(key, setting_keys, n=1, cutoff=0.85))
        and not _is_redundant(key, overrides[key], defaults)
    ]:
        raise build_unknown_setting_error(min(invalid_keys), setting_keys | _SUPPORTED_KEYS, model_name)
    overridden_keys = overrides.keys() & setting_keys
    settings = build_settings(model_name, {key: overrides[key] for key in overridden_keys})
    if settings.refit:
        raise UserError("refit=True stores its weights in a run directory, which needs recbole_stgcan.train.")
    if overrides.get("log_wandb") and not find_spec("wandb"):
        raise UserError("log_wandb=True needs the package wandb. Install it, or remove the key.")
    if not settings.use_gpu:
        overrides["gpu_id"] = ""  # RecBole selects the device from gpu_id alone.
    defaults.update(settings.model_dump(include=setting_keys))
    overrides.update({key: defaults[key] for key in overridden_keys})


def extract_settings(config: Config) -> Settings:
    """Return the settings in a built-in model's `Config`. RecBole has appended the dataset name to `data_path`."""
    setting_keys = get_settings_class(config["model"]).model_fields.keys() - {"gpu_id"}
    values = {key: config[key] for key in setting_keys if key in config} | {"model": config["model"]}
    # A new Config has every key. Only that of an older checkpoint lacks some, and the migration fills them in.
    return build_settings(config["model"], upgrade_settings(values, version=3))


def _is_redundant(key: str, value: Any, defaults: dict[str, Any]) -> bool:
    """Return whether an unsupported RecBole key only restates what happens anyway."""
    if key == "load_col":
        return isinstance(value, dict) and value.keys() == {"inter"} and set(value["inter"]) == _INTERACTION_COLUMNS
    return key in defaults and key != "eval_args" and (value == defaults[key] or not (value or defaults[key]))
