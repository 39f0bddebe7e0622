"""The named datasets and the default options of each kind of dataset, as defined in properties/dataset/."""

from collections.abc import Container
from functools import cache
from typing import Any, Literal

from recbole_stgcan.files import get_properties_directory, read_yaml

from .options import PrepareOptions, ResolvedOptions

type DatasetKind = Literal["log", "benchmark", "trajectories"]


def list_dataset_names() -> list[str]:
    """Return the sorted names of the named datasets, such as "nyc"."""
    return sorted(
        path.stem for path in (get_properties_directory() / "dataset").glob("*.yaml") if path.stem != "defaults"
    )


def load_dataset_properties(name: str) -> dict[str, Any]:
    """Return the YAML properties of the named dataset `name`, or an empty dict for any other name."""
    return read_yaml(get_properties_directory() / "dataset" / f"{name}.yaml") if name in list_dataset_names() else {}


def get_dataset_kind(name: str, columns: Container[str]) -> DatasetKind:
    """Return the kind of the dataset `name`, whose visit table has `columns`. The kind selects the defaults."""
    if "split" in columns and "trajectory" in columns:
        return "trajectories"
    return "benchmark" if name in list_dataset_names() else "log"


def resolve_options(options: PrepareOptions, kind: DatasetKind = "log", name: str = "") -> ResolvedOptions:
    """Return `options` with unset values taken from the named dataset `name`, and then from the defaults of `kind`."""
    dataset_defaults = load_dataset_properties(name).get("options", {}) if kind == "benchmark" else {}
    values = _load_defaults()[kind] | dataset_defaults | options.get_explicit_values()
    # A disabled option is stored as unset, so that it equals the options in a manifest from before it existed.
    optional_values = {name: values.get(name) or None for name in ("iterate_filter", "since", "until", "bbox")}
    return ResolvedOptions.model_construct(**values | optional_values)


@cache
def _load_defaults() -> dict[str, Any]:
    return read_yaml(get_properties_directory() / "dataset" / "defaults.yaml")
