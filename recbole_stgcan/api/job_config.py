"""The arguments that the training commands share: a model, a dataset and overrides of the default settings."""

import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from recbole_stgcan.config.registry import build_settings
from recbole_stgcan.config.settings import Settings
from recbole_stgcan.config.values import convert_to_list
from recbole_stgcan.dataset_prep.inputs import Records
from recbole_stgcan.dataset_prep.options import PrepareOptions
from recbole_stgcan.errors import UserError
from recbole_stgcan.files import get_properties_directory, read_yaml
from recbole_stgcan.progress import show_status

if TYPE_CHECKING:
    from recbole_stgcan.data.dataset import Dataset

logger = logging.getLogger(__name__)

type Overrides = dict[str, Any]  # User-supplied settings, not yet validated against a model.


@dataclass(frozen=True)
class JobConfig:
    """The parsed arguments of a command.

    Attributes:
        model: The model's name or class.
        dataset: The dataset's name, or "" if none was given.
        source: The visit log to convert, if any.
        venue_source: The venue table of the `places` argument, if any.
        read_options: The options for reading and cleaning `source`.
        overrides: All remaining arguments, which are taken to be model settings.
    """

    model: str | type
    dataset: str
    source: Records | None = field(repr=False)  # a database URL may contain a password
    venue_source: Records | None = field(repr=False)
    read_options: PrepareOptions = field(repr=False)
    overrides: Overrides

    @classmethod
    def from_arguments(cls, model: str | type | None, dataset: str | None, arguments: Mapping[str, Any]) -> Self:
        """Parse a command's arguments. In rising precedence: the preset, the config files, the arguments.

        Args:
            model: The model, or None to take it from the config files. The default is STGCAN.
            dataset: The dataset's name, or None to take it from the config files.
            arguments: The command's other keyword arguments.

        Raises:
            UserError: A config file, the preset or a reader option is invalid.
        """
        overrides = merge_config_files(arguments, model=model, dataset=dataset)
        overrides = load_preset(overrides.pop("preset", None)) | overrides
        if isinstance(overrides.get("data_path"), Path):  # settings are stored as JSON
            overrides["data_path"] = str(overrides["data_path"])
        dataset_name = overrides.pop("dataset", None)
        return cls(
            model=overrides.pop("model", "STGCAN"),
            dataset="" if dataset_name is None else str(dataset_name),
            source=overrides.pop("source", None),
            venue_source=overrides.pop("places", None),
            read_options=PrepareOptions.pop_from(overrides),
            overrides=overrides,
        )

    def resolve_settings(self, model: str | None = None, overrides: Overrides | None = None) -> Settings:
        """Return a model's default settings with the overrides applied.

        Args:
            model: The model to use instead of `self.model`.
            overrides: The overrides to use instead of `self.overrides`.

        Raises:
            UserError: The model or a setting is invalid, or the dataset has no name.
        """
        overrides = self.overrides if overrides is None else overrides
        settings = build_settings(model or self.model, overrides | {"dataset": self.dataset})
        self._require_dataset_name()
        return settings

    def prepare_dataset(self, data_path: Path, keep_lock: bool = True) -> AbstractContextManager[Path]:
        """Return a context manager that prepares the dataset, unless it is up to date, and yields its directory.

        Args:
            data_path: The parent of the dataset's directory.
            keep_lock: Whether to prevent other processes from rebuilding the directory until the context exits.

        Raises:
            UserError: The dataset has no name, or its source cannot be read.
        """
        from recbole_stgcan.dataset_prep.prepare import open_prepared_dataset

        self._require_dataset_name()
        return open_prepared_dataset(
            self.dataset, data_path.expanduser(), self.source, self.read_options, self.venue_source, keep_lock
        )

    def load_dataset(self, settings: Settings) -> tuple[Settings, Dataset]:
        """Prepare the dataset if necessary, and load it with the protocol, fold and split settings of `settings`.

        Returns:
            The settings, in which `protocol=None` is replaced with the dataset's default protocol, and the dataset.

        Raises:
            UserError: The source cannot be read, or the protocol leaves a split without queries.
        """
        from recbole_stgcan.data.loading import load_dataset

        with (
            show_status("preparing the dataset", settings.show_progress),
            self.prepare_dataset(Path(settings.data_path)) as directory,
        ):
            dataset, protocol = load_dataset(directory, settings.protocol, settings.fold, settings.split_options)
        logger.info("%s: %s", self.dataset, dataset)
        return settings.replace(protocol=protocol), dataset

    def _require_dataset_name(self) -> None:
        """Raise UserError if no dataset was named."""
        if not self.dataset:
            raise UserError("Name a dataset: --dataset=demo, nyc, tky or gowalla, or any name with --source=FILE.")


def merge_config_files(arguments: Mapping[str, Any], **named_arguments: Any) -> Overrides:
    """Merge the YAML files of `arguments["config_files"]` with the arguments, which take precedence.

    Args:
        arguments: Keyword arguments. `config_files` is a path, a list of paths, or paths separated by commas or spaces.
        **named_arguments: Further arguments, of which those that are None are ignored.

    Returns:
        A new dictionary without the key `config_files`.

    Raises:
        UserError: A file cannot be read, or is not a YAML mapping.
    """
    overrides = dict(arguments) | {key: value for key, value in named_arguments.items() if value is not None}
    paths = overrides.pop("config_files", [])
    paths = (
        paths.replace(",", " ").split()
        if isinstance(paths, str) and not Path(paths).exists()
        else convert_to_list(paths)
    )
    return {str(key): value for path in paths for key, value in read_yaml(Path(path)).items()} | overrides


def load_preset(name: str | None) -> Overrides:
    """Return the settings in `properties/preset/NAME.yaml`, or no settings if `name` is None.

    Raises:
        UserError: No preset has this name.
    """
    preset_paths = {path.stem: path for path in (get_properties_directory() / "preset").glob("*.yaml")}
    if name and name not in preset_paths:
        raise UserError(f"Unknown preset {name}. Choose --preset from: {', '.join(preset_paths)}.")
    return read_yaml(preset_paths[name]) if name else {}
