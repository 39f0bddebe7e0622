"""The boundary between the core and the packages that need torch, RecBole or Ray."""

from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

from recbole_stgcan.errors import UserError


def require_training_dependencies() -> None:
    """Check that torch and RecBole are installed, without importing them.

    Raises:
        UserError: If one is missing, as in an installation from requirements-serving.txt.
    """
    if missing := [name for name in ("torch", "recbole") if not find_spec(name)]:
        raise build_missing_dependency_error(missing[0])


def build_missing_dependency_error(module: str) -> UserError:
    """Return the error that tells the user how to install the training dependency `module`."""
    return UserError(
        f"This command requires {module}, which is not installed. requirements-serving.txt covers only recommend, "
        "similar, serve, forget and prepare with CountNet. For the rest, run `pip install .` in the checkout under "
        "Python 3.14."
    )


def import_training_object(path: str) -> Any:
    """Import `module:name`, relative to this package, from the packages that need torch.

    Raises:
        UserError: If torch or RecBole is not installed.
    """
    require_training_dependencies()
    return resolve_name(f"recbole_stgcan.{path}")
