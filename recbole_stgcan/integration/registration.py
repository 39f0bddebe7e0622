"""Registration of the built-in models, dataset and trainer with RecBole, by import hooks: it has no entry points.

Each hook runs when its RecBole module is imported, and loads this package's classes only when RecBole looks up a
built-in model name. So `import recbole_stgcan` needs neither torch nor RecBole, and RecBole's own models are unchanged.
"""

import sys
from collections.abc import Callable, Container
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from recbole_stgcan.config.plugins import is_native_model
from recbole_stgcan.config.registry import BUILTIN_MODELS
from recbole_stgcan.errors import UserError

_PACKAGE = "recbole_stgcan.integration"
_MODEL_PACKAGE = "recbole.model.sequential_recommender"


def register_import_hooks() -> None:
    """Install the import hooks. A hook whose RecBole module is already imported runs immediately."""
    hooks: list[tuple[str, str | Callable[[ModuleType], None]]] = [
        ("recbole", f"{_PACKAGE}.shims:restore_removed_attributes"),
        ("recbole.config", _patch_config_defaults),
        ("recbole.utils", _add_model_modules),
        ("recbole.data.dataset", f"{_PACKAGE}.shims:patch_dataset_loader"),
        ("recbole.data.dataset", partial(_add_class_aliases, "Dataset", "dataset:CheckinDataset")),
        ("recbole.trainer", partial(_add_class_aliases, "Trainer", "trainer:TrainerAdapter")),
        (_MODEL_PACKAGE, lambda package: _add_lazy_attributes(package, BUILTIN_MODELS, _load_model_class)),
        ("recbole.utils", f"{_PACKAGE}.checkpoints:register_safe_globals"),
        ("recbole.trainer.trainer", f"{_PACKAGE}.checkpoints:patch_checkpoint_saving"),
        ("recbole.trainer.trainer", _patch_validation_metric),
        ("recbole.quick_start.quick_start", f"{_PACKAGE}.shims:patch_tune_reporting"),
    ]
    for module_name, hook in hooks:
        register_post_import_hook(hook, module_name)


def _add_model_modules(_recbole_utils: ModuleType) -> None:
    """Create a module per built-in model: `get_model("X")` reads attribute X of `recbole.model.<family>.x`."""
    for name in BUILTIN_MODELS:
        module = module_from_spec(ModuleSpec(f"{_MODEL_PACKAGE}.{name.lower()}", None))
        _add_lazy_attributes(module, {name}, _load_model_class)
        sys.modules[module.__name__] = module


def _load_model_class(name: str) -> type:
    """Import the RecBole-compatible class of the built-in model `name`."""
    return resolve_name(f"{_PACKAGE}.adapters:create_recbole_model_class")(name)


def _add_class_aliases(suffix: str, class_path: str, package: ModuleType) -> None:
    """Expose a class as `<model><suffix>` for each built-in model: `create_dataset` and `get_trainer` look there."""
    aliases = {name + suffix for name in BUILTIN_MODELS}
    _add_lazy_attributes(package, aliases, lambda _alias: resolve_name(f"{_PACKAGE}.{class_path}"))


def _add_lazy_attributes(module: ModuleType, names: Container[str], load_attribute: Callable[[str], Any]) -> None:
    """Make `module.<name>` evaluate to `load_attribute(name)` for each of `names`."""

    def get_attribute(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return load_attribute(name)

    vars(module)["__getattr__"] = get_attribute


def _patch_validation_metric(trainer_module: ModuleType) -> None:
    """Make RecBole's `Trainer` validate built-in models on a top-k metric, as it cannot compute full-ranking MRR."""
    original_init = trainer_module.Trainer.__init__

    def initialize_trainer(trainer: Any, config: Any, model: Any) -> None:
        original_init(trainer, config, model)
        if config["model"] in BUILTIN_MODELS and trainer.valid_metric == "mrr" and trainer.optimizer:
            trainer.valid_metric = f"{config['metrics'][-1]}@{max(config['topk'])}"
            trainer.logger.warning("RecBole's Trainer has no full-ranking mrr; valid_metric=%s.", trainer.valid_metric)

    trainer_module.Trainer.__init__ = initialize_trainer


def _patch_config_defaults(config_package: ModuleType) -> None:
    """Make `Config` load and validate the settings of built-in models."""
    load_recbole_defaults = config_package.Config._load_internal_config_dict

    def load_defaults(config: Any, model_name: str, model_class: type, dataset_name: str) -> None:
        load_recbole_defaults(config, model_name, model_class, dataset_name)
        is_registered = model_class.__module__ == f"{_MODEL_PACKAGE}.{model_name.lower()}"
        if not is_registered and (model_name in BUILTIN_MODELS or is_native_model(model_class)):
            raise UserError(
                f"RecBole cannot run the class {model_name}, which extends NextPlaceModel or has the name of a "
                "built-in model. Pass it to recbole_stgcan.train, or pass RecBole the name of a built-in model."
            )
        if model_name in BUILTIN_MODELS:
            resolve_name(f"{_PACKAGE}.config:apply_model_settings")(config, model_name)

    config_package.Config._load_internal_config_dict = load_defaults
