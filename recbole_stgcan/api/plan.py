"""Parsing the arguments of `compare` into one validated plan for each dataset."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recbole_stgcan.api.job_config import JobConfig, Overrides, load_preset
from recbole_stgcan.config.registry import (
    MODEL_GROUPS,
    build_unknown_setting_error,
    get_model_label,
    get_settings_class,
    is_reserved_name,
    resolve_model_name,
)
from recbole_stgcan.config.settings import EVALUATION_KEYS, Settings
from recbole_stgcan.config.values import convert_to_list
from recbole_stgcan.errors import UserError, format_suggestion


@dataclass
class ModelSpec:
    """One entry of `models`: a model to train, or the predictions of an external method.

    Attributes:
        model: The model's name, or None for external predictions.
        overrides: The settings that apply to this entry only.
        predictions: The path of the external predictions, or their path by dataset name.
    """

    model: str | None
    overrides: Overrides
    predictions: Path | Mapping[str, str] | None = None


@dataclass(frozen=True)
class ComparisonPlan:
    """The models to compare on one dataset.

    Attributes:
        config: The dataset, and the overrides that all models share.
        settings: The settings of each model to train, by label.
        fixed_keys: The names of the settings that the user set, by label. Tuning does not vary them.
        prediction_paths: The predictions file or `score` directory of each external method, by label.
    """

    config: JobConfig
    settings: dict[str, Settings]
    fixed_keys: dict[str, set[str]]
    prediction_paths: dict[str, Path]


def build_plans(models: Any, datasets: Any, overrides: Overrides) -> list[ComparisonPlan]:
    """Build the plan of each dataset.

    Args:
        models: The `models` argument of `compare`. It takes precedence over the key `models` of `overrides`.
        datasets: The `dataset` argument of `compare`. It takes precedence over the keys `dataset` and `datasets`.
        overrides: The other keyword arguments, merged with the config files.

    Returns:
        One plan for each dataset. Each includes the Habit baseline.

    Raises:
        UserError: A model, label, setting or predictions path is invalid.
    """
    if "model" in overrides:
        raise UserError("compare takes --models=A,B, not --model.")
    specs = _parse_models(models or overrides.get("models") or "paper")
    dataset_options = _parse_entries(datasets or overrides.get("dataset") or overrides.get("datasets") or [None])
    shared_overrides = {}
    for key, value in overrides.items():
        if "." in key:
            label, _, setting_name = key.rpartition(".")
            for spec in _find_specs(label, specs):
                spec.overrides[setting_name] = value
        elif key not in ("models", "dataset", "datasets", "preset"):
            shared_overrides[key] = value
    if preset := overrides.get("preset"):
        if not (stgcan_specs := [spec for spec in specs.values() if spec.model == "STGCAN"]):
            raise UserError(f"--preset={preset} is for STGCAN, which is not among the models. Omit --preset.")
        for spec in stgcan_specs:
            spec.overrides.setdefault("preset", preset)
    if len(dataset_options) > 1 and shared_overrides.keys() & {"source", "places"}:
        raise UserError(
            f"--source and --places describe one dataset, but --dataset names {len(dataset_options)}. "
            "Prepare each dataset first, or set its source in a config file."
        )
    plans = [
        _build_plan(JobConfig.from_arguments(None, name, shared_overrides | options), specs)
        for name, options in dataset_options.items()
    ]
    if unused_labels := set(specs).difference(*({*plan.settings, *plan.prediction_paths} for plan in plans)):
        raise UserError(
            f"{min(unused_labels)} has predictions for none of the datasets "
            f"({', '.join(plan.config.dataset for plan in plans)}). Check the keys of its `predictions`."
        )
    return plans


def _build_plan(config: JobConfig, specs: dict[str, ModelSpec]) -> ComparisonPlan:
    """Resolve each entry's settings. In rising precedence: its preset, the shared overrides, its own overrides."""
    known_keys = {label: get_settings_class(spec.model).model_fields for label, spec in specs.items() if spec.model}
    if unknown_keys := set(config.overrides).difference(*known_keys.values()):
        raise build_unknown_setting_error(min(unknown_keys), set().union(*known_keys.values()), "This comparison")
    plan = ComparisonPlan(config, {}, {}, {})
    for label, spec in specs.items():
        if spec.model:
            if evaluation_keys := spec.overrides.keys() & (EVALUATION_KEYS - {"target_time"}):
                raise UserError(
                    f"{min(evaluation_keys)} defines what is measured, so it cannot be set for {label} alone. "
                    "Set it for all models."
                )
            shared_overrides = {key: value for key, value in config.overrides.items() if key in known_keys[label]}
            overrides = load_preset(spec.overrides.get("preset")) | shared_overrides | spec.overrides
            overrides.pop("preset", None)
            plan.settings[label] = config.resolve_settings(spec.model, overrides)
            plan.fixed_keys[label] = set(overrides)
        elif (
            path := spec.predictions.get(config.dataset) if isinstance(spec.predictions, Mapping) else spec.predictions
        ):
            if not Path(path).exists():
                raise UserError(f"The predictions of {label} do not exist: {path}. Check the path.")
            plan.prediction_paths[label] = Path(path)
    return plan


