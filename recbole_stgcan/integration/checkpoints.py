"""Serialization of RecBole's checkpoints in a form that `torch.load(weights_only=True)` accepts.

RecBole pickles its `Config`, which `weights_only` rejects. Here the `Config`, arrays and sparse matrices are saved as
plain data, and the three side-effect-free `rebuilt_*` functions restore them. Only those are added to torch's
allowlist. Stored `.pth` files contain their qualified names, so neither they nor this module can be renamed or moved.
"""

from collections.abc import Callable
from enum import Enum
from types import ModuleType
from typing import Any

import numpy as np
import scipy.sparse
import torch
from wrapt import ObjectProxy

_ALLOWED_ENUM_TYPES = ("ModelType", "InputType", "EvaluatorType")


def rebuilt_config(values: dict[str, Any], enums: dict[str, tuple[str, str]], parameters: dict[str, list[str]]) -> Any:
    """Restore a RecBole `Config`.

    Args:
        values: The entries that are plain data.
        enums: The enum type name and member name of each other entry.
        parameters: RecBole's grouping of the keys by category.
    """
    from recbole.config import Config
    from recbole.utils import enum_type

    config = Config.__new__(Config)
    config.compatibility_settings()
    members = {
        key: getattr(enum_type, type_name)[member_name]
        for key, (type_name, member_name) in enums.items()
        if type_name in _ALLOWED_ENUM_TYPES
    }
    device = torch.device(values["device"] if torch.cuda.is_available() else "cpu")
    config.final_config_dict = values | members | {"device": device}
    config.parameters = parameters
    return config


def rebuilt_array(tensor: torch.Tensor) -> np.ndarray:
    """Restore a NumPy array from the tensor that stores it."""
    return tensor.cpu().numpy()


def rebuilt_sparse(values: np.ndarray, rows: np.ndarray, columns: np.ndarray, shape: tuple, sparse_format: str) -> Any:
    """Restore a SciPy sparse matrix from its coordinates, as COO unless `sparse_format` is CSR, CSC or LIL."""
    matrix = scipy.sparse.coo_matrix((values, (rows, columns)), shape)
    return matrix.asformat(sparse_format) if sparse_format in ("csr", "csc", "lil") else matrix


def register_safe_globals(_recbole_utils: ModuleType) -> None:
    """Allow `torch.load(weights_only=True)` to call the `rebuilt_*` functions."""
    torch.serialization.add_safe_globals([rebuilt_config, rebuilt_array, rebuilt_sparse])


def save_checkpoint(checkpoint: Any, file: Any, **_options: Any) -> None:
    """Replace `torch.save`. RecBole's `pickle_protocol` option is ignored, as `weights_only` cannot read it."""
    torch.save(_convert_to_plain_data(checkpoint), file)


def patch_checkpoint_saving(trainer_module: ModuleType) -> None:
    """Redirect `torch.save` to `save_checkpoint` within the module `recbole.trainer.trainer` only."""

    class TorchProxy(ObjectProxy):
        save = staticmethod(save_checkpoint)

    vars(trainer_module)["torch"] = TorchProxy(torch)


class _PickledCall:
    """An object that unpickles as `function(*arguments)`."""

    def __init__(self, function: Callable, *arguments: Any) -> None:
        self.call = (function, arguments)

    def __reduce__(self) -> tuple:
        return self.call


def _convert_to_plain_data(value: Any) -> Any:
    """Recursively replace the objects that `weights_only` rejects."""
    if hasattr(value, "final_config_dict"):
        entries = value.final_config_dict
        enums = {key: (type(entry).__name__, entry.name) for key, entry in entries.items() if isinstance(entry, Enum)}
        plain_types = str | int | float | list | tuple | dict | np.generic | None
        values = {
            key: _convert_to_plain_data(entry) if isinstance(entry, plain_types) else str(entry)
            for key, entry in entries.items()
            if key not in enums
        }
        return _PickledCall(rebuilt_config, values | {"model": entries["model"]}, enums, value.parameters)
    if scipy.sparse.issparse(value):
        matrix = value.tocoo()
        arguments = _convert_to_plain_data((matrix.data, matrix.row, matrix.col, value.shape, value.format))
        return _PickledCall(rebuilt_sparse, *arguments)
    if isinstance(value, np.ndarray):
        return _PickledCall(rebuilt_array, torch.from_numpy(np.array(value)))
    if type(value) is dict:
        return {key: _convert_to_plain_data(entry) for key, entry in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_convert_to_plain_data, value))
    return value.item() if isinstance(value, np.generic) else value
