"""Constrained types for settings and options, and the parsing and validation of their values."""

import re
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Annotated, Any

import yaml
from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from recbole_stgcan.errors import UserError


def convert_to_list(value: Any) -> list:
    """Return the items of an iterable as a list. A scalar, string or mapping becomes a one-item list."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]


def normalize_id(text: str, known_ids: Container[str]) -> str:
    """Return the spelling under which the id `text` is stored.

    An integral id such as "7.0" is normally stored as "7". Datasets with non-numeric ids in the same column, and
    those of older formats, store "7.0".

    Args:
        text: The id as supplied.
        known_ids: The stored ids. An exact match takes precedence.
    """
    if text in known_ids:
        return text
    if text.endswith("0") and (integer_match := re.fullmatch(r"(-?\d+)\.0+", text)):
        return integer_match[1]
    return f"{text}.0" if f"{text}.0" in known_ids else text


def _split_commas(value: Any) -> list:
    """Split a string at commas, and convert any other value to a list."""
    return (value.split(",") if value else []) if isinstance(value, str) else convert_to_list(value)


def parse_yaml_value(value: Any) -> Any:
    """Parse a string as YAML, and convert numbers in scientific notation in the result or in any other `value`."""
    return convert_scientific_notation(yaml.safe_load(value) if isinstance(value, str) else value)


def convert_scientific_notation(value: Any) -> Any:
    """Convert strings such as "1e-5", which YAML 1.1 does not parse as numbers, to floats, also inside lists."""
    if isinstance(value, list):
        return [convert_scientific_notation(item) for item in value]
    return float(value) if isinstance(value, str) and re.fullmatch(r"\d+\.?\d*e[+-]?\d+", value) else value


CASE_INSENSITIVE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
COMMA_SEPARATED = BeforeValidator(_split_commas)
PositiveFloat = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegativeFloat = Annotated[float, Field(ge=0, allow_inf_nan=False)]
WithinDays = Annotated[int, Field(ge=1, le=90)]  # the period of discovery
Count = Annotated[int, Field(gt=0, le=10**9)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
NameList = Annotated[list[Annotated[str, BeforeValidator(lambda name: str(name).strip())]], COMMA_SEPARATED]
NonEmptyNameList = Annotated[NameList, Field(min_length=1)]


def parse_option_text(key: str, value: Any) -> Any:
    """Parse a command-line string that denotes a list, a mapping or None, such as `[1,5]` or `null`.

    Args:
        key: The option's name, for the error message.
        value: The option's value. Any other string or type is returned unchanged.

    Raises:
        UserError: The list or mapping is malformed.
    """
    if not isinstance(value, str) or not (value.startswith(("[", "{")) or value in ("null", "None", "~")):
        return value
    try:
        return None if value == "None" else parse_yaml_value(value)
    except yaml.YAMLError as error:
        raise UserError(f"Bad value for --{key}: {value} is not a well-formed list or mapping.") from error


def validate_option(key: str, value: Any, value_type: Any) -> Any:
    """Return `value` validated and converted to `value_type`.

    Args:
        key: The option's name, for the error message.
        value: The option's value, which may be a command-line string.
        value_type: A type annotation that Pydantic supports.

    Raises:
        UserError: `value` is invalid.
    """
    with translate_validation_errors(key):
        return _get_type_adapter(value_type).validate_python(parse_option_text(key, value))


@contextmanager
def translate_validation_errors(key: str | None = None) -> Iterator[None]:
    """Translate a `ValidationError` in the block into a `UserError` for the option `key`, or for the failed field."""
    try:
        yield
    except ValidationError as error:
        raise convert_validation_error(error, key) from error


def convert_validation_error(error: ValidationError, key: str | None = None) -> UserError:
    """Return a `UserError` for the first failure in `error`. `key` names the option and defaults to the field."""
    detail = error.errors()[0]
    return UserError(f"Bad value for --{key or detail['loc'][0]}: {detail['input']}. {detail['msg']}.")


@cache
def _get_type_adapter(value_type: Any) -> TypeAdapter:
    """Return a cached validator, because constructing one is slow."""
    return TypeAdapter(value_type)
