"""Plug-in models, which are defined outside this package and RecBole.

A plug-in is imported only if the user has named it in this process or has installed it with an entry point. A model
name that is read from a run directory never triggers any other import.
"""

import sys
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from pydantic import FiniteFloat, create_model

from recbole_stgcan.config.code_inspection import find_identifier_literals
from recbole_stgcan.config.model_settings import EmbeddingSettings
from recbole_stgcan.config.recbole_catalog import (
    UNSUPPORTED_KEYS,
    find_recbole_models,
    format_install_hint,
    is_recbole_model_class,
    read_recbole_common_defaults,
)
from recbole_stgcan.config.recbole_settings import infer_field_type
from recbole_stgcan.config.settings import Settings
from recbole_stgcan.config.values import convert_scientific_notation
from recbole_stgcan.errors import UserError, describe_error
from recbole_stgcan.files import read_yaml

ENTRY_POINT_GROUP = "recbole_stgcan.models"

_registered_classes: dict[str, type] = {}


@cache
def find_installed_plugins() -> dict[str, str]:
    """Return the `module:Class` path of each installed plug-in, by entry point name."""
    return {entry_point.name: entry_point.value for entry_point in entry_points(group=ENTRY_POINT_GROUP)}


def register_plugin(model: str | type) -> str:
    """Allow this process to use a plug-in model.

    Args:
        model: The model class, or its `module:Class` path, which is imported.

    Returns:
        The `module:Class` path that names the model in settings.

    Raises:
        UserError: If `model` cannot be imported or is not a model class.
    """
    if isinstance(model, type):
        path = f"{model.__module__}:{model.__qualname__}"
        _registered_classes[path] = _validate_model_class(model, model.__name__)
        return path
    if model not in _registered_classes:
        if str(Path.cwd()) not in sys.path:  # A console script does not search the working directory by default.
            sys.path.append(str(Path.cwd()))
        _registered_classes[model] = _import_model_class(model)
    return model


def load_plugin_class(name: str) -> type:
    """Return the class of a registered or installed plug-in.

    Args:
        name: An entry point name or a `module:Class` path.

    Raises:
        UserError: If the plug-in is neither registered nor installed, or cannot be imported.
    """
    if name in _registered_classes:
        return _registered_classes[name]
    if name in find_installed_plugins() or name in find_installed_plugins().values():
        return _import_model_class(find_installed_plugins().get(name, name))
    if ":" not in name:
        hint = format_install_hint() or " Install the package that provides it."
        raise UserError(f"This run uses the model {name}, which is not installed.{hint}")
    raise UserError(
        f"This run uses the model {name}, and opening a run never imports code. If you trust it, pass --model={name}"
    )


def is_native_model(model_class: type) -> bool:
    """Return whether a class extends `NextPlaceModel`, as opposed to a RecBole base class only."""
    return any(base.__name__ == "NextPlaceModel" for base in model_class.__mro__)


def load_plugin_defaults(model_class: type, base_defaults: dict[str, Any]) -> dict[str, Any]:
    """Return the default settings of a plug-in model.

    The sources, in increasing precedence, are `base_defaults`, the defaults of a RecBole model that the class extends,
    `CLASS.yaml` beside its module, and its `defaults` attribute. Every other key that a RecBole-style model may read
    from `config` defaults to None.

    Args:
        model_class: The plug-in class.
        base_defaults: The defaults that all models of its family share.

    Raises:
        UserError: If the class sets a RecBole key that is not supported.
    """
    literals = set() if is_native_model(model_class) else find_identifier_literals(model_class) - _get_reserved_keys()
    defaults = base_defaults | dict.fromkeys(sorted(key for key in literals if not key.startswith("model_")))
    for base in reversed(model_class.__mro__):
        module_file = getattr(sys.modules.get(base.__module__), "__file__", None)
        if is_recbole_model_class(base):
            defaults |= read_yaml(find_recbole_models()[base.__name__])
        elif module_file and (yaml_path := Path(module_file).with_name(f"{base.__name__}.yaml")).is_file():
            defaults |= _validate_defaults(read_yaml(yaml_path), yaml_path.name)
        declared = _validate_defaults(vars(base).get("defaults", {}), f"{base.__name__}.defaults")
        # The `defaults` of this package's base classes only fill in missing keys.
        defaults = declared | defaults if base.__module__.startswith("recbole_stgcan.") else defaults | declared
    return {key: convert_scientific_notation(value) for key, value in defaults.items()}


@cache
def create_plugin_settings_class(model_class: type, base: type[Settings]) -> type[Settings]:
    """Return a subclass of `base` with a field for each default of the plug-in `model_class`."""
    defaults = load_plugin_defaults(model_class, {})
    if base is Settings and defaults.keys() >= {"embedding_size", "negatives"}:
        base = EmbeddingSettings
    # Only the author knows the valid range of a numeric setting, so any finite number is accepted.
    numeric_types: dict[type, Any] = {int: int | FiniteFloat, float: FiniteFloat}
    fields: dict[str, Any] = {
        key: (numeric_types.get(type(value)) or infer_field_type(key, value), ...)
        for key, value in defaults.items()
        if key not in base.model_fields
    }
    settings_class: Any = create_model(f"{model_class.__name__}Settings", __base__=base, **fields)
    # Ray's workers receive the model class with its settings: by reference if it is importable, otherwise by value.
    settings_class.__reduce__ = lambda settings: (_unpickle_settings, (model_class, base, vars(settings)))
    return settings_class


def _unpickle_settings(model_class: type, base: type[Settings], values: dict[str, Any]) -> Settings:
    """Register the plug-in in this process and rebuild its settings."""
    _registered_classes[values["model"]] = model_class
    return create_plugin_settings_class(model_class, base).validate_values(**values)


def _validate_defaults(defaults: dict[str, Any], source_name: str) -> dict[str, Any]:
    """Reject the unsupported RecBole keys that have a value, and drop those that are empty."""
    if key := min(filter(defaults.get, UNSUPPORTED_KEYS), default=None):
        raise UserError(f"{source_name} sets RecBole's {key}, which is not supported: {UNSUPPORTED_KEYS[key]}.")
    return {key: value for key, value in defaults.items() if key not in UNSUPPORTED_KEYS}


def _import_model_class(path: str) -> type:
    """Import and validate the class at the `module:Class` path."""
    try:
        return _validate_model_class(resolve_name(path), path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"Cannot import the model {path} ({describe_error(error)}). The expected form is package.module:Class."
        ) from error


def _validate_model_class(model_class: object, name: str) -> type:
    """Return `model_class` if it extends one of the supported RecBole base classes."""
    supported_bases = {"SequentialRecommender", "GeneralRecommender"}
    if not isinstance(model_class, type) or supported_bases.isdisjoint(base.__name__ for base in model_class.__mro__):
        raise UserError(
            f"{name} is not a model class: it must extend NextPlaceModel, or RecBole's SequentialRecommender or "
            "GeneralRecommender."
        )
    return model_class


@cache
def _get_reserved_keys() -> set[str]:
    """Return the names that cannot become a setting of a plug-in, because every model already has them."""
    return {"device", *dir(Settings), *Settings.model_fields, *read_recbole_common_defaults()}
