"""Search spaces, which are validated against the model's settings before Ray starts."""

from collections.abc import Container
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

from recbole_stgcan.config.registry import build_unknown_setting_error
from recbole_stgcan.config.settings import EVALUATION_KEYS, RUNTIME_KEYS, Settings
from recbole_stgcan.errors import UserError
from recbole_stgcan.files import get_properties_directory, read_yaml


class Dimension(NamedTuple):
    """The range of one searched setting. Its JSON form is part of a search's cache key."""

    distribution: str  # "choice", or one of `_RANGE_DISTRIBUTIONS`.
    values: list[Any]  # The choices, or the inclusive lower and upper bounds.


type SearchSpace = dict[str, Dimension]

_RANGE_DISTRIBUTIONS = ("uniform", "loguniform", "randint")
_UNSEARCHABLE_KEYS = (
    EVALUATION_KEYS
    | RUNTIME_KEYS
    | {"model", "seed", "valid_metric", "max_valid_queries", "metric_decimal_place", "refit", "eval_step"}
)


def load_search_space(path: str | Path | None, settings: Settings, fixed_keys: Container[str]) -> SearchSpace:
    """Load and validate a search space.

    Args:
        path: The user's YAML file, or None for the model's built-in space, which includes its choice of losses.
        settings: The settings that the trials start from.
        fixed_keys: The settings that the user has set. They are removed from a built-in space.

    Returns:
        The dimension of each searched setting.

    Raises:
        UserError: If the space is empty or has an invalid entry.
    """
    if path:
        entries = read_yaml(Path(path))
    else:
        builtin_path = get_properties_directory() / "search" / f"{settings.model.replace(':', '_')}.yaml"
        entries = read_yaml(builtin_path if builtin_path.exists() else builtin_path.with_stem("default"))
        loss_field = type(settings).model_fields.get("loss_type")
        if loss_field and get_origin(loss_field.annotation) is Literal:
            entries["loss_type"] = list(get_args(loss_field.annotation))
        entries = {key: entry for key, entry in entries.items() if key not in fixed_keys}
    if not entries:
        raise UserError("The search space is empty. Pass --space=FILE with an entry such as `depth: [1, 2]`.")
    try:
        return {key: _parse_dimension(key, entry, settings) for key, entry in entries.items()}
    except UserError as error:
        raise UserError(f"In the search space {path or f'of {settings.model}'}: {error}") from error


def _parse_dimension(key: str, entry: Any, settings: Settings) -> Dimension:
    """Validate the YAML `entry` of the setting `key`."""
    if key in _UNSEARCHABLE_KEYS:
        raise UserError(f"{key} cannot be searched, because all trials must be comparable. Set it with --{key}.")
    if key not in type(settings).model_fields:
        raise build_unknown_setting_error(key, type(settings).model_fields, settings.model)
    is_explicit = isinstance(entry, dict) and len(entry) == 1
    distribution, values = next(iter(entry.items())) if is_explicit else ("choice", entry)
    if distribution not in ("choice", *_RANGE_DISTRIBUTIONS) or not isinstance(values, list) or not values:
        raise UserError(
            f"{key} must be a list of choices, or {{DISTRIBUTION: [low, high]}} with one of "
            f"{', '.join(_RANGE_DISTRIBUTIONS)}; got {entry}."
        )
    values = [getattr(settings.replace(**{key: value}), key) for value in values]
    if distribution != "choice":
        if len(values) != 2 or not all(type(value) in (int, float) for value in values) or values[0] >= values[1]:
            raise UserError(f"{distribution} of {key} needs two numbers with low < high, got {values}.")
        if (distribution == "randint") != isinstance(values[0], int):
            hint = "a float: use uniform" if distribution == "randint" else "an integer: use randint"
            raise UserError(f"{key} is {hint} instead of {distribution}.")
        if distribution == "loguniform" and values[0] <= 0:
            raise UserError(f"loguniform of {key} needs bounds greater than 0, got {values}.")
    return Dimension(distribution, values)
