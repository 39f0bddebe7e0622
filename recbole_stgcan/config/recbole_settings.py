"""Settings classes for RecBole's own models, generated from their YAML defaults."""

from functools import cache
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, NonNegativeInt, PositiveInt, create_model

from recbole_stgcan.config.recbole_catalog import ORIGINAL_LOSSES, find_recbole_models
from recbole_stgcan.config.settings import Settings
from recbole_stgcan.config.values import (
    Count,
    Fraction,
    NonNegativeFloat,
    convert_scientific_notation,
    parse_yaml_value,
)
from recbole_stgcan.files import read_yaml


class RecBoleModelSettings(Settings):
    """Base class of the generated settings classes."""

    def __reduce__(self) -> tuple:
        """Pickle by model name, because Ray's workers cannot import a class that was created at run time."""
        return _unpickle_settings, (vars(self),)


@cache
def create_recbole_settings_class(name: str) -> type[RecBoleModelSettings]:
    """Return a settings class with a field for each default of the RecBole model `name`."""
    fields: dict[str, Any] = {
        key: (infer_field_type(key, convert_scientific_notation(value)), ...)
        for key, value in read_yaml(find_recbole_models()[name]).items()
        if key not in Settings.model_fields
    }
    if name in ORIGINAL_LOSSES:
        fields |= {"loss_type": (Literal["CE", ORIGINAL_LOSSES[name]], ...), "softmax_draws": (Count, ...)}
    return create_model(f"{name}Settings", __base__=RecBoleModelSettings, **fields)


def infer_field_type(key: str, default: object) -> Any:
    """Return the Pydantic type of the setting `key`, inferred from its name and its `default` value."""
    if type(default) is int:  # RecBole writes 0 both for an integer count and for a float weight.
        return PositiveInt if default > 0 else NonNegativeInt | NonNegativeFloat
    if type(default) is float:
        return Fraction if "dropout" in key else NonNegativeFloat
    return type(default) if type(default) in (bool, str) else Annotated[Any, BeforeValidator(parse_yaml_value)]


def _unpickle_settings(values: dict[str, Any]) -> RecBoleModelSettings:
    """Rebuild settings from their field values."""
    return create_recbole_settings_class(values["model"]).validate_values(**values)