def _parse_models(models: Any) -> dict[str, ModelSpec]:
    """Return the entries of `models` by label, with groups expanded and the Habit baseline added."""
    specs: dict[str, ModelSpec] = {}
    for name, overrides in _parse_entries(models).items():
        for member in MODEL_GROUPS.get(name, [name]):
            label, spec = _parse_model(
                member, dict(overrides), is_label=isinstance(name, str) and name not in MODEL_GROUPS
            )
            if existing := specs.get(label):
                if spec.model and spec.model == existing.model and not (spec.overrides and existing.overrides):
                    spec.overrides |= existing.overrides  # As in `paper` followed by settings for one of its members.
                elif (label := str(spec.model or name)) in specs:
                    raise UserError(f"Two entries of --models have the label {label!r}. Label them in a config file.")
            specs[label] = spec
    if (habit := specs.setdefault("Habit", ModelSpec("Habit", {}))).model != "Habit":
        raise UserError(
            f"The label 'Habit' is reserved for the Habit baseline, but `models` assigns it to model={habit.model!r}. "
            "Use a different label."
        )
    return specs


def _parse_model(name: Any, overrides: Overrides, is_label: bool) -> tuple[str, ModelSpec]:
    """Return the label and the specification of one entry, whose `name` is a label, a path, a model name or a class."""
    if predictions := overrides.pop("predictions", None):
        if overrides:
            raise UserError(f"The entry {name} has `predictions`, so it takes no settings; got {list(overrides)}.")
        return name, ModelSpec(None, {}, predictions if isinstance(predictions, Mapping) else Path(predictions))
    if is_label and "model" in overrides:
        return name, ModelSpec(resolve_model_name(overrides.pop("model")), overrides)
    # A short label that equals a built-in model's name is replaced with the full path or import name.
    if isinstance(name, Path) or (
        isinstance(name, str) and (name.endswith(".jsonl") or (Path(name) / "scored.json").is_file())
    ):
        label = Path(name).name.removesuffix(".jsonl")
        return str(name) if is_reserved_name(label) else label, ModelSpec(None, {}, Path(name))
    label = get_model_label(model := resolve_model_name(name))
    return model if is_reserved_name(label) else label, ModelSpec(model, overrides)


def _parse_entries(entries: Any) -> dict[Any, Overrides]:
    """Return the overrides by name, from `A,B`, a list of names or mappings, or a mapping from names to overrides."""
    overrides_by_name: dict[Any, Overrides] = {}
    for entry in entries.split(",") if isinstance(entries, str) else convert_to_list(entries):
        for name, overrides in entry.items() if isinstance(entry, Mapping) else [(entry, None)]:
            if not isinstance(overrides, Mapping | None):
                raise UserError(
                    f"The settings of {name} must be a mapping, such as {name}: {{epochs: 5}}; got {overrides!r}."
                )
            name = str(name).strip() if isinstance(name, str | int | float) else name
            if overrides and overrides_by_name.get(name):
                raise UserError(f"{name} is listed twice. Give each variant a label: LABEL: {{model: {name}, ...}}.")
            overrides_by_name[name] = dict(overrides or overrides_by_name.get(name, {}))
    return overrides_by_name


def _find_specs(name: str, specs: dict[str, ModelSpec]) -> list[ModelSpec]:
    """Return the trainable entry with the label `name`, or else every entry of the model `name`."""

    def is_match(other_name: str | None) -> bool:
        return (other_name or "").casefold().replace("-", "_") == name.casefold().replace("-", "_")

    trainable = {label: spec for label, spec in specs.items() if spec.model}
    label_matches = [spec for label, spec in trainable.items() if is_match(label)]
    if matches := label_matches or [spec for spec in trainable.values() if is_match(spec.model)]:
        return matches
    raise UserError(
        f"--{name}.SETTING refers to {name}, which is not among the models.{format_suggestion(name, trainable)}"
    )
