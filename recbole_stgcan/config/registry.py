"""The model registry: resolves model names to classes, settings classes and default settings.

A model is built in (`BUILTIN_MODELS`), one of RecBole's, or a plug-in. Model classes are referenced by import path
only, so settings are validated before torch is imported, and built-in names resolve without RecBole installed.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from recbole_stgcan.config import model_settings as model_settings
from recbole_stgcan.config.code_inspection import compute_source_hash
from recbole_stgcan.config.plugins import (
    create_plugin_settings_class,
    find_installed_plugins,
    is_native_model,
    load_plugin_class,
    load_plugin_defaults,
    register_plugin,
)
from recbole_stgcan.config.recbole_catalog import (
    explain_unsupported_key,
    explain_unsupported_model,
    find_recbole_models,
    format_install_hint,
)
from recbole_stgcan.config.recbole_settings import create_recbole_settings_class
from recbole_stgcan.config.settings import Settings
from recbole_stgcan.config.values import convert_scientific_notation, parse_option_text
from recbole_stgcan.dataset_prep.options import PrepareOptions
from recbole_stgcan.errors import UserError, format_suggestion
from recbole_stgcan.files import get_properties_directory, read_yaml


class ModelEntry(NamedTuple):
    """A built-in model. Its default settings are in `properties/model/NAME.yaml`."""

    module_name: str  # Relative to `recbole_stgcan.models`. The module defines a class with the model's name.
    settings_class: type[Settings]


BUILTIN_MODELS = {
    "STGCAN": ModelEntry("stgcan", model_settings.STGCANSettings),
    "STGCANPlus": ModelEntry("stgcan_plus", model_settings.STGCANPlusSettings),
    "CountNet": ModelEntry("countnet", model_settings.CountNetSettings),
    "PRME": ModelEntry("baselines.prme", model_settings.PRMESettings),
    "PRMEG": ModelEntry("baselines.prme", model_settings.PRMESettings),
    "DeepMove": ModelEntry("baselines.deepmove", model_settings.DeepMoveSettings),
    "TiSASRec": ModelEntry("baselines.tisasrec", model_settings.TiSASRecSettings),
    "GeoSAN": ModelEntry("baselines.geosan", model_settings.GeoSANSettings),
    "STAN": ModelEntry("baselines.stan", model_settings.STANSettings),
    "CyGNet": ModelEntry("baselines.cygnet", model_settings.CyGNetSettings),
    "Flashback": ModelEntry("baselines.flashback", model_settings.FlashbackSettings),
    "GETNext": ModelEntry("baselines.getnext", model_settings.GETNextSettings),
    "LSTPM": ModelEntry("baselines.lstpm", model_settings.RecurrentSettings),
    "STHGCN": ModelEntry("baselines.sthgcn", model_settings.STHGCNSettings),
    "ROTAN": ModelEntry("baselines.rotan", model_settings.ROTANSettings),
    "CountGRU": ModelEntry("baselines.count_gru", model_settings.RecurrentSettings),
    "Popular": ModelEntry("baselines.counting", Settings),
    "UserFrequency": ModelEntry("baselines.counting", Settings),
    "Habit": ModelEntry("baselines.counting", model_settings.HabitSettings),
    "Markov": ModelEntry("baselines.markov", Settings),
}

MODEL_GROUPS = {
    "all": [*BUILTIN_MODELS, "BPR", "TransRec", "KGCN"],
    "paper": ["STGCAN", "BPR", "PRME", "PRMEG", "TransRec", "DeepMove", "KGCN", "TiSASRec", "GeoSAN", "STAN", "CyGNet"],
}


def resolve_model_name(model: str | type) -> str:
    """Resolve the user's `model` argument to the canonical model name, and register it if it is a plug-in.

    Args:
        model: A model name (case and hyphens are ignored), a `module:Class` path or a model class.

    Raises:
        UserError: If the model is unknown, cannot be imported, or is a RecBole model that is not supported.
    """
    if isinstance(model, type):
        is_packaged = model.__module__.startswith(("recbole.", "recbole_stgcan.")) and is_reserved_name(model.__name__)
        return resolve_model_name(model.__name__) if is_packaged else register_plugin(model)
    if not isinstance(model, str):
        raise UserError(f"Bad value for --model: expected a name or a class, got a {type(model).__name__}.")
    if ":" in model:
        return register_plugin(model)
    if name := _match_name(model, BUILTIN_MODELS):
        return name
    if name := _match_name(model, find_recbole_models()):
        if reason := explain_unsupported_model(name):
            raise UserError(f"RecBole's {name} is not supported: {reason}.")
        return name
    if name := _match_name(model, find_installed_plugins()):
        return name
    suggestion = format_suggestion(model, [*BUILTIN_MODELS, *find_recbole_models(), *find_installed_plugins()])
    raise UserError(f"Unknown model {model}.{suggestion} --help lists the models.{format_install_hint()}")


def is_reserved_name(name: str) -> bool:
    """Return whether `name` belongs to a built-in or RecBole model, so that no plug-in can use it."""
    return name in BUILTIN_MODELS or name in find_recbole_models()


def get_model_label(name: str) -> str:
    """Return the display label of a model: its name, or the class name of a `module:Class` path."""
    return name.rpartition(":")[2].rpartition(".")[2] if ":" in name else name


def find_plugin_class(name: str) -> type | None:
    """Return the class of the plug-in `name`, or None for a built-in or RecBole model.

    Raises:
        UserError: If the plug-in is neither registered nor installed.
    """
    return None if is_reserved_name(name) else load_plugin_class(name)


def compute_source_hashes(name: str) -> list[str]:
    """Return the source hash of the plug-in `name` in a list, which is empty for other models.

    The list is part of the cache key of a result directory, so an edited model is trained again.
    """
    return [compute_source_hash(plugin_class)] if (plugin_class := find_plugin_class(name)) else []


def load_model_class(name: str) -> type[Any]:
    """Import the `NextPlaceModel` subclass that runs the model `name`: an adapter for a RecBole-style model."""
    if (plugin_class := find_plugin_class(name)) and is_native_model(plugin_class):
        return plugin_class
    if name in BUILTIN_MODELS:
        return resolve_name(f"recbole_stgcan.models.{BUILTIN_MODELS[name].module_name}:{name}")
    return resolve_name("recbole_stgcan.models.adapters.recbole_model:RecBoleModelAdapter")


def get_settings_class(name: str) -> type[Settings]:
    """Return the settings class of the model `name`."""
    if plugin_class := find_plugin_class(name):
        base_name = _find_builtin_base(plugin_class)
        return create_plugin_settings_class(plugin_class, get_settings_class(base_name) if base_name else Settings)
    return BUILTIN_MODELS[name].settings_class if name in BUILTIN_MODELS else create_recbole_settings_class(name)


def list_default_files(name: str) -> list[Path]:
    """Return the YAML files with the default settings of the model `name`, in increasing precedence."""
    plugin_class = find_plugin_class(name)
    if plugin_class and (base_name := _find_builtin_base(plugin_class)):
        return list_default_files(base_name)
    directory = get_properties_directory()
    if plugin_class:
        paths = [] if is_native_model(plugin_class) else [directory / "stock.yaml"]
    else:
        paths = [] if name in BUILTIN_MODELS else [directory / "stock.yaml", find_recbole_models()[name]]
        paths.append(directory / "model" / f"{name}.yaml")
    return [directory / "overall.yaml", *filter(Path.exists, paths)]


def load_defaults(name: str) -> dict[str, Any]:
    """Return the default value of each setting of the model `name`."""
    defaults = {
        key: convert_scientific_notation(value)
        for path in list_default_files(name)
        for key, value in read_yaml(path).items()
    }
    return load_plugin_defaults(plugin_class, defaults) if (plugin_class := find_plugin_class(name)) else defaults


def build_settings(model: str | type, overrides: Mapping[str, object]) -> Settings:
    """Build a model's settings from its defaults and the user's overrides.

    Args:
        model: A model name, a `module:Class` path or a model class. A plug-in is registered, and so imported.
        overrides: Values by setting name. They may be strings, as on the command line.

    Raises:
        UserError: If the model or a setting is unknown, or a value is invalid.
    """
    return restore_settings(resolve_model_name(model), overrides)


def restore_settings(name: str, values: Mapping[str, object]) -> Settings:
    """Build a model's settings from its defaults and stored values. Unlike `build_settings`, it registers no plug-in.

    Args:
        name: The canonical model name.
        values: Values by setting name, typically from a run directory.

    Raises:
        UserError: If the model or a setting is unknown, or a value is invalid.
    """
    schema = get_settings_class(name)
    if find_plugin_class(name):  # A run stores None for literals that were never settings and may no longer exist.
        values = {key: value for key, value in values.items() if value is not None or key in schema.model_fields}
    if unknown_keys := [key for key in values if key not in schema.model_fields]:
        raise build_unknown_setting_error(unknown_keys[0], schema.model_fields, get_model_label(name))
    parsed_values = {key: parse_option_text(key, value) for key, value in values.items()}
    return schema.validate_values(**load_defaults(name) | parsed_values | {"model": name})


def build_unknown_setting_error(key: str, valid_keys: Iterable[str], owner: str) -> UserError:
    """Build the error for an unknown setting, with the closest valid name or the reason why it is not supported.

    Args:
        key: The unknown setting name.
        valid_keys: The setting names that `owner` accepts.
        owner: The model or command, as the message names it.
    """
    options = {*valid_keys, *PrepareOptions.model_fields, "dataset", "source", "places", "output"}
    hint = format_suggestion(str(key), options - {key}) or " --help lists the settings."
    return UserError(explain_unsupported_key(key, owner) or f"{owner} has no setting --{key}.{hint}")


def _match_name(query: str, names: Iterable[str]) -> str | None:
    """Return the first of `names` that equals `query`, ignoring case and hyphens."""
    return next((name for name in names if name.lower().replace("-", "") == query.lower().replace("-", "")), None)


def _find_builtin_base(plugin_class: type) -> str | None:
    """Return the name of the built-in model that a plug-in extends, if any."""
    base_names = (base.__name__ for base in plugin_class.__mro__ if base.__module__.startswith("recbole_stgcan."))
    return next((name for name in base_names if name in BUILTIN_MODELS), None)
