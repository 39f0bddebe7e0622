"""Compatibility shims that make RecBole 1.2.0 work with the current releases of NumPy, SciPy, pandas and Ray."""

import inspect
import re
import textwrap
from types import ModuleType, SimpleNamespace

import numpy as np
from scipy.sparse import dok_matrix

# Each pattern is a pandas 2 idiom in RecBole's loader. Its replacement gives the pandas 2 result under pandas 3.
_PANDAS_REPLACEMENTS = {
    # Under copy-on-write, a chained in-place call modifies a temporary copy, and missing values stay NaN.
    r"(\w+\[field\])\.fillna\((.+), inplace=True\)": r"\1 = \1.fillna(\2)",
    # `Series.agg` now passes the whole column to the function instead of each element.
    r"\.agg\(len\)": ".map(len)",
    # `Series.values` is now read-only, and torch would create a writable tensor that shares its memory.
    r"data\[k\]\.values": "data[k].to_numpy(copy=True)",
}
_PANDAS_DEPENDENT_METHODS = {
    "Dataset": ("_load_feat", "_fill_nan", "_normalize", "_discretization", "_remap", "_dataframe_to_interaction"),
    "KnowledgeBasedDataset": ("_reset_ent_remapID",),
    "SequentialDataset": ("_benchmark_presets",),
}


def restore_removed_attributes(_recbole: ModuleType) -> None:
    """Restore the NumPy aliases and the SciPy method that RecBole uses and that these libraries have removed."""
    # Config() reads the first three, and the metrics read np.float even in a process that never built a Config.
    aliases = {"float_": np.float64, "complex_": np.complex128, "unicode_": np.str_, "float": np.float64}
    for name, alias in aliases.items():
        vars(np).setdefault(name, alias)
    if not hasattr(dok_matrix, "_update"):  # LightGCN and NGCF fill their adjacency matrix with it.
        dok_matrix._update = lambda matrix, entries: matrix._dict.update(entries)


def patch_dataset_loader(dataset_package: ModuleType) -> None:
    """Make RecBole's own loader produce the same tensors under pandas 3 as under pandas 2.

    The affected expressions are single lines inside long methods, so each method is recompiled from RecBole's source
    with those expressions replaced. This relies on RecBole's exact version pin. It modifies neither pandas nor any
    file, and tracebacks keep their line numbers.

    Args:
        dataset_package: The package `recbole.data.dataset`.
    """
    for class_name, method_names in _PANDAS_DEPENDENT_METHODS.items():
        for method_name in method_names:
            method = getattr(getattr(dataset_package, class_name), method_name)
            source = "\n" * (method.__code__.co_firstlineno - 1) + textwrap.dedent(inspect.getsource(method))
            for pattern, replacement in _PANDAS_REPLACEMENTS.items():
                source = re.sub(pattern, replacement, source)
            module_code = compile(source, method.__code__.co_filename, "exec")
            method.__code__ = next(filter(inspect.iscode, module_code.co_consts))


def patch_tune_reporting(quick_start: ModuleType) -> None:
    """Fix `objective_function`, which calls `tune.report` with a removed signature, even outside a trial.

    Args:
        quick_start: The module `recbole.quick_start.quick_start`.
    """
    tune = quick_start.tune

    def report_metrics(**metrics: float) -> None:
        from ray.train._internal.session import get_session  # Ray has no public test for "inside a trial".

        if get_session():
            tune.report(metrics)

    vars(quick_start)["tune"] = SimpleNamespace(report=report_metrics)
