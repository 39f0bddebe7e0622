"""Next-POI recommendation for RecBole. Importing the package registers its models with RecBole."""

import importlib
from typing import TYPE_CHECKING, Any

from recbole_stgcan.dependencies import require_training_dependencies
from recbole_stgcan.errors import UserError
from recbole_stgcan.integration.registration import register_import_hooks

if TYPE_CHECKING:
    from recbole_stgcan.api.check import check
    from recbole_stgcan.api.compare import compare
    from recbole_stgcan.api.evaluate import evaluate
    from recbole_stgcan.api.export import export
    from recbole_stgcan.api.forget import forget
    from recbole_stgcan.api.prepare import prepare
    from recbole_stgcan.api.recommend import recommend
    from recbole_stgcan.api.report import report
    from recbole_stgcan.api.score import score
    from recbole_stgcan.api.serve import serve
    from recbole_stgcan.api.similar import similar
    from recbole_stgcan.api.study import study
    from recbole_stgcan.api.train import train
    from recbole_stgcan.api.tune import tune
    from recbole_stgcan.models.base import NextPlaceModel
    from recbole_stgcan.models.sampled import SampledModel
    from recbole_stgcan.serving.recommender import Recommender
    from recbole_stgcan.storage.run import Run

__all__ = [
    "NextPlaceModel",
    "Recommender",
    "Run",
    "SampledModel",
    "UserError",
    "check",
    "compare",
    "evaluate",
    "export",
    "forget",
    "prepare",
    "recommend",
    "report",
    "score",
    "serve",
    "similar",
    "study",
    "train",
    "tune",
]

# Each name is imported on first use, which keeps `import recbole_stgcan` fast. A job is in the module of its name.
_CLASS_MODULES = {
    "Recommender": "serving.recommender",
    "Run": "storage.run",
    "NextPlaceModel": "models.base",
    "SampledModel": "models.sampled",
}
_CORE_NAMES = {"Recommender", "Run", "forget", "prepare", "recommend", "serve", "similar"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name not in _CORE_NAMES:
        require_training_dependencies()
    return getattr(importlib.import_module(f"{__name__}.{_CLASS_MODULES.get(name, f'api.{name}')}"), name)


register_import_hooks()
